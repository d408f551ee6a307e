"""One replica's forward pass. The caller, the workers and the ranks of a job all run this same code."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay._torch import trees
from torchrelay._torch.trees import Template, TreeSpec
from torchrelay.parallel import combine, randomness, tracing
from torchrelay.parallel.backward_pass import Key, LocalGraph
from torchrelay.parallel.cores import limited_threads
from torchrelay.parallel.layers import as_replica
from torchrelay.parallel.link import Link
from torchrelay.parallel.packing import Parcel
from torchrelay.parallel.settings import Modes
from torchrelay.parallel.split import Shard
from torchrelay.parallel.survey import refuse_outside_gradients
from torchrelay.parallel.transport import Tensors
from torchrelay.parallel.watch import Changes, Slot, Watch
from torchrelay.parallel.writes import Writes, warning_if_changed


class Call(NamedTuple):
    """What is the same for all replicas in one call."""

    modes: Modes
    seeds: list[int]
    threads: int | None
    audit: bool  # Look for writes in place, and for parameters that belong to no module.
    verifying: bool
    hooked: bool  # Some parameter has a hook, which must not run if the parameter went unused.


class Task(NamedTuple):
    """What one replica has to do."""

    forward: Callable[..., Any]
    rules: Any
    watch: Watch
    trainable: list[Tensor]
    shard: Shard | None
    remark: Callable[[TreeSpec | None], Any] = lambda spec: None  # for the other callers, after the pass


class Report(NamedTuple):
    """What a replica tells the callers. An idle one has no `pieces`."""

    parcel: Parcel
    remark: Any
    pieces: list[combine.Piece] | None = None
    values: bytes = b""
    differentiable: tuple[bool, ...] = ()
    reached: frozenset[Key] | None = frozenset()  # The shared tensors that the output depends on. None: any may be.
    drawn: frozenset[int] = frozenset()
    writes: tuple[tuple[Slot, Any], ...] = ()
    restructured: bool = False
    trace: Any = None


@dataclass
class Outcome:
    graph: LocalGraph = field(default_factory=LocalGraph)
    spec: TreeSpec | None = None
    values: Template | None = None
    changes: Changes = field(default_factory=lambda: Changes({}, False, []))
    reports: list[Report] = field(default_factory=list)
    tensors: list[Tensors] = field(default_factory=list)  # each replica's; for callers only

    def values_of(self, rank: int, own_rank: int) -> Template:
        return self.values if rank == own_rank and self.values else pickle.loads(self.reports[rank].values)


def run(link: Link, call: Call, prepare: Callable[[], Task]) -> Outcome:
    """`prepare` runs in step with the others too, so that its failure leaves nobody waiting."""
    outcome = Outcome()
    with limited_threads(call.threads):
        outcome.reports = link.run("the end of a forward pass", lambda: _work(link, call, prepare(), outcome))
    outcome.graph.paced = link.meetings > 0
    outcome.tensors = link.transport.gather([report.parcel for report in outcome.reports])
    outcome.tensors[link.rank] = [None if output is None else output.detach() for output in outcome.graph.outputs]
    return outcome


def _work(link: Link, call: Call, task: Task, outcome: Outcome) -> Report:
    graph, watch = outcome.graph, task.watch
    graph.shared = dict(enumerate(task.trainable))
    graph.layer_names = watch.layer_names
    if task.shard is None:
        link.idle = graph.idle = True
        return Report(link.transport.pack([]), task.remark(None))

    graph.rows = task.shard.rows
    writes = Writes(watch, audit=call.audit)
    with ExitStack() as stack:
        stand_ins = stack.enter_context(_stand_ins(watch, task.trainable))
        drawn = stack.enter_context(randomness.own_streams(call.seeds, link.rank, link.transport.device))
        stack.enter_context(as_replica(link, watch.layer_names, graph.rows))
        stack.enter_context(writes.watching_data())
        stack.enter_context(call.modes.applied())
        trace = stack.enter_context(tracing.still_and_traced(watch.layers)) if call.verifying else None
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            # An enclosing activation checkpoint would rerun the whole call from inside this replica's backward pass.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        graph.private = [_leaf(tensor, call) for tensor in task.shard.tensors]
        # Copies, since forward may write to its arguments: a leaf forbids that, and a view would change some rows.
        inputs = [
            leaf.clone() if leaf is not None else tensor.clone() if link.transport.is_caller else tensor
            for leaf, tensor in zip(graph.private, task.shard.tensors, strict=True)
        ]
        args, kwargs = task.shard.arguments.fill(inputs)
        with warning_if_changed((args, kwargs)) if link.rank == 0 else nullcontext():
            output = task.forward(*args, **kwargs)
        outcome.spec, pieces, values = combine.take_apart(output, task.rules, task.shard.rows, args, kwargs)
    outcome.values, outputs = trees.extract(values)
    graph.outputs = list(outputs)
    graph.shared.update(stand_ins.items())
    outcome.changes = watch.changes()
    written = writes.fingerprints(outcome.changes, grad=call.modes.grad)
    return Report(
        link.transport.pack(outputs if link.transport.is_heard else []),
        task.remark(outcome.spec),
        pieces,
        link.dumps(outcome.values),
        tuple(output.requires_grad for output in outputs),
        _reached(graph, outputs, outcome.changes) if call.audit or call.hooked or stand_ins else None,
        frozenset(drawn),
        tuple(written.items()),
        outcome.changes.deep,
        trace,
    )


def _leaf(tensor: Tensor, call: Call) -> Tensor | None:
    if not (tensor.requires_grad and call.modes.grad):
        return None
    leaf = tensor.detach().requires_grad_()
    refuse_outside_gradients(leaf, "an argument")
    return leaf


@contextmanager
def _stand_ins(watch: Watch, trainable: list[Tensor]) -> Iterator[dict[Slot, Tensor]]:
    """Swap leaves in for attributes that were computed before the call, as `weight_norm`'s hook computes a weight."""
    leaves = set(map(id, trainable))
    computed = {slot: t for slot, t in watch.tensors.items() if t.requires_grad and id(t) not in leaves}
    stand_ins = {slot: tensor.detach().requires_grad_() for slot, tensor in computed.items()}
    for slot, stand_in in stand_ins.items():
        watch.put(slot, stand_in)
    try:
        yield stand_ins
    finally:
        for slot, stand_in in stand_ins.items():
            if watch.get(slot) is stand_in:
                watch.put(slot, computed[slot])


def _reached(graph: LocalGraph, outputs: list[Tensor], changes: Changes) -> frozenset[Key]:
    """Walk the graph for the shared tensors in it."""
    found = {id(output): output for output in outputs if output.requires_grad and output.is_leaf}
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen, hidden = {None}, False
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            hidden = hidden or "Checkpoint" in type(node).__name__  # Reentrant: its graph is built during backward.
            if type(node).__name__ == "AccumulateGrad":
                found[id(node.variable)] = node.variable
    known = set(map(id, graph.shared.values()))
    for key, leaf in found.items():
        if key not in known and isinstance(leaf, nn.Parameter):
            raise TorchrelayError(
                f"forward uses a parameter of shape {tuple(leaf.shape)} that is not part of the module, so the "
                "replicas could not sum its gradient. Make it an attribute of the module, or pass it as an argument."
            )
    return frozenset(k for k, leaf in graph.shared.items() if id(leaf) in found or (hidden and k not in changes.slots))
