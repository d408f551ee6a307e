"""Kernels for very few channels, in either layout. Each is compiled for one channel count.

A vector of positions, with all its channels, then fits in registers, and the data streams through in a single pass.
Subtracting the maximum costs next to nothing here, so `fast` is ignored.
"""

import functools
from typing import Any

from torchrelay.softmax.kernels import simd, vector
from torchrelay.softmax.kernels.simd import LANES, load, offset, store
from torchrelay.softmax.kernels.vector import Pointer, Work, inlined, locate, read, write

WIDTHS = range(2, 9)


@functools.cache
def kernel(channels: int, channels_last: bool, backward: bool) -> Any:
    size = channels * LANES
    new_block = simd.stack_allocator(size)
    to_planes, to_rows = simd.transposer(LANES, channels), simd.transposer(channels, LANES)

    @inlined
    def get(work: Work, pointer: Pointer, count: int, block: Pointer) -> None:
        """Read `count` positions into `block`, a vector for each channel."""
        for channel in range(channels):
            if channels_last:
                store(block, channel * LANES, read(pointer, channel * LANES, count * channels))
            else:
                store(block, channel * LANES, read(offset(pointer, channel * work.stride), 0, count))
        if channels_last:
            to_planes(block)

    @inlined
    def put(work: Work, pointer: Pointer, count: int, block: Pointer) -> None:
        if channels_last:
            to_rows(block)
        for channel in range(channels):
            if channels_last:
                write(pointer, channel * LANES, count * channels, load(block, channel * LANES))
            else:
                write(offset(pointer, channel * work.stride), 0, count, load(block, channel * LANES))

    @inlined
    def forward_step(work: Work, at: int, count: int) -> None:
        x = new_block()
        get(work, offset(work.source, at), count, x)
        peak, total = load(x, 0), simd.splat(0.0)
        for i in range(LANES, size, LANES):
            peak = simd.maximum(peak, load(x, i))
        for i in range(0, size, LANES):
            shifted = load(x, i) - peak
            exponential = vector.exp(shifted)
            store(x, i, shifted if work.log else exponential)
            total = total + exponential
        normalizer = vector.log(total) if work.log else 1.0 / total
        for i in range(0, size, LANES):
            store(x, i, load(x, i) - normalizer if work.log else load(x, i) * normalizer)
        put(work, offset(work.out, at), count, x)

    @inlined
    def backward_step(work: Work, at: int, count: int) -> None:
        y, grad = new_block(), new_block()
        get(work, offset(work.source, at), count, y)
        get(work, offset(work.grad, at), count, grad)
        total = simd.splat(0.0)
        for i in range(0, size, LANES):
            total = total + (load(grad, i) if work.log else load(grad, i) * load(y, i))
        for i in range(0, size, LANES):
            store(grad, i, vector.input_gradient(load(y, i), load(grad, i), total, work.log))
        put(work, offset(work.out, at), count, grad)

    step = backward_step if backward else forward_step

    def run(work: Work) -> None:
        position = work.start
        while position < work.stop:
            at, count = (
                (position * channels, work.stop - position) if channels_last else locate(work, position, work.stop)
            )
            for i in range(0, count, LANES):
                step(work, at + (i * channels if channels_last else i), count - i)
            position += count

    run.__name__ = f"{step.__name__}_{channels}_{'last' if channels_last else 'first'}"
    return inlined(run)
