"""Stands between the user's code and `torch.distributed`, whose sums and gathers assume that ranks hold different rows.

Inside `forward` that is true only if each rank runs one shard. Outside it is not true at all, since every rank has the
whole batch's results: an `all_reduce` or `all_gather` that is left over from DistributedDataParallel counts them twice.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchrelay._errors import MismatchError, TorchrelayError
from torchrelay._torch import private, trees
from torchrelay._torch.tensors import digests, is_dense
from torchrelay.parallel.context import OWN_GROUP, current
from torchrelay.parallel.patching import Patch, StandIn, stock
from torchrelay.parallel.replica.collectives import all_sum

dist: Any = torch.distributed
_engines: weakref.WeakSet[Any] = weakref.WeakSet()  # of the modules that have been called in this job


def guard(engine: Any) -> None:
    """From now on, for as long as the module stays parallelized. `with torchrelay.local(module):` lifts the guard."""
    if engine not in _engines:
        _engines.add(engine)
        _PATCH.install()


def forget(engine: Any) -> None:
    _engines.discard(engine)


@contextmanager
def unguarded() -> Iterator[None]:
    before, current.is_unguarded = current.is_unguarded, True
    try:
        yield
    finally:
        current.is_unguarded = before


def _stand_in(name: str) -> Callable[..., Any]:
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        if group.group_desc == OWN_GROUP or current.is_unguarded:
            return stock(dist.ProcessGroup, name)(group, *args, **kwargs)
        is_sum = name in ("allreduce", "reduce") and getattr(args[-1], "reduceOp", None) == dist.ReduceOp.SUM
        if (shard := current.shard) is None:
            if _engines and not any(engine.is_bypassed() for engine in _engines):
                if is_sum:
                    _refuse_copies(group, "adds up", trees.tensors_in(args[0]))
                elif name in private.GATHERING_METHODS and len(args) > 1:
                    _refuse_copies(group, "gathers", list(filter(_may_hold_rows, trees.tensors_in(args[1]))))
        elif shard.is_probe and is_sum and name == "allreduce":  # The check's shards all run on one rank.
            for tensor in trees.tensors_in(args[0]):
                tensor.detach().copy_(all_sum(tensor.detach()))
            return None
        elif not shard.may_communicate:
            raise TorchrelayError(
                f"forward calls a torch.distributed collective ({name}), but in this call the ranks do not run one "
                "shard each, or FSDP2 holds the weights, so it would hang or miss rows. Use torchrelay.all_sum in its "
                "place, which sums over the shards wherever they run."
            )
        return stock(dist.ProcessGroup, name)(group, *args, **kwargs)

    return collective


def _may_hold_rows(tensor: Tensor) -> bool:
    """As opposed to the bytes and the length of a pickled object."""
    return tensor.dtype != torch.uint8 and (tensor.dtype, tensor.shape) != (torch.int64, (1,))


def _refuse_copies(group: Any, verb: str, tensors: list[Tensor]) -> None:
    if group.size() == 1 or not tensors or not all(map(is_dense, tensors)):
        return
    # Zeros and ones are flags, or count the ranks. A module's own tensors are gathered to see that they are alike.
    is_exempt = all(t.numel() == 1 and t.item() in (0, 1) for t in tensors) or not any(t.any() for t in tensors)
    is_exempt = is_exempt or (verb == "gathers" and _is_of_a_module(tensors[0]))
    digest = hash(tuple(digests(tensors))) // 2
    extremes = torch.tensor([digest, -digest, is_exempt], device=tensors[0].device)
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    stock(dist.ProcessGroup, "allreduce")(group, [extremes], options).wait()
    if extremes.tolist() == [digest, -digest, 0]:
        raise MismatchError(
            f"A torch.distributed collective {verb} a tensor of shape {tuple(tensors[0].shape)} that is the same on "
            "every rank. Each rank has the whole batch's outputs, loss and gradients already, so this would count "
            "every row once for each rank. Leave it out; for a torchmetrics metric, pass sync_on_compute=False."
        )


def _is_of_a_module(tensor: Tensor) -> bool:
    own = (each for engine in _engines for each in engine.module().state_dict(keep_vars=True).values())
    own = (
        each for value in own if isinstance(value, Tensor) for each in (value, value.grad if value.is_leaf else None)
    )
    return any(is_dense(each) and each.data_ptr() == tensor.data_ptr() for each in own)


_PATCH = Patch(
    StandIn(dist.ProcessGroup, name, _stand_in(name))
    for name in (private.collective_methods() if dist.is_available() else ())
)
