"""Kernels for data whose channels lie side by side: matrices, channels-last images and whole samples.

A row is a body of whole vectors and a tail of 1 to `LANES` values. Masked memory access is slow on many CPUs, so a tail
is read and written as a whole vector that runs on into the next row, which is written later. Only the end of a thread's
share needs a mask. Each pass covers a tile of rows, so that the CPU can overlap the short rows' long dependency chains.
"""

import math

from torchrelay.ops.kernels import simd, vector
from torchrelay.ops.kernels.simd import LANES, load, offset, prefetch, store
from torchrelay.ops.kernels.vector import Pointer, Vector, Work, inlined, read, write

_BLOCK = 16 * LANES


def scratch_size(channels: int, tile: int) -> int:
    """The floats that one thread needs: a tile's peaks, sums and tails, and the bodies unless there is just one."""
    return 2 * (tile + LANES) + tile * LANES + (tile * channels if tile > 1 else 0)


@inlined
def forward(work: Work) -> None:
    body = _body_length(work)
    padded = (work.tile + LANES - 1) // LANES * LANES
    peaks, sums, tails = work.scratch, offset(work.scratch, padded), offset(work.scratch, 2 * padded)
    for first in range(work.start, work.stop, work.tile):
        count, end = min(work.tile, work.stop - first), (work.stop - first) * work.channels
        x, out = offset(work.source, first * work.channels), offset(work.out, first * work.channels)
        # A single row may be huge, and has no neighbour's tail to fear: its exponentials wait in the output.
        bodies = offset(tails, work.tile * LANES) if work.tile > 1 else out
        if work.fast:
            _exponentiate(work, x, out, count, end, peaks, sums, bodies, tails, False)
        if not (work.fast and vector.sums_are_safe(sums, count)):
            _find_peaks(work, x, count, end, peaks)
            _exponentiate(work, x, out, count, end, peaks, sums, bodies, tails, True)
        vector.to_normalizers(sums, count, work.log)
        for row in range(count):
            at, normalizer = row * work.channels, simd.splat(sums[row])
            if work.log:
                peak = simd.splat(peaks[row])
                for i in range(at, at + body, LANES):
                    store(out, i, load(x, i) - peak - normalizer)
                write(out, at + body, end, read(x, at + body, end) - peak - normalizer)
            else:
                for i in range(0, body, LANES):
                    store(out, at + i, load(bodies, row * body + i) * normalizer)
                write(out, at + body, end, load(tails, row * LANES) * normalizer)


@inlined
def backward(work: Work) -> None:
    body, sums = _body_length(work), work.scratch
    for first in range(work.start, work.stop, work.tile):
        count, end = min(work.tile, work.stop - first), (work.stop - first) * work.channels
        start, ahead = first * work.channels, count * work.channels
        y, grad, out = offset(work.source, start), offset(work.grad, start), offset(work.out, start)
        for row in range(count):
            at = row * work.channels
            term = read(grad, at + body, end)
            term = term if work.log else term * read(y, at + body, end)
            total, subtotal = 0.0, simd.first_lanes(term, work.channels - body, 0.0)
            for i in range(0, body, LANES):
                term = load(grad, at + i) if work.log else load(grad, at + i) * load(y, at + i)
                total, subtotal = _accumulate(total, subtotal, term, i)
            sums[row] = total + simd.lane_sum(subtotal)
        for row in range(count):
            at, total = row * work.channels, simd.splat(sums[row])
            for i in range(at, at + work.channels, LANES):
                prefetch(grad, ahead + i)
                prefetch(y, ahead + i)
                write(out, i, end, vector.input_gradient(read(y, i, end), read(grad, i, end), total, work.log))


@inlined
def _body_length(work: Work) -> int:
    return (work.channels - 1) // LANES * LANES


@inlined
def _accumulate(total: float, subtotal: Vector, term: Vector, index: int) -> tuple[float, Vector]:
    """Add `term` to a row's sum. Each full block moves on to the float64 `total`, so long rows lose no accuracy."""
    if (index + LANES) % _BLOCK == 0:
        return total + simd.lane_sum(subtotal + term), simd.splat(0.0)
    return total, subtotal + term


@inlined
def _find_peaks(work: Work, x: Pointer, count: int, end: int, peaks: Pointer) -> None:
    body = _body_length(work)
    for row in range(count):
        at = row * work.channels
        peak = simd.first_lanes(read(x, at + body, end), work.channels - body, -math.inf)
        for i in range(at, at + body, LANES):
            peak = simd.maximum(peak, load(x, i))
        peaks[row] = simd.lane_maximum(peak)


@inlined
def _exponentiate(
    work: Work,
    x: Pointer,
    out: Pointer,
    count: int,
    end: int,
    peaks: Pointer,
    sums: Pointer,
    bodies: Pointer,
    tails: Pointer,
    shift: bool,
) -> None:
    """Fill `sums`, `bodies` and `tails`. Meanwhile the memory is idle, so fetch the next tile and this one's output."""
    body, ahead = _body_length(work), count * work.channels
    for row in range(count):
        at, peak = row * work.channels, simd.splat(peaks[row])
        prefetch(x, ahead + at + body)
        prefetch(out, at + body)
        tail = simd.first_lanes(read(x, at + body, end), work.channels - body, -math.inf)
        subtotal = vector.exp(tail - peak) if shift else vector.unshifted_exp(tail)
        store(tails, row * LANES, subtotal)
        total = 0.0
        for i in range(0, body, LANES):
            prefetch(x, ahead + at + i)
            prefetch(out, at + i)
            value = load(x, at + i)
            exponential = vector.exp(value - peak) if shift else vector.unshifted_exp(value)
            if not work.log:
                store(bodies, row * body + i, exponential)
            total, subtotal = _accumulate(total, subtotal, exponential, i)
        sums[row] = total + simd.lane_sum(subtotal)
