"""Several ranks write one checkpoint. No tensor travels between them.

Rank 0 makes the file, and each rank writes its boxes where they belong in it. The ranks then share out the reading
back, for the checksums, and rank 0 adds the header. The result is the file that one process would have written.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchrelay._errors import MismatchError, TorchrelayError
from torchrelay._fs.disk import atomic_shared_file, shared_part
from torchrelay._text import listed
from torchrelay.checkpoint.capture import LiveTensor, Snapshot
from torchrelay.checkpoint.ranks import Call, share_out
from torchrelay.formats.core.storage import CHUNK_BYTES
from torchrelay.formats.core.tensor import row_major
from torchrelay.formats.native import checksums
from torchrelay.formats.native.writer import Outline

_SHARED = "Sharded items need a folder that every rank can write to: use a shared file system."


class _Place(NamedTuple):
    """What rank 0 tells the others of a tensor."""

    start: int
    size: int
    description: str
    mesh: int | None


class _Tally(NamedTuple):
    """The file starts as zeros, so a write that a network file system has lost shows as too few other bytes."""

    size: int = 0
    nonzero: int = 0

    def plus(self, data: memoryview) -> "_Tally":
        return _Tally(self.size + len(data), self.nonzero + int(np.count_nonzero(np.frombuffer(data, np.uint8))))


def write(call: Call, path: Path, snapshot: Snapshot, *, series: str) -> None:
    """Every rank calls this, inside `call.together()`."""
    tensors = snapshot.tensors
    with contextlib.ExitStack() as stack:
        outline, message = None, None
        if call.rank == 0:
            outline = Outline(snapshot.items, tensors)
            name = stack.enter_context(atomic_shared_file(path, size=outline.size, series=series))
            places = {key: _place(tensors[key], start) for key, start in outline.starts.items()}
            message = name, outline.block_bytes, places
        name, block_bytes, places = call.all_gather(message)[0]
        places = {key: _Place(*place) for key, place in places.items()}
        _check_agreement(call.rank, tensors, places)
        if not path.with_name(name).exists():
            raise MismatchError(f"Rank {call.rank} cannot see the file that rank 0 made in {path.parent}. {_SHARED}")

        written = _Tally()
        with shared_part(path, name) as descriptor:
            for key, place in places.items():
                if key in tensors and is_written_by(call.rank, tensors[key]) and tensors[key].mesh == place.mesh:
                    written = _write_box(descriptor, place.start, tensors[key], written)
        all_written = _total(call.all_gather(written))
        if all_written.size != sum(place.size for place in places.values()):
            raise MismatchError(f"The ranks' shards do not make up whole tensors, so {path} was not written.")

        owners = share_out({key: (place.size, range(call.size)) for key, place in places.items()})
        with shared_part(path, name, reads=True, syncs=True) as descriptor:
            reader = _Reader(descriptor)
            own = {key: place for key, place in places.items() if owners[key] == call.rank}
            found = {key: checksums.of_chunks(reader.chunks(place), block_bytes) for key, place in own.items()}
        reports = call.all_gather([reader.tally, found])
        if _total([tally for tally, _ in reports]) != all_written:
            raise TorchrelayError(
                f"{path} was not written: its file system lost data that several machines wrote to one file. "
                "Save to a file system that supports that."
            )
        if outline:
            header = outline.header({key: value for _, part in reports for key, value in part.items()})
            with shared_part(path, name, syncs=True) as descriptor:
                _write_at(descriptor, memoryview(header), 0)


def is_written_by(rank: int, tensor: LiveTensor) -> bool:
    return rank == 0 if tensor.mesh is None else tensor.is_first_replica


def _place(tensor: LiveTensor, start: int) -> _Place:
    return _Place(start, math.prod(tensor.shape) * tensor.dtype.size, f"{tensor.dtype}{[*tensor.shape]}", tensor.mesh)


def _check_agreement(rank: int, tensors: Mapping[str, LiveTensor], places: Mapping[str, _Place]) -> None:
    ours = {(key, _place(tensor, 0).description) for key, tensor in tensors.items() if tensor.mesh is not None}
    theirs = {(key, place.description) for key, place in places.items() if place.mesh is not None}
    if different := sorted({key for key, _ in ours ^ theirs}):
        raise MismatchError(
            f"Rank {rank} and rank 0 differ in the sharded tensors {listed(different)}. Every rank must save the same "
            "items, with the same names, types and shapes."
        )


def _total(tallies: list[_Tally]) -> _Tally:
    return _Tally(*map(sum, zip(*tallies, strict=True)))


def _write_box(descriptor: int, start: int, tensor: LiveTensor, tally: _Tally) -> _Tally:
    if 0 in tensor.box.shape:
        return tally
    runs, position, left = _runs(tensor), 0, 0
    for chunk in tensor.chunks():
        tally = tally.plus(chunk)
        while chunk:
            if not left:
                position, left = next(runs)
            part, chunk = chunk[:left], chunk[left:]
            _write_at(descriptor, part, start + position)
            position, left = position + len(part), left - len(part)
    return tally


def _runs(tensor: LiveTensor) -> Iterator[tuple[int, int]]:
    """The offset and the length, in bytes, of each stretch of the whole tensor that belongs to the box."""
    (corner, shape), size = tensor.box, tensor.dtype.size
    strides = [stride * size for stride in row_major(tensor.shape)]
    last_cut = max((axis for axis in range(len(shape)) if shape[axis] != tensor.shape[axis]), default=0)
    first, length = sum(map(int.__mul__, corner, strides)), math.prod(shape[last_cut:]) * size
    for index in np.ndindex(shape[:last_cut]):
        yield first + sum(map(int.__mul__, index, strides)), length


def _write_at(descriptor: int, data: memoryview, position: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, position)
        data, position = data[count:], position + count


class _Reader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._buffer = descriptor, memoryview(bytearray(CHUNK_BYTES))
        self.tally = _Tally()

    def chunks(self, place: _Place) -> Iterator[memoryview]:
        done = 0
        while count := os.preadv(self._descriptor, [self._buffer[: place.size - done]], place.start + done):
            self.tally, done = self.tally.plus(self._buffer[:count]), done + count
            yield self._buffer[:count]
