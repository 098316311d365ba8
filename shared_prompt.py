"""Run a prompt once, then run any number of continuations against its keys and values.

Sampling, SFT, the update, the reference and the local judges all go through `prefill`. Gradients
flow back through the shared keys and values, and equal those of one full row per continuation.

Axes: N continuation tokens, S prompt tokens, C channels, K key/value heads, D head size.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

import torch
from torch import Tensor

from attention import ALIGN, bundles, causal_attention
from model import KeysValues, Transformer

type Ids = list[int]
LOGIT_ROWS = 128  # tokens that reach the vocabulary at a time
SOFTMAX_ROWS = 16  # and of those, that are in fp32 at a time: few enough to stay in a CPU's cache
GPU_ROWS = 512  # for both, on a GPU, which fewer would leave idle


@dataclass
class Prefix:
    """A computed prompt. Its last token is held back, to be each continuation's first input."""

    cache: list[KeysValues]  # for each layer, (S, K, D) twice
    last: int

    def __len__(self) -> int:
        return len(self.cache[0][0])


@dataclass
class Scores:
    """What a model makes of each continuation token, all continuations end to end."""

    logprobs: Tensor  # (N,)
    entropies: Tensor  # (N,), no gradient
    hidden: Tensor  # (N, C), the state that predicted the token
    lengths: list[int]


def lay_out(model: Transformer, runs: list[Ids], starts: list[int]) -> tuple[Tensor, Tensor]:
    """The ids and positions of several runs of tokens, end to end."""
    ids = [*run for run in runs]
    positions = [
        start + i for run, start in zip(runs, starts, strict=True) for i in range(len(run))
    ]
    return torch.tensor(ids, device=model.device), torch.tensor(positions, device=model.device)


def common_length(a: Ids, b: Ids) -> int:
    """How much of b can be taken from a, leaving b one token of its own at least."""
    return len(list(takewhile(bool, map(operator.eq, a, b[:-1], strict=False))))


def shared_lengths(prompts: Sequence[Ids]) -> list[int]:
    return [0] + [common_length(a[:-1], b[:-1]) for a, b in pairwise(prompts)]


def prefill(model: Transformer, prompts: Sequence[Ids]) -> list[Prefix]:
    """Compute prompts of two tokens or more. What one shares with the one before is not redone."""
    shared = shared_lengths(prompts)
    fresh = [prompt[count:-1] for prompt, count in zip(prompts, shared, strict=True)]
    fresh[-1] += [0] * (-sum(map(len, fresh)) % ALIGN)  # unseen, and faster to multiply
    lengths = [len(run) for run in fresh]

    def whole(packed: Tensor) -> list[Tensor]:
        """Each prompt's keys (or values): the part that it borrows, then its own."""
        runs: list[Tensor] = []
        for own, count in zip(packed.split(lengths), shared, strict=True):
            runs.append(torch.cat([runs[-1][:count], own]) if count else own)
        return runs

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        runs = zip(q.split(lengths), whole(k), whole(v), strict=True)
        mixed = [causal_attention(queries, [seen]) for queries, *seen in runs]
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    _, cache = model.run(*lay_out(model, fresh, shared), attend, keys_only=True)
    layers = [list(zip(whole(k), whole(v), strict=True)) for k, v in cache]
    return [
        Prefix([(k[: len(prompt) - 1], v[: len(prompt) - 1]) for k, v in caches], prompt[-1])
        for prompt, *caches in zip(prompts, *layers, strict=True)
    ]


def hidden_states(
    model: Transformer, prefixes: Sequence[Prefix], groups: Sequence[Sequence[Ids]]
) -> Tensor:
    """(N, C): the state that predicts each token of each prefix's group of continuations."""
    pairs = [(prefix, ids) for prefix, group in zip(prefixes, groups, strict=True) for ids in group]
    inputs = [[prefix.last, *ids[:-1]] for prefix, ids in pairs]
    calls = [
        (prefix, bundle)
        for prefix, group in zip(prefixes, groups, strict=True)
        for bundle in bundles([len(ids) for ids in group], model.device)
    ]
    sizes = [sum(bundle) for _, bundle in calls]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        runs = zip(calls, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
        return torch.cat(
            [
                causal_attention(queries, [prefix.cache[layer], own], bundle)
                for (prefix, bundle), queries, *own in runs
            ]
        )

    return model.run(*lay_out(model, inputs, [len(prefix) for prefix, _ in pairs]), attend)[0]


def score(
    model: Transformer,
    prefixes: Sequence[Prefix],
    groups: Sequence[Sequence[Ids]],
    temperature: float = 1.0,
) -> Scores:
    """Log-probabilities of each prefix's continuations, without ever holding all their logits."""
    hidden = hidden_states(model, prefixes, groups)
    continuations = [*group for group in groups]
    targets = torch.tensor([*ids for ids in continuations], device=model.device)
    size = GPU_ROWS if hidden.is_cuda else LOGIT_ROWS
    pieces = zip(hidden.split(size), targets.split(size), strict=True)
    results = [read_out(model, states, wanted, temperature) for states, wanted in pieces]
    logprobs, entropies = map(torch.cat, zip(*results, strict=True))
    return Scores(logprobs, entropies, hidden, [len(ids) for ids in continuations])


def read_out(
    model: Transformer, states: Tensor, wanted: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """From states (N, C), the log-probabilities of the wanted tokens and the entropies, (N,)."""
    logits = model.lm_head(states.detach())  # (N, V)
    chosen, entropies = [], []
    size = GPU_ROWS if logits.is_cuda else SOFTMAX_ROWS
    for rows, ids in zip(logits.split(size), wanted.split(size), strict=True):
        scaled = rows.float().div_(temperature)
        everything, probabilities = scaled.log_softmax(dim=-1), scaled.softmax(dim=-1)
        chosen.append(everything.gather(1, ids[:, None])[:, 0])
        entropies.append(-everything.mul_(probabilities).sum(dim=-1))
        if states.requires_grad:  # overwrite each logit with minus d logprob / d logit
            places = torch.arange(len(ids), device=ids.device), ids
            probabilities[places] -= 1  # before bf16 rounds 0.999 to 1
            rows.copy_(probabilities)
    logprobs = torch.cat(chosen)
    if states.requires_grad:
        # The head is frozen, so d logprob / d state is known now and the logits can go.
        slope = logits @ model.lm_head.weight / -temperature
        logprobs = logprobs + ((states - states.detach()) * slope).sum(dim=-1)
    return logprobs, torch.cat(entropies)


def pack_prompts(prompts: Sequence[Ids], budget: int, extra: Sequence[int] = ()) -> Iterator[slice]:
    """Runs of prompts that, with each one's `extra`, take `budget` tokens at most, or are alone."""
    start = total = 0
    for index, (prompt, shared) in enumerate(zip(prompts, shared_lengths(prompts), strict=False)):
        size = len(prompt) + (extra[index] if extra else 0)
        if index > start and total + size - shared > budget:
            yield slice(start, index)
            start, total = index, 0
        total += size - shared if index > start else size
    if prompts:
        yield slice(start, len(prompts))


@torch.no_grad()
def score_each(
    model: Transformer, prompts: Sequence[Ids], groups: Sequence[Sequence[Ids]], budget: int
) -> Iterator[Scores]:
    """The scores of one continuation after another, computed about `budget` tokens at a time."""
    prompts = [prompt for prompt, group in zip(prompts, groups, strict=True) if group]
    groups = [group for group in groups if group]
    for part in pack_prompts(prompts, budget, [sum(map(len, group)) for group in groups]):
        scores = score(model, prefill(model, prompts[part]), groups[part])
        columns = (
            x.split(scores.lengths) for x in (scores.logprobs, scores.entropies, scores.hidden)
        )
        for logprobs, entropies, hidden in zip(*columns, strict=True):
            yield Scores(logprobs, entropies, hidden, [len(logprobs)])
