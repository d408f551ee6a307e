"""A worker process: it keeps copies of modules and their graphs, and runs the passes that the caller orders."""

import os
import pickle
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from torchrelay.parallel import backward_pass, cores, forward_pass, memory, pickling, rendezvous, settings
from torchrelay.parallel.backward_pass import LocalGraph, Order
from torchrelay.parallel.channel import Channel, ChannelClosedError, as_ready
from torchrelay.parallel.context import plumbing
from torchrelay.parallel.forward_pass import Call, Task
from torchrelay.parallel.link import Link
from torchrelay.parallel.mirror import Update
from torchrelay.parallel.module_copy import Copy
from torchrelay.parallel.shared_memory import SharedMemory
from torchrelay.parallel.split import Shard
from torchrelay.parallel.transport import Tensors, Transport

_ORPHAN_CHECK_SECONDS = 0.2


class Forward(NamedTuple):
    copy: int
    graph: int
    update: Update
    arenas: list[int]
    folders: tuple[list[str], str] | None  # the import path and the working folder, sent with each snapshot
    switches: list[Any]
    call: Call


class Backward(NamedTuple):
    copy: int
    graph: int
    derivative: int
    changed: list[int]
    switches: list[Any]
    order: Order


class _Worker:
    def __init__(self, channel: Channel, callers_outbox: memory.Outbox, outbox: memory.Outbox) -> None:
        self._channel = channel
        self._outboxes = callers_outbox, outbox
        self._teams: dict[int, tuple[Transport, float]] = {}
        self._kept: dict[int, Any] = {}
        self._switches: list[Any] = []

    def serve(self) -> None:
        while True:
            verb, team, message = pickle.loads(self._channel.receive())
            if verb == "join":
                self._join(team, *message)
            else:
                self._obey(verb, *self._teams[team], *message)
                cores.rest_threads()

    def _join(
        self, team: int, rank: int, size: int, device: torch.device, backend: str | None, port: int, patience: float
    ) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._channel.send(b"")
        if backend:
            transport: Transport = rendezvous.connect(backend, rendezvous.visit(port), rank, size, device)
        else:
            transport = SharedMemory(rank, size, device, dict(zip((0, rank), self._outboxes, strict=True)))
        self._teams[team] = transport, patience

    def _obey(self, verb: str, transport: Transport, patience: float, shared: bytes, own: Any) -> None:
        def exchange(message: bytes, listening: bool) -> list[bytes]:
            self._channel.send(bytes([listening]) + message)
            if not listening:
                return []
            next(as_ready([self._channel], patience))
            return pickle.loads(self._channel.receive())

        garbage, broadcast, parcels, descriptor_count, command = pickle.loads(shared)
        descriptors = [self._channel.receive_descriptor() for _ in range(descriptor_count)]
        for key in garbage:
            self._kept.pop(key, None)
        if command.switches != self._switches:
            settings.set_switches(command.switches)
            self._switches = command.switches
        transport.reset()
        contents, tensors = transport.broadcast(broadcast), transport.scatter(parcels)
        link = Link(transport, exchange, pickling.dump_reply)
        try:
            if verb == "forward":
                self._forward(link, command, own, contents, tensors, descriptors)
            else:
                self._backward(link, command, own, tensors)
        except Exception:
            if link.verdict is None:
                raise

    def _forward(
        self, link: Link, command: Forward, own: Any, contents: Tensors, tensors: Tensors, descriptors: list[int]
    ) -> None:
        arenas = {key: memory.open_arena(key, fd) for key, fd in zip(command.arenas, descriptors, strict=True)}
        if command.copy not in self._kept:
            self._kept[command.copy] = Copy(link.transport.device)
        copy = self._kept[command.copy]
        if command.call.threads not in (None, torch.get_num_threads()):
            torch.set_num_threads(command.call.threads or 1)

        def prepare() -> Task:
            if command.folders is not None:
                sys.path[:] = command.folders[0]
                os.chdir(command.folders[1])
            copy.apply(command.update, contents, arenas)
            contents.clear()
            shard = None
            if own is not None:
                rows, arguments, needs_gradient = own
                inputs = [t for t in _requiring(tensors, needs_gradient) if t is not None]
                shard = Shard(rows, pickling.load_order(arguments), inputs)
            return Task(copy.module.forward, copy.rules, copy.watch, copy.trainable, shard)

        outcome = forward_pass.run(link, command.call, prepare)
        if command.call.modes.grad or any(any(report.differentiable) for report in outcome.reports):
            self._kept[command.graph] = outcome.graph

    def _backward(self, link: Link, command: Backward, needs_gradient: list[bool], seeds: Tensors) -> None:
        self._kept[command.copy].resume(command.changed)
        graph: LocalGraph = self._kept[command.graph]
        outcome = backward_pass.run(link, command.order, graph, _requiring(seeds, needs_gradient))
        if command.order.modes.grad:
            self._kept[command.derivative] = outcome.graph


def _requiring(tensors: Tensors, flags: list[bool]) -> Tensors:
    return [None if t is None else t.requires_grad_(flag) for t, flag in zip(tensors, flags, strict=True)]


def _die_with(parent: int) -> None:
    """The socket closes when the caller dies, but a worker in the middle of a long pass is not listening."""
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    connection, callers_outbox, outbox = descriptors = [int(argument) for argument in sys.argv[1:4]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    del sys.argv[1:]
    cores.keep_freed_memory()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    worker = _Worker(Channel(socket.socket(fileno=connection)), memory.Outbox(callers_outbox), memory.Outbox(outbox))
    with suppress(ChannelClosedError), plumbing():
        worker.serve()
    os._exit(0)
