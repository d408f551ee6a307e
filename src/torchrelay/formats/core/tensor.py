"""The lazy tensor that every reader yields: a description of elements that stay on disk until they are asked for."""

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torchrelay._fs import ranges
from torchrelay.formats.core import limits
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.storage import Storage, damaged

if TYPE_CHECKING:
    from numpy.typing import NDArray

Shape = tuple[int, ...]

_BLOCK_BYTES = 40 << 20  # rearranging costs a pass over the source's rows for each block, so blocks are large
_WINDOW_BYTES = 1 << 20  # of the source, held while its elements are picked out
_GAP_BYTES = 4 << 10  # reading this much in vain costs about as much as one more system call
_RUNS = 512  # separate reads for one window


class LazyTensor(ABC):
    """Elements always come out row-major, little-endian and verified. Any number of threads may read at once."""

    __slots__ = ("dtype", "shape")
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    @abstractmethod
    def storages(self) -> Sequence[Storage]:
        """Everything that the elements are read from."""

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """Equal for tied tensors: the same elements of the same memory, in the same arrangement."""

    @abstractmethod
    def fill(self, corner: Shape, out: "NDArray[Any]") -> None:
        """Copy the box that starts at index `corner` and has `out`'s shape into `out`, with no check of checksums.

        `out` is of type `dtype.bits`, and may have any strides. Gaps of a page or more between rows are not read.
        """

    def region(self, corner: Shape, shape: Shape) -> "NDArray[Any]":
        """The values of any box, in a new array. A checksum covers more than the box, so `verify` is the caller's."""
        import numpy as np

        bounds = zip(corner, shape, self.shape, strict=True)
        if not all(0 <= first <= first + size <= whole for first, size, whole in bounds):
            raise IndexError(f"a box of shape {list(shape)} at {list(corner)} is outside {self}")
        out = np.empty(shape, self.dtype.bits)
        if out.size:
            self.fill(corner, out)
        return out.view(self.dtype.numpy)

    def verify(self) -> bool:
        """Raise `DamagedFileError` if a checksum is wrong, and say whether all bytes had one. Later reads skip it."""
        for storage in self.storages:
            storage.verify()
        return self.numel > 0 and all(storage.verified for storage in self.storages)

    @property
    def is_plain(self) -> bool:
        """Whether the stored bytes are already the ones to yield, in one run."""
        return False

    @property
    def is_sequential(self) -> bool:
        """Whether `chunks` reads the stored bytes once, and needs no buffer to rearrange them."""
        return self.is_plain

    def chunks(self) -> Iterator[memoryview]:
        """The bytes, a bounded and whole number of elements at a time. Each step overwrites the last chunk."""
        return self.gathered()

    def gathered(self, sharing: int = 1) -> Iterator[memoryview]:
        """`chunks` by way of `fill`. `sharing` tensors that are read in step divide one buffer's memory."""
        import numpy as np

        self.verify()
        if not self.numel:
            return
        buffer = np.empty(min(self.numel, max(1, _BLOCK_BYTES // sharing // self.dtype.size)), self.dtype.bits)
        for corner, shape in blocks(self.shape, len(buffer)):
            flat = buffer[: math.prod(shape)]
            self.fill(corner, flat.reshape(shape))
            data = flat.view(np.uint8).data
            for start in range(0, len(data), _WINDOW_BYTES):
                yield data[start : start + _WINDOW_BYTES]

    def read_into(self, buffer: memoryview) -> None:
        """Fill `buffer`, a flat view of `nbytes` bytes. After a `DamagedFileError` it holds rubbish."""
        import numpy as np

        self.verify()
        if self.numel:
            self.fill((0,) * len(self.shape), np.frombuffer(buffer, self.dtype.bits).reshape(self.shape))

    def numpy(self) -> "NDArray[Any]":
        """All the elements, in a new array."""
        import numpy as np

        data = np.empty(self.nbytes, np.uint8)
        self.read_into(data.data)
        return data.view(self.dtype.numpy).reshape(self.shape)


class StridedTensor(LazyTensor):
    """A view of one storage. `offset` and `strides` count elements; `conj` and `neg` are PyTorch's lazy flags."""

    __slots__ = ("conj", "neg", "offset", "storage", "strides")

    def __init__(
        self,
        storage: Storage,
        dtype: DType,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
        *,
        conj: bool = False,
        neg: bool = False,
    ) -> None:
        self.storage, self.dtype, self.offset, self.conj, self.neg = storage, dtype, offset, conj, neg
        self.shape = checked_shape(storage.name, shape)
        self.strides = row_major(self.shape) if strides is None else tuple(strides)
        if len(self.strides) != len(self.shape) or not _are_sizes((offset, *self.strides)):
            raise damaged(storage.name, f"a tensor of shape {list(self.shape)} has impossible strides or offset")
        if 0 not in self.shape and (end := (offset + _span(self.shape, self.strides)) * dtype.size) > storage.size:
            raise damaged(
                storage.name,
                f"a view of shape {list(self.shape)} reaches outside its storage, to byte {end:,} of {storage.size:,}",
            )

    @property
    def storages(self) -> Sequence[Storage]:
        return (self.storage,)

    @property
    def identity(self) -> Hashable:
        if 0 in self.shape:
            return self
        strides = self.strides
        if 1 in self.shape:
            strides = tuple(stride for size, stride in zip(self.shape, strides, strict=True) if size > 1)
        return self.storage, self.dtype, self.offset, self.shape, strides, self.conj, self.neg

    @property
    def is_plain(self) -> bool:
        if self.conj or self.neg or self.storage.big_endian or 0 in self.shape:
            return False
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True

    def narrow(self, dimension: int, start: int, length: int) -> "StridedTensor":
        shape = (*self.shape[:dimension], length, *self.shape[dimension + 1 :])
        offset = self.offset + start * self.strides[dimension]
        return StridedTensor(self.storage, self.dtype, shape, self.strides, offset, conj=self.conj, neg=self.neg)

    def chunks(self) -> Iterator[memoryview]:
        if self.is_plain:
            return self.storage.chunks(self.offset * self.dtype.size, self.nbytes)
        return super().chunks()

    def read_into(self, buffer: memoryview) -> None:
        if not self.is_plain:
            return super().read_into(buffer)
        for _ in self.storage.chunks(self.offset * self.dtype.size, self.nbytes, buffer):
            pass

    def fill(self, corner: Shape, out: "NDArray[Any]") -> None:
        offset = self.offset + sum(index * stride for index, stride in zip(corner, self.strides, strict=True))
        if self.is_plain and out.flags.c_contiguous and is_run(out.shape, self.shape):
            return self.storage.read_into(out.reshape(-1).view("u1").data, offset * self.dtype.size)
        # With the largest stride first, slicing the first dimension cuts the source into runs.
        order = sorted(range(out.ndim), key=lambda axis: -self.strides[axis] * (out.shape[axis] > 1))
        strides = [self.strides[axis] * (out.shape[axis] > 1) for axis in order]
        self._gather(out.transpose(order)[..., None], offset, (*strides, 0))

    def _gather(self, out: "NDArray[Any]", offset: int, strides: Shape) -> None:
        import numpy as np

        size, stride = self.dtype.size, strides[0]
        row = _span(out.shape[1:], strides[1:])
        gaps = [strides[axis] - _span(out.shape[axis + 1 :], strides[axis + 1 :]) for axis in range(1, out.ndim)]
        if row * size > _WINDOW_BYTES or max(gaps, default=0) * size >= _GAP_BYTES:
            for index in range(len(out)):
                self._gather(out[index], offset + index * stride, strides[1:])
            return
        skips = (stride - row) * size >= _GAP_BYTES
        step = row if skips else stride
        count = min(len(out), _WINDOW_BYTES // (step * size) + 1) if step else len(out)
        count = min(count, _RUNS) if skips else count
        window = np.empty(((count - 1) * step + row) * size, np.uint8)
        data, length = window.data, row * size
        runs = [data[start : start + length] for start in range(0, len(data), length)] if skips else []
        for first in range(0, len(out), count):
            part, position = out[first : first + count], (offset + first * stride) * size
            if skips:
                self.storage.read_runs(runs[: len(part)], position, stride * size)
            else:
                self.storage.read_into(data[: (len(part) - 1) * step * size + length], position)
            self._decode(window)
            part[...] = np.ndarray(part.shape, out.dtype, window, 0, [each * size for each in (step, *strides[1:])])

    def _decode(self, window: "NDArray[Any]") -> None:
        """Apply the byte order and the lazy flags, in place."""
        is_complex = self.dtype.name.startswith("complex")
        width = self.dtype.size // 2 if is_complex else self.dtype.size
        if self.storage.big_endian:
            window.view(f"u{width}").byteswap(inplace=True)
        if self.neg and self.dtype.kind == "int":
            window.view(f"i{width}")[...] *= -1
        elif self.neg:
            window[width - 1 :: width] ^= 0x80
        if self.conj and is_complex:
            window[2 * width - 1 :: 2 * width] ^= 0x80


def expect(tensors: Iterable[LazyTensor]) -> None:
    """Announce that these tensors will be read whole, in this order, so that a store is asked ahead and in bulk."""
    ranges.expect(
        span
        for tensor in tensors
        for storage in tensor.storages
        # A small view of a large storage is left to ask for itself, unless a checksum calls for all of it.
        if storage.is_remote
        and (storage.size <= 8 * tensor.numel + _GAP_BYTES or (storage.checksum and not storage.verified))
        for span in storage.spans(0, storage.size)
    )


def checked_shape(subject: str, shape: Sequence[int]) -> Shape:
    """`shape` as a tuple, if a real tensor could have it."""
    if not isinstance(shape, tuple | list) or len(shape) > limits.DIMENSIONS or not _are_sizes(shape):
        raise damaged(subject, f"a tensor's shape is not a list of at most {limits.DIMENSIONS} sizes")
    if math.prod(filter(None, shape)) >= 1 << 59:
        raise damaged(subject, f"a tensor has the impossible shape {list(shape)}")
    return tuple(shape)


def row_major(shape: Shape) -> Shape:
    """The strides of a contiguous tensor."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def is_run(box: Shape, shape: Shape) -> bool:
    """Whether a box's elements follow each other in the row-major order of `shape`."""
    first = next((axis for axis, size in enumerate(box) if size > 1), len(box))
    return box[first + 1 :] == shape[first + 1 :]


def _are_sizes(values: Sequence[int]) -> bool:
    return not [value for value in values if type(value) is not int or not 0 <= value < 1 << 63]


def _span(shape: Shape, strides: Shape) -> int:
    """Elements from a view's first to its last, both included."""
    return 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def blocks(shape: Shape, limit: int) -> Iterator[tuple[Shape, Shape]]:
    """Corners and shapes of boxes of at most `limit` elements, which follow each other in row-major order."""
    if math.prod(shape) <= limit:
        yield (0,) * len(shape), shape
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    inner = shape[axis + 1 :]
    step = limit // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*outer, start, *(0,) * len(inner)), (*(1,) * axis, min(step, shape[axis] - start), *inner)
