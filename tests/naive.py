"""The obvious, slow way: one full row for each sample."""

import pytest
import torch
from tiny import VOCAB

import lora
from model import load_model

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def random_ids(count):
    return torch.randint(10, VOCAB - 30, (count,)).tolist()


def with_adapter(folder, dtype=torch.float32, device="cpu", size=0.03):
    """A policy that has already moved away from its reference."""
    model, generator = load_model(folder, dtype, device), torch.Generator().manual_seed(1)
    lora.add(model, rank=4, alpha=8)
    for adapter in lora.adapters(model).values():
        adapter.B.data += size * torch.randn(adapter.B.shape, generator=generator).to(device)
    return model


def naive_logprobs(model, prompt, completion, temperature):
    ids = torch.tensor([prompt + completion], device=model.device)
    logits = model(ids)[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(dim=-1).gather(1, ids[0, len(prompt) :, None])[:, 0]


def naive_grpo_loss(policy, reference, prompts, groups, rewards, kl, temperature):
    losses = []
    for prompt, group, values in zip(prompts, groups, rewards, strict=True):
        known = values[~values.isnan()]
        for completion, value in zip(group, values, strict=True):
            if not value.isnan():
                advantage = (value - known.mean()) / (known.std() + 1e-6)
                logprobs = naive_logprobs(policy, prompt, completion.ids, temperature)
                gap = naive_logprobs(reference, prompt, completion.ids, temperature) - logprobs
                ratio = (logprobs - logprobs.detach()).exp()
                losses.append(-ratio * advantage + kl * (gap.exp() - gap - 1))
    return torch.cat(losses).mean()
