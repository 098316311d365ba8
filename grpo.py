"""GRPO's three formulas. The loop that uses them is `grpo_step` in train_rl.py.

1. Advantage of sample i in its group:  A_i = (R_i - mean R) / (std R + 1e-6)
2. KL to the reference, at one token:   k3 = exp(d) - d - 1,  d = log p_ref - log p
3. Loss at one token:                   -min(rho A, clip(rho) A) + beta k3,  rho = p / p_old

The step's loss is the mean of (3) over every scored completion token of the step.
"""

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # beyond this exp() soon overflows, and the gradient becomes NaN


def group_advantages(rewards: Tensor, normalise: bool = True) -> Tensor:
    """(prompts, group) rewards to advantages. NaN is unscored: it gets 0 and moves nobody else."""
    scored = ~rewards.isnan()
    count = scored.sum(dim=1, keepdim=True)
    # Measured from the group's best, equal rewards are exactly 0. Their float mean might not
    # equal them, and the division below would blow the residue up.
    best = rewards.where(scored, -torch.inf).amax(dim=1, keepdim=True)
    shifted = (rewards - best).where(scored, 0.0)
    mean = shifted.sum(dim=1, keepdim=True) / count.clamp(min=1)
    centred = (shifted - mean).where(scored, 0.0)
    if not normalise:
        return centred
    std = (centred.square().sum(dim=1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    return centred / (std + 1e-6)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of KL(policy, reference) at each token: unbiased and never negative."""
    log_ratio = (reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def clipped_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Tensor:
    """PPO's pessimistic surrogate at each token, as a loss."""
    ratio = (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -torch.minimum(ratio * advantages, clipped * advantages)
