"""Kernels for rows so long that they are taken one at a time.

There are few such rows, and a handful of values can decide the largest error. So the sum and the normalizer are kept in
float64, and a result is rounded only once more than its exponential.
"""

import math

import numpy as np

from torchrelay.softmax.kernels import simd, vector
from torchrelay.softmax.kernels.simd import LANES, load, offset, prefetch, store
from torchrelay.softmax.kernels.vector import Pointer, Work, inlined, read, write

LEAST_CHANNELS = 1025


@inlined
def forward(work: Work) -> None:
    size = work.channels
    for row in range(work.start, work.stop):
        x, out = offset(work.source, row * size), offset(work.out, row * size)
        peak, total = np.float32(0), 0.0
        if work.fast:
            total = _exponentiate(work, x, out, peak, False)
        if not vector.LEAST_SUM <= total <= vector.GREATEST_SUM:
            peak = _peak(x, size)
            total = _exponentiate(work, x, out, peak, True)
        if work.log:
            normalizer = simd.splat(math.log(total))
            for i in range(0, size, LANES):
                write(out, i, size, read(x, i, size) - peak - normalizer)
        else:
            high = np.float32(1 / total)
            low = np.float32(1 / total - high)
            for i in range(0, size, LANES):
                exponential = read(out, i, size)
                write(out, i, size, simd.multiply_add(exponential, high, exponential * low))


@inlined
def backward(work: Work) -> None:
    size = work.channels
    for at in range(work.start * size, work.stop * size, size):
        y, grad, out = offset(work.source, at), offset(work.grad, at), offset(work.out, at)
        sums = simd.widen(0.0)
        for i in range(0, size, LANES):
            sums = simd.wide_add(sums, read(grad, i, size) if work.log else read(grad, i, size) * read(y, i, size))
        total = simd.splat(simd.wide_lane_sum(sums))
        for i in range(0, size, LANES):
            prefetch(grad, size + i)
            prefetch(y, size + i)
            prefetch(out, i + vector.WRITE_AHEAD)
            write(out, i, size, vector.input_gradient(read(y, i, size), read(grad, i, size), total, work.log))


@inlined
def _peak(x: Pointer, size: int) -> np.float32:
    peaks = load(x, size - LANES)
    for i in range(0, size - LANES, LANES):
        peaks = simd.maximum(peaks, load(x, i))
    return simd.lane_maximum(peaks)


@inlined
def _exponentiate(work: Work, x: Pointer, out: Pointer, peak: np.float32, shift: bool) -> float:
    """Leave the exponentials in `out`, and return their sum. Meanwhile the memory is idle, so fetch the next row."""
    size = work.channels
    body = (size - 1) // LANES * LANES
    tail = simd.first_lanes(read(x, body, size), size - body, -math.inf)
    exponential = vector.exp(tail - peak) if shift else vector.unshifted_exp(tail)
    write(out, body, size, exponential)
    sums = simd.widen(exponential)
    for i in range(0, body, LANES):
        prefetch(x, size + i)
        prefetch(out, i + vector.WRITE_AHEAD)
        exponential = vector.exp(load(x, i) - peak) if shift else vector.unshifted_exp(load(x, i))
        if not work.log:
            store(out, i, exponential)
        sums = simd.wide_add(sums, exponential)
    return simd.wide_lane_sum(sums)
