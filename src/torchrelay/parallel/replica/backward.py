"""One replica's backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private, rng
from torchrelay._torch.module_state import gradients_set_aside, take_gradient
from torchrelay.parallel.batch.combine import void
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.packing import PackedTensors, regrouped
from torchrelay.parallel.comm.sums import GradientSum, Key
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.context import current
from torchrelay.parallel.replica.graph import ReplicaGraph, ShardGraph
from torchrelay.parallel.replica.modes import Modes, limited_threads
from torchrelay.parallel.replica.scheduler import Scheduler, ShardJob
from torchrelay.parallel.replica.walk import walk
from torchrelay.parallel.turns import interruptible


class BackwardOptions(NamedTuple):
    """What is the same for all replicas in one backward pass."""

    wanted: list[Key]
    accumulate: bool  # `.backward()` as opposed to `autograd.grad`. Reentrant checkpointing allows only that.
    keep_graph: bool
    modes: Modes  # With gradients enabled, the pass makes a graph of its own.
    rng_seeds: rng.Seeds
    watched: frozenset[int] = frozenset()  # the outputs whose gradients the user looks at


class ShardReport(NamedTuple):
    position: int
    inputs: int  # how many gradients it has for inputs
    differentiable: tuple[bool, ...]  # for the wanted keys, and then for the inputs
    drawn: frozenset[str]


class Report(NamedTuple):
    packed: PackedTensors
    shards: list[ShardReport]
    metadata: Any


@dataclass
class Outcome:
    graph: ReplicaGraph  # from the inputs and the outputs' gradients to the gradients, if the pass made a graph
    reports: list[Report] = field(default_factory=list)
    totals: dict[Key, Tensor] = field(default_factory=dict)  # for callers only, as is the next
    input_grads: dict[int, Tensors] = field(default_factory=dict)  # by shard


def run(
    link: Link,
    options: BackwardOptions,
    graph: ReplicaGraph,
    grad_outputs: Sequence[Tensors],
    metadata: Callable[[], Any] = lambda: None,
) -> Outcome:
    """Go back from the outputs of this replica's shards, given the gradients of each shard's."""
    transport, call = link.transport, graph.call
    outcome = Outcome(replace(graph, shards=[], runner=None))
    layout = graph.sum_layout(options.wanted, [s.index for s in graph.shards], is_steady=not graph.has_collectives)
    link.gradients = total = transport.gradient_sum(layout)
    link.idle = not graph.shards
    own: dict[int, Tensors] = {}

    def work() -> Report:
        reports = _Pass(link, options, graph, total, outcome.graph, own).run(grad_outputs) if graph.shards else []
        packed = transport.pack([g for gradients in own.values() for g in gradients] if transport.sends_results else [])
        return Report(packed, reports, metadata())

    with limited_threads(call.threads):
        outcome.reports = link.run("the end of a backward pass", work)
    with link.committed():
        outcome.totals = total.totals()
        everyones = transport.gather([report.packed for report in outcome.reports])
    link.gradients = None
    for rank, (report, tensors) in enumerate(zip(outcome.reports, everyones, strict=True)):
        if transport.is_caller and rank != link.rank:
            groups = regrouped(tensors, [shard.inputs for shard in report.shards])
            outcome.input_grads |= {shard.position: group for shard, group in zip(report.shards, groups, strict=True)}
    outcome.input_grads |= own
    return outcome


@contextmanager
def collecting(leaves: dict[Key, Tensor], total: GradientSum, *, streaming: bool, node_hooks: bool) -> Iterator[None]:
    """Have the leaves' gradients go to `total`. Their `.grad` and hooks are for the whole batch's, later."""

    def hand_over(key: Key, leaf: Tensor) -> None:
        if (gradient := take_gradient(leaf)) is not None:
            assert current.shard is not None
            total.add(key, gradient, current.shard.index)

    tensors, takers = list(leaves.values()), [partial(hand_over, key) for key in leaves if streaming]
    with _requiring_grad(tensors, True), gradients_set_aside(tensors, takers, node_hooks=node_hooks):
        yield


def end_shard(leaves: dict[Key, Tensor], total: GradientSum, index: int) -> None:
    """Inside `collecting`, after a shard's backward pass: hand over the gradients that have stayed in `.grad`."""
    for key, leaf in leaves.items():
        if leaf.grad is not None:
            total.add(key, take_gradient(leaf), index)  # type: ignore[arg-type]
    total.end_shard()


@contextmanager
def _requiring_grad(leaves: list[Tensor], flag: bool) -> Iterator[None]:
    """As the leaves were in the forward pass."""
    changed = [leaf for leaf in leaves if leaf.requires_grad != flag]
    try:
        for leaf in changed:
            leaf.requires_grad_(flag)
        yield
    finally:
        for leaf in changed:
            leaf.requires_grad_(not flag)


@dataclass
class _Pass:
    link: Link
    options: BackwardOptions
    graph: ReplicaGraph
    total: GradientSum
    made: ReplicaGraph
    input_grads: dict[int, Tensors]

    def run(self, grad_outputs: Sequence[Tensors]) -> list[ShardReport]:
        graph, options = self.graph, self.options
        self._leaves = {key: graph.shared[key] for key in options.wanted if key in graph.shared}
        self._reports: list[ShardReport] = []
        scheduler = Scheduler(self.link, graph, self.link.end_round)
        jobs = [self._job(scheduler, shard, own) for shard, own in zip(graph.shards, grad_outputs, strict=True)]
        # Activation checkpointing runs layers again, which must not move the averaged statistics by one shard's.
        statistics = [tensor.clone() for tensor in graph.statistics]
        streaming = options.accumulate and self.total.streaming
        try:
            with (
                _requiring_grad(graph.frozen, False),
                collecting(self._leaves, self.total, streaming=streaming, node_hooks=graph.call.probe is not None),
            ):
                scheduler.run(jobs)
            if graph.runner is not None:
                graph.runner.refuse_other_outputs()
        finally:
            private.copy_each([tensor.data for tensor in graph.statistics], statistics)
        return self._reports

    def _job(self, scheduler: Scheduler, shard: ShardGraph, grad_outputs: Tensors) -> ShardJob:
        def work(job: ShardJob) -> None:
            if shard.outputs is not None:
                self._differentiate(scheduler, job, shard, grad_outputs)
            else:
                self._differentiate(scheduler, job, self.graph.runner.recompute(scheduler, job), grad_outputs)

        if shard.outputs is None:
            assert self.graph.isolation is not None
            return ShardJob(shard.index, shard.rows, work, self.graph.isolation.fork)
        state = shard.state
        return ShardJob(shard.index, shard.rows, work, state and (lambda: state))

    def _differentiate(self, scheduler: Scheduler, job: ShardJob, shard: ShardGraph, grad_outputs: Tensors) -> None:
        options, call, device = self.options, self.graph.call, self.link.transport.device
        made = ShardGraph(shard.index, shard.rows, outputs=[], state=shard.state)
        # A worker gets dense copies, and kernels round by the layout.
        if call.ordered and self.link.transport.is_caller:
            grad_outputs = [
                g if g is None else g.detach().clone().requires_grad_(g.requires_grad) for g in grad_outputs
            ]
        if options.modes.grad:
            grad_outputs = [g if g is None else g.detach().requires_grad_(g.requires_grad) for g in grad_outputs]
            made.inputs = shard.inputs + [g if g is not None and g.requires_grad else None for g in grad_outputs]
        with ExitStack() as stack:
            stream = "backward", shard.index if call.probe is None else call.probe
            drawn = stack.enter_context(rng.own_streams(options.rng_seeds, stream, device))
            stack.enter_context(scheduler.running(job, in_backward=True))
            stack.enter_context(options.modes.applied())
            stack.enter_context(interruptible())
            gradients = self._gradients(shard, self._roots(shard, grad_outputs))
        end_shard(self._leaves, self.total, shard.index)
        if options.modes.grad:
            made.outputs = list(gradients)
        self.made.shards.append(made)
        if not options.keep_graph:  # A loss that is kept keeps this graph, if other outputs went unused.
            shard.outputs = [_edge(output) for output in shard.outputs or ()]
        own = self.input_grads[shard.index] = [g if g is None else g.detach() for g in gradients[len(options.wanted) :]]
        differentiable = tuple(isinstance(output, Tensor) and output.requires_grad for output in made.outputs or ())
        self._reports.append(ShardReport(shard.index, len(own), differentiable, frozenset(drawn)))

    def _roots(self, shard: ShardGraph, grad_outputs: Tensors) -> list[tuple[Any, Tensor]]:
        outputs = shard.outputs or []
        roots = [
            (output, gradient)
            for output, gradient in zip(outputs, grad_outputs, strict=True)
            if gradient is not None
            and (isinstance(output, GradientEdge) or (output is not None and output.requires_grad))
        ]
        for watched in (outputs[position] for position in self.options.watched if position < len(outputs)):
            node = getattr(watched, "grad_fn", None)
            if node in walk([root for root, _ in roots if isinstance(root, Tensor) and root.grad_fn is not node]).nodes:
                raise TorchrelayError(
                    "An output with a hook or retain_grad() is one from which forward computed another, and would "
                    "miss the gradient that comes through that one. Parallelize the parts before and after it apart."
                )
        if roots or not self.graph.has_collectives:
            return roots
        with torch.enable_grad():  # The loss has none of this shard's rows, but they are in the batch statistics.
            voids = [void(output) for output in outputs if isinstance(output, Tensor) and output.requires_grad]
        return [(root, torch.zeros_like(root)) for root in voids]

    def _gradients(self, shard: ShardGraph, roots: list[tuple[Any, Tensor]]) -> Tensors:
        """Of the wanted keys, unless those went to the total as they came, and then of the shard's inputs."""
        options = self.options
        inputs = [*map(self._leaves.get, options.wanted), *shard.inputs]
        leaves = [leaf for leaf in inputs if leaf is not None]
        if not (roots and leaves):
            return [None] * len(inputs)
        outputs, grad_outputs = zip(*roots, strict=True)
        if options.accumulate:
            torch.autograd.backward(outputs, grad_outputs, options.keep_graph)
            return [
                *[None] * len(options.wanted),
                *(leaf if leaf is None else take_gradient(leaf) for leaf in shard.inputs),
            ]
        found = iter(
            torch.autograd.grad(
                outputs, leaves, grad_outputs, options.keep_graph, options.modes.grad, allow_unused=True
            )
        )
        gradients = [leaf if leaf is None else next(found) for leaf in inputs]
        with torch.no_grad():
            for key, gradient in zip(options.wanted, gradients, strict=False):
                if gradient is not None:
                    self.total.add(key, gradient.detach(), shard.index)
        return gradients


def _edge(output: Tensor | GradientEdge | None) -> GradientEdge | None:
    """Its place in the graph, which needs no values."""
    if not isinstance(output, Tensor):
        return output
    return get_gradient_edge(output) if output.requires_grad else None
