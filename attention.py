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
ALIGN = 32  # keys are padded to a multiple: a ragged end slows softmax
Lengths = tuple[int, ...]


def bundles(lengths: list[int], device: torch.device) -> list[Lengths]:
    """A group's continuations, as the calls to make. On a CPU, short ones share a block."""
    calls: list[Lengths] = []
    for length in lengths:
        if calls and device.type != "cuda" and sum(calls[-1]) + length <= BLOCK:
            calls[-1] += (length,)
        else:
            calls.append((length,))
    return calls


def causal_attention(q: Tensor, k: Tensor, v: Tensor, bundle: Lengths = ()) -> Tensor:
    """q (T, H, D) over k and v (S, K, D) gives (T, H, D).

    The new tokens are one run, or one of `bundles`, whose runs do not see each other.
    """
    return fused(q, k, v) if q.is_cuda else Blockwise.apply(q, k, v, bundle)


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One kernel, told of the mask by a flag. For T < S, only CUDA has such a kernel."""
    from torch.nn.attention.bias import causal_lower_right  # a slow import

    mask = causal_lower_right(len(q), len(k))
    # Not all of the kernels take grouped heads.
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # (1, H, tokens, D)
    return F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)


@lru_cache(maxsize=256)
def own_mask(runs: Lengths, padding: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(tokens, 1, tokens + padding): among a block's tokens, each sees its own run up to itself."""
    seen = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool).tril() for n in runs))
    return torch.where(F.pad(seen, (0, padding)), 0, -torch.inf)[:, None].to(device, dtype)


def blocks(q: Tensor, kv_heads: int) -> list[Tensor]:
    """(T, H, D) as blocks (K, tokens * R, D): heads that share keys are rows of one product."""
    return [x.transpose(0, 1).flatten(1, 2) for x in q.unflatten(1, (kv_heads, -1)).split(BLOCK)]


def join(parts: list[Tensor], repeats: int) -> Tensor:
    """The blocks, as (T, H, D) again."""
    return torch.cat([x.unflatten(1, (-1, repeats)).transpose(0, 1) for x in parts]).flatten(1, 2)


def first(x: Tensor, count: int) -> Tensor:
    """(S, K, D) to (K, count and some zeros, D)."""
    heads_first = x[:count].transpose(0, 1)
    return torch.cat([heads_first, x.new_zeros(x.size(1), -count % ALIGN, x.size(2))], dim=1)


def block_weights(q: Tensor, k: Tensor, v: Tensor, bundle: Lengths) -> Iterator[tuple[Tensor, ...]]:
    """Each block's scaled queries, the keys and values that it can see, and its weights on them."""
    end, repeats = len(k) - len(q), q.size(1) // k.size(1)
    for rows in blocks(q * q.size(2) ** -0.5, k.size(1)):
        start, end = end, end + rows.size(1) // repeats
        keys, values = first(k, end), first(v, end)
        scores = rows.bmm(keys.mT)  # (K, tokens * R, keys)
        runs = bundle if len(bundle) > 1 else (end - start,)
        mask = own_mask(runs, keys.size(1) - end, q.dtype, q.device)
        scores.unflatten(1, (-1, repeats))[..., start:].add_(mask)
        yield rows, keys, values, scores.softmax(dim=-1)


def plus(total: Tensor | None, part: Tensor) -> Tensor:
    """Add up (K, keys, D) in fp32. Each block has seen more keys than those before it."""
    if total is not None:
        part = part.float()
        part[:, : total.size(1)] += total
    return part


class Blockwise(torch.autograd.Function):
    """Plain products, which on a CPU beat the fused kernel. The weights are redone, never kept."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bundle: Lengths) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.bundle = bundle
        mixed = [weights.bmm(values) for *_, values, weights in block_weights(q, k, v, bundle)]
        return join(mixed, q.size(1) // k.size(1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v = ctx.saved_tensors
        dq, dk, dv = [], None, None
        upstream = iter(blocks(grads[0], k.size(1)))
        for rows, keys, values, weights in block_weights(q, k, v, ctx.bundle):
            grad = next(upstream)
            dscores = torch._softmax_backward_data(grad.bmm(values.mT), weights, -1, q.dtype)
            dq.append(dscores.bmm(keys))
            dk, dv = plus(dk, dscores.mT.bmm(rows)), plus(dv, weights.mT.bmm(grad))
        assert dk is not None and dv is not None
        dqueries = join(dq, q.size(1) // k.size(1)).mul_(q.size(2) ** -0.5)
        return dqueries, dk.transpose(0, 1)[: len(k)], dv.transpose(0, 1)[: len(k)], None
