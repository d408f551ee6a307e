"""The spatial softmax: its meaning, its gradient, and the choice between our kernels and PyTorch's."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
import torch.fx
from torch import nn

from torchrelay._errors import UsageError
from torchrelay._torch import private
from torchrelay._torch.tensors import is_dense
from torchrelay.softmax.loading import cpu_kernels, gpu_kernels

Mode = Literal["channel", "instance"]

_CHANNEL_DIM_BY_RANK = {1: 0, 2: 1, 3: 0, 4: 1, 5: 1}
# Below these, the cost of the call or the idle lanes outweigh what the kernels save.
_LEAST_SIZE = 1 << 17
_LEAST_PLANE = 16
_MOST_GPU_CHANNELS = 512  # More would not fit in registers.
_GPU_DTYPES = torch.float32, torch.float16, torch.bfloat16


@torch.fx.wrap
def spatial_softmax(x: torch.Tensor, *, fast: bool = False, log: bool = False, mode: Mode = "channel") -> torch.Tensor:
    """Softmax over the channels at each position. The result has the shape and the memory format of `x`.

    Args:
        x: A floating-point tensor of shape (C), (N, C), (C, H, W), (N, C, H, W) or (N, C, D, H, W).
        fast: Skip subtracting the maximum where that saves time, which is safe for values from -60 to 60. Where the
            sums overflow or vanish, the work is done again with the maximum. It has no effect with `log`.
        log: Return the log-softmax.
        mode: "channel" normalises over C; "instance" over everything but N.

    Example:
        probabilities = tr.spatial_softmax(torch.randn(8, 21, 64, 64))
    """
    return _checked_softmax(x, fast, log, mode, False)


@torch.fx.wrap
def _checked_softmax(x: torch.Tensor, fast: bool, log: bool, mode: Mode, triton: bool) -> torch.Tensor:
    _check_mode(mode)
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        given = f"a tensor of {x.dtype}" if isinstance(x, torch.Tensor) else f"a {type(x).__name__}"
        raise UsageError(f"spatial_softmax got {given}. Pass a floating-point tensor.")
    dim = _CHANNEL_DIM_BY_RANK.get(x.dim())
    if dim is None:
        raise UsageError(
            f"spatial_softmax got a tensor of shape {tuple(x.shape)}. "
            "Reshape it to (C), (N, C), (C, H, W), (N, C, H, W) or (N, C, D, H, W)."
        )
    return softmax_along(x, dim, log, fast, mode == "instance", triton)


class SpatialSoftmax(nn.Module):
    """`spatial_softmax` as a layer, with the same options. It has no parameters and keeps no state.

    Example:
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 21, 1), tr.SpatialSoftmax(log=True))
    """

    _uses_triton = False  # Only `tune` sets it, having checked the results and the speed on the user's GPU.

    def __init__(self, fast: bool = False, *, log: bool = False, mode: Mode = "channel") -> None:
        super().__init__()
        if not isinstance(fast, bool):
            # Most likely a dimension, as nn.Softmax takes.
            raise UsageError(
                f"SpatialSoftmax got fast={fast!r}. Pass True or False; the input's rank sets the dimension."
            )
        _check_mode(mode)
        self.fast = fast
        self.log = log
        self.mode = mode

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _checked_softmax(x, self.fast, self.log, self.mode, self._uses_triton)

    def extra_repr(self) -> str:
        return f"fast={self.fast}, log={self.log}, mode={self.mode!r}"


class _Axes(NamedTuple):
    dim: int
    onwards: bool
    channels_last: bool


class _Call(NamedTuple):
    kernels: ModuleType
    axes: _Axes
    channels: int
    stride: int
    log: bool
    fast: bool


def softmax_along(
    x: torch.Tensor, dim: int, log: bool, fast: bool = False, onwards: bool = False, triton: bool = False
) -> torch.Tensor:
    """Softmax along `dim`, which is not negative, or with `onwards` along it and all later dimensions together."""
    channels_last = False
    if not x.is_contiguous():
        channels_last = 0 < x.stride(dim) < x.stride(-1) or x.movedim(dim, -1).is_contiguous()
        x = _with_layout(x, dim, channels_last)
    axes = _Axes(dim, onwards, channels_last)
    may_use_kernels = (triton or x.is_cpu) and not torch.compiler.is_compiling() and _kernels_can_read(x)
    if may_use_kernels and x.numel() >= _LEAST_SIZE:
        shape = x.shape
        channels = math.prod(shape[dim:]) if onwards else shape[dim]
        stride = 1 if onwards or channels_last else math.prod(shape[dim + 1 :])
        if kernels := _kernels_for(x, channels, stride):
            if x.requires_grad and torch.is_grad_enabled():
                return _KernelSoftmax.apply(x, _Call(kernels, axes, channels, stride, log, fast))
            return kernels.forward(x, channels, stride, log, fast)
    return _apply_in_memory_order(torch.log_softmax if log else torch.softmax, [x], *axes)


def _kernels_for(x: torch.Tensor, channels: int, stride: int) -> ModuleType | None:
    if x.is_cpu:
        return cpu_kernels() if stride == 1 or stride >= _LEAST_PLANE else None
    return gpu_kernels() if stride >= _LEAST_PLANE and channels <= _MOST_GPU_CHANNELS else None


class _KernelSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, call: _Call) -> Any:
        y = call.kernels.forward(x, call.channels, call.stride, call.log, call.fast)
        ctx.save_for_backward(y)
        ctx.call, ctx.strides, ctx.dtype = call, y.stride(), x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (y,), call = ctx.saved_tensors, ctx.call
        if (
            _kernels_can_read(grad)
            and not torch.is_grad_enabled()  # or this gradient will be differentiated in its turn
            and _is_plain(y)  # a saved-tensor hook may have replaced it
            and y.stride() == ctx.strides
        ):
            return call.kernels.backward(y, grad, call.channels, call.stride, call.log, ctx.dtype), None
        function = partial(private.softmax_backward, log=call.log)
        return _apply_in_memory_order(function, [grad, y], *call.axes, y.dtype), None


def _apply_in_memory_order(
    function: Callable[..., torch.Tensor],
    tensors: list[torch.Tensor],
    dim: int,
    onwards: bool,
    channels_last: bool,
    *arguments: Any,
) -> torch.Tensor:
    """Call one of PyTorch's softmax functions. They copy what is not contiguous, so show them the data as it lies."""
    if not (channels_last or onwards):
        return function(*tensors, dim, *arguments)
    if channels_last:
        tensors = [tensor.movedim(dim, -1) for tensor in tensors]
    if onwards:
        rows = [tensor.flatten(dim) for tensor in tensors]
        result = function(*rows, -1, *arguments).view(tensors[0].shape)
    else:
        result = function(*tensors, -1, *arguments)
    return result.movedim(-1, dim) if channels_last else result


def _with_layout(x: torch.Tensor, dim: int, channels_last: bool) -> torch.Tensor:
    if not channels_last:
        return x.contiguous()
    moved = x.movedim(dim, -1)
    return x if moved.is_contiguous() else moved.contiguous().movedim(-1, dim)


def _kernels_can_read(x: torch.Tensor) -> bool:
    """Whether `x` is plain memory, and nothing is recording operations, which would not see the kernels."""
    return _is_plain(x) and not private.has_dispatch_mode() and not private.is_transforming()


def _is_plain(x: torch.Tensor) -> bool:
    if type(x) not in (torch.Tensor, nn.Parameter):
        return False
    if x.is_cuda:
        return x.dtype in _GPU_DTYPES and not private.is_vmapped(x) and is_dense(x)
    return x.dtype is torch.float32 and private.has_only_cpu_keys(x)


def _check_mode(mode: str) -> None:
    if mode not in ("channel", "instance"):
        raise UsageError(f"The spatial softmax has no mode {mode!r}. Use 'channel' or 'instance'.")
