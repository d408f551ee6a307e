"""A job's driver for a module whose weights FSDP2 holds. To the passes, the gathered weights are the trainable ones."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrelay._errors import MismatchError, TorchrelayError
from torchrelay._torch import private
from torchrelay.parallel.autograd import ByShard, EagerGradients, Gradients, ParallelGraph, ReplicaGraphs
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.driver import Cut, Pass, Request, Step
from torchrelay.parallel.fsdp import refusals
from torchrelay.parallel.fsdp.weights import ShardedWeights
from torchrelay.parallel.replica.backward import BackwardOptions
from torchrelay.parallel.replica.forward import Outcome
from torchrelay.parallel.replica.graph import Call
from torchrelay.parallel.torchrun.agreement import fingerprint
from torchrelay.parallel.torchrun.driver import JobDriver
from torchrelay.parallel.torchrun.group import Job


class _ServedJob:
    """A job whose links also carry the requests of `service.py`."""

    def __init__(self, job: Job, weights: ShardedWeights) -> None:
        self._job, self._weights = job, weights

    def __getattr__(self, name: str) -> Any:
        return getattr(self._job, name)

    @contextmanager
    def linked(self, device: torch.device) -> Iterator[Link]:
        with self._job.linked(device) as link, self._weights.served(link):
            yield link


def lone_job() -> Job:
    """A lone rank takes the same way as many do, so that it has their bits under mixed precision too."""
    return _job_of(torch.distributed.group.WORLD)


@functools.lru_cache(maxsize=1)
def _job_of(world: object) -> Job:
    return Job(own_gpu=None)


@dataclass(eq=False, repr=False)
class ShardedDriver(JobDriver):
    _weights: ShardedWeights

    def __post_init__(self) -> None:
        job: Any = _ServedJob(self._job, self._weights)
        self._job = job
        super().__post_init__()

    def _begin(self, request: Request, cut: Cut) -> Step:
        weights = self._weights
        weights.reshard()
        forms = [(tuple(p.shape), p.dtype, p.requires_grad) for p in weights.module.parameters()]
        with self._job.linked(self.devices[0]) as link:
            if len(set(link.share("the start of a call under FSDP2", fingerprint([], [repr(forms)])))) > 1:
                raise MismatchError(
                    "The ranks disagree on the module's parameters, or on which of them are trainable. Build the same "
                    "model on every rank, and make the same changes to it."
                )
            if not weights.homes:
                weights.prepare(link)
        for weight in weights.all:
            weight.gathered.requires_grad_(weight.sharded.requires_grad)
        return super()._begin(request, cut)

    def _describe(self, step: Step) -> Call:
        call = super()._describe(step)
        hooked = call.modes.grad and bool(private.gradient_hook_tables([w.sharded for w in self._weights.all]))
        return call._replace(hooked=call.hooked or hooked, may_communicate=False)

    def _forward(self, step: Step, outcome: Outcome) -> Pass:
        self._weights.unaudited = set(range(len(self._weights.units)) if outcome.graph.call.audit else ())
        try:
            return super()._forward(step, outcome)
        finally:
            self._weights.unaudited = set()

    def _repeat_where_idle(self, step: Step, outcome: Outcome) -> None:
        with self._job.linked(self.devices[0]) as link:
            link.run("the end of a repeated shard", functools.partial(super()._repeat_where_idle, step, outcome))

    def _graph(self, step: Step, outcome: Outcome, graphs: ReplicaGraphs) -> ParallelGraph:
        graph, homes = super()._graph(step, outcome, graphs), self._weights.homes
        for key, leaf in graph.shared.items():
            if (home := homes.get(id(leaf))) and home.weight:
                graph.shared[key] = home.weight.sharded
        if not isinstance(graph.replicas, EagerGradients):
            sharded = [weight.sharded for weight in self._weights.all]
            graph.replicas = _Graphs(graph.replicas, sharded, private.versions(sharded))
        return graph


@dataclass
class _Graphs:
    """Backward gathers the weights again, so autograd itself cannot notice that they have changed."""

    inner: ReplicaGraphs
    weights: list[Tensor]
    versions: list[int]

    def backward(self, options: BackwardOptions, grad_outputs: ByShard) -> Gradients:
        with torch.set_grad_enabled(options.modes.grad):
            refusals.second_derivative()
        if private.versions(self.weights) != self.versions:
            raise TorchrelayError(
                "A sharded parameter was modified by an inplace operation between the forward and the backward pass. "
                "Change it after the backward pass."
            )
        return self.inner.backward(options, grad_outputs)
