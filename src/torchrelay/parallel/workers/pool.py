"""The worker processes, which all parallelized modules share, and the teams that they form."""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

import torch

from torchrelay import _os
from torchrelay._errors import TorchrelayError, WorkerError, warn
from torchrelay._job import WORKER_VARIABLE
from torchrelay._torch import aborts, private
from torchrelay._torch.devices import visible as visible_devices
from torchrelay.parallel import origins
from torchrelay.parallel.comm.channel import Channel, ChannelClosedError, receive_all
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.shared_memory import Outbox, SharedMemory
from torchrelay.parallel.comm.transport import Tensors, WorkerTransport
from torchrelay.parallel.context import logger
from torchrelay.parallel.replica.modes import read_switches
from torchrelay.parallel.turns import interruptible, pass_lock
from torchrelay.parallel.workers import rendezvous
from torchrelay.parallel.workers.commands import Backward, Common, Forget, Forward, Invitation, Order
from torchrelay.parallel.workers.mirror import keys

# A fresh interpreter, never a fork (which hangs after OpenMP work). It does not import the user's script, and it ties
# itself to the caller before the seconds that importing torch takes.
_START = (
    "import sys; sys.path[:] = sys.argv[4:]; from torchrelay import _os; _os.live_and_die_with({parent}, {ignored}); "
    "from torchrelay.parallel.workers.main import main; main()"
)
_WARN_SECONDS = 60
_JOIN_SECONDS = 10


class Worker:
    def __init__(self, rank: int, first_device: torch.device, device: torch.device, callers_outbox: Outbox) -> None:
        self.rank = rank
        self.timeout: float | None = None
        self.environment: dict[str, str] = {}  # as it was last sent
        self.outbox = Outbox(_os.anonymous_file())
        ours, theirs = (socket.socket(fileno=_os.above_stdio(end.detach())) for end in socket.socketpair())
        self.channel = Channel(ours, self._note_wait)
        self._waited = 0.0
        descriptors = (theirs.fileno(), callers_outbox.descriptor, self.outbox.descriptor)
        # A scheduler sends these to every process of a job, and the caller may want to finish its step and save.
        ignored = [int(signal.SIGTERM), int(signal.SIGUSR1)]
        start = _START.format(parent=os.getpid(), ignored=ignored)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ignored)
        try:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    *["-O"] * sys.flags.optimize,
                    "-c",
                    start,
                    *map(str, descriptors),
                    *origins.import_path(),
                ],
                pass_fds=descriptors,
                env=_environment(first_device, device),
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the caller's to handle.
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def __str__(self) -> str:
        return f"The worker of replica {self.rank} (process {self.process.pid})"

    def fate(self) -> str | None:
        """How the process ended, if it did."""
        code = self.process.poll()
        if code is None:
            return None
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def let_go(self) -> None:
        self.channel.close()
        self.outbox.close()

    def _note_wait(self, seconds: float) -> None:
        before, self._waited = self._waited, seconds
        if self.timeout is not None and seconds >= self.timeout:
            raise WorkerError(f"{self} has not answered within timeout={self.timeout}. The next call starts a new one.")
        if before < _WARN_SECONDS <= seconds:
            warn(
                f"{self} has not answered for {seconds:.0f} s. It may be stopped, deadlocked or waiting for a disk: "
                f"`py-spy dump --pid {self.process.pid}` shows where. To give up on it, pass timeout= to parallelize."
            )


class Team:
    """The caller and some workers, with a transport between them."""

    transport: WorkerTransport

    def __init__(self, pool: "Pool", workers: list[Worker], device: torch.device, backend: str | None) -> None:
        self.workers = workers
        self.size = len(workers) + 1
        self.garbage: list[int] = []  # keys of what the workers may forget
        self.disbanded = False
        self._pool = pool
        self._channels = [worker.channel for worker in workers]
        self._key = next(keys)
        self._closed = threading.Event()
        self._progress, self._is_aborted = aborts.Progress(), False
        self._watchdog: threading.Thread | None = None
        with self._watched():
            store = rendezvous.serve() if backend else None
            for worker in workers:
                port = store and store.port
                invitation = Invitation(self._key, worker.rank, self.size, device, backend, port)
                worker.channel.send(pickle.dumps(invitation))
            self._hear_all()  # They have started, so none will keep the rendezvous waiting.
            if backend:
                self.transport = self._connect(backend, store, device)
                self._watchdog = threading.Thread(target=self._abort_on_death, name="torchrelay-watchdog", daemon=True)
                self._watchdog.start()
            else:
                outboxes = dict(enumerate([pool.outbox, *(worker.outbox for worker in workers)]))
                self.transport = SharedMemory(0, self.size, device, outboxes)

    @contextmanager
    def command(
        self,
        command: Forward | Backward,
        orders: Sequence[tuple[Any, Tensors]],
        storages: Sequence[torch.Tensor] = (),
        descriptors: Sequence[int] = (),
    ) -> Iterator[Link]:
        """Start a pass: each worker gets `command`, `storages` and its own order. The block is the caller's part."""
        aborts.refuse_spoilt_weights()
        if self.disbanded:
            raise WorkerError(
                "The workers that held this graph were replaced after its forward pass. Run the forward pass again."
            )
        transport = self.transport
        transport.reset()
        announced, scattered = transport.announce(storages), [transport.pack(tensors) for _, tensors in orders]
        common = pickle.dumps(Common(command, self._take_garbage(), read_switches(), announced, scattered), -1)
        link = Link(transport, self._exchange)
        if transport.device.type == "cpu":
            _os.pause_openmp(private.NATIVE_LIBRARY)  # before the workers wake, or they would land on the caller's core
        with self._watched(link):
            for channel, (own, _) in zip(self._channels, orders, strict=True):
                channel.send(pickle.dumps(Order(self._key, common, own)), descriptors)
            if not transport.shares_memory:
                self._hear_all()  # They have made room, so none will keep a collective waiting.
            transport.copy_from_first(storages, announced)
            transport.scatter(scattered)
            yield link
            if not transport.shares_memory:
                self._progress.note_pass(transport.device)
                if self._is_aborted:
                    raise ChannelClosedError

    def needs_environment(self) -> bool:
        """Whether the caller's has changed since this was last asked about any of the workers."""
        environment = dict(os.environ)
        outdated = [worker for worker in self.workers if worker.environment != environment]
        for worker in outdated:
            worker.environment = environment
        return bool(outdated)

    def forget_now(self, key: int) -> None:
        """From a finalizer, which may run in the middle of anything. A busy pool tells them with its next order."""
        self.garbage.append(key)
        if pass_lock.acquire(blocking=False):
            try:
                if not (self.disbanded or self._pool.busy):
                    with suppress(TorchrelayError), self._watched():
                        message = pickle.dumps(self._take_garbage())
                        for channel in self._channels:
                            channel.send(message)
            finally:
                pass_lock.release()

    def finish(self) -> None:
        """Before the workers are ended: let the GPU finish the passes whose results the user has."""
        end = time.monotonic() + _WARN_SECONDS
        try:
            with suppress(RuntimeError):
                self._progress.wait(lambda: time.monotonic() > end or any(worker.fate() for worker in self.workers))
        finally:
            self._progress.before_abort("The workers were ended")

    def close(self) -> None:
        """A watchdog that outlived this could destroy the process group while Python exits, which aborts."""
        self._closed.set()
        self.transport.close()
        if self._watchdog is not None and self._watchdog is not threading.current_thread():
            self._watchdog.join(_JOIN_SECONDS)

    def _take_garbage(self) -> Forget:
        return Forget([self.garbage.pop() for _ in range(len(self.garbage))])

    def _connect(self, backend: str, store: Any, device: torch.device) -> WorkerTransport:
        """On a thread that can be left behind, since a back end waits for ever for a worker that has died."""
        connected: Future[WorkerTransport] = Future()

        def connect() -> None:
            try:
                connected.set_result(rendezvous.connect(backend, store, 0, self.size, device))
            except Exception as error:
                connected.set_exception(error)

        threading.Thread(target=connect, name="torchrelay-connect", daemon=True).start()
        while not wait([connected], 0.1).done:
            if any(worker.fate() for worker in self.workers):
                raise ChannelClosedError
        return connected.result()

    def _exchange(self, own: bytes, listening: bool) -> list[bytes]:
        heard = self._hear_all()
        messages = [own, *(bytes(data[1:]) for data in heard)]
        for rank, (channel, data) in enumerate(zip(self._channels, heard, strict=True), 1):
            if data[0]:  # The worker is listening.
                channel.send(pickle.dumps([b"" if other == rank else sent for other, sent in enumerate(messages)]))
        return messages

    def _hear_all(self) -> list[bytearray]:
        with interruptible():
            return receive_all(self._channels, self.size)

    @contextmanager
    def _watched(self, link: Link | None = None) -> Iterator[None]:
        """Unless all replicas stopped together, an exception leaves the workers' state unknown, and so ends them."""
        self._pool.busy = True
        try:
            yield
        except BaseException as error:
            if link is not None and link.verdict is not None and isinstance(error, Exception):
                raise
            try:
                loss = self._loss(error) if isinstance(error, Exception) else None
            finally:
                self._pool.close()
            if loss is not None:
                raise loss from (None if isinstance(error, ChannelClosedError) else error)
            raise
        finally:
            self._pool.busy = False

    def _loss(self, error: Exception) -> WorkerError | None:
        # A dying process closes its sockets a while before it can be reaped.
        for seconds in (0.0, 0.1, 1.0, *[1.0] * 20 * isinstance(error, ChannelClosedError)):
            for worker in self._pool.first_to_die or self.workers:
                with suppress(subprocess.TimeoutExpired):
                    worker.process.wait(seconds / len(self.workers))
                if fate := worker.fate():
                    hint = "If nobody ended it, it probably ran out of memory" if "killed" in fate else "See its output"
                    return WorkerError(f"{worker} {fate}. {hint}. The next call starts a new one.")
        return None

    def _abort_on_death(self) -> None:
        """NCCL waits for a dead peer for ever, and the caller may be waiting for the GPU behind it."""
        while not self._closed.wait(0.25) and not self.disbanded:
            if dead := [worker for worker in self.workers if worker.fate()]:
                self._pool.first_to_die = self._pool.first_to_die or dead
                self._is_aborted = True
                self._progress.before_abort(f"{dead[0]} {dead[0].fate()}")
                for worker in self.workers:  # An abort in turn waits for the peers that are left.
                    worker.process.kill()
                self.transport.close()
                return


class Pool:
    def __init__(self) -> None:
        self.outbox: Outbox
        self.busy = False  # A message is being sent or awaited.
        self.first_to_die: list[Worker] = []  # if a watchdog has ended the others
        self._workers: dict[tuple[int, torch.device, torch.device], Worker] = {}
        self._teams: dict[Any, Team] = {}
        self._sources: dict[str, Any] = {}

    def follow_reloads(self) -> None:
        """End workers that may have imported an older version of one of the user's files."""
        sources = {name: module.__spec__ for name, module in origins.users_modules().items()}
        if reloaded := [name for name, spec in sources.items() if self._sources.get(name, spec) is not spec]:
            logger.debug("Restarting the workers, because %s has been reloaded.", reloaded[0])
            self.close()
        self._sources |= sources

    def team(self, devices: tuple[torch.device, ...], timeout: float | None = None) -> Team:
        """The team with a replica on each of `devices`, the first being the caller's."""
        backend = rendezvous.choose_backend(devices)
        if (devices, backend) not in self._teams:
            self._teams[devices, backend] = Team(self, self._start_workers(devices), devices[0], backend)
        team = self._teams[devices, backend]
        for worker in team.workers:
            worker.timeout = timeout
        return team

    def close(self) -> None:
        """End every worker. The next call that needs one starts it anew."""
        workers, teams = list(self._workers.values()), list(self._teams.values())
        try:
            for team in teams:
                team.finish()
        finally:
            self._forget()
            for worker in workers:
                worker.process.kill()
            for team in teams:
                team.close()
            for worker in workers:
                worker.process.wait()

    def leave_to_parent(self) -> None:
        """In a forked child. The workers must see their sockets close when the parent dies."""
        for team in self._teams.values():
            _os.leak(team)  # A process group that is destroyed waits for threads that the fork has left behind.
        self._forget()

    def _start_workers(self, devices: tuple[torch.device, ...]) -> list[Worker]:
        if os.name != "posix":
            raise TorchrelayError("Worker processes need Linux or macOS. Use devices=1, or WSL.")
        if not self._workers:
            self.outbox, self.first_to_die = Outbox(_os.anonymous_file()), []
        places = [(rank, devices[0], device) for rank, device in enumerate(devices)][1:]
        if missing := [place for place in places if place not in self._workers]:
            notice = f"Starting {len(devices)} replicas, on {', '.join(map(str, dict.fromkeys(devices)))}."
            logger.info(notice)
            if sys.stderr and sys.stderr.isatty():
                print(f"torchrelay: {notice}", file=sys.stderr)
        for place in missing:
            self._workers[place] = Worker(*place, self.outbox)
        return [self._workers[place] for place in places]

    def _forget(self) -> None:
        for team in self._teams.values():
            team.disbanded = True
        for worker in self._workers.values():
            worker.let_go()
        if self._workers:
            self.outbox.close()
        self._workers, self._teams = {}, {}


def _environment(first_device: torch.device, device: torch.device) -> dict[str, str]:
    environment = {**os.environ, WORKER_VARIABLE: "1"}
    if device != first_device:
        # The worker finds its GPU under the caller's number, so every "cuda:0" in the user's code means its own.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if not visible[0]:
            visible = [str(gpu.index) for gpu in visible_devices()]
        visible[first_device.index], visible[device.index] = visible[device.index], visible[first_device.index]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
    return environment


pool = Pool()
atexit.register(pool.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.leave_to_parent)
