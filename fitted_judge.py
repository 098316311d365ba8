"""A Turing judge for machines with no large model: a linear head on a frozen model's features.

A small model that is asked which reply is real answers at chance. Its features do know, and a
Bradley-Terry head fitted on (real - generated) reads them out:

    s = 1 + 6 * sigmoid(w . features(y) - w . features(y*))

There is no A/B order to be biased by. The head is refitted after each step, so no sample is rated
by a head that has seen it. It remembers only recent samples, or it would go on punishing habits
that the policy has dropped. Real replies are scarce and never go stale, so it keeps far more.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import parallel
from features import Groups, Reader, style_features
from files import Row
from run import Run

RIDGE = 30.0
REAL_WINDOWS = 4  # it remembers this many times as many real replies as samples
WIDE_WEIGHT = 0.3  # hundreds of hidden channels would otherwise drown a few telling statistics


def fit_head(gaps: Tensor, wide: int = 0, ridge: float = RIDGE) -> Tensor:
    """Weights w (F,) that make w . gap positive, for (pairs, F) gaps of real minus generated.

    Ridge logistic regression on standardised features, the first `wide` of them held back more.
    """
    scale = 1 / gaps.double().square().mean(dim=0).sqrt().clamp(min=1e-3)
    scale[:wide] *= WIDE_WEIGHT
    x = gaps.double() * scale
    weights = torch.zeros_like(scale, requires_grad=True)
    solver = torch.optim.LBFGS([weights], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        value = F.softplus(-x @ weights).sum() + ridge / 2 * weights.square().sum()
        value.backward()
        return value

    solver.step(loss)
    return (weights.detach() * scale).float()


class FittedJudge:
    def __init__(self, run: Run) -> None:
        self.cfg, self.reader = run.cfg, Reader(run, run.cfg.reader or run.cfg.helper)
        # Saved in checkpoints: the latest replies' features (replies, F), and the head (F,).
        self.state = {name: torch.empty(0) for name in ("real", "generated", "weights")}

    def read(self, rows: Sequence[Row], groups: Groups) -> list[Tensor]:
        """For each row, (1 + replies, F): the real reply's features, then the group's."""
        if not rows:
            return []
        texts = [[row["reply"], *replies] for row, replies in zip(rows, groups, strict=True)]
        table = torch.cat([*self.reader.features(rows, texts), style_features(rows, texts)], dim=1)
        return list(table.split(list(map(len, texts))))

    def learn(self, tables: list[Tensor]) -> None:
        """Every process fits on everyone's replies, so all hold the same judge."""
        tables, window = parallel.gather(tables), self.cfg.judge_window
        real = torch.cat([self.state["real"], *(table[:1] for table in tables)])
        real = real[-REAL_WINDOWS * window :]
        generated = torch.cat([self.state["generated"], *(table[1:] for table in tables)])[-window:]
        self.state |= {"real": real, "generated": generated}
        if len(generated):
            pairs = torch.arange(max(len(real), len(generated)))
            gaps = real[pairs % len(real)] - generated[pairs % len(generated)]
            wide = self.reader.model.shape.channels
            ridge = RIDGE * len(pairs) / len(generated)  # a reused sample is no new evidence
            self.state["weights"] = parallel.on_main(lambda: fit_head(gaps, wide, ridge))

    def turing(self, rows: Sequence[Row], groups: Groups) -> list[list[float]]:
        tables, weights = self.read(rows, groups), self.state["weights"]
        ratings = []
        for table in tables:
            # Until it has seen a well-formed reply, it has no head and calls every pair a tie.
            scores = table @ weights if len(weights) else torch.zeros(len(table))
            ratings.append((1 + 6 * (scores[1:] - scores[0]).sigmoid()).tolist())
        if self.cfg.refit or not len(weights):
            self.learn(tables)
        return ratings
