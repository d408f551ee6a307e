"""Lazy tensors that are put together from the pieces that several ranks saved."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.storage import Storage, damaged
from torchrelay.formats.core.tensor import LazyTensor, Shape, checked_shape, row_major

if TYPE_CHECKING:
    from numpy.typing import NDArray


class TiledTensor(LazyTensor):
    """Boxes, each given with the index of its first element, that cover a shape exactly once."""

    __slots__ = ("tiles",)

    def __init__(
        self, subject: str, dtype: DType, shape: Sequence[int], tiles: Sequence[tuple[Shape, LazyTensor]]
    ) -> None:
        self.dtype, self.shape = dtype, checked_shape(subject, shape)
        filled = [(checked_shape(subject, corner), tile) for corner, tile in tiles if tile.numel]
        self.tiles = sorted(filled, key=lambda entry: entry[0])
        if any(tile.dtype is not dtype for _, tile in self.tiles):
            raise damaged(subject, f"its shards are not all {dtype}")
        if not _covers([(corner, tile.shape) for corner, tile in self.tiles], self.shape):
            raise damaged(subject, f"its shards do not cover its shape {list(self.shape)} exactly, so one is missing")

    @property
    def storages(self) -> Sequence[Storage]:
        return [storage for _, tile in self.tiles for storage in tile.storages]

    @property
    def identity(self) -> Hashable:
        return tuple((corner, tile.identity) for corner, tile in self.tiles) or self

    def verify(self) -> bool:
        return False not in [tile.verify() for _, tile in self.tiles]

    def chunks(self) -> Iterator[memoryview]:
        if all(tile.shape[1:] == self.shape[1:] for _, tile in self.tiles):
            return itertools.chain.from_iterable(tile.chunks() for _, tile in self.tiles)
        return super().chunks()

    def fill(self, corner: Shape, out: "NDArray[Any]") -> None:
        for origin, tile in self.tiles:
            inside: list[int] = []
            region: list[Any] = []
            for first, size, tile_first, tile_size in zip(corner, out.shape, origin, tile.shape, strict=True):
                low, high = max(first, tile_first), min(first + size, tile_first + tile_size)
                if low >= high:
                    break
                inside.append(low - tile_first)
                region.append(slice(low - first, high - first))
            else:
                tile.fill(tuple(inside), out[(*region, ...)])


class JoinedTensor(LazyTensor):
    """One-dimensional pieces laid end to end, and then given a shape."""

    __slots__ = ("flat",)

    def __init__(self, subject: str, dtype: DType, shape: Sequence[int], pieces: Sequence[LazyTensor]) -> None:
        self.dtype, self.shape = dtype, checked_shape(subject, shape)
        starts = itertools.accumulate((piece.numel for piece in pieces), initial=0)
        tiles = [((start,), piece) for start, piece in zip(starts, pieces, strict=False)]
        self.flat = TiledTensor(subject, dtype, (self.numel,), tiles)

    @property
    def storages(self) -> Sequence[Storage]:
        return self.flat.storages

    @property
    def identity(self) -> Hashable:
        return self.shape, self.flat.identity

    def verify(self) -> bool:
        return self.flat.verify()

    def chunks(self) -> Iterator[memoryview]:
        return self.flat.chunks()

    def fill(self, corner: Shape, out: "NDArray[Any]") -> None:
        start = sum(index * stride for index, stride in zip(corner, row_major(self.shape), strict=True))
        flat = out.reshape(-1)
        self.flat.fill((start,), flat)
        if not out.flags.c_contiguous:
            out[...] = flat.reshape(out.shape)


def _covers(boxes: Sequence[tuple[Shape, Shape]], shape: Shape) -> bool:
    """Whether every index lies in exactly one box.

    The count of boxes over each index is fixed by its differences along the axes, which are zero except at corners.
    So the boxes tile the shape exactly if their signed corners cancel the shape's own.
    """
    if any(len(corner) != len(shape) or len(size) != len(shape) for corner, size in boxes):
        return False
    if sum(math.prod(size) for _, size in boxes) != math.prod(shape):
        return False
    cut = [axis for axis in range(len(shape)) if any(box[0][axis] or box[1][axis] != shape[axis] for box in boxes)]
    if len(cut) > 8:  # no real mesh has so many dimensions, and each one doubles the corners
        return False
    corners: Counter[Shape] = Counter()
    for weight, corner, size in [(-1, (0,) * len(shape), shape), *((1, *box) for box in boxes)]:
        for ends in itertools.product((0, 1), repeat=len(cut)):
            point = tuple(corner[axis] + end * size[axis] for axis, end in zip(cut, ends, strict=True))
            corners[point] += weight * (-1) ** sum(ends)
    return not boxes or not any(corners.values())
