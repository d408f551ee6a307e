"""Walks a module's state, takes it back to an earlier one, and sets gradients and hooks aside."""

import array
import copy
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from types import CellType, SimpleNamespace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from torchrelay._torch import private, rng
from torchrelay._torch.tensors import digests, is_dense

RESTORABLE = (dict, list, set, deque, CellType, np.ndarray, bytearray, array.array, *get_args(rng.Generator))


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """One layer's parameters and persistent buffers, as `state_dict` lists them."""
    skipped = private.non_persistent_buffers(module)
    entries = *private.parameter_table(module).items(), *private.buffer_table(module).items()
    return [(name, tensor) for name, tensor in entries if tensor is not None and name not in skipped]


def persistent_tensors(module: nn.Module, prefix: str = "") -> list[tuple[str, Tensor]]:
    """The entries of a plain `state_dict`, undetached, in a fraction of its time."""
    found = [(prefix + name, tensor) for name, tensor in own_tensors(module)]
    for name, child in private.child_table(module).items():
        if child is not None:
            found += persistent_tensors(child, f"{prefix}{name}.")
    return found


def contents_of(holder: Any) -> Any:
    """A shallow copy of what a `RESTORABLE` object holds."""
    if isinstance(holder, dict):
        return list(holder.items())
    if isinstance(holder, list | set | deque):
        return list(holder)
    return rng.state_of(holder) if isinstance(holder, rng.Generator) else _copied(holder)


def _copied(holder: Any) -> Any:
    if not isinstance(holder, CellType):
        return copy.copy(holder)
    try:
        return [holder.cell_contents]
    except ValueError:  # an empty cell
        return []


def put_back(holder: Any, contents: Any) -> None:
    """Undo any change since `contents_of`. An object that has not changed is not written to, and so may be frozen."""
    if isinstance(holder, rng.Generator):
        rng.set_state_of(holder, contents)
    elif isinstance(holder, bytearray | array.array):
        holder[:] = contents
    elif isinstance(holder, np.ndarray):
        if holder.flags.writeable and holder.shape == contents.shape:
            np.copyto(holder, contents)
    elif has_contents(holder, contents):
        return
    elif isinstance(holder, CellType):
        for value in contents:
            holder.cell_contents = value
    else:
        holder.clear()
        if isinstance(holder, dict):
            for key, value in contents:
                holder[key] = value
        else:
            holder.update(contents) if isinstance(holder, set) else holder.extend(contents)


def _identities(holder: Any, contents: list[Any]) -> list[Any]:
    return [(id(key), id(value)) for key, value in contents] if isinstance(holder, dict) else list(map(id, contents))


def has_contents(holder: Any, contents: Any) -> bool:
    """Whether a `RESTORABLE` object is as `contents_of` found it."""
    if isinstance(holder, dict | list | set | deque | CellType):
        return _identities(holder, contents_of(holder)) == _identities(holder, contents)
    if isinstance(holder, torch.Generator):
        return torch.equal(holder.get_state(), contents)
    return pickle.dumps(contents_of(holder)) == pickle.dumps(contents)


def state_in(roots: Iterable[Any], is_record: Callable[[Any], bool]) -> tuple[list[Any], list[Tensor]]:
    """The `RESTORABLE` objects and the tensors in nested containers, and in the attributes of records."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if isinstance(value, tuple):
            pending += value
        elif id(value) not in found and (isinstance(value, RESTORABLE) or is_dense(value)):
            found[id(value)] = value
            if isinstance(value, dict | list | set | deque):
                pending += value.values() if isinstance(value, dict) else value
        elif type(getattr(value, "__dict__", None)) is dict and is_record(value):
            pending.append(vars(value))
    return [x for x in found.values() if not isinstance(x, Tensor)], [
        x for x in found.values() if isinstance(x, Tensor)
    ]


class ModuleSnapshot:
    """A module's tensors, attributes and nested containers, and the global generators, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        roots = map(vars, module.modules())
        holders, self.tensors = state_in(roots, lambda value: type(value) is SimpleNamespace or is_dataclass(value))
        self._holders = [(holder, contents_of(holder)) for holder in holders]
        self._values = [(tensor.data, tensor.detach().to("cpu", copy=True)) for tensor in self.tensors]
        self._generators = rng.get_states()

    def restore(self) -> None:
        for holder, contents in self._holders:
            put_back(holder, contents)
        for tensor, (memory, values) in zip(self.tensors, self._values, strict=True):
            tensor.data = memory  # which others may refer to
            # Writing only what has changed spares tensors that cannot be written, such as expanded ones.
            if len(set(digests([tensor.detach().cpu(), values]))) > 1:
                tensor.data.copy_(values)
        rng.set_states(self._generators)

    def drew_random_numbers(self) -> bool:
        """Whether one of PyTorch's generators has moved on."""
        before, now = self._generators, rng.get_states()
        pairs = [(before["torch"], now["torch"])]
        pairs += [(rng.accelerator_states(before).get(k), v) for k, v in rng.accelerator_states(now).items()]
        pairs += [(state, holder.get_state()) for holder, state in self._holders if isinstance(holder, torch.Generator)]
        return any(old is None or not torch.equal(old, new) for old, new in pairs)


def take_gradient(leaf: Tensor) -> Tensor | None:
    gradient, leaf.grad = leaf.grad, None
    return gradient


def accumulator_hook_tables(leaves: Iterable[Tensor]) -> list[private.HookTable]:
    """The tables of hooks on the leaves' `AccumulateGrad` nodes, where an optimizer that steps in backward puts its."""
    with torch.inference_mode(False), torch.enable_grad():
        nodes = [get_gradient_edge(leaf).node for leaf in leaves if leaf.requires_grad and leaf.is_leaf]
    return [table for node in nodes for table in private.node_hook_tables(node) if table]


@contextmanager
def emptied(tables: Iterable[private.HookTable]) -> Iterator[None]:
    saved = [(table, dict(table)) for table in tables]
    try:
        for table, _ in saved:
            table.clear()
        yield
    finally:
        for table, hooks in saved:
            table.clear()
            table.update(hooks)


@contextmanager
def gradients_set_aside(
    leaves: Sequence[Tensor], takers: Sequence[Callable[[Tensor], None]] = (), *, node_hooks: bool = True
) -> Iterator[None]:
    """Hide the leaves' `.grad` and hooks, for a backward pass that their owner must not notice.

    Each leaf's taker is given it when its gradient is finished. Without takers, the gradients collect in `.grad`.
    """
    gradients, tables = list(map(take_gradient, leaves)), list[private.HookTable]()
    try:
        with emptied(private.gradient_hook_tables(leaves) + (accumulator_hook_tables(leaves) if node_hooks else [])):
            tables += map(private.post_accumulate_hook_table, leaves if takers else ())
            for table, taker in zip(tables, takers, strict=True):
                table[-1] = taker
            yield
    finally:
        for table, taker in zip(tables, takers, strict=False):
            if table.get(-1) is taker:  # Otherwise it is that of a pass around this one.
                del table[-1]
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient
