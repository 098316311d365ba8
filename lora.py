"""Low-rank adapters: y = W x + (alpha / rank) B A x on every projection, with W frozen.

A and B stay in fp32 whatever the model's dtype, so small updates are not rounded away.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Linear, Projection, Transformer, prepared


class LoRA(nn.Module):
    def __init__(
        self, base: Linear, rank: int, alpha: float, dropout: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.base, self.scale, self.dropout = base, alpha / rank, dropout
        bound, device = base.in_features**-0.5, base.weight.device
        start = torch.empty(rank, base.in_features).uniform_(-bound, bound, generator=generator)
        self.A = nn.Parameter(start.to(device))
        self.B = nn.Parameter(torch.zeros(base.out_features, rank, device=device))
        self.stand_in: Projection | None = None  # what to compute for now instead

    def forward(self, x: Tensor) -> Tensor:
        if self.stand_in is not None:
            return self.stand_in(x)
        low = F.dropout(x, self.dropout, self.training) @ self.A.to(x.dtype).T  # (N, rank)
        update = F.linear(low * self.scale, self.B.to(x.dtype), self.base.bias)
        return update.addmm_(x, self.base.weight.T)

    @torch.no_grad()
    def merged_weight(self) -> Tensor:
        """W + BA, in fp32."""
        weight = self.base.weight.to(torch.float32, copy=True)
        return weight.addmm_(self.B, self.A, alpha=self.scale)


def add(model: Transformer, rank: int, alpha: float, dropout: float = 0.0, seed: int = 0) -> None:
    """Wrap every projection but the output layer. B starts at zero, so nothing changes yet."""
    generator = torch.Generator().manual_seed(seed)
    for name, module in list(model.layers.named_modules()):
        if isinstance(module, Linear):
            adapter = LoRA(module, rank, alpha, dropout, generator).train(model.training)
            model.layers.set_submodule(name, adapter)


def adapters(model: Transformer) -> dict[str, LoRA]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoRA)}


def parameters(model: Transformer) -> dict[str, nn.Parameter]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def merge(model: Transformer) -> None:
    """Fold the adapters into the weights for good."""
    for name, adapter in adapters(model).items():
        adapter.base.weight.data = adapter.merged_weight().to(adapter.base.weight.dtype)
        model.set_submodule(name, adapter.base)


@contextmanager
def standing_in(projections: dict[LoRA, Projection]) -> Iterator[None]:
    try:
        for adapter, projection in projections.items():
            adapter.stand_in = projection
        yield
    finally:
        for adapter in projections:
            adapter.stand_in = None


@contextmanager
def disabled(model: Transformer) -> Iterator[None]:
    """The model as it was before `add`. In RL that is the SFT policy: the KL reference."""
    with standing_in({adapter: adapter.base.forward for adapter in adapters(model).values()}):
        yield


@cache
def dither(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 16, (count,), generator=generator, dtype=torch.int32)


def round_fairly(x: Tensor) -> Tensor:
    """fp32 to bf16, going up or down at random so that the result is right on average.

    Most of an RL update is under half a bf16 step, so rounding to the nearest would erase it.
    """
    bits = x.view(torch.int32) + dither(x.numel()).view(x.shape)
    return bits.bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)


@contextmanager
def merged(model: Transformer) -> Iterator[None]:
    """One product a projection in place of three, for decoding on a CPU. It copies the weights."""
    projections = {}
    for adapter in adapters(model).values() if model.device.type == "cpu" else ():
        weight = adapter.merged_weight()
        if adapter.base.weight.dtype == torch.bfloat16:
            weight = round_fairly(weight)
        projections[adapter] = prepared(weight, adapter.base.bias)
    with standing_in(projections):
        yield
