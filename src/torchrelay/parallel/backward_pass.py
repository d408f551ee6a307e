"""One replica's backward pass. The caller, the workers and the ranks of a job all run this same code."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torchrelay.parallel import tracing
from torchrelay.parallel.combine import void
from torchrelay.parallel.cores import limited_threads
from torchrelay.parallel.layers import as_replica
from torchrelay.parallel.leaves import borrowed, take_gradient
from torchrelay.parallel.link import Link
from torchrelay.parallel.packing import Parcel
from torchrelay.parallel.settings import Modes
from torchrelay.parallel.transport import GradientSum, Tensors
from torchrelay.parallel.watch import Slot

# A tensor that all replicas share: a position among the trainable ones, or the slot of a computed attribute.
Key = int | Slot


@dataclass
class LocalGraph:
    """One replica's part of an autograd graph."""

    shared: dict[Key, Tensor] = field(default_factory=dict)
    private: Tensors = field(default_factory=list)  # its own inputs; None for those that need no gradient
    outputs: list[Any] = field(default_factory=list)  # tensors, or after a backward pass only their places in the graph
    layer_names: dict[int, str] = field(default_factory=dict)
    paced: bool = False  # The replicas met while making it, and so will while going back through it.
    idle: bool = False
    rows: int = 0


class Order(NamedTuple):
    """What is the same for all replicas in one backward pass."""

    wanted: list[Key]
    sparse: set[int]  # positions in `wanted` whose gradient is expected to be sparse
    accumulate: bool  # `.backward()` as opposed to `autograd.grad`. Reentrant checkpointing allows only that.
    keep_graph: bool
    modes: Modes  # With gradients enabled, the pass makes a graph of its own.
    threads: int | None
    verifying: bool


class Report(NamedTuple):
    gradients: Any
    parcel: Parcel
    differentiable: tuple[bool, ...]
    remark: Any


@dataclass
class Outcome:
    graph: LocalGraph  # from the inputs and the seeds to the gradients: first the shared ones, then the private ones
    reports: list[Report] = field(default_factory=list)
    totals: Tensors = field(default_factory=list)  # for callers only, as is the next
    private: list[Tensors] = field(default_factory=list)


def run(
    link: Link, order: Order, graph: LocalGraph, seeds: Tensors, remark: Callable[[], Any] = lambda: None
) -> Outcome:
    """Go back from `graph.outputs`, whose gradients are `seeds`."""
    transport = link.transport
    outcome = Outcome(replace(graph, private=[], outputs=[]))
    # An idle replica lacks the attributes that were computed, and those go the way of sparse gradients.
    templates = [graph.shared.get(key, torch.empty(0, device="meta")) for key in order.wanted]
    loose = order.sparse | {index for index, key in enumerate(order.wanted) if isinstance(key, Slot)}
    link.gradients = total = transport.gradient_sum(templates, loose, paced=graph.paced)
    link.idle = graph.idle
    private: Tensors = []

    def work() -> Report:
        if not graph.idle:
            still = tracing.HeldStill() if order.verifying else nullcontext()
            with as_replica(link, graph.layer_names, graph.rows), order.modes.applied(), still:
                private.extend(_differentiate(order, graph, seeds, total, outcome.graph))
        differentiable = tuple(output is not None and output.requires_grad for output in outcome.graph.outputs)
        return Report(total.close(), transport.pack(private if transport.is_heard else []), differentiable, remark())

    with limited_threads(order.threads):
        outcome.reports = link.run("the end of a backward pass", work)
    outcome.totals = total.total([report.gradients for report in outcome.reports])
    outcome.private = transport.gather([report.parcel for report in outcome.reports])
    outcome.private[link.rank] = private
    return outcome


def _differentiate(order: Order, graph: LocalGraph, seeds: Tensors, total: GradientSum, made: LocalGraph) -> Tensors:
    """Feed the shared tensors' gradients to `total`, and return the private ones."""
    if order.modes.grad:
        seeds = [None if seed is None else seed.detach().requires_grad_(seed.requires_grad) for seed in seeds]
        made.private = graph.private + [seed if seed is not None and seed.requires_grad else None for seed in seeds]
    pairs: list[tuple[Any, Tensor]] = [
        (output, seed)
        for output, seed in zip(graph.outputs, seeds, strict=True)
        if (isinstance(output, GradientEdge) or (output is not None and output.requires_grad)) and seed is not None
    ]
    if not pairs and graph.paced:  # The loss has none of this replica's rows, but they are in the batch statistics.
        with torch.enable_grad():
            voids = [void(output) for output in graph.outputs if isinstance(output, Tensor) and output.requires_grad]
        pairs = [(root, torch.zeros_like(root)) for root in voids]
    inputs = [graph.shared.get(key) for key in order.wanted] + graph.private
    positions = [position for position, leaf in enumerate(inputs) if leaf is not None]
    leaves = [leaf for leaf in inputs if leaf is not None]
    count = len(order.wanted)
    gradients: Tensors = [None] * len(inputs)

    def take(index: int, gradient: Tensor) -> None:
        position = positions[index]
        if position < count:
            total.add(position, gradient)
        else:
            earlier = gradients[position]
            gradients[position] = gradient if earlier is None else earlier + gradient

    if pairs and leaves and order.accumulate:
        _accumulate(pairs, leaves, order.keep_graph, take, eager=total.eager)
    elif pairs and leaves:
        outputs, their_seeds = zip(*pairs, strict=True)
        with borrowed(leaves):
            found = torch.autograd.grad(
                outputs, leaves, their_seeds, order.keep_graph, create_graph=order.modes.grad, allow_unused=True
            )
        with torch.no_grad():
            for position, gradient in zip(positions, found, strict=True):
                gradients[position] = gradient
                if gradient is not None and position < count:
                    total.add(position, gradient.detach())
    if order.modes.grad:
        made.outputs = gradients
    if not order.keep_graph:  # A loss that is kept keeps this graph, if other outputs went unused. It needs no values.
        graph.outputs = [_edge(output) for output in graph.outputs]
    return [None if gradient is None else gradient.detach() for gradient in gradients[count:]]


def _edge(output: Any) -> Any:
    if not isinstance(output, Tensor):
        return output
    return get_gradient_edge(output) if output.requires_grad else None


def _accumulate(
    pairs: list[tuple[Tensor, Tensor]],
    leaves: list[Tensor],
    keep_graph: bool,
    take: Callable[[int, Tensor], None],
    *,
    eager: bool,
) -> None:
    with borrowed(leaves, take if eager else None):
        torch.autograd.backward([output for output, _ in pairs], [seed for _, seed in pairs], keep_graph)
        for index, leaf in enumerate(leaves):
            if (gradient := take_gradient(leaf)) is not None:
                take(index, gradient)
