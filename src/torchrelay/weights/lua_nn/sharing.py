"""Finds weights that share memory in different arrangements, such as a decoder that is an encoder transposed."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from torchrelay.formats.core import limits
from torchrelay.formats.t7.values import Array, placement, storage_of


class Alias(NamedTuple):
    """How to read a weight out of a contiguous one, in elements."""

    source: Array
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def identity(array: Array) -> Hashable:
    """Equal for two live arrays that are the same elements in the same arrangement."""
    strides = tuple(step for size, step in zip(array.shape, array.strides, strict=True) if size > 1)
    return array.__array_interface__["data"][0], array.dtype, array.shape, strides


def find_aliases(weights: Iterable[Array]) -> dict[Hashable, Alias]:
    """By identity, the weights that PyTorch must derive from another, since one parameter has only one shape."""
    distinct = {identity(array): array for array in weights if storage_of(array) is not None}
    aliases = {}
    for group in _overlapping(list(distinct.values())):
        source = _source(group)
        for array in group:
            if array is not source and (place := placement(array, source)):
                aliases[identity(array)] = Alias(source, place[0], array.shape, place[1])
    return aliases


def _overlapping(arrays: list[Array]) -> list[list[Array]]:
    runs: list[list[Array]] = []
    end = 0
    for array in sorted(arrays, key=lambda array: byte_bounds(array)[0]):
        low, high = byte_bounds(array)
        if low >= end:
            runs.append([])
        runs[-1].append(array)
        end = max(end, high)
    # Columns of one matrix interleave without having an element in common.
    return [run for run in runs if any(_share(one, other) for at, one in enumerate(run) for other in run[:at])]


def _share(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _source(group: list[Array]) -> Array:
    """A member that holds all the others, or else the flat stretch of their storage that does."""
    lows, highs = zip(*map(byte_bounds, group), strict=True)
    for array in group:
        if array.flags.c_contiguous and byte_bounds(array) == (min(lows), max(highs)):
            return array
    storage, size = storage_of(group[0]), group[0].itemsize
    assert storage is not None
    return np.ndarray((max(highs) - min(lows)) // size, storage.dtype, storage, min(lows) - byte_bounds(storage)[0])


class Copies:
    """Makes the weights that no view of the file can express. Layers that share a weight get the same copy."""

    def __init__(self, file_name: str, file_size: int) -> None:
        self._file_name, self._file_size, self._size = file_name, file_size, 0
        self._made: dict[Hashable, tuple[list[Array], Array]] = {}

    def stacked(self, blocks: list[Array]) -> Array:
        key = tuple(map(identity, blocks))
        if key not in self._made:
            self.reserve(sum(block.nbytes for block in blocks))
            self._made[key] = blocks, np.ascontiguousarray(np.concatenate(blocks))
        return self._made[key][1]

    def reserve(self, size: int) -> None:
        """Count bytes that are about to be allocated against the file's size."""
        self._size += size
        limits.check_expansion(self._file_name, self._file_size, self._size)
