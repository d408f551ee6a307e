"""Kernels for rows of up to half a vector, such as the pixels of a channels-last image with few classes.

Each row is padded to a power of two, so that several fill a vector. Its padding is read from the next row, and written
over it before that row's turn. Subtracting the maximum costs next to nothing here, so `fast` is ignored.
"""

import functools
import math
from typing import Any

from torchrelay.softmax.kernels import simd, vector
from torchrelay.softmax.kernels.simd import LANES, load, offset, store
from torchrelay.softmax.kernels.vector import Pointer, Work, inlined

MOST_CHANNELS = LANES // 2

_BLOCK = (LANES + 1) * MOST_CHANNELS  # floats for `LANES` rows, and the last one's padding
SCRATCH_SIZE = 5 * _BLOCK


@functools.cache
def kernel(width: int, backward: bool) -> Any:
    """For rows padded to `width`. A step takes `LANES` rows, in `width` vectors, so their sums fill one vector."""
    rows = LANES // width
    load_rows, store_rows, masked, row_maximum, store_row_sums, load_per_row = simd.packed_rows(width)

    @inlined
    def forward_step(work: Work, x: Pointer, _: Pointer, out: Pointer) -> None:
        kept, sums, channels = work.scratch, offset(work.scratch, _BLOCK), work.channels
        for i in range(width):
            value = masked(load_rows(x, i * rows * channels, channels), channels, -math.inf)
            store(kept, i * LANES, value - row_maximum(value))
        for i in range(width):
            exponential = vector.exp(load(kept, i * LANES))
            if not work.log:
                store(kept, i * LANES, exponential)
            store_row_sums(sums, i * rows, exponential)
        vector.to_normalizers(sums, LANES, work.log)
        for i in range(width):
            value, normalizer = load(kept, i * LANES), load_per_row(sums, i * rows)
            store_rows(out, i * rows * channels, channels, value - normalizer if work.log else value * normalizer)

    @inlined
    def backward_step(work: Work, y: Pointer, grad: Pointer, out: Pointer) -> None:
        sums, channels = work.scratch, work.channels
        for i in range(width):
            term = load_rows(grad, i * rows * channels, channels)
            term = term if work.log else term * load_rows(y, i * rows * channels, channels)
            store_row_sums(sums, i * rows, masked(term, channels, 0.0))
        for i in range(width):
            at, total = i * rows * channels, load_per_row(sums, i * rows)
            result = vector.input_gradient(load_rows(y, at, channels), load_rows(grad, at, channels), total, work.log)
            store_rows(out, at, channels, result)

    step = backward_step if backward else forward_step

    def run(work: Work) -> None:
        end, size = work.stop * work.channels, LANES * work.channels
        for at in range(work.start * work.channels, end, size):
            source, grad, out = offset(work.source, at), offset(work.grad, at), offset(work.out, at)
            is_last = at + size + width > end  # The padding would leave the share, so go through scratch memory.
            if is_last:
                source = _copy(source, offset(work.scratch, 2 * _BLOCK), min(size, end - at))
                if backward:
                    grad = _copy(grad, offset(work.scratch, 3 * _BLOCK), min(size, end - at))
                out = offset(work.scratch, 4 * _BLOCK)
            step(work, source, grad, out)
            if is_last:
                _copy(out, offset(work.out, at), min(size, end - at))

    run.__name__ = f"short_{step.__name__}_{width}"
    return inlined(run)


@inlined
def _copy(source: Pointer, target: Pointer, count: int) -> Pointer:
    for i in range(count):
        target[i] = source[i]
    return target
