"""The engine's check of its own results, on a few rows, before the real pass.

Every replica runs the same rows: a difference is code or state that did not reach it. One replica also runs some rows
whole, and as two shards: a difference means that samples mix. Since some mixing shows only in many rows, as a top-k
or a ghost batch norm does, the first call also tries two real shards, where that is cheap.

A difference counts only if it is far beyond what rounding does, which is measured by running again with the sums of
products disturbed in their last bits. To keep that small, a 16-bit module is tried in float32.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torchrelay._torch.tensors import relative_distances
from torchrelay.parallel.batch.plan import shard_sizes
from torchrelay.parallel.batch.split import Batch, ShardInput
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.context import logger
from torchrelay.parallel.replica import trace
from torchrelay.parallel.replica.graph import Call
from torchrelay.parallel.replica.probe import SPARE_BYTES, Prober, ProbeResult, Samples
from torchrelay.parallel.replica.runner import Program
from torchrelay.parallel.replica.widening import TooLarge
from torchrelay.parallel.state.watch import Slot

_LONGEST_GAP = 1024  # calls
_MARGIN = 8  # times the measured effect of rounding
# The least disturbance is 170 times float32's rounding, and flips far more of the ReLUs that gradients pass through.
_FLOAT32_GRADIENT_MARGIN = 3
_LEAST_OUTPUT_ERROR, _LEAST_GRADIENT_ERROR = 1e-4, 1e-2
_LEAST_DISTURBANCE = 2e-5
_MOST_WIDE_BYTES = 4 << 20  # of the arguments of two real shards


class Probes(NamedTuple):
    """The rows that one replica runs for the check. Any of the lists may be empty."""

    repeated: Sequence[ShardInput] = ()
    whole: Sequence[ShardInput] = ()  # each to be run alone
    halves: Sequence[ShardInput] = ()  # two for each of `whole`
    wide: Sequence[ShardInput] = ()  # two real shards as one, and then each of them


class Finding(NamedTuple):
    message: str
    fatal: bool = False
    slot: Slot | None = None  # the state that it is about


def is_due(number: int) -> bool:
    return number & (number - 1) == 0 or number % _LONGEST_GAP == 0


def choose_probes(batch: Batch, sizes: Sequence[int], number: int, *, repeats: bool, mixes: bool) -> Probes:
    """`sizes` are the real shards'. A half has one row only if some real shard does, since that is often special."""
    half = 1 if min(sizes) < 2 or batch.rows < 4 else min(4, max(2, sizes[0] // 4))
    start = number.bit_length() - 1
    start = start % (batch.rows // (2 * half)) * 2 * half if batch.rows > 1 else 0
    starts = [start] if mixes and batch.rows > 1 else []
    wide: list[ShardInput] = []
    if starts and number == 1 and batch.rows > 2 * half:
        starts.append(batch.rows - 2 * half)
        # A rank of a sharded job may have only one shard.
        pair = sizes[:2] if sum(sizes[:2]) <= batch.rows else shard_sizes(batch.rows, 2)
        (joined,) = batch.window(0, [sum(pair)])
        if joined.rows > 2 * half and sum(t.numel() * t.itemsize for t in joined.tensors) <= _MOST_WIDE_BYTES:
            wide = [joined, *batch.window(0, pair)]
    return Probes(
        batch.window(0, [min(2, sizes[0])]) if repeats else [],
        [shard for start in starts for shard in batch.window(start, [2 * half])],
        [shard for start in starts for shard in batch.window(start, [half, half])],
        wide,
    )


class _Distance(NamedTuple):
    outputs: float
    gradients: float

    def exceeds(self, limit: "_Distance") -> bool:
        return self.outputs > limit.outputs or self.gradients > limit.gradients


def run(link: Link, call: Call, program: Program, probes: Probes, shard_rows: int) -> list[Finding]:
    """Every replica calls this, before its shards."""
    prober = Prober(call, program, link.transport.device, shard_rows)
    # After the first call, the outputs are enough to tell the replicas apart. They may have seen different hooks run.
    repeater = replace(prober if call.trial else prober.without_gradients(), runs_hooks=False)
    findings = []
    if rows := list(probes.repeated or probes.halves[:1]):
        with _failures_logged():  # What forward caches out of our reach, such as a random matrix, must be the real one.
            replace(prober, holds_still=False, runs_hooks=bool(probes.whole)).without_gradients().run(rows)
    if probes.repeated:
        widened = repeater.in_float32()
        # The ranks of a job may hold different tensors, but must all make the same comparisons.
        is_agreed = len(set(link.share("the start of a check", widened and widened.call.modes.grad))) == 1
        findings += _finely(repeater, widened if is_agreed else None, partial(_compare_replicas, link, probes.repeated))
    if probes.whole:
        findings += _finely(prober, prober.in_float32(), partial(_try_cuts, probes))
    return findings


def _finely(prober: Prober, widened: Prober | None, compare: Callable[[Prober], list[Finding] | None]) -> list[Finding]:
    """Compare in float32, and in the real precision what that leaves out. `compare` gives None if it could not run."""
    if widened and (findings := compare(widened)) is not None:
        covers_all = widened.call.modes.grad == prober.call.modes.grad
        if findings or covers_all:
            return findings
    return compare(prober) or []


def _try_cuts(probes: Probes, prober: Prober) -> list[Finding] | None:
    for runs_hooks in (True, False):  # A hook may need what one that only watches has stored.
        with _failures_logged():
            return _compare_cuts(replace(prober, runs_hooks=runs_hooks), probes)
    return None


def _compare_cuts(prober: Prober, probes: Probes) -> list[Finding]:
    for index, whole in enumerate(probes.whole):
        prober, expected = _run_whole(prober, [whole])
        if findings := _compare_halves(prober, [whole], list(probes.halves[2 * index :][:2]), expected):
            return findings
        # A wrong sum or mean is one number, which may be right by chance, as when both halves choose one expert.
        if not expected.shapes:
            break
    if not (probes.wide and prober.call.sync_batch_norm):  # Without that, the user has chosen to depend on the cut.
        return []
    (joined, *pair), lean = probes.wide, prober.without_gradients()
    needed = lean.run([whole]).peak * joined.rows / whole.rows
    if needed > max(SPARE_BYTES, expected.peak * prober.shard_rows / whole.rows):  # what the real pass will take
        return []
    return _compare_halves(lean, [joined], pair, lean.run([joined]))


@contextmanager
def _failures_logged() -> Iterator[None]:
    """A module need not work on the check's rows. If it fails on the real ones too, the real pass will say so."""
    try:
        yield
    except Exception as error:
        logger.debug("Skipping a check: %s: %s", type(error).__name__, error)
        _drop_frames(error)


def _drop_frames(error: Exception) -> None:
    """They hold a probe's activations, and the error too, so only the garbage collector would free them."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


def _compare_replicas(link: Link, repeated: Sequence[ShardInput], prober: Prober) -> list[Finding] | None:
    """Every replica comes to the same result."""
    rows, own, limit = list(repeated), None, None
    with _failures_logged():
        prober, own = _run_whole(prober, rows)
    results = link.share("a check of the replicas", own)
    if (first := results[0]) is None:
        return None
    distances = {rank: _distance(result, first) for rank, result in enumerate(results) if result is not None}
    if not any(distance.exceeds(_tolerance(first)) for distance in distances.values()):
        return []
    with _failures_logged():
        own = prober.run(rows, traced=True)
        limit = _limit(prober, rows, own) if link.rank == 0 else None
    (first, limit), *others = link.share("a closer check of the replicas", (own, limit))
    for rank, (result, _) in enumerate(others, 1):
        if limit and result and _distance(result, first).exceeds(limit):
            message = (
                f"Replica {rank} computes other results than replica 0 from the same rows, first in "
                f"{_locate(prober, result, first, limit)}. Some code or state differs there: a source file that "
                "was edited after it was imported, a library's data, a context variable, or something found by "
                "getattr. Restart the script after an edit, and keep what forward depends on in the module."
            )
            return [Finding(message)]
    return []


def _run_whole(prober: Prober, whole: list[ShardInput]) -> tuple[Prober, ProbeResult]:
    """The result, and the prober that could afford it."""
    try:
        return prober, prober.run(whole)
    except TooLarge as error:
        _drop_frames(error)
        prober = prober.without_gradients()
        return prober, prober.run(whole)


def _compare_halves(
    prober: Prober, whole: list[ShardInput], halves: list[ShardInput], expected: ProbeResult
) -> list[Finding]:
    found = prober.run(halves)
    if odd := sorted(path for path, _ in set(expected.shapes.items()) ^ set(found.shapes.items())):
        message = (
            f"{odd[0]} has a value for each sample, but its combine rule would add up or average different samples' "
            "values. Join it on its batch dimension, or use 'items' for a list. If the output differs between training "
            "and evaluation, pass a function from the output to the rules as `combine`."
        )
        return [Finding(message, fatal=True)]
    distance = _distance(found, expected)
    if found.streams != expected.streams or not distance.exceeds(_tolerance(expected)):
        return _compare_counts(prober.counts(), expected.counts[0], *found.counts)
    if not distance.exceeds(limit := _limit(prober, whole, expected)):
        return []
    if expected.streams and not _draws_once_a_batch(prober, whole, halves):
        return []
    where = _locate(prober, prober.run(halves, traced=True), prober.run(whole, traced=True), limit)
    what = "outputs" if distance.outputs > limit.outputs else "gradients"
    message = (
        f"The module's {what} depend on how the batch is cut, first in {where}, so they are not one device's: samples "
        "mix there, or it looks at the batch's size or a row's position. For a sum or a count over the batch, use "
        "torchrelay.all_sum. For other mixing, parallelize the layers around it. If the batch is not on dimension 0, "
        "say so in `split` and `combine`. If forward pads, pad to the input's length (total_length). If it is a loss, "
        "give it the `combine` rule that fits, or compute it outside the module. A ghost batch norm needs "
        "sync_batch_norm=False, and shards that hold whole ghost batches."
    )
    return [Finding(message)]


def _draws_once_a_batch(prober: Prober, whole: list[ShardInput], halves: list[ShardInput]) -> bool:
    """Then any rows get the same numbers, as with mixup's. Draws for each row could take as many bits by chance."""
    others = (prober.without_gradients().reseeded(offset) for offset in (1, 2))
    return all(other.run(whole).streams == other.run(halves).streams for other in others)


def _compare_counts(before: dict[Slot, float], *after: dict[Slot, float]) -> list[Finding]:
    """Shards of one size write the same count, and so the real pass finds no fault with it."""
    for slot, old in before.items():
        whole, first, second = (counts.get(slot, old) - old for counts in after)
        if old and first and second and math.isclose(whole, first + second, rel_tol=_LEAST_OUTPUT_ERROR):
            message = (
                f"forward counts rows in {slot.describe()}, but the module keeps only the first shard's count. Count "
                "the whole batch's with torchrelay.all_sum(len(x))."
            )
            return [Finding(message, slot=slot)]
    return []


def _tolerance(result: ProbeResult) -> _Distance:
    root = math.sqrt(result.eps)
    return _Distance(max(root, _LEAST_OUTPUT_ERROR), max(root, _LEAST_GRADIENT_ERROR))


def _errors(found: Samples, expected: Samples, floor: float = 0.0) -> dict[str, float]:
    names = list(dict.fromkeys(found.names + expected.names))
    return dict(zip(names, relative_distances(found.rows(names), expected.rows(names), floor), strict=True))


def _gradient_errors(found: ProbeResult, expected: ProbeResult) -> dict[str, float]:
    # A gradient that is zero on paper, like a bias's before batch norm, is all rounding. Its fellows set its scale.
    floor = 0.01 * expected.gradients.table.nan_to_num(0, 0, 0).norm(dim=1).max().item()
    return _errors(found.gradients, expected.gradients, floor)


def _distance(found: ProbeResult, expected: ProbeResult) -> _Distance:
    outputs, gradients = _errors(found.outputs, expected.outputs), _gradient_errors(found, expected)
    return _Distance(max(outputs.values(), default=0.0), max(gradients.values(), default=0.0))


def _limit(prober: Prober, shards: list[ShardInput], undisturbed: ProbeResult) -> _Distance:
    """The largest distance that rounding could explain. Opposite disturbances flip any near tie between them."""
    size = max(2 * undisturbed.eps, _LEAST_DISTURBANCE)
    noises = [_distance(prober.run(shards, disturbance=sign * size), undisturbed) for sign in (1, -1)]
    margins = _MARGIN, _FLOAT32_GRADIENT_MARGIN if size == _LEAST_DISTURBANCE else _MARGIN
    columns = zip(_tolerance(undisturbed), margins, *noises, strict=True)
    return _Distance(*(max(least, margin * max(noise)) for least, margin, *noise in columns))


def _locate(prober: Prober, found: ProbeResult, expected: ProbeResult, limit: _Distance) -> str:
    if _distance(found, expected).outputs > limit.outputs:
        layer = trace.first_difference(expected.events[0], found.events, _tolerance(expected).outputs)
        return trace.describe_layer(prober.program.watch.layers, layer)
    wrong = [name for name, error in _gradient_errors(found, expected).items() if error > limit.gradients]
    order = [str(slot) for slot in prober.program.watch.tensors]
    last = max((name for name in wrong if name in order), key=order.index, default="")
    where = trace.describe_layer(prober.program.watch.layers, last.rpartition(".")[0])
    return f"the backward pass through {where}, or through what follows it"
