"""What a fitted judge or detector sees of a reply: a frozen model's reading, and surface style.

Axes: n replies (all rows' groups end to end), F features, C the model's channels.
"""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from chat import Chat
from files import Row
from prompt import own_turns, show_context
from reward import word_overlap, word_runs, words
from run import Run
from shared_prompt import Ids, Scores, score_each

type Groups = Sequence[Sequence[str]]

HABITS = [re.compile(pattern) for pattern in (
    r"^[a-z]", r"^[^\w\s]", r"\w$", r"\.$", r"\?$", r"!$", r"\n", r",", r"[.!?] ", r"!", r"\?",
    r"\.\.\.|…", r"[()]", r'["“”]', r"'", r"’", r"[:;]", r"[-—]", r"[*_/&\[\]]", r"\d", r"  ",
    r"\b[A-Z]{2,}\b", r"\b[A-Z][a-z]", r"\bi\b", r"\bI\b", r"(?i)\byou", r"[\u2600-\U0010ffff]",
)]  # fmt: skip
STATISTICS = 7  # how many Reader.features gives
LENGTH_STEPS = (2, 4, 8, 12, 18, 27, 40)  # with these a linear head sees the spread of lengths


def habits(text: str) -> list[float]:
    return [math.log1p(len(habit.findall(text))) for habit in HABITS]


def copied_share(text: str, source: str, length: int) -> float:
    runs, known = word_runs(text, length), set(word_runs(source, length))
    return sum(run in known for run in runs) / max(len(runs), 1)


def style_features(rows: Sequence[Row], groups: Groups) -> Tensor:
    """(n, F): habits of writing, how far they lie from this user's own, length and echoes."""
    table = []
    for row, replies in zip(rows, groups, strict=True):
        own = [turn["text"] for turn in own_turns(row["history"])] or [""]
        usual = torch.tensor([habits(text) for text in own]).sign().mean(dim=0).tolist()
        usual_length = sum(math.log1p(len(words(text))) for text in own) / len(own)
        context, history = " ".join(turn["text"] for turn in row["context"]), " ".join(own)
        for reply in replies:
            found, counts = words(reply), habits(reply)
            length = math.log1p(len(found))
            table.append([
                *counts,
                sum(abs(bool(count) - share) for count, share in zip(counts, usual, strict=True)),
                length,
                abs(length - usual_length),
                *(len(found) > step for step in LENGTH_STEPS),
                len(set(found)) / max(len(found), 1),
                sum(map(len, found)) / max(len(found), 1),
                word_overlap(reply, context),
                copied_share(reply, context, 3),
                copied_share(reply, history, 1),
                copied_share(reply, history, 3),
            ])  # fmt: skip
    return torch.tensor(table)


class Reader:
    """A frozen language model, reading replies as the next line of a plain transcript."""

    def __init__(self, run: Run, name: str) -> None:
        self.cfg, self.encode, self.model = run.cfg, Chat(run.folder(name)).encode, run.load(name)

    def score(self, prompts: Sequence[Ids], groups: Sequence[Sequence[Ids]]) -> list[Scores]:
        return list(score_each(self.model, prompts, groups, self.cfg.batch_tokens))

    def read(self, transcripts: Sequence[str], groups: Groups) -> list[Scores]:
        prompts = [self.encode(f"A conversation.\n{text}\nMe:") for text in transcripts]
        replies = [[self.encode(f" {reply}\n") for reply in group] for group in groups]
        return self.score(prompts, replies)

    def features(self, rows: Sequence[Row], groups: Groups) -> tuple[Tensor, Tensor]:
        """Mean hidden states (n, C), and likelihood statistics (n, F), the context's gain first."""
        contexts = [show_context(row["context"], self.cfg.context_chars) for row in rows]
        states, statistics = [], []
        in_context, alone = self.read(contexts, groups), self.read([""] * len(rows), groups)
        for scores, bare in zip(in_context, alone, strict=True):
            logprobs, entropy = scores.logprobs, scores.entropies.mean()
            states.append(scores.hidden.float().mean(dim=0))
            statistics.append(torch.stack([
                logprobs.mean() - bare.logprobs.mean(),
                logprobs.mean(),
                logprobs.min(),
                logprobs.std(correction=0),
                entropy,
                logprobs.mean() + entropy,
                logprobs.new_tensor(len(logprobs)).log(),
            ]))  # fmt: skip
        return torch.stack(states).cpu(), torch.stack(statistics).cpu()
