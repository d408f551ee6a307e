"""Runs a few rows through the engine without a trace, and keeps samples of what they give."""

import math
import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchrelay._torch import private, trees
from torchrelay._torch.tensors import widened
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.split import ShardInput
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.sums import GradientSum, Key, LocalSum
from torchrelay.parallel.comm.transport import Local, SumLayout
from torchrelay.parallel.replica import backward, draws, forward, hooks, trace
from torchrelay.parallel.replica.graph import Call
from torchrelay.parallel.replica.operations import Memory, Probing, pattern
from torchrelay.parallel.replica.runner import Program
from torchrelay.parallel.replica.widening import Widening, in_float32, is_narrow
from torchrelay.parallel.state.watch import Slot
from torchrelay.parallel.state.writes import presumed_constant

SPARE_BYTES = 32 << 20  # of activations, for rows that are more than a real shard has


class Samples(NamedTuple):
    """A row of values for each of several tensors, in one table, since there may be thousands."""

    names: list[str]
    table: Tensor

    @classmethod
    def of(cls, samples: dict[str, Tensor]) -> "Samples":
        rows = [widened(sample.cpu()) for sample in samples.values()]
        rows = [torch.view_as_real(row).sum(1) if row.is_complex() else row for row in rows]
        return cls(
            list(samples),
            pad_sequence([torch.zeros(trace.SAMPLE_SIZE, dtype=torch.float64, device="cpu"), *rows], True),
        )

    def rows(self, names: list[str]) -> Tensor:
        """Zeros for a name that is missing."""
        positions = {name: position for position, name in enumerate(self.names, 1)}
        return self.table[[positions.get(name, 0) for name in names]]


class ProbeResult(NamedTuple):
    """Samples of what one run computed."""

    outputs: Samples
    shapes: dict[str, tuple[int, ...]]  # of the outputs that are summed or averaged
    gradients: Samples
    eps: float  # of the least exact operation
    # Where the shards left Python's and NumPy's generators, if they drew from them in a way that is not held still.
    streams: frozenset[int]
    counts: list[dict[Slot, float]]  # `Prober.counts` after each shard
    peak: int  # the most bytes that the results of forward's operations took at once
    events: list[list[trace.Event]]


@dataclass
class Prober:
    call: Call
    program: Program
    device: torch.device
    shard_rows: int
    runs_hooks: bool = True  # those that have been seen to return a value
    holds_still: bool = True  # random draws
    is_widened: bool = False  # It computes in float32 what the real pass will in 16 bits.
    widening: Widening | None = None  # for a module with 16-bit weights

    def in_float32(self) -> "Prober | None":
        """Rounding to 16 bits would hide most faults of a deep network. None if the module has nothing so narrow."""
        has_narrow_tensors = any(map(is_narrow, self.program.tensors))
        if not (has_narrow_tensors or self.call.modes.autocast):
            return None
        widened = replace(self, is_widened=True, shard_rows=self.shard_rows // 2)  # Rows are twice the size.
        if not has_narrow_tensors:
            return widened
        # Autograd would keep every copy of a weight, and round the gradients to 16 bits.
        return replace(widened.without_gradients(), widening=Widening(SPARE_BYTES))

    def without_gradients(self) -> "Prober":
        return replace(self, call=self.call._replace(modes=self.call.modes._replace(grad=False)))

    def reseeded(self, offset: int) -> "Prober":
        seeds = self.call.rng_seeds
        seeds = seeds._replace(python=seeds.python + offset, numpy=seeds.numpy + offset)
        return replace(self, call=self.call._replace(rng_seeds=seeds))

    def counts(self) -> dict[Slot, float]:
        """The single numbers in the module that forward is known to write."""
        values = {slot: self.program.watch.get(slot) for slot in self.call.written}
        values = {slot: v.item() if isinstance(v, Tensor) and v.numel() == 1 else v for slot, v in values.items()}
        return {slot: value for slot, value in values.items() if isinstance(value, int | float)}

    def run(self, shards: list[ShardInput], *, disturbance: float = 0.0, traced: bool = False) -> ProbeResult:
        """A forward and a backward pass of their own, which leave no trace."""
        if self.is_widened:
            shards = [shard._replace(tensors=list(map(_argument_in_float32, shard.tensors))) for shard in shards]
        modes = self.call.modes._replace(inference=False)
        call = Call(modes, self.call.rng_seeds, sum(shard.rows for shard in shards), rounds=len(shards))
        call = call._replace(sync_batch_norm=len(shards) > 1, written=self.call.written, traced=traced, dry=True)
        streams, counts = set(), []
        run = partial(self.widening.call, self.program.forward) if self.widening else self.program.forward

        def observed(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for device, _ in modes.autocast if self.is_widened else ():  # Its type still counts, for an inner one.
                    stack.enter_context(torch.autocast(device, enabled=False))
                output = run(*args, **kwargs)
            streams.add(hash((random.getstate(), pickle.dumps(np.random.get_state(legacy=False)))))
            counts.append(self.counts())
            return output

        program = self.program._replace(forward=observed, saved_tensor_hooks=None)
        memory = Memory(self.program.tensors, SPARE_BYTES if modes.grad and call.rows > self.shard_rows else math.inf)
        probing = Probing(self._constants(), memory, self.widening, disturbance, holds_still=self.holds_still)
        with self._unnoticed():
            with probing:
                ahead = forward.run(Link(_Sampling(self.device)), call, lambda: forward.Task(program, shards))
            probing.memory = None
            # The mode is slow. Backward needs it only to be disturbed, or to draw as forward did when it checkpoints.
            with probing if disturbance or probing.draws else nullcontext():
                outputs, gradients = self._finish(ahead)
        reduced = {piece.path for piece in ahead.shards[0].report.pieces if piece.is_reduced}
        return ProbeResult(
            outputs=Samples.of({path: trace.sample(tensor) for path, tensor in outputs.items()}),
            shapes={path: tuple(tensor.shape) for path, tensor in outputs.items() if path in reduced},
            gradients=Samples.of(gradients),
            eps=probing.eps,
            streams=frozenset(streams if any(shard.report.drawn - {"torch"} for shard in ahead.shards) else ()),
            counts=counts,
            peak=memory.peak,
            events=[shard.report.events or [] for shard in ahead.shards],
        )

    def _finish(self, ahead: forward.Outcome) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The joined outputs by path, and samples of the gradients of a random function of them, by name."""
        leaves = [
            [
                t if t is None else t.requires_grad_(flag)
                for t, flag in zip(s.outputs, s.report.differentiable, strict=True)
            ]
            for s in ahead.shards
        ]
        with torch.enable_grad():
            values = [shard.values.fill(own) for shard, own in zip(ahead.shards, leaves, strict=True)]
            whole = combine.put_together(ahead.spec, [shard.report.pieces for shard in ahead.shards], values)
            outputs = trees.named_tensors(whole, "output")
            roots = [tensor for tensor in outputs.values() if tensor.requires_grad]
        if not roots:
            return outputs, {}
        torch.autograd.backward(roots, [pattern(root) for root in roots])
        modes = self.call.modes._replace(grad=False, inference=False, autocast=())
        options = backward.BackwardOptions(
            list(ahead.graph.shared), accumulate=True, keep_graph=True, modes=modes, rng_seeds=self.call.rng_seeds
        )
        grad_outputs = [[leaf if leaf is None else leaf.grad for leaf in own] for own in leaves]
        back = backward.run(Link(_Sampling(self.device)), options, ahead.graph, grad_outputs)
        names = {id(tensor): str(slot) for slot, tensor in self.program.watch.tensors.items()}
        gradients = {names.get(id(ahead.graph.shared[key]), str(key)): total for key, total in back.totals.items()}
        # However the arguments were cut, the values of their gradients add up alike.
        of_inputs = [g.to_dense().sum() for own in back.input_grads.values() for g in own if g is not None]
        if of_inputs:
            gradients["the arguments"] = sum(of_inputs).reshape(1)  # type: ignore[union-attr]
        return outputs, gradients

    def _constants(self) -> list[Tensor]:
        return list(presumed_constant(self.program.watch, self.call.written).values())

    @contextmanager
    def _unnoticed(self) -> Iterator[None]:
        data = [(tensor, tensor.data) for tensor in self._constants()]
        flags = [(tensor, tensor.requires_grad) for tensor in self.program.tensors if tensor.is_leaf]
        with ExitStack() as stack:
            stack.enter_context(private.compiler_paused())
            stack.enter_context(draws.held_still(self.call.rng_seeds) if self.holds_still else nullcontext())
            stack.enter_context(hooks.set_aside(self.program.watch, keep_replacing=self.runs_hooks))
            try:
                yield
            finally:
                for tensor, flag in flags:
                    if tensor.is_leaf and tensor.requires_grad != flag:
                        tensor.requires_grad_(flag)
                for tensor, memory in data:
                    if tensor.data_ptr() != memory.data_ptr():
                        tensor.data = memory


def _argument_in_float32(tensor: Tensor) -> Tensor:
    return in_float32(tensor.detach()).requires_grad_(tensor.requires_grad)


class _SampledSum(LocalSum):
    def add(self, key: Key, gradient: Tensor) -> None:
        super().add(key, trace.sample(gradient))


class _Sampling(Local):
    """Keeps a few values of each gradient, so that no copy of them all is ever held."""

    def gradient_sum(self, layout: SumLayout) -> GradientSum:
        return _SampledSum(ordered=True)
