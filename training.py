"""What SFT and RL share: the order of rows, the optimiser step, and checkpoints."""

import json
import math
import random
from collections.abc import Iterator
from functools import lru_cache

import torch
from safetensors.torch import save
from torch import Tensor
from torch.optim import AdamW

import lora
import parallel
from config import Config
from files import Row, read_rows, seed_of, write, write_rows
from model import Transformer
from run import Run, read_checkpoint, read_record


@lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int, together: int) -> list[int]:
    runs = range(0, count, together)
    starts = random.Random(seed_of(seed, epoch)).sample(runs, len(runs))
    return [*range(start, min(start + together, count)) for start in starts]


def batch_at(step: int, size: int, count: int, seed: int, together: int = 1) -> list[int]:
    """The rows of a step, from the step's number alone: epoch after epoch, each shuffled anew.

    A user's rows are neighbours, and `prefill` computes neighbours' history once. So the batch is
    sorted, and the shuffle can keep runs of `together` rows.
    """
    size = min(size, count)
    places = range(step * size, (step + 1) * size)
    return sorted(shuffled(count, seed, at // count, together)[at % count] for at in places)


def make_optimizer(model: Transformer, lr: float, cfg: Config, momentum: float = 0.9) -> AdamW:
    parameters = lora.parameters(model).values()
    return AdamW(parameters, lr, (momentum, 0.999), weight_decay=cfg.weight_decay, fused=True)


def apply_gradients(optimizer: AdamW, sums: dict[str, float], max_norm: float) -> Row:
    """Step on the token mean, and return the token mean of each of `sums` (`loss`, `tokens`...).

    Callers add up gradients of the token *sum*, in any pieces and on any number of processes.
    Dividing once, here, makes the pieces irrelevant.
    """
    everyone = parallel.gather([sums])
    totals = {name: sum(own.get(name, 0) for own in everyone) for own in everyone for name in own}
    tokens = int(totals.pop("tokens"))
    parameters = optimizer.param_groups[0]["params"]
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    flat = parallel.add_up(torch.cat([grad.flatten() for grad in grads])).div_(max(tokens, 1))
    norm = flat.norm().item()
    if not math.isfinite(norm + totals["loss"]):
        raise ValueError("the loss or its gradient is not finite; the last checkpoint is untouched")
    flat *= min(1.0, max_norm / (norm + 1e-6))
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, grad in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = grad.view_as(parameter)
    if tokens:
        optimizer.step()
    optimizer.zero_grad()
    means = {name: total / max(tokens, 1) for name, total in totals.items()}
    return means | {"grad_norm": norm, "tokens": tokens}


def steps_done(run: Run, stage: str) -> int:
    return read_checkpoint(run.product(stage))[0]["step"] if run.has(stage) else 0


def sft_finished(run: Run) -> bool:
    return 0 < steps_done(run, "sft") == read_checkpoint(run.product("sft"))[0]["steps"]


class Checkpoints:
    """One file with everything that the next step depends on, replaced after every step.

    A policy and a refitted judge circle their balance and never settle. With `average`, the adapter
    that is saved for use is the centre: the mean of every step's, weighted by about step squared.
    """

    def __init__(
        self, run: Run, stage: str, model: Transformer, optimizer: AdamW, average: bool = False
    ) -> None:
        self.path, self.model, self.optimizer = run.product(stage), model, optimizer
        self.log = self.path.with_name("metrics.jsonl")
        self.history: list[Row] = []
        self.step, self.average = steps_done(run, stage), average
        self.adapter: dict[str, Tensor] = {}
        if self.step:
            self.adapter = read_checkpoint(self.path, "adapter")[1]
            latest = read_checkpoint(self.path, "latest")[1] if average else self.adapter
            model.load_state_dict(latest, strict=False)
            state: dict[int, dict[str, Tensor]] = {}
            for name, tensor in read_checkpoint(self.path, "optimizer")[1].items():
                index, key = name.split(".")
                state.setdefault(int(index), {})[key] = tensor
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
            self.history = read_rows(self.log)[: self.step]  # the log may be a step ahead
        parallel.wait()  # everyone has read before the first process writes

    def steps_left(self, steps: int) -> Iterator[int]:
        """The steps still to do, under a progress bar."""
        self.steps, label = steps, self.path.parent.name
        bar = parallel.progress(range(self.step, steps), label, initial=self.step, total=steps)
        for step in bar:
            yield step
            latest = self.history[-1]
            shown = ("reward", "kl") if "reward" in latest else ("loss",)
            bar.set_postfix({name: latest[name] for name in shown}, refresh=False)

    def save(self, metrics: Row, judge: dict[str, Tensor] | None = None) -> None:
        self.step += 1
        self.history.append({"step": self.step} | metrics)
        if not parallel.is_main():
            return
        tensors, share = {}, 3 / (self.step + 2)
        for name, parameter in lora.parameters(self.model).items():
            if not (weights := parameter.data.cpu()).isfinite().all():
                raise ValueError("the weights are not finite; the last checkpoint is untouched")
            if self.average:
                tensors[f"latest/{name}"] = weights
                weights = self.adapter[name] = self.adapter.get(name, weights).lerp(weights, share)
            tensors[f"adapter/{name}"] = weights
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}.{key}": value for key, value in state.items()}
        tensors |= {f"judge/{name}": value.contiguous() for name, value in (judge or {}).items()}
        write_rows(self.log, self.history)
        write(
            self.path,
            save(tensors, {"progress": json.dumps({"step": self.step, "steps": self.steps})}),
        )


def add_trained_adapter(model: Transformer, run: Run, stage: str) -> None:
    settings, prefix = read_record(run.out, stage)["settings"], "sft_" if stage == "sft" else ""
    lora.add(model, settings[f"{prefix}rank"], settings[f"{prefix}alpha"])
    model.load_state_dict(read_checkpoint(run.product(stage), "adapter")[1], strict=False)


def check_policy(run: Run, name: str) -> None:
    if name not in run.policies() or not sft_finished(run) or not run.has(name):
        found = ", ".join(run.policies()) or "none"
        raise ValueError(f"{run.out} has no trained policy {name!r} (it has: {found})")


def load_policy(run: Run, name: str) -> Transformer:
    """The base model with SFT merged in, and the named RL adapter, if any, on top."""
    check_policy(run, name)
    model = run.load(run.cfg.model)
    add_trained_adapter(model, run, "sft")
    lora.merge(model)
    if name != "sft":
        add_trained_adapter(model, run, name)
    return model
