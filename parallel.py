"""Data parallelism under torchrun. In a single process, each of these does the obvious thing."""

import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm


def start(device: str) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        return
    # Optimisers import this, and it keeps whatever group exists by then. The group's threads would
    # outlive `stop`, and could abort the process as it exits.
    import_module("torch.distributed.nn")
    cuda = torch.cuda.is_available() and device != "cpu"
    if cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # The others wait while the first process builds rows, personas and traces: hours, at scale.
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=timedelta(days=7))


def stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_main() -> bool:
    return rank() == 0


def share[T](items: Sequence[T]) -> list[T]:
    """This process's part. `gather` puts the parts together again, in order."""
    world = dist.get_world_size() if dist.is_initialized() else 1
    return list(items[len(items) * rank() // world : len(items) * (rank() + 1) // world])


def gather[T](items: list[T]) -> list[T]:
    if not dist.is_initialized():
        return items
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, items)
    return [*part for part in parts]


def wait() -> None:
    gather([])


def on_main[T](work: Callable[[], T]) -> T:
    """The first process does the work while the others wait, and all get its result."""
    return gather([work()] if is_main() else [])[0]


def map_on_main[T, U](work: Callable[[list[T]], list[U]], items: list[T]) -> list[U]:
    """Send every process's `share` to the first to work on, and hand each its results."""
    everything = gather(items)
    return share(on_main(lambda: work(everything)))


def add_up(tensor: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def say(text: str) -> None:
    if is_main():
        tqdm.write(text)


def progress[T](items: Iterable[T], label: str, **options: Any) -> tqdm[T]:
    return tqdm(items, desc=label, disable=not is_main(), mininterval=1, delay=1, **options)
