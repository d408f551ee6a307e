"""What the ways of running replicas have in common, and the simplest of them: one replica that runs every shard."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._errors import MismatchError, TorchrelayError, warn
from torchrelay._torch import private, rng
from torchrelay._torch.module_state import has_gradient_hooks
from torchrelay.parallel.autograd import ByShard, EagerGradients, Gradients, ParallelGraph, ReplicaGraphs, connect
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.plan import ShardPlan
from torchrelay.parallel.batch.split import Batch, ShardInput, Splitter
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.sums import Key
from torchrelay.parallel.comm.transport import Local
from torchrelay.parallel.context import current, no_grad_no_inference
from torchrelay.parallel.options import Options
from torchrelay.parallel.replica import backward, check, forward
from torchrelay.parallel.replica.check import Finding
from torchrelay.parallel.replica.graph import Call, ReplicaGraph
from torchrelay.parallel.replica.modes import Modes
from torchrelay.parallel.replica.runner import Program
from torchrelay.parallel.state.tracker import ModuleTracker
from torchrelay.parallel.state.watch import Slot
from torchrelay.parallel.state.writes import presumed_constant


class Request(NamedTuple):
    """One call of a parallelized module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    forward: Callable[..., Any]  # compiled already, if there is a `compiler`
    compiler: Any
    saved_tensor_hooks: private.SavedTensorHooks | None


class Pass(NamedTuple):
    """A finished forward pass, as a caller sees it."""

    call: Call
    mode: Hashable
    outcome: forward.Outcome
    graphs: ReplicaGraphs
    shards: list[ShardInput]  # those whose arguments this caller has
    findings: list[Finding]


class Notices:
    """Gives each of a module's warnings once."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def once(self, message: str, key: Hashable = None) -> None:
        if self.is_first_time(key or message):
            warn(message)

    def is_first_time(self, key: Hashable) -> bool:
        is_new = key not in self._given
        self._given.add(key)
        return is_new


@dataclass(eq=False, repr=False)
class Driver(ABC):
    tracker: ModuleTracker
    options: Options
    split: Splitter
    notices: Notices
    devices: tuple[torch.device, ...]

    def __post_init__(self) -> None:
        self._has_spread = False
        self._accumulators: dict[Any, list[private.HookTable]] = {}

    @abstractmethod
    def __call__(self, request: Request) -> Any:
        """Run the module's `forward` on the replicas. The caller holds `pass_lock`."""

    def agree_on_loss(self, gradient: Tensor) -> None:  # noqa: B027 (only a job has several callers)
        """Check that the other callers have the same gradient for the module's output."""

    def plan(self, rows: int, replicas: int) -> ShardPlan:
        plan = ShardPlan(rows, replicas, self.options.micro_batch_size)
        self._has_spread |= plan.count > 1
        if replicas > 1 and rows and not self._has_spread:
            self.notices.once(
                f"The parallelized {type(self.tracker.module()).__name__} does all its work on one of its {replicas} "
                f"replicas, because a batch of {rows} on the split dimension makes only one shard. Pass more rows"
                + (
                    ", or a smaller micro_batch_size."
                    if rows > 1
                    else "; sequences packed into one row cannot be split."
                ),
                key="one replica",
            )
        return plan

    def cut(self, request: Request, replicas: int) -> tuple[Batch, ShardPlan, list[ShardInput]]:
        """For replicas that are not all callers, and so get plain tensors."""
        batch = self.split(request.args, request.kwargs)
        for description in batch.drop_subclasses():
            self.notices.once(
                f"{description}, whose attributes cannot be cut into shards. forward gets, and returns, plain tensors. "
                "Pass as_subclass(torch.Tensor) of it, and what forward needs of the attributes as arguments."
            )
        plan = self.plan(batch.rows, replicas)
        return batch, plan, batch.shards(plan.sizes)

    def program(self, request: Request) -> Program:
        tracker = self.tracker
        rules, hooks = self.options.combine, request.saved_tensor_hooks
        return Program(request.forward, rules, tracker.watch, tracker.tensors, tracker.trainable(), hooks)

    def describe(self, modes: Modes, mode: Hashable, plan: ShardPlan, program: Program, threads: int | None) -> Call:
        options, tracker, ordered = self.options, self.tracker, self.options.micro_batch_size is not None
        return Call(
            modes=modes,
            rng_seeds=rng.current_seeds(),
            rows=plan.rows,
            threads=1 if ordered and self.devices[0].type == "cpu" else threads,  # Threads change the order of sums.
            rounds=plan.rounds,
            ordered=ordered,
            recompute=options.recompute if ordered else False,
            sync_batch_norm=options.sync_batch_norm,
            trial=tracker.is_new(mode),
            audit=tracker.wants_audit(mode),
            observes_hooks=bool(options.check) and tracker.is_new(mode),
            hooked=modes.grad and any(map(has_gradient_hooks, program.trainable)),
            written=frozenset(tracker.written),
            row_state=tracker.row_state(),
            traced=current.traces is not None,
            held_still=current.holds_still,
        )

    def check_number(self, mode: Hashable, plan: ShardPlan) -> int:
        """Which call this is for the check, or 0 if it is not to be checked."""
        if not self.options.check or plan.count == 1 or current.traces is not None:
            return 0
        number = self.tracker.count_checkable_call(mode)
        has_reason = self.has_reason_to_check()
        return number if has_reason or check.is_due(number) else 0

    def has_reason_to_check(self) -> bool:
        """Apart from the schedule."""
        return False

    def task(self, program: Program, plan: ShardPlan, shards: list[ShardInput]) -> forward.Task:
        def note_kept_activations(place: str) -> None:
            if plan.count > 1 and program.saved_tensor_hooks is None:
                self.notices.once(
                    f"micro_batch_size saves no memory in this module: at {place} each micro-batch waits for all the "
                    "others, so all keep their activations. Pass sync_batch_norm=False to normalise each by its own "
                    "statistics, call the module inside torch.autograd.graph.save_on_cpu(), or pass recompute=False to "
                    "accept this.",
                    key="kept activations",
                )

        return forward.Task(program, shards, on_kept_activations=note_kept_activations)

    def conclude(self, done: Pass) -> Any:
        """Take in what the shards did, and return the whole batch's output, with its graph."""
        tracker, outcome = self.tracker, done.outcome
        reports = [shard.report for shard in outcome.shards]
        rng.advance(name for report in reports for name in report.drawn)
        if current.traces is not None:
            current.traces.append((tracker.module(), [report.events for report in reports]))
        self._average_statistics(outcome)
        if any(report.restructured for report in reports):
            tracker.outdated = "forward changed more than the values of its attributes"
        disputes = len(tracker.disputed)
        tracker.record(done.mode, outcome.changes, [report.writes for report in reports], reports[0].rows)
        self._refuse_late_writes(done.call, {slot for report in reports for slot in report.writes})
        outputs = [shard.outputs for shard in outcome.shards]
        if any(any(report.differentiable) for report in reports):
            _, outputs = connect(self._graph(done), [], outputs, [report.differentiable for report in reports])
        values = [shard.values.fill(own) for shard, own in zip(outcome.shards, outputs, strict=True)]
        output = combine.put_together(outcome.spec, [report.pieces for report in reports], values)
        # What the real pass has found is more exact than what the check says of the same fault.
        is_explained = len(tracker.disputed) > disputes and self.options.check == "warn"
        for finding in [*map(Finding, reports[0].findings[:1])] or done.findings:
            if finding.slot in tracker.disputed:
                continue
            if finding.fatal or self.options.check == "error":
                raise MismatchError(finding.message)
            if not is_explained:
                self.notices.once(finding.message)
        return output

    def _average_statistics(self, outcome: forward.Outcome) -> None:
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

    def _refuse_late_writes(self, call: Call, written: set[Slot]) -> None:
        if call.rounds > 1 and not call.trial and written - call.written:
            for slot, tensor in presumed_constant(self.tracker.watch, call.written).items():
                if slot in written and self.tracker.watch.get(slot) is tensor:
                    raise TorchrelayError(
                        f"forward wrote to {slot.describe()}, which it had left alone until now, so each micro-batch "
                        "may have applied the write. From the next call on they have copies. To be safe from the "
                        "start, change it outside forward."
                    )

    def _graph(self, done: Pass) -> ParallelGraph:
        call, outcome, watch = done.call, done.outcome, self.tracker.watch
        shared: dict[Key, Tensor] = {k: t for k, t in outcome.graph.shared.items() if isinstance(k, int)}
        reached = [shard.report.reached for shard in outcome.shards]
        keys = frozenset().union(*filter(None, reached))
        if None not in reached:
            shared = {key: tensor for key, tensor in shared.items() if key in keys}
        shared |= {slot: watch.tensors[slot] for slot in sorted(key for key in keys if isinstance(key, Slot))}
        # In a sharded job a rank has no other rank's arguments, and none of them needs a gradient.
        inputs: ByShard = {shard.report.position: [None] * shard.report.inputs for shard in outcome.shards}
        inputs |= {shard.position: [t if t.requires_grad else None for t in shard.tensors] for shard in done.shards}
        recomputed = (
            call.recompute is not False and call.modes.grad and not any(r.keeps_activations for r in outcome.reports)
        )
        if outcome.totals is not None and (eager := self._eager_gradients(outcome, outcome.totals)):
            return ParallelGraph(eager, shared, inputs, recomputed=True)
        constants = presumed_constant(watch, self.tracker.written) if recomputed else {}
        versions = zip(constants.items(), private.versions(list(constants.values())), strict=True)
        unchanged = {str(slot): (tensor, version) for (slot, tensor), version in versions}
        return ParallelGraph(done.graphs, shared, inputs, recomputed, unchanged, self._accumulators)

    def _eager_gradients(self, outcome: forward.Outcome, totals: dict[Key, Tensor]) -> EagerGradients | None:
        for report, *_ in outcome.shards:
            if report.eager and report.eager.grad_output:
                assumed = report.position, report.differentiable.index(True), report.eager.grad_output
                of_inputs = {shard.report.position: shard.input_grads for shard in outcome.shards}
                return EagerGradients(totals, of_inputs, assumed, self.agree_on_loss)
        return None


class LocalDriver(Driver):
    def __call__(self, request: Request) -> Any:
        batch, plan, shards = self.cut(request, 1)
        modes = Modes.current()
        self.tracker.refresh()
        mode, program = self.tracker.mode(modes.grad), self.program(request)
        call, number = self.describe(modes, mode, plan, program, None), self.check_number(mode, plan)
        probes = check.choose_probes(batch, plan.sizes, number, repeats=False, mixes=True) if number else None
        link, findings = Link(Local(self.devices[0])), list[Finding]()

        def prepare() -> forward.Task:
            findings.extend(check.run(link, call, program, probes, plan.sizes[0]) if probes else ())
            return self.task(program, plan, shards)

        with no_grad_no_inference():
            outcome = forward.run(link, call, prepare)
        return self.conclude(Pass(call, mode, outcome, _LocalGraphs(self.devices[0], outcome.graph), shards, findings))


@dataclass
class _LocalGraphs:
    device: torch.device
    graph: ReplicaGraph

    def backward(self, options: backward.BackwardOptions, grad_outputs: ByShard) -> Gradients:
        outcome = backward.run(Link(Local(self.device)), options, self.graph, list(grad_outputs.values()))
        return Gradients.of(outcome, _LocalGraphs(self.device, outcome.graph))
