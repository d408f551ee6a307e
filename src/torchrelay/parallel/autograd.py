"""Shows a computation that is spread over shards to the caller's autograd as one node.

The node's inputs are the parameters and every shard's arguments. Going back through it is another such computation, and
becomes another such node when a graph is being made, so derivatives of any order work.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private, rng
from torchrelay._torch.module_state import emptied
from torchrelay.parallel.comm.packing import regrouped
from torchrelay.parallel.comm.sums import Key
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.context import no_grad_no_inference
from torchrelay.parallel.replica import backward
from torchrelay.parallel.replica.backward import BackwardOptions
from torchrelay.parallel.replica.modes import Modes
from torchrelay.parallel.state.watch import Slot
from torchrelay.parallel.turns import Accumulation, own_turn

ByShard = dict[int, Tensors]


class Gradients(NamedTuple):
    totals: dict[Key, Tensor]
    of_inputs: ByShard
    shards: list[backward.ShardReport]
    derivative: "ReplicaGraphs"  # the graphs that the pass made, if it made any

    @classmethod
    def of(cls, outcome: backward.Outcome, derivative: "ReplicaGraphs") -> "Gradients":
        shards = [shard for report in outcome.reports for shard in report.shards]
        return cls(outcome.totals, outcome.input_grads, shards, derivative)


class ReplicaGraphs(Protocol):
    """The replicas' own graphs, which live as long as this does."""

    def backward(self, options: BackwardOptions, grad_outputs: ByShard) -> Gradients:
        """Run a backward pass on all replicas."""


@dataclass
class EagerGradients:
    """Stands for graphs that were gone through during forward, from a loss whose own gradient was not yet known."""

    totals: dict[Key, Tensor]
    of_inputs: ByShard
    assumed: tuple[int, int, float]  # a shard, the position of its loss, and the gradient that it took that to have
    agree: Callable[[Tensor], None]  # Checks that the other callers, if any, have the same gradient.

    def backward(self, options: BackwardOptions, grad_outputs: ByShard) -> Gradients:
        shard, position, assumed = self.assumed
        actual = grad_outputs[shard][position]
        assert actual is not None
        self.agree(actual)
        factor = actual / torch.full_like(actual, assumed)
        is_one = factor.is_cpu and factor.item() == 1

        def scaled(gradient: Tensor) -> Tensor:
            return gradient if is_one else gradient * factor.to(gradient.device)

        take = self.totals.get if options.keep_graph else self.totals.pop  # One at a time, to hold no second copy.
        totals = {key: scaled(take(key)) for key in options.wanted if key in self.totals}  # type: ignore[arg-type]
        of_inputs = {index: [g if g is None else scaled(g) for g in own] for index, own in self.of_inputs.items()}
        return Gradients(totals, of_inputs, [], self)


@dataclass
class ParallelGraph:
    replicas: ReplicaGraphs
    shared: dict[Key, Tensor]
    inputs: ByShard  # None for those that need no gradient
    recomputed: bool = False
    constants: dict[Slot, Tensor] = field(default_factory=dict)  # which a recomputation needs unchanged
    # By `AccumulateGrad` node, its hook tables. The driver keeps this, since finding them at every step would be slow.
    accumulators: dict[Node, list[private.HookTable]] = field(default_factory=dict)
    retained: bool = False  # A derivative's graph runs through this one, so no backward pass may free it.
    versions: list[int] = field(default_factory=list)  # of the constants, and then of the arguments
    results: list[weakref.ref[Tensor]] = field(default_factory=list)  # what the user has been given

    def arguments(self) -> list[Tensor]:
        return [tensor for tensor in chain(*self.inputs.values()) if tensor is not None]


def connect(
    graph: ParallelGraph, sums: Tensors, outputs: list[Tensors], differentiable: list[tuple[bool, ...]]
) -> tuple[Tensors, list[Tensors]]:
    """Make the results depend on the inputs. `differentiable` covers each shard's summands, then its outputs."""
    count = len(sums)
    flags = [any(shard[index] for shard in differentiable) for index in range(count)]
    flags += [flag for shard in differentiable for flag in shard[count:]]
    arguments = graph.arguments()
    if not ((graph.shared or arguments) and any(flags)):
        return sums, outputs
    graph.versions = private.versions([*graph.constants.values(), *arguments])
    sizes = [count, *map(len, outputs)]
    claims = [_Claim(graph) if flag else None for flag in flags]
    results = _Node.apply(claims, sizes, list(chain(sums, *outputs)), *graph.shared.values(), *arguments)
    sums, *outputs = regrouped(list(map(_holding, results, claims)), sizes)
    return sums, outputs


@dataclass
class _Claim:
    """Keeps the graph for one result, until that has been gone back from or nobody has it any more.

    If the node itself kept the graph, a loss that is kept would keep the activations of every unused output.
    """

    graph: ParallelGraph | None


def _holding(result: Tensor | None, claim: _Claim | None) -> Tensor | None:
    if result is None or claim is None:
        return result
    view: Any = result.clone() if result.is_sparse else result[...]
    view.grad_fn.metadata["torchrelay"] = claim
    return view


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, claims: list[_Claim | None], sizes: list[int], results: Tensors, *_: Tensor) -> Any:
        ctx.claims, ctx.sizes = [claim and weakref.ref(claim) for claim in claims], sizes
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(r for r, claim in zip(results, claims, strict=True) if r is not None and not claim)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        claims = [reference and reference() for reference in ctx.claims]
        graph = next((claim.graph for claim in claims if claim and claim.graph), None)
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        if graph is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: the replicas freed theirs after the first. "
                "Specify retain_graph=True if you need to backward through the graph a second time."
            )
        if any(gradient is not None and private.is_vmapped(gradient) for gradient in gradients):
            raise TorchrelayError(
                "A vectorised backward pass cannot leave the process. Run the forward pass inside "
                "`with torchrelay.local(module):`."
            )
        summed, *own = regrouped(gradients, ctx.sizes)
        on_cpu = all(gradient is None or gradient.is_cpu for gradient in gradients)
        with own_turn(on_cpu=on_cpu), emptied(_accumulator_hooks(graph, ctx)):
            options = _options(graph, ctx)
            _refuse_changes(graph, options)
            grad_outputs = {index: summed + grads for index, grads in zip(graph.inputs, own, strict=True)}
            totals, of_inputs = _differentiate(graph, options, grad_outputs)
            Accumulation(on_cpu=on_cpu)
        for claim, gradient in zip(claims, gradients, strict=True):
            if claim and gradient is not None and not options.keep_graph:
                claim.graph = None
        by_key = dict(zip(options.wanted, totals, strict=True))
        return None, None, None, *map(by_key.get, graph.shared), *_for_arguments(graph.inputs, of_inputs)


def _options(graph: ParallelGraph, ctx: Any) -> BackwardOptions:
    modes, whole = Modes.current(), private.backward_accumulates()
    nodes = zip(graph.shared, ctx.next_functions, strict=False)
    graph.retained |= modes.grad
    return BackwardOptions(
        wanted=list(graph.shared) if whole else [key for key, (node, _) in nodes if private.backward_needs(node)],
        accumulate=whole and not modes.grad,
        keep_graph=graph.retained or private.backward_retains_graph(),
        modes=modes,
        rng_seeds=rng.current_seeds(),
        watched=_watched_outputs(graph, ctx),
    )


def _watched_outputs(graph: ParallelGraph, ctx: Any) -> frozenset[int]:
    """The positions, among a shard's outputs, of those whose gradients the user retains or has hooked."""
    results = (reference() for reference in graph.results)
    pending: list[Any] = [
        r.grad_fn for r in results if r is not None and (r.retains_grad or private.gradient_hook_tables([r]))
    ]
    positions, found = [position for size in ctx.sizes for position in range(size)], set()
    while pending:
        node = pending.pop()
        for following, index in node.next_functions if node is not None else ():
            found.add(positions[index]) if following is ctx else pending.append(following)
    return frozenset(found)


def _accumulator_hooks(graph: ParallelGraph, ctx: Any) -> list[private.HookTable]:
    """An optimizer that steps in backward hooks these nodes, and must not see one shard's gradient."""
    known = graph.accumulators
    nodes = [node for key, (node, _) in zip(graph.shared, ctx.next_functions, strict=False) if isinstance(key, int)]
    found = {node: known.get(node) or private.node_hook_tables(node) for node in nodes}
    known.clear()
    known.update(found)
    return [table for tables in found.values() for table in tables if table]


def _refuse_changes(graph: ParallelGraph, options: BackwardOptions) -> None:
    if options.modes.grad and graph.recomputed:
        raise TorchrelayError(
            "create_graph=True needs every micro-batch's activations, which recomputation does not keep. "
            "Pass recompute=False to parallelize."
        )
    if (versions := private.versions([*graph.constants.values(), *graph.arguments()])) == graph.versions:
        return
    for slot, before, now in zip(graph.constants, graph.versions, versions, strict=False):
        if before != now:
            raise TorchrelayError(
                f"{str(slot)!r} was modified by an inplace operation between the forward and the backward pass, which "
                "runs forward again. Change it after the backward pass."
            )
    if options.modes.grad:
        raise TorchrelayError(
            "An argument of a parallelized module was modified by an inplace operation after the call, so its "
            "gradient cannot be differentiated. Change a clone of it instead."
        )


def _differentiate(
    graph: ParallelGraph, options: BackwardOptions, grad_outputs: ByShard
) -> tuple[Tensors, list[Tensors]]:
    with no_grad_no_inference():
        found = graph.replicas.backward(options, grad_outputs)
    rng.advance(name for shard in found.shards for name in shard.drawn)
    totals, of_inputs = list(map(found.totals.get, options.wanted)), [found.of_inputs[index] for index in graph.inputs]
    if not options.modes.grad:
        return totals, of_inputs
    inputs = {
        index: own + [g if g is not None and g.requires_grad else None for g in grad_outputs[index]]
        for index, own in graph.inputs.items()
    }
    differentiable = [shard.differentiable for shard in sorted(found.shards)]
    return connect(
        ParallelGraph(found.derivative, graph.shared, inputs, retained=True), totals, of_inputs, differentiable
    )


def _for_arguments(inputs: ByShard, gradients: list[Tensors]) -> Iterator[Tensor | None]:
    for own_inputs, own_gradients in zip(inputs.values(), gradients, strict=True):
        for tensor, gradient in zip(own_inputs, own_gradients, strict=True):
            if tensor is not None:
                yield gradient if gradient is None or gradient.device == tensor.device else gradient.to(tensor.device)
