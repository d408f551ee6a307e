"""Runs some of a batch's rows through the engine, keeps sketches of what they give, and takes it all back."""

import pickle
import random
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrelay._torch import private, trees
from torchrelay._torch.tensors import SKETCH_SIZE, relative_distances, sketch
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.plan import deal
from torchrelay.parallel.batch.split import Batch, ShardInput
from torchrelay.parallel.check import trace
from torchrelay.parallel.check.operations import Draw, Operations
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.sums import GradientSum, Key, SumLayout
from torchrelay.parallel.comm.transport import Local
from torchrelay.parallel.replica import backward, forward
from torchrelay.parallel.replica.graph import Call, ReplicaGraph
from torchrelay.parallel.replica.runner import Program
from torchrelay.parallel.state.watch import Slot

OUTPUTS, SUMS, STATE, GRADIENTS = "outputs", "sums", "state", "gradients"
_LOSS_SCALE = 1024
_WRITES_IN_BACKWARD = "The backward pass writes to {}, and a micro-batch goes back on a copy of the state."
Tensors = dict[str, dict[str, Tensor]]  # by kind, and by name
# Makes the tensors to compare of a run's outputs: from their spec, and each shard's pieces and values.
Reader = Callable[[Any, list[list[combine.Piece]], list[list[Any]]], Tensors]


class Sketches(NamedTuple):
    """A row for each of several tensors, in one table, since there may be thousands."""

    names: list[str]
    table: Tensor

    @classmethod
    def of(cls, sketches: dict[str, Tensor]) -> "Sketches":
        rows = [torch.zeros(SKETCH_SIZE, dtype=torch.float64, device="cpu"), *(row.cpu() for row in sketches.values())]
        return cls(list(sketches), torch.stack(rows))

    def rows(self, names: list[str]) -> Tensor:
        """Zeros for a name that is missing."""
        positions = {name: position for position, name in enumerate(self.names, 1)}
        return self.table[[positions.get(name, 0) for name in names]]


class Sample(NamedTuple):
    """What one run has computed."""

    sketches: dict[str, Sketches]  # by kind. There are no gradients if the activations had to be dropped.
    writes: dict[Slot, Any]  # fingerprints
    findings: list[str]
    drawn: frozenset[str]  # the generators that it drew from
    streams: list[dict[str, int]]  # where each shard left Python's and NumPy's
    operations: list[Operations]  # of each shard, if they were watched
    events: list[list[trace.Event]]  # of each shard, if they were traced


def distances(found: Sequence[Sample], expected: Sequence[Sample], kind: str) -> dict[str, float]:
    """How far the sum of the `found` runs is from that of the `expected`, for each tensor of one kind."""
    if not all(kind in sample.sketches for sample in (*found, *expected)):
        return {}
    names = list(dict.fromkeys(name for sample in (*expected, *found) for name in sample.sketches[kind].names))
    tables: Any = [sum(sample.sketches[kind].rows(names) for sample in side) for side in (found, expected)]
    floor = 0.0
    if kind == GRADIENTS and names:
        is_finite = (tables[0] + tables[1]).isfinite()  # A row's NaN reaches the weights, even with no gradient.
        tables = [table.where(is_finite, 0) for table in tables]
        # A gradient that is zero on paper, like a bias's before batch norm, is all rounding. Its fellows set its scale.
        floor = 0.1 * tables[1].norm(dim=1).max().item()
    return dict(zip(names, relative_distances(tables[0], tables[1], floor), strict=True))


def joined_outputs(spec: Any, pieces: list[list[combine.Piece]], values: list[list[Any]]) -> Tensors:
    leaves: list[trees.Leaf] = []
    trees.flatten(combine.put_together(spec, pieces, values), 0, "output", leaves, default=0, stop=lambda *_: False)
    numbers = {path: torch.tensor(float(x)) for path, x, _ in leaves if type(x) in (int, float)}
    numbers |= {f"{path} {x!r}": torch.ones(()) for path, x, _ in leaves if type(x) in (bool, str, bytes)}
    return {OUTPUTS: numbers | {path: tensors[0] for path, x, _ in leaves if (tensors := trees.tensors_in(x))}}


@dataclass(frozen=True)
class Prober:
    """Each field after `batch` is a way to run; `dataclasses.replace` combines them."""

    call: Call
    program: Program
    device: torch.device
    batch: Batch  # the rows that the check has been given
    read: Reader = joined_outputs
    most_saved: float | None = None  # bytes of activations, beyond which they are dropped and there are no gradients
    tape: dict[str, Any] | None = None  # The first run records its collectives here, and the others replay them.
    watches: bool = False  # torch's operations
    holds: bool = False  # their random draws, other than the `freed`
    freed: Collection[Draw] = ()
    quantile: float = 0.5
    disturbance: float = 0.0
    scale: float = 1.0  # of the gradients that go in, which those that come out are divided by
    select: Callable[[Tensor], Tensor | None] | None = None  # the part of each layer's tensors to trace

    def reseeded(self, offset: int, *generators: str) -> "Prober":
        seeds = self.call.rng_seeds
        seeds = seeds._replace(**{name: getattr(seeds, name) + offset for name in generators or seeds._fields})
        return replace(self, call=self.call._replace(rng_seeds=seeds))

    def run(self, rows: Sequence[int], sizes: Sequence[int] | None = None) -> Sample:
        """A forward and a backward pass of these rows of the batch, as shards of `sizes`, or as one."""
        with torch.enable_grad():
            shards = self.batch.take(rows).shards(sizes or [len(rows)])
            if self.disturbance:
                shards = [s._replace(tensors=[trace.disturbed(t, self.disturbance) for t in s.tensors]) for s in shards]
        call = self.call._replace(rows=len(rows), shards=len(shards), rounds=deal(len(shards), 1))
        outcome, seen = forward.Outcome(ReplicaGraph(call)), _Observations(self)
        try:
            with ExitStack() as stack:
                stack.enter_context(private.compiler_paused())
                events = stack.enter_context(trace.traced(self.select)) if self.select else {}
                stack.enter_context(trace.disturbing(self.disturbance) if self.disturbance else nullcontext())
                before = self._single_numbers()
                forward.run(self._link(), outcome, lambda: forward.Task(seen.program(), shards))
                sketches = self._go_back(outcome, shards, has_graph=seen.saved is not None)
            writes, sketches[STATE] = self._state(outcome, before)
            reports = [shard.report for shard in outcome.shards]
            in_backward = writes.keys() - reports[0].writes.keys()
            return Sample(
                {kind: Sketches.of(each) for kind, each in sketches.items()},
                writes,
                [finding for report in reports for finding in report.findings]
                + [_WRITES_IN_BACKWARD.format(slot.describe()) for slot in sorted(in_backward) if call.ordered],
                frozenset().union(*(report.drawn for report in reports)),
                seen.streams,
                seen.operations,
                [events.get(shard.position, []) for shard in shards],
            )
        finally:
            outcome.undo()

    def operations(self) -> Operations | None:
        return (
            Operations(holds=self.holds, freed=self.freed, quantile=self.quantile)
            if self.watches or self.holds
            else None
        )

    def _link(self) -> Link:
        return Link(_Sketching(self.device)) if self.tape is None else _Replaying(_Sketching(self.device), self.tape)

    def _go_back(self, outcome: forward.Outcome, shards: list[ShardInput], *, has_graph: bool) -> Tensors:
        """Sketches of the outputs, and of the gradients of a random function of them."""
        leaves = [
            [
                t.requires_grad_(flag)
                for t, flag in zip(s.outputs, s.report.differentiable, strict=True)
                if t is not None
            ]
            for s in outcome.shards
        ]
        with torch.enable_grad():
            values = [shard.values.fill(own) for shard, own in zip(outcome.shards, leaves, strict=True)]
            tensors = self.read(outcome.spec, [shard.report.pieces for shard in outcome.shards], values)
        sketches = {
            kind: {f"{name} {tuple(t.shape)}": sketch(t) for name, t in each.items()} for kind, each in tensors.items()
        }
        roots = [tensor for each in tensors.values() for tensor in each.values() if tensor.requires_grad]
        if not (roots and has_graph):
            return sketches
        # In float16, the gradients of a mean would underflow without the scale that a GradScaler gives them.
        has_mean = any(piece.rule == "mean" for piece in outcome.shards[0].report.pieces)
        scale = _LOSS_SCALE if self.call.needs_scale and has_mean else 1
        patterns = [trace.pattern(root) if root.dim() else trace.pattern(root) * scale for root in roots]
        patterns = [(p.to_sparse() if r.is_sparse else p) * self.scale for p, r in zip(patterns, roots, strict=True)]
        torch.autograd.backward(roots, patterns)
        modes = self.call.modes._replace(grad=False, autocast=())
        options = backward.BackwardOptions(list(outcome.graph.shared), True, True, modes, self.call.rng_seeds)
        assert outcome.writes is not None
        with outcome.writes.watching_data(), self.operations() or nullcontext():
            back = backward.run(self._link(), options, outcome.graph, [[leaf.grad for leaf in own] for own in leaves])
        names = {id(tensor): str(slot) for slot, tensor in self.program.watch.tensors.items()}
        gradients = {names.get(id(outcome.graph.shared[key]), str(key)): total for key, total in back.totals.items()}
        given = [zip(shard.tensors, back.input_grads[shard.position], strict=True) for shard in shards]
        if pairs := [(t, g.to(t.device)) for each in given for t, g in each if g is not None]:
            arguments = [tensor for tensor in self.batch.packed().tensors if tensor.requires_grad]
            found = torch.autograd.grad([t for t, _ in pairs], arguments, [g for _, g in pairs], allow_unused=True)
            gradients |= {f"argument {index}": _of_gradient(g) for index, g in enumerate(found) if g is not None}
        return sketches | {GRADIENTS: {name: each / self.scale for name, each in gradients.items()}}

    def _single_numbers(self) -> dict[Slot, float]:
        """Those that `forward` writes. A count's growth is compared, since its total would hide a difference."""
        values = {slot: self.program.watch.get(slot) for slot in self.call.written}
        values = {slot: v.item() if isinstance(v, Tensor) and v.numel() == 1 else v for slot, v in values.items()}
        return {slot: value for slot, value in values.items() if type(value) in (int, float) and abs(value) < 1e30}

    def _state(self, outcome: forward.Outcome, before: dict[Slot, float]) -> tuple[dict[Slot, Any], dict[str, Tensor]]:
        watch, now = self.program.watch, self._single_numbers()
        assert outcome.writes is not None
        writes = outcome.writes.fingerprints(watch.changes(), grad=False)
        values = {slot: watch.get(slot) if slot.table else watch.all_tensors.get(slot) for slot in writes}
        values |= {
            slot: torch.tensor(now[slot] - old, dtype=torch.float64) for slot, old in before.items() if slot in now
        }
        return writes, {str(slot): sketch(value) for slot, value in values.items() if isinstance(value, Tensor)}


@dataclass
class _Observations:
    """What a run shows from inside its shards."""

    prober: Prober
    streams: list[dict[str, int]] = field(default_factory=list)
    operations: list[Operations] = field(default_factory=list)
    saved: list[Tensor] | None = field(default_factory=list)  # None once they have been dropped
    _bytes: int = 0

    def program(self) -> Program:
        program = self.prober.program._replace(forward=self._forward)
        return (
            program
            if self.prober.most_saved is None
            else program._replace(saved_tensor_hooks=(self._pack, self._unpack))
        )

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self.streams.append(streams := dict[str, int]())
        self.operations += filter(None, [operations := self.prober.operations()])
        with operations or nullcontext():
            output = self.prober.program.forward(*args, **kwargs)
        streams.update(python=hash(random.getstate()), numpy=hash(pickle.dumps(np.random.get_state(legacy=False))))
        return output

    def _pack(self, tensor: Tensor) -> int:
        if not (tensor.is_leaf or tensor.is_sparse or tensor.is_nested):
            self._bytes += tensor.nbytes
        if self.saved is None or self._bytes > (self.prober.most_saved or 0):
            self.saved = None
            return 0
        self.saved.append(tensor.detach())
        return len(self.saved) - 1

    def _unpack(self, index: int) -> Tensor:
        if self.saved is None:
            raise NeedsActivations
        return self.saved[index]


class NeedsActivations(Exception):
    """`forward` itself goes backward."""


class _Replaying(Link):
    """Makes the sums over the batch constants, so that a row's results depend on the other rows in no other way."""

    def __init__(self, transport: Local, tape: dict[str, Any]) -> None:
        super().__init__(transport)
        self._tape = tape

    def share(self, place: str, note: Any) -> list[Any]:
        return self._tape.setdefault(place, [note])

    def all_gather(self, place: str, tensor: Tensor, note: Any) -> tuple[Tensor, list[Any]]:
        if place.startswith("the backward pass of"):
            return torch.zeros_like(tensor)[None], [note]
        stack, notes = self._tape.setdefault(f"{place} {tensor.shape}", (tensor[None].clone(), [note]))
        return stack.clone(), notes


def _of_gradient(gradient: Tensor) -> Tensor:
    """Its sketch, or NaN if it is not finite."""
    values = private.sparse_parts(gradient)[1].sum(0) if gradient.is_sparse else gradient
    return sketch(values) + 0 * values.sum(dtype=torch.promote_types(values.dtype, torch.float32)).abs()


class _SketchedSum(GradientSum):
    def add(self, key: Key, gradient: Tensor, shard: int) -> None:
        with private.dispatch_modes_paused():
            super().add(key, _of_gradient(gradient), shard)


class _Sketching(Local):
    """Keeps a sketch of each gradient, so that no copy of them all is ever held."""

    def gradient_sum(self, layout: SumLayout) -> GradientSum:
        return _SketchedSum(layout)
