"""Prompted judges, and the control pairs that one must pass before it is trusted."""

import math
import random
from collections.abc import Sequence
from statistics import fmean

import reward
from config import Config
from files import Row
from llm_base import LLM, Question, Style, user
from prompt import show_context, show_history

type Groups = Sequence[Sequence[str]]  # the replies to judge, for each row
SCORING = Style(max_tokens=256)

ASSISTANT_REPLIES = (
    "Great question! There are several factors to consider here. First, assess your goals. "
    "Second, weigh the pros and cons. I hope this helps!",
    "Thank you for sharing this. It's completely understandable to feel that way. Please let me "
    "know if there's anything else I can assist you with.",
    "Certainly! It's important to note that every situation is unique, so I recommend consulting "
    "a qualified professional for personalized guidance.",
)


class PromptedJudge:
    """Judges see the history and the context, never the persona."""

    def __init__(self, model: LLM, cfg: Config) -> None:
        self.model, self.cfg = model, cfg

    def sees(self, row: Row) -> tuple[str, str]:
        history = show_history(row["history"], self.cfg.history_chars)
        return history, show_context(row["context"], self.cfg.context_chars)

    def both_orders(self, rows: Sequence[Row], groups: Groups) -> list[list[tuple[float, float]]]:
        """Each reply's rating in slot B and in slot A, both turned so that 7 favours it."""
        prompts = [
            [
                reward.turing_prompt(*self.sees(row), *pair)
                for reply in replies
                for pair in ((row["reply"], reply), (reply, row["reply"]))
            ]
            for row, replies in zip(rows, groups, strict=True)
        ]
        return [
            [(as_b, 8 - as_a) for as_b, as_a in zip(ratings[::2], ratings[1::2], strict=True)]
            for ratings in self.model.rate(prompts)
        ]

    def turing(self, rows: Sequence[Row], groups: Groups) -> list[list[float]]:
        """The mean of both orders cancels a taste for a slot; if either fails, it is NaN."""
        return [[fmean(pair) for pair in pairs] for pairs in self.both_orders(rows, groups)]

    def ask_scores(self, prompts: list[str], counts: list[int]) -> list[list[float]]:
        def usable(at: int, text: str) -> bool:
            return not math.isnan(reward.parse_scores(text, counts[at])[0])

        answers = self.model.ask([Question(user(text)) for text in prompts], SCORING, usable)
        return list(map(reward.parse_scores, answers, counts, strict=True))

    def similarity(self, rows: Sequence[Row], groups: Groups) -> list[list[float]]:
        """One call for each group."""
        asked = [(row, replies) for row, replies in zip(rows, groups, strict=True) if replies]
        prompts = [reward.similarity_prompt(*self.sees(r), r["reply"], group) for r, group in asked]
        scores = iter(self.ask_scores(prompts, [len(replies) for _, replies in asked]))
        return [next(scores) if replies else [] for replies in groups]

    def specificity(self, rows: Sequence[Row], groups: Groups) -> list[list[float]]:
        pairs = ((row, reply) for row, group in zip(rows, groups, strict=True) for reply in group)
        prompts = [reward.specificity_prompt(*self.sees(row), reply) for row, reply in pairs]
        scores = iter(self.ask_scores(prompts, [2] * len(prompts)))
        return [[fmean(next(scores)) for _ in replies] for replies in groups]

    def margins(self, kind: str, rows: list[Row], foils: Groups) -> list[list[tuple[float, float]]]:
        """How far the real reply beats each foil, when it is shown first and when second."""
        if kind == "turing":
            return [[(4 - b, 4 - a) for b, a in pairs] for pairs in self.both_orders(rows, foils)]
        cases = [(row, foil) for row, group in zip(rows, foils, strict=True) for foil in group]
        first = self.similarity([r for r, _ in cases], [[r["reply"], foil] for r, foil in cases])
        second = self.similarity([r for r, _ in cases], [[foil, r["reply"]] for r, foil in cases])
        found = iter((a[0] - a[1], b[1] - b[0]) for a, b in zip(first, second, strict=True))
        return [[next(found) for _ in group] for group in foils]


def foils_for(row: Row, rows: Sequence[Row], rng: random.Random) -> dict[str, str]:
    """Replies that are plainly not the real one."""
    foils = {"assistant style": rng.choice(ASSISTANT_REPLIES)}
    if elsewhere := [other for other in rows if other["context"][:1] != row["context"][:1]]:
        foils["another thread"] = rng.choice(elsewhere)["reply"]
    pieces = row["reply"].split()
    foils["shuffled words"] = " ".join(rng.sample(pieces, len(pieces)))
    return {kind: foil for kind, foil in foils.items() if foil.split() != pieces}


def try_controls(judge: PromptedJudge, kind: str, rows: list[Row]) -> Row:
    """Test the judge's `turing` or `sim` prompt on pairs with known answers. A tie counts half."""
    rng = random.Random(judge.cfg.seed)
    chosen = rng.sample(rows, min(judge.cfg.controls, len(rows)))
    foils = [foils_for(row, rows, rng) for row in chosen]
    margins = judge.margins(kind, chosen, [list(group.values()) for group in foils])
    cases = [case for f, m in zip(foils, margins, strict=True) for case in zip(f, m, strict=True)]
    answered = [(foil, a, b) for foil, (a, b) in cases if not math.isnan(a + b)]

    def share_above_zero(values: list[float]) -> float:
        return fmean([0.5 if abs(v) < 1e-9 else v > 0 for v in values] or [0.5])

    accuracy = share_above_zero([a + b for _, a, b in answered])
    failures = 1 - len(answered) / len(cases)
    needed = max(0.65, 0.5 + 2.33 * 0.5 / math.sqrt(max(len(answered), 1)))  # 99% above chance
    return {
        "judge": judge.model.name,
        "method": judge.model.rating_method if kind == "turing" else "the last 'Scores:' line",
        "pairs": len(cases),
        "accuracy": accuracy,
        "needed": needed,
        "by_foil": {
            name: share_above_zero([a + b for foil, a, b in answered if foil == name])
            for name in sorted({foil for foil, _, _ in answered})
        },
        "first_slot": share_above_zero([m for _, a, b in answered for m in (a, -b)]),
        "failures": failures,
        "passed": accuracy >= needed and failures <= 0.25,
    }


def summary(controls: Row) -> str:
    by_foil = ", ".join(f"{name} {value:.2f}" for name, value in controls["by_foil"].items())
    return (
        f"{controls['judge']} is {'' if controls['passed'] else 'not '}clearly above chance on "
        f"{controls['pairs']} control pairs: accuracy {controls['accuracy']:.2f}, where "
        f"{min(controls['needed'], 1):.2f} is needed ({by_foil or 'none answered'}); "
        f"it favours the first slot in {controls['first_slot']:.0%} of calls, "
        f"and fails on {controls['failures']:.0%} of pairs"
    )
