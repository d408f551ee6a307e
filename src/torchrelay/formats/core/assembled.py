"""Lazy tensors that are put together from the pieces that several ranks saved."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.storage import Storage, damaged
from torchrelay.formats.core.tensor import LazyTensor, Shape, StridedTensor, checked_shape, expect, is_run, row_major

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
        return self.numel > 0 and False not in [tile.verify() for _, tile in self.tiles]

    @property
    def is_sequential(self) -> bool:
        return all(tile.is_sequential and is_run(tile.shape, self.shape) for _, tile in self.tiles)

    def chunks(self) -> Iterator[memoryview]:
        if all(is_run(tile.shape, self.shape) for _, tile in self.tiles):
            expect([self])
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


def joined(subject: str, dtype: DType, shape: Sequence[int], pieces: Sequence[StridedTensor]) -> TiledTensor:
    """One-dimensional pieces laid end to end, and then given a shape. Each piece becomes a few boxes of that shape."""
    shape = checked_shape(subject, shape)
    if sum(piece.numel for piece in pieces) != math.prod(shape):
        raise damaged(subject, f"its shards do not cover its shape {list(shape)} exactly, so one is missing")
    strides, position = row_major(shape), 0
    tiles: list[tuple[Shape, LazyTensor]] = []
    for piece in pieces:
        start, stop, (step,) = position, position + piece.numel, piece.strides
        while position < stop:
            corner = tuple(position // stride % size for size, stride in zip(shape, strides, strict=True))
            box = _longest_run(shape, corner, stop - position)
            offset = piece.offset + (position - start) * step
            view = StridedTensor(piece.storage, piece.dtype, box, [step * each for each in strides], offset)
            tiles.append((corner, view))
            position += view.numel
    return TiledTensor(subject, dtype, shape, tiles)


def _longest_run(shape: Shape, corner: Shape, limit: int) -> Shape:
    """The largest box at `corner` that is a row-major run of at most `limit` elements."""
    for axis, stride in enumerate(row_major(shape)):
        if stride <= limit and not any(corner[axis + 1 :]):
            return (*(1,) * axis, min(limit // stride, shape[axis] - corner[axis]), *shape[axis + 1 :])
    return ()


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
