"""A lazy tensor that is a function of others: a cast, a mean, or a weight with an adapter added."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError
from torchrelay._text import quoted
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.storage import Storage
from torchrelay.formats.core.tensor import LazyTensor, Shape, blocks

if TYPE_CHECKING:
    from numpy.typing import NDArray

Values: TypeAlias = "NDArray[Any]"
Function = Callable[[Shape, Sequence[Values]], Values]  # from a box's corner, and each input's values in that box

_STEP = 1 << 17  # elements at a time, so that the temporaries stay in the processor's cache
_SAMPLES = 4096  # of a tensor, to judge what rounding costs
_STRIDE = 1021  # a prime below the width of a large embedding, so that a single trained row is seen
_INFINITY = {"float32": 0x7F800000, "float16": 0x7C00, "bfloat16": 0x7F80}
_COLLAPSE = 0.25  # a rounding error of this share of the values' spread; weights in bfloat16 have about 0.002


class Computed(LazyTensor):
    """The function works in any precision, and only its result is rounded to `dtype`.

    With `elementwise`, the function is given flat runs, and the corner means nothing. A finite value that would become
    infinite is refused. With `is_update`, the values are the first input plus an update, and reading them measures
    how much of that update the rounding loses.
    """

    def __init__(
        self,
        name: str,
        function: Function,
        inputs: Sequence[LazyTensor],
        dtype: DType,
        *,
        elementwise: bool = True,
        is_update: bool = False,
    ) -> None:
        self.name, self.function, self.inputs, self.dtype, self.shape = name, function, inputs, dtype, inputs[0].shape
        self.elementwise, self.is_update = elementwise, is_update
        self.update = self.lost = 0.0  # sums of squares, estimated from a sample
        self.collapsed = False  # whether rounding has wiped out most of the differences among the values read so far

    @staticmethod
    def cast(name: str, tensor: LazyTensor, dtype: DType) -> LazyTensor:
        if tensor.dtype is dtype:
            return tensor
        if isinstance(tensor, Computed):
            return Computed(name, tensor.function, tensor.inputs, dtype, elementwise=tensor.elementwise)
        return Computed(name, _last, [tensor], dtype)

    @staticmethod
    def rounded_update(name: str, tensor: LazyTensor, origin: LazyTensor, dtype: DType) -> LazyTensor:
        """`tensor` cast to `dtype`, with a measure of what that loses of its difference from `origin`."""
        if dtype.size >= min(4, tensor.dtype.size) or origin.shape != tensor.shape:
            return Computed.cast(name, tensor, dtype)
        if isinstance(tensor, Computed) and tensor.inputs[0] is origin:
            return Computed(name, tensor.function, tensor.inputs, dtype, elementwise=tensor.elementwise, is_update=True)
        return Computed(name, _last, [origin, tensor], dtype, is_update=True)

    @property
    def storages(self) -> Sequence[Storage]:
        return [storage for tensor in self.inputs for storage in tensor.storages]

    @property
    def identity(self) -> Hashable:
        return self.function, self.dtype, *(tensor.identity for tensor in self.inputs)

    def verify(self) -> bool:
        return False not in [tensor.verify() for tensor in self.inputs]

    def fill(self, corner: Shape, out: Values) -> None:
        values = self.function(corner, [values_in(tensor, corner, out.shape) for tensor in self.inputs])
        out[...] = self._rounded(values.reshape(-1)).reshape(out.shape)

    def chunks(self) -> Iterator[memoryview]:
        import numpy as np

        exact, rounded, origins = [], [], []
        stride = min(max(self.numel // _SAMPLES, 1) | 1, _STRIDE)  # odd, so as not to stay in one column
        for corner, inputs in in_step(self.inputs, (self.numel,) if self.elementwise else self.shape):
            values = self.function(corner, inputs).reshape(-1)
            result = self._rounded(values)
            if self.dtype.size < values.itemsize and self.dtype.kind == "float":
                exact.append(values[::stride].copy())
                rounded.append(result[::stride].copy())
                if self.is_update:
                    origins.append(inputs[0].reshape(-1)[::stride].astype(np.float64))
            yield result.view(np.uint8).data
        if exact:
            before, after = np.concatenate(exact), self.dtype.decode(np.concatenate(rounded))
            self.collapsed = _has_collapsed(before, after)
            if origins:
                with np.errstate(all="ignore"):
                    errors = np.square([before - np.concatenate(origins), before - after.astype(np.float64)])
                self.update, self.lost = errors.sum(1, where=np.isfinite(errors)) * self.numel / len(before)

    def _rounded(self, values: Values) -> Values:
        import numpy as np

        bits = self.dtype.encode(values)
        if (
            self.dtype.kind == "float"
            and 1 < self.dtype.size < values.itemsize
            and _may_hold_infinity(bits, self.dtype)
        ):
            self._refuse_overflow(values[np.isinf(self.dtype.decode(bits)) & np.isfinite(values)])
        return bits

    def _refuse_overflow(self, values: Values) -> None:
        if len(values):
            self.verify()  # damage is the likelier cause, and needs another remedy
            wider = option("dtype", "bfloat16" if self.dtype.name == "float16" else "float64")
            raise TorchrelayError(
                f"{quoted(self.name)} would overflow {self.dtype}: it holds {float(values[0]):.6g}, which would become "
                f"infinity. Use {wider}, which has a wider range, or exempt it with {option('keep_dtype')}."
            )


def values_in(tensor: LazyTensor, corner: Shape, shape: Shape) -> Values:
    """Like `region`, but in a type that NumPy computes with."""
    import numpy as np

    bits = np.empty(shape, tensor.dtype.bits)
    tensor.fill(corner, bits)
    return tensor.dtype.decode(bits)


def all_values(tensor: LazyTensor) -> Values:
    tensor.verify()
    return values_in(tensor, (0,) * len(tensor.shape), tensor.shape)


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors hold equal values. Reading stops at the first difference."""
    if first.identity == second.identity or first.shape != second.shape:
        return first.shape == second.shape
    return all((one == other).all() for _, (one, other) in in_step([first, second], (first.numel,)))


def in_step(tensors: Sequence[LazyTensor], shape: Shape) -> Iterator[tuple[Shape, list[Values]]]:
    """Successive boxes of `shape`: the corner, and each tensor's values there. Each is read once, and verified."""
    readers = [_Reader(tensor, len(tensors)) for tensor in tensors]
    for corner, box in blocks(shape, _STEP) if 0 not in shape else ():
        yield corner, [reader.dtype.decode(reader.take(math.prod(box))).reshape(box) for reader in readers]
    for reader in readers:
        next(reader.chunks, None)  # a checksum is judged after the last chunk


class _Reader:
    """Hands out a tensor's bits in runs of any length, however it cuts its chunks."""

    def __init__(self, tensor: LazyTensor, sharing: int) -> None:
        import numpy as np

        streams = sharing == 1 or tensor.is_sequential or isinstance(tensor, Computed)
        self.chunks = tensor.chunks() if streams else tensor.gathered(sharing)
        self.dtype, self._rest = tensor.dtype, np.empty(0, tensor.dtype.bits)

    def take(self, count: int) -> Values:
        import numpy as np

        parts = []
        while len(self._rest) < count:
            if len(self._rest):
                parts.append(self._rest.copy())  # the next chunk overwrites it
                count -= len(self._rest)
            self._rest = np.frombuffer(next(self.chunks), self._rest.dtype)
        run, self._rest = self._rest[:count], self._rest[count:]
        return np.concatenate([*parts, run]) if parts else run


def _last(_: Shape, inputs: Sequence[Values]) -> Values:
    return inputs[-1]


def _may_hold_infinity(bits: Values, dtype: DType) -> bool:
    """By the bits, since NumPy compares 16-bit floats slowly: infinity lies above every finite value of its sign."""
    infinity, sign = _INFINITY[dtype.name], 1 << 8 * dtype.size - 1
    return bits.view(f"i{dtype.size}").max() >= infinity or bits.max() >= sign | infinity


def _has_collapsed(exact: Values, rounded: Values) -> bool:
    import numpy as np

    with np.errstate(all="ignore"):
        exact, rounded = exact.astype(np.float64), rounded.astype(np.float64)
        spread = exact.std() if (exact != exact[0]).any() else abs(exact[0])  # a constant can only vanish
        return bool(np.sqrt(np.mean((exact - rounded) ** 2)) > _COLLAPSE * spread)
