"""Keeps optimizers' moments in the layout of their weights.

Fused optimizers walk a weight and its moments in memory order. On the CPU they do not check that the orders are the
same, so moments from before `tune`, or from a checkpoint, would silently be applied to the wrong values. Nothing leads
from a weight to its optimizer, hence a hook on all of them. It stays after `undo`, which moves the weights once more.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchrelay.tuning.layouts import CHANNELS_LAST_BY_RANK, is_in_shared_memory, with_strides


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_rearrange_moments)


def _rearrange_moments(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for weight, state in optimizer.state.items():
        if type(weight) is nn.Parameter and weight.dim() in CHANNELS_LAST_BY_RANK and isinstance(state, dict):
            for key, value in state.items():
                if _is_moment(value, weight) and value.stride() != weight.stride() and not is_in_shared_memory(value):
                    state[key] = with_strides(value, weight.stride())


def _is_moment(value: Any, weight: nn.Parameter) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout == weight.layout == torch.strided
    return is_dense and value.is_floating_point() and value.shape == weight.shape
