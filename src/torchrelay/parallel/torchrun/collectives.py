"""Stands between the user's code and `torch.distributed`, whose sums and gathers assume that ranks hold different rows.

Inside `forward` that is true only if each rank runs one shard. Outside it is not true at all, since every rank has the
whole batch's results: an `all_reduce` or `all_gather` that is left over from DistributedDataParallel counts them twice.
"""

import math
import weakref
from collections.abc import Iterator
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
from torchrelay.parallel.state.fingerprints import fingerprint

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


def _method(name: str) -> StandIn:
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        if group.group_desc != OWN_GROUP and not current.is_unguarded:
            is_sum = "scatter" not in name and bool(args) and getattr(args[-1], "reduceOp", None) == dist.ReduceOp.SUM
            if current.shard and current.shard.is_probe and is_sum and name == "allreduce":
                for tensor in trees.tensors_in(args[0]):  # The check's shards all run on one rank.
                    tensor.detach().copy_(all_sum(tensor.detach()))
                return None
            _inspect(name, group, summed=args[:1] if is_sum else (), gathered=args[1:2] if "gather" in name else ())
        return stock(dist.ProcessGroup, name)(group, *args, **kwargs)

    return StandIn(dist.ProcessGroup, name, collective)


def _functional(name: str, owner: Any, attribute: str) -> StandIn:
    def collective(*args: Any, **kwargs: Any) -> Any:
        # DTensors use these too, and their shards may well be alike.
        if not (kwargs or current.is_unguarded or private.is_fake(args[0]) or any(each.weights for each in _engines)):
            tensors, how, group = args
            summed, gathered = tensors if how == "sum" else (), tensors if "gather" in name else ()
            _inspect(name, private.process_group(group), summed=summed, gathered=gathered)
        return stock(owner, attribute)(*args, **kwargs)

    return StandIn(owner, attribute, collective)


def _inspect(name: str, group: Any, *, summed: Any, gathered: Any) -> None:
    if current.shard is not None and not current.shard.may_communicate:
        raise TorchrelayError(
            f"forward calls a torch.distributed collective ({name}), but in this call the ranks do not run one "
            "shard each, or FSDP2 holds the weights, so it would hang or miss rows. Use torchrelay.all_sum in its "
            "place, which sums over the shards wherever they run."
        )
    if _has_whole_batch():
        _refuse_copies(group, "adds up", trees.tensors_in(summed))
        _refuse_copies(group, "gathers", list(filter(_may_hold_rows, trees.tensors_in(gathered))))


def _all_gather_object(object_list: list[Any], *args: Any, **kwargs: Any) -> None:
    """Equal tensors do not pickle to equal bytes, so the results are compared.

    Ranks also gather objects to see that they are alike, so one without rows, or with a module's weights, passes.
    """
    stock(dist, "all_gather_object")(object_list, *args, **kwargs)
    if _has_whole_batch() and not current.is_unguarded and len(object_list) > 1:
        rows = [t for t in trees.tensors_in(object_list[0]) if _may_hold_rows(t) and t.dim() and not _is_constant(t)]
        if rows and len(set(map(fingerprint, object_list))) == 1 and not _look_like_weights(rows):
            raise _counted_twice("gathers", rows[0])


def _has_whole_batch() -> bool:
    return current.shard is None and bool(_engines) and not any(engine.is_bypassed() for engine in _engines)


def _is_constant(tensor: Tensor) -> bool:
    """Zeros and ones are flags, count the ranks, or are the shards of a layer that has yet to be trained."""
    return not tensor.any() or bool((tensor == 1).all())


def _may_hold_rows(tensor: Tensor) -> bool:
    """As opposed to the bytes and the length of a pickled object."""
    return tensor.dtype != torch.uint8 and (tensor.dtype, tensor.shape) != (torch.int64, (1,))


def _refuse_copies(group: Any, verb: str, tensors: list[Tensor]) -> None:
    if group.size() == 1 or not tensors or not all(map(is_dense, tensors)):
        return
    # A module's own tensors are gathered to see that they are alike.
    is_exempt = all(map(_is_constant, tensors)) or (verb == "gathers" and _is_of_a_module(tensors[0]))
    digest = hash(tuple(digests(tensors))) // 2
    extremes = torch.tensor([digest, -digest, is_exempt], device=tensors[0].device)
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    stock(dist.ProcessGroup, "allreduce")(group, [extremes], options).wait()
    if extremes.tolist() == [digest, -digest, 0]:
        raise _counted_twice(verb, tensors[0])


def _counted_twice(verb: str, tensor: Tensor) -> MismatchError:
    return MismatchError(
        f"A torch.distributed collective {verb} a tensor of shape {tuple(tensor.shape)} that is the same on every "
        "rank. Each rank has the whole batch's outputs, loss and gradients already, so this would count every row "
        "once for each rank. Leave it out; for a torchmetrics metric, pass sync_on_compute=False."
    )


def _look_like_weights(tensors: list[Tensor]) -> bool:
    """Whether one has the shape of a module's parameter, or of all of those end to end."""
    modules = [[parameter.shape for parameter in engine.module().parameters()] for engine in _engines]
    shapes = {shape for each in modules for shape in (*each, (sum(map(math.prod, each)),))}
    return any(tensor.shape in shapes for tensor in tensors)


def _is_of_a_module(tensor: Tensor) -> bool:
    own = (each for engine in _engines for each in engine.module().state_dict(keep_vars=True).values())
    own = (
        each for value in own if isinstance(value, Tensor) for each in (value, value.grad if value.is_leaf else None)
    )
    return any(is_dense(each) and each.data_ptr() == tensor.data_ptr() for each in own)


def _stand_ins() -> Iterator[StandIn]:
    if dist.is_available():
        yield from map(_method, private.collective_methods())
        yield from (_functional(*each) for each in private.functional_collectives())
        yield StandIn(dist, "all_gather_object", _all_gather_object)


_PATCH = Patch(_stand_ins())
