"""Optimizers: what their parameters are called, and how their state must be laid out.

Fused kernels walk a parameter and its state in memory order, and on the CPU they do not check that the orders agree.
So state of a parameter's shape must have that parameter's strides, or it is applied to the wrong elements.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from torchrelay._names import bare_module_names

Names = dict[int, list[str]]  # every name of a parameter, by its id


@runtime_checkable
class TrainsOnStore(Protocol):
    """An optimizer whose model may be saved by way of another object, as a `ModelSync` is."""

    def __torchrelay_stand_in__(self) -> tuple[object, nn.Module]:
        """That object, and the model whose parameters it names."""


def is_optimizer(value: object) -> bool:
    """True of wrappers around an optimizer too."""
    return isinstance(getattr(value, "param_groups", None), list)


def innermost(optimizer: Any) -> Any:
    """The optimizer inside wrappers that only pass calls on to it, such as Accelerate's and our own."""
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "_optimizer", None)
    return innermost(inner) if is_optimizer(inner) and inner is not optimizer else optimizer


def parameters_of(optimizer: Any) -> list[Tensor]:
    """In the order in which `state_dict` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def bare_parameter_names(module: nn.Module) -> Names:
    """A tied parameter has several, in the order of `state_dict`."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    names: defaultdict[Any, list[Any]] = defaultdict(list)
    for name, bare in bare_module_names(module, parameters).items():
        names[id(parameters[name])].append(bare)
    return dict(names)


def parameter_names(items: Mapping[str, object]) -> Names:
    """The parameters of the modules among a checkpoint's items, as `item.name`."""
    wrappers = [each for each in items.values() if is_optimizer(each) and isinstance(each, TrainsOnStore)]
    models = {id(store): model for store, model in (each.__torchrelay_stand_in__() for each in wrappers)}
    names: defaultdict[Any, list[Any]] = defaultdict(list)
    for item, value in items.items():
        if isinstance(module := models.get(id(value), value), nn.Module):
            for key, aliases in bare_parameter_names(module).items():
                names[key] += [f"{item}.{alias}" for alias in aliases]
    return dict(names)


def empty_state(parameter: Tensor, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """Memory for state of a parameter's shape, with its strides, and by default on its device."""
    return torch.empty_like(parameter, dtype=dtype, device=device, requires_grad=False)


def is_laid_out_like(state: Tensor, parameter: Tensor) -> bool:
    """Whether a dense tensor can serve as `empty_state`'s would."""
    return (state.shape, state.stride(), state.device) == (parameter.shape, parameter.stride(), parameter.device)


def step_device(parameter: Tensor, group: Mapping[str, Any]) -> torch.device:
    """Where PyTorch's optimizers keep a parameter's step count."""
    return parameter.device if group.get("capturable") or group.get("fused") else torch.device("cpu")
