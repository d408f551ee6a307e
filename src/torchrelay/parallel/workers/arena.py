"""Moves parameters into memory that the workers map, so that they need not be copied at each call."""

import itertools
import mmap
import os
import weakref
from collections.abc import Sequence

import torch
from torch import UntypedStorage

from torchrelay import _os
from torchrelay._torch import private
from torchrelay._torch.tensors import aligned

_MOST_ARENAS = 128  # Each takes two file descriptors. Further modules are copied.


class Arena(mmap.mmap):
    """One file of parameters. It lives as long as any storage in it."""

    key: int
    descriptor: int
    address: int
    former_memory: list[UntypedStorage]

    def storage(self, offset: int, size: int) -> UntypedStorage:
        # A storage for each tensor: with views of one storage, torch.save would write the whole arena for each.
        return torch.frombuffer(self, dtype=torch.uint8, offset=offset, count=size).untyped_storage()


_arenas: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()
_keys = itertools.count()
_forked: list[tuple[Arena, bytes]] = []


def open_arena(key: int, descriptor: int) -> Arena:
    """The arena in the file `descriptor`, which this function takes over."""
    if (arena := _arenas.get(key)) is not None:
        os.close(descriptor)
        return arena
    arena = _arenas[key] = Arena(descriptor, 0)
    arena.key, arena.descriptor, arena.address = key, descriptor, arena.storage(0, 1).data_ptr()
    arena.former_memory = []
    weakref.finalize(arena, os.close, descriptor).atexit = False
    return arena


def locate(storage: UntypedStorage) -> tuple[Arena, int] | None:
    """The arena that holds `storage`, and its offset there."""
    address = storage.data_ptr()
    for arena in list(_arenas.values()):
        if arena.address <= address < arena.address + len(arena):
            return arena, address - arena.address
    return None


def share(storages: Sequence[UntypedStorage]) -> None:
    """Move storages into a new arena, under all the tensors that use them: `state_dict()` views stay live.

    Memory that torch does not own, such as a NumPy array's, stays where its owner expects it. The exception is a
    private mapping of a file, which is where `from_pretrained` leaves its weights.
    """
    if not private.CAN_SWAP_MEMORY or len(_arenas) >= _MOST_ARENAS:
        return
    candidates = [s for s in storages if s.device.type == "cpu" and s.nbytes() and not locate(s)]
    mappings = _os.private_file_mappings() if not all(storage.resizable() for storage in candidates) else []
    movable = [
        storage
        for storage in candidates
        if (storage.resizable() and not storage.is_shared()) or any(storage.data_ptr() in span for span in mappings)
    ]
    if not movable:
        return
    offsets = [0, *itertools.accumulate(aligned(storage.nbytes()) for storage in movable)]
    descriptor = _os.anonymous_file()
    os.ftruncate(descriptor, offsets[-1])
    arena = open_arena(next(_keys), descriptor)
    for storage, offset in zip(movable, offsets, strict=False):
        other = arena.storage(offset, storage.nbytes()).copy_(storage)
        private.swap_memory(storage, other)
        if not other.resizable():
            arena.former_memory.append(other)  # A NumPy view of it must not be left dangling.


def _copy_for_child() -> None:
    _forked[:] = [(arena, arena[:]) for arena in list(_arenas.values())]


def _take_copies() -> None:
    """In a forked child, whose weights must be as they were at the fork, and its own from then on."""
    while _forked:
        arena, contents = _forked.pop()
        _os.remap_private(arena.address, len(arena), arena.descriptor)
        arena[:] = contents  # A private mapping shows the file's later changes, in each page that has not been written.
    _arenas.clear()  # The files no longer show what this process has, so its own workers must not open them.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_copy_for_child, after_in_parent=_forked.clear, after_in_child=_take_copies)
