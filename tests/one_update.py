"""An SFT step and two GRPO steps on this process's share of fixed work. Saves the update."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from naive import random_ids, with_adapter

import lora
import parallel
from config import Config
from sample import Sampling
from train_rl import grpo_step
from train_sft import sft_step

parallel.start("cpu")
torch.manual_seed(0)
policy, prompts, cfg = with_adapter(sys.argv[1]), [random_ids(n) for n in (9, 30, 4)], Config()
parameters = list(lora.parameters(policy).values())
before, optimizer = (
    torch.cat([p.detach().flatten() for p in parameters]),
    torch.optim.SGD(parameters, 0.5),
)


def reward(groups):
    return torch.tensor([[sum(c.ids) % 7.0 for c in group] for group in groups]).reshape(-1, 4)


how = Sampling(9, range(0, 600, 5), group=4)
sft_step(policy, optimizer, parallel.share([(prompt, prompt) for prompt in prompts]), cfg)
for count in (3, 1):  # with one prompt, one process has nothing to do
    grpo_step(
        policy,
        optimizer,
        parallel.share(prompts[:count]),
        parallel.share(range(count)),
        reward,
        how,
        cfg,
    )
torch.save(
    torch.cat([p.detach().flatten() for p in parameters]) - before,
    f"{sys.argv[2]}{parallel.rank()}",
)
parallel.stop()
