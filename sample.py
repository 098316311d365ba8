"""Sample a group of completions for each prompt, from one copy of that prompt's keys and values.

Axes: B prompts, G samples a prompt, L rows still writing, S cached tokens, T new tokens,
K key/value heads, R query heads for each of those, D head size, V vocabulary.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import cpu
from attention import ALIGN
from model import Transformer
from shared_prompt import Ids, Prefix, pack_prompts, prefill

GROWTH = 16  # decoding steps that the cache makes room for at a time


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


class GroupCache:
    """Keys and values while decoding: a prompt's once, then a slot for each sample at each step.

    A group's queries meet all of that in one product, and a mask hides the other samples' slots.
    """

    def __init__(self, prefixes: Sequence[Prefix], group: int, heads: int) -> None:
        first = prefixes[0].cache[0][0]
        self.layers = []
        for layer in zip(*(prefix.cache for prefix in prefixes), strict=True):
            padded = [pad_sequence(list(x), batch_first=True) for x in zip(*layer, strict=True)]
            self.layers.append([x.transpose(1, 2) for x in padded])  # (B, K, S, D) twice
        zeros = [first.new_zeros(len(prefix)) for prefix in prefixes]
        mask = pad_sequence(zeros, batch_first=True, padding_value=-torch.inf)
        self.mask = mask[:, None].repeat(1, group, 1)  # (B, G, S)
        rows = torch.arange(len(prefixes) * group, device=first.device)
        self.prompt_of, self.sample_of = rows // group, rows % group  # (L,)
        self.group, self.used = group, mask.size(1)
        self.heads = (first.size(1), heads // first.size(1))  # K, R

    def advance(self) -> None:
        """Open the next step's slots, and work out what every layer will need."""
        if self.used + self.group > self.mask.size(2):
            room = GROWTH * self.group
            room += -(self.mask.size(2) + room) % ALIGN
            self.mask = F.pad(self.mask, (0, room), value=-torch.inf)
            for layer in self.layers:
                layer[:] = (F.pad(x, (0, 0, 0, room)).contiguous() for x in layer)
        self.slots = self.used + self.sample_of
        self.mask[self.prompt_of, self.sample_of, self.slots] = 0
        self.used += self.group
        kv_heads, repeats = self.heads
        mask = self.mask[:, None, :, None].expand(-1, kv_heads, -1, repeats, -1)  # (B, K, G, R, S)
        self.bias = mask.flatten(0, 1).flatten(1, 2)  # (B * K, G * R, S)
        # Where each live query lies in the (B, K, G, R) grid, and the reverse. A finished
        # sample's places get query 0, and nothing reads their results.
        places = torch.arange(mask[..., 0].numel(), device=mask.device).view(mask.shape[:-1])
        self.place_of = places[self.prompt_of, :, self.sample_of].flatten()  # (L * K * R,)
        self.query_at = torch.zeros_like(places).flatten()
        self.query_at[self.place_of] = torch.arange(len(self.place_of), device=mask.device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (keys, values), size = self.layers[layer], q.size(2)
        keys[self.prompt_of, :, self.slots], values[self.prompt_of, :, self.slots] = k, v
        queries = q.flatten(0, 1).index_select(0, self.query_at).view(len(self.bias), -1, size)
        scores = queries.mul_(size**-0.5).bmm(keys.flatten(0, 1).mT).add_(self.bias)
        mixed = scores.softmax(dim=-1).bmm(values.flatten(0, 1))  # (B * K, G * R, D)
        return mixed.flatten(0, 1).index_select(0, self.place_of).view(q.shape)

    def keep(self, rows: Tensor) -> None:
        """Drop finished rows. Finished prompts are copied out only when they are half of all."""
        self.prompt_of, self.sample_of = self.prompt_of[rows], self.sample_of[rows]
        prompts, renumbered = self.prompt_of.unique(return_inverse=True)
        if 2 * len(prompts) <= len(self.mask):
            for layer in self.layers:
                layer[:] = (x[prompts] for x in layer)
            self.mask, self.prompt_of = self.mask[prompts], renumbered


@torch.inference_mode()
def decode(
    model: Transformer, prefixes: Sequence[Prefix], seeds: Sequence[int], how: Sampling
) -> list[list[Completion]]:
    """A group for each prefix. Its random numbers come from its own seed, whatever the batch."""
    device, group = model.device, how.group
    generators = (torch.Generator().manual_seed(seed) for seed in seeds)
    uniforms = torch.cat([torch.rand(group, how.max_tokens, generator=g) for g in generators])
    uniforms = uniforms.to(device)  # (B * G, T)
    cache = GroupCache(prefixes, group, model.shape.heads)
    starts = torch.tensor([[prefix.last, len(prefix)] for prefix in prefixes], device=device)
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
    starts = range(0, len(prompts), count)
    for start in tqdm(starts, "sampling", leave=False, delay=1, disable=len(starts) < 2):
        part = slice(start, start + count)
        prefixes = list(islice(ready, count))
        rest = prompts[part][len(prefixes) :]
        for piece in pack_prompts(rest, batch_tokens):
            prefixes += prefill(model, rest[piece])
        groups += decode(model, prefixes, seeds[part], how)
    return groups
