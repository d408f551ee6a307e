"""Kernels for data whose channels lie side by side: matrices, channels-last images and small whole samples.

A row is a body of whole vectors and a tail of 1 to `LANES` values. Masked memory access is slow on many CPUs, so a tail
is read and written as a whole vector that runs on into the next row, which is written later. Only the end of a thread's
share needs a mask. Each pass covers a tile of rows, so that the CPU can overlap the short rows' long dependency chains.
"""

import functools
import math
from typing import Any, NamedTuple

from torchrelay.softmax.kernels import simd, vector
from torchrelay.softmax.kernels.simd import LANES, load, offset, prefetch, store
from torchrelay.softmax.kernels.vector import Pointer, Work, inlined, read, write


class _Tile(NamedTuple):
    source: Pointer
    grad: Pointer
    out: Pointer
    rows: int
    body: int  # the values in a row before its tail
    end: int  # the values from here to the end of the share


class _Scratch(NamedTuple):
    peaks: Pointer
    sums: Pointer
    tails: Pointer  # the exponentials
    bodies: Pointer


def scratch_size(channels: int, tile: int) -> int:
    """The floats that one thread needs: a tile's peaks, sums, tails and bodies."""
    return 2 * (tile + LANES) + tile * LANES + tile * channels


@functools.cache
def kernel(only_tails: bool, backward: bool) -> Any:
    """With `only_tails`, rows are at most one vector long, and the loops over the body are compiled away."""
    step = _backward if backward else _forward

    def run(work: Work) -> None:
        body = 0 if only_tails else (work.channels - 1) // LANES * LANES
        for row in range(work.start, work.stop, work.tile):
            at, left = row * work.channels, work.stop - row
            source, grad, out = offset(work.source, at), offset(work.grad, at), offset(work.out, at)
            step(work, _Tile(source, grad, out, min(work.tile, left), body, left * work.channels))

    run.__name__ = f"{'tails' if only_tails else 'rows'}{step.__name__}"
    return inlined(run)


@inlined
def _forward(work: Work, tile: _Tile) -> None:
    padded = (work.tile + LANES - 1) // LANES * LANES
    peaks, sums, tails = work.scratch, offset(work.scratch, padded), offset(work.scratch, 2 * padded)
    bodies = offset(tails, work.tile * LANES)
    scratch = _Scratch(peaks, sums, tails, bodies)
    if work.fast:
        _exponentiate(work, tile, scratch, False)
    if not (work.fast and vector.sums_are_safe(sums, tile.rows)):
        _find_peaks(work, tile, peaks)
        _exponentiate(work, tile, scratch, True)
    vector.to_normalizers(sums, tile.rows, work.log)
    x, out, body = tile.source, tile.out, tile.body
    for row in range(tile.rows):
        at, normalizer = row * work.channels, simd.splat(sums[row])
        if work.log:
            peak = simd.splat(peaks[row])
            for i in range(0, body, LANES):
                store(out, at + i, load(x, at + i) - peak - normalizer)
            write(out, at + body, tile.end, read(x, at + body, tile.end) - peak - normalizer)
        else:
            for i in range(0, body, LANES):
                store(out, at + i, load(bodies, row * body + i) * normalizer)
            write(out, at + body, tile.end, load(tails, row * LANES) * normalizer)


@inlined
def _find_peaks(work: Work, tile: _Tile, peaks: Pointer) -> None:
    for row in range(tile.rows):
        at = row * work.channels
        peak = simd.first_lanes(read(tile.source, at + tile.body, tile.end), work.channels - tile.body, -math.inf)
        for i in range(0, tile.body, LANES):
            peak = simd.maximum(peak, load(tile.source, at + i))
        peaks[row] = simd.lane_maximum(peak)


@inlined
def _exponentiate(work: Work, tile: _Tile, scratch: _Scratch, shift: bool) -> None:
    """Fill the sums, bodies and tails. Meanwhile the memory is idle, so fetch the next tile and this one's output."""
    x, body, ahead = tile.source, tile.body, tile.rows * work.channels
    for row in range(tile.rows):
        at, peak = row * work.channels, simd.splat(scratch.peaks[row])
        prefetch(x, ahead + at + body)
        prefetch(tile.out, at + body)
        tail = simd.first_lanes(read(x, at + body, tile.end), work.channels - body, -math.inf)
        total = vector.exp(tail - peak) if shift else vector.unshifted_exp(tail)
        store(scratch.tails, row * LANES, total)
        for i in range(0, body, LANES):
            prefetch(x, ahead + at + i)
            prefetch(tile.out, at + i)
            value = load(x, at + i)
            exponential = vector.exp(value - peak) if shift else vector.unshifted_exp(value)
            if not work.log:
                store(scratch.bodies, row * body + i, exponential)
            total = total + exponential
        scratch.sums[row] = simd.lane_sum(total)


@inlined
def _backward(work: Work, tile: _Tile) -> None:
    y, grad, out, rows, body, end = tile
    sums, ahead = work.scratch, rows * work.channels
    for row in range(rows):
        at = row * work.channels
        term = read(grad, at + body, end)
        term = term if work.log else term * read(y, at + body, end)
        total = simd.first_lanes(term, work.channels - body, 0.0)
        for i in range(0, body, LANES):
            total = total + (load(grad, at + i) if work.log else load(grad, at + i) * load(y, at + i))
        sums[row] = simd.lane_sum(total)
    for row in range(rows):
        row_sum = simd.splat(sums[row])
        for i in range(0, body + 1, LANES):
            at = row * work.channels + i
            prefetch(grad, at + ahead)
            prefetch(y, at + ahead)
            prefetch(out, at + vector.WRITE_AHEAD)
            write(out, at, end, vector.input_gradient(read(y, at, end), read(grad, at, end), row_sum, work.log))
