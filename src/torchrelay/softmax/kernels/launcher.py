"""Chooses a kernel and its tile size for a tensor, shares the work out and runs it."""

import array
import functools
import threading
from typing import Any, NamedTuple

import torch

from torchrelay import _os
from torchrelay.softmax.kernels import long_rows, planes, rows, short_rows, threads
from torchrelay.softmax.kernels.compiler import compiled
from torchrelay.softmax.kernels.simd import LANES

_LEAST_SHARE = 16384  # values; less work does not repay waking a thread
_HUGE_PAGES_FROM = 4 << 20  # bytes
_MOST_SCRATCH_KEPT = 1 << 21  # floats, for each calling thread
_SCRATCH_GAP = 2048  # floats between shares, or one core's prefetcher would steal the lines that the next is writing

_local = threading.local()


class _Plan(NamedTuple):
    function: Any
    tile: int
    positions: int
    shares: int
    share_size: int  # in positions
    scratch_size: int  # in floats, for each share


def forward(x: torch.Tensor, channels: int, stride: int, log: bool, fast: bool) -> torch.Tensor:
    """The softmax along the middle axis of `x`, whose memory must be a dense (samples, channels, stride) array."""
    # An unshifted logarithm would lose the digits that large inputs have in common.
    return _launch(x, None, channels, stride, log, fast and not log)


def backward(
    y: torch.Tensor, grad: torch.Tensor, channels: int, stride: int, log: bool, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The gradient of the input, from `forward`'s result and its gradient, which may have any strides.

    The input's `dtype` is always float32 here.
    """
    if grad.stride() != y.stride():
        grad = _empty_like(y).copy_(grad)
    return _launch(y, grad, channels, stride, log, False)


def _launch(
    source: torch.Tensor, grad: torch.Tensor | None, channels: int, stride: int, log: bool, fast: bool
) -> torch.Tensor:
    plan = _plan(source.numel(), channels, stride, grad is not None, torch.get_num_threads())
    out, scratch = _empty_like(source), _scratch(plan.shares * plan.scratch_size)
    addresses = source.data_ptr(), 0 if grad is None else grad.data_ptr(), out.data_ptr(), scratch.data_ptr()
    sizes = plan.share_size, plan.positions, plan.scratch_size
    job = array.array("q", (0, *sizes, *addresses, channels, stride, plan.tile, log, fast))
    threads.run(plan.function, job.buffer_info()[0], plan.shares)
    return out


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """Like `torch.empty_like`, in huge pages if it is large: faulting in small ones takes longer than the softmax."""
    out = torch.empty_like(tensor)
    if out.nbytes >= _HUGE_PAGES_FROM:
        _os.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out


def _scratch(size: int) -> torch.Tensor:
    scratch = getattr(_local, "scratch", None)
    if scratch is None or scratch.numel() < size:
        scratch = torch.empty(size, dtype=torch.float32, device="cpu")
        if size <= _MOST_SCRATCH_KEPT:
            _local.scratch = scratch
    return scratch


@functools.lru_cache(maxsize=256)
def _plan(size: int, channels: int, stride: int, is_backward: bool, thread_count: int) -> _Plan:
    if stride > 1 and is_backward:
        kernel, tile, scratch_size, alignment = planes.backward, planes.TILE, planes.TILE, LANES
    elif stride > 1:
        kernel, tile, scratch_size, alignment = planes.forward, 0, channels * LANES, LANES
    elif 1 < channels <= short_rows.MOST_CHANNELS:
        kernel = short_rows.kernel(1 << (channels - 1).bit_length(), is_backward)
        tile, scratch_size, alignment = 0, short_rows.SCRATCH_SIZE, 1
    elif channels >= long_rows.LEAST_CHANNELS:
        kernel = long_rows.backward if is_backward else long_rows.forward
        tile, scratch_size, alignment = 0, 0, 1
    else:
        kernel = rows.kernel(channels <= LANES, is_backward)
        tile = 2048 // channels
        scratch_size, alignment = rows.scratch_size(channels, tile), 1
    positions = size // channels
    wanted = max(1, min(thread_count, size // _LEAST_SHARE))
    share_size = _round_up(positions, wanted * alignment) // wanted
    shares = _round_up(positions, share_size) // share_size
    return _Plan(compiled(kernel), tile, positions, shares, share_size, _round_up(scratch_size, LANES) + _SCRATCH_GAP)


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
