"""Replay a function's GPU kernels without running its Python. The method needs nothing here.

A decoding step is a thousand tiny kernels, which Python takes longer to launch than a GPU to run.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


class Replayed:
    """A function of tensors, recorded the second time that it gets the same shapes in a row.

    While the shapes stay the same, any other tensor that it uses must stay where it is in memory.
    Each replay overwrites the result of the one before.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.shapes: list[torch.Size] = []
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if (shapes := [x.shape for x in inputs]) != self.shapes:
            self.shapes, self.graph = shapes, None
            return self.function(*inputs)  # kernels must have run once before they are recorded
        if self.graph is None:
            self.inputs, self.graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
            # Under torchrun, another thread of ours watches the GPU meanwhile.
            with (
                torch.cuda.device(inputs[0].device),
                torch.cuda.graph(self.graph, capture_error_mode="thread_local"),
            ):
                self.output = self.function(*self.inputs)
        for recorded, x in zip(self.inputs, inputs, strict=True):
            recorded.copy_(x)
        self.graph.replay()
        return self.output
