"""Work that rank 0 does for a whole `torch.distributed` job, and how the other ranks hear of its result.

Results go through the job's store, not through a collective, so rank 0 does not depend on the others: a script may
save on every rank or on rank 0 alone. Calls are paired by their path, and by how many came before for that path.
"""

import atexit
import contextlib
import functools
import json
import os
import threading
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from torchrelay._errors import TorchrelayError, WaitTimeoutError
from torchrelay._job import rank_and_size

_WARN_SECONDS = 30
_POLL_SECONDS = 0.02
_LINGER_SECONDS = 2

_calls: Counter[str] = Counter()


class Errand:
    """One `action` on `path`. Where `is_ours`, do the work and `report` it; elsewhere, wait for its `result`."""

    def __init__(self, action: str, path: Path, remedy: str) -> None:
        self._rank, self._size = rank_and_size()
        self.is_ours = self._rank == 0
        self._what, self._remedy = f"{action} {str(path)!r}", remedy
        if self._size > 1:
            self._channel = _channel()
            _calls[self._what] += 1
            self._key = f"{self._what}/{_calls[self._what]}"
            if self.is_ours:
                self._channel.set(f"{self._key}/begun", "")

    @contextlib.contextmanager
    def reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._post({"failure": str(error) if isinstance(error, TorchrelayError) else repr(error)})
            raise

    def report(self, result: Any = None) -> None:
        self._post({"result": result})

    def result(self) -> Any:
        """What rank 0 reported. Its failure is raised here too."""
        with self._in_touch():
            self._wait(0, self._channel.find_leader)
            with self._channel.listening(self._key):
                self._wait(0, lambda: self._channel.has(f"{self._key}/begun"))
                # Writing takes as long as it takes. If rank 0 dies, the launcher ends this process too.
                while not self._channel.has(f"{self._key}/0"):
                    time.sleep(_POLL_SECONDS)
                return self._read(0)

    def hear_from_all(self) -> None:
        """On rank 0, wait until every other rank has reported too, and raise any failure."""
        with self._in_touch():
            for rank in range(1, self._size):
                self._wait(rank, functools.partial(self._channel.has, f"{self._key}/{rank}"))
                self._read(rank)

    def _post(self, outcome: dict[str, Any]) -> None:
        if self._size > 1:
            with self._in_touch():
                self._channel.set(f"{self._key}/{self._rank}", json.dumps(outcome))
                if self.is_ours:
                    self._channel.let_listeners_read(self._key)

    def _read(self, rank: int) -> Any:
        outcome = json.loads(self._channel.get(f"{self._key}/{rank}"))
        if "failure" in outcome:
            raise TorchrelayError(f"Rank {rank} could not {self._what}: {outcome['failure']}")
        return outcome["result"]

    def _wait(self, rank: int, is_ready: Callable[[], bool]) -> None:
        start, warned = time.monotonic(), False
        while not is_ready():
            waited = time.monotonic() - start
            message = f"Rank {self._rank} has waited {waited:.0f} s for rank {rank} to {self._what}. {self._remedy}."
            if waited > self._channel.timeout:
                raise WaitTimeoutError(message)
            if waited > _WARN_SECONDS and not warned:
                warnings.warn(message, stacklevel=1)
                warned = True
            time.sleep(_POLL_SECONDS)

    @contextlib.contextmanager
    def _in_touch(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise TorchrelayError(
                f"Rank {self._rank} lost touch with the job during the call to {self._what}: {error}. "
                "See rank 0's output. If it merely finished first, end the script with a barrier."
            ) from None


def saving(path: Path) -> Errand:
    return Errand("save", path, "Save to the same path on every rank, or on rank 0 alone")


def resuming(folder: Path) -> Errand:
    return Errand("resume from", folder, "Resume from the same folder on every rank; for one rank alone, use load")


class _Channel:
    """Keys in a store that lasts no longer than this job's processes."""

    def __init__(self, store: Any) -> None:
        self._store, self._prefix = store, "torchrelay/checkpoint/"
        self.timeout = store.timeout.total_seconds() or float("inf")

    def find_leader(self) -> bool:
        """Whether the keys of rank 0 can be read yet."""
        return True

    def set(self, key: str, value: str) -> None:
        self._store.set(self._prefix + key, value)

    def get(self, key: str) -> bytes:
        return self._store.get(self._prefix + key)

    def has(self, key: str) -> bool:
        return self._store.check([self._prefix + key])

    @contextlib.contextmanager
    def listening(self, key: str) -> Iterator[None]:
        self._store.add(f"{self._prefix}{key}/listeners", 1)
        yield
        with contextlib.suppress(dist.DistError):
            self._store.add(f"{self._prefix}{key}/listeners", -1)

    def let_listeners_read(self, key: str) -> None:
        """The store may live in this process, which may be about to end."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._store.add(f"{self._prefix}{key}/listeners", 0) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 4)


class _AgentChannel(_Channel):
    """Keys in `torchrun`'s store, which outlives a restart, as do the results that an earlier rank 0 left in it.

    So each rank 0 posts under a random name. Another rank takes a ticket, and trusts the name that answers it.
    """

    _TICKETS, _LEADER = "torchrelay/checkpoint/tickets", "torchrelay/checkpoint/leader"

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        self._rank, self._size = rank_and_size()
        self._attempt = [self._size, os.environ.get("TORCHELASTIC_RESTART_COUNT")]
        self._is_found = self._rank == 0
        if self._rank:
            self._ticket = store.add(self._TICKETS, 1)
            return
        self._prefix += f"{uuid.uuid4()}/"
        self._leaving = threading.Event()
        self._greeter = threading.Thread(target=self._answer_tickets, name="torchrelay-ranks", daemon=True)
        self._greeter.start()
        atexit.register(self._leave)

    def find_leader(self) -> bool:
        if not self._is_found and self._store.check([self._LEADER]):
            prefix, answered, farewell = json.loads(self._store.get(self._LEADER))
            arrival = f"{prefix}arrived/{self._rank}"
            # A rank 0 that has finished cannot answer. It is ours if it is of this attempt, and still expects us.
            if answered >= self._ticket or (farewell == self._attempt and not self._store.check([arrival])):
                self._prefix, self._is_found = prefix, True
                self._store.set(arrival, "")
        return self._is_found

    def _answer_tickets(self) -> None:
        arrivals = [f"{self._prefix}arrived/{rank}" for rank in range(1, self._size)]
        with contextlib.suppress(dist.DistError):
            while not self._store.check(arrivals):
                leaving = self._leaving.wait(_POLL_SECONDS)
                answer = [self._prefix, self._store.add(self._TICKETS, 0), self._attempt if leaving else None]
                self._store.set(self._LEADER, json.dumps(answer))
                if leaving:
                    return

    def _leave(self) -> None:
        self._leaving.set()
        self._greeter.join(_LINGER_SECONDS)


def _channel() -> _Channel:
    under_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if not under_agent and dist.is_initialized():
        return _Channel(dist.distributed_c10d._get_default_store())
    return _channel_from_environment(under_agent)


@functools.cache
def _channel_from_environment(under_agent: bool) -> _Channel:
    """This needs no process group, since a script may resume before it makes one."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        store = dist.TCPStore(  # type: ignore[attr-defined]
            host,
            port,
            is_master=not under_agent and rank_and_size()[0] == 0,
            timeout=dist.constants.default_pg_timeout,
            wait_for_workers=False,
            multi_tenant=True,
        )
    except dist.DistError as error:
        raise TorchrelayError(
            f"The job's store at {host}:{port} cannot be reached: {error}. Check MASTER_ADDR and MASTER_PORT."
        ) from None
    return _AgentChannel(store) if under_agent else _Channel(store)
