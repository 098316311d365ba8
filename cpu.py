"""A faster twin of a small model, for a CPU. The method needs nothing in this file.

The twin computes the same function, and sends its gradients to the same adapters. It holds a copy
of the weights with the adapters merged in, so it is out of date after the optimiser's next step.
"""

import torch
from torch import nn

import lora
from cpu_layers import FastAttention, FastHead, FastMLP, FastNorm
from model import Block, Transformer, native_dtype

MOST_BYTES = 4 << 30  # of weights; beyond that, a copy could be what exhausts the memory


def has_twin(model: Transformer) -> bool:
    dtype, kernels = model.lm_head.weight.dtype, torch.backends.cpu.get_cpu_capability()
    return (
        model.device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and kernels.startswith("AVX")
        and dtype in (torch.float32, native_dtype(model.device))
        and sum(weight.nbytes for weight in model.parameters()) <= MOST_BYTES
        and not any(a.training and a.dropout for a in lora.adapters(model).values())
    )


def with_fast_norms(model: Transformer) -> Transformer:
    """Swap in the twin's norms. That copies no weights, and makes a model round as a twin does."""
    if has_twin(model):
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.RMSNorm) and module.weight.all():  # its gradient divides by it
                model.set_submodule(name, FastNorm(module))
    return model


def speed_up(model: Transformer) -> Transformer:
    """The model's twin, or the model itself if it is a twin or can have none."""
    if isinstance(model.lm_head, FastHead) or not has_twin(model):
        return model
    twin = lora.without(model)  # new modules, so the model keeps its own
    for block, faster in zip(model.layers, twin.layers, strict=True):
        assert isinstance(block, Block)
        faster.add_module("self_attn", FastAttention(block.self_attn))
        faster.add_module("mlp", FastMLP(block.mlp))
    twin.add_module("lm_head", FastHead(model.lm_head))
    return with_fast_norms(twin)
