"""A worker process: it keeps copies of modules and their graphs, and runs the passes that the caller orders."""

import functools
import os
import pickle
import socket
import sys
from contextlib import suppress
from typing import Any

import torch

from torchrelay import _os
from torchrelay._errors import WorkerError
from torchrelay._job import WORKER_VARIABLE
from torchrelay._torch import devices, private
from torchrelay.parallel.batch.split import ShardInput
from torchrelay.parallel.check import compare
from torchrelay.parallel.comm.channel import Channel, ChannelClosedError, receive_all
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.packing import regrouped
from torchrelay.parallel.comm.shared_memory import Outbox, SharedMemory
from torchrelay.parallel.comm.transport import Tensors, WorkerTransport
from torchrelay.parallel.context import no_grad_no_inference
from torchrelay.parallel.replica import backward, forward, modes
from torchrelay.parallel.replica.graph import ReplicaGraph
from torchrelay.parallel.replica.runner import Program
from torchrelay.parallel.workers import arena, rendezvous, serialize
from torchrelay.parallel.workers.commands import Backward, Common, Forget, Forward, Invitation, Order, ShardArguments
from torchrelay.parallel.workers.module_copy import Copy

_OWN_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NCCL_HOSTID", WORKER_VARIABLE)


class _Worker:
    def __init__(self, channel: Channel, callers_outbox: Outbox, outbox: Outbox) -> None:
        self._channel = channel
        self._outboxes = callers_outbox, outbox
        self._teams: dict[int, WorkerTransport] = {}
        self._kept: dict[int, Any] = {}
        self._switches: list[Any] = []

    def serve(self) -> None:
        while True:
            match message := pickle.loads(self._channel.receive()):
                case Invitation():
                    self._join(message)
                case Forget():
                    self._forget(message)
                case Order():
                    self._obey(message)
                    _os.pause_openmp(private.NATIVE_LIBRARY)

    def _join(self, invitation: Invitation) -> None:
        team, rank, size, device, backend, port = invitation
        devices.select(device)
        torch.empty(1, device=device)  # A full GPU fails here, before anyone waits for it in a collective.
        self._channel.send(b"")
        if backend:
            transport: WorkerTransport = rendezvous.connect(backend, rendezvous.visit(port), rank, size, device)
        else:
            transport = SharedMemory(rank, size, device, dict(zip((0, rank), self._outboxes, strict=True)))
        self._teams[team] = transport

    def _forget(self, message: Forget) -> None:
        for key in message.keys:
            self._kept.pop(key, None)

    def _obey(self, order: Order) -> None:
        transport = self._teams[order.team]
        common: Common = pickle.loads(order.common)
        command = common.command
        self._forget(common.forget)
        if common.switches != self._switches:
            modes.set_switches(common.switches)
            self._switches = common.switches
        transport.reset()
        storages = self._make_room(command, transport.device) if isinstance(command, Forward) else []
        if not transport.shares_memory:
            self._channel.send(b"")
        transport.copy_from_first(storages, common.storages)
        tensors = transport.scatter(common.scattered)
        link = Link(transport, functools.partial(self._exchange, transport.size), serialize.dump_reply)
        try:
            if isinstance(command, Forward):
                self._forward(link, command, order.own, tensors)
            else:
                self._backward(link, command, order.own, tensors)
        except Exception:
            if link.verdict is None:
                raise

    def _exchange(self, replicas: int, message: bytes, listening: bool) -> list[bytes]:
        self._channel.send(bytes([listening]) + message)
        return pickle.loads(receive_all([self._channel], replicas)[0]) if listening else []

    def _make_room(self, command: Forward, device: torch.device) -> list[torch.Tensor]:
        arenas = {key: arena.open_arena(key, self._channel.receive_descriptor()) for key in command.update.arenas}
        if command.copy not in self._kept:
            self._kept[command.copy] = Copy(device)
        return self._kept[command.copy].make_room(command.update, arenas)

    def _forward(self, link: Link, command: Forward, own: list[ShardArguments], tensors: Tensors) -> None:
        copy, call = self._kept[command.copy], command.call
        if call.threads not in (None, torch.get_num_threads()):
            torch.set_num_threads(call.threads or 1)

        def prepare() -> tuple[Program, list[ShardInput]]:
            if command.process is not None:
                command.process.adopt(_OWN_VARIABLES)
            try:
                copy.apply(command.update)
            except SystemExit as error:
                raise WorkerError(
                    f"A file that defines the module exited (status {error.code}) when a worker imported it. Put what "
                    "only the script should run under `if __name__ == '__main__':`."
                ) from error
            run = copy.module.forward
            if command.compiler is not None:
                run = serialize.load_compiler(command.compiler)(run)
            hooks = command.saved_tensor_hooks and serialize.load_arguments(command.saved_tensor_hooks)
            return Program(run, copy.rules, copy.watch, copy.trainable, hooks or None), _shard_inputs(own, tensors)

        if command.check is not None:
            compare.run(link, call, command.check, prepare)
            return
        forward.run(link, outcome := forward.Outcome(ReplicaGraph(call)), lambda: forward.Task(*prepare()))
        outcome.settle()
        if call.modes.grad or any(any(shard.differentiable) for report in outcome.reports for shard in report.shards):
            self._kept[command.graph] = outcome.graph

    def _backward(self, link: Link, command: Backward, needs_gradient: list[list[bool]], tensors: Tensors) -> None:
        if (copy := self._kept.get(command.copy)) is not None:
            copy.resume(command.changed)
        grad_outputs = map(_requiring, regrouped(tensors, list(map(len, needs_gradient))), needs_gradient)
        outcome = backward.run(link, command.options, self._kept[command.graph], list(grad_outputs))
        if command.options.modes.grad:
            self._kept[command.derivative] = outcome.graph


def _shard_inputs(shards: list[ShardArguments], tensors: Tensors) -> list[ShardInput]:
    groups = regrouped(tensors, [len(shard.needs_gradient) for shard in shards])
    return [
        ShardInput(position, rows, serialize.load_arguments(pickled), _requiring(group, flags))
        for (position, rows, pickled, flags), group in zip(shards, groups, strict=True)
    ]


def _requiring(tensors: Tensors, flags: list[bool]) -> list[Any]:
    return [None if t is None else t.requires_grad_(flag) for t, flag in zip(tensors, flags, strict=True)]


def main() -> None:
    connection, callers_outbox, outbox = descriptors = [int(argument) for argument in sys.argv[1:4]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    _os.keep_freed_memory()
    if sys.stdout is not None:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    worker = _Worker(Channel(socket.socket(fileno=connection)), Outbox(callers_outbox), Outbox(outbox))
    with suppress(ChannelClosedError), no_grad_no_inference():
        worker.serve()
    os._exit(0)
