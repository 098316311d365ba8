"""From a step's completions to their rewards: parse, ask the judge, apply reward.py's formulas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

import parallel
import reward
from chat import Chat
from data import prepare_data
from files import Row, read_rows, write_json
from fitted_judge import FittedJudge
from grpo import group_advantages
from judge import PromptedJudge, summary, try_controls
from llm import connect
from model import Transformer
from prompt import Output, policy_prompt, read, show_context, thought_text
from run import Run
from sample import Completion, Sampling, sample
from shared_prompt import Ids, score_each


@dataclass
class Rollout:
    output: Output
    score: float = math.nan  # the judge's rating, the similarity or the log-probability
    penalty: float = 0.0
    reward: float = math.nan


def is_prompted(run: Run) -> bool:
    return run.cfg.judge != "fitted" and run.cfg.reward != "logprob"


def check_judge(run: Run) -> None:
    """Stop before any training unless the judge is there and, if prompted, passes its controls."""
    cfg = run.cfg
    if cfg.reward == "turing" and cfg.judge == "fitted":
        run.folder(cfg.reader or cfg.helper)
    if not is_prompted(run) or not cfg.controls:
        return
    judge = PromptedJudge(connect(run, "judge"), cfg)
    prepare_data(run)
    controls = try_controls(judge, cfg.reward, read_rows(run.out / "data" / "rl.jsonl"))
    write_json(run.out / cfg.name / "controls.json", controls)
    if not controls["passed"]:
        raise ValueError(
            f"the judge {summary(controls)}. Training on it would chase noise. "
            "Use --judge fitted, or a larger model with --judge MODEL --judge-url URL"
        )
    parallel.say(f"The judge {summary(controls)}")


class Scorer:
    def __init__(self, run: Run, policy: Transformer, chat: Chat) -> None:
        self.cfg, self.policy, self.chat = run.cfg, policy, chat
        self.band = reward.LENGTH_BANDS[run.cfg.domain]
        self.fitted: FittedJudge | None = None
        self.prompted: PromptedJudge | None = None
        if is_prompted(run):
            self.prompted = PromptedJudge(connect(run, "judge"), run.cfg)
        elif run.cfg.reward == "turing":
            self.fitted = FittedJudge(run)
        self.latest: list[list[Rollout]] = []

    def __call__(self, rows: Sequence[Row], groups: list[list[Completion]]) -> Tensor:
        """(prompts, group) rewards. The rollouts behind them stay in `latest`, for the log."""
        self.latest = [[self.read(completion) for completion in group] for group in groups]
        judged = [[r for r in group if r.output.well_formed] for group in self.latest]
        scores = self.judge(rows, [[r.output for r in group] for group in judged])
        for row, group, values in zip(rows, judged, scores, strict=True):
            for rollout, value in zip(group, values, strict=True):
                self.grade(rollout, value, row["reply"])
        rewards = [rollout.reward for group in self.latest for rollout in group]
        return torch.tensor(rewards).reshape(len(rows), self.cfg.group)

    def read(self, completion: Completion) -> Rollout:
        """A malformed rollout is never judged: it comes last, or is left out if the run says so."""
        rollout = Rollout(read(completion, self.cfg, self.chat))
        left_out = self.cfg.mask_truncated and not completion.stopped
        if not rollout.output.well_formed and not left_out:
            rollout.reward = reward.malformed_reward(self.cfg.reward, self.band)
        return rollout

    def grade(self, rollout: Rollout, score: float, truth: str) -> None:
        rollout.score = rollout.reward = score
        if self.cfg.reward == "turing":
            rollout.reward = reward.turing_reward(score, reward.RATING_CAP if self.cfg.cap else 7)
        if self.cfg.length_band:
            rollout.penalty = reward.length_penalty(rollout.output.reply, truth, self.band)
            rollout.reward -= rollout.penalty

    def judge(self, rows: Sequence[Row], outputs: list[list[Output]]) -> list[list[float]]:
        replies = [[output.reply for output in group] for group in outputs]
        if self.cfg.reward == "logprob":
            return self.truth_logprobs(rows, outputs)
        if self.fitted:
            return self.fitted.turing(rows, replies)
        cases = list(zip(rows, replies, strict=True))
        if self.prompted:  # one process holds the judge and its cache
            return parallel.map_on_main(self.ask_prompted, cases)
        return [
            [reward.word_overlap(reply, row["reply"]) for reply in group] for row, group in cases
        ]

    def ask_prompted(self, cases: list[tuple[Row, list[str]]]) -> list[list[float]]:
        assert self.prompted
        ask = self.prompted.turing if self.cfg.reward == "turing" else self.prompted.similarity
        scores = ask([row for row, _ in cases], [replies for _, replies in cases])
        failed = [math.isnan(score) for group in scores for score in group]
        if len(failed) >= self.cfg.group and all(failed):
            raise ValueError(
                "the judge gave no usable answer in a whole step. The checkpoint is saved: "
                "mend the judge, or raise --api-tokens, and run the same command"
            )
        return scores

    def truth_logprobs(self, rows: Sequence[Row], outputs: list[list[Output]]) -> list[list[float]]:
        """How likely the policy finds the real reply after each of its own thoughts."""
        prompts = [policy_prompt(row, self.cfg, self.chat) for row in rows]
        truths = [self.chat.encode(f" {row['reply']}") for row in rows]
        groups = [
            [self.chat.encode(thought_text(output.thought)) + truth for output in group]
            for truth, group in zip(truths, outputs, strict=True)
        ]
        scores = score_each(self.policy, prompts, groups, self.cfg.batch_tokens)
        return [
            [reward.logprob_reward(next(scores).logprobs[-len(truth) :].tolist()) for _ in group]
            for truth, group in zip(truths, groups, strict=True)
        ]

    def warm_up(self, rows: list[Row], prompts: list[Ids], seeds: list[int], how: Sampling) -> None:
        """Give the fitted judge its first examples: each row's real reply, and one SFT sample."""
        parallel.say("Fitting the judge to tell real replies from the SFT policy's")
        cfg, one = self.cfg, replace(how, group=1)
        groups = sample(self.policy, prompts, seeds, one, cfg.batch_tokens, cfg.cache_tokens)
        outputs = [[read(completion, cfg, self.chat) for completion in group] for group in groups]
        self.judge(rows, [[output for output in group if output.well_formed] for group in outputs])

    def metrics(self) -> Row:
        """Means over every process's latest rollouts."""
        rollouts = parallel.gather([rollout for group in self.latest for rollout in group])
        judged = [rollout for rollout in rollouts if rollout.output.well_formed]
        scores = [rollout.score for rollout in judged if not math.isnan(rollout.score)]
        columns: dict[str, Sequence[float]] = {
            "reward": [rollout.reward for rollout in rollouts if not math.isnan(rollout.reward)],
            "score": scores,
            "penalty": [rollout.penalty for rollout in judged],
            "words": [len(reward.words(rollout.output.reply)) for rollout in judged],
            "malformed": [not rollout.output.well_formed for rollout in rollouts],
        }
        if self.cfg.reward == "turing":  # how often the judge picks the real reply
            columns["judge_accuracy"] = [0.5 if score == 4 else score < 4 for score in scores]
        means = {name: fmean(values) if values else None for name, values in columns.items()}
        return means | {"judge_failures": len(judged) - len(scores)}

    def show_one_group(self, rows: Sequence[Row], step: int, path: Path) -> None:
        """Save the step's first group, for the report."""
        if not (parallel.is_main() and rows):
            return
        group = self.latest[0]
        rewards = torch.tensor([[rollout.reward for rollout in group]])
        advantages = group_advantages(rewards, self.cfg.normalise)[0].tolist()
        shown = []
        for rollout, advantage in zip(group, advantages, strict=True):
            numbers = {"score": rollout.score, "penalty": rollout.penalty, "reward": rollout.reward}
            known = {name: None if math.isnan(value) else value for name, value in numbers.items()}
            shown.append(rollout.output._asdict() | known | {"advantage": advantage})
        context = show_context(rows[0]["context"], self.cfg.context_chars)
        write_json(
            path, {"step": step, "context": context, "truth": rows[0]["reply"], "rollouts": shown}
        )
