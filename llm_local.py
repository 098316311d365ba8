"""A helper model that is a checkpoint on this machine."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched

import torch

import cpu
from chat import Chat
from config import flag
from files import seed_of
from llm_base import LLM, Question, Style, user
from model import Transformer
from parallel import progress
from run import Run
from sample import Sampling, sample
from shared_prompt import Ids, common_length, hidden_states, prefill

LOCAL_BATCH = 64  # questions between writes to the cache


class LocalModel(LLM):
    rating_method = "expected rating under the next-token distribution"

    def __init__(self, run: Run, role: str, name: str) -> None:
        super().__init__(run, role, name)
        try:
            self.chat = Chat(run.folder(name))
        except ValueError as error:
            raise ValueError(
                f"{error}. If a server has this model, give {flag(role)}-url"
            ) from None
        self.identity = run.revisions[name]

    @cached_property
    def model(self) -> Transformer:
        return cpu.speed_up(self.run.load(self.name))  # so that only one copy is kept

    def encode(self, question: Question) -> Ids:
        ids = self.chat.prompt(question.messages, question.start)
        if len(ids) > self.model.shape.max_tokens:
            raise ValueError(
                f"a prompt of {len(ids)} tokens is too long for {self.name}: "
                "lower --history-chars or --context-chars"
            )
        return ids

    def answer(
        self, questions: dict[str, Question], style: Style
    ) -> Iterator[dict[str, str | None]]:
        cfg, keys = self.run.cfg, list(questions)
        stop_ids = self.chat.stop_ids | (self.chat.newline_ids if style.one_line else set())
        how = Sampling(style.max_tokens, stop_ids, temperature=style.temperature)
        for batch in batched(keys, LOCAL_BATCH, strict=False):
            prompts = [self.encode(questions[key]) for key in batch]
            seeds = [seed_of(key) for key in batch]
            groups = sample(self.model, prompts, seeds, how, cfg.batch_tokens, cfg.cache_tokens)
            answers: dict[str, str | None] = {}
            for key, prompt, (completion,) in zip(batch, prompts, groups, strict=True):
                answers[key] = (questions[key].start + self.chat.decode(completion.ids)).strip()
                self.usage.update(prompt_tokens=len(prompt), answer_tokens=len(completion.ids))
            yield answers

    @torch.no_grad()
    def rate(self, groups: Sequence[Sequence[str]]) -> list[list[float]]:
        # Some tokenizers write " 5" as one token and some as two; every one-token spelling counts.
        start = "Rating:" if len(self.chat.encode(" 5")) == 1 else "Rating: "
        spellings = [(self.chat.encode(f"{gap}{n}"), n) for n in range(1, 8) for gap in ("", " ")]
        digits = {ids[0]: rating for ids, rating in spellings if len(ids) == 1}
        values = torch.tensor(list(digits.values()), dtype=torch.float32)
        ratings: list[list[float]] = []
        for group in progress(groups, self.role, leave=False):
            prompts = [self.encode(Question(user(text), start)) for text in group]
            if not prompts:
                ratings.append([])
                continue
            shared = min(common_length(prompts[0], prompt) for prompt in prompts)
            # One more token, whichever: it is the state that predicts it that we want.
            rests = [[*prompt[shared:], 0] for prompt in prompts]
            hidden = hidden_states(self.model, prefill(self.model, [prompts[0][:shared]]), [rests])
            last = hidden[torch.tensor([len(rest) for rest in rests]).cumsum(0) - 1]
            logits = last.float() @ self.model.lm_head.weight[list(digits)].float().T
            ratings.append((logits.softmax(dim=-1).cpu() @ values).tolist())
            self.usage.update(calls=len(prompts), prompt_tokens=shared + sum(map(len, rests)))
        self.save_usage()
        return ratings
