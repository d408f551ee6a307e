"""Keeps optimizers' moments in the layout of their weights, which fused optimizers take for granted.

Moments from before `tune`, or from a checkpoint, would silently be applied to the wrong values. Nothing leads from a
weight to its optimizer, hence a hook on all of them for as long as the weights are channels-last.
"""

import gc
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from torchrelay._torch.optimizers import empty_state, parameters_of
from torchrelay._torch.tensors import is_dense
from torchrelay.tuning.layouts import CHANNELS_LAST_BY_RANK, is_in_shared_memory


class MomentsFollowWeights:
    """All instances that are on share one hook."""

    _count = 0
    _hook: RemovableHandle

    def __init__(self, module: nn.Module) -> None:
        self._weights = set(module.parameters())
        MomentsFollowWeights._count += 1
        if MomentsFollowWeights._count == 1:
            MomentsFollowWeights._hook = register_optimizer_step_pre_hook(_rearrange_moments)

    def stop(self) -> None:
        """Call it once the weights are back. Their own optimizers still follow, should they load an earlier state."""
        for found in gc.get_objects():
            is_optimizer = issubclass(type(found), Optimizer) and "param_groups" in vars(found)
            if is_optimizer and not self._weights.isdisjoint(parameters_of(found)):
                _rearrange_moments(found)
                found.register_load_state_dict_post_hook(_rearrange_moments)
        MomentsFollowWeights._count -= 1
        if not MomentsFollowWeights._count:
            self._hook.remove()


def _rearrange_moments(optimizer: Optimizer, *_: Any) -> None:
    for weight, state in optimizer.state.items():
        if type(weight) is nn.Parameter and weight.dim() in CHANNELS_LAST_BY_RANK and isinstance(state, dict):
            for key, value in state.items():
                if _is_moment(value, weight) and value.stride() != weight.stride() and not is_in_shared_memory(value):
                    with torch.inference_mode(value.is_inference()):
                        state[key] = empty_state(weight, value.dtype, value.device).copy_(value.detach())


def _is_moment(value: Any, weight: nn.Parameter) -> bool:
    return is_dense(value) and is_dense(weight) and value.is_floating_point() and value.shape == weight.shape
