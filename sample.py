"""Sample a group of completions for each prompt, from one copy of that prompt's keys and values.

Axes: B prompts, G samples a prompt, L rows still writing, T new tokens, V vocabulary.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from tqdm import tqdm

import cpu
from group_cache import GroupCache
from model import Transformer
from shared_prompt import Ids, Prefix, pack_prompts, prefill


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    stop_ids: Collection[int] = ()
    group: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    presence_penalty: float = 0.0


@dataclass
class Completion:
    ids: Ids  # with the stop token, if it wrote one
    stopped: bool


def pick(logits: Tensor, uniforms: Tensor, how: Sampling) -> Tensor:
    """One token for each row of (L, V) logits, by inverting its CDF at a uniform number."""
    if how.temperature == 0:
        return logits.argmax(dim=-1)
    probabilities = (logits / how.temperature).softmax(dim=-1)
    order = None
    if how.top_k or how.top_p < 1:
        probabilities, order = probabilities.topk(min(how.top_k or logits.size(1), logits.size(1)))
        before = probabilities.cumsum(dim=-1) - probabilities
        probabilities = probabilities * (before < how.top_p * probabilities.sum(-1, keepdim=True))
    cdf = probabilities.cumsum(dim=-1)
    # 1 - u is above zero, so a token of no probability is never picked.
    index = torch.searchsorted(cdf, (1 - uniforms[:, None]) * cdf[:, -1:])
    index = index.clamp_(max=cdf.size(1) - 1)  # NaN logits: leave them for the loss to report
    return (index if order is None else order.gather(1, index))[:, 0]


@torch.inference_mode()
def decode(
    model: Transformer,
    prompts: Sequence[Ids],
    prefixes: Iterable[Prefix],
    seeds: Sequence[int],
    how: Sampling,
) -> list[list[Completion]]:
    """A group for each prompt. Its random numbers come from its own seed, whatever the batch."""
    device, group = model.device, how.group
    generators = (torch.Generator().manual_seed(seed) for seed in seeds)
    uniforms = torch.cat([torch.rand(group, how.max_tokens, generator=g) for g in generators])
    uniforms = uniforms.to(device)  # (B * G, T)
    cache = GroupCache(model, prefixes, [len(prompt) - 1 for prompt in prompts], group)
    starts = torch.tensor([[prompt[-1], len(prompt) - 1] for prompt in prompts], device=device)
    tokens, positions = starts.repeat_interleave(group, dim=0).T
    stop_ids = torch.tensor(list(how.stop_ids), dtype=torch.long, device=device)
    written = torch.full(uniforms.shape, -1, device=device)
    live = torch.arange(len(written), device=device)
    for time in range(how.max_tokens):
        cache.advance()
        hidden, _ = model.run(tokens, positions[live] + time, cache.attend)
        logits = model.lm_head(hidden).float()  # (L, V)
        if how.presence_penalty:
            seen = written[live, :time]
            logits.scatter_(1, seen, logits.gather(1, seen) - how.presence_penalty)
        written[live, time] = tokens = pick(logits, uniforms[live, time], how)
        going = ~torch.isin(tokens, stop_ids)
        if not going.all():
            tokens, live = tokens[going], live[going]
            if len(live) == 0:
                break
            cache.keep(going)
    rows = [[token for token in row if token >= 0] for row in written.tolist()]
    completions = [Completion(ids, ids[-1] in how.stop_ids) for ids in rows]
    return [completions[start : start + group] for start in range(0, len(completions), group)]


@torch.no_grad()
def sample(
    model: Transformer,
    prompts: Sequence[Ids],
    seeds: Sequence[int],
    how: Sampling,
    batch_tokens: int,
    cache_tokens: int,
    ready: Iterable[Prefix] = (),
) -> list[list[Completion]]:
    """Prefill `batch_tokens` and decode `cache_tokens` at a time.

    `ready` holds the prefixes of the first prompts, if the caller has already computed them.
    """
    padded = max(map(len, prompts), default=0) + how.group * how.max_tokens
    count = max(1, cache_tokens // padded)
    model, groups, ready = cpu.speed_up(model), [], iter(ready)

    def prefixes(batch: Sequence[Ids]) -> Iterator[Prefix]:
        yield from (known := list(islice(ready, count)))
        rest = batch[len(known) :]
        for piece in pack_prompts(rest, batch_tokens):
            yield from prefill(model, rest[piece])

    starts = range(0, len(prompts), count)
    for start in tqdm(starts, "sampling", leave=False, delay=1, disable=len(starts) < 2):
        part = slice(start, start + count)
        groups += decode(model, prompts[part], prefixes(prompts[part]), seeds[part], how)
    return groups
