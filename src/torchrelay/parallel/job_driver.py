"""Runs a module's passes on the ranks of a job. Every rank is a caller, and gets the whole batch's results."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay.parallel import backward_pass, forward_pass, trees
from torchrelay.parallel.agreement import Fingerprint, dissent, fingerprint
from torchrelay.parallel.backward_pass import LocalGraph, Order
from torchrelay.parallel.driver import Driver, Pass
from torchrelay.parallel.forward_pass import Outcome, Task
from torchrelay.parallel.job import Job, fetch, overwrite
from torchrelay.parallel.link import Link
from torchrelay.parallel.pickling import is_mirrorable
from torchrelay.parallel.settings import Modes
from torchrelay.parallel.sharding import feed
from torchrelay.parallel.split import Shard, Splitter
from torchrelay.parallel.survey import Survey
from torchrelay.parallel.transport import Tensors
from torchrelay.parallel.watch import Slot, is_simple

# How far ranks may differ, as powers of the dtype's epsilon. Weights come from the very same gradients. Arguments and
# gradients may have passed through layers outside the module, where rounding has had room to grow.
_WEIGHTS = 0.85
_ACTIVATIONS = 0.5


class _Remark(NamedTuple):
    state: Fingerprint  # the modes, and which tensors are trainable
    arguments: Fingerprint
    tensor_count: int
    order: int | None  # of the samples in the batch that `shard` gave last
    skeleton: bytes


def adopt_weights(job: Job, module: nn.Module, device: torch.device) -> None:
    named = {n: t for n, t in (*module.named_parameters(), *module.named_buffers()) if not nn.parameter.is_lazy(t)}
    named = {name: tensor for name, tensor in named.items() if is_mirrorable(tensor)}
    forms = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in named.items()]
    with job.linked(device) as link:
        everyones = link.share("parallelize", forms)
        for rank, theirs in enumerate(everyones):
            if odd := sorted(map(str, set(theirs) ^ set(everyones[0]))):
                raise TorchrelayError(f"Rank {rank} built another model than rank 0: only one of them has {odd[0]}.")
        overwrite(list(named.values()), fetch(link, "the adoption of rank 0's weights", list(named.values()))[1])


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

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        survey, job, modes = self.survey, self._job, Modes.current()
        hollow, arguments = trees.extract((args, kwargs))
        shards: list[Shard | None] = []
        failure = None
        try:
            shards = self._shards(args, kwargs, arguments)
        except TorchrelayError as error:
            failure = error  # Raised at the first meeting, since it may be this rank's alone.

        with job.linked(self.devices[0]) as link:
            survey.refresh()
            mode, trainable = survey.mode(modes.grad), survey.trainable()
            call = self.describe_call(modes, trainable, None, audit=survey.wants_audit(mode))
            if call.audit:
                self._check_drift(link)
                link.meetings = 0

            def remark(skeleton: Any) -> _Remark:
                state = fingerprint([], [repr((mode, [tensor.numel() for tensor in trainable]))])
                own = shards[job.rank]
                count = len(own.tensors) if own else 0
                return _Remark(state, fingerprint(arguments, hollow.objects()), count, feed.order, link.dumps(skeleton))

            def prepare() -> Task:
                if failure is not None:
                    raise failure
                return Task(self._forward, survey.combine, survey.watch, trainable, shards[job.rank], remark)

            outcome = forward_pass.run(link, call, prepare)
            remarks: list[_Remark] = [report.remark for report in outcome.reports]
            self._check_call(link, remarks, arguments)
            leader = next((rank for rank, report in enumerate(outcome.reports) if report.pieces is not None), None)
            if leader is None:
                raise TorchrelayError("No rank was given any rows. Skip empty batches.")
            if outcome.graph.idle:
                outcome.skeleton = pickle.loads(remarks[leader].skeleton)
        inputs: list[Tensors] = [
            list(shard.tensors) if shard else [None] * remark.tensor_count
            for shard, remark in zip(shards, remarks, strict=True)
        ]
        output = self.conclude(
            Pass(outcome, job.rank, _Parts(job, self.devices[0], outcome.graph), inputs, trainable), mode
        )
        self._follow(leader, outcome)
        return output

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

    def _check_drift(self, link: Link) -> None:
        slots = [slot for slot in self.survey.watch.tensors if slot.table != "__dict__"]
        tensors: list[Tensor] = [self.survey.watch.tensors[slot] for slot in slots]
        fingerprints = link.share("a check of the weights", fingerprint(tensors))
        found, reference = dissent(link, fingerprints, list(tensors), exponent=_WEIGHTS)
        if found is not None:
            name = "their shapes" if found[1] is None else repr(str(slots[found[1]]))
            raise TorchrelayError(
                f"The weights of rank {found[0]} have drifted apart from those of rank 0, in {name}. Every rank must "
                "take the same optimizer steps and load the same checkpoints: look for code that depends on the rank."
            )
        overwrite(tensors, reference)

    def _check_call(self, link: Link, remarks: list[_Remark], arguments: list[Tensor]) -> None:
        if len({remark.state for remark in remarks}) > 1:
            raise TorchrelayError(
                "The ranks disagree on train and eval modes, on whether gradients are enabled, or on which parameters "
                "are trainable. Make the same changes on every rank."
            )
        fingerprints = [remark.arguments for remark in remarks]
        if self._sharded:
            feed.check(link, [remark.order for remark in remarks], arguments, all_same=len(set(fingerprints)) == 1)
        elif found := dissent(link, fingerprints, list(arguments), exponent=_ACTIVATIONS)[0]:
            remedy = (
                "The batches come from shard(loader), so pass sharded=True to parallelize."
                if feed.order is not None
                else "Give every rank the same whole batch (no DistributedSampler, no seed that depends on the rank, "
                "and one seed for layers outside the module), or use sharded=True with torchrelay.shard(loader)."
            )
            raise TorchrelayError(f"Rank {found[0]} passed a different batch than rank 0. {remedy}")

    def _follow(self, leader: int, outcome: Outcome) -> None:
        """Give the leader's state to ranks that had no rows, and its buffers to ranks that wrote other values."""
        survey, watch = self.survey, self.survey.watch
        slots = {slot for slot in survey.disputed if slot.table != "__dict__"}
        if any(report.pieces is None for report in outcome.reports):
            slots |= (survey.written - survey.disputed) | {s for s in watch.tensors if s.table == "_buffers"}
        if not slots:
            return
        with self._job.linked(self.devices[0]) as link:
            state = {slot: watch.get(slot) for slot in sorted(slots) if is_simple(watch.get(slot))}
            hollow, tensors = trees.extract(list(state.values()))
            (order, hollow), received = fetch(link, "a state update", list(tensors), leader, (list(state), hollow))
            if link.rank != leader:
                for slot, value in zip(order, hollow.fill(received), strict=True):
                    self._set(slot, value)

    def _set(self, slot: Slot, value: Any) -> None:
        old = self.survey.watch.get(slot)
        if not isinstance(value, Tensor):
            self.survey.watch.put(slot, value)
        elif isinstance(old, Tensor) and old.is_leaf and (old.shape, old.dtype) == (value.shape, value.dtype):
            overwrite([old], [value])
        elif slot.table != "__dict__" or old is None or old.is_leaf:
            self.survey.watch.put(slot, value.clone())


@dataclass
class _Parts:
    job: Job
    device: torch.device
    graph: LocalGraph

    def backward(self, order: Order, seeds: list[Tensors]) -> tuple[backward_pass.Outcome, "_Parts"]:
        everyones = [seed for own in seeds for seed in own]
        with self.job.linked(self.device) as link:
            outcome = backward_pass.run(link, order, self.graph, seeds[link.rank], lambda: fingerprint(everyones))
            link.gradients = None
            found, _ = dissent(link, [report.remark for report in outcome.reports], everyones, exponent=_ACTIVATIONS)
        if found is not None:
            raise TorchrelayError(
                f"Rank {found[0]} computed a different loss than rank 0 from the same output. Every rank must use the "
                "whole batch's labels (torchrelay.gather(labels) after shard), and the same weights and seed in any "
                "layers that follow the module."
            )
        return outcome, _Parts(self.job, self.device, outcome.graph)
