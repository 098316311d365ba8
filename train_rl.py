"""Turing-RL: train a model by GRPO to write what a particular person would write next.

    python train_rl.py --domain reddit

Each step samples a group of replies to each prompt, has a judge compare them with the real reply,
and moves the policy toward the group's better ones. Earlier stages that are missing run first,
the evaluation runs last, and the same command resumes.

One departure from the textbook: a prompt is computed once for its whole group (shared_prompt.py).
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain

lazy import torch  # whatever loads torch is lazy, so that --help answers at once
lazy from torch import Tensor

from config import Config
from files import Row, seed_of
from run import Run, command, read_checkpoint
lazy import cpu
lazy import grpo
lazy import lora
lazy import parallel
lazy import training
lazy from chat import Chat
lazy from eval import check_evaluators, evaluate
lazy from model import Transformer
lazy from prompt import policy_prompt
lazy from sample import Completion, Sampling, sample
lazy from scoring import Scorer, check_judge
lazy from shared_prompt import Ids, Prefix, pack_prompts, prefill, score
lazy from train_sft import prepare_sft

type Groups = list[list[Completion]]  # for each prompt, its samples


def grpo_step(
    policy: Transformer,
    optimizer: torch.optim.AdamW,
    prompts: list[Ids],
    seeds: list[int],
    reward: Callable[[Groups], Tensor],
    how: Sampling,
    cfg: Config,
) -> Row:
    reference = lora.without(policy)  # without its RL adapter, it is the SFT policy
    policy, reference = cpu.speed_up(policy), cpu.with_fast_norms(reference)  # only for speed
    parts, kept = prefill_early(policy, prompts, how, cfg)  # likewise

    # 1. Sample a group of completions for each prompt.
    groups = sample(policy, prompts, seeds, how, cfg.batch_tokens, cfg.cache_tokens, chain(*kept))

    # 2. Score them, and compare each with the rest of its group.
    rewards = reward(groups)  # (prompts, group); NaN where the judge failed
    advantages, scored = grpo.group_advantages(rewards, cfg.normalise), ~rewards.isnan()

    # 3. Add up the gradient of every scored token's loss.
    sums: dict[str, float] = defaultdict(float)
    for part in parts:
        prefixes = kept.pop(0) if kept else prefill(policy, prompts[part])
        terms = token_losses(
            policy, reference, prompts[part], prefixes, groups[part], advantages[part], cfg
        )
        counted = per_token(scored[part], groups[part]).to(policy.device)
        terms["loss"][counted].sum().backward()
        for name, values in terms.items():
            sums[name] += values[counted].sum().item()
        sums["tokens"] += int(counted.sum())

    # 4. Divide by the number of those tokens, and step.
    return training.apply_gradients(optimizer, sums, cfg.max_grad_norm)


def prefill_early(
    policy: Transformer, prompts: list[Ids], how: Sampling, cfg: Config
) -> tuple[list[slice], list[list[Prefix]]]:
    """Parts of the prompts that fit in memory, and the first few parts' passes, with their graphs.

    Sampling and the update need the same pass over a prompt, so one that is kept serves both.
    """
    room = [how.group * how.max_tokens] * len(prompts)
    parts = list(pack_prompts(prompts, cfg.batch_tokens, room))
    # A lean graph is slower and half the size. `kept_tokens` of 0 keeps none, so needs no lean one.
    policy.lean = 0 < cfg.kept_tokens < sum(map(len, prompts))
    early = [part for part in parts if sum(map(len, prompts[: part.stop])) <= 2 * cfg.kept_tokens]
    return parts, [prefill(policy, prompts[part]) for part in early]


def per_token(values: Tensor, groups: Groups) -> Tensor:
    """(prompts, group) to (tokens,): each completion's value, once for each of its tokens."""
    lengths = torch.tensor([len(completion.ids) for group in groups for completion in group])
    return values.flatten().repeat_interleave(lengths)


def token_losses(
    policy: Transformer,
    reference: Transformer,
    prompts: list[Ids],
    prefixes: list[Prefix],
    groups: Groups,
    advantages: Tensor,
    cfg: Config,
) -> dict[str, Tensor]:
    """The loss, KL and entropy (tokens,) at each token, all completions end to end."""
    ids = [[completion.ids for completion in group] for group in groups]
    if cfg.kl:
        with torch.no_grad():
            reference_scores = score(reference, prefill(reference, prompts), ids, cfg.temperature)
    scores = score(policy, prefixes, ids, cfg.temperature)
    logprobs, advantages = scores.logprobs, per_token(advantages, groups).to(policy.device)

    # With one update a batch, this policy is the one that sampled: the ratio is 1, never clipped.
    old_logprobs = logprobs.detach()
    surrogate = grpo.clipped_loss(logprobs, old_logprobs, advantages, cfg.clip_low, cfg.clip_high)
    kl = torch.zeros_like(logprobs)
    if cfg.kl:
        kl = grpo.kl_estimate(logprobs, reference_scores.logprobs)
    return {"loss": surrogate + cfg.kl * kl, "kl": kl, "entropy": scores.entropies}


def train(run: Run, steps: int) -> None:
    cfg, rows, chat = run.cfg, run.rows("rl"), Chat(run.folder(run.cfg.model))
    seed = seed_of(cfg.seed, "rl", cfg.rl_seed)
    policy = training.load_policy(run, "sft")
    lora.add(policy, cfg.rank, cfg.alpha, seed=seed)
    optimizer = training.make_optimizer(policy, cfg.lr, cfg, cfg.momentum)
    scorer = Scorer(run, policy, chat)
    checkpoints = training.Checkpoints(run, cfg.name, policy, optimizer, cfg.average)
    shaping = dict(top_p=cfg.top_p, presence_penalty=cfg.presence_penalty)
    how = Sampling(cfg.new_tokens, chat.stop_ids, cfg.group, cfg.temperature, cfg.top_k, **shaping)

    def draw(step: int, size: int, purpose: str) -> tuple[list[Row], list[Ids], list[int]]:
        """This process's rows of a step, their prompts, and their sampling seeds."""
        chosen = training.batch_at(step, size, len(rows), seed_of(seed, purpose))
        seeds = [seed_of(seed, purpose, step, place) for place in range(len(chosen))]
        batch = [rows[index] for index in parallel.share(chosen)]
        return batch, [policy_prompt(row, cfg, chat) for row in batch], parallel.share(seeds)

    if checkpoints.step == 0:
        parallel.on_main(lambda: run.record(cfg.name))
        if scorer.fitted:
            scorer.warm_up(*draw(0, cfg.judge_warmup, "warm-up"), how)
    elif scorer.fitted:
        scorer.fitted.state = read_checkpoint(checkpoints.path, "judge")[1]

    for step in checkpoints.steps_left(steps):
        started = time.perf_counter()
        if cfg.lr_halved:
            optimizer.param_groups[0]["lr"] = cfg.lr / (1 + step / cfg.lr_halved)
        batch, prompts, seeds = draw(step, cfg.prompts, "step")
        metrics = grpo_step(policy, optimizer, prompts, seeds, partial(scorer, batch), how, cfg)
        metrics |= scorer.metrics() | {"seconds": time.perf_counter() - started}
        scorer.show_one_group(batch, step + 1, run.out / cfg.name / "group.json")
        checkpoints.save(metrics, scorer.fitted.state if scorer.fitted else None)


def main(run: Run) -> None:
    cfg = run.cfg
    parallel.on_main(lambda: check_evaluators(run))
    if not parallel.on_main(run.product(cfg.name).exists):
        parallel.on_main(lambda: check_judge(run))
    prepare_sft(run)
    count = len(run.rows("rl"))
    steps = cfg.steps or math.ceil(cfg.epochs * count / min(cfg.prompts, count))
    if (done := training.steps_done(run, cfg.name)) < steps:
        train(run, steps)
    else:
        parallel.say(f"{run.out / cfg.name} has done {done} steps; a larger --steps continues it")
    if parallel.is_main():
        evaluate(run)


if __name__ == "__main__":
    command(__doc__, main)
