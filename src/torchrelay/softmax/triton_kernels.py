"""Softmax kernels for channel-first float32, float16 and bfloat16 tensors on a GPU. Importing this imports Triton.

A program holds all the channels of a run of positions in registers. So each value is read once and written once, in
coalesced rows, where PyTorch's kernel walks the channels three times. The arithmetic is in float32.
"""

# Triton reads a kernel's annotations, and knows only its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

_TILE = 4096  # values in a program, unless that would make its rows shorter than a cache line
_CACHE_LINE = 128  # bytes
_VALUES_IN_A_WARP = 1024


def forward(x: torch.Tensor, channels: int, stride: int, log: bool, fast: bool) -> torch.Tensor:
    """The softmax along the middle axis of a dense (samples, channels, stride) array. `fast` would save nothing."""
    widens = torch.is_autocast_enabled("cuda")  # as it does PyTorch's softmax
    out = torch.empty_like(x, dtype=torch.float32 if widens else x.dtype)
    _launch(_forward, (x, out), channels, stride, log)
    return out


def backward(
    y: torch.Tensor, grad: torch.Tensor, channels: int, stride: int, log: bool, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """The gradient of an input of `dtype`, from `forward`'s result and its gradient, which may have any strides."""
    out = torch.empty_like(y, dtype=dtype)
    _launch(_backward, (y, grad.contiguous(), out), channels, stride, log)
    return out


def _launch(kernel: Any, tensors: tuple[torch.Tensor, ...], channels: int, stride: int, log: bool) -> None:
    source = tensors[0]
    height = 1 << (channels - 1).bit_length()
    width = max(_TILE // height, _CACHE_LINE // source.itemsize)
    programs = source.numel() // (channels * stride) * -(-stride // width)
    warps = min(height * width // _VALUES_IN_A_WARP, 16)
    with torch.cuda.device_of(source):
        kernel[(programs,)](*tensors, channels, stride, log, height, width, num_warps=warps)


@triton.jit
def _locate(channels, stride, height: tl.constexpr, width: tl.constexpr):
    """This program's offsets, and which of them are in the array."""
    runs = tl.cdiv(stride, width)
    sample, run = tl.program_id(0) // runs, tl.program_id(0) % runs
    channel, position = tl.arange(0, height)[:, None], run * width + tl.arange(0, width)[None, :]
    offsets = (sample.to(tl.int64) * channels + channel) * stride + position
    return offsets, (channel < channels) & (position < stride)


@triton.jit
def _forward(x, out, channels, stride, log: tl.constexpr, height: tl.constexpr, width: tl.constexpr):
    offsets, inside = _locate(channels, stride, height, width)
    values = tl.where(inside, tl.load(x + offsets, inside).to(tl.float32), -float("inf"))
    shifted = values - tl.max(values, 0)[None, :]
    exponentials = tl.exp(shifted)
    total = tl.sum(exponentials, 0)[None, :]
    result = shifted - tl.log(total) if log else exponentials * (1.0 / total)
    tl.store(out + offsets, result, inside)


@triton.jit
def _backward(
    y,
    grad,
    out,
    channels,
    stride,
    log: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    offsets, inside = _locate(channels, stride, height, width)
    outputs = tl.load(y + offsets, inside, 0.0).to(tl.float32)
    grads = tl.load(grad + offsets, inside, 0.0).to(tl.float32)
    if log:
        result = grads - tl.exp(outputs) * tl.sum(grads, 0)[None, :]
    else:
        result = outputs * (grads - tl.sum(grads * outputs, 0)[None, :])
    tl.store(out + offsets, result, inside)
