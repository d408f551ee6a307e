"""The spatial softmax: its meaning, its gradient, and the choice between our kernels and PyTorch's."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.fx
from torch import nn

from torchrelay._errors import UsageError
from torchrelay._torch import private
from torchrelay.softmax.loading import load_kernels

Mode = Literal["channel", "instance"]

_CHANNEL_DIM_BY_RANK = {1: 0, 2: 1, 3: 0, 4: 1, 5: 1}
# Below these, the cost of the call or the idle lanes outweigh what the kernels save.
_LEAST_SIZE = 1 << 17
_LEAST_PLANE = 16


@torch.fx.wrap
def spatial_softmax(x: torch.Tensor, *, fast: bool = False, log: bool = False, mode: Mode = "channel") -> torch.Tensor:
    """Softmax over the channels at each position. The result has the shape and the memory format of `x`.

    Args:
        x: A floating-point tensor of shape (C), (N, C), (C, H, W), (N, C, H, W) or (N, C, D, H, W).
        fast: Skip subtracting the maximum, which is safe for values from -60 to 60. Where the sums overflow or vanish,
            the work is done again with the maximum. It has no effect with `log`.
        log: Return the log-softmax.
        mode: "channel" normalises over C; "instance" over everything but N.

    Example:
        probabilities = tr.spatial_softmax(torch.randn(8, 21, 64, 64))
    """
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
    return softmax_along(x, dim, log, fast, mode == "instance")


class SpatialSoftmax(nn.Module):
    """`spatial_softmax` as a layer, with the same options. It has no parameters and keeps no state.

    Example:
        model = nn.Sequential(nn.Conv2d(3, 21, 1), tr.SpatialSoftmax(log=True))
    """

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
        return spatial_softmax(x, fast=self.fast, log=self.log, mode=self.mode)

    def extra_repr(self) -> str:
        return f"fast={self.fast}, log={self.log}, mode={self.mode!r}"


def softmax_along(x: torch.Tensor, dim: int, log: bool, fast: bool = False, onwards: bool = False) -> torch.Tensor:
    """Softmax along `dim`, which is not negative, or with `onwards` along it and all later dimensions together."""
    channels_last = False
    if not x.is_contiguous():
        channels_last = 0 < x.stride(dim) < x.stride(-1) or x.movedim(dim, -1).is_contiguous()
        x = _with_layout(x, dim, channels_last)
    axes = dim, onwards, channels_last
    if not torch.compiler.is_compiling() and _kernels_can_read(x) and x.numel() >= _LEAST_SIZE:
        shape = x.shape
        channels = math.prod(shape[dim:]) if onwards else shape[dim]
        stride = 1 if onwards or channels_last else math.prod(shape[dim + 1 :])
        if stride == 1 or stride >= _LEAST_PLANE:
            if not (x.requires_grad and torch.is_grad_enabled()):
                return load_kernels().forward(x, channels, stride, log, fast)
            return _KernelSoftmax.apply(x, (axes, channels, stride, log, fast))
    return _apply_in_memory_order(torch.log_softmax if log else torch.softmax, [x], *axes)


class _KernelSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, call: tuple[Any, ...]) -> Any:
        y = load_kernels().forward(x, *call[1:])
        ctx.save_for_backward(y)
        ctx.call = call, y.stride()
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (y,) = ctx.saved_tensors
        (axes, channels, stride, log, _), strides = ctx.call
        if (
            _kernels_can_read(grad)
            and not torch.is_grad_enabled()  # or this gradient will be differentiated in its turn
            and _is_plain(y)  # a saved-tensor hook may have replaced it
            and y.stride() == strides
        ):
            return load_kernels().backward(y, grad, channels, stride, log), None
        return _apply_in_memory_order(partial(private.softmax_backward, log=log), [grad, y], *axes, y.dtype), None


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
    """Whether `x` is plain float32 memory and nothing is recording operations, which would not see the kernels."""
    return _is_plain(x) and not private.has_dispatch_mode() and not private.is_transforming()


def _is_plain(x: torch.Tensor) -> bool:
    return x.dtype is torch.float32 and type(x) in (torch.Tensor, nn.Parameter) and private.has_only_cpu_keys(x)


def _check_mode(mode: str) -> None:
    if mode not in ("channel", "instance"):
        raise UsageError(f"The spatial softmax has no mode {mode!r}. Use 'channel' or 'instance'.")
