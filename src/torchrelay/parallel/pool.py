"""The worker processes, which all parallelized modules share, and the teams that they form."""

import atexit
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from torchrelay._errors import TorchrelayError
from torchrelay.parallel import memory, origins, rendezvous
from torchrelay.parallel.channel import Channel, ChannelClosedError, as_ready
from torchrelay.parallel.cores import core_count, rest_threads
from torchrelay.parallel.link import Link
from torchrelay.parallel.shared_memory import SharedMemory
from torchrelay.parallel.transport import Tensors, Transport

# A fresh interpreter, never a fork (which hangs after OpenMP work). It does not import the user's script.
_START = "import sys; sys.path[:] = sys.argv[4:]; from torchrelay.parallel.worker import main; main()"
_SPIN_SECONDS = 0.02


class Worker:
    def __init__(self, home: torch.device, device: torch.device, callers_outbox: memory.Outbox) -> None:
        self.outbox = memory.Outbox(memory.anonymous_file())
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        descriptors = (theirs.fileno(), callers_outbox.descriptor, self.outbox.descriptor)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, descriptors), *origins.import_path()],
                pass_fds=descriptors,
                env=_environment(home, device),
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the caller's to handle.
            )

    def fate(self) -> str | None:
        """How the process ended, if it did."""
        code = self.process.poll()
        if code is None:
            return None
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def let_go(self) -> None:
        self.channel.close()
        self.outbox.close()


class Team:
    """The caller and some workers, with a transport between them."""

    transport: Transport

    def __init__(self, pool: "Pool", workers: list[Worker], device: torch.device, backend: str | None) -> None:
        self.workers = workers
        self.size = len(workers) + 1
        self.garbage: list[int] = []  # keys of what the workers may forget
        self.disbanded = False
        self._pool = pool
        self._patience = _SPIN_SECONDS if self.size <= core_count() else 0.0
        self._channels = [worker.channel for worker in workers]
        self._key = id(self)
        with self._watched():
            store = rendezvous.serve() if backend else None
            for rank, worker in enumerate(workers, 1):
                invitation = (rank, self.size, device, backend, store and store.port, self._patience)
                worker.channel.send(pickle.dumps(("join", self._key, invitation)))
            self._hear_all()  # They have started, so none will keep the rendezvous waiting.
            if backend:
                self.transport = rendezvous.connect(backend, store, 0, self.size, device)
            else:
                outboxes = dict(enumerate([pool.outbox, *(worker.outbox for worker in workers)]))
                self.transport = SharedMemory(0, self.size, device, outboxes)
        if backend == "nccl":
            threading.Thread(target=self._abort_on_death, name="torchrelay-watchdog", daemon=True).start()

    @contextmanager
    def command(
        self,
        verb: str,
        common: Any,
        orders: Sequence[tuple[Any, Tensors]],
        contents: Sequence[torch.Tensor] = (),
        descriptors: Sequence[int] = (),
    ) -> Iterator[Link]:
        """Start a pass: each worker gets `common`, `contents` and its own order. The block is the caller's part."""
        if self.disbanded:
            raise TorchrelayError(
                "The workers that held this graph were replaced after its forward pass. Run the forward pass again."
            )
        transport = self.transport
        transport.reset()
        broadcast = transport.pack(contents)
        parcels = [transport.pack(tensors) for _, tensors in orders]
        garbage = [self.garbage.pop() for _ in range(len(self.garbage))]
        shared = pickle.dumps((garbage, broadcast, parcels, len(descriptors), common), pickle.HIGHEST_PROTOCOL)
        link = Link(transport, self._exchange, lambda value: b"")
        if transport.device.type == "cpu":
            rest_threads()  # before the workers wake, or they would be put on the caller's own core
        with self._watched(link):
            for channel, (order, _) in zip(self._channels, orders, strict=True):
                channel.send(pickle.dumps((verb, self._key, (shared, order))), descriptors)
            transport.broadcast(broadcast)
            transport.scatter(parcels)
            yield link

    def _exchange(self, own: bytes, listening: bool) -> list[bytes]:
        heard = self._hear_all()
        messages = [own, *(data[1:] for data in heard)]
        for rank, (channel, data) in enumerate(zip(self._channels, heard, strict=True), 1):
            if data[0]:  # The worker is listening.
                channel.send(pickle.dumps([b"" if other == rank else sent for other, sent in enumerate(messages)]))
        return messages

    def _hear_all(self) -> list[bytes]:
        messages = [b""] * len(self._channels)
        for index in as_ready(self._channels, self._patience):
            messages[index] = self._channels[index].receive()
        return messages

    @contextmanager
    def _watched(self, link: Link | None = None) -> Iterator[None]:
        """Unless all replicas stopped together, an exception leaves the workers' state unknown, and so ends them."""
        try:
            yield
        except BaseException as error:
            if link is not None and link.verdict is not None and isinstance(error, Exception):
                raise
            try:
                loss = self._loss() if isinstance(error, Exception) else None
            finally:
                self._pool.close()
            if loss is not None:
                raise loss from (None if isinstance(error, ChannelClosedError) else error)
            raise

    def _loss(self) -> TorchrelayError | None:
        for wait in (0.0, 0.1, 1.0):  # A dying process closes its sockets a moment before it can be reaped.
            for rank, worker in enumerate(self.workers, 1):
                with suppress(subprocess.TimeoutExpired):
                    worker.process.wait(wait / len(self.workers))
                if fate := worker.fate():
                    return TorchrelayError(
                        f"The worker of replica {rank} (process {worker.process.pid}) {fate}. If nobody ended it, "
                        "it probably ran out of memory. The next call starts a new one."
                    )
        return None

    def _abort_on_death(self) -> None:
        """NCCL waits for a dead peer for ever, and the caller may be waiting for the GPU behind it."""
        pause = threading.Event()
        while not self.disbanded and not pause.wait(0.25):
            if any(worker.fate() for worker in self.workers):
                self.transport.close()
                return


class Pool:
    def __init__(self) -> None:
        self.outbox: memory.Outbox
        self._workers: dict[tuple[int, torch.device, torch.device], Worker] = {}
        self._teams: dict[Any, Team] = {}
        self._sources: dict[str, Any] = {}

    def follow_reloads(self) -> None:
        """End workers that may have imported an older version of one of the user's files."""
        sources = {name: module.__spec__ for name, module in origins.users_modules().items()}
        if any(self._sources.get(name, spec) is not spec for name, spec in sources.items()):
            self.close()
        self._sources |= sources

    def team(self, devices: tuple[torch.device, ...]) -> Team:
        """The team with a replica on each of `devices`, the first being the caller's."""
        backend = rendezvous.choose_backend(devices)
        if (devices, backend) not in self._teams:
            if os.name != "posix":
                raise TorchrelayError("Worker processes need Linux or macOS. Use devices=1, WSL or torchrun.")
            if not self._workers:
                self.outbox = memory.Outbox(memory.anonymous_file())
            places = [(rank, devices[0], device) for rank, device in enumerate(devices)][1:]
            for place in places:
                if place not in self._workers:
                    self._workers[place] = Worker(*place[1:], self.outbox)
            self._teams[devices, backend] = Team(self, [self._workers[place] for place in places], devices[0], backend)
        return self._teams[devices, backend]

    def close(self) -> None:
        """End every worker. The next call that needs one starts it anew."""
        workers, teams = list(self._workers.values()), list(self._teams.values())
        self._forget()
        for worker in workers:
            worker.process.kill()
        for team in teams:
            team.transport.close()
        for worker in workers:
            worker.process.wait()

    def leave_to_parent(self) -> None:
        """In a forked child. The workers must see their sockets close when the parent dies."""
        for team in self._teams.values():
            # Never destroy it here: a process group would wait for threads that the fork has left behind.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(team))
        self._forget()

    def _forget(self) -> None:
        for team in self._teams.values():
            team.disbanded = True
        for worker in self._workers.values():
            worker.let_go()
        if self._workers:
            self.outbox.close()
        self._workers, self._teams = {}, {}


def _environment(home: torch.device, device: torch.device) -> dict[str, str]:
    environment = dict(os.environ)
    if device != home:
        # The worker finds its GPU under the caller's number, so every "cuda:0" in the user's code means its own.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if not visible[0]:
            visible = [str(index) for index in range(torch.cuda.device_count())]
        visible[home.index], visible[device.index] = visible[device.index], visible[home.index]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
    return environment


pool = Pool()
atexit.register(pool.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.leave_to_parent)
