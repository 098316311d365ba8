"""A Turing judge for machines with no large model: a linear head on a frozen model's features.

A small model that is asked which reply is real answers at chance. Its features do know, and a
Bradley-Terry head fitted on (real - generated) reads them out:

    s = 1 + 6 * sigmoid(w . features(y) - w . features(y*))

There is no A/B order to be biased by. The head is refitted after each step on the latest pairs,
always after they were rated, so no reply is rated by a head that has seen it.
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
WIDE_WEIGHT = 0.3  # hundreds of hidden channels would otherwise drown a few telling statistics


def fit_head(gaps: Tensor, wide: int = 0) -> Tensor:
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
        value = F.softplus(-x @ weights).sum() + RIDGE / 2 * weights.square().sum()
        value.backward()
        return value

    solver.step(loss)
    return (weights.detach() * scale).float()


class FittedJudge:
    def __init__(self, run: Run) -> None:
        self.cfg, self.reader = run.cfg, Reader(run, run.cfg.reader or run.cfg.helper)
        self.state = {"gaps": torch.empty(0), "weights": torch.empty(0)}  # saved in checkpoints

    def gaps(self, rows: Sequence[Row], groups: Groups) -> list[Tensor]:
        """For each reply, the real one's features minus its own."""
        if not rows:
            return []
        texts = [[row["reply"], *replies] for row, replies in zip(rows, groups, strict=True)]
        table = torch.cat([*self.reader.features(rows, texts), style_features(rows, texts)], dim=1)
        return [gap for part in table.split(list(map(len, texts))) for gap in part[0] - part[1:]]

    def learn(self, gaps: list[Tensor]) -> None:
        """Every process fits on everyone's pairs, so all hold the same judge."""
        if everyone := parallel.gather(gaps):
            recent = torch.cat([self.state["gaps"], torch.stack(everyone)])[
                -self.cfg.judge_window :
            ]
            wide = self.reader.model.shape.channels
            self.state = {
                "gaps": recent,
                "weights": parallel.on_main(lambda: fit_head(recent, wide)),
            }

    def turing(self, rows: Sequence[Row], groups: Groups) -> list[list[float]]:
        gaps, weights = self.gaps(rows, groups), self.state["weights"]
        # Until it has seen a well-formed reply, it has no head and calls every pair a tie.
        margins = (gap @ weights if len(weights) else torch.zeros(()) for gap in gaps)
        ratings = [
            [1 + 6 * next(margins).neg().sigmoid().item() for _ in group] for group in groups
        ]
        if self.cfg.refit or not len(weights):
            self.learn(gaps)
        return ratings
