"""The check's comparisons. Every replica is given the rows of two real shards, and they share the work out.

- The same rows on every replica show code or state that did not reach one of them.
- A shard, and the same with half its rows swapped for others, show samples that mix. Shapes, kernels and random draws
  are the same in both runs, so a sound module gives the same bits, however deep it is and in any precision.
- Two shards, and the same rows as one, show a dependence on the batch's size or on a row's position, a wrong `combine`
  rule, state that counts rows, and random draws that are meant once a batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._torch import private, trees
from torchrelay._torch.tensors import digests, irregular, widened
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.split import Batch, ShardInput
from torchrelay.parallel.check import trace
from torchrelay.parallel.check.probe import (
    GRADIENTS,
    OUTPUTS,
    STATE,
    SUMS,
    NeedsActivations,
    Prober,
    Sample,
    Tensors,
    distances,
)
from torchrelay.parallel.check.verdict import (
    EQUAL_ROWS,
    EVENTS,
    Errors,
    Status,
    Verdict,
    beyond,
    describe_layer,
    unexplained,
)
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.context import CannotCut
from torchrelay.parallel.replica import forward
from torchrelay.parallel.replica.graph import Call
from torchrelay.parallel.replica.modes import limited_threads
from torchrelay.parallel.replica.runner import Program

_EPS = torch.finfo(torch.float32).eps  # A module in float64 may compute some things in float32.
_SPARE_BYTES = 32 << 20  # of activations, for rows that are more than a real shard has
_NOISE_RUNS = 6  # at most, since the first that explains a difference is the last
_OTHER_SEEDS = 8
_LARGE_SCALE = 2.0**20
_LEAST_SHUFFLED = 16  # rows in all
_AGREES = Verdict(Status.AGREES)


class Task(NamedTuple):
    """What the replicas are asked."""

    sizes: list[int]  # of the real shards whose rows they are given
    infers: bool = False  # Only find the `combine` rules that are missing.
    joins: bool = True  # False leaves out the comparison with the rows as one shard.
    is_thorough: bool = False  # Spare no memory.


def run(link: Link, call: Call, task: Task, prepare: Callable[[], tuple[Program, list[ShardInput]]]) -> Any:
    """Every replica calls this, and each caller gets the `Verdict`, or the rules. `prepare` gives the packed rows."""

    def work() -> Any:
        program, (packed,) = prepare()
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in packed.tensors]
        seeds, modes = link.share("the start of a check", call.rng_seeds)[0], call.modes._replace(inference=False)
        probing = call._replace(modes=modes, rng_seeds=seeds, recompute=False, sync_batch_norm=True, threads=None)
        prober = Prober(probing, program, link.transport.device, Batch.unpacked(packed._replace(tensors=leaves)))
        return _inferred_rules(prober, task) if task.infers else _Check(prober, task, call.sync_batch_norm).run(link)

    with limited_threads(call.threads), torch.autograd.set_multithreading_enabled(False):
        answers = link.run("the end of a check", work)
    if task.infers:
        return answers[0]
    faults = (verdict for verdict in answers if verdict.status is not Status.AGREES)
    return next(faults, answers[0]._replace(error=max(verdict.error for verdict in answers)))


def _inferred_rules(prober: Prober, task: Task) -> dict[str, Any]:
    """From the outputs' shapes for some rows, and for twice as many."""
    values: list[dict[str, Any]] = []

    def read(spec: Any, pieces: list[list[combine.Piece]], own: list[list[Any]]) -> Tensors:
        pairs = zip(pieces[0], own[0], strict=True)
        values.append(
            {p.path: v for p, v in pairs if p.rule in (0, combine.SAME) and isinstance(v, Tensor | int | float)}
        )
        return {}

    prober, (first, second) = replace(prober, read=read, call=prober.call._replace(rules={})), _sides(prober, task)
    try:
        _lean(prober, lambda lean: (lean.run(first), lean.run(sorted(first + second))), most_saved=0)
    except Exception:  # The check will meet the same error, and say so.
        return {}
    part, whole = values[-2:]
    rules = {path: combine.infer(part[path], len(first), whole[path], 2 * len(first)) for path in part.keys() & whole}
    return {path: rule for path, rule in rules.items() if rule != 0}


def _sides(prober: Prober, task: Task) -> tuple[list[int], list[int]]:
    """The rows of the first shard, and as many others. With one row there would be none to keep and to swap."""
    count, rows = max(2, task.sizes[0]), prober.batch.rows
    return list(range(count)), [(row + (count if count < rows else 1)) % rows for row in range(count)]


def _lean(prober: Prober, work: Callable[[Prober], Any], *, most_saved: float) -> Any:
    """Do `work` without keeping more activations than that, if `forward` can do without."""
    try:
        return work(replace(prober, most_saved=most_saved))
    except (NeedsActivations, RuntimeError) as error:
        if not (isinstance(error, NeedsActivations) or "saved tensor hooks" in str(error)):  # as torch.func says
            raise
    return work(prober)


class _Check:
    def __init__(self, prober: Prober, task: Task, sync_batch_norm: bool) -> None:
        self._prober, self._task, self._sync_batch_norm = prober, task, sync_batch_norm
        self._watch = prober.program.watch
        self._averaged = set(forward.averaged_statistics(self._watch, sync_batch_norm=sync_batch_norm))
        self._replicas_have_same_bits = True
        self._eps = _coarsest_eps(prober)
        self._rounding = self._eps**0.75  # what a few operations with other shapes may change
        self._first, self._second = _sides(prober, task)
        # The first row is swapped and the last is kept, so that what runs along the batch shows.
        inner = (irregular(len(self._first) - 2, torch.device("cpu")).argsort() + 1).tolist()
        self._kept = sorted([*inner[: len(inner) // 2], len(self._first) - 1])

    def run(self, link: Link) -> Verdict:
        swapper, base = replace(self._prober, read=partial(_kept_outputs, self._kept), tape={}), None
        try:
            base = swapper.run(self._first)
            verdict = _AGREES
        except Exception as error:
            verdict = _unknown(error)
        if base is not None:  # Its trial has shown what forward writes.
            call = swapper.call._replace(written=swapper.call.written | base.writes.keys(), trial=False, audit=False)
            self._prober, swapper = replace(self._prober, call=call), replace(swapper, call=call)
        replicas = self._compare_replicas(link, swapper, base, verdict) if link.transport.size > 1 else _AGREES
        if base is None:
            return verdict if replicas.status is Status.AGREES else replicas
        try:
            verdict = self._compare_swaps(swapper, base) if link.rank == 0 else _AGREES
            # A shuffle of a few rows may well leave the kept ones among themselves. torch's are held in `joined`.
            for offset in range(
                _LEAST_SHUFFLED // len(self._first) if link.rank == 0 and base.drawn - {"torch"} else 0
            ):
                if verdict.status is Status.AGREES:
                    other = replace(swapper.reseeded(offset + 1), tape={})
                    verdict = self._compare_swaps(other, other.run(self._first))
            is_joiner = link.rank == link.transport.size - 1 and self._task.joins
            if is_joiner and verdict.status is replicas.status is Status.AGREES:
                verdict = self._compare_joined(base)._replace(weakness=verdict.weakness)
            if link.rank == 0 and self._task.joins and verdict.status is Status.AGREES:
                verdict = verdict._replace(is_linear=self._is_linear(swapper, base))
            if link.rank == 0 and self._task.joins and swapper.call.ordered and swapper.device.type != "cpu":
                is_same = _has_same_bits(replace(swapper, tape={}).run(self._first), base)
                verdict = verdict._replace(is_repeatable=is_same and self._replicas_have_same_bits)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            verdict = _unknown(error)
        return replicas if verdict.status is Status.AGREES and replicas.status is not Status.AGREES else verdict

    # The same rows on every replica

    def _compare_replicas(self, link: Link, swapper: Prober, base: Sample | None, verdict: Verdict) -> Verdict:
        """Every replica comes to the same verdict."""
        first, *others = everyones = link.share("a check of the replicas", base and _portable(base))
        if None in everyones:
            reasons = link.share("a failure in a check", verdict.reason)
            rank = next(rank for rank, reason in enumerate(reasons) if reason)
            message = f"Replica {rank} fails on rows that another can run. {reasons[rank]}"
            return _AGREES if all(reasons) else Verdict(Status.DIFFERS, message, is_repairable=False)
        self._replicas_have_same_bits = all(_has_same_bits(other, first) for other in others)
        if not any(beyond(_errors([other], [first]), self._limits(2 * _EPS)) for other in others):
            return _AGREES
        tracer = replace(swapper, select=lambda tensor: tensor)
        first, *others = link.share("a closer check of the replicas", _portable(tracer.run(self._first)))
        verdict = _AGREES
        for rank, other in enumerate(others, 1) if link.rank == 0 else ():
            noises = (_errors([each.run(self._first)], [first]) for each in self._disturbed(tracer))
            if errors := unexplained(beyond(_errors([other], [first]), self._limits(self._rounding)), noises):
                message = (
                    f"Replica {rank} computes other results than replica 0 from the same rows, first in {{}}. Some "
                    "code or state differs there, such as a file that was edited after it was imported, a context "
                    "variable, or an attribute that one rank has set. Keep what forward reads in the module."
                )
                verdict = self._differs(errors, message)._replace(is_repairable=False)
                break
        return link.share("the verdict on the replicas", verdict)[0]

    # A shard, and the same with half its rows swapped

    def _compare_swaps(self, swapper: Prober, base: Sample) -> Verdict:
        try:
            return self._compare_sides(swapper, self._first, self._second, base)
        except (RuntimeError, ValueError, AssertionError):  # The rows may have to stay sorted, as by their lengths.
            last = self._prober.batch.rows - 1
            first, second = ([min(2 * row + side, last) for row in self._first] for side in (0, 1))
            swapper = replace(swapper, tape={})
            return self._compare_sides(swapper, first, second, swapper.run(first))

    def _compare_sides(self, swapper: Prober, first: list[int], second: list[int], base: Sample) -> Verdict:
        """With a and c in the kept places, and b and d in the others: f(a, b) + f(c, d) = f(a, d) + f(c, b)."""
        kept, sides = set(self._kept), (first, second)
        mixes = [
            [sides[ours if row in kept else theirs][row] for row in range(len(first))]
            for ours, theirs in ((0, 0), (0, 1), (1, 1), (1, 0))
        ]
        mixes = mixes if base.sketches[SUMS].names else mixes[:2]

        def compare(runs: list[Sample]) -> Errors:
            found, expected = runs[1::2], runs[::2]
            return _errors(found, expected, (SUMS, GRADIENTS)) | _errors(found[:1], expected[:1], (OUTPUTS,))

        runs = [base, *map(swapper.run, mixes[1:])]
        if fault := self._other_writes(runs[0], runs[1], base.writes.keys() | runs[1].writes.keys()):
            return fault
        exact = dict.fromkeys((OUTPUTS, EVENTS), 2 * _EPS) | {SUMS: self._rounding}
        exact[GRADIENTS] = (
            self._rounding if len(mixes) > 2 else 8 * _EPS if self._prober.device.type == "cpu" else self._eps
        )
        inputs = [digests(self._prober.batch.take(rows).packed().tensors) for rows in mixes[:2]]
        is_finite = all(s.table.isfinite().all() for run in runs for s in run.sketches.values())
        is_blind = not is_finite or self._has_zero_weights(base)
        agrees = _AGREES._replace(weakness=EQUAL_ROWS if inputs[0] == inputs[1] else "values" if is_blind else None)
        if not beyond(compare(runs), exact):
            return agrees

        # Routed experts or packed sequences give the runs tensors of other shapes, which round and draw otherwise.
        swapper = replace(swapper, watches=True)
        runs = list(map(swapper.run, mixes))
        watched = [run.operations[0] for run in runs]
        is_exact = len({each.digest for each in watched}) == 1 and not any(each.reorders for each in watched)
        if not is_exact and "torch" in base.drawn:
            swapper = replace(swapper, holds=True, tape={})
            runs = list(map(swapper.run, mixes))
        if not (errors := beyond(compare(runs), exact if is_exact else self._limits(self._rounding))):
            return agrees
        again = _errors([swapper.run(first)], runs[:1])
        if unrepeatable := beyond(again, dict.fromkeys(again, self._eps**0.5) | {GRADIENTS: torch.inf}):
            tracer = replace(swapper, select=lambda tensor: tensor)
            unrepeatable |= beyond(_errors([tracer.run(first)], [tracer.run(first)], ()), exact)
            message = "The module gives other results each time for the same rows and seeds, first in {}."
            return self._differs(unrepeatable, message)._replace(status=Status.UNKNOWN)
        rounds = not is_exact or len(mixes) > 2
        noises = (_errors([each.run(first)], runs[:1]) for each in self._disturbed(swapper) if rounds)
        if is_exact:  # The kept rows' outputs have no excuse.
            noises = (noise | {OUTPUTS: {}} for noise in noises)
        if not (errors := unexplained(unexplained(errors, [again]), noises)):
            return agrees
        tracer = replace(swapper, select=partial(_kept_rows, self._kept, len(first)))
        events = _errors([tracer.run(mixes[1])], [tracer.run(first)], ())
        errors |= (
            beyond(events, exact if is_exact else self._limits(self._rounding)) if errors.keys() - {GRADIENTS} else {}
        )
        return self._differs(errors, "The module's results depend on how the batch is cut: samples mix, first in {}.")

    def _has_zero_weights(self, base: Sample) -> bool:
        """Whether a layer that starts at zero hides others, until it has been trained."""
        if GRADIENTS not in base.sketches or base.sketches[GRADIENTS].table[1:].any(1).all():
            return False
        return any(t.requires_grad and t.dim() > 1 and not t.any() for t in self._watch.tensors.values())

    def _is_linear(self, swapper: Prober, base: Sample) -> bool:
        """False for a backward pass that clips gradients, even if only under a large loss scale."""
        if swapper.call.needs_scale or not (swapper.call.ordered and base.sketches[SUMS].names):
            return True  # It will not be run before the loss's gradient is known.
        scaled = replace(swapper, scale=_LARGE_SCALE).run(self._first)
        return not beyond(_errors([scaled], [base], (GRADIENTS,)), self._limits(self._eps**0.5))

    # Two shards, and the same rows as one

    def _compare_joined(self, base: Sample) -> Verdict:
        sizes, prober = self._task.sizes, replace(self._prober, holds="torch" in base.drawn)
        with self._batch_norm_frozen():
            if self._task.is_thorough:
                return self._compare_cut(prober, sizes)[0]
            try:
                verdict, has_gradients = _lean(prober, partial(self._compare_cut, sizes=sizes), most_saved=_SPARE_BYTES)
                if has_gradients or verdict.status is not Status.AGREES or GRADIENTS not in base.sketches:
                    return verdict
            except torch.OutOfMemoryError:
                if sizes[0] < 2:
                    raise
            # One shard and its halves take no more memory than the real pass. A half of one row is often special.
            halves = [sizes[0] - sizes[0] // 2, sizes[0] // 2]
            return self._compare_cut(prober, halves)[0] if halves[1] > 1 else _AGREES

    def _compare_cut(self, prober: Prober, sizes: list[int]) -> tuple[Verdict, bool]:
        """The verdict, and whether it covers the gradients."""
        rows = range(sum(sizes))
        cut, whole = prober.run(rows, sizes), prober.run(rows)
        has_gradients = GRADIENTS in whole.sketches and GRADIENTS in cut.sketches
        if cut.findings:
            return Verdict(Status.DIFFERS, cut.findings[0], ""), has_gradients
        others = [
            slot for slot in cut.writes.keys() | whole.writes.keys() if str(slot) not in whole.sketches[STATE].names
        ]
        if fault := self._other_writes(cut, whole, others) or self._shared_draws(prober, rows, cut, whole):
            return fault, has_gradients
        compare = partial(_errors, kinds=(OUTPUTS, STATE, GRADIENTS), ignored=set(map(str, self._averaged)))
        errors, limits = compare([cut], [whole]), self._limits(self._rounding) | {GRADIENTS: max(self._eps**0.5, 1e-3)}
        agrees = _AGREES._replace(error=max(max(each.values(), default=0.0) for each in errors.values()))
        if not (errors := beyond(errors, limits)):
            return agrees, has_gradients
        if errors.keys() - {GRADIENTS}:
            prober = replace(prober, select=lambda tensor: tensor)
            whole = prober.run(rows)
            errors = beyond(compare([prober.run(rows, sizes)], [whole]), limits)
        # Other seeds measure the draws that could not be held still: NumPy's, Python's and a custom operator's.
        noisy = (each.reseeded(offset) for offset, each in enumerate(self._disturbed(prober), 1))
        if not (errors := unexplained(errors, (compare([each.run(rows)], [whole]) for each in noisy))):
            return agrees, has_gradients
        message = (
            "The module's results depend on how the batch is cut, first in {}. It looks at the batch's size, at a "
            "row's position or at many rows at once, or its `combine` rule does not fit."
        )
        return self._differs(errors, message), has_gradients

    def _shared_draws(self, prober: Prober, rows: range, cut: Sample, whole: Sample) -> Verdict | None:
        """A draw that does not grow with the rows is meant once a batch, as LayerDrop's is."""
        prober, variants = replace(prober, most_saved=prober.most_saved and 0), []
        if prober.holds:
            theirs = whole.operations[0].draws
            if shared := {d for d, count in theirs.items() if all(each.draws[d] == count for each in cut.operations)}:
                variants += [replace(prober, freed=shared, quantile=quantile) for quantile in (1e-4, 1 - 1e-4)]
        if names := [
            name for name, end in whole.streams[0].items() if name in whole.drawn and cut.streams[0][name] == end
        ]:
            variants += [prober.reseeded(offset, *names) for offset in range(1, _OTHER_SEEDS + 1)]
        limits = self._limits(self._rounding if self._prober.device.type == "cpu" else self._eps**0.5)
        for variant in variants:
            if beyond(_errors([variant.run(rows)], [whole], (OUTPUTS,)), limits):
                traced = [replace(each, select=lambda tensor: tensor).run(rows) for each in (variant, prober)]
                message = "A random draw in {} is meant once a batch, but each shard would make its own."
                return self._differs(beyond(_errors(traced[:1], traced[1:], (OUTPUTS,)), limits), message)
        return None

    @contextmanager
    def _batch_norm_frozen(self) -> Iterator[None]:
        """With sync_batch_norm=False the user has chosen statistics that depend on the cut."""
        layers = self._watch.layers.values() if not self._sync_batch_norm else ()
        training = [layer for layer in layers if isinstance(layer, private.BatchNorm) and layer.training]
        try:
            for layer in training:
                layer.training = False
            yield
        finally:
            for layer in training:
                layer.training = True

    # What the comparisons share

    def _limits(self, limit: float) -> dict[str, float]:
        return dict.fromkeys((OUTPUTS, SUMS, STATE, GRADIENTS, EVENTS), limit)

    def _disturbed(self, prober: Prober) -> Iterator[Prober]:
        """The runs that measure what rounding does."""
        size = (
            self._eps if self._eps > _EPS and prober.device.type != "cpu" else _EPS
        )  # TensorFloat-32 shows in no type.
        return (replace(prober, disturbance=size * (-1) ** turn) for turn in range(_NOISE_RUNS))

    def _other_writes(self, first: Sample, second: Sample, slots: Any) -> Verdict | None:
        for slot in sorted(set(slots) - self._averaged):
            if first.writes.get(slot) != second.writes.get(slot):
                return Verdict(Status.DIFFERS, state_depends_on_rows(slot.describe()), slot.layer, torch.inf)
        return None

    def _differs(self, errors: Errors, message: str) -> Verdict:
        """`message` has braces where the place belongs."""
        layers, error = self._watch.layers, max((e for each in errors.values() for e in each.values()), default=0.0)
        if EVENTS in errors or errors.keys() & {OUTPUTS, SUMS}:
            layer = next(iter(errors.get(EVENTS, ())), "").partition(" ")[2]
        elif STATE in errors:
            name = next(iter(errors[STATE]))
            return Verdict(Status.DIFFERS, state_depends_on_rows(repr(name)), name.rpartition(".")[0], error)
        else:  # Gradients go wrong from the back.
            names = [str(slot) for slot in self._watch.tensors if str(slot) in errors.get(GRADIENTS, ())]
            layer = names[-1].rpartition(".")[0] if names else ""
            where = f"the backward pass through {describe_layer(layers, layer)}, or through what follows it"
            return Verdict(Status.DIFFERS, message.replace("{}", where), layer, error)
        return Verdict(Status.DIFFERS, message.replace("{}", describe_layer(layers, layer)), layer, error)


def state_depends_on_rows(what: str) -> str:
    return f"What is written to {what} depends on the rows, and the module could keep only one shard's."


def _unknown(error: Exception) -> Verdict:
    reason = str(error) if isinstance(error, CannotCut) else f"forward fails on a part of the batch: {error!r}."
    error.__traceback__ = error.__context__ = error.__cause__ = None  # They hold activations, in a reference cycle.
    return Verdict(Status.UNKNOWN, reason)


def _errors(
    found: Sequence[Sample],
    expected: Sequence[Sample],
    kinds: Sequence[str] = (OUTPUTS, SUMS, GRADIENTS),
    ignored: Any = (),
) -> Errors:
    errors = {kind: {k: e for k, e in distances(found, expected, kind).items() if k not in ignored} for kind in kinds}
    events = enumerate(trace.distances(expected[0].events[0], found[0].events))
    return errors | {EVENTS: {f"{index} {layer}": error for index, (layer, error) in events}}


def _has_same_bits(found: Sample, expected: Sample) -> bool:
    return not any(error for errors in _errors([found], [expected]).values() for error in errors.values())


def _portable(sample: Sample) -> Sample:
    return sample._replace(writes={}, operations=[])


def _coarsest_eps(prober: Prober) -> float:
    """Of the types that are in sight. A GPU's convolutions keep ten bits of a float32, and the CPU's products may."""
    tensors = *prober.program.watch.tensors.values(), *prober.program.watch.gathered, *prober.batch.packed().tensors
    dtypes = {t.dtype for t in tensors if t.is_floating_point()} | {dtype for _, dtype in prober.call.modes.autocast}
    is_reduced = torch.float32 in dtypes and prober.device.type != "cpu"
    return max(2**-10 if is_reduced else _EPS, *(min(torch.finfo(dtype).eps, 2**-7) for dtype in dtypes), 0)


def _kept_outputs(kept: list[int], spec: Any, pieces: list[list[combine.Piece]], values: list[list[Any]]) -> Tensors:
    """One shard's outputs for the kept rows. Where it is not known which those are, sums over all rows."""
    found: Tensors = {OUTPUTS: {}, SUMS: {}}
    for (path, rule, weight, _), value in zip(pieces[0], values[0], strict=True):
        tensors = [torch.tensor(float(value))] if type(value) in (int, float) else trees.tensors_in(value)
        if not tensors:
            continue
        if type(rule) is int or rule == combine.SAME:
            found[OUTPUTS][path] = value if rule == combine.SAME and isinstance(value, Tensor) else tensors[0]
            if type(rule) is int:
                found[OUTPUTS][path] = value.index_select(rule, torch.tensor(kept, device=value.device))
        elif rule in ("sum", "mean"):
            wide = tensors[0].to(torch.promote_types(tensors[0].dtype, torch.float32))
            found[SUMS][path] = wide * (weight / len(kept) if rule == "mean" else 1)
        else:
            pad = rule.pad if isinstance(rule, combine.Join) and rule.pad else 0
            found[SUMS][path] = sum(
                widened(t.to_dense() - pad).real.nan_to_num(0, 0, 0).abs().log1p().sum()
                for t in tensors
                if t.dtype != torch.bool
            ) + torch.zeros(())
    return found


def _kept_rows(kept: list[int], rows: int, tensor: Tensor) -> Tensor | None:
    if rows not in tensor.shape[:2]:
        return None
    return tensor.index_select(tensor.shape.index(rows), torch.tensor(kept, device=tensor.device))
