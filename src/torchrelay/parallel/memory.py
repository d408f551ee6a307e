"""Memory that processes share through anonymous files.

Such a file has no name, so nothing can outlive the processes, and a container's small /dev/shm does not limit it.
"""

import ctypes
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, UntypedStorage

from torchrelay.parallel.cores import c_function
from torchrelay.parallel.packing import Spot, aligned, view_at

CAN_MOVE = hasattr(UntypedStorage, "_swap_data_ptr_")  # torch 2.11 cannot, and so copies parameters on every call.
_MOST_CACHED_VIEWS = 4096
_MAP_FIXED = 0x10  # on Linux and macOS alike; the mmap module lacks it


def anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("torchrelay")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Outbox:
    """A growing buffer that one process writes and others read. It is reused, since fresh pages are slow."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._map: mmap.mmap | None = None
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._views: dict[Spot, Tensor] = {}

    def reach(self, size: int) -> None:
        """Make the first `size` bytes accessible."""
        if size <= len(self._bytes):
            return
        length = os.fstat(self.descriptor).st_size
        if length < size:  # Only ever true for the writer. Pages that it does not touch cost nothing.
            length = -(-2 * size // mmap.PAGESIZE) * mmap.PAGESIZE
            os.ftruncate(self.descriptor, length)
        self._map = mmap.mmap(self.descriptor, length)
        self._bytes = torch.frombuffer(self._map, dtype=torch.uint8)
        self._views.clear()

    def view(self, spot: Spot) -> Tensor:
        if (view := self._views.get(spot)) is None:
            if len(self._views) >= _MOST_CACHED_VIEWS:
                self._views.clear()
            view = self._views[spot] = view_at(self._bytes, spot)
        return view

    def release_pages(self) -> None:
        if self._map is not None and hasattr(mmap, "MADV_REMOVE"):
            with suppress(OSError):  # Some sandboxes lack it, and the pages then merely stay.
                self._map.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        os.close(self.descriptor)


class Arena(mmap.mmap):
    """One file of parameters. It lives as long as any storage in it."""

    key: int
    descriptor: int
    address: int
    former_homes: list[UntypedStorage]

    def storage(self, offset: int, size: int) -> UntypedStorage:
        # A storage for each tensor: with views of one storage, torch.save would write the whole arena for each.
        return torch.frombuffer(self, dtype=torch.uint8, offset=offset, count=size).untyped_storage()


_arenas: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()
_keys = itertools.count()


def open_arena(key: int, descriptor: int) -> Arena:
    """The arena in the file `descriptor`, which this function takes over."""
    if (arena := _arenas.get(key)) is not None:
        os.close(descriptor)
        return arena
    arena = _arenas[key] = Arena(descriptor, 0)
    arena.key, arena.descriptor, arena.address = key, descriptor, arena.storage(0, 1).data_ptr()
    arena.former_homes = []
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
    candidates = [s for s in storages if CAN_MOVE and s.device.type == "cpu" and s.nbytes() and not locate(s)]
    mappings = _private_file_mappings() if not all(storage.resizable() for storage in candidates) else []
    movable = [
        storage
        for storage in candidates
        if (storage.resizable() and not storage.is_shared()) or any(storage.data_ptr() in span for span in mappings)
    ]
    if not movable:
        return
    offsets = [0, *itertools.accumulate(aligned(storage.nbytes()) for storage in movable)]
    descriptor = anonymous_file()
    os.ftruncate(descriptor, offsets[-1])
    arena = open_arena(next(_keys), descriptor)
    for storage, offset in zip(movable, offsets, strict=False):
        other = arena.storage(offset, storage.nbytes()).copy_(storage)
        storage._swap_data_ptr_(other)  # type: ignore[attr-defined]
        if not other.resizable():
            arena.former_homes.append(other)  # A NumPy view of it must not be left dangling.


def _keep_writes_private() -> None:
    """In a forked child, whose changes to its model must not reach the parent's weights."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    for arena in list(_arenas.values()):
        if _mmap(arena.address, len(arena), access, flags, arena.descriptor, 0) != arena.address:
            raise OSError(ctypes.get_errno(), "This process still shares the parameters of its parent")
    _arenas.clear()  # The files no longer show what this process has, so its own workers must not open them.


if hasattr(os, "register_at_fork"):
    _mmap = c_function("mmap")
    _mmap.restype = ctypes.c_void_p
    _mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    os.register_at_fork(after_in_child=_keep_writes_private)


def _private_file_mappings() -> list[range]:
    try:
        with open("/proc/self/maps", "rb") as file:
            lines = [line.split() for line in file]
    except OSError:
        return []
    spans = (span.split(b"-") for span, access, _, _, inode, *_ in lines if access.endswith(b"p") and inode != b"0")
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]
