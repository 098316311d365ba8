"""Turing-RL: train a model by GRPO to write what a particular person would write next.

    python train_rl.py --domain reddit

Each step samples a group of replies to each prompt, has a judge compare them with the real reply,
and moves the policy toward the group's better ones. Earlier stages that are missing run first,
the evaluation runs last, and the same command resumes.

One departure from the textbook: a prompt is computed once for its whole group (shared_prompt.py).
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import grpo
import lora
import parallel
from chat import Chat
from config import Config
from eval import check_evaluators, evaluate
from files import Row, seed_of
from model import Transformer
from prompt import policy_prompt
from run import Run, command
from sample import Completion, Sampling, sample
from scoring import Scorer, check_judge
from shared_prompt import Ids, Prefix, pack_prompts, prefill, score
from train_sft import prepare_sft
from training import (
    Checkpoints,
    apply_gradients,
    batch_at,
    load_policy,
    make_optimizer,
    read_checkpoint,
    steps_done,
)

Groups = list[list[Completion]]


def grpo_step(
    policy: Transformer,
    optimizer: torch.optim.AdamW,
    prompts: list[Ids],
    seeds: list[int],
    reward: Callable[[Groups], Tensor],
    how: Sampling,
    cfg: Config,
) -> Row:
    """Sample, score, compare within each group, update."""
    # Sampling and the update need the same pass over the prompts, so we keep its graph for as
    # many of them as memory allows.
    parts = list(
        pack_prompts(prompts, cfg.batch_tokens, [how.group * how.max_tokens] * len(prompts))
    )
    kept = [
        prefill(policy, prompts[p])
        for p in parts
        if sum(map(len, prompts[: p.stop])) <= cfg.kept_tokens
    ]
    groups = sample(policy, prompts, seeds, how, cfg.batch_tokens, cfg.cache_tokens, sum(kept, []))

    rewards = reward(groups)  # (prompts, group); NaN where the judge failed
    advantages = grpo.group_advantages(rewards, cfg.normalise)

    totals = torch.zeros(4)
    for part in parts:
        prefixes = kept.pop(0) if kept else prefill(policy, prompts[part])
        scored = ~rewards[part].isnan()
        totals += backward(
            policy, prompts[part], prefixes, groups[part], advantages[part], scored, cfg
        )
    metrics = apply_gradients(optimizer, totals[0].item(), int(totals[1]), cfg.max_grad_norm)
    kl, entropy = (parallel.add_up(totals[2:]) / max(metrics["tokens"], 1)).tolist()
    return metrics | {"kl": kl, "entropy": entropy}


def backward(
    policy: Transformer,
    prompts: list[Ids],
    prefixes: list[Prefix],
    groups: Groups,
    advantages: Tensor,
    scored: Tensor,
    cfg: Config,
) -> Tensor:
    """Add a few groups' gradient. Returns sums over their scored tokens: loss, 1, KL, entropy."""
    ids = [[completion.ids for completion in group] for group in groups]
    if cfg.kl:
        with torch.no_grad(), lora.disabled(policy):  # without its RL adapter, it is the SFT policy
            reference = score(policy, prefill(policy, prompts), ids, cfg.temperature).logprobs
    scores = score(policy, prefixes, ids, cfg.temperature)
    logprobs = scores.logprobs  # (tokens,), all completions end to end

    def per_token(values: Tensor) -> Tensor:
        return values.flatten().repeat_interleave(torch.tensor(scores.lengths)).to(logprobs.device)

    # With one update a batch, this policy is the one that sampled: the ratio is 1, never clipped.
    loss = grpo.clipped_loss(
        logprobs, logprobs.detach(), per_token(advantages), cfg.clip_low, cfg.clip_high
    )
    kl = grpo.kl_estimate(logprobs, reference) if cfg.kl else torch.zeros_like(loss)
    columns = torch.stack([loss + cfg.kl * kl, torch.ones_like(loss), kl, scores.entropies])
    sums = columns[:, per_token(scored)].sum(dim=1)
    sums[0].backward()
    return sums.detach().cpu()


def train(run: Run, steps: int) -> None:
    cfg, rows, chat = run.cfg, run.rows("rl"), Chat(run.folder(run.cfg.model))
    seed = seed_of(cfg.seed, "rl", cfg.rl_seed)
    policy = load_policy(run, "sft")
    lora.add(policy, cfg.rank, cfg.alpha, seed=seed)
    optimizer = make_optimizer(policy, cfg.lr, cfg)
    scorer = Scorer(run, policy, chat)
    checkpoints = Checkpoints(run, cfg.name, policy, optimizer)
    how = Sampling(
        cfg.new_tokens,
        chat.stop_ids,
        cfg.group,
        cfg.temperature,
        cfg.top_p,
        cfg.top_k,
        cfg.presence_penalty,
    )

    def draw(step: int, size: int, purpose: str) -> tuple[list[Row], list[Ids], list[int]]:
        """This process's rows of a step, their prompts and their sampling seeds."""
        chosen = parallel.share(
            list(enumerate(batch_at(step, size, len(rows), seed_of(seed, purpose))))
        )
        batch = [rows[index] for _, index in chosen]
        seeds = [seed_of(seed, purpose, step, place) for place, _ in chosen]
        return batch, [policy_prompt(row, cfg, chat) for row in batch], seeds

    if checkpoints.step == 0:
        parallel.on_main(lambda: run.record(cfg.name))
    if scorer.fitted and checkpoints.step:
        scorer.fitted.state = read_checkpoint(checkpoints.path, "judge")[1]
    elif scorer.fitted:
        parallel.say("Fitting the judge to tell real replies from the SFT policy's")
        batch, prompts, seeds = draw(0, cfg.judge_warmup, "warm-up")
        pairs = replace(how, group=2)
        scorer.warm_up(
            batch, sample(policy, prompts, seeds, pairs, cfg.batch_tokens, cfg.cache_tokens)
        )

    bar = parallel.progress(
        range(checkpoints.step, steps), "RL", initial=checkpoints.step, total=steps
    )
    for step in bar:
        started = time.perf_counter()
        batch, prompts, seeds = draw(step, cfg.prompts, "step")
        metrics = grpo_step(policy, optimizer, prompts, seeds, partial(scorer, batch), how, cfg)
        metrics |= scorer.metrics() | {"seconds": time.perf_counter() - started}
        scorer.show_one_group(batch, step + 1, run.out / cfg.name / "group.json")
        checkpoints.save(metrics, steps, scorer.fitted.state if scorer.fitted else None)
        bar.set_postfix({name: metrics[name] for name in ("reward", "kl")}, refresh=False)


def main(run: Run) -> None:
    cfg = run.cfg
    parallel.on_main(lambda: check_evaluators(run))
    if not parallel.on_main(run.product(cfg.name).exists):
        parallel.on_main(lambda: check_judge(run))
    prepare_sft(run)
    count = len(run.rows("rl"))
    steps = cfg.steps or math.ceil(cfg.epochs * count / min(cfg.prompts, count))
    if (done := steps_done(run, cfg.name)) < steps:
        train(run, steps)
    else:
        parallel.say(f"{run.out / cfg.name} has done {done} steps; a larger --steps continues it")
    if parallel.is_main():
        evaluate(run)


if __name__ == "__main__":
    command(__doc__, main)
