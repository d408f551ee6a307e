"""Runs a module's passes on the caller and a team of workers."""

import contextvars
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private
from torchrelay.parallel.autograd import ByShard, Gradients
from torchrelay.parallel.batch.plan import shards_of
from torchrelay.parallel.batch.split import Batch, ShardInput
from torchrelay.parallel.check import compare
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.context import no_grad_no_inference
from torchrelay.parallel.driver import Driver, Pass, Step
from torchrelay.parallel.replica import backward, forward
from torchrelay.parallel.replica.graph import Call, ReplicaGraph
from torchrelay.parallel.state.watch import Slot
from torchrelay.parallel.workers import serialize
from torchrelay.parallel.workers.commands import Backward, Forward, ProcessState, ShardArguments
from torchrelay.parallel.workers.mirror import Mirror, keys
from torchrelay.parallel.workers.pool import Team, pool


class PoolDriver(Driver):
    _team: Team
    _mirror: Mirror | None = None
    _slots: dict[Slot, Any] | None = None  # what the workers' copies have yet to be told; None for everything
    _compiler: tuple[Any, bytes] | None = None  # the last one, and its recipe
    _context = contextvars.Context()

    def _catch_up(self) -> None:
        tracker = self.tracker
        if (slots := tracker.refresh()) is None:
            pool.follow_reloads()
        team = pool.team(self.devices, self.options.timeout)
        if team is not getattr(self, "_team", team):
            tracker.edits["the workers"], self._mirror = None, None
        if self._mirror is None:
            self._team, self._mirror = team, Mirror(tracker, can_share=team.transport.shares_memory)
            weakref.finalize(self._mirror, team.forget_now, self._mirror.key).atexit = False
            if slots is not None:
                tracker.outdated = "the workers are new, or a call has failed"
                slots = tracker.refresh()
        self._slots = None if slots is None or self._slots is None else self._slots | slots
        # No context variable reaches the workers, so the check has to see whether one matters.
        before, self._context = self._context, (now := contextvars.copy_context())
        tracker.edits |= {
            f"<{key.name}>": now.get(key) for key in (*before, *now) if before.get(key) is not now.get(key)
        }

    def _threads(self) -> int:
        return max(1, torch.get_num_threads() // len(self.devices))

    def _forward(self, step: Step, outcome: forward.Outcome) -> Pass:
        mirror = self._mirror
        assert mirror is not None
        graphs, size = _PoolGraphs(self._team, mirror), len(self.devices)
        own, *others = _dealt(step.shards, size)
        with self._command(step, outcome.graph.call, None, graphs.key, others) as (link, outcome.graph.call):
            forward.run(link, outcome, lambda: forward.Task(self._program(step), own))
        graphs.graph = outcome.graph
        with no_grad_no_inference():
            shared = mirror.note_writes({slot for shard in outcome.shards for slot in shard.report.writes})
        return Pass(graphs, step.changes, shared)

    def _settle(self, step: Step, outcome: forward.Outcome) -> None:
        super()._settle(step, outcome)
        assert self._mirror is not None
        self._mirror.has_trained = step.modes.grad

    def _compare(self, step: Step, call: Call, task: compare.Task, rows: Batch) -> Any:
        packed = rows.packed()
        with self._command(step, call, task, -1, [[packed]] * (len(self.devices) - 1)) as (link, call):
            return compare.run(link, call, task, lambda: (self._program(step), [packed]))

    @contextmanager
    def _command(
        self, step: Step, call: Call, check: compare.Task | None, graph: int, shards: list[list[ShardInput]]
    ) -> Iterator[tuple[Link, Call]]:
        """Bring the workers' copies up to date, and start each on its `shards`. The block is the caller's part."""
        team, mirror, request = self._team, self._mirror, step.request
        assert mirror is not None
        try:
            with no_grad_no_inference():
                orders = list(map(_order, shards))
                update, self._slots = mirror.update(self._slots, new_mode=call.trial), {}
                call = call._replace(audit=call.audit or (mirror.on_trial and check is None))
                process = ProcessState.current() if team.needs_environment() or update.pickled is not None else None
                compiler, hooks = self._recipe(request.compiler), _pickled_hooks(request.saved_tensor_hooks)
                command = Forward(mirror.key, graph, update, process, call, compiler, hooks, check)
                descriptors = [arena.descriptor for arena in mirror.arenas.values()]
                with team.command(command, orders, mirror.contents, descriptors) as link:
                    yield link, call
                if mirror.on_trial and update.pickled is not None:
                    pool.outbox.release_pages()  # It has held all the weights, which will be shared from now on.
        except BaseException:
            self._mirror = None  # The copies may be anywhere between the last state and this one.
            raise

    def _recipe(self, compiler: Any) -> bytes | None:
        if compiler is not None and (self._compiler is None or self._compiler[0] is not compiler):
            self._compiler = compiler, serialize.dump_compiler(compiler)
        return self._compiler[1] if compiler is not None and self._compiler else None


def _pickled_hooks(hooks: private.SavedTensorHooks | None) -> bytes | None:
    try:
        return hooks and serialize.dump_arguments(hooks)
    except TorchrelayError as error:
        raise TorchrelayError(
            f"The saved_tensors_hooks around this call cannot be sent to the other replicas: {error.__cause__}. "
            "Enter them inside forward."
        ) from error.__cause__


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
        own, *others = _dealt(list(grad_outputs.values()), team.size)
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


def _dealt(by_shard: list[Any], replicas: int) -> list[list[Any]]:
    return [[by_shard[index] for index in shards_of(rank, len(by_shard), replicas)] for rank in range(replicas)]


def _order(shards: Sequence[ShardInput]) -> tuple[list[ShardArguments], Tensors]:
    described = [
        ShardArguments(s.position, s.rows, serialize.dump_arguments(s.arguments), [t.requires_grad for t in s.tensors])
        for s in shards
    ]
    return described, [tensor for shard in shards for tensor in shard.tensors]
