"""Causal attention of new tokens over a longer run of keys, in memory linear in that run.

Axes: T new tokens, S keys (the last T are their own), K key/value heads, R query heads for each
of those, H = K * R, D head size.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model import native_dtype

BLOCK = 128  # new tokens at a time, without the fused kernel
ALIGN = 32  # tokens are padded to a multiple: a ragged end slows softmax and products
Lengths = tuple[int, ...]
# The lengths of one run of new tokens, or of one of `bundles`, whose runs do not see each other;
# and the pieces of keys and values that they attend to, which end to end are (S, K, D).
Call = tuple[Lengths, Sequence[Sequence[Tensor]]]


def has_fused_kernel(x: Tensor) -> bool:
    native = x.is_cuda and x.dtype == torch.bfloat16 == native_dtype(x.device)
    return native and torch.backends.cuda.is_flash_attention_available()


def bundles(lengths: list[int], like: Tensor) -> list[Lengths]:
    """A group's continuations, as the calls to make. Short ones share a block, if there are any."""
    calls: list[Lengths] = []
    for length in lengths:
        if calls and sum(calls[-1]) + length <= BLOCK and not has_fused_kernel(like):
            calls[-1] += (length,)
        else:
            calls.append((length,))
    return calls


def causal_attention(q: Tensor, calls: Sequence[Call]) -> Tensor:
    """The queries (T, H, D) of all the calls, end to end, give (T, H, D)."""
    sizes = tuple(sum(bundle) for bundle, _ in calls)
    if has_fused_kernel(q):
        return fused(q, sizes, [pieces for _, pieces in calls])
    mixed = [
        Blockwise.apply(bundle, queries, *(k for k, _ in pieces), *(v for _, v in pieces))
        for queries, (bundle, pieces) in zip(q.split(sizes), calls, strict=True)
    ]
    return torch.cat(mixed) if len(mixed) > 1 else mixed[0]


def fused(q: Tensor, sizes: Lengths, runs: list[Sequence[Sequence[Tensor]]]) -> Tensor:
    """FlashAttention, once for all the runs. It is told where each starts, and builds no mask."""
    k, v = map(torch.cat, zip(*chain(*runs), strict=True))
    seen = tuple(sum(len(keys) for keys, _ in pieces) for pieces in runs)
    layout = starts(sizes, q.device), starts(seen, q.device), max(sizes), max(seen)
    options = dict(dropout_p=0.0, is_causal=True, return_debug_mask=False)
    return torch.ops.aten._flash_attention_forward(q, k, v, *layout, **options)[0]


@lru_cache(maxsize=16)  # every layer asks, and a copy to the GPU waits for it
@torch.inference_mode(False)  # a pass with gradients may ask next
def starts(lengths: Lengths, device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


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
