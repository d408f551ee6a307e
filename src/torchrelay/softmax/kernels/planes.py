"""Kernels for data with one plane to a channel. Each position has a lane, so no sum or maximum crosses lanes."""

import math

from torchrelay.softmax.kernels import simd, vector
from torchrelay.softmax.kernels.simd import LANES, load, offset, prefetch, store
from torchrelay.softmax.kernels.vector import Pointer, Work, inlined, locate, read, write

TILE = 1024  # positions, in a backward pass

_FETCH_AHEAD = 3 * LANES


@inlined
def forward(work: Work) -> None:
    position = work.start
    while position < work.stop:
        at, count = locate(work, position, work.stop)
        for i in range(0, count, LANES):
            _forward_vector(work, offset(work.source, at + i), offset(work.out, at + i), count - i)
        position += count


@inlined
def backward(work: Work) -> None:
    """Only the memory counts here. Both passes go through a tile plane by plane, and fetch the next plane meanwhile."""
    position, stride, sums = work.start, work.stride, work.scratch
    while position < work.stop:
        first, count = locate(work, position, work.tile)
        last = first + (work.channels - 1) * stride
        for i in range(0, count, LANES):
            store(sums, i, 0.0)
        for at in range(first, last + 1, stride):
            y, grad = offset(work.source, at), offset(work.grad, at)
            ahead = stride if at < last else first + count - at
            for i in range(0, count, LANES):
                prefetch(y, ahead + i)
                prefetch(grad, ahead + i)
                term = read(grad, i, count) if work.log else read(grad, i, count) * read(y, i, count)
                store(sums, i, load(sums, i) + term)
        # Backwards, because the last planes are the likeliest to be still in the cache.
        for at in range(last, first - 1, -stride):
            y, grad, out = offset(work.source, at), offset(work.grad, at), offset(work.out, at)
            ahead = -stride if at > first else last + count - at
            for i in range(0, count, LANES):
                prefetch(out, ahead + i)
                result = vector.input_gradient(read(y, i, count), read(grad, i, count), load(sums, i), work.log)
                write(out, i, count, result)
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
