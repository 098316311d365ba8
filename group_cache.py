"""Keys and values while decoding: a prompt's once, then a slot for each sample at each step.

A group's queries meet all of that in one product, and a mask hides the other samples' slots.

Axes: B prompts, G samples a prompt, L rows still writing, S cached tokens, K key/value heads,
R query heads for each of those, D head size.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from attention import ALIGN
from model import Transformer
from shared_prompt import Prefix

GROWTH = 16  # decoding steps that the cache makes room for at a time


class GroupCache:
    def __init__(
        self, model: Transformer, prefixes: Iterable[Prefix], lengths: list[int], group: int
    ) -> None:
        """The prefixes may come one by one, so that each is freed once it is copied in."""
        shape, like = model.shape, model.lm_head.weight
        self.group, self.used = group, max(lengths)
        self.heads = (shape.kv_heads, shape.heads // shape.kv_heads)  # K, R
        size = (len(lengths), shape.kv_heads, self.next_size(), shape.head_size)  # (B, K, S, D)
        self.layers = [[like.new_zeros(size), like.new_zeros(size)] for _ in range(shape.layers)]
        self.mask = like.new_full((len(lengths), group, size[2]), -torch.inf)  # (B, G, S)
        for index, prefix in enumerate(prefixes):
            self.mask[index, :, : len(prefix)] = 0
            for (keys, values), (k, v) in zip(self.layers, prefix.cache, strict=True):
                keys[index, :, : len(k)] = k.transpose(0, 1)
                values[index, :, : len(v)] = v.transpose(0, 1)
        rows = torch.arange(len(lengths) * group, device=like.device)
        self.prompt_of, self.sample_of = rows // group, rows % group  # (L,)

    def next_size(self) -> int:
        size = self.used + GROWTH * self.group
        return size + -size % ALIGN

    def advance(self) -> None:
        """Open the next step's slots, and work out what every layer will need."""
        if self.used + self.group > self.mask.size(2):
            room = self.next_size() - self.mask.size(2)
            self.mask = F.pad(self.mask, (0, room), value=-torch.inf)
            for layer in self.layers:
                layer[:] = (F.pad(x, (0, 0, 0, room)) for x in layer)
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
