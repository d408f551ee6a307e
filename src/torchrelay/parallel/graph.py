"""Shows a computation that is spread over the replicas to the caller's autograd as one node.

The node's inputs are the parameters and every replica's shard. Going back through it is another such computation, and
becomes another such node when a graph is being made, so derivatives of any order work.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor

from torchrelay._errors import TorchrelayError
from torchrelay.parallel import backward_pass
from torchrelay.parallel.backward_pass import Key, Order
from torchrelay.parallel.context import current, plumbing
from torchrelay.parallel.settings import Modes
from torchrelay.parallel.transport import Tensors
from torchrelay.parallel.writes import versions


class Parts(Protocol):
    """The replicas' local graphs, which live as long as this does."""

    def backward(self, order: Order, seeds: list[Tensors]) -> tuple[backward_pass.Outcome, "Parts"]:
        """Run a backward pass with each replica's `seeds`. Also returns the graphs that it made, if any."""


@dataclass
class Spread:
    parts: Parts
    shared: dict[Key, Tensor]
    private: list[Tensors]  # each replica's inputs; None for those that need no gradient
    sparse: set[Key]
    retained: bool = False  # A derivative's graph runs through this one, so no backward pass may free it.
    versions: list[int] = field(default_factory=list)

    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in chain(self.shared.values(), *self.private) if tensor is not None]


def connect(
    spread: Spread, sums: Tensors, outputs: list[Tensors], differentiable: list[tuple[bool, ...]]
) -> tuple[Tensors, list[Tensors]]:
    """Make the results depend on the inputs. `differentiable` covers each replica's summands, then its outputs."""
    count = len(sums)
    flags = [any(flags[index] for flags in differentiable if flags) for index in range(count)]
    flags += [flag for replica in differentiable for flag in replica[count:]]
    inputs = spread.inputs()
    if not (inputs and any(flags)):
        return sums, outputs
    spread.versions = versions(inputs[len(spread.shared) :])
    sizes = [count, *map(len, outputs)]
    results = iter(_Node.apply(spread, sizes, flags, list(chain(sums, *outputs)), *inputs))
    return list(islice(results, count)), [list(islice(results, size)) for size in sizes[1:]]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spread: Spread, sizes: list[int], flags: list[bool], results: Tensors, *inputs: Tensor
    ) -> Any:
        ctx.spread, ctx.sizes, ctx.flags = spread, sizes, flags
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(r for r, flag in zip(results, flags, strict=True) if r is not None and not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        spread: Spread | None = ctx.spread
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        if spread is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: the replicas freed theirs after the first. "
                "Specify retain_graph=True if you need to backward through the graph a second time."
            )
        if any(g is not None and (is_batchedtensor(g) or is_legacy_batchedtensor(g)) for g in gradients):
            raise TorchrelayError(
                "A vectorised backward pass cannot leave the process. Run the forward pass inside "
                "`with torchrelay.local(module):`."
            )
        remaining = iter(gradients)
        summed, *own = [list(islice(remaining, size)) for size in ctx.sizes]
        order = _order(spread, ctx)
        totals, private = _differentiate(spread, order, [summed + seeds for seeds in own])
        if not order.keep_graph and all(g is not None for g, flag in zip(gradients, ctx.flags, strict=True) if flag):
            ctx.spread = None  # Nothing is left to go back through, and a loss that is kept should not keep all this.
        by_key = dict(zip(order.wanted, totals, strict=True))
        return None, None, None, None, *map(by_key.get, spread.shared), *_for_inputs(spread.private, private)


def _order(spread: Spread, ctx: Any) -> Order:
    modes = Modes.current()
    whole = torch.autograd._is_checkpoint_valid()  # true in `.backward()` without `inputs=`
    nodes = [node for node, _ in ctx.next_functions]
    wanted = [key for key, node in zip(spread.shared, nodes, strict=False) if whole or _will_run(node)]
    spread.retained |= modes.grad
    return Order(
        wanted,
        {position for position, key in enumerate(wanted) if key in spread.sparse},
        accumulate=whole and not modes.grad,
        keep_graph=spread.retained or torch._C._autograd._get_current_graph_task_keep_graph(),
        modes=modes,
        threads=None,
        verifying=current.traces is not None,
    )


def _will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked about
        return True


def _differentiate(spread: Spread, order: Order, seeds: list[Tensors]) -> tuple[Tensors, list[Tensors]]:
    if order.modes.grad and spread.versions != versions(spread.inputs()[len(spread.shared) :]):
        raise TorchrelayError(
            "An argument of a parallelized module was modified by an inplace operation after the call, so its "
            "gradient cannot be differentiated. Change a clone of it instead."
        )
    with plumbing():
        outcome, parts = spread.parts.backward(order, seeds)
    if not order.modes.grad:
        return outcome.totals, outcome.private
    private = [
        inputs + [seed if seed is not None and seed.requires_grad else None for seed in own] if active else []
        for inputs, own, active in zip(spread.private, seeds, (r.differentiable for r in outcome.reports), strict=True)
    ]
    derivative = Spread(parts, spread.shared, private, spread.sparse, retained=True)
    return connect(derivative, outcome.totals, outcome.private, [report.differentiable for report in outcome.reports])


def _for_inputs(inputs: list[Tensors], gradients: list[Tensors]) -> Iterator[Tensor | None]:
    for own_inputs, own_gradients in zip(inputs, gradients, strict=True):
        # In a sharded job a rank has no other rank's arguments, and none of them needs a gradient.
        for tensor, gradient in zip(own_inputs, own_gradients, strict=True):
            if tensor is not None:
                yield gradient if gradient is None or gradient.device == tensor.device else gradient.to(tensor.device)
