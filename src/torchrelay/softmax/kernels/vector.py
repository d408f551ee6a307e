"""The arithmetic and the bounded memory access that all kernels share, on the vectors of `simd`."""

import math
from typing import Any, NamedTuple

from numba.extending import register_jitable

from torchrelay.softmax.kernels import simd
from torchrelay.softmax.kernels.simd import LANES, multiply_add

Vector = Any
Pointer = Any


class Work(NamedTuple):
    """One thread's share of a softmax over the middle axis of a dense (samples, channels, stride) array."""

    source: Pointer  # the input in a forward pass, and the forward pass's output in a backward pass
    grad: Pointer
    out: Pointer
    scratch: Pointer
    start: int  # positions are numbered from 0 to samples * stride
    stop: int
    channels: int
    stride: int
    tile: int  # how many positions to take at a time
    log: bool
    fast: bool


# Kernels allocate nothing and raise nothing, so they go without numba's runtime and its check for division by zero.
OPTIONS = {"error_model": "numpy", "_nrt": False}
inlined = register_jitable(forceinline=True, **OPTIONS)

WRITE_AHEAD = 16 * LANES  # how far ahead of its writes a kernel prefetches its output

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = 1 / math.log(2)

# exp(x) = 2^n exp(r). A float cannot hold 2^n for results below 1e-38, so we build 2^(n + 25) and fold 2^-25 into the
# polynomial. Then tiny results fade out as torch's do, and the least n has an exponent field of 0: an exact zero.
_LEAST_N = -152
_EXP_LOWEST = _LEAST_N * math.log(2)
_EXP_HIGHEST = 70.5
LEAST_SUM = math.exp(-64)
GREATEST_SUM = math.exp(70)
# Adding 1.5 * 2^23 rounds to an integer, and leaves it in the lowest bits.
_ROUNDER = 1.5 * 2**23 - _LEAST_N
# A minimax fit of exp(r) for |r| <= ln(2) / 2, highest power first, with a relative error of 3.1e-9.
_EXP_FIT = (0.001381456037, 0.008368735202, 0.04166838899, 0.1666652113, 0.49999994, 1, 1)
_EXP_SERIES = tuple(coefficient * 2.0**-25 for coefficient in _EXP_FIT)
# log(m) = 2 atanh(s) = 2s + s^3 (2/3 + 2/5 s^2 + ...), where s = (m - 1) / (m + 1).
_ATANH_SERIES = (2 / 9, 2 / 7, 2 / 5, 2 / 3)


@inlined
def exp(x: Vector) -> Vector:
    """e to the `x`, for `x` up to `_EXP_HIGHEST`. It is exactly 0 at -inf and 1 at 0, and keeps NaN."""
    x = simd.maximum(x, _EXP_LOWEST)
    rounded = multiply_add(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    c6, c5, c4, c3, c2, c1, c0 = _EXP_SERIES
    series = multiply_add(multiply_add(multiply_add(c6, r, c5), r, c4), r, c3)
    series = multiply_add(multiply_add(multiply_add(series, r, c2), r, c1), r, c0)
    return series * simd.low_bits_as_exponent(rounded)


@inlined
def unshifted_exp(x: Vector) -> Vector:
    """`exp` for any `x`. Results that would be too large stop at a value that `sums_are_safe` refuses."""
    return exp(simd.minimum(x, _EXP_HIGHEST))


@inlined
def sums_are_safe(sums: Pointer, count: int) -> bool:
    """Whether sums of `unshifted_exp` show no overflow, underflow or NaN."""
    excess = simd.splat(0.0)
    for i in range(0, count, LANES):
        value = simd.first_lanes(simd.load(sums, i), count - i, 1.0)
        excess = simd.maximum(value - GREATEST_SUM, 0.0) + simd.maximum(LEAST_SUM - value, 0.0) + excess
    return simd.lane_sum(excess) == 0


@inlined
def to_normalizers(sums: Pointer, count: int, logarithms: bool) -> None:
    """Replace each sum with its logarithm or its reciprocal."""
    for i in range(0, count, LANES):
        value = simd.load(sums, i)
        simd.store(sums, i, log(value) if logarithms else 1.0 / value)


@inlined
def input_gradient(y: Vector, grad: Vector, total: Vector, logarithms: bool) -> Vector:
    """The gradient for output `y`. `total` sums `grad` for a log-softmax, and `grad * y` for a softmax."""
    return multiply_add(exp(y), 0.0 - total, grad) if logarithms else y * (grad - total)


@inlined
def log(x: Vector) -> Vector:
    """The natural logarithm of a finite `x` of at least 1. It keeps NaN."""
    # x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2.
    n = simd.exponent_field(x * 2**0.5) - 127.0
    f = x * simd.low_bits_as_exponent((1.5 * 2**23 + 127) - n) - 1.0
    s = f / (f + 2.0)
    square = s * s
    c9, c7, c5, c3 = _ATANH_SERIES
    series = multiply_add(multiply_add(multiply_add(c9, square, c7), square, c5), square, c3)
    # 2s = f - sf. In this form the rounding of s touches only the smaller term.
    return multiply_add(n, _LN2_HIGH, multiply_add(n, _LN2_LOW, multiply_add(s, square * series - f, f)))


@inlined
def locate(work: Work, position: int, most: int) -> tuple[int, int]:
    """The index of a position's first value, and how many positions to take from there without leaving the sample."""
    sample, within = divmod(position, work.stride)
    return sample * work.channels * work.stride + within, min(most, work.stride - within, work.stop - position)


@inlined
def read(pointer: Pointer, index: int, end: int) -> Vector:
    """The vector at `index`, touching no memory from `end` on."""
    if index + LANES <= end:
        return simd.load(pointer, index)
    return simd.load_first(pointer, index, end - index)


@inlined
def write(pointer: Pointer, index: int, end: int, value: Vector) -> None:
    """Store a vector at `index`, touching no memory from `end` on."""
    if index + LANES <= end:
        simd.store(pointer, index, value)
    else:
        simd.store_first(pointer, index, value, end - index)
