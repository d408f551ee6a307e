"""Runs a module's passes on the ranks of a job. Every rank is a caller, and gets the whole batch's results."""

import gc
import pickle
import sys
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._errors import MismatchError, TorchrelayError, UsageError, warn
from torchrelay._torch import rng, trees
from torchrelay.parallel.autograd import ByShard, Gradients
from torchrelay.parallel.batch.plan import ShardPlan
from torchrelay.parallel.batch.split import Batch, ShardInput
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.context import current
from torchrelay.parallel.driver import Driver, Notices, Pass, Request
from torchrelay.parallel.replica import backward, check, forward
from torchrelay.parallel.replica.graph import ReplicaGraph
from torchrelay.parallel.replica.modes import Modes
from torchrelay.parallel.torchrun.agreement import ACTIVATION_TOLERANCE, Fingerprint, fingerprint, first_mismatch
from torchrelay.parallel.torchrun.feed import feed
from torchrelay.parallel.torchrun.group import Job
from torchrelay.parallel.torchrun.state import JobState


class _Metadata(NamedTuple):
    """What each rank adds to its report of a forward pass."""

    state: Fingerprint  # the modes, and which tensors are trainable
    arguments: Fingerprint
    batch_hash: int | None
    rng_seeds: rng.Seeds
    spec: bytes
    findings: list[check.Finding]


@dataclass(eq=False, repr=False)
class JobDriver(Driver):
    _job: Job

    def __post_init__(self) -> None:
        super().__post_init__()
        self._state = JobState(self.tracker, self._job, self.devices[0])

    @property
    def _is_sharded(self) -> bool:
        return self.options.sharded and not current.has_whole_batch

    def __call__(self, request: Request) -> Any:
        if self._is_sharded:
            feed.warn_of_shared_noise()
        self.tracker.refresh()
        mode = self.tracker.mode(torch.is_grad_enabled())
        if self.tracker.wants_audit(mode):
            self._state.check_drift()
            _warn_of_synchronised_metrics(self.notices)
        done, graphs = self._run(request, mode)
        try:
            return self.conclude(done)
        finally:
            self._state.follow(graphs.leader, everything=graphs.has_idle)

    def agree_on_loss(self, gradient: Tensor) -> None:
        with self._job.linked(self.devices[0]) as link:
            _refuse_other_losses(link, link.share("a check of the loss", fingerprint([gradient])), [gradient])

    def _run(self, request: Request, mode: Hashable) -> tuple[Pass, "_JobGraphs"]:
        job, program, modes = self._job, self.program(request), Modes.current()
        template, arguments = trees.extract((request.args, request.kwargs))
        findings: list[check.Finding] = []

        def metadata(spec: Any) -> _Metadata:
            state = fingerprint([], [repr((mode, [tensor.numel() for tensor in program.trainable]))])
            given = fingerprint(arguments, template.objects())
            return _Metadata(state, given, feed.batch_hash, call.rng_seeds, link.dumps(spec), findings)

        def prepare() -> forward.Task:
            if failure is not None:
                raise failure
            if number := self.check_number(mode, plan):
                is_prober = job.rank == (0 if self._is_sharded else job.size - 1)
                probes = check.Probes()
                if batch is not None:
                    with modes.applied():
                        probes = check.choose_probes(
                            batch, plan.sizes, number, repeats=not self._is_sharded, mixes=is_prober
                        )
                findings.extend(check.run(link, call, program, probes, plan.sizes[0]))
            own = [shard for shard in shards if shard.position % job.size == job.rank]
            return self.task(program, plan, own)._replace(metadata=metadata)

        batch, plan, shards, failure = None, ShardPlan(0, job.size), list[ShardInput](), None
        try:
            batch, plan, shards = self._cut(request, arguments)
        except Exception as error:  # It is raised in step with the other ranks, which may not have it.
            failure = error
        call = self.describe(modes, mode, plan, program, None)
        if not call.ordered:  # Each rank keeps its own attributes, and so its own rows of them.
            call = call._replace(row_state=frozenset())
        call = call._replace(refuse_collectives=call.ordered or plan.count < job.size)
        with job.linked(self.devices[0]) as link:
            try:
                outcome = forward.run(link, call, prepare)
            except Exception:
                if link.verdict is not None:  # Each rank may have got to another layer, and counted its batch.
                    with suppress(TorchrelayError):
                        self._state.follow(0, everything=True)
                raise
            everyones: list[_Metadata] = [report.metadata for report in outcome.reports]
            self._check_call(link, everyones, arguments)
        if not outcome.shards:
            raise TorchrelayError("No rank was given any rows. Skip empty batches.")
        active = [rank for rank, report in enumerate(outcome.reports) if report.shards]
        if len(active) < job.size and outcome.shards[0].report.restructured:
            warn(
                "forward added an attribute or changed a list, dict or object in the module, in a call that left some "
                "ranks without rows, and those may have missed it. Keep such state in a buffer, or drop tiny batches."
            )
        drawn = {name for shard in outcome.shards for name in shard.report.drawn} if call.ordered else ()
        if odd := [name for name in drawn if len({getattr(theirs.rng_seeds, name) for theirs in everyones}) > 1]:
            self.notices.once(
                f"The ranks' {odd[0]} generators have drifted apart, so forward's random numbers depend on the number "
                "of ranks. Seed all ranks alike, and draw nothing on one rank alone."
            )
        if job.rank not in active:
            outcome.spec = pickle.loads(everyones[active[0]].spec)
        graphs = _JobGraphs(self._state, outcome.graph, active[0], len(active) < job.size)
        return Pass(call, mode, outcome, graphs, shards, [f for theirs in everyones for f in theirs.findings]), graphs

    def _cut(self, request: Request, arguments: list[Tensor]) -> tuple[Batch | None, ShardPlan, list[ShardInput]]:
        """This rank's arguments, the whole batch's plan, and the shards that the arguments make."""
        job, size = self._job, self.options.micro_batch_size
        if not self._is_sharded:
            batch = self.split(request.args, request.kwargs)
            plan = self.plan(batch.rows, job.size)
            return batch, plan, batch.shards(plan.sizes)
        if feed.plan is None:
            raise UsageError(
                "This module has sharded=True, so each rank must pass only its own rows, but no batch has come from "
                "torchrelay.shard(loader). Loop over shard(loader), or leave sharded=True out."
            )
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments):
            raise UsageError(
                "An argument of a module with sharded=True needs a gradient, and would get it for this rank's rows "
                "only. Move the trainable layers that feed the module inside it, or leave sharded=True out."
            )
        if feed.plan.micro_batch_size != size:
            raise UsageError(
                f"This module has micro_batch_size={size}, but shard has dealt the rows out for "
                f"micro_batch_size={feed.plan.micro_batch_size}. Tell it of the module: shard(loader, model)."
            )
        if feed.is_empty(arguments) or not (batch := self.split(request.args, request.kwargs)).rows:
            return None, feed.plan, []
        if size is not None and batch.rows != feed.rows:
            raise MismatchError(
                f"shard gave this rank {feed.rows} rows, but the module was passed {batch.rows}. With "
                "micro_batch_size, change the number of rows in the dataset or in forward, or leave sharded=True out."
            )
        sizes = [batch.rows] if size is None else list(map(len, feed.plan.rows_of(job.rank)))
        return batch, feed.plan, batch.shards(sizes, range(job.rank, job.rank + len(sizes) * job.size, job.size))

    def _check_call(self, link: Link, everyones: list[_Metadata], arguments: list[Tensor]) -> None:
        if len({theirs.state for theirs in everyones}) > 1:
            raise MismatchError(
                "The ranks disagree on train and eval modes, on whether gradients are enabled, or on which parameters "
                "are trainable. Make the same changes on every rank."
            )
        fingerprints = [theirs.arguments for theirs in everyones]
        if self._is_sharded:
            hashes = [theirs.batch_hash for theirs in everyones]
            feed.check(link, hashes, arguments, all_same=len(set(fingerprints)) == 1)
        elif found := first_mismatch(link, fingerprints, list(arguments), ACTIVATION_TOLERANCE)[0]:
            remedy = (
                "The batches come from shard(loader), so pass sharded=True to parallelize."
                if feed.plan is not None
                else "Give every rank the same whole batch (no DistributedSampler, no seed that depends on the rank, "
                "and one seed for layers outside the module), or use sharded=True with torchrelay.shard(loader)."
            )
            if "transformers.trainer" in sys.modules:
                remedy += " With transformers' Trainer, write: from torchrelay.integrations.transformers import Trainer"
            raise MismatchError(f"Rank {found[0]} passed a different batch than rank 0. {remedy}")


@dataclass
class _JobGraphs:
    state: JobState
    graph: ReplicaGraph
    leader: int  # the first rank that has rows
    has_idle: bool

    def backward(self, options: backward.BackwardOptions, grad_outputs: ByShard) -> Gradients:
        everyones = [gradient for own in grad_outputs.values() for gradient in own]
        own = [grad_outputs[shard.index] for shard in self.graph.shards]
        with self.state.job.linked(self.state.device) as link:
            outcome = backward.run(link, options, self.graph, own, lambda: fingerprint(everyones))
            _refuse_other_losses(link, [report.metadata for report in outcome.reports], everyones)
        if self.has_idle:  # Activation checkpointing runs layers again, and batch norm counts that too.
            self.state.follow(self.leader, everything=True)
        return Gradients.of(outcome, replace(self, graph=outcome.graph))


def _refuse_other_losses(link: Link, fingerprints: list[Fingerprint], grad_outputs: Tensors) -> None:
    if found := first_mismatch(link, fingerprints, grad_outputs, ACTIVATION_TOLERANCE)[0]:
        raise MismatchError(
            f"Rank {found[0]} computed a different loss than rank 0 from the same output. Every rank must use the "
            "whole batch's labels (torchrelay.gather(labels) after shard), and the same weights and seed in any "
            "layers that follow the module."
        )


def _warn_of_synchronised_metrics(notices: Notices) -> None:
    """torchmetrics adds up the ranks' states whenever there is a process group, but here each has seen every row."""
    if (metrics := sys.modules.get("torchmetrics")) and notices.is_first_time("metrics"):
        found = (item for item in gc.get_objects() if issubclass(type(item), metrics.Metric))
        found = (item for item in found if "lightning" not in type(item).__module__)  # Its own are never summed.
        if metric := next((type(item).__name__ for item in found if getattr(item, "sync_on_compute", False)), None):
            warn(
                f"Every rank gets the whole batch's outputs, so a torchmetrics {metric} that is updated with them "
                "counts each sample once for every rank when it synchronises. Build it with sync_on_compute=False."
            )
