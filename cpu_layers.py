"""The layers of cpu.py's twin. Each backward pass is written out, to store and copy less.

Axes: N tokens, I input channels, O output channels, r the ranks of a product's adapters together.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora import LoRA
from model import MLP, Attention

ROWS = 1536  # in the MLP at a time: an allocator maps each very large tensor afresh, which is slow


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear by oneDNN, which also takes a weight that is already packed. No gradient."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


@cache
def dither(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 16, (count,), generator=generator, dtype=torch.int32)


def merged_weight(adapter: LoRA) -> Tensor:
    """W + BA. In bf16 it goes up or down at random, so that the result is right on average.

    Most of an RL update is under half a bf16 step, so rounding to the nearest would erase it.
    """
    weight = adapter.merged_weight()
    if adapter.base.weight.dtype == torch.float32:
        return weight
    bits = weight.view(torch.int32).add_(dither(weight.numel()).view(weight.shape))
    return bits.bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)


class Fused:
    """Projections of one input, and their adapters, as one product with a packed weight."""

    def __init__(self, *projections: Any) -> None:
        adapters = [p for p in projections if isinstance(p, LoRA)]
        bases = [adapter.base for adapter in adapters] or projections
        weights = [merged_weight(a) for a in adapters] or [base.weight for base in bases]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]  # (O, I)
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        self.bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
        self.widths = [base.out_features for base in bases]
        self.factors: list[Tensor] = []  # A (r, I) and B (O, r), which pass gradients on
        if adapters:
            self.scale, rank, last = adapters[0].scale, len(adapters[0].A), len(adapters) - 1
            # Not block_diag, whose graph would not survive a step's several backward passes.
            diagonal = [F.pad(a.B, (i * rank, (last - i) * rank)) for i, a in enumerate(adapters)]
            A, B = torch.cat([a.A for a in adapters]), torch.cat(diagonal)
            self.factors = [A.to(weight.dtype), B.to(weight.dtype)]

    def value(self, x: Tensor) -> Tensor:
        return product(x, self.packed, self.bias)

    def gradients(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Those of x, A and B, from that of the value, (N, O)."""
        A, B = self.factors
        low, low_grad = (x @ A.T).mul_(self.scale), (grad @ B).mul_(self.scale)  # (N, r)
        weight = self.packed.to_dense()  # packing serves one direction only
        return product(grad, weight.T), low_grad.T @ x, (low.T @ grad).T

    def __call__(self, x: Tensor) -> Tensor:
        if self.factors and torch.is_grad_enabled():
            return FusedFunction.apply(self, x, *self.factors)
        return self.value(x)


class FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Fused, x: Tensor, *factors: Tensor) -> Tensor:
        ctx.fused = fused
        ctx.save_for_backward(x)
        return fused.value(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.fused.gradients(*ctx.saved_tensors, *grads)


class FastHead(nn.Module):
    """It has no gradient, and `shared_prompt.score` needs none."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight, self.forward = plain.weight, Fused(plain).value


class FastAttention(Attention):
    o_proj: Any

    def __init__(self, plain: Attention) -> None:
        nn.Module.__init__(self)
        self.head_size, self.q_norm, self.k_norm = plain.head_size, plain.q_norm, plain.k_norm
        self.qkv_proj = Fused(plain.q_proj, plain.k_proj, plain.v_proj)
        self.o_proj = Fused(plain.o_proj)

    def qkv(self, x: Tensor) -> Sequence[Tensor]:
        return self.qkv_proj(x).split_with_sizes(self.qkv_proj.widths, dim=1)


class FastMLP(nn.Module):
    def __init__(self, plain: MLP) -> None:
        super().__init__()
        self.gate_up, self.down = Fused(plain.gate_proj, plain.up_proj), Fused(plain.down_proj)

    def narrow(self, wide: Tensor) -> Tensor:
        gate, up = wide.chunk(2, dim=1)
        return self.down.value(F.silu(gate).mul_(up))

    def forward(self, x: Tensor, lean: bool) -> Tensor:
        if len(x) > ROWS:
            return torch.cat([self(rows, lean) for rows in x.split(ROWS)])
        if self.down.factors and torch.is_grad_enabled():
            return MLPFunction.apply(self, lean, x, *self.gate_up.factors, *self.down.factors)
        return self.narrow(self.gate_up.value(x))


class MLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mlp: FastMLP, lean: bool, x: Tensor, *factors: Tensor) -> Tensor:
        ctx.mlp, wide = mlp, mlp.gate_up.value(x)
        ctx.save_for_backward(x, None if lean else wide)
        return mlp.narrow(wide)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        mlp, (x, wide) = ctx.mlp, ctx.saved_tensors
        wide = mlp.gate_up.value(x) if wide is None else wide
        gate, up = wide.chunk(2, dim=1)
        opened = F.silu(gate)
        grad, *down_grads = mlp.down.gradients(opened * up, *grads)
        # Gate and up are overwritten by their gradients, which makes `wide` its own gradient.
        torch.ops.aten.silu_backward(up.mul_(grad), gate, grad_input=gate)
        torch.mul(opened, grad, out=up)
        return None, None, *mlp.gate_up.gradients(x, wide), *down_grads


class FastNorm(nn.Module):
    """nn.RMSNorm, which would store two fp32 copies of x. This stores y, as the next layer does."""

    def __init__(self, plain: nn.RMSNorm) -> None:
        super().__init__()
        assert plain.eps is not None
        self.weight, self.root = plain.weight, len(plain.weight) ** 0.5
        # x / sqrt(mean x^2 + eps) * weight  =  x / hypot(|x|, floor) * gain
        self.floor = torch.tensor(plain.eps**0.5 * self.root)
        self.gain = plain.weight.float() * self.root

    def value(self, x: Tensor) -> tuple[Tensor, Tensor]:
        exact = x.to(torch.float32, copy=True)
        length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).hypot_(self.floor)
        return exact.div_(length).mul_(self.gain).to(x.dtype), length

    def forward(self, x: Tensor) -> Tensor:
        return NormFunction.apply(self, x) if x.requires_grad else self.value(x)[0]


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: FastNorm, x: Tensor) -> Tensor:
        y, length = norm.value(x)
        ctx.save_for_backward(y, norm.weight, (length / norm.root).to(x.dtype))
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        (grad,), (y, weight, rms) = grads, ctx.saved_tensors
        along = (grad * y).sum(dim=-1, keepdim=True).div_(len(weight))
        back = (y * -along).div_(weight)  # y / weight is x, normalised
        return None, back.addcmul_(grad, weight).div_(rms)
