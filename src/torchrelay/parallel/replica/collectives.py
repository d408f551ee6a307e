"""Collectives over the shards of a call, for the code inside `forward`."""

import inspect
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._torch import rng
from torchrelay.parallel.context import Gathered, current, uncompiled

_Addend = TypeVar("_Addend", Tensor, int, float)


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
    caller: Any = inspect.currentframe()
    while caller.f_globals.get("__name__", "").startswith(("torchrelay.", "torch._dynamo")):
        caller = caller.f_back
    place = (
        f"all_sum in {caller.f_code.co_qualname}"  # The name is only for the error if shards come by different ways.
    )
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
    gathered = shard.all_gather(f"{place} (exchange {shard.collectives})", tensor, note)
    rng.forget_cached_draws()  # whether or not other shards have run on this device meanwhile
    return gathered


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


def layer_of(*parts: Any) -> str:
    """Names the layer that is, or holds, the first of `parts` that the module knows."""
    names = current.shard.layer_names if current.shard else {}
    name = next((names[id(part)] for part in parts if id(part) in names), "")
    return f"layer {name!r}" if name else "the module"
