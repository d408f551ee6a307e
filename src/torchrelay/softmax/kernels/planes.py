"""Kernels for data with one plane to a channel. Each position has a lane, so no sum or maximum crosses lanes."""

import math

from torchrelay.softmax.kernels import simd, vector
from torchrelay.softmax.kernels.simd import LANES, load, offset, prefetch, store
from torchrelay.softmax.kernels.vector import Pointer, Work, inlined, locate, read, write


def scratch_size(channels: int, tile: int) -> int:
    """The floats that one thread needs for a forward pass: a tile's peaks, sums and values."""
    return (channels + 2) * tile


@inlined
def forward(work: Work) -> None:
    position = work.start
    while position < work.stop:
        at, count = locate(work, position, work.tile)
        _forward_tile(work, offset(work.source, at), offset(work.out, at), count)
        position += count


@inlined
def backward(work: Work) -> None:
    position = work.start
    while position < work.stop:
        at, count = locate(work, position, work.tile)
        _backward_tile(work, offset(work.source, at), offset(work.grad, at), offset(work.out, at), count)
        position += count


@inlined
def _forward_tile(work: Work, x: Pointer, out: Pointer, count: int) -> None:
    # Planes tend to lie a power of two apart, where they evict each other from the cache. So each is read just once,
    # and the passes work on a compact copy.
    peaks, sums, values = work.scratch, offset(work.scratch, work.tile), offset(work.scratch, 2 * work.tile)
    stride = work.stride
    if work.fast:
        _fill(sums, count, 0.0)
        for channel in range(work.channels):
            plane, kept = offset(x, channel * stride), offset(values, channel * work.tile)
            for i in range(0, count, LANES):
                prefetch(plane, count + i)
                prefetch(out, channel * stride + i)
                exponential = vector.unshifted_exp(read(plane, i, count))
                store(kept, i, exponential)
                store(sums, i, load(sums, i) + exponential)
    if not (work.fast and vector.sums_are_safe(sums, count)):
        _fill(peaks, count, -math.inf)
        _fill(sums, count, 0.0)
        for channel in range(work.channels):
            plane, kept = offset(x, channel * stride), offset(values, channel * work.tile)
            for i in range(0, count, LANES):
                value = read(plane, i, count)
                store(kept, i, value)
                store(peaks, i, simd.maximum(load(peaks, i), value))
        for channel in range(work.channels):
            kept = offset(values, channel * work.tile)
            for i in range(0, count, LANES):
                # This pass only computes, so it is the time to fetch the next tile and this one's output.
                prefetch(x, channel * stride + count + i)
                prefetch(out, channel * stride + i)
                shifted = load(kept, i) - load(peaks, i)
                exponential = vector.exp(shifted)
                store(kept, i, shifted if work.log else exponential)
                store(sums, i, load(sums, i) + exponential)
    vector.to_normalizers(sums, count, work.log)
    for channel in range(work.channels):
        plane, kept = offset(out, channel * stride), offset(values, channel * work.tile)
        for i in range(0, count, LANES):
            value, normalizer = load(kept, i), load(sums, i)
            write(plane, i, count, value - normalizer if work.log else value * normalizer)


@inlined
def _backward_tile(work: Work, y: Pointer, grad: Pointer, out: Pointer, count: int) -> None:
    # With exponentials to compute, the second pass has time to fetch the next tile. Without them only the memory
    # counts, and what is fetched so early is evicted before its use, so each pass looks just one plane ahead.
    sums = work.scratch
    _fill(sums, count, 0.0)
    for at in range(0, work.channels * work.stride, work.stride):
        for i in range(0, count, LANES):
            term = read(grad, at + i, at + count)
            if work.log:
                prefetch(out, at + i)
            else:
                prefetch(y, at + work.stride + i)
                prefetch(grad, at + work.stride + i)
                term = term * read(y, at + i, at + count)
            store(sums, i, load(sums, i) + term)
    # Backwards, because the last planes are the likeliest to be still in the cache.
    for at in range((work.channels - 1) * work.stride, -1, -work.stride):
        for i in range(0, count, LANES):
            if work.log:
                prefetch(y, at + count + i)
                prefetch(grad, at + count + i)
            else:
                prefetch(out, at - work.stride + i)
            y_part, grad_part = read(y, at + i, at + count), read(grad, at + i, at + count)
            write(out, at + i, at + count, vector.input_gradient(y_part, grad_part, load(sums, i), work.log))


@inlined
def _fill(pointer: Pointer, count: int, value: float) -> None:
    for i in range(0, count, LANES):
        store(pointer, i, value)
