"""Causal attention of new tokens over a longer run of keys, in memory linear in that run.

Axes: T new tokens, S keys (the last T are their own), K key/value heads, R query heads for each
of those, H = K * R, D head size.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128  # new tokens at a time, on a CPU


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q (T, H, D) over k and v (S, K, D) gives (T, H, D)."""
    if q.is_cuda:
        return fused(q, k, v)
    if q.requires_grad:  # on a CPU, the backward pass is faster in blocks
        return PlainBackward.apply(q, k, v) if q.dtype == torch.bfloat16 else blockwise(q, k, v)
    return fused(q, k, v) if len(q) == len(k) else blockwise(q, k, v)


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One kernel, told of the mask by a flag. For T < S, only CUDA has such a kernel."""
    mask = None
    if len(q) < len(k):
        from torch.nn.attention.bias import causal_lower_right  # a slow import

        mask = causal_lower_right(len(q), len(k))
    if q.is_cuda:  # not all of its kernels take grouped heads
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # (1, heads, tokens, D)
    grouped = q.size(1) > k.size(1)
    mixed = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, enable_gqa=grouped
    )
    return mixed[0].transpose(0, 1)


@lru_cache(maxsize=8)
def staircase(width: int, repeats: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The mask (BLOCK * R, width) of a run's last tokens. Every block's mask is a corner of it."""
    mask = torch.full((BLOCK, width), -torch.inf, dtype=dtype, device=device)
    return mask.triu_(width - BLOCK + 1).repeat_interleave(repeats, dim=0)


def blocks(q: Tensor, k: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each block's queries (K, tokens * R, D), and its mask over the keys that it can see.

    Query heads that share their keys become rows of one product.
    """
    seen, repeats = len(k) - len(q), q.size(1) // k.size(1)
    mask = staircase(1 << max(len(k), 1024).bit_length(), repeats, q.dtype, q.device)
    for rows in q.unflatten(1, (-1, repeats)).split(BLOCK):
        seen += len(rows)
        yield rows.transpose(0, 1).flatten(1, 2), mask[-len(rows) * repeats :, -seen:]


def join(parts: list[Tensor], like: Tensor) -> Tensor:
    """The blocks' results, as (T, H, D) again."""
    whole = torch.cat(parts, dim=1).unflatten(1, (len(like), -1))  # (K, T, R, D)
    return whole.transpose(0, 1).flatten(1, 2)


def blockwise(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    keys, values = k.transpose(0, 1)[None], v.transpose(0, 1)[None]  # (1, K, S, D)
    parts = []
    for rows, mask in blocks(q, k):
        visible = keys[:, :, : mask.size(1)], values[:, :, : mask.size(1)]
        parts.append(F.scaled_dot_product_attention(rows[None], *visible, attn_mask=mask)[0])
    return join(parts, q)


class PlainBackward(torch.autograd.Function):
    """`blockwise` with a backward pass of plain products: PyTorch's own is slow in CPU bf16."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        return blockwise(q, k, v)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = ctx.saved_tensors
        scale, keys, values = q.size(-1) ** -0.5, k.transpose(0, 1), v.transpose(0, 1)
        dq, (dk, dv) = [], torch.zeros(2, *keys.shape, device=k.device)  # summed in fp32
        for (rows, mask), (grad, _) in zip(blocks(q * scale, k), blocks(grads[0], k), strict=True):
            seen = mask.size(1)
            weights = (rows @ keys[:, :seen].mT).add_(mask).softmax(dim=-1)
            dweights = grad @ values[:, :seen].mT
            dscores = torch._softmax_backward_data(dweights, weights, -1, q.dtype)
            dq.append(dscores @ keys[:, :seen])
            dk[:, :seen] += dscores.mT @ rows
            dv[:, :seen] += weights.mT @ grad
        return join(dq, q) * scale, dk.transpose(0, 1), dv.transpose(0, 1)
