"""One replica's forward pass: all its shards, and a report of them for the callers."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private, rng, trees
from torchrelay._torch.module_state import take_gradient
from torchrelay._torch.trees import Template, TreeSpec
from torchrelay.parallel.batch import combine, losses
from torchrelay.parallel.batch.split import ShardInput
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.packing import PackedTensors, regrouped
from torchrelay.parallel.comm.sums import Key
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.context import CannotCut, RunningShard, no_grad_no_inference
from torchrelay.parallel.replica import backward, hooks
from torchrelay.parallel.replica.graph import Call, ReplicaGraph, ShardGraph
from torchrelay.parallel.replica.modes import limited_threads
from torchrelay.parallel.replica.runner import Output, Program, Runner
from torchrelay.parallel.replica.scheduler import Scheduler, ShardJob
from torchrelay.parallel.replica.walk import Walk, walk
from torchrelay.parallel.state.isolation import Isolation
from torchrelay.parallel.state.watch import BUFFERS, ELSEWHERE, PARAMETERS, Changes, Slot, Watch
from torchrelay.parallel.state.writes import Writes, presumed_constant
from torchrelay.parallel.turns import interruptible

_SCALES_BY_FREQUENCY = "An embedding with scale_grad_by_freq=True divides each gradient by a count over the batch."


class Task(NamedTuple):
    """What one replica has to do."""

    program: Program
    shards: list[ShardInput]
    metadata: Callable[[TreeSpec | None], Any] = lambda spec: None  # for the callers, after the pass


class EagerLoss(NamedTuple):
    """A shard's only differentiable output, a scalar whose backward pass has been run at once."""

    path: str | None  # None: it has no differentiable output.
    grad_output: Any = 0.0  # a float, or until the pass ends perhaps a `Count`


class ShardReport(NamedTuple):
    position: int
    rows: int
    pieces: list[combine.Piece]
    values: bytes
    differentiable: tuple[bool, ...]  # for each output tensor
    inputs: int  # how many tensors it was given
    reached: frozenset[Key] | None  # The shared tensors that the output depends on. None: any may be.
    drawn: frozenset[str]
    writes: dict[Slot, Any]  # their fingerprints
    late_writes: list[Slot]  # to tensors that no shard had a copy of, which therefore cannot be undone
    restructured: bool
    stores_graph: bool  # It has left a tensor in the module that a later loss may go back through.
    eager: EagerLoss | None
    needs_scale: bool
    findings: list[str]
    # Its count of nodes, negative if a loss ignored some targets. Factors of zero set higher bits, so that the count
    # alone stays unknown, and the graph is walked at every call.
    path: int
    edges: set[str]  # of its graph, if the path is new
    active_hooks: dict[str, bool]  # by layer, if the call is a trial


class Report(NamedTuple):
    """What a replica tells the callers."""

    packed: PackedTensors
    shards: list[ShardReport]
    has_collectives: bool
    kept_at: str | None  # the collective because of which it could not recompute
    shared_wrongly: bool  # Its shards had one state, and wrote more to it than batch norm does.
    could_be_eager: bool
    metadata: Any


class ShardResult(NamedTuple):
    report: ShardReport
    values: Template
    statistics: Tensor | None
    outputs: Tensors
    input_grads: Tensors  # after an eager backward pass


@dataclass
class Outcome:
    """Filled in by `run`. If that fails, `undo` still works."""

    graph: ReplicaGraph
    spec: TreeSpec | None = None
    stored: dict[Slot, Tensor] = field(default_factory=dict)  # what the first shard here has left with a graph
    reports: list[Report] = field(default_factory=list)
    shards: list[ShardResult] = field(default_factory=list)  # all of them, in order; for callers only
    totals: dict[Key, Tensor] | None = None  # if every shard has run its backward pass already
    writes: Writes | None = None
    computed: list[Callable[[], None]] = field(default_factory=list)  # Each puts a computed attribute back.

    def undo(self) -> None:
        """Take back what the pass has done to this replica's module, and free its graph."""
        if self.graph.isolation is not None:
            with no_grad_no_inference():
                self.graph.isolation.undo()
            for put_back in self.computed:
                put_back()
        self.graph, self.shards, self.totals, self.stored = ReplicaGraph(self.graph.call), [], None, {}

    def settle(self) -> None:
        """The pass stands."""
        if self.graph.isolation is not None:
            self.graph.isolation.settle()


def run(link: Link, outcome: Outcome, prepare: Callable[[], Task]) -> None:
    """`prepare` runs in step with the others too, so that its failure leaves nobody waiting."""
    call = outcome.graph.call
    with limited_threads(call.threads):
        outcome.reports = link.run("the end of a forward pass", lambda: _Pass(link, call, prepare(), outcome).run())
    outcome.graph.has_collectives = any(report.has_collectives for report in outcome.reports)
    eager = [shard.eager for report in outcome.reports for shard in report.shards]
    with link.committed():
        everyones = link.transport.gather([report.packed for report in outcome.reports])
        if link.gradients is not None and all(eager) and len({loss.path for loss in eager if loss and loss.path}) == 1:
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


class _Pass:
    def __init__(self, link: Link, call: Call, task: Task, outcome: Outcome) -> None:
        self._link, self._call, self._task, self._outcome = link, call, task, outcome
        self._graph, self._watch = outcome.graph, task.program.watch
        self._recomputes = call.recompute is not False and call.modes.grad
        self._keeps_first = self._recomputes and call.keeps_first
        # For as long as all shards allow it, each goes back from its loss at once.
        self._eager = self._recomputes and call.shards > 1 and not (call.needs_scale or self._keeps_first)
        self._all_eager = True
        self._kept_at: str | None = None
        self._collecting = self._shared_wrongly = False
        self._stack = ExitStack()
        self._completions: list[Callable[[], ShardReport]] = []  # They wait for the device, so they come last.

    def run(self) -> Report:
        link, call, task, graph = self._link, self._call, self._task, self._graph
        with self._stack:
            self._detached = self._stack.enter_context(self._computed_attributes_detached())
            graph.shared = {**dict(enumerate(task.program.trainable)), **self._detached}  # type: ignore[dict-item]
            graph.sparse, graph.layer_names = _sparse_keys(self._watch, graph.shared), self._watch.layer_names
            self._averaged = averaged_statistics(self._watch, sync_batch_norm=call.sync_batch_norm)
            graph.statistics = [self._watch.get(slot) for slot in self._averaged]
            if self._eager:
                own = [shard.position for shard in task.shards]
                layout = graph.sum_layout(list(graph.shared), own, is_steady=call.expected == "eager")
                link.gradients = link.transport.gradient_sum(layout)
            link.idle = not task.shards
            if task.shards:
                self._run_shards()
        results = self._outcome.shards
        results[:] = [r._replace(report=complete()) for r, complete in zip(results, self._completions, strict=True)]
        tensors = [tensor for shard in results for tensor in (shard.statistics, *shard.outputs, *shard.input_grads)]
        packed = link.transport.pack(tensors if link.transport.sends_results else [])
        reports, metadata = [shard.report for shard in results], task.metadata(self._outcome.spec)
        return Report(
            packed, reports, graph.has_collectives, self._kept_at, self._shared_wrongly, self._all_eager, metadata
        )

    def _run_shards(self) -> None:
        call, task, graph, transport = self._call, self._task, self._graph, self._link.transport
        inputs, dense = {s.position: s for s in task.shards}, list(graph.dense(list(graph.shared)).values())
        self._runner = Runner(call, task.program, transport.device, inputs, dense)
        self._writes = self._outcome.writes = Writes(self._watch, call.written, audit=call.audit)
        self._stack.enter_context(self._writes.watching_data())
        if transport.is_caller or self._recomputes or len(task.shards) > 1:
            graph.isolation = Isolation(self._watch, call.written, self._writes if call.trial else None)
        scheduler = Scheduler(self._link, graph, self._end_round, self._before_collective)
        statistics = self._watch.statistics
        is_known = call.may_share_state and call.sync_batch_norm and not (call.trial or self._averaged)
        graph.shares_state = is_known and len(task.shards) > 1 and bool(call.written) and call.written <= statistics
        moments = [self._watch.get(s) for s in call.written if graph.shares_state and s.name.startswith("running")]
        versions = private.versions(moments)  # Batch norm itself leaves them alone.
        fork = graph.isolation.fork if graph.isolation and not graph.shares_state else None
        jobs = [
            ShardJob(shard.position, shard.rows, partial(self._work, scheduler), fork if turn else None)
            for turn, shard in enumerate(task.shards)
        ]
        scheduler.run(jobs := [*jobs[1:], jobs[0]] if self._keeps_first else jobs)
        if graph.shares_state:
            others = [s.report.restructured or s.report.writes.keys() - statistics for s in self._outcome.shards]
            self._shared_wrongly = any(others) or private.versions(moments) != versions
        for shard, job in zip(graph.shards, jobs, strict=True):
            shard.state = shard.state or job.state
        graph.shards.sort(key=lambda shard: shard.index)
        if any(shard.outputs is None for shard in graph.shards):
            self._runner.keep_inputs()
            graph.runner = self._runner
            graph.frozen = [tensor for tensor in self._watch.all_tensors.values() if not tensor.requires_grad]

    def _before_collective(self, shard: RunningShard, place: str) -> None:
        if self._recomputes and not shard.in_backward:
            place = place.partition(" (exchange")[0]
            if self._call.recompute:
                raise TorchrelayError(
                    f"recompute=True holds one micro-batch's activations at a time, but at {place} each has to wait "
                    "for all the others. Pass recompute=False to keep all the activations."
                )
            self._recomputes = self._eager = False
            self._kept_at = place
        self._graph.has_collectives = True

    def _end_round(self) -> None:
        if self._eager:
            self._eager = all(self._link.end_round(self._all_eager))

    def _work(self, scheduler: Scheduler, job: ShardJob) -> None:
        call, graph = self._call, self._graph
        active_hooks: dict[str, bool] = {}
        output = self._runner.run(scheduler, job, partial(self._hooks, active_hooks))
        changes = self._watch.changes()
        changes = changes._replace(
            slots={k: v for k, v in changes.slots.items() if v is not self._detached.get(k, self)}
        )
        writes, marks = self._writes.start_fingerprints(changes, grad=call.modes.grad)
        stored = _with_graphs(changes) if changes.slots or changes.deep else {}
        if job.index == self._task.shards[0].position:
            self._outcome.spec, self._outcome.stored = output.spec, stored
        in_place = writes.keys() - changes.slots.keys() - call.written
        late = in_place & presumed_constant(self._watch, call.written).keys() if in_place and not call.trial else ()
        needs_leaves = call.audit or call.hooked or self._detached
        is_new = call.known_paths.isdisjoint((output.path, -output.path))
        walked = walk(output.tensors) if needs_leaves or is_new else None
        needs_scale = bool(is_new and walked and walked.may_use_float16)
        may_be_eager = self._recomputes and self._all_eager and not (needs_scale or call.needs_scale)
        loss = _eager_loss(output, call.rows) if may_be_eager else None
        self._all_eager &= loss is not None
        loss = loss if self._eager else None
        input_grads: Tensors = self._run_backward(scheduler, job, output, loss) if loss else [None] * len(output.inputs)
        report = ShardReport(
            position=job.index,
            rows=job.rows,
            pieces=output.pieces,
            values=self._link.dumps(output.values),
            differentiable=tuple(tensor.requires_grad for tensor in output.tensors),
            inputs=len(output.inputs),
            reached=_reached(graph.shared, walked, changes, self._watch) if walked and needs_leaves else None,
            drawn=frozenset(output.drawn),
            writes=writes,
            late_writes=sorted(late),
            restructured=changes.deep,
            stores_graph=bool(stored.keys() - self._detached.keys()),
            eager=loss,
            needs_scale=needs_scale,
            findings=output.findings + [_SCALES_BY_FREQUENCY] * bool(walked and walked.scales_by_frequency),
            path=output.path + (walked.zero_factors << 32 if walked and is_new else 0),
            edges=walked.edges if walked else set(),
            active_hooks=active_hooks,
        )
        self._completions.append(partial(_completed, report, marks, output.counts, self._averaged))
        outputs = self._keep(job, output, is_spent=loss is not None)
        statistics = torch.cat([self._watch.get(slot) for slot in self._averaged]) if self._averaged else None
        self._outcome.shards.append(ShardResult(report, output.values, statistics, outputs, input_grads))

    @contextmanager
    def _hooks(self, is_active: dict[str, bool]) -> Iterator[None]:
        """Around `forward`: leave out the hooks that have seen this call already, or find out which only watch."""
        call, watch = self._call, self._watch
        around: AbstractContextManager[Any] = ExitStack()
        if call.muted:
            around = hooks.muted(watch, call.muted)
        elif call.trial and call.probe is None:
            around = hooks.observed(watch, lambda: (watch.state(), self._writes.versions()))
        with around as found:
            yield
        is_active.update(found if isinstance(found, dict) else {})

    @contextmanager
    def _computed_attributes_detached(self) -> Iterator[dict[Slot, Tensor]]:
        """Swap leaves in for attributes that were computed before the call, as `weight_norm` computes a weight."""
        watch, leaves = self._watch, set(map(id, self._task.program.trainable))
        computed = {slot: t for slot, t in watch.tensors.items() if t.requires_grad and id(t) not in leaves}
        detached = {slot: tensor.detach().requires_grad_() for slot, tensor in computed.items()}
        self._outcome.computed = [partial(watch.put, slot, tensor) for slot, tensor in computed.items()]
        for slot, leaf in detached.items():
            watch.put(slot, leaf)
        try:
            yield detached
        finally:
            for slot, leaf in detached.items():
                if watch.get(slot) is leaf:
                    watch.put(slot, computed[slot])

    def _keep(self, job: ShardJob, output: Output, *, is_spent: bool) -> Tensors:
        """Keep the shard's graph, or let it go. Returns the outputs without it."""
        shard = ShardGraph(job.index, job.rows)
        self._graph.shards.append(shard)
        is_kept = self._call.depth == 1 or (self._keeps_first and job.index == self._task.shards[0].position)
        if self._recomputes and (is_spent or not is_kept):
            self._runner.expect(job.index, output.tensors)
            return [tensor.detach().clone() for tensor in output.tensors]  # A view would keep all of its base.
        shard.inputs, shard.outputs = output.inputs, list(output.tensors)
        job.keeps_state = any(tensor.requires_grad for tensor in output.tensors)
        if self._recomputes and self._graph.isolation:  # Like a recomputation, its backward pass must leave no trace.
            shard.state = self._graph.isolation.copy_of_current()
        if self._call.depth > 1 and not job.keeps_state:
            shard.outputs = [None] * len(output.tensors)
            return [tensor.clone() for tensor in output.tensors]
        return [tensor.detach() for tensor in output.tensors]

    def _run_backward(self, scheduler: Scheduler, job: ShardJob, output: Output, loss: EagerLoss) -> Tensors:
        """Go back from the loss at once. Returns the inputs' gradients."""
        call, link = self._call, self._link
        assert link.gradients is not None
        if not self._collecting:
            leaves, is_caller = self._graph.shared, link.transport.is_caller
            self._stack.enter_context(backward.collecting(leaves, link.gradients, streaming=True, node_hooks=is_caller))
            self._collecting = True
        if loss.grad_output:
            root = next(tensor for tensor in output.tensors if tensor.requires_grad)
            with ExitStack() as stack:
                drawn = stack.enter_context(
                    rng.own_streams(call.rng_seeds, ("eager", job.index), link.transport.device)
                )
                stack.enter_context(scheduler.running(job, in_backward=True))
                stack.enter_context(call.modes._replace(grad=False, autocast=()).applied())
                stack.enter_context(interruptible())
                torch.autograd.backward(root, losses.filled_like(root, loss.grad_output))
            output.drawn.update(drawn)
        backward.end_shard(self._graph.shared, link.gradients, job.index)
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


def _completed(
    report: ShardReport, marks: Callable[[], dict[Slot, Any]], counts: list[tuple[Any, int]], averaged: list[Slot]
) -> ShardReport:
    """With the numbers that a GPU was still computing when the shard ended."""
    if losses.ignores_targets(counts):
        report = report._replace(path=-report.path, edges=report.edges | {"ignored targets"})
    return report._replace(
        pieces=[piece.counted() for piece in report.pieces],
        writes=report.writes | marks() | dict.fromkeys(report.writes.keys() & averaged),
        eager=report.eager and report.eager._replace(grad_output=float(report.eager.grad_output)),
    )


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


def _with_graphs(changes: Changes) -> dict[Slot, Tensor]:
    arrivals = enumerate(trees.tensors_in(changes.elsewhere))
    tensors = {ELSEWHERE._replace(name=str(index)): tensor for index, tensor in arrivals}
    tensors |= {slot: t for slot, value in changes.slots.items() for t in trees.tensors_in(value) if t.grad_fn}
    return {slot: tensor for slot, tensor in tensors.items() if tensor.grad_fn is not None}


def _reached(shared: dict[Key, Tensor], walked: Walk, changes: Changes, watch: Watch) -> frozenset[Key]:
    """The shared tensors that the graph holds."""
    if any(tensor.grad_fn in walked.nodes for slot, tensor in watch.all_tensors.items() if not slot.table):
        raise CannotCut(
            "forward uses a tensor that was computed from trainable ones before the call, and is kept in a container, "
            "a closure or a global, so its gradient has no way back from the replicas. Pass it as an argument."
        )
    known = set(map(id, shared.values()))
    for key, leaf in walked.leaves.items():
        if key not in known and isinstance(leaf, nn.Parameter):
            raise TorchrelayError(
                f"forward uses a parameter of shape {tuple(leaf.shape)} that is not part of the module, so the "
                "replicas could not sum its gradient. Make it an attribute of the module, or pass it as an argument."
            )
    hidden = walked.has_hidden_parts
    return frozenset(
        k for k, leaf in shared.items() if id(leaf) in walked.leaves or (hidden and k not in changes.slots)
    )
