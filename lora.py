"""Low-rank adapters: y = W x + (alpha / rank) B A x on every projection, with W frozen.

A and B stay in fp32 whatever the model's dtype, so small updates are not rounded away.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Linear, Transformer, linear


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
        self.stand_in: Tensor | None = None  # a plain weight to use for now in place of W + BA

    def forward(self, x: Tensor) -> Tensor:
        if self.stand_in is not None:
            return linear(x, self.stand_in, self.base.bias)
        low = F.dropout(x, self.dropout, self.training) @ self.A.to(x.dtype).T  # (N, rank)
        update = F.linear(low * self.scale, self.B.to(x.dtype), self.base.bias)
        return update.addmm_(x, self.base.weight.T)

    @torch.no_grad()
    def merged_weight(self) -> Tensor:
        weight = self.base.weight
        return torch.addmm(weight.float(), self.B, self.A, alpha=self.scale).to(weight.dtype)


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
        adapter.base.weight.data = adapter.merged_weight()
        model.set_submodule(name, adapter.base)


@contextmanager
def standing_in(weights: dict[LoRA, Tensor]) -> Iterator[None]:
    try:
        for adapter, weight in weights.items():
            adapter.stand_in = weight
        yield
    finally:
        for adapter in weights:
            adapter.stand_in = None


@contextmanager
def disabled(model: Transformer) -> Iterator[None]:
    """The model as it was before `add`. In RL that is the SFT policy: the KL reference."""
    with standing_in({adapter: adapter.base.weight.data for adapter in adapters(model).values()}):
        yield


@contextmanager
def merged(model: Transformer) -> Iterator[None]:
    """One product a projection, for decoding. Only in fp32: bf16 would round an RL update away."""
    exact = [a for a in adapters(model).values() if a.base.weight.dtype == torch.float32]
    with standing_in({adapter: adapter.merged_weight() for adapter in exact}):
        yield
