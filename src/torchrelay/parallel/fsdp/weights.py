"""Says when each of FSDP2's units is gathered and freed, while a shard runs.

FSDP2's own hooks start collectives that another rank may never enter, and add nodes to the graph that change the order
in which gradients are summed. These hooks stand in for them, and leave the graph as the unsharded module's.
"""

from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._torch import fsdp, private, trees
from torchrelay._torch.tensors import digests
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.context import RunningShard, current, uncompiled
from torchrelay.parallel.fsdp import refusals
from torchrelay.parallel.fsdp.service import Service, unseen
from torchrelay.parallel.fsdp.sums import Home, ShardedSum, owners_of
from torchrelay.parallel.options import Options


@dataclass(eq=False)
class _Visit:
    """One run of a unit's `forward`. It holds the weights then, and again while backward goes through its nodes."""

    unit: int
    start: int
    shard: RunningShard | None  # until `forward` returns
    is_first: bool  # in its graph, so that backward leaves the unit for good when it leaves this
    nodes: range  # the numbers of the autograd nodes that it has made
    marks: Any = None  # They change if `forward` writes to the weights.
    stop: int = 0
    backward: int | None = None  # the last backward pass that reached it


class ShardedWeights:
    """The units of one parallelized module."""

    def __init__(self, module: nn.Module, units: list[fsdp.Unit]) -> None:
        self.module, self.units, self.device = module, units, units[0].device
        self.all = [weight for unit in units for weight in unit.weights]
        self.homes: dict[int, Home] = {}  # by the id of each gathered weight, once the first call has made those
        self.unaudited: set[int] = set()  # the units whose next visit also looks for writes that leave no mark
        self._forward = vars(module).get("forward")
        self._root_hooks: list[_Hook] = []
        self._undo: list[Callable[[], Any]] = []
        self._service: Service | None = None
        self._clock = count()
        self._holds: list[_Visit] = []
        self._gathered: set[int] = set()
        self._visits: dict[int, tuple[RunningShard, list[_Visit]]] = {}  # by the id of each shard

    def __reduce__(self) -> Any:
        raise TypeError("The engine's own state is no part of the module.")

    def install(self) -> None:
        """Take the places of FSDP2's hooks. The module's own run inside `forward`, once for each shard."""
        for index, unit in enumerate(self.units):
            for layer in unit.modules:
                for (table, key), ours in zip(fsdp.hook_places(layer), (self._enter, self._leave), strict=True):
                    hook = _Hook(table[key], partial(ours, index))
                    self._root_hooks += [hook] if layer is self.module else []
                    self._undo.append(partial(table.__setitem__, key, table[key]))
                    table[key] = _do_nothing if layer is self.module else hook
                if key not in (always := fsdp.always_called(layer)):  # Activation checkpointing stops by an exception.
                    always[key] = True
                    self._undo.append(partial(always.pop, key))

    def remove(self) -> None:
        self._root_hooks = []
        while self._undo:
            self._undo.pop()()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the module's own `forward`."""
        return self.within_root(self._forward or partial(type(self.module).forward, self.module), *args, **kwargs)

    def within_root(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the module between the hooks of its unit."""
        if hooks := self._root_hooks:
            args, kwargs = hooks[0](self.module, args, kwargs)
        output = method(*args, **kwargs)
        output = hooks[1](self.module, args, output) if hooks else output
        uncompiled(self._hook_side_entries)(output)
        return output

    def prepare(self, link: Link) -> None:
        """On all ranks, before the first pass: have FSDP2 make the leaves that `forward` will see."""

        def initialize() -> None:
            refusals.missing_weights(self.module)
            for unit in self.units:
                unit.initialize()

        link.run("the first call under FSDP2", initialize)
        with link.committed(), unseen():
            fsdp.follow_current_stream(self.units)
            for unit in self.units:
                unit.gather()
                unit.free()
        self.homes = {
            id(weight.gathered): Home(index, owners_of(weight), unit.policy.reduce_dtype, weight)
            for index, unit in enumerate(self.units)
            for weight in unit.weights
        }

    def reshard(self) -> None:
        """FSDP2's own hooks leave some units gathered, whose layers then hide the real parameters from `zero_grad`."""
        for unit in self.units:
            unit.free()

    def swapped(self) -> dict[int, Any]:
        """By id, the containers whose contents change whenever a unit is gathered or freed."""
        sharded, found = {id(weight.sharded) for weight in self.all}, []
        for layer in self.module.modules():
            if any(id(tensor) in sharded for tensor in private.parameter_table(layer).values()):
                found += [private.parameter_table(layer)]
        return {id(container): container for container in found}

    @contextmanager
    def served(self, link: Link) -> Iterator[None]:
        """For one pass. Whatever way it ends, the layers have their shards back."""
        outer, service = self._service, Service(link, self._gather)
        link.transport.gradient_sum = partial(ShardedSum, service, self.homes)  # type: ignore[method-assign]
        try:
            self._service = service
            fsdp.follow_current_stream(self.units if self.homes else ())
            yield
        finally:
            self._service, self._holds, self._visits = outer, [], {}
            while self._gathered:
                self.units[self._gathered.pop()].free()
            del link.transport.gradient_sum
            service.close()

    # Forward

    def _enter(self, index: int, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        shard, unit = current.shard, self.units[index]
        assert shard is not None
        visits = self._visits.setdefault(id(shard), (shard, []))[1]
        is_first = shard.in_backward or all(each.unit != index for each in visits)
        visit = _Visit(index, next(self._clock), shard, is_first, range(private.node_count(), 0))
        visits += [visit] if torch.is_grad_enabled() else []
        self._hold(visit)
        visit.marks = self._marks(index)
        if layer is self.module and unit.device.type != "cpu":
            args, kwargs = fsdp.map_tensors(lambda tensor: tensor.to(unit.device), (args, kwargs))
        return _cast((args, kwargs), unit.policy.param_dtype if unit.policy.cast_forward_inputs else None)

    def _leave(self, index: int, layer: nn.Module, args: Any, output: Any) -> Any:
        visit = next((v for v in reversed(self._holds) if v.shard is current.shard and v.unit == index), None)
        if visit is None or visit.shard is None:  # An earlier hook has raised an exception.
            return output
        is_written = visit.marks and (now := self._marks(index)) != visit.marks[: len(now)]
        self.unaudited.discard(index)
        tensors = trees.tensors_in(output)
        if any(map(self._is_weight, tensors)):
            output = trees.map_tensors(lambda tensor: tensor.clone() if self._is_weight(tensor) else tensor, output)
            tensors = trees.tensors_in(output)
        # An in-place operation on a view takes the view's own node out of the graph.
        for node in {each.grad_fn for tensor in tensors for each in (tensor, fsdp.base_of(tensor))}:
            if node is not None:
                node.register_prehook(partial(self._enter_backward, visit))
        self._holds.remove(visit)
        if not visit.shard.in_backward:  # A recomputed unit is needed again at once.
            self._free_unused()
        visit.stop, visit.shard, visit.nodes = next(self._clock), None, range(visit.nodes.start, private.node_count())
        if is_written:
            raise TorchrelayError(
                f"forward wrote to a parameter of a sharded {type(layer).__name__}. Under FSDP2 it sees a copy, so the "
                "write would be lost. Make it outside forward, or keep that tensor in a buffer."
            )
        return _cast(output, self.units[index].policy.output_dtype)

    def _hook_side_entries(self, output: Any) -> None:
        """Backward may also enter a unit by a tensor that it did not return, such as one that a hook has collected."""
        if not (visits := self._visits.get(id(current.shard), (None, []))[1]):
            return
        bounds = sorted({bound for visit in visits for bound in (visit.nodes.start, visit.nodes.stop)})
        around: list[list[_Visit]] = [[] for _ in range(len(bounds) + 1)]  # for each span between two bounds
        for visit in visits:
            for span in range(bisect(bounds, visit.nodes.start), bisect(bounds, visit.nodes.stop)):
                around[span].append(visit)
        pending: list[tuple[Any, int]] = [(tensor.grad_fn, 0) for tensor in trees.tensors_in(output)]
        seen = set()
        while pending:
            node, came_from = pending.pop()
            if node is None:
                continue
            if (span := bisect(bounds, fsdp.number_of(node))) != came_from:
                for visit in (each for each in around[span] if each not in around[came_from]):
                    node.register_prehook(partial(self._enter_backward, visit))
            if node not in seen:
                seen.add(node)
                pending += [(following, span) for following, _ in node.next_functions]

    def _marks(self, index: int) -> list[int]:
        leaves = [weight.gathered for weight in self.units[index].weights]
        if index not in self.unaudited:
            return private.versions(leaves)
        with unseen():
            return private.versions(leaves) + digests(leaves)

    def _is_weight(self, tensor: Tensor) -> bool:
        return id(fsdp.base_of(tensor)) in self.homes

    # Backward

    def _enter_backward(self, visit: _Visit, _: object) -> None:
        """Autograd runs the newest node first, so it has done with every visit that began after this one ended."""
        if visit.backward == (backward := fsdp.backward_id()):
            return
        refusals.second_derivative()
        visit.backward = backward
        for other in [each for each in self._holds if each.backward == backward and each.start > visit.stop]:
            self._leave_backward(other)
        self._hold(visit)
        private.after_backward(partial(self._leave_backward, visit))

    def _leave_backward(self, visit: _Visit) -> None:
        if visit in self._holds:
            self._holds.remove(visit)
            if visit.is_first and self._service and current.shard:
                self._free_unused()
                if isinstance(total := self._service.link.gradients, ShardedSum):
                    total.end_unit(visit.unit, current.shard.index)

    # Memory

    def _hold(self, visit: _Visit) -> None:
        if self._service is None or current.shard is None:
            raise TorchrelayError(
                "A sharded layer was reached by a way other than the parallelized module's arguments and outputs, "
                "where the other ranks cannot follow. Call it from forward, and return what the loss needs."
            )
        self._holds.append(visit)
        self._free_unused()
        is_missing = visit.unit not in self._gathered and bool(self.units[visit.unit].weights)
        self._service.request(visit.unit if is_missing else None)

    def _gather(self, index: int) -> None:
        """Any rank may have asked for it."""
        leaves = [weight.gathered for weight in self.units[index].weights]
        flags = [leaf.requires_grad for leaf in leaves]
        self._gathered.add(index)
        self.units[index].gather()
        for leaf, flag in zip(leaves, flags, strict=True):  # The user may have frozen a weight since the forward pass.
            if leaf.requires_grad != flag:
                leaf.requires_grad_(flag)
        self._free_unused()

    def _free_unused(self) -> None:
        for index in self._gathered - {visit.unit for visit in self._holds}:
            if self.units[index].reshards_after_forward:
                self._gathered.remove(index)
                self.units[index].free()


class _Hook:
    """Outside a shard, as under `torchrelay.local`, FSDP2's own hook runs."""

    def __init__(self, stock: Callable[..., Any], ours: Callable[..., Any]) -> None:
        self._stock, self._ours = stock, ours

    def __call__(self, *arguments: Any) -> Any:
        return uncompiled(self._choose)(*arguments)

    def _choose(self, *arguments: Any) -> Any:
        return (self._stock if current.shard is None else self._ours)(*arguments)


def take_over(module: nn.Module, options: Options) -> ShardedWeights | None:
    """`None` if nothing in `module` is sharded."""
    units = fsdp.units_in(module)
    refusals.other_layouts(module, units)
    if units and options.whole_batch:
        raise UsageError(f"whole_batch names layers of a sharded module. {refusals.WHOLE_BATCH}")
    return ShardedWeights(module, units) if units else None


def _do_nothing(*_: Any) -> None:
    pass


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    return value if dtype is None else fsdp.map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)
