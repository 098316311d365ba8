"""Low-rank adapters: y = W x + (alpha / rank) B A x on every projection, with W frozen.

A and B stay in fp32 whatever the model's dtype, so small updates are not rounded away.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Transformer


class LoRA(nn.Module):
    def __init__(
        self, base: nn.Linear, rank: int, alpha: float, dropout: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.base, self.scale, self.dropout = base, alpha / rank, dropout
        bound, device = base.in_features**-0.5, base.weight.device
        start = torch.empty(rank, base.in_features).uniform_(-bound, bound, generator=generator)
        self.A = nn.Parameter(start.to(device))
        self.B = nn.Parameter(torch.zeros(base.out_features, rank, device=device))

    def forward(self, x: Tensor) -> Tensor:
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
        if isinstance(module, nn.Linear):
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


def without[M: nn.Module](module: M) -> M:
    """The model as it was before `add`, on the same weights. In RL that is the KL reference."""
    bare = copy.copy(module)
    bare._modules = {
        name: child.base if isinstance(child, LoRA) else without(child)
        for name, child in module.named_children()
    }
    return bare
