"""Lets several shards run on one module, each as if it were the only one, and takes back what they did.

A shard gets a `State` of its own: what the module's containers hold, and memory for the tensors that it may write.
Swapping one in keeps every object's identity, so it covers what closures and hooks refer to as well.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrelay._torch import private
from torchrelay._torch.module_state import RESTORABLE, contents_of, put_back
from torchrelay.parallel.state.containers import Snapshot
from torchrelay.parallel.state.watch import Slot, Watch
from torchrelay.parallel.state.writes import DATA, Writes, presumed_constant

_MOST_ARRAY_BYTES = 1 << 20


class State(NamedTuple):
    snapshot: Snapshot
    values: list[Any]  # of the generators and arrays
    memory: dict[int, tuple[Tensor, int]]  # by id: each writable tensor's data and version counter


class Isolation:
    """Made before any shard has run. `written` are the slots that `forward` is known to write.

    Given `writes`, it keeps a backup of the other tensors in host memory, in case `forward` writes to some.
    """

    def __init__(self, watch: Watch, written: Collection[Slot], writes: Writes | None) -> None:
        self._containers, valued = watch.containers, [item for item in watch.opaque if isinstance(item, RESTORABLE)]
        # All shards share a large array, so their fingerprints of it differ if they write to it.
        self._large = [(item, contents_of(item)) for item in valued if _is_large(item)]
        self._valued = [item for item in valued if not _is_large(item)]
        constants, everything = presumed_constant(watch, written), watch.all_tensors
        self._writable = _by_id(tensor for slot, tensor in everything.items() if slot not in constants)
        backed_up = _by_id(constants.values() if writes else ())
        self._flags = [(tensor, tensor.requires_grad) for tensor in everything.values()]
        self._homes = {key: DATA.__get__(tensor) for key, tensor in (self._writable | backed_up).items()}
        self._writes = writes
        self._backups = {k: (t.detach().to("cpu", copy=True), private.versions([t])[0]) for k, t in backed_up.items()}
        self._in_force = {key: (home, 0) for key, home in self._homes.items()}
        self._initial = self.copy_of_current()

    def fork(self) -> State:
        """The state that the module had at first, for one more shard."""
        return _cloned(self._initial)

    def copy_of_current(self) -> State:
        return _cloned(self._current())

    def swap(self, incoming: State) -> State:
        """Put `incoming` in force, and return the state that was."""
        outgoing = self._current()
        self._restore(incoming, outgoing)
        for key in self._writable.keys() - incoming.memory.keys():  # It has become writable since.
            data, version = self._initial.memory[key]
            incoming.memory[key] = data.clone(), version
        self._bind(incoming.memory)
        return outgoing

    def undo(self) -> None:
        """Put the first state back, in the memory that it had then."""
        self._restore(self._initial, self._current())
        for array, contents in self._large:
            put_back(array, contents)
        for key, (data, _) in self._initial.memory.items():
            if not torch.equal(self._homes[key], data):
                DATA.__get__(self._homes[key]).copy_(data)
        self._bind({key: (self._homes[key], version) for key, (_, version) in self._initial.memory.items()})
        for tensor, flag in self._flags:
            if tensor.is_leaf and tensor.requires_grad != flag:
                tensor.requires_grad_(flag)

    def settle(self) -> None:
        """Let go of what only `undo` needs."""
        self._promote_written()
        self._backups, self._large, self._flags, self._writes = {}, [], [], None

    def _restore(self, incoming: State, outgoing: State) -> None:
        if incoming.snapshot is not outgoing.snapshot:
            self._containers.restore(incoming.snapshot)
        for holder, value in zip(self._valued, incoming.values, strict=True):
            put_back(holder, value)

    def _bind(self, memory: dict[int, tuple[Tensor, int]]) -> None:
        for key, tensor in self._writable.items():
            DATA.__set__(tensor, memory[key][0])
        self._in_force = memory
        private.set_versions(list(self._writable.values()), [memory[key][1] for key in self._writable])

    def _promote_written(self) -> None:
        for tensor in self._writes.in_place().values() if self._writes and self._backups else ():
            if (key := id(tensor)) in self._backups:
                backup, version = self._backups.pop(key)
                self._writable[key], self._initial.memory[key] = tensor, (backup.to(tensor.device), version)

    def _current(self) -> State:
        self._promote_written()
        versions = private.versions(list(self._writable.values()))
        memory = {key: (self._data_of(key), version) for key, version in zip(self._writable, versions, strict=True)}
        return State(self._containers.snapshot(), list(map(contents_of, self._valued)), memory)

    def _data_of(self, key: int) -> Tensor:
        """The alias that was swapped in, unless the tensor has been given other memory. A new alias is slow to make."""
        tensor, (data, _) = self._writable[key], self._in_force.get(key, (None, 0))
        is_same = data is not None and data.data_ptr() == tensor.data_ptr() and data.shape == tensor.shape
        return data if is_same else DATA.__get__(tensor)


def _is_large(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.nbytes > _MOST_ARRAY_BYTES


def _by_id(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    return {id(tensor): tensor for tensor in tensors if tensor.is_leaf and not tensor.is_inference()}


def _cloned(state: State) -> State:
    return state._replace(memory={key: (data.clone(), version) for key, (data, version) in state.memory.items()})
