"""An optimizer's state as a tree keyed by bare names, and a step taken directly on a tree in shared memory."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchrelay._errors import UsageError
from torchrelay._torch.optimizers import empty_state, step_device
from torchrelay.sync.master import ledger_key
from torchrelay.sync.state_file import Number, Tree, private_copy

_CPU = torch.device("cpu")


def state_key(optimizer: Optimizer, parameters: dict[str, Tensor]) -> int:
    """Optimizers share their state when they are of one class and train the same parameters."""
    return ledger_key("\n".join([type(optimizer).__name__, *sorted(parameters)]))


def to_tree(optimizer: Optimizer, parameters: dict[str, Tensor]) -> Tree:
    known = {name: optimizer.state[p] for name, p in sorted(parameters.items()) if p in optimizer.state}
    return {"parameters": known, "others": _others(optimizer.state)}


def note_stateless(optimizer: Optimizer, parameters: dict[str, Tensor]) -> None:
    """After a step, record with an empty entry each parameter that turned out to need no state."""
    for parameter in parameters.values():
        if parameter.grad is not None:
            optimizer.state.setdefault(parameter, {})


def drop_stateless(optimizer: Optimizer) -> None:
    for key, value in list(optimizer.state.items()):
        if isinstance(key, Tensor) and not value:
            del optimizer.state[key]


def from_tree(optimizer: Optimizer, parameters: dict[str, Tensor], tree: Tree) -> None:
    """Replace the optimizer's state with a copy of `tree`, reusing its tensors where they fit."""
    groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    state = private_copy(tree["others"], _CPU)
    for name, shared in tree["parameters"].items():
        parameter = parameters[name]
        old, group = optimizer.state.get(parameter, {}), groups[id(parameter)]
        devices = {"step": step_device(parameter, group)}
        state[parameter] = {
            key: _fetch(value, old.get(key), parameter, devices.get(key, parameter.device))
            for key, value in shared.items()
        }
    optimizer.state.clear()
    optimizer.state.update(state)


def _fetch(shared: Any, old: Any, parameter: Tensor, device: torch.device) -> Any:
    if not isinstance(shared, Tensor) or shared.shape != parameter.shape:
        return private_copy(shared, device)
    fits = isinstance(old, Tensor) and not old.is_sparse
    if not fits or (old.shape, old.dtype, old.device) != (shared.shape, shared.dtype, device):
        old = empty_state(parameter, shared.dtype, device)
    return old.copy_(shared)


def covers(tree: Tree, parameters: dict[str, Tensor]) -> bool:
    """Whether `tree` has state for every parameter that has a gradient."""
    return bool(tree) and all(name in tree["parameters"] for name, p in parameters.items() if p.grad is not None)


def step_in_place(
    optimizer: Optimizer, parameters: dict[str, Tensor], weights: dict[str, Tensor], tree: Tree
) -> list[tuple[Tensor, Any]]:
    """Apply the gradients of `parameters` to `weights` and `tree`, with no lock.

    Step counts are left for the caller, so that no race loses one: the result is each counter and what to add to it.
    """
    aliases = {name: weights[name].detach() for name in parameters}
    by_id = {id(parameter): aliases[name] for name, parameter in parameters.items()}
    others = _lend(tree["others"])
    state: defaultdict[Any, Any] = defaultdict(dict, others)
    lent = {}
    for name, parameter in parameters.items():
        if parameter.grad is not None:
            gradient = parameter.grad.cpu()
            aliases[name].grad = gradient if gradient.is_sparse else gradient.contiguous()
            state[aliases[name]] = _lend(tree["parameters"][name])
            lent[name] = {key: _counted(key, value) for key, value in state[aliases[name]].items()}

    own_state, own_parameters = optimizer.state, [group["params"] for group in optimizer.param_groups]
    try:
        optimizer.state = state
        for group in optimizer.param_groups:
            group["params"] = [by_id[id(parameter)] for parameter in group["params"]]
        optimizer.step()
    finally:
        optimizer.state = own_state
        for group, own in zip(optimizer.param_groups, own_parameters, strict=True):
            group["params"] = own

    for name in lent:
        _write_back(weights[name], aliases[name])
    counts = _take_back(tree["others"], {key: _counted(key, value) for key, value in others.items()}, _others(state))
    for name, before in lent.items():
        counts += _take_back(tree["parameters"][name], before, state[aliases[name]])
    return counts


def _others(state: dict[Any, Any]) -> Tree:
    """What some optimizers keep beside their parameters' state."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def _lend(shared: Tree) -> Tree:
    """One parameter's state for one step: aliases of the shared tensors, but private numbers and step counts."""
    for key, value in shared.items():
        if not isinstance(value, Tensor | Number | str | None):
            raise not_in_place(key)
    return {
        k: v.detach() if isinstance(v, Tensor) and k != "step" else private_copy(v, _CPU) for k, v in shared.items()
    }


def _counted(key: str, value: Any) -> Any:
    """The value of a counter, and None for other state."""
    if key == "step" and isinstance(value, Tensor):
        return value.clone()
    return value if key == "step" or type(value) is int else None


def _take_back(shared: Tree, counters: Tree, after: Tree) -> list[tuple[Tensor, Any]]:
    counts = []
    for key, value in after.items():
        cell = shared.get(key)
        cell = cell.cell if isinstance(cell, Number) else cell
        if not isinstance(cell, Tensor):
            if key not in shared or value != cell:
                raise not_in_place(key)
        elif counters[key] is not None:
            counts.append((cell, value - counters[key]))
        else:
            _write_back(cell, torch.as_tensor(value, dtype=cell.dtype))
    return counts


def _write_back(shared: Tensor, value: Tensor) -> None:
    """For an optimizer that replaced a tensor, or rebound its `.data`, where it could have changed it in place."""
    if value.data_ptr() != shared.data_ptr():
        shared.copy_(value)


def not_in_place(key: str) -> UsageError:
    return UsageError(f"The optimizer's state {key!r} cannot be changed in place, without a lock. Use locked=True.")
