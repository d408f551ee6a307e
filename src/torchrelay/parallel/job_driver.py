"""Runs a module's passes on the ranks of a job. Every rank is a caller, and gets the whole batch's results."""

import pickle
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._errors import TorchrelayError
from torchrelay._torch import trees
from torchrelay.data.sharding import feed
from torchrelay.parallel import backward_pass, forward_pass
from torchrelay.parallel.agreement import ACTIVATION_TOLERANCE, Fingerprint, dissent, fingerprint
from torchrelay.parallel.backward_pass import LocalGraph, Order
from torchrelay.parallel.context import turn
from torchrelay.parallel.driver import Driver, Pass
from torchrelay.parallel.forward_pass import Task
from torchrelay.parallel.job import Job
from torchrelay.parallel.job_state import JobState
from torchrelay.parallel.link import Link
from torchrelay.parallel.settings import Modes
from torchrelay.parallel.split import Shard, Splitter
from torchrelay.parallel.survey import Survey
from torchrelay.parallel.transport import Tensors


class _Remark(NamedTuple):
    state: Fingerprint  # the modes, and which tensors are trainable
    arguments: Fingerprint
    tensor_count: int
    order: int | None  # of the samples in the batch that `shard` gave last
    spec: bytes


class JobDriver(Driver):
    def __init__(
        self,
        survey: Survey,
        forward: Callable[..., Any],
        split: Splitter,
        job: Job,
        device: torch.device,
        sharded: bool,
    ) -> None:
        super().__init__(survey)
        self.devices = (device,)
        self._forward = forward
        self._split = split
        self._job = job
        self._sharded = sharded
        self._state = JobState(survey, job, device)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with turn:
            if self._sharded:
                feed.warn_of_shared_noise()
            self.survey.refresh()
            mode = self.survey.mode(torch.is_grad_enabled())
            if self.survey.wants_audit(mode):
                self._state.check_drift()
            done, parts = self._run(args, kwargs, mode)
            output = self.conclude(done, mode)
            self._state.follow(parts.leader, everything=parts.has_idle)
            return output

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Any) -> tuple[Pass, "_Parts"]:
        survey, job, trainable = self.survey, self._job, self.survey.trainable()
        call = self.describe_call(Modes.current(), trainable, None, audit=survey.wants_audit(mode))
        template, arguments = trees.extract((args, kwargs))
        shards: list[Shard | None] = []

        def remark(spec: Any) -> _Remark:
            state = fingerprint([], [repr((mode, [tensor.numel() for tensor in trainable]))])
            count = len(own.tensors) if (own := shards[job.rank]) else 0
            return _Remark(state, fingerprint(arguments, template.objects()), count, feed.order, link.dumps(spec))

        def prepare() -> Task:
            with call.modes.applied():
                shards.extend(self._shards(args, kwargs, arguments))
            return Task(self._forward, survey.combine, survey.watch, trainable, shards[job.rank], remark)

        with job.linked(self._state.device) as link:
            try:
                outcome = forward_pass.run(link, call, prepare)
            except Exception:
                if link.verdict is not None:  # Each rank may have got to another layer, and counted its batch.
                    with suppress(TorchrelayError):
                        self._state.follow(0, everything=True)
                raise
            remarks: list[_Remark] = [report.remark for report in outcome.reports]
            self._check_call(link, remarks, arguments)
        active = [rank for rank, report in enumerate(outcome.reports) if report.pieces is not None]
        if not active:
            raise TorchrelayError("No rank was given any rows. Skip empty batches.")
        if len(active) < job.size and outcome.reports[active[0]].restructured:
            warnings.warn(
                "forward added an attribute or changed a list, dict or object in the module, in a call that left some "
                "ranks without rows, and those may have missed it. Keep such state in a buffer, or drop tiny batches.",
                stacklevel=1,
            )
        if outcome.graph.idle:
            outcome.spec = pickle.loads(remarks[active[0]].spec)
        inputs: list[Tensors] = [
            list(shard.tensors) if shard else [None] * theirs.tensor_count
            for shard, theirs in zip(shards, remarks, strict=True)
        ]
        parts = _Parts(self._state, outcome.graph, active[0], len(active) < job.size)
        return Pass(outcome, job.rank, parts, inputs, trainable), parts

    def _shards(self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: list[Tensor]) -> list[Shard | None]:
        job = self._job
        if not self._sharded:
            return self._split(args, kwargs).shards(job.size)
        if feed.order is None:
            raise TorchrelayError(
                "This module has sharded=True, so each rank must pass only its own rows, but no batch has come from "
                "torchrelay.shard(loader). Loop over shard(loader), or leave sharded=True out."
            )
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments):
            raise TorchrelayError(
                "An argument of a module with sharded=True needs a gradient, and would get it for this rank's rows "
                "only. Move the trainable layers that feed the module inside it, or leave sharded=True out."
            )
        shards: list[Shard | None] = [None] * job.size
        if not feed.is_empty(arguments) and (batch := self._split(args, kwargs)).rows:
            shards[job.rank] = batch.shards(1)[0]
        return shards

    def _check_call(self, link: Link, remarks: list[_Remark], arguments: list[Tensor]) -> None:
        if len({remark.state for remark in remarks}) > 1:
            raise TorchrelayError(
                "The ranks disagree on train and eval modes, on whether gradients are enabled, or on which parameters "
                "are trainable. Make the same changes on every rank."
            )
        fingerprints = [remark.arguments for remark in remarks]
        if self._sharded:
            feed.check(link, [remark.order for remark in remarks], arguments, all_same=len(set(fingerprints)) == 1)
        elif found := dissent(link, fingerprints, list(arguments), ACTIVATION_TOLERANCE)[0]:
            remedy = (
                "The batches come from shard(loader), so pass sharded=True to parallelize."
                if feed.order is not None
                else "Give every rank the same whole batch (no DistributedSampler, no seed that depends on the rank, "
                "and one seed for layers outside the module), or use sharded=True with torchrelay.shard(loader)."
            )
            raise TorchrelayError(f"Rank {found[0]} passed a different batch than rank 0. {remedy}")


@dataclass
class _Parts:
    state: JobState
    graph: LocalGraph
    leader: int  # the first rank that has rows
    has_idle: bool

    def backward(self, order: Order, seeds: list[Tensors]) -> tuple[backward_pass.Outcome, "_Parts"]:
        everyones = [seed for own in seeds for seed in own]
        with self.state.job.linked(self.state.device) as link:
            outcome = backward_pass.run(link, order, self.graph, seeds[link.rank], lambda: fingerprint(everyones))
            link.gradients = None
            found, _ = dissent(link, [report.remark for report in outcome.reports], everyones, ACTIVATION_TOLERANCE)
        if found is not None:
            raise TorchrelayError(
                f"Rank {found[0]} computed a different loss than rank 0 from the same output. Every rank must use the "
                "whole batch's labels (torchrelay.gather(labels) after shard), and the same weights and seed in any "
                "layers that follow the module."
            )
        if self.has_idle:  # Activation checkpointing runs layers again, and batch norm counts that too.
            self.state.follow(self.leader, everything=True)
        return outcome, replace(self, graph=outcome.graph)
