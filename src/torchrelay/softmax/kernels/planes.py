"""Kernels for data with one plane to a channel. Each position has a lane, so no sum or maximum crosses lanes."""

import math

from torchrelay.softmax.kernels import simd, vector
from torchrelay.softmax.kernels.simd import LANES, load, offset, prefetch, store
from torchrelay.softmax.kernels.vector import Pointer, Vector, Work, inlined, locate, read, write

MOST_CHANNELS_IN_ONE_PASS = 8

_FETCH_AHEAD = 3 * LANES
_PLANES_AT_A_TIME = 3


@inlined
def forward(work: Work) -> None:
    position = work.start
    while position < work.stop:
        at, count = locate(work, position, work.stop)
        for i in range(0, count, LANES):
            _forward_vector(work, offset(work.source, at + i), offset(work.out, at + i), count - i)
        position += count


@inlined
def backward_in_one_pass(work: Work) -> None:
    """For so few planes that the cache keeps a vector of each, wherever they lie."""
    position, end = work.start, work.channels * work.stride
    while position < work.stop:
        at, count = locate(work, position, work.stop)
        y, grad, out = offset(work.source, at), offset(work.grad, at), offset(work.out, at)
        for i in range(0, count, LANES):
            total = simd.splat(0.0)
            for plane in range(0, end, work.stride):
                total = total + _summand(work, y, grad, plane + i, plane + count)
            for plane in range(0, end, work.stride):
                prefetch(y, plane + i + _FETCH_AHEAD)
                prefetch(grad, plane + i + _FETCH_AHEAD)
                prefetch(out, plane + i + _FETCH_AHEAD)
                _write_gradient(work, y, grad, out, plane + i, plane + count, total)
        position += count


@inlined
def backward_in_tiles(work: Work) -> None:
    """Only the memory counts here, and the CPU's own prefetcher does best, on long runs of a few planes at a time."""
    position, stride, sums = work.start, work.stride, work.scratch
    end, group = work.channels * stride, _PLANES_AT_A_TIME * stride
    while position < work.stop:
        at, count = locate(work, position, work.tile)
        y, grad, out = offset(work.source, at), offset(work.grad, at), offset(work.out, at)
        for first in range(0, end, group):
            for i in range(0, count, LANES):
                total = load(sums, i) if first else simd.splat(0.0)
                for plane in range(first, min(end, first + group), stride):
                    total = total + _summand(work, y, grad, plane + i, plane + count)
                store(sums, i, total)
        # Backwards, because the last planes are the likeliest to be still in the cache.
        for plane in range(end - stride, -1, -stride):
            for i in range(0, count, LANES):
                _write_gradient(work, y, grad, out, plane + i, plane + count, load(sums, i))
        position += count


@inlined
def _forward_vector(work: Work, x: Pointer, out: Pointer, count: int) -> None:
    # Planes tend to lie a power of two apart, where they evict each other from the cache. So each is read just once,
    # and the passes work on a compact copy. The maximum comes with that copy, so `fast` is ignored.
    kept, stride = work.scratch, work.stride
    peak, total = simd.splat(-math.inf), simd.splat(0.0)
    for channel in range(work.channels):
        value = read(offset(x, channel * stride), 0, count)
        store(kept, channel * LANES, value)
        peak = simd.maximum(peak, value)
    for channel in range(work.channels):
        # This pass only computes, so it is the time to fetch what comes next.
        prefetch(x, channel * stride + _FETCH_AHEAD)
        prefetch(out, channel * stride + _FETCH_AHEAD - LANES)
        shifted = load(kept, channel * LANES) - peak
        exponential = vector.exp(shifted)
        store(kept, channel * LANES, shifted if work.log else exponential)
        total = total + exponential
    normalizer = vector.log(total) if work.log else 1.0 / total
    for channel in range(work.channels):
        value = load(kept, channel * LANES)
        write(offset(out, channel * stride), 0, count, value - normalizer if work.log else value * normalizer)


@inlined
def _summand(work: Work, y: Pointer, grad: Pointer, at: int, end: int) -> Vector:
    return read(grad, at, end) if work.log else read(grad, at, end) * read(y, at, end)


@inlined
def _write_gradient(work: Work, y: Pointer, grad: Pointer, out: Pointer, at: int, end: int, total: Vector) -> None:
    write(out, at, end, vector.input_gradient(read(y, at, end), read(grad, at, end), total, work.log))
