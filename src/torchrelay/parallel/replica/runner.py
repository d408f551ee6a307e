"""Runs the user's `forward` on one shard: for the first time, or again for the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private, rng, trees
from torchrelay._torch.tensors import is_dense, relative_distances, sketch
from torchrelay._torch.trees import Template, TreeSpec
from torchrelay.parallel.batch import combine, losses
from torchrelay.parallel.batch.split import ShardInput
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.context import CannotCut
from torchrelay.parallel.replica import walk
from torchrelay.parallel.replica.graph import Call, ShardGraph
from torchrelay.parallel.replica.modes import Surroundings, plain_saved_tensors
from torchrelay.parallel.replica.scheduler import Scheduler, ShardJob
from torchrelay.parallel.state.tracker import refuse_outside_gradients
from torchrelay.parallel.state.watch import Watch
from torchrelay.parallel.state.writes import refusing_changes
from torchrelay.parallel.turns import interruptible

# Cutting a batch can make a sound `forward` raise these. They get an attribute that names the shard.
_ERRORS_OF_A_CUT = (RuntimeError, ValueError, IndexError, AssertionError, CannotCut)
_MOST_COPIED_VALUES = 1 << 14
_SEEDS = "forward seeds torch's global generator, so all shards would draw the same numbers."
FAILED_SHARD = "_torchrelay_shard"


class Program(NamedTuple):
    """One replica's module, and how to call it."""

    forward: Callable[..., Any]
    rules: Any
    watch: Watch
    trainable: list[Tensor]
    saved_tensor_hooks: private.SavedTensorHooks | None = None


class Output(NamedTuple):
    spec: TreeSpec | None
    pieces: list[combine.Piece]
    values: Template  # one for each piece
    tensors: list[Tensor]
    inputs: Tensors  # leaves; None for those that need no gradient
    findings: list[str]
    drawn: set[str]  # the generators that it drew from
    path: int  # Another number means that forward went another way.
    counts: list[tuple[Any, int]]  # for `losses.ignores_targets`


@dataclass
class Runner:
    call: Call
    program: Program
    device: torch.device
    inputs: dict[int, ShardInput]
    dense: list[Tensor]  # the trainable tensors whose gradients are dense
    _expected: dict[int, list[Tensor]] = field(default_factory=dict)  # summaries of what a recomputation must give
    _weights: dict[tuple[int, str], Any] = field(default_factory=dict)  # of means, by shard and path
    # By an output's position and tolerance: each recomputed shard's summary of it, and the one that was expected.
    _recomputed: dict[tuple[int, float], list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    def run(
        self, scheduler: Scheduler, job: ShardJob, around: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> Output:
        try:
            return self._run(scheduler, job, around)
        except Exception as error:
            if type(error) in _ERRORS_OF_A_CUT or private.is_compiler(error):  # It meets them first, and wraps them.
                vars(error).setdefault(FAILED_SHARD, job.index)
            raise

    def _run(self, scheduler: Scheduler, job: ShardJob, around: Callable[[], AbstractContextManager[Any]]) -> Output:
        call, program, given = self.call, self.program, self.inputs[job.index]
        with ExitStack() as stack:
            stream = job.index if call.probe is None else call.probe
            drawn = stack.enter_context(rng.own_streams(call.rng_seeds, stream, self.device))
            shard = stack.enter_context(scheduler.running(job))
            stack.enter_context(call.modes.applied())
            hooks = program.saved_tensor_hooks
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks) if hooks else plain_saved_tensors())
            leaves = [self._leaf(tensor) for tensor in given.tensors]
            # Copies, since forward may write to its arguments: a leaf forbids that, and a view would change some rows.
            copies = [(t if leaf is None else leaf).clone() for leaf, t in zip(leaves, given.tensors, strict=True)]
            args, kwargs = given.arguments.fill(copies)
            nodes, seed = private.node_count(), torch.initial_seed()
            with refusing_changes((args, kwargs), audit=call.trial), around(), interruptible():
                output = program.forward(*args, **kwargs)
            path = 1 + private.node_count() - nodes
            if torch.initial_seed() != seed:
                shard.findings.append(_SEEDS)
            counts = losses.note_counts(shard.losses)
            spec, pieces, values = combine.take_apart(
                *(output, program.rules, given.rows, args, kwargs),
                inferred=call.rules,
                terms=shard.losses,
                is_whole=call.shards == 1,
                parameters_in=self._parameters_in,
                fetch=partial(self._fetch, job.index),
            )
            shard.losses.clear()
        return Output(spec, pieces, *trees.extract(values), leaves, shard.findings, drawn, path, counts)

    def expect(self, index: int, outputs: list[Tensor]) -> None:
        """Note what a shard has given, since it will be recomputed."""
        self._expected[index] = [_summary(tensor) for tensor in outputs if tensor.requires_grad]

    def keep_inputs(self) -> None:
        """Keep the arguments and the surroundings, which the user may change before the backward pass."""
        self._surroundings = Surroundings()
        copies = {id(t): t for shard in self.inputs.values() for t in shard.tensors}
        copies = {key: t.detach().clone().requires_grad_(t.requires_grad) for key, t in copies.items()}
        self.inputs = {i: s._replace(tensors=[copies[id(t)] for t in s.tensors]) for i, s in self.inputs.items()}

    def recompute(self, scheduler: Scheduler, job: ShardJob) -> ShardGraph:
        output = self._surroundings.run(lambda: self.run(scheduler, job))
        pairs = zip(self._expected[job.index], (t for t in output.tensors if t.requires_grad), strict=False)
        for position, (before, tensor) in enumerate(pairs):
            eps = max(torch.finfo(tensor.dtype).eps, torch.finfo(torch.float32).eps)
            tolerance = eps ** (0.75 if tensor.is_cpu else 0.5)  # A GPU's kernels need not give the same bits twice.
            self._recomputed.setdefault((position, tolerance), []).append((_summary(tensor), before))
        return ShardGraph(job.index, job.rows, output.inputs, list(output.tensors))

    def refuse_other_outputs(self) -> None:
        """After all recomputations, so that the host waits for the device only once."""
        if not self._recomputed:
            return
        outputs, self._recomputed = self._recomputed, {}
        now, before = (
            torch.stack([sketch(torch.cat([pair[side].to(self.device) for pair in each])) for each in outputs.values()])
            for side in (0, 1)
        )
        distances = relative_distances(now, before)
        if any(distance > tolerance for distance, (_, tolerance) in zip(distances, outputs, strict=True)):
            raise TorchrelayError(
                "forward gave other outputs when a micro-batch was run again for the backward pass, so the gradient "
                "would be wrong. It reads something that has changed since, or draws from a generator that it makes "
                "itself. Pass recompute=False to parallelize."
            )

    def _fetch(self, index: int, path: str, rule: combine.Mean | None, count: losses.Count) -> float:
        """A `Mean` is a function of the arguments, so the host waits once for its weights in all shards.

        That is not done where the function could see something that `forward` has made.
        """
        if (index, path) not in self._weights:
            self._weights[index, path] = count
            has_state = self.call.trial or self.call.written - self.program.watch.statistics
            for other in self.inputs.values() if rule and not (has_state or callable(self.program.rules)) else ():
                if rule and (other.position, path) not in self._weights:
                    self._weights[other.position, path] = combine.weight_of(rule, *other.arguments.fill(other.tensors))
        return float(self._weights[index, path])

    def _parameters_in(self, value: Tensor) -> list[Tensor]:
        reached = walk.walk([value]).leaves
        return [tensor for tensor in self.dense if id(tensor) in reached]

    def _leaf(self, tensor: Tensor) -> Tensor | None:
        if not (tensor.requires_grad and self.call.modes.grad):
            return None
        leaf = tensor.detach().requires_grad_()
        refuse_outside_gradients(leaf, "an argument")
        return leaf


def _summary(output: Tensor) -> Tensor:
    """A few numbers that stand for an output. A copy of a small one takes one kernel, where a sketch takes ten."""
    if output.numel() <= _MOST_COPIED_VALUES and is_dense(output):
        return output.detach().clone(memory_format=torch.contiguous_format).view(-1)
    return sketch(output)
