"""Runs one call of a module as shards: the steps that all kinds of replica share, and the driver of a lone replica."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._errors import MismatchError, TorchrelayError, warn
from torchrelay._torch import private, rng, trees
from torchrelay._torch.tensors import digests
from torchrelay._torch.trees import Leaf
from torchrelay.parallel.autograd import ByShard, EagerGradients, Gradients, ParallelGraph, ReplicaGraphs, connect
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.plan import ShardPlan, deal
from torchrelay.parallel.batch.split import Batch, ShardInput
from torchrelay.parallel.check import compare
from torchrelay.parallel.check.schedule import History, classes_in
from torchrelay.parallel.check.verdict import EQUAL_ROWS, Disagreement, SamplesMix, Status, Verdict
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.sums import Key
from torchrelay.parallel.comm.transport import Local
from torchrelay.parallel.context import CannotCut, current, no_grad_no_inference
from torchrelay.parallel.options import Options
from torchrelay.parallel.replica import backward, forward
from torchrelay.parallel.replica.forward import Outcome, ShardReport
from torchrelay.parallel.replica.graph import Call, ReplicaGraph
from torchrelay.parallel.replica.modes import Modes, advice_for_repeatable_bits, plain_saved_tensors
from torchrelay.parallel.replica.runner import FAILED_SHARD, Program
from torchrelay.parallel.state.tracker import ModuleTracker, refuse_outside_gradients
from torchrelay.parallel.state.watch import BUFFERS, ELSEWHERE, Slot
from torchrelay.parallel.state.writes import presumed_constant

_AUDIT_EVERY = 100
_REMEDY = " Name the layer in whole_batch=, or compute a sum or a count over the batch with torchrelay.all_sum."


class Request(NamedTuple):
    """One call of a parallelized module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    forward: Callable[..., Any]  # compiled already, if there is a `compiler`
    compiler: Any
    saved_tensor_hooks: private.SavedTensorHooks | None


class Cut(NamedTuple):
    """One way to cut a call into shards."""

    form: str  # What holds for one call is taken to hold for all of the same form, until the check says otherwise.
    plan: ShardPlan
    batch: Batch | None  # None with `sharded=True`, where no rank has all of it
    is_guess: bool = False


@dataclass
class Step:
    """A call in progress. It takes several forward passes if it is checked."""

    request: Request
    cut: Cut
    modes: Modes
    shards: list[ShardInput]  # those whose arguments this caller has
    history: History
    changes: set[Hashable]  # the kinds of change that this caller has seen since the last call
    rehearsal: Any = None  # what the pass before the check gave, if hooks are muted in the one after it
    verdict: Verdict | None = None


class Pass(NamedTuple):
    """A finished forward pass, as a caller sees it."""

    graphs: ReplicaGraphs
    changes: set[Hashable]  # that any caller has seen
    shared_writes: set[Slot]  # to memory that several replicas map


class _Again(Exception):
    """Ends a pass that took a short cut on the strength of the last one, and has turned out otherwise."""


class Notices:
    """Gives each of a module's warnings once."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def once(self, message: str, key: Hashable = None) -> None:
        if (key or message) not in self._given:
            self._given.add(key or message)
            warn(message)


@dataclass(eq=False, repr=False)
class Driver(ABC):
    tracker: ModuleTracker
    options: Options
    notices: Notices
    devices: tuple[torch.device, ...]
    _histories: dict[Hashable, History] = field(default_factory=dict, init=False)
    _may_share_state: bool = field(default=True, init=False)
    _active_hooks: dict[str, bool] = field(default_factory=dict, init=False)  # by layer, as far as is known
    _accumulators: dict[Any, list[private.HookTable]] = field(default_factory=dict, init=False)

    def __call__(self, request: Request, cut: Cut) -> Any:
        """Run the module's `forward` on the replicas, and return the whole batch's output with its graph.

        A pass that is to be checked is undone, and made again after the check: its activations would otherwise stay
        beside the check's. Any error, `CannotCut` among them, leaves the module as it was.
        """
        step = self._begin(request, cut)
        while True:
            outcome = Outcome(ReplicaGraph(self._describe(step)))
            try:
                done = self._forward(step, outcome)
                suspect = self._review(step, outcome, done)
                if suspect is None:
                    return self._conclude(step, outcome, done)
            except BaseException as error:
                outcome.undo()
                if not (self._took_short_cut(outcome.graph.call, error) or self._mends_rules(step, error)):
                    raise
            else:
                reports = [shard.report for shard in outcome.shards]
                del done
                outcome.undo()
                self._check(step, suspect, reports)
            self._catch_up()

    # What the kinds of replica do differently

    @abstractmethod
    def _forward(self, step: Step, outcome: Outcome) -> Pass:
        """Run one forward pass on all replicas."""

    @abstractmethod
    def _compare(self, step: Step, call: Call, task: compare.Task, rows: Batch) -> Any:
        """Have all replicas call `compare.run`."""

    def _catch_up(self) -> None:
        """Take note of the changes to the module."""
        self.tracker.refresh()

    def _deal(self, request: Request, cut: Cut) -> list[ShardInput]:
        assert cut.batch is not None
        return cut.batch.shards(cut.plan.sizes)

    def _rows_of(self, step: Step, shards: range) -> tuple[Batch, list[int]]:
        """The rows of some shards as one batch, and their sizes."""
        batch, sizes = step.cut.batch, step.cut.plan.sizes
        assert batch is not None
        starts = [0, *accumulate(sizes)]
        with torch.inference_mode(False), torch.set_grad_enabled(step.modes.grad):
            return batch.take(range(starts[shards.start], starts[shards.stop])), sizes[shards.start : shards.stop]

    def _threads(self) -> int | None:
        return None

    def _agree_on_loss(self, gradient: Tensor) -> None:  # noqa: B027 (only a job has several callers)
        """Check that the other callers have the same gradient for the module's output."""

    # Before a pass

    def _begin(self, request: Request, cut: Cut) -> Step:
        tracker, modes, shards = self.tracker, Modes.current(), self._deal(request, cut)
        self._catch_up()
        if "" in tracker.edits:
            self._active_hooks.clear()
        history = self._histories.setdefault((tracker.mode(modes.grad), cut.form), History())
        tracker.calls += 1
        history.calls += 1
        before, history.arguments = history.arguments, _settings_in(request, cut)
        if history.had_equal_rows and shards:
            history.arguments[EQUAL_ROWS] = str(digests(shards[0].tensors))
        tracker.edits |= {name: value for name, value in history.arguments.items() if before.get(name, value) != value}
        return Step(request, cut, modes, shards, history, history.kinds_of(tracker.edits))

    def _program(self, step: Step) -> Program:
        request, tracker = step.request, self.tracker
        return Program(
            request.forward, self.options.combine, tracker.watch, tracker.trainable(), request.saved_tensor_hooks
        )

    def _describe(self, step: Step) -> Call:
        options, tracker, history, plan = self.options, self.tracker, step.history, step.cut.plan
        ordered, is_checked = plan.micro_batch_size is not None, bool(options.check) and plan.count > 1
        trial = history.is_new or (is_checked and step.verdict is None and history.has_news(step.changes))
        return Call(
            modes=step.modes,
            rng_seeds=rng.current_seeds(),
            rows=plan.rows,
            shards=plan.count,
            rounds=deal(plan.count, plan.replicas, plan.singly),
            threads=1 if ordered and self.devices[0].type == "cpu" else self._threads(),  # Threads reorder sums.
            ordered=ordered,
            recompute=options.recompute if ordered else False,
            sync_batch_norm=options.sync_batch_norm,
            may_communicate=not ordered and plan.count == plan.replicas,
            rules=history.rules,
            written=frozenset(tracker.written),
            trial=trial,
            audit=trial or tracker.calls % _AUDIT_EVERY == 0,
            hooked=step.modes.grad and bool(private.gradient_hook_tables(tracker.trainable())),
            needs_scale=history.needs_scale,
            known_paths=history.paths,
            may_share_state=self._may_share_state,
            expected=None if trial else history.schedule,
            muted=self._watchers() if step.rehearsal else frozenset(),
        )

    def _watchers(self) -> frozenset[str]:
        return frozenset(name for name, is_active in self._active_hooks.items() if not is_active)

    # After a pass

    def _review(self, step: Step, outcome: Outcome, done: Pass) -> ShardReport | None:
        """Raise for what the pass itself shows to be wrong. Returns the shard to check, if a check is due."""
        tracker, history, call = self.tracker, step.history, outcome.graph.call
        reports = [shard.report for shard in outcome.shards]
        written = set().union(*(report.writes for report in reports))
        tracker.record(written, restructured=any(report.restructured for report in reports))
        for name, is_active in (pair for report in reports for pair in report.active_hooks.items()):
            self._active_hooks[name] = is_active or self._active_hooks.get(name, False)
        for each in self._histories.values():
            each.note(done.changes)
        history.is_new, step.changes = False, set()
        could_be_eager = all(report.could_be_eager for report in outcome.reports)
        is_recomputed = not (could_be_eager or outcome.graph.has_collectives)
        history.schedule = "eager" if outcome.totals is not None else "recomputed" if is_recomputed else None
        history.needs_scale |= any(report.needs_scale for report in reports)
        tracker.edits.clear()
        if step.rehearsal and step.rehearsal != _results(outcome):  # A hook that seemed only to watch has done more.
            self._active_hooks.update(dict.fromkeys(self._active_hooks, True))
            step.rehearsal = None
            return reports[0]

        disputed = sorted(slot for slot in written if len({repr(report.writes.get(slot)) for report in reports}) > 1)
        faults = [Verdict(Status.DIFFERS, compare.state_depends_on_rows(s.describe()), s.layer) for s in disputed]
        faults += [Verdict(Status.DIFFERS, text, "") for r in reports for text in r.findings if call.shards > 1]
        is_verifying = current.verdicts is not None and step.verdict is None
        suspect = history.shard_to_check(reports) if self.options.check and call.shards > 1 else None
        if suspect is None:
            history.paths |= {report.path for report in reports}
            suspect = reports[0] if is_verifying and call.shards > 1 else None
        late = sorted(done.shared_writes.union(*(report.late_writes for report in reports)))
        if late and (done.shared_writes or call.depth > 1 or faults or suspect):
            raise TorchrelayError(
                f"forward wrote to {late[0].describe()}, which it had left alone until now, so each shard may have "
                "applied the write. From the next call on they have copies. To be safe from the start, name its "
                "layer in whole_batch=."
            )
        shared_wrongly = any(report.shared_wrongly for report in outcome.reports)
        self._may_share_state &= not (shared_wrongly or ELSEWHERE in written)
        if shared_wrongly or (call.keeps_first and could_be_eager):  # An eager pass has other bits.
            raise _Again
        if call.shards == 1 and reports[0].stores_graph and self.options.check != "error":
            raise CannotCut("forward keeps a tensor with its graph in the module, where a later loss may use it.")
        if self.options.check == "warn" and (odd := [slot for slot in disputed if slot.table != BUFFERS]):
            raise CannotCut(compare.state_depends_on_rows(odd[0].describe()))  # Only buffers follow the first shard.
        for fault in faults:
            self._act_on(fault)
        tracker.disputed.update(disputed)
        if suspect is not None and self._watchers():
            step.rehearsal = _results(outcome)
        return suspect

    def _conclude(self, step: Step, outcome: Outcome, done: Pass) -> Any:
        reports = [shard.report for shard in outcome.shards]
        outputs = [shard.outputs for shard in outcome.shards]
        graph = self._graph(step, outcome, done.graphs) if any(any(r.differentiable) for r in reports) else None
        if graph is not None:
            _, outputs = connect(graph, [], outputs, [report.differentiable for report in reports])
        values = [shard.values.fill(own) for shard, own in zip(outcome.shards, outputs, strict=True)]
        output = combine.put_together(outcome.spec, [report.pieces for report in reports], values)
        if graph is not None and sum(reports[0].differentiable) > 1:
            graph.results = [weakref.ref(tensor) for tensor in trees.tensors_in(output) if tensor.requires_grad]
        self._notice_kept_activations(step, outcome)
        self._settle(step, outcome)
        return output

    def _settle(self, step: Step, outcome: Outcome) -> None:
        """The pass stands, so take in the rest of what the shards did."""
        outcome.settle()
        rng.advance(name for shard in outcome.shards for name in shard.report.drawn)
        self._average_statistics(outcome)
        for slot, tensor in outcome.stored.items():
            refuse_outside_gradients(tensor, slot.describe())
        if step.verdict is not None and step.verdict.weakness:
            self.tracker.edits["a check that showed little"] = None
        if current.verdicts is not None:
            current.verdicts.append((self.tracker.module(), step.verdict))

    def _notice_kept_activations(self, step: Step, outcome: Outcome) -> None:
        place = next(filter(None, (report.kept_at for report in outcome.reports)), None)
        if place and step.cut.plan.count > 1 and step.request.saved_tensor_hooks is None:
            remedy = (
                "Call the module inside torch.autograd.graph.save_on_cpu() to keep them in host memory."
                if place.startswith("all_sum") or not self.options.sync_batch_norm
                else "For batch norm, pass sync_batch_norm=False to normalise each by its own statistics."
            )
            self.notices.once(
                f"micro_batch_size saves no memory in this module: at {place} each micro-batch waits for all the "
                f"others, so all keep their activations. {remedy} recompute=False accepts the cost.",
                key="kept activations",
            )

    def _average_statistics(self, outcome: Outcome) -> None:
        first, *others = outcome.shards
        if first.statistics is None or not others:
            return
        rows = sum(shard.report.rows for shard in outcome.shards)
        with no_grad_no_inference():
            mean = first.statistics.clone()  # By differences, so that what no shard has changed stays as it was.
            for shard in others:
                mean.add_(shard.statistics - first.statistics, alpha=shard.report.rows / rows)  # type: ignore[operator]
            slots = forward.averaged_statistics(self.tracker.watch, sync_batch_norm=self.options.sync_batch_norm)
            targets = [self.tracker.watch.get(slot).data for slot in slots]
            private.copy_each(targets, mean.split(list(map(len, targets))))

    def _graph(self, step: Step, outcome: Outcome, graphs: ReplicaGraphs) -> ParallelGraph:
        call, watch = outcome.graph.call, self.tracker.watch
        shared: dict[Key, Tensor] = {k: t for k, t in outcome.graph.shared.items() if isinstance(k, int)}
        reached = [shard.report.reached for shard in outcome.shards]
        keys = frozenset().union(*filter(None, reached))
        if None not in reached:
            shared = {key: tensor for key, tensor in shared.items() if key in keys}
        shared |= {slot: watch.tensors[slot] for slot in sorted(key for key in keys if isinstance(key, Slot))}
        # In a sharded job a rank has no other rank's arguments, and none of them needs a gradient.
        inputs: ByShard = {shard.report.position: [None] * shard.report.inputs for shard in outcome.shards}
        inputs |= {shard.position: [t if t.requires_grad else None for t in shard.tensors] for shard in step.shards}
        recomputed = call.recompute is not False and call.modes.grad and not any(r.kept_at for r in outcome.reports)
        if outcome.totals is not None and (eager := self._eager_gradients(outcome, outcome.totals)):
            return ParallelGraph(eager, shared, inputs, recomputed=True)
        constants = presumed_constant(watch, self.tracker.written) if recomputed else {}
        return ParallelGraph(graphs, shared, inputs, recomputed, constants, self._accumulators)

    def _eager_gradients(self, outcome: Outcome, totals: dict[Key, Tensor]) -> EagerGradients | None:
        for report, *_ in outcome.shards:
            if report.eager and report.eager.grad_output:
                assumed = report.position, report.differentiable.index(True), report.eager.grad_output
                of_inputs = {shard.report.position: shard.input_grads for shard in outcome.shards}
                return EagerGradients(totals, of_inputs, assumed, self._agree_on_loss)
        return None

    # The check

    def _check(self, step: Step, suspect: ShardReport, reports: list[ShardReport]) -> None:
        history, is_thorough = step.history, current.verdicts is not None
        verdict = self._ask(step, suspect.position, joins=is_thorough or history.has_news(), is_thorough=is_thorough)
        if verdict.status is not Status.AGREES and verdict.is_repairable and self._infers_rules(step, suspect.position):
            return
        step.verdict = verdict
        self._act_on(verdict)
        history.record_check(suspect, reports)
        history.needs_scale |= not verdict.is_linear
        history.had_equal_rows = verdict.weakness == EQUAL_ROWS
        if not verdict.is_repeatable:
            self.notices.once(
                "A micro-batch gave other bits when it was run again. The results are right to rounding, but will not "
                f"be the same bits in another run, or on another number of GPUs. {advice_for_repeatable_bits()}",
                key="other bits",
            )

    def _took_short_cut(self, call: Call, error: BaseException) -> bool:
        """Whether a pass took a short cut that may be why it failed. It is then made again without."""
        may_have_shared = call.may_share_state and call.depth > 1 and call.written and not call.trial
        if may_have_shared and (type(error) is MismatchError or FAILED_SHARD in vars(error)):
            self._may_share_state = False
            return True
        return isinstance(error, _Again)

    def _mends_rules(self, step: Step, error: BaseException) -> bool:
        """Whether new `combine` rules will mend a failed pass. Raises `CannotCut` if the cut is to blame."""
        position = vars(error).pop(FAILED_SHARD, 0 if type(error) is CannotCut else None)
        if position is None or step.cut.plan.count == 1 or not self.options.may_guess:
            return False
        if isinstance(error, CannotCut):
            return self._infers_rules(step, position)
        verdict = self._ask(step, position)
        if verdict.status is not Status.AGREES and verdict.is_repairable:
            raise CannotCut(f"forward fails on a part of the batch: {error!r}.") from error
        return False

    def _infers_rules(self, step: Step, position: int) -> bool:
        if not self.options.may_guess or step.history.rules:
            return False
        step.history.rules = self._ask(step, position, infers=True)
        step.rehearsal = None
        return bool(step.history.rules)

    def _ask(self, step: Step, position: int, **what: bool) -> Any:
        """Put a question to the replicas, about one shard and its neighbour. `verify` asks about all shards."""
        self._catch_up()
        count = step.cut.plan.count
        start = min(position, count - 2)
        call, trial = self._describe(step), step.history.is_new
        call = call._replace(probe=position, trial=trial, audit=trial, may_communicate=False, muted=self._watchers())
        with plain_saved_tensors():
            rows, sizes = self._rows_of(step, range(count) if what.get("is_thorough") else range(start, start + 2))
            return self._compare(step, call._replace(known_paths=frozenset()), compare.Task(sizes, **what), rows)

    def _act_on(self, verdict: Verdict) -> None:
        if verdict.status is Status.AGREES:
            return
        message = verdict.reason + (
            _REMEDY if verdict.is_repairable and self.options.check in ("warn", "error") else ""
        )
        if self.options.check != "warn" or current.verdicts is not None:
            raise (SamplesMix if verdict.is_repairable else Disagreement)(message, verdict)
        self.notices.once(message)


def _settings_in(request: Request, cut: Cut) -> dict[str, Any]:
    """What in the arguments may choose a path through `forward`, and the shapes of those that a guess sends whole."""
    given = (*enumerate(request.args), *request.kwargs.items())
    leaves = cut.batch.leaves if cut.batch else [Leaf(str(k), v, 0) for k, v in given if type(v) not in (list, tuple)]
    found: dict[str, Any] = {}
    for path, value, rule in leaves:
        if type(value) in trees.SCALARS:
            found[path] = value
        elif cut.is_guess and rule is None and isinstance(value, Tensor):
            found[path] = str(value.shape)
        elif rule != "items":
            found |= {name: repr(each) for name, each in classes_in(value, path).items()}
    return found


def _results(outcome: Outcome) -> Any:
    return [
        (shard.report.path, shard.report.writes, shard.report.pieces, digests(filter(torch.is_tensor, shard.outputs)))
        for shard in outcome.shards
    ]


class LocalDriver(Driver):
    """One replica runs every shard."""

    def _forward(self, step: Step, outcome: Outcome) -> Pass:
        with no_grad_no_inference():
            forward.run(Link(Local(self.devices[0])), outcome, lambda: forward.Task(self._program(step), step.shards))
        return Pass(_LocalGraphs(self.devices[0], outcome.graph), step.changes, set())

    def _compare(self, step: Step, call: Call, task: compare.Task, rows: Batch) -> Any:
        with no_grad_no_inference():
            return compare.run(Link(Local(self.devices[0])), call, task, lambda: (self._program(step), [rows.packed()]))


@dataclass
class _LocalGraphs:
    device: torch.device
    graph: ReplicaGraph

    def backward(self, options: backward.BackwardOptions, grad_outputs: ByShard) -> Gradients:
        outcome = backward.run(Link(Local(self.device)), options, self.graph, list(grad_outputs.values()))
        return Gradients.of(outcome, _LocalGraphs(self.device, outcome.graph))
