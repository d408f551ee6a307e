"""Runs a module's passes on the caller and a team of workers."""

import contextvars
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private
from torchrelay.parallel.autograd import ByShard, Gradients
from torchrelay.parallel.batch.split import ShardInput
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.context import no_grad_no_inference
from torchrelay.parallel.driver import Driver, Pass, Request
from torchrelay.parallel.replica import backward, check, forward
from torchrelay.parallel.replica.graph import ReplicaGraph
from torchrelay.parallel.replica.modes import Modes
from torchrelay.parallel.workers import serialize
from torchrelay.parallel.workers.commands import Backward, Forward, ProcessState, ShardArguments
from torchrelay.parallel.workers.mirror import Mirror, keys
from torchrelay.parallel.workers.pool import Team, pool


class PoolDriver(Driver):
    _team: Team | None = None
    _mirror: Mirror | None = None
    _compiler: tuple[Any, bytes] | None = None  # the last one, and its recipe

    def __post_init__(self) -> None:
        super().__post_init__()
        self._context = contextvars.copy_context()
        self._context_changes = Counter[str]()

    def has_reason_to_check(self) -> bool:
        """No context variable reaches the workers. One may be set for a few calls only, or anew for every call."""
        before, self._context = self._context, (now := contextvars.copy_context())
        changed = {variable.name for variable in (*before, *now) if before.get(variable) is not now.get(variable)}
        self._context_changes.update(changed)
        return any(check.is_due(self._context_changes[name]) for name in changed)

    def __call__(self, request: Request) -> Any:
        try:
            done = self._run(request)
        except BaseException:
            self._mirror = None  # The copies may be anywhere between the last state and this one.
            raise
        return self.conclude(done)

    def _run(self, request: Request) -> Pass:
        tracker, size, modes = self.tracker, len(self.devices), Modes.current()
        batch, plan, shards = self.cut(request, size)
        team, mirror, slots = self._catch_up()
        mode, program = tracker.mode(modes.grad), self.program(request)
        groups: list[list[Sequence[ShardInput]]] = [[shards[rank::size]] for rank in range(size)]
        if number := self.check_number(mode, plan):
            for rank, own in enumerate(groups):  # The caller never runs rows that are not its own.
                own += check.choose_probes(batch, plan.sizes, number, repeats=True, mixes=rank == size - 1)
        findings: list[check.Finding] = []

        def prepare() -> forward.Task:
            own, *probes = groups[0]
            findings.extend(check.run(link, call, program, check.Probes(*probes), plan.sizes[0]) if probes else ())
            return self.task(program, plan, list(own))

        with no_grad_no_inference():
            orders = [_order(own) for own in groups[1:]]
            update = mirror.update(slots, new_mode=tracker.is_new(mode))
            call = self.describe(modes, mode, plan, program, max(1, torch.get_num_threads() // size))
            call = call._replace(audit=call.audit or mirror.on_trial)
            graphs = _PoolGraphs(team, mirror)
            process = ProcessState.current() if team.needs_environment() or update.pickled is not None else None
            compiler, hooks = self._recipe(request.compiler), self._pickled_hooks(request.saved_tensor_hooks)
            command = Forward(mirror.key, graphs.key, update, process, call, compiler, hooks, plan.sizes[0])
            descriptors = [arena.descriptor for arena in mirror.arenas.values()]
            with team.command(command, orders, mirror.contents, descriptors) as link:
                outcome = forward.run(link, call, prepare)
            graphs.graph = outcome.graph
            if mirror.on_trial and update.pickled is not None:
                pool.outbox.release_pages()  # It has held all the weights, which will be shared from now on.
            mirror.check_writes({slot for shard in outcome.shards for slot in shard.report.writes})
        findings += [finding for report in outcome.reports for finding in report.metadata or ()]
        return Pass(call, mode, outcome, graphs, shards, findings)

    def _catch_up(self) -> tuple[Team, Mirror, Any]:
        """The team, and what its copies of the module have to be told."""
        tracker = self.tracker
        if (slots := tracker.refresh()) is None:
            pool.follow_reloads()
        team = pool.team(self.devices, self.options.timeout)
        if team is not self._team:
            tracker.restart_checks()
        if self._mirror is None or team is not self._team:
            self._team, self._mirror = team, Mirror(tracker, can_share=team.transport.shares_memory)
            weakref.finalize(self._mirror, team.forget_now, self._mirror.key).atexit = False
            if slots is not None:
                tracker.outdated = "the workers are new, or a call has failed"
                slots = tracker.refresh()
        return team, self._mirror, slots

    def _recipe(self, compiler: Any) -> bytes | None:
        if compiler is not None and (self._compiler is None or self._compiler[0] is not compiler):
            self._compiler = compiler, serialize.dump_compiler(compiler)
        return self._compiler[1] if compiler is not None and self._compiler else None

    def _pickled_hooks(self, hooks: private.SavedTensorHooks | None) -> bytes | None:
        try:
            return hooks and serialize.dump_arguments(hooks)
        except TorchrelayError as error:
            self.notices.once(
                f"The saved_tensors_hooks around this call apply to the first replica only, since they cannot be "
                f"pickled ({error.__cause__}). Enter them inside forward."
            )
            return None


class _PoolGraphs:
    """The caller's graph, and the key by which the workers know theirs."""

    graph: ReplicaGraph

    def __init__(self, team: Team, mirror: Mirror) -> None:
        self.key = next(keys)
        self._team = team
        self._mirror = mirror
        weakref.finalize(self, team.garbage.append, self.key).atexit = False

    def backward(self, options: backward.BackwardOptions, grad_outputs: ByShard) -> Gradients:
        team, mirror = self._team, self._mirror
        derivative = _PoolGraphs(team, mirror)
        own, *others = [list(grad_outputs.values())[rank :: team.size] for rank in range(team.size)]
        orders = [
            ([[g is not None and g.requires_grad for g in shard] for shard in shards], [g for s in shards for g in s])
            for shards in others
        ]
        with team.command(
            Backward(mirror.key, self.key, derivative.key, mirror.changed_in_place(), options), orders
        ) as link:
            outcome = backward.run(link, options, self.graph, own)
        derivative.graph = outcome.graph
        return Gradients.of(outcome, derivative)


def _order(groups: Sequence[Sequence[ShardInput]]) -> tuple[list[list[ShardArguments]], Tensors]:
    described = [
        [
            ShardArguments(
                s.position, s.rows, serialize.dump_arguments(s.arguments), [t.requires_grad for t in s.tensors]
            )
            for s in group
        ]
        for group in groups
    ]
    return described, [tensor for group in groups for shard in group for tensor in shard.tensors]
