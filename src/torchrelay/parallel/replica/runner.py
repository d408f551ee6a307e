"""Runs the user's `forward` on one shard: for the first time, or again for the backward pass."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private, rng, trees
from torchrelay._torch.tensors import relative_distance
from torchrelay._torch.trees import Template, TreeSpec
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.split import ShardInput
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.context import RunningShard
from torchrelay.parallel.replica import hooks, layers, trace
from torchrelay.parallel.replica.graph import Call, ShardGraph
from torchrelay.parallel.replica.scheduler import Scheduler, ShardJob
from torchrelay.parallel.state.tracker import refuse_outside_gradients
from torchrelay.parallel.state.watch import Slot, Watch
from torchrelay.parallel.state.writes import warning_if_changed


class Program(NamedTuple):
    """One replica's module, and how to call it."""

    forward: Callable[..., Any]
    rules: Any
    watch: Watch
    tensors: list[Tensor]
    trainable: list[Tensor]
    saved_tensor_hooks: private.SavedTensorHooks | None = None


class Output(NamedTuple):
    spec: TreeSpec | None
    pieces: list[combine.Piece]
    values: Template  # one for each piece
    tensors: list[Tensor]
    inputs: Tensors  # leaves; None for those that need no gradient
    shard: RunningShard
    drawn: set[str]  # the generators that it drew from
    events: list[trace.Event] | None


@dataclass
class Runner:
    call: Call
    program: Program
    device: torch.device
    inputs: dict[int, ShardInput]
    samples: dict[int, list[Tensor]] = field(default_factory=dict)  # of outputs that a recomputation must give again

    def run(self, scheduler: Scheduler, job: ShardJob, *, first: bool = False) -> Output:
        call, program, given = self.call, self.program, self.inputs[job.index]
        stand_ins = layers.stand_ins(sync_batch_norm=call.sync_batch_norm, refuse_collectives=call.refuse_collectives)
        with ExitStack() as stack:
            stack.enter_context(_unreadable(program.watch, call.row_state if job.index else ()))
            drawn = stack.enter_context(rng.own_streams(call.rng_seeds, 0 if call.dry else job.index, self.device))
            shard = stack.enter_context(scheduler.running(job, program.watch.layer_names, stand_ins))
            shard.is_probe = call.dry
            stack.enter_context(call.modes.applied())
            stack.enter_context(hooks.observed(program.watch) if call.observes_hooks else nullcontext())
            events = stack.enter_context(trace.traced(program.watch.layers)) if call.traced else None
            stack.enter_context(trace.HeldStill() if call.held_still else nullcontext())
            if packing := program.saved_tensor_hooks or (private.saved_tensor_hooks() and (Tensor.detach, _same)):
                # An enclosing activation checkpoint would rerun the whole call from inside this shard's backward pass.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*packing))
            leaves = [self._leaf(tensor) for tensor in given.tensors]
            # Copies, since forward may write to its arguments: a leaf forbids that, and a view would change some rows.
            copies = [(t if leaf is None else leaf).clone() for leaf, t in zip(leaves, given.tensors, strict=True)]
            args, kwargs = given.arguments.fill(copies)
            with warning_if_changed((args, kwargs)) if first else nullcontext():
                output = program.forward(*args, **kwargs)
            spec, pieces, values = combine.take_apart(output, program.rules, given.rows, args, kwargs)
        return Output(spec, pieces, *trees.extract(values), leaves, shard, drawn, events)

    def keep_inputs(self) -> None:
        """Copy the arguments, which the user may overwrite before the backward pass."""
        copies = {id(t): t for shard in self.inputs.values() for t in shard.tensors}
        copies = {key: t.detach().clone().requires_grad_(t.requires_grad) for key, t in copies.items()}
        self.inputs = {i: s._replace(tensors=[copies[id(t)] for t in s.tensors]) for i, s in self.inputs.items()}

    def recompute(self, scheduler: Scheduler, job: ShardJob) -> ShardGraph:
        output = self.run(scheduler, job)
        for before, tensor in zip(self.samples.get(job.index, ()), output.tensors, strict=False):
            eps = torch.finfo(before.dtype).eps if tensor.requires_grad else 0.0
            if tensor.requires_grad and relative_distance(trace.sample(tensor), before) > max(1e-3, math.sqrt(eps)):
                raise TorchrelayError(
                    "forward gave other outputs when a micro-batch was run again for the backward pass, so the "
                    "gradient would be wrong. It reads something that has changed since, or draws from a generator "
                    "that it makes itself. Use the global generators, or pass recompute=False."
                )
        return ShardGraph(job.index, job.rows, output.inputs, list(output.tensors))

    def _leaf(self, tensor: Tensor) -> Tensor | None:
        if not (tensor.requires_grad and self.call.modes.grad):
            return None
        leaf = tensor.detach().requires_grad_()
        refuse_outside_gradients(leaf, "an argument")
        return leaf


def _same(tensor: Tensor) -> Tensor:
    return tensor


@contextmanager
def _unreadable(watch: Watch, slots: Any) -> Iterator[None]:
    """Have any use of these attributes' tensors raise an error."""
    originals = {slot: watch.get(slot) for slot in slots}
    traps = {slot: trees.map_tensors(_trap(slot), value) for slot, value in originals.items()}
    for slot, trap in traps.items():
        watch.put(slot, trap)
    try:
        yield
    finally:
        for slot, trap in traps.items():
            if watch.get(slot) is trap:
                watch.put(slot, originals[slot])


def _trap(slot: Slot) -> Callable[[Tensor], Tensor]:
    class Trap(Tensor):
        @classmethod
        def __torch_function__(cls, *_: Any, **__: Any) -> Any:
            raise TorchrelayError(
                f"forward reads {slot.describe()}, in which an earlier call left a value for each row, but the module "
                "has only the first shard's rows of it. Pass such state in and return it, as in "
                "`output, hidden = model(x, hidden)`, with its batch dimension named in `split` and `combine`."
            )

    return lambda tensor: tensor.detach().as_subclass(Trap)
