"""The engine's check of its own results, on a few rows, before the real pass.

Every replica runs the same rows: a difference is code or state that did not reach it. One replica also runs some rows
whole, and as two shards: a difference means that samples mix. A difference counts only if it is far beyond what
rounding does, which is measured by running again with the sums of products disturbed in their last bits.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchrelay._torch import private, trees
from torchrelay._torch.module_state import emptied
from torchrelay._torch.tensors import relative_distances, widened
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.split import Batch, ShardInput
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.sums import GradientSum, Key, LocalSum
from torchrelay.parallel.comm.transport import Local, SumLayout
from torchrelay.parallel.context import logger
from torchrelay.parallel.replica import backward, forward, trace
from torchrelay.parallel.replica.graph import Call
from torchrelay.parallel.replica.runner import Program
from torchrelay.parallel.state.writes import is_presumed_constant

_MARGIN = 8  # times the measured effect of rounding
_LEAST_OUTPUT_ERROR, _LEAST_GRADIENT_ERROR = 1e-4, 1e-2
_LEAST_DISTURBANCE = 2e-5
_MOST_SAVED_BYTES = 32 << 20  # of activations, where the rows are more than a real shard has
_MOST_DRAWS = 3000  # With constant draws, a loop that waits for a lucky one would never end.
_PATTERN_LENGTH = 4099  # a prime, so that no two rows are likely to get the same values
_ROUNDING_OPERATIONS = ("mm", "conv", "norm", "attention", "rnn", "sum", "mean")


class Probes(NamedTuple):
    """The rows that one replica runs for the check. Any of the lists may be empty."""

    repeated: list[ShardInput]
    whole: list[ShardInput]
    halves: list[ShardInput]


class Finding(NamedTuple):
    message: str
    fatal: bool = False


def is_due(number: int) -> bool:
    return number & (number - 1) == 0


def choose_probes(batch: Batch, sizes: Sequence[int], number: int, *, repeats: bool, mixes: bool) -> Probes:
    """`sizes` are the real shards'. A half has one row only if some real shard does, since that is often special."""
    half = 1 if min(sizes) < 2 or batch.rows < 4 else min(4, max(2, sizes[0] // 4))
    start = number.bit_length() - 1
    start = start % (batch.rows // (2 * half)) * 2 * half if batch.rows > 1 else 0
    mixes = mixes and batch.rows > 1
    return Probes(
        batch.window(0, [min(2, sizes[0])]) if repeats else [],
        batch.window(start, [2 * half]) if mixes else [],
        batch.window(start, [half, half]) if mixes else [],
    )


class _Skipped(Exception):
    """The check cannot tell anything about this module, or not without being noticed."""


class _TooLarge(Exception):
    """Gradients would take more memory than the real pass does."""


class _Samples(NamedTuple):
    """A row of values for each of several tensors, in one table, since there may be thousands."""

    names: list[str]
    table: Tensor

    @classmethod
    def of(cls, samples: dict[str, Tensor]) -> "_Samples":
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


class _Result(NamedTuple):
    """Samples of what one run computed."""

    outputs: _Samples
    shapes: dict[str, tuple[int, ...]]  # of the outputs that are summed or averaged
    gradients: _Samples
    eps: float  # of the coarsest type that any operation gave
    is_random: bool  # It drew from Python's or NumPy's generator, which cannot be held still.
    events: list[list[trace.Event]]


class _Distance(NamedTuple):
    outputs: float
    gradients: float

    def exceeds(self, limit: "_Distance") -> bool:
        return self.outputs > limit.outputs or self.gradients > limit.gradients


def run(link: Link, call: Call, program: Program, probes: Probes, shard_rows: int) -> list[Finding]:
    """Every replica calls this, before its shards."""
    prober = _Prober(call, program, link.transport.device, shard_rows)
    # After the first call, the outputs are enough to tell the replicas apart.
    repeater = prober if call.trial else prober.without_gradients()
    findings = _compare_replicas(link, repeater, probes.repeated) if probes.repeated else []
    if probes.whole:
        with _failures_logged():
            findings += _compare_halves(prober, probes.whole, probes.halves)
    return findings


@contextmanager
def _failures_logged() -> Iterator[None]:
    """A module need not work on the check's rows. If it fails on the real ones too, the real pass will say so."""
    try:
        yield
    except Exception as error:
        logger.debug("Skipping a check: %s: %s", type(error).__name__, error)


def _compare_replicas(link: Link, prober: "_Prober", rows: list[ShardInput]) -> list[Finding]:
    own = limit = None
    with _failures_logged():
        own = prober.run(rows)
    results = link.share("a check of the replicas", own)
    if (first := results[0]) is None:
        return []
    distances = {rank: _distance(result, first) for rank, result in enumerate(results) if result is not None}
    if not any(distance.exceeds(_tolerance(first)) for distance in distances.values()):
        return []
    with _failures_logged():
        own = prober.run(rows, traced=True)
        limit = prober.limit(rows, own) if link.rank == 0 else None
    (first, limit), *others = link.share("a closer check of the replicas", (own, limit))
    for rank, (result, _) in enumerate(others, 1):
        if link.rank == 0 and limit and result and _distance(result, first).exceeds(limit):
            message = (
                f"Replica {rank} computes other results than replica 0 from the same rows, first in "
                f"{prober.locate(result, first, limit)}. Some code or state is not the same there: a source file that "
                "was edited after it was imported, a library's data, an environment variable, or something found by "
                "getattr. Restart the script after an edit, and keep what forward depends on in the module."
            )
            return [Finding(message)]
    return []


def _compare_halves(prober: "_Prober", whole: list[ShardInput], halves: list[ShardInput]) -> list[Finding]:
    try:
        expected = prober.run(whole)
    except _TooLarge:
        prober = prober.without_gradients()
        expected = prober.run(whole)
    found = prober.run(halves)
    if odd := sorted(path for path, _ in set(expected.shapes.items()) ^ set(found.shapes.items())):
        message = (
            f"{odd[0]} has a value for each sample, but its combine rule would add up or average different samples' "
            "values. Join it on its batch dimension, or use 'items' for a list. If the output differs between training "
            "and evaluation, pass a function from the output to the rules as `combine`."
        )
        return [Finding(message, fatal=True)]
    distance = _distance(found, expected)
    if expected.is_random or not distance.exceeds(_tolerance(expected)):
        return []
    if not distance.exceeds(limit := prober.limit(whole, expected)):
        return []
    where = prober.locate(prober.run(halves, traced=True), prober.run(whole, traced=True), limit)
    what = "outputs" if distance.outputs > limit.outputs else "gradients"
    message = (
        f"The module's {what} depend on how the batch is cut, first in {where}, so they are not one device's: samples "
        "mix there, or it looks at the batch's size or a row's position. For a sum or a count over the batch, use "
        "torchrelay.all_sum. For other mixing, parallelize the layers around it. If the batch is not on dimension 0, "
        "say so in `split` and `combine`. If forward pads, pad to the input's length (total_length). If it is a loss, "
        "give it the `combine` rule that fits, or compute it outside the module."
    )
    return [Finding(message)]


def _tolerance(result: _Result) -> _Distance:
    root = math.sqrt(result.eps)
    return _Distance(max(root, _LEAST_OUTPUT_ERROR), max(root, _LEAST_GRADIENT_ERROR))


def _errors(found: _Samples, expected: _Samples, floor: float = 0.0) -> dict[str, float]:
    names = list(dict.fromkeys(found.names + expected.names))
    return dict(zip(names, relative_distances(found.rows(names), expected.rows(names), floor), strict=True))


def _gradient_errors(found: _Result, expected: _Result) -> dict[str, float]:
    # A gradient that is zero on paper, like a bias's before batch norm, is all rounding. Its fellows set its scale.
    floor = 0.01 * expected.gradients.table.nan_to_num(0, 0, 0).norm(dim=1).max().item()
    return _errors(found.gradients, expected.gradients, floor)


def _distance(found: _Result, expected: _Result) -> _Distance:
    outputs, gradients = _errors(found.outputs, expected.outputs), _gradient_errors(found, expected)
    return _Distance(max(outputs.values(), default=0.0), max(gradients.values(), default=0.0))


@dataclass
class _Prober:
    call: Call
    program: Program
    device: torch.device
    shard_rows: int

    def without_gradients(self) -> "_Prober":
        return replace(self, call=self.call._replace(modes=self.call.modes._replace(grad=False)))

    def limit(self, shards: list[ShardInput], undisturbed: _Result) -> _Distance:
        """The largest distance that rounding could explain. Opposite disturbances flip any near tie between them."""
        size = max(2 * undisturbed.eps, _LEAST_DISTURBANCE)
        noises = [_distance(self.run(shards, disturbance=sign * size), undisturbed) for sign in (1, -1)]
        return _Distance(
            *(max(least, _MARGIN * max(noise)) for least, *noise in zip(_tolerance(undisturbed), *noises, strict=True))
        )

    def locate(self, found: _Result, expected: _Result, limit: _Distance) -> str:
        if _distance(found, expected).outputs > limit.outputs:
            layer = trace.first_difference(expected.events[0], found.events, _tolerance(expected).outputs)
            return trace.describe_layer(self.program.watch.layers, layer)
        wrong = [name for name, error in _gradient_errors(found, expected).items() if error > limit.gradients]
        order = [str(slot) for slot in self.program.watch.tensors]
        last = max((name for name in wrong if name in order), key=order.index, default="")
        where = trace.describe_layer(self.program.watch.layers, last.rpartition(".")[0])
        return f"the backward pass through {where}, or through what follows it"

    def run(self, shards: list[ShardInput], *, disturbance: float = 0.0, traced: bool = False) -> _Result:
        """A forward and a backward pass of their own, which leave no trace."""
        modes = self.call.modes._replace(inference=False)
        call = Call(modes, self.call.rng_seeds, sum(shard.rows for shard in shards), rounds=len(shards))
        call = call._replace(sync_batch_norm=len(shards) > 1, written=self.call.written, traced=traced, dry=True)
        program = self.program._replace(saved_tensor_hooks=self._budget() if call.rows > self.shard_rows else None)
        probing = _Probing(self._constants(), disturbance)
        with self._unnoticed():
            with probing:
                ahead = forward.run(Link(_Sampling(self.device)), call, lambda: forward.Task(program, shards))
            # The mode is slow. Backward needs it only to be disturbed, or to draw as forward did when it checkpoints.
            with probing if disturbance or probing.draws else nullcontext():
                outputs, gradients = self._finish(ahead)
        reduced = {piece.path for piece in ahead.shards[0].report.pieces if piece.is_reduced}
        coarse = self.device.type == "cuda" or torch.get_float32_matmul_precision() != "highest"  # TensorFloat-32
        return _Result(
            outputs=_Samples.of({path: trace.sample(tensor) for path, tensor in outputs.items()}),
            shapes={path: tuple(tensor.shape) for path, tensor in outputs.items() if path in reduced},
            gradients=_Samples.of(gradients),
            eps=max(1e-3 if coarse and dtype == torch.float32 else torch.finfo(dtype).eps for dtype in probing.dtypes),
            is_random=any(shard.report.drawn - {"torch"} for shard in ahead.shards),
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
        torch.autograd.backward(roots, [_pattern(root) for root in roots])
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
        tensors = self.program.watch.tensors.items()
        return [t for slot, t in tensors if is_presumed_constant(slot, t) and slot not in self.call.written]

    def _budget(self) -> private.SavedTensorHooks:
        seen = {private.storage_id(tensor.untyped_storage()) for tensor in self.program.tensors}
        saved = 0

        def pack(tensor: Tensor) -> Tensor:
            nonlocal saved
            if tensor.layout is torch.strided and private.storage_id(tensor.untyped_storage()) not in seen:
                saved += tensor.nbytes
            if saved > _MOST_SAVED_BYTES:
                raise _TooLarge
            return tensor.detach()

        return pack, lambda tensor: tensor

    @contextmanager
    def _unnoticed(self) -> Iterator[None]:
        """Set aside the hooks on the layers, except torch's own, which compute weights."""
        tables = [t for layer in self.program.watch.layers.values() for t in private.call_hook_tables(layer) if t]
        torchs = [(table, {key: hook for key, hook in table.items() if _is_torchs(hook)}) for table in tables]
        data = [(tensor, tensor.data) for tensor in self._constants()]
        flags = [(tensor, tensor.requires_grad) for tensor in self.program.tensors if tensor.is_leaf]
        with ExitStack() as stack:
            stack.enter_context(private.compiler_paused())
            stack.enter_context(emptied(tables))
            for table, hooks in torchs:
                table.update(hooks)
            try:
                yield
            finally:
                for tensor, flag in flags:
                    if tensor.is_leaf and tensor.requires_grad != flag:
                        tensor.requires_grad_(flag)
                for tensor, memory in data:
                    if tensor.data_ptr() != memory.data_ptr():
                        tensor.data = memory


def _is_torchs(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.nn.")


@functools.cache
def _irregular(device: torch.device) -> Tensor:
    """Made without a random operation, which would be held still."""
    return torch.tensor(
        [math.sin(step**2) for step in range(1, _PATTERN_LENGTH + 1)], dtype=torch.float32, device=device
    )


def _pattern(like: Tensor) -> Tensor:
    repeats = -(-like.numel() // _PATTERN_LENGTH)
    return _irregular(like.device).to(like.dtype).repeat(repeats)[: like.numel()].view(like.shape)


class _Operator(NamedTuple):
    is_random: bool
    communicates: bool
    written: list[str]
    rounds: bool  # by an amount that depends on the order of a sum
    normalises: bool

    @staticmethod
    @functools.cache
    def of(func: Any) -> "_Operator":
        name, written = func.name(), private.written_arguments(func)
        rounds = not written and any(word in name for word in _ROUNDING_OPERATIONS)
        return _Operator(
            torch.Tag.nondeterministic_seeded in func.tags, "c10d" in func.namespace, written, rounds, "norm" in name
        )


class _Probing(trace.HeldStill):
    """Holds random operations still, disturbs sums of products, and stops before anything that could not be undone."""

    def __init__(self, constants: list[Tensor], disturbance: float) -> None:
        super().__init__()
        self.dtypes = {torch.float64}
        self._constants = {private.storage_id(tensor.untyped_storage()) for tensor in constants}
        self._disturbance = disturbance
        self.draws = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = _Operator.of(func)
        self.draws += operator.is_random
        if operator.communicates or self.draws > _MOST_DRAWS:
            raise _Skipped(f"forward calls {func}")
        if operator.written:
            given = dict(zip(private.argument_names(func), args, strict=False)) | (kwargs or {})
            for target in map(given.get, operator.written):
                for tensor in target if isinstance(target, list | tuple) else [target]:
                    if (
                        tensor is not None
                        and not tensor.is_sparse
                        and private.storage_id(tensor.untyped_storage()) in self._constants
                    ):
                        raise _Skipped("forward writes to a parameter or a large buffer")
        disturbs = self._disturbance and operator.rounds
        if disturbs and operator.normalises and _is_float(args[0]):  # Subtracting a large mean magnifies its rounding.
            args = (self._disturbed(args[0].clone()), *args[1:])
        result = (
            super().__torch_dispatch__(func, types, args, kwargs)
            if operator.is_random
            else func(*args, **(kwargs or {}))
        )
        if _is_float(first := result[0] if isinstance(result, tuple) and result else result):
            self.dtypes.add(first.dtype)
            if disturbs:
                self._disturbed(first)
        return result

    def _disturbed(self, tensor: Tensor) -> Tensor:
        return tensor.mul_(_pattern(tensor).mul_(self._disturbance).add_(1))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout is torch.strided


class _SampledSum(LocalSum):
    def add(self, key: Key, gradient: Tensor) -> None:
        super().add(key, trace.sample(gradient))


class _Sampling(Local):
    """Keeps a few values of each gradient, so that no copy of them all is ever held."""

    def gradient_sum(self, layout: SumLayout) -> GradientSum:
        return _SampledSum(ordered=True)
