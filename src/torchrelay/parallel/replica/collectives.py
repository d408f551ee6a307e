"""Collectives over the shards of a call, for the code inside `forward`."""

import inspect
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._torch import private
from torchrelay.parallel.context import Gathered, current, uncompiled

_Addend = TypeVar("_Addend", Tensor, int, float)
_ROOT = "the module's own forward"


def all_sum(x: _Addend) -> _Addend:
    """Inside a parallelized `forward`, the sum of `x` over all shards of the batch. Anywhere else, `x` itself.

    Use it for a count or a statistic of the whole batch. It is differentiable. Every shard must make the same calls in
    the same order, with a number or a small tensor of one shape.

    Example:
        def centred(x):
            return x - tr.all_sum(x.sum(0)) / tr.all_sum(len(x))

        assert torch.equal(centred(torch.ones(4, 2)), torch.zeros(4, 2))
    """
    return uncompiled(_all_sum)(x)


def _all_sum(x: Any) -> Any:
    if not isinstance(x, Tensor | int | float):
        raise UsageError(f"all_sum takes a tensor or a number, not a {type(x).__name__}.")
    if current.shard is None:
        return x
    place = f"all_sum in {calling_layer().name}"
    if not isinstance(x, Tensor):
        return sum(all_gather(place, None, x).notes)
    return sum_over_shards(x, place) if x.numel() else x


def all_gather(place: str, tensor: Tensor | None, note: Any = True) -> Gathered:
    if (shard := current.shard) is None:
        raise TorchrelayError(
            f"A gradient reached {place} by a way other than the parallelized module's output, so it would cover one "
            "shard's rows only. Return the tensor that you need from forward."
        )
    shard.collectives += 1
    return shard.all_gather(f"{place} (exchange {shard.collectives})", tensor, note)


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, place: str) -> Tensor:
        ctx.place = place
        stack = all_gather(place, tensor).stack
        return stack.sum(0, dtype=None if stack.dtype == torch.bool else stack.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllSum.apply(gradient, f"the backward pass of {ctx.place}"), None


sum_over_shards = _AllSum.apply


class CallingLayer(NamedTuple):
    name: str
    layer: Any = None
    is_stock_batch_norm: bool = False  # The innermost method of the layer is torch's own `forward`.


def calling_layer() -> CallingLayer:
    """The innermost layer of the parallelized module that has a method on the stack."""
    frame = inspect.currentframe()
    while frame is not None and current.shard is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            layer = frame.f_locals.get("self")
            if (name := current.shard.layer_names.get(id(layer))) is not None:
                is_stock = frame.f_globals["__name__"] == private.BatchNorm.__module__
                return CallingLayer(f"layer {name!r}" if name else _ROOT, layer, is_stock)
        frame = frame.f_back
    return CallingLayer(_ROOT)  # Only a caller has the module's own `__call__` on its stack, and all must say the same.
