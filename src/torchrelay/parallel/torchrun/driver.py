"""Runs a module's passes on the ranks of a job. Every rank is a caller, and gets the whole batch's results."""

import pickle
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from torchrelay._errors import MismatchError, TorchrelayError
from torchrelay._torch import rng, trees
from torchrelay.parallel.autograd import ByShard, Gradients
from torchrelay.parallel.batch.plan import deal
from torchrelay.parallel.batch.split import Batch, ShardInput, Splitter
from torchrelay.parallel.check import compare
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.transport import Local, Tensors
from torchrelay.parallel.context import CannotCut, no_grad_no_inference
from torchrelay.parallel.driver import Cut, Driver, Pass, Request, Step
from torchrelay.parallel.replica import backward, forward
from torchrelay.parallel.replica.graph import Call, ReplicaGraph
from torchrelay.parallel.torchrun import own_rows
from torchrelay.parallel.torchrun.agreement import Comparison, Fingerprint, fingerprint
from torchrelay.parallel.torchrun.feed import feed, refuse_same_rows
from torchrelay.parallel.torchrun.group import Job
from torchrelay.parallel.torchrun.state import JobState, check_drift

_DRIFT_EVERY = 100


class _Metadata(NamedTuple):
    """What each rank adds to its report of a forward pass."""

    state: Fingerprint  # the modes, and which tensors are trainable
    form: int  # of the arguments
    fingerprints: list[Fingerprint]  # for the comparisons that are due
    batch_hash: int | None
    rng_seeds: rng.Seeds
    spec: bytes
    changes: set[Hashable]


@dataclass(eq=False, repr=False)
class JobDriver(Driver):
    _job: Job
    _split: Splitter

    def __post_init__(self) -> None:
        self._state = JobState(self.tracker, self._job, self.devices[0])
        self._failure: Exception | None = None  # of this rank's cut. It is raised in step with the other ranks.
        self._whole_calls = 0

    def whole_arguments(self, request: Request) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With `sharded=True`: the arguments that one process would have, from those of every rank."""
        with self._job.linked(self.devices[0]) as link:
            batch = own_rows.gathered(link, lambda: self._own_batch(request), None)[0]
        return batch.value()

    def after_whole_call(self, request: Request, output: Any) -> None:
        """Every rank has run the module's own `forward` on the whole batch, and must have the same results."""
        with self._job.linked(self.devices[0]) as link:
            if self._whole_calls % _DRIFT_EVERY == 0:
                check_drift(link, self.tracker.module().state_dict(keep_vars=True))
            self._whole_calls += 1
            (template, arguments), results = trees.extract((request.args, request.kwargs)), trees.tensors_in(output)
            own = fingerprint(arguments, template.objects()), fingerprint(results)
            given, found = zip(*link.share("the end of a call on the whole batch", own), strict=True)
            self._refuse_other_batches(link, list(given), arguments)
            if rank := self._state.odd_rank(link, list(found), results):
                raise MismatchError(
                    f"Rank {rank} computed other outputs than rank 0 from the same batch, in a forward that every "
                    "rank runs on all the rows. Seed all ranks alike, and make the same changes to the module on each."
                )

    def _deal(self, request: Request, cut: Cut) -> list[ShardInput]:
        self._failure = None
        if cut.batch is not None:
            return super()._deal(request, cut)
        try:
            batch = self._own_batch(request)
        except Exception as error:
            self._failure = error
            return []
        return own_rows.shards(batch, self._job.rank) if batch else []

    def _own_batch(self, request: Request) -> Batch | None:
        return own_rows.batch(self._split, request.args, request.kwargs, self.options.micro_batch_size)

    def _rows_of(self, step: Step, shards: range) -> tuple[Batch, list[int]]:
        if step.cut.batch is not None:
            return super()._rows_of(step, shards)
        with self._job.linked(self.devices[0]) as link:
            return own_rows.gathered(link, lambda: self._own_batch(step.request), shards)

    def _compare(self, step: Step, call: Call, task: compare.Task, rows: Batch) -> Any:
        with self._job.linked(self.devices[0]) as link:
            return compare.run(link, call, task, lambda: (self._program(step), [rows.packed()]))

    def _agree_on_loss(self, gradient: Tensor) -> None:
        """Each rank's gradients are right for its own loss, so on a GPU a difference can wait for the next call."""
        comparison = _comparison_of_losses(self._state, [gradient])
        if not gradient.is_cpu:
            self._state.pending.append(comparison)
            return
        with self._job.linked(self.devices[0]) as link:
            comparison.judge(link, link.share("a check of the loss", comparison.fingerprint()))

    def _forward(self, step: Step, outcome: forward.Outcome) -> Pass:
        job, call, program = self._job, outcome.graph.call, self._program(step)
        batches, shared = self._comparison_of_batches(step), self._state
        waits = not (shared.expects_backward and call.modes.grad) or call.audit or self.devices[0].type == "cpu"
        comparisons = [batches, shared.comparison_of_weights()]
        shared.expects_backward, due = False, [*shared.take_pending(), *comparisons] if waits else []

        def metadata(spec: Any) -> _Metadata:
            sizes = [tensor.numel() for tensor in program.trainable]
            state = fingerprint([], [repr((self.tracker.mode(call.modes.grad), sizes))])
            found = [comparison.fingerprint() for comparison in due]
            return _Metadata(
                state, batches.form, found, feed.batch_hash, call.rng_seeds, link.dumps(spec), step.changes
            )

        def prepare() -> forward.Task:
            if self._failure is not None:
                raise self._failure
            own = step.shards if step.cut.batch is None else [step.shards[i] for i in step.cut.plan.shards_of(job.rank)]
            return forward.Task(program, own, metadata)

        with job.linked(self.devices[0]) as link:
            if self.tracker.calls % _DRIFT_EVERY == 1 and step.verdict is None:
                check_drift(link, self._state.shared_tensors())
            if call.ordered:
                job.warm_up(link)
            shared.outside.follow(link)
            forward.run(link, outcome, prepare)
            everyones: list[_Metadata] = [report.metadata for report in outcome.reports]
            self._check_call(link, step, everyones)
            _judge(link, due, [theirs.fingerprints for theirs in everyones])
        shared.pending += [] if waits else comparisons
        if not outcome.shards:
            raise TorchrelayError("No rank was given any rows. Skip empty batches.")
        drawn = {name for shard in outcome.shards for name in shard.report.drawn} if call.ordered else ()
        if odd := [name for name in drawn if len({getattr(theirs.rng_seeds, name) for theirs in everyones}) > 1]:
            raise MismatchError(
                f"The ranks' {odd[0]} generators have drifted apart, so forward's random numbers would depend on the "
                "number of ranks. Seed all ranks alike, and give what one rank draws alone a generator of its own."
            )
        active = [rank for rank, report in enumerate(outcome.reports) if report.shards]
        if job.rank not in active:
            outcome.spec = pickle.loads(everyones[active[0]].spec)
        graphs = _JobGraphs(self._state, outcome.graph, active[0], len(active) < job.size)
        return Pass(graphs, set().union(*(theirs.changes for theirs in everyones)), set())

    def _settle(self, step: Step, outcome: forward.Outcome) -> None:
        active = [rank for rank, report in enumerate(outcome.reports) if report.shards]
        if len(active) < self._job.size and outcome.shards[0].report.restructured:
            self._repeat_where_idle(step, outcome)
        super()._settle(step, outcome)
        self._state.follow(active[0], everything=len(active) < self._job.size)

    def _repeat_where_idle(self, step: Step, outcome: forward.Outcome) -> None:
        """A rank without rows runs the first shard too, since a change to a list or an object cannot be sent to it."""
        if outcome.graph.has_collectives:
            raise CannotCut(
                "forward added an attribute or changed a list, dict or object in the module, in a call that left some "
                "ranks without rows. Keep such state in a buffer."
            )
        first = outcome.shards[0].report.position
        rows, sizes = self._rows_of(step, range(first, first + 1))
        if not outcome.reports[self._job.rank].shards:
            alone = forward.Outcome(ReplicaGraph(outcome.graph.call._replace(rounds=deal(1, 1), recompute=False)))
            task = forward.Task(self._program(step), rows.shards(sizes, [first]))
            with no_grad_no_inference():
                forward.run(Link(Local(self.devices[0])), alone, lambda: task)

    def _check_call(self, link: Link, step: Step, everyones: list[_Metadata]) -> None:
        if len({theirs.state for theirs in everyones}) > 1:
            raise MismatchError(
                "The ranks disagree on train and eval modes, on whether gradients are enabled, or on which parameters "
                "are trainable. Make the same changes on every rank."
            )
        if step.cut.batch is None:
            feed.check([theirs.batch_hash for theirs in everyones])
        else:
            self._refuse_other_batches(link, [(theirs.form, 0) for theirs in everyones], [])

    def _comparison_of_batches(self, step: Step) -> Comparison:
        template, tensors = trees.extract((step.request.args, step.request.kwargs))
        arguments, is_sharded, batch = [tensor.detach() for tensor in tensors], step.cut.batch is None, feed.batch

        def judge(link: Link, fingerprints: list[Fingerprint]) -> None:
            if not is_sharded:
                self._refuse_other_batches(link, fingerprints, arguments)
            elif len(set(fingerprints)) == 1:
                refuse_same_rows(link, batch, arguments)

        return Comparison(arguments, judge, template.objects())

    def _refuse_other_batches(self, link: Link, fingerprints: list[Fingerprint], arguments: list[Tensor]) -> None:
        if rank := self._state.odd_rank(link, fingerprints, arguments):
            remedy = (
                "The batches come from shard(loader), so pass sharded=True to parallelize."
                if feed.plan is not None and not self.options.is_layer
                else "Give every rank the same whole batch: seed all alike, and use no DistributedSampler."
            )
            raise MismatchError(f"Rank {rank} passed a different batch than rank 0. {remedy}")


@dataclass
class _JobGraphs:
    state: JobState
    graph: ReplicaGraph
    leader: int  # the first rank that has rows
    has_idle: bool

    def backward(self, options: backward.BackwardOptions, grad_outputs: ByShard) -> Gradients:
        everyones = [gradient for own in grad_outputs.values() for gradient in own]
        own = [grad_outputs[shard.index] for shard in self.graph.shards]
        due = [*self.state.take_pending(), _comparison_of_losses(self.state, everyones)]
        with self.state.job.linked(self.state.device) as link:
            outcome = backward.run(link, options, self.graph, own, lambda: [each.fingerprint() for each in due])
            _judge(link, due, [report.metadata for report in outcome.reports])
        self.state.expects_backward = True
        if self.has_idle:  # Activation checkpointing runs layers again, and batch norm counts that too.
            self.state.follow(self.leader, everything=True)
        return Gradients.of(outcome, replace(self, graph=outcome.graph))


def _judge(link: Link, due: list[Comparison], everyones: list[list[Fingerprint]]) -> None:
    for comparison, *fingerprints in zip(due, *everyones, strict=True):
        comparison.judge(link, fingerprints)


def _comparison_of_losses(state: JobState, grad_outputs: Tensors) -> Comparison:
    def judge(link: Link, fingerprints: list[Fingerprint]) -> None:
        if rank := state.odd_rank(link, fingerprints, grad_outputs):
            raise MismatchError(
                f"Rank {rank} computed a different loss than rank 0 from the same output. Every rank must use the "
                "whole batch's labels (torchrelay.gather(labels) after shard), and the same weights and seed in any "
                "layers that follow the module."
            )

    return Comparison(grad_outputs, judge)
