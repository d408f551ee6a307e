"""Lets several shards run on one module, each as if it were the only one.

A shard gets a `State` of its own: what the module's containers hold, and memory for the tensors that it may write.
Swapping one in keeps every object's identity, so it covers what closures and hooks refer to as well.
"""

import gc
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchrelay._torch import private
from torchrelay._torch.module_state import RESTORABLE, contents_of, put_back
from torchrelay.parallel.state.watch import Slot, Watch
from torchrelay.parallel.state.writes import presumed_constant

_MOST_ARRAY_BYTES = 1 << 20
_UNSET = object()
_DATA: Any = Tensor.data  # as opposed to the property that `Writes` puts on parameters


class _Contents(NamedTuple):
    """What the containers and the global variables hold."""

    referents: list[Any]  # All of it in one list, to tell quickly that nothing has changed; as is the next.
    lengths: list[int]
    held: dict[int, tuple[Any, Any]]  # by id: each container that is not empty, and its contents
    variables: list[Any]


class State(NamedTuple):
    contents: _Contents
    values: list[Any]  # of the generators and arrays
    memory: dict[int, tuple[Tensor, int]]  # by id: each writable tensor's data and version counter


class Isolation:
    """Made before any shard has run. `written` are the slots that `forward` is known to write."""

    def __init__(self, watch: Watch, tensors: Iterable[Tensor], written: Collection[Slot]) -> None:
        holders = [item for item in watch.mutable_objects() if isinstance(item, RESTORABLE)]
        self._sized = [item for item in holders if isinstance(item, dict | list | set | deque)]
        self._cells = [item for item in holders if isinstance(item, CellType)]
        self._valued = [
            item
            for item in holders
            if not isinstance(item, dict | list | set | deque | CellType)
            and not (isinstance(item, np.ndarray) and item.nbytes > _MOST_ARRAY_BYTES)
        ]
        self._variables: list[tuple[Any, str]] = [
            (namespace, name)
            for namespace, name in watch.variables
            if type(namespace) is dict and not callable(namespace.get(name, print))
        ]
        in_slots = set(map(id, presumed_constant(watch).values()))
        known = {id(watch.tensors.get(slot)) for slot in written}
        self.constants: dict[int, Tensor] = {}
        self._writable: dict[int, Tensor] = {}
        for tensor in tensors:
            if tensor.is_leaf and not tensor.is_inference():
                presumed = id(tensor) in in_slots or isinstance(tensor, nn.Parameter)
                (self.constants if presumed and id(tensor) not in known else self._writable)[id(tensor)] = tensor
        self._backups: dict[int, tuple[Tensor, int]] = {}
        self._touched: Callable[[], Iterable[Tensor]] = tuple
        self._contents: _Contents | None = None
        self._in_force: dict[int, tuple[Tensor, int]] = {}
        self._initial = self.copy_of_current()

    def fork(self) -> State:
        """The state that the module had at first, for one more shard."""
        return _cloned(self._initial)

    def copy_of_current(self) -> State:
        return _cloned(self._current())

    def swap(self, incoming: State) -> State:
        """Put `incoming` in force, and return the state that was."""
        outgoing = self._current()
        if incoming.contents is not outgoing.contents:
            self._restore(incoming.contents)
        for holder, value in zip(self._valued, incoming.values, strict=True):
            put_back(holder, value)
        for key in self._writable.keys() - incoming.memory.keys():  # It has become writable since.
            data, version = self._initial.memory[key]
            incoming.memory[key] = data.clone(), version
        for key, tensor in self._writable.items():
            _DATA.__set__(tensor, incoming.memory[key][0])
        self._in_force = incoming.memory
        private.set_versions(list(self._writable.values()), [incoming.memory[key][1] for key in self._writable])
        return outgoing

    @contextmanager
    def on_trial(self, touched: Callable[[], Iterable[Tensor]]) -> Iterator[None]:
        """Around the first shard of a first call: keep a backup of the constants, in case it writes to some."""
        versions = private.versions(list(self.constants.values()))
        for (key, tensor), version in zip(self.constants.items(), versions, strict=True):
            self._backups[key] = tensor.detach().to("cpu", copy=True), version
        self._touched = touched
        try:
            yield
            self._promote_written()
        finally:
            self._backups.clear()
            self._touched = tuple

    def _promote_written(self) -> None:
        touched = set(map(id, self._touched()))
        for key, (backup, version) in list(self._backups.items()):
            tensor = self.constants[key]
            # Nothing records a write through a buffer's `.data`.
            if key in touched or not (isinstance(tensor, nn.Parameter) or _has_values(tensor, backup)):
                self._writable[key] = self.constants.pop(key)
                self._initial.memory[key] = self._backups.pop(key)[0].to(tensor.device), version

    def _current(self) -> State:
        if self._backups:
            self._promote_written()
        versions = private.versions(list(self._writable.values()))
        memory = {key: (self._data_of(key), version) for key, version in zip(self._writable, versions, strict=True)}
        return State(self._look(), list(map(contents_of, self._valued)), memory)

    def _data_of(self, key: int) -> Tensor:
        """The alias that was swapped in, unless the tensor has been given other memory. A new alias is slow to make."""
        tensor, (data, _) = self._writable[key], self._in_force.get(key, (None, 0))
        is_same = data is not None and data.data_ptr() == tensor.data_ptr() and data.shape == tensor.shape
        return data if is_same else _DATA.__get__(tensor)  # type: ignore[return-value]

    def _look(self) -> _Contents:
        variables = [namespace.get(name, _UNSET) for namespace, name in self._variables]
        referents, lengths = gc.get_referents(*self._sized, *self._cells) + variables, list(map(len, self._sized))
        last = self._contents
        if last is None or lengths != last.lengths or not all(map(is_, referents, last.referents)):
            held = {id(item): (item, contents_of(item)) for item in (*filter(None, self._sized), *self._cells)}
            last = self._contents = _Contents(referents, lengths, held, variables)
        return last

    def _restore(self, contents: _Contents) -> None:
        for holder in filter(None, self._sized):
            if id(holder) not in contents.held:
                holder.clear()
        for holder, held in contents.held.values():
            put_back(holder, held)
        for (namespace, name), value in zip(self._variables, contents.variables, strict=True):
            if value is not _UNSET:
                namespace[name] = value
        self._contents = contents


def _cloned(state: State) -> State:
    return state._replace(memory={key: (data.clone(), version) for key, (data, version) in state.memory.items()})


def _has_values(tensor: Tensor, backup: Tensor) -> bool:
    return tensor.shape == backup.shape and torch.equal(tensor.detach().cpu(), backup)
