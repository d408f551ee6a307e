"""What `Optimizer.load_state_dict` gets wrong, put right: types, the order of parameters, and shared containers."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchrelay.checkpoint import casts, dtensor
from torchrelay.formats.core.tensor import LazyTensor, Shape


class CastRepair:
    """PyTorch casts all of a parameter's state to the parameter's type, and garbles strings.

    Only state that had the parameter's type should follow it. `saved_dtype` is that type, if the file says.
    """

    def __init__(self, parameter: Tensor, saved_dtype: torch.dtype | None) -> None:
        self._parameter, self._saved_dtype = parameter, saved_dtype
        self.losses: dict[str, str] = {}

    def repaired(self, loaded: Any, given: Any, name: str) -> Any:
        """`loaded` is what PyTorch has made of `given`."""
        if isinstance(given, Tensor) and isinstance(loaded, Tensor):
            return self._tensor(loaded, given, name)
        if isinstance(given, dict) and isinstance(loaded, dict):
            for key in (given.keys() & loaded.keys()) - {"step"}:
                loaded[key] = self.repaired(loaded[key], given[key], f"{name}.{key}")
        elif type(given) is type(loaded) in (list, tuple, deque) and len(given) == len(loaded):
            values = [self.repaired(*pair, name) for pair in zip(loaded, given, strict=True)]
            return deque(values, given.maxlen) if isinstance(given, deque) else type(given)(values)
        return given if isinstance(given, str) else loaded

    def _tensor(self, loaded: Tensor, given: Tensor, name: str) -> Tensor:
        if not (given.dtype != loaded.dtype == self._parameter.dtype and given.shape == loaded.shape):
            return loaded
        follows = given.dtype == self._saved_dtype if self._saved_dtype else given.is_floating_point()
        if not follows or (self._parameter.ndim and not given.ndim):  # A scalar mixes with any type.
            return given.to(loaded.device)
        if harm := casts.loss(dtensor.local(given), loaded.dtype, exact=True):
            self.losses[name] = harm
        return loaded


class Reordering:
    """`order` gives the saved position of each live parameter, and `shapes` their shapes."""

    def __init__(self, order: list[int], shapes: list[Shape]) -> None:
        self._order, self._shapes = order, shapes
        self._live_position = {saved: live for live, saved in enumerate(order)}
        self.doubtful: list[str] = []  # the places of tensors that may belong to some parameter

    def applied(self, saved: Any, name: str) -> Any:
        """Reorder each list that has an entry for each parameter, and each dict that is keyed by their positions."""
        if isinstance(saved, list | tuple) and len(saved) == len(self._order):
            moved = [saved[index] for index in self._order]
            if all(map(_may_belong, moved, self._shapes)):
                return type(saved)(moved)
        if isinstance(saved, dict) and saved and saved.keys() <= self._live_position.keys():
            keyed = {self._live_position[index]: value for index, value in saved.items()}
            if all(_may_belong(value, self._shapes[position]) for position, value in keyed.items()):
                return keyed
        if type(saved) in (list, tuple):
            return type(saved)(self.applied(value, f"{name}.{index}") for index, value in enumerate(saved))
        if isinstance(saved, dict) and saved:
            copy = saved.copy()
            copy.update({key: self.applied(value, f"{name}.{key}") for key, value in saved.items()})
            return copy
        if isinstance(saved, LazyTensor) and saved.numel > 1:
            self.doubtful.append(name)
        return saved

    def look_for_flat_state(self, state: Mapping[Any, Any], name: str) -> None:
        """Some optimizers keep a vector over all their parameters in the entry of the first."""
        total = sum(map(math.prod, self._shapes))
        for key, entry in state.items():
            for field, value in entry.items() if isinstance(entry, dict) else ():
                if isinstance(value, LazyTensor) and total in value.shape:
                    self.doubtful.append(f"{name}.{key}.{field}")


def _may_belong(value: object, shape: Shape) -> bool:
    if isinstance(value, dict):
        return all(_may_belong(inner, shape) for inner in value.values())
    return value.shape in (shape, ()) if isinstance(value, LazyTensor) else not isinstance(value, list | tuple)


def restore_order(optimizer: Optimizer, order: list[int]) -> None:
    """For L-BFGS, whose history is of vectors over the one group's parameters, end to end."""
    for key in optimizer.param_groups[0].keys() & {"params", "param_names"}:
        values = optimizer.param_groups[0][key]
        values[:] = [values[live] for live in sorted(range(len(order)), key=order.__getitem__)]


def keeping_containers(optimizer: object) -> list[Callable[[], None]]:
    """Steps for after a load, which makes new groups and a new state. A wrapper may share the old ones."""
    attributes = getattr(optimizer, "__dict__", {})
    groups: Any = attributes.get("param_groups")
    state: Any = attributes.get("state")

    def refill(old: dict[Any, Any], new: dict[Any, Any]) -> None:
        if old is not new:
            old.clear()
            old.update(new)

    def keep_groups() -> None:
        if len(groups) == len(attributes["param_groups"]):
            for old, new in zip(groups, attributes["param_groups"], strict=True):
                refill(old, new)
            attributes["param_groups"] = groups

    def keep_state() -> None:
        refill(state, attributes["state"])
        attributes["state"] = state

    steps = {keep_groups: isinstance(groups, list), keep_state: isinstance(state, dict)}
    return [step for step, applies in steps.items() if applies]
