"""Causal attention of new tokens over a longer run of keys, in memory linear in that run.

Axes: T new tokens, S keys (the last T are their own), K key/value heads, R query heads for each
of those, H = K * R, D head size.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from torch.nn.attention.bias import causal_lower_right  # a slow import

BLOCK = 128  # new tokens at a time, on a CPU
ALIGN = 32  # tokens are padded to a multiple: a ragged end slows softmax and products
type Lengths = tuple[int, ...]


def bundles(lengths: list[int], device: torch.device) -> list[Lengths]:
    """A group's continuations, as the calls to make. On a CPU, short ones share a block."""
    calls: list[Lengths] = []
    for length in lengths:
        if calls and device.type != "cuda" and sum(calls[-1]) + length <= BLOCK:
            calls[-1] += (length,)
        else:
            calls.append((length,))
    return calls


def causal_attention(q: Tensor, pieces: Sequence[Sequence[Tensor]], bundle: Lengths = ()) -> Tensor:
    """q (T, H, D) over pieces of keys and values, which end to end are (S, K, D), gives (T, H, D).

    The new tokens are one run, or one of `bundles`, whose runs do not see each other.
    """
    keys, values = zip(*pieces, strict=True)
    if q.is_cuda:
        return fused(q, torch.cat(keys), torch.cat(values))
    return Blockwise.apply(bundle, q, *keys, *values)


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One kernel, told of the mask by a flag. For T < S, only CUDA has such a kernel."""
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


def heads_first(pieces: Sequence[Tensor]) -> Tensor:
    """(S, K, D) in pieces, to (K, S and some zeros, D)."""
    zeros = pieces[0].new_zeros(-sum(map(len, pieces)) % ALIGN, *pieces[0].shape[1:])
    return torch.cat([piece.transpose(0, 1) for piece in (*pieces, zeros)], dim=1)


def block_weights(bundle: Lengths, q: Tensor, *pieces: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each block's scaled queries, the keys and values that it can see, and its weights on them."""
    half = len(pieces) // 2  # the keys' pieces, then the values'
    k, v = heads_first(pieces[:half]), heads_first(pieces[half:])
    end, repeats = sum(map(len, pieces[:half])) - len(q), q.size(1) // len(k)
    for rows in blocks(q * q.size(2) ** -0.5, len(k)):
        start, end = end, end + rows.size(1) // repeats
        padding = -end % ALIGN
        keys, values = k[:, : end + padding].contiguous(), v[:, : end + padding].contiguous()
        scores = rows.bmm(keys.mT)  # (K, tokens * R, keys)
        mask = own_mask(bundle if len(bundle) > 1 else (end - start,), padding, q.dtype, q.device)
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
    def forward(ctx: Any, bundle: Lengths, q: Tensor, *pieces: Tensor) -> Tensor:
        ctx.save_for_backward(q, *pieces)  # apart, so that a group stores its prompt's only once
        ctx.bundle = bundle
        mixed = [weights.bmm(values) for *_, values, weights in block_weights(bundle, q, *pieces)]
        return join(mixed, q.size(1) // pieces[0].size(1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, *pieces = ctx.saved_tensors
        kv_heads, lengths = pieces[0].size(1), [len(k) for k in pieces[: len(pieces) // 2]]
        dq, dk, dv = [], None, None
        upstream = iter(blocks(grads[0], kv_heads))
        for rows, keys, values, weights in block_weights(ctx.bundle, q, *pieces):
            grad = next(upstream)
            dscores = torch._softmax_backward_data(grad.bmm(values.mT), weights, -1, q.dtype)
            dq.append(dscores.bmm(keys))
            dk, dv = plus(dk, dscores.mT.bmm(rows)), plus(dv, weights.mT.bmm(grad))
        assert dk is not None and dv is not None
        dkeys, dvalues = (x.transpose(0, 1)[: sum(lengths)].split(lengths) for x in (dk, dv))
        return None, join(dq, q.size(1) // kv_heads).mul_(q.size(2) ** -0.5), *dkeys, *dvalues
