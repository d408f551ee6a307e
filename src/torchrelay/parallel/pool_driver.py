"""Runs a module's passes on the caller and a team of workers."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchrelay.parallel import backward_pass, forward_pass, origins, pickling, settings
from torchrelay.parallel.backward_pass import LocalGraph, Order
from torchrelay.parallel.context import plumbing, turn
from torchrelay.parallel.driver import Driver, Pass
from torchrelay.parallel.forward_pass import Task
from torchrelay.parallel.mirror import Mirror, keys
from torchrelay.parallel.pool import Team, pool
from torchrelay.parallel.settings import Modes
from torchrelay.parallel.split import Shard, Splitter
from torchrelay.parallel.survey import Survey
from torchrelay.parallel.transport import Tensors
from torchrelay.parallel.worker import Backward, Forward


class PoolDriver(Driver):
    def __init__(
        self, survey: Survey, forward: Callable[..., Any], split: Splitter, devices: tuple[torch.device, ...]
    ) -> None:
        super().__init__(survey)
        self.devices = devices
        self._forward = forward
        self._split = split
        self._team: Team | None = None
        self._mirror: Mirror | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shards = self._split(args, kwargs).shards(len(self.devices))
        modes = Modes.current()
        with turn:
            try:
                with plumbing():
                    done, mode = self._run(shards, modes)
            except BaseException:
                self._mirror = None  # The copies may be anywhere between the last state and this one.
                raise
            return self.conclude(done, mode)

    def _run(self, shards: list[Shard | None], modes: Modes) -> tuple[Pass, Any]:
        survey = self.survey
        orders = [_order_for(shard) for shard in shards[1:]]
        if (slots := survey.refresh()) is None:
            pool.follow_reloads()
        team = pool.team(self.devices)
        if self._mirror is None or team is not self._team:
            self._team, self._mirror = team, Mirror(survey, can_share=team.transport.shares_memory)
            weakref.finalize(self._mirror, team.garbage.append, self._mirror.key).atexit = False
            if slots is not None:
                survey.outdated = True
                slots = survey.refresh()
        mirror, mode = self._mirror, survey.mode(modes.grad)
        update = mirror.update(slots, new_mode=survey.is_new(mode))
        trainable = survey.trainable()
        call = self.describe_call(modes, trainable, _threads(team), audit=mirror.on_trial or survey.wants_audit(mode))
        parts = _Parts(team, mirror)
        folders = None if update.snapshot is None else (origins.import_path(), os.getcwd())
        command = Forward(mirror.key, parts.key, update, list(mirror.arenas), folders, settings.read_switches(), call)
        descriptors = [arena.descriptor for arena in mirror.arenas.values()]
        task = Task(self._forward, survey.combine, survey.watch, trainable, shards[0])
        with team.command("forward", command, orders, mirror.contents, descriptors) as link:
            outcome = forward_pass.run(link, call, lambda: task)
        parts.graph = outcome.graph
        if mirror.on_trial and update.snapshot is not None:
            pool.outbox.release_pages()  # It has held all the weights, which will be shared from now on.
        mirror.check_writes({slot for report in outcome.reports for slot, _ in report.writes})
        inputs: list[Tensors] = [list(shard.tensors) if shard else [] for shard in shards]
        return Pass(outcome, 0, parts, inputs, trainable), mode


class _Parts:
    """The caller's local graph, and the key by which the workers know theirs."""

    graph: LocalGraph

    def __init__(self, team: Team, mirror: Mirror) -> None:
        self.key = next(keys)
        self._team = team
        self._mirror = mirror
        weakref.finalize(self, team.garbage.append, self.key).atexit = False

    def backward(self, order: Order, seeds: list[Tensors]) -> tuple[backward_pass.Outcome, "_Parts"]:
        team, mirror = self._team, self._mirror
        derivative = _Parts(team, mirror)
        order = order._replace(threads=_threads(team))
        orders = [([seed is not None and seed.requires_grad for seed in own], own) for own in seeds[1:]]
        with turn:
            changed = mirror.changed_in_place()
            command = Backward(mirror.key, self.key, derivative.key, changed, settings.read_switches(), order)
            with team.command("backward", command, orders) as link:
                outcome = backward_pass.run(link, order, self.graph, seeds[0])
        derivative.graph = outcome.graph
        return outcome, derivative


def _order_for(shard: Shard | None) -> tuple[Any, Tensors]:
    if shard is None:
        return None, []
    needs_gradient = [tensor.requires_grad for tensor in shard.tensors]
    return (shard.rows, pickling.dump_order(shard.arguments), needs_gradient), list(shard.tensors)


def _threads(team: Team) -> int:
    return max(1, torch.get_num_threads() // team.size)
