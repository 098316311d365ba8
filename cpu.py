"""A faster twin of a small model, for a CPU. The method needs nothing in this file.

The twin computes the same function, and sends its gradients to the same adapters. It holds a copy
of the weights with the adapters merged in, so it is out of date after the optimiser's next step.

Axes: N tokens, I input channels, O output channels, r the ranks of a product's adapters together.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lora
from lora import LoRA
from model import Block, Transformer, native_dtype

MOST_BYTES = 4 << 30  # of weights; beyond that, a copy could be what exhausts the memory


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
        weight = torch.cat([merged_weight(a) for a in adapters] or [b.weight for b in bases])
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16)  # (O, I)
        self.bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
        self.widths = [base.out_features for base in bases]
        self.scale = adapters[0].scale if adapters else None
        if adapters:
            self.A = torch.cat([a.A for a in adapters]).to(weight.dtype)  # (r, I)
            rank, last = len(adapters[0].A), len(adapters) - 1
            diagonal = [F.pad(a.B, (i * rank, (last - i) * rank)) for i, a in enumerate(adapters)]
            # Not block_diag, whose graph would not survive a step's several backward passes.
            self.B = torch.cat(diagonal).to(weight.dtype)  # (O, r)

    def __call__(self, x: Tensor) -> Tensor:
        if self.scale is not None and torch.is_grad_enabled():
            return Product.apply(x, x.detach() @ self.A.T * self.scale, self.B, self)
        return product(x, self.weight, self.bias)

    def each(self, x: Tensor) -> Sequence[Tensor]:
        return self(x).split_with_sizes(self.widths, dim=1)


class Product(torch.autograd.Function):
    """The merged weight gives the value and x's gradient. `low` and B only take their gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: Tensor, B: Tensor, fused: Fused) -> Tensor:
        # Not save_for_backward: a checkpoint around us would redo the product to get `low` back.
        ctx.low, ctx.fused = low.detach(), fused
        return product(x, fused.weight, fused.bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        (grad,), fused = grads, ctx.fused  # (N, O)
        fused.weight = fused.weight.to_dense()  # packing serves one direction; keep just one copy
        dx = product(grad, fused.weight.T) if ctx.needs_input_grad[0] else None
        return dx, grad @ fused.B, (ctx.low.T @ grad).T, None


class FrozenNorm(torch.autograd.Function):
    """F.rms_norm, which would keep two fp32 copies of x. This keeps the output, as adapters do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = F.rms_norm(x, weight.shape, weight, eps)
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
        ctx.save_for_backward(y, weight, (length.square() / x.size(-1) + eps).rsqrt().to(x.dtype))
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (grad,), (y, weight, scale) = grads, ctx.saved_tensors
        along = (grad * y).mean(dim=-1, keepdim=True)
        back = (y * -along).div_(weight)  # y / weight is x, normalised
        return back.addcmul_(grad, weight).mul_(scale), None, None


def frozen_norm(weight: Tensor, eps: float, x: Tensor) -> Tensor:
    if x.requires_grad:
        return FrozenNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


def has_twin(model: Transformer) -> bool:
    dtype, kernels = model.lm_head.weight.dtype, torch.backends.cpu.get_cpu_capability()
    return (
        model.device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and kernels.startswith("AVX")
        and dtype in (torch.float32, native_dtype(model.device))
        and sum(weight.nbytes for weight in model.parameters()) <= MOST_BYTES
        and not any(a.training and a.dropout for a in lora.adapters(model).values())
    )


def speed_up(model: Transformer) -> Transformer:
    """The model's twin, or the model itself if it is a twin or can have none."""
    if isinstance(model.lm_head.forward, Fused) or not has_twin(model):
        return model
    twin = lora.without(model)  # new modules, whose attributes can shadow methods and children
    for block, faster in zip(model.layers, twin.layers, strict=True):
        assert isinstance(block, Block)
        attention, mlp = block.self_attn, block.mlp
        vars(faster.self_attn).update(
            qkv=Fused(attention.q_proj, attention.k_proj, attention.v_proj).each,
            o_proj=Fused(attention.o_proj),
        )
        vars(faster.mlp).update(
            gate_up=Fused(mlp.gate_proj, mlp.up_proj).each, down_proj=Fused(mlp.down_proj)
        )
    for name, module in list(twin.layers.named_modules()):
        if isinstance(module, nn.Linear):  # unused now; let it go when the model does
            owner, _, child = name.rpartition(".")
            delattr(twin.layers.get_submodule(owner), child)
    vars(twin.lm_head).update(forward=Fused(model.lm_head))  # no gradient: `score` needs none
    for norm in twin.modules():
        if isinstance(norm, nn.RMSNorm) and norm.weight.all():  # FrozenNorm divides by it
            vars(norm).update(forward=partial(frozen_norm, norm.weight, model.shape.norm_eps))
    return twin
