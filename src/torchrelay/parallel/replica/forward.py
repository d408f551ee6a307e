"""One replica's forward pass: all its shards, and a report of them for the callers."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private, rng
from torchrelay._torch.module_state import take_gradient
from torchrelay._torch.trees import Template, TreeSpec
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.split import ShardInput
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.packing import PackedTensors, regrouped
from torchrelay.parallel.comm.sums import Key
from torchrelay.parallel.comm.transport import SumLayout, Tensors
from torchrelay.parallel.context import RunningShard
from torchrelay.parallel.replica import backward, layers, trace
from torchrelay.parallel.replica.graph import Call, ReplicaGraph, ShardGraph
from torchrelay.parallel.replica.modes import limited_threads
from torchrelay.parallel.replica.runner import Output, Program, Runner
from torchrelay.parallel.replica.scheduler import Scheduler, ShardJob
from torchrelay.parallel.state.isolation import Isolation
from torchrelay.parallel.state.watch import BUFFERS, PARAMETERS, Changes, Slot, Watch
from torchrelay.parallel.state.writes import Writes


class Task(NamedTuple):
    """What one replica has to do."""

    program: Program
    shards: list[ShardInput]
    metadata: Callable[[TreeSpec | None], Any] = lambda spec: None  # for the callers, after the pass
    on_kept_activations: Callable[[str], None] = lambda place: None


class EagerLoss(NamedTuple):
    """A shard's only differentiable output, a scalar whose backward pass has been run at once."""

    path: str | None  # None: it has no differentiable output.
    grad_output: float = 0.0


class ShardReport(NamedTuple):
    position: int
    rows: int
    pieces: list[combine.Piece]
    values: bytes
    differentiable: tuple[bool, ...]  # for each output tensor
    inputs: int  # how many tensors it was given
    reached: frozenset[Key] | None  # The shared tensors that the output depends on. None: any may be.
    drawn: frozenset[str]
    writes: dict[Slot, Any]
    restructured: bool
    eager: EagerLoss | None
    findings: list[str]
    events: list[trace.Event] | None


class Report(NamedTuple):
    """What a replica tells the callers."""

    packed: PackedTensors
    shards: list[ShardReport]
    has_collectives: bool
    keeps_activations: bool  # It could not recompute, whatever it was asked.
    metadata: Any


class ShardResult(NamedTuple):
    report: ShardReport
    values: Template
    statistics: Tensor | None
    outputs: Tensors
    input_grads: Tensors  # after an eager backward pass


@dataclass
class Outcome:
    graph: ReplicaGraph
    spec: TreeSpec | None = None
    changes: Changes = field(default_factory=lambda: Changes({}, False, []))  # by this replica's first shard
    reports: list[Report] = field(default_factory=list)
    shards: list[ShardResult] = field(default_factory=list)  # all of them, in order; for callers only
    totals: dict[Key, Tensor] | None = None  # if every shard has run its backward pass already


def run(link: Link, call: Call, prepare: Callable[[], Task]) -> Outcome:
    """`prepare` runs in step with the others too, so that its failure leaves nobody waiting."""
    outcome = Outcome(ReplicaGraph(call))
    with limited_threads(call.threads):
        outcome.reports = link.run("the end of a forward pass", lambda: _Pass(link, call, prepare(), outcome).run())
    outcome.graph.has_collectives = any(report.has_collectives for report in outcome.reports)
    losses = [shard.eager for report in outcome.reports for shard in report.shards]
    with link.committed():
        everyones = link.transport.gather([report.packed for report in outcome.reports])
        if (
            link.gradients is not None
            and all(losses)
            and len({loss.path for loss in losses if loss and loss.path}) == 1
        ):
            outcome.totals = link.gradients.totals()
    link.gradients = None
    for rank, (report, tensors) in enumerate(zip(outcome.reports, everyones, strict=True)):
        if link.transport.is_caller and rank != link.rank:
            sizes = [size for shard in report.shards for size in (1, len(shard.differentiable), shard.inputs)]
            groups = iter(regrouped(tensors, sizes))
            outcome.shards += [
                ShardResult(shard, pickle.loads(shard.values), next(groups)[0], next(groups), next(groups))
                for shard in report.shards
            ]
    outcome.shards.sort(key=lambda shard: shard.report.position)
    return outcome


class _Pass:
    def __init__(self, link: Link, call: Call, task: Task, outcome: Outcome) -> None:
        self._link, self._call, self._task, self._outcome = link, call, task, outcome
        self._graph, self._watch = outcome.graph, task.program.watch
        self._recomputes = call.recompute is not False and call.modes.grad
        # float16 has to wait for the scale of a GradScaler.
        dtypes = {dtype for _, dtype in call.modes.autocast} | {tensor.dtype for tensor in task.program.trainable}
        self._eager = self._recomputes and torch.float16 not in dtypes  # for as long as all shards allow it
        self._all_eager = True
        self._collecting = False
        self._stack = ExitStack()

    def run(self) -> Report:
        link, call, task, graph = self._link, self._call, self._task, self._graph
        with self._stack:
            self._stand_ins = self._stack.enter_context(_stand_ins(self._watch, task.program.trainable))
            graph.shared = {**dict(enumerate(task.program.trainable)), **self._stand_ins}  # type: ignore[dict-item]
            graph.sparse, graph.layer_names = _sparse_keys(self._watch, graph.shared), self._watch.layer_names
            self._averaged = averaged_statistics(self._watch, sync_batch_norm=call.sync_batch_norm)
            graph.statistics = [self._watch.get(slot) for slot in self._averaged]
            if self._eager:
                link.gradients = link.transport.gradient_sum(SumLayout(graph.dense(list(graph.shared)), True, True))
            link.idle = not task.shards
            if task.shards:
                self._run_shards()
        own = self._outcome.shards
        tensors = [tensor for shard in own for tensor in (shard.statistics, *shard.outputs, *shard.input_grads)]
        packed = link.transport.pack(tensors if link.transport.sends_results else [])
        reports, metadata = [shard.report for shard in own], task.metadata(self._outcome.spec)
        return Report(packed, reports, graph.has_collectives, not self._recomputes, metadata)

    def _run_shards(self) -> None:
        call, task, graph = self._call, self._task, self._graph
        self._runner = Runner(call, task.program, self._link.transport.device, {s.position: s for s in task.shards})
        if self._recomputes or call.dry or len(task.shards) > 1:
            graph.isolation = Isolation(self._watch, task.program.tensors, call.written)
        if not call.dry:
            self._writes = Writes(self._watch, audit=call.audit)
            self._stack.enter_context(self._writes.watching_data())
        scheduler = Scheduler(self._link, call.rounds, graph.isolation, self._end_round, self._before_collective)
        fork = graph.isolation.fork if graph.isolation else None
        jobs = [
            ShardJob(shard.position, shard.rows, partial(self._work, scheduler), fork if turn or call.dry else None)
            for turn, shard in enumerate(task.shards)
        ]
        scheduler.run(jobs)
        for shard, job in zip(graph.shards, jobs, strict=True):
            shard.state = shard.state or job.state
        if any(shard.outputs is None for shard in graph.shards):
            self._runner.keep_inputs()
            graph.recompute = self._runner.recompute
            graph.frozen = [tensor for tensor in task.program.tensors if not tensor.requires_grad]

    def _before_collective(self, shard: RunningShard, place: str) -> None:
        if self._recomputes and not shard.in_backward:
            place = place.partition(" (exchange")[0]
            if self._call.recompute:
                raise TorchrelayError(
                    f"recompute=True holds one micro-batch's activations at a time, but at {place} each has to wait "
                    "for all the others. Pass sync_batch_norm=False to normalise each by its own statistics, or "
                    "recompute=False to keep all the activations."
                )
            self._recomputes = self._eager = False
            self._task.on_kept_activations(place)
        self._graph.has_collectives = True

    def _end_round(self) -> None:
        if self._eager:
            self._eager = all(self._link.end_round(self._all_eager))

    def _work(self, scheduler: Scheduler, job: ShardJob) -> None:
        call, graph, isolation = self._call, self._graph, self._graph.isolation
        is_first = job.make_state is None
        trial = isolation.on_trial(lambda: self._writes.in_place().values()) if isolation else nullcontext()
        with trial if is_first and call.trial and call.rounds > 1 else nullcontext():
            output = self._runner.run(scheduler, job, first=is_first and job.index == 0)
        changes = Changes({}, False, []) if call.dry else self._changes()
        if not self._outcome.shards:
            self._outcome.spec, self._outcome.changes = output.spec, changes
        writes = {} if call.dry else self._writes.fingerprints(changes, grad=call.modes.grad)
        looks = not call.dry and (call.audit or call.hooked or self._stand_ins)
        reached = _reached(graph.shared, output.tensors, changes) if looks else None
        loss = _eager_loss(output, call.rows) if self._eager else None
        self._all_eager &= loss is not None
        input_grads: Tensors = self._run_backward(scheduler, job, output, loss) if loss else [None] * len(output.inputs)
        report = ShardReport(
            position=job.index,
            rows=job.rows,
            pieces=output.pieces,
            values=self._link.dumps(output.values),
            differentiable=tuple(tensor.requires_grad for tensor in output.tensors),
            inputs=len(output.inputs),
            reached=reached,
            drawn=frozenset(output.drawn),
            writes=writes | dict.fromkeys(writes.keys() & self._averaged),
            restructured=changes.deep,
            eager=loss,
            findings=output.shard.findings,
            events=output.events,
        )
        outputs = self._keep(job, output, is_spent=loss is not None)
        statistics = torch.cat([self._watch.get(slot) for slot in self._averaged]) if self._averaged else None
        self._outcome.shards.append(ShardResult(report, output.values, statistics, outputs, input_grads))

    def _changes(self) -> Changes:
        changes = self._watch.changes()
        return changes._replace(slots={k: v for k, v in changes.slots.items() if v is not self._stand_ins.get(k, self)})

    def _keep(self, job: ShardJob, output: Output, *, is_spent: bool) -> Tensors:
        """Keep the shard's graph, or let it go. Returns the outputs without it."""
        shard = ShardGraph(job.index, job.rows)
        self._graph.shards.append(shard)
        if self._recomputes and (is_spent or self._call.rounds > 1):
            if self._call.audit:
                self._runner.samples[job.index] = list(map(trace.sample, output.tensors))
            return [tensor.detach().clone() for tensor in output.tensors]  # A view would keep all of its base.
        shard.inputs, shard.outputs = output.inputs, list(output.tensors)
        job.keeps_state = any(tensor.requires_grad for tensor in output.tensors)
        if self._recomputes and self._graph.isolation:  # Like a recomputation, its backward pass must leave no trace.
            shard.state = self._graph.isolation.copy_of_current()
        if self._call.rounds > 1 and not job.keeps_state:
            shard.outputs = [None] * len(output.tensors)
            return [tensor.clone() for tensor in output.tensors]
        return [tensor.detach() for tensor in output.tensors]

    def _run_backward(self, scheduler: Scheduler, job: ShardJob, output: Output, loss: EagerLoss) -> Tensors:
        """Go back from the loss at once. Returns the inputs' gradients."""
        call, link = self._call, self._link
        if loss.grad_output:
            if not self._collecting:
                assert link.gradients is not None
                leaves, is_caller = self._graph.shared, link.transport.is_caller
                self._stack.enter_context(
                    backward.collecting(leaves, link.gradients, streaming=True, node_hooks=is_caller)
                )
                self._collecting = True
            root = next(tensor for tensor in output.tensors if tensor.requires_grad)
            stand_ins = layers.stand_ins(sync_batch_norm=call.sync_batch_norm, refuse_collectives=False)
            with ExitStack() as stack:
                drawn = stack.enter_context(
                    rng.own_streams(call.rng_seeds, ("eager", job.index), link.transport.device)
                )
                stack.enter_context(scheduler.running(job, self._graph.layer_names, stand_ins)).in_backward = True
                stack.enter_context(call.modes._replace(grad=False, autocast=()).applied())
                stack.enter_context(trace.HeldStill() if call.held_still else nullcontext())
                torch.autograd.backward(root, torch.full_like(root, loss.grad_output))
            output.drawn.update(drawn)
        return [leaf if leaf is None else take_gradient(leaf) for leaf in output.inputs]


def averaged_statistics(watch: Watch, *, sync_batch_norm: bool) -> list[Slot]:
    """The running statistics that each shard moves by its own rows, and whose mean over the shards is then taken."""
    kinds = private.InstanceNorm if sync_batch_norm else private.InstanceNorm | private.BatchNorm
    return [
        slot
        for name, layer in watch.layers.items()
        if isinstance(layer, kinds) and layer.training
        for statistic in ("running_mean", "running_var")
        if (slot := Slot(name, BUFFERS, statistic)) in watch.tensors
    ]


def _eager_loss(output: Output, rows: int) -> EagerLoss | None:
    values = output.values.fill(output.tensors)
    if not (roots := [tensor for tensor in output.tensors if tensor.requires_grad]):
        return EagerLoss(None)
    pieces = [piece for piece, value in zip(output.pieces, values, strict=True) if value is roots[0]]
    if len(roots) > 1 or len(pieces) != 1 or not pieces[0].is_reduced or roots[0].dim() or roots[0].is_complex():
        return None
    return EagerLoss(pieces[0].path, pieces[0].weight / max(rows, 1) if pieces[0].rule == "mean" else 1.0)


def _sparse_keys(watch: Watch, shared: dict[Key, Tensor]) -> set[Key]:
    tables = {
        id(watch.get(Slot(name, PARAMETERS, "weight")))
        for name, layer in watch.layers.items()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
    }
    return {key for key, tensor in shared.items() if id(tensor) in tables} if tables else set()


@contextmanager
def _stand_ins(watch: Watch, trainable: list[Tensor]) -> Iterator[dict[Slot, Tensor]]:
    """Swap leaves in for attributes that were computed before the call, as `weight_norm`'s hook computes a weight."""
    leaves = set(map(id, trainable))
    computed = {slot: t for slot, t in watch.tensors.items() if t.requires_grad and id(t) not in leaves}
    stand_ins = {slot: tensor.detach().requires_grad_() for slot, tensor in computed.items()}
    for slot, stand_in in stand_ins.items():
        watch.put(slot, stand_in)
    try:
        yield stand_ins
    finally:
        for slot, stand_in in stand_ins.items():
            if watch.get(slot) is stand_in:
                watch.put(slot, computed[slot])


def _reached(shared: dict[Key, Tensor], outputs: list[Tensor], changes: Changes) -> frozenset[Key]:
    """Walk the graph for the shared tensors in it."""
    found = {id(output): output for output in outputs if output.requires_grad and output.is_leaf}
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen, hidden = {None}, False
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            hidden = hidden or private.is_reentrant_checkpoint(node)  # Its graph is built during backward.
            if (leaf := private.accumulated_leaf(node)) is not None:
                found[id(leaf)] = leaf
    known = set(map(id, shared.values()))
    for key, leaf in found.items():
        if key not in known and isinstance(leaf, nn.Parameter):
            raise TorchrelayError(
                f"forward uses a parameter of shape {tuple(leaf.shape)} that is not part of the module, so the "
                "replicas could not sum its gradient. Make it an attribute of the module, or pass it as an argument."
            )
    return frozenset(k for k, leaf in shared.items() if id(leaf) in found or (hidden and k not in changes.slots))
