"""The arithmetic of a merge. Each function gives a box of a weight, in float32 or wider, for a `Computed` tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchrelay.formats.core.tensor import LazyTensor, Shape
from torchrelay.weights.edits.computed import Values, all_values, in_step


def wide(values: Values) -> Values:
    return values if values.dtype.name == "float64" else values.astype("float32", copy=False)


@dataclass(eq=False)
class Update:
    """W + scale * up @ down, a box at a time. DoRA then gives each output's weights the length `magnitude`."""

    weight: LazyTensor
    down: LazyTensor
    up: LazyTensor
    scale: float
    transposed: bool
    magnitude: LazyTensor | None
    _loaded: "tuple[Values, Values, Values | None] | None" = None  # held only while this weight streams

    def __call__(self, corner: Shape, inputs: Sequence[Values]) -> Values:
        import numpy as np

        [values] = inputs
        left, right, lengths = self._loaded = self._loaded or self._load()
        box = _slices(corner, values.shape)
        if tuple(each.stop for each in box) == self.weight.shape:
            self._loaded = None
        merged = self._sum(left, right, corner, values)
        if lengths is not None:
            merged *= np.broadcast_to(lengths, self.weight.shape)[box]
        return merged

    def _sum(self, left: Values, right: Values, corner: Shape, values: Values) -> Values:
        rows, *rest = _slices(corner, values.shape)
        delta = (left[rows] @ right[(slice(None), *rest)].reshape(len(right), -1)).reshape(values.shape)
        delta *= self.scale
        delta += wide(values)
        return delta

    def _load(self) -> "tuple[Values, Values, Values | None]":
        import numpy as np

        dtype = np.float64 if self.weight.dtype.size == 8 else np.float32
        down, up = all_values(self.down).astype(dtype), all_values(self.up).astype(dtype).reshape(self.up.shape[0], -1)
        left, right = (down.T, up.T) if self.transposed else (up, down)
        if self.magnitude is None:
            return left, right, None
        shape, axis = self.weight.shape, int(self.transposed)
        squares = np.zeros([size if each == axis else 1 for each, size in enumerate(shape)])
        others = tuple(each for each in range(len(shape)) if each != axis)
        for corner, [values] in in_step([self.weight], shape):
            part = np.square(self._sum(left, right, corner, values), dtype=np.float64).sum(others)
            squares.reshape(-1)[corner[axis] : corner[axis] + len(part)] += part
        # A padding row of zeros stays zeros.
        lengths = all_values(self.magnitude).astype(np.float64).reshape(squares.shape) / np.sqrt(
            np.where(squares, squares, 1)
        )
        return left, right, lengths.astype(dtype)


def _slices(corner: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(corner, shape, strict=True))


class Stack(NamedTuple):
    """The update of a tensor in memory that is a stack of matrices, one for each expert, or else a single matrix."""

    down: LazyTensor
    up: LazyTensor
    scale: float
    shape: Shape
    transposed: bool

    def load(self) -> "tuple[Values, Values]":
        """The left and right factor of each matrix. PEFT lays the experts out in turn in A, and interleaved in B."""
        count = self.shape[0] if len(self.shape) == 3 else 1
        down = wide(all_values(self.down)).reshape(count, -1, self.down.shape[1])
        up = wide(all_values(self.up)).reshape(self.up.shape[0], -1, count).transpose(2, 0, 1)
        return (down.transpose(0, 2, 1), up.transpose(0, 2, 1)) if self.transposed else (up, down)


@dataclass(eq=False)
class RowUpdate:
    """A stored tensor whose rows the loader deals out to tensors in memory, plus the updates of those rows.

    Each run is a first stored row, a count, a stack, and the first row in that stack. A row lies along the last axis.
    """

    shape: Shape
    runs: list[tuple[int, int, Stack, int]]
    load: "Callable[[Stack], tuple[Values, Values]]"  # caches, since many stored tensors share a stack

    def __call__(self, corner: Shape, inputs: Sequence[Values]) -> Values:
        import numpy as np

        [values] = inputs
        *leading, columns = _slices(corner, values.shape)
        rows = np.ravel_multi_index(tuple(np.mgrid[tuple(leading)]), self.shape[:-1]).reshape(-1)
        merged = wide(values).reshape(len(rows), -1).copy()
        for first, count, stack, start in self.runs:
            if first <= rows[-1] and first + count > rows[0]:
                (left, right), inside = self.load(stack), np.flatnonzero((rows >= first) & (rows < first + count))
                matrices, within = np.divmod(rows[inside] - first + start, stack.shape[-2])
                for matrix in np.unique(matrices):
                    chosen = matrices == matrix
                    merged[inside[chosen]] += left[matrix, within[chosen]] @ right[matrix][:, columns] * stack.scale
        return merged.reshape(values.shape)
