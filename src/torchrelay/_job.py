"""This process's place in the current `torch.distributed` job, the job's store, and this thread's replica.

Nothing here imports torch until the store is asked for.
"""

import atexit
import contextlib
import functools
import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from torchrelay._errors import WaitTimeoutError, WorkerError, warn

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

WORKER_VARIABLE = "TORCHRELAY_WORKER"  # Set in the worker processes that `parallelize` starts.
LINGER_SECONDS = 2  # how long rank 0 delays its exit for ranks that have yet to read its keys

_WARN_SECONDS = 30
_POLL_SECONDS = 0.02
_TICKETS, _ANSWER = "torchrelay/tickets", "torchrelay/attempt"

_calls: Counter[str] = Counter()


class _Replica(threading.local):
    rows: int | None = None  # of the shard, while this thread runs a replica


replica = _Replica()


def rank_and_size() -> tuple[int, int]:
    """The rank and the world size: the process group's, else those that `torchrun` announced, else (0, 1)."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def is_main_process() -> bool:
    """Whether this process should log and write: rank 0 under `torchrun`, and the script itself without a launcher.

    Example:
        if tr.is_main_process():
            print("saved")
    """
    return rank_and_size()[0] == 0 and WORKER_VARIABLE not in os.environ


def attempt_store(action: str, remedy: str) -> "Store":
    """An empty namespace in the job's store, shared by each rank's nth call with this `action`.

    No key from before a restart shows in it, and it needs no process group. Rank 0 never waits; under `torchrun`, the
    first call on another rank blocks until rank 0 has made one. The texts complete the message of a long wait:
    "Rank 1 has waited 30 s for rank 0 to {action}. {remedy}."
    """
    import torch.distributed as dist

    from torchrelay._torch.private import default_store

    if not is_store_on_rank_0():
        handshake = _handshake()
        wait_until(handshake.is_done, timeout_of(handshake.store), lambda: f"rank 0 to {action}. {remedy}")
        store, attempt = handshake.store, handshake.attempt
    else:  # The store ends with the job's processes.
        store, attempt = default_store() if dist.is_initialized() else _environment_store(), ""
    _calls[action] += 1
    return dist.PrefixStore(f"torchrelay/{attempt}/{action}/{_calls[action]}", store)  # type: ignore[attr-defined]


def is_store_on_rank_0() -> bool:
    """False if `torchrun`'s agent keeps the store."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def timeout_of(store: "Store") -> float:
    return store.timeout.total_seconds() or float("inf")  # type: ignore[attr-defined]


def wait_until(is_ready: Callable[[], bool], timeout: float, awaited: Callable[[], str], *, warns: bool = True) -> None:
    """Poll, because a blocking read would hold the store's connection against this process's other threads."""
    start = time.monotonic()
    while not is_ready():
        waited = time.monotonic() - start
        if waited > timeout or (warns and waited > _WARN_SECONDS):
            message = f"Rank {rank_and_size()[0]} has waited {waited:.0f} s for {awaited()}."
            if waited > timeout:
                raise WaitTimeoutError(message)
            warn(message)
            warns = False
        time.sleep(min(waited / 8, _POLL_SECONDS))


class _Handshake:
    """Names this attempt. `torchrun`'s store outlives a restart, with the dead ranks' addresses and results in it.

    Rank 0 makes a name up. Another rank takes a ticket, and trusts only a name that was posted after it did so.
    """

    def __init__(self) -> None:
        self.store = _connect()
        self._rank, self._size = rank_and_size()
        self._launch = [self._size, os.environ.get("TORCHELASTIC_RESTART_COUNT")]
        self.attempt = "" if self._rank else os.urandom(16).hex()
        if self._rank:
            self._ticket = self.store.add(_TICKETS, 1)
            return
        self._exiting = threading.Event()
        # With a connection of its own, since setting up a process group blocks on the other one.
        self._thread = threading.Thread(target=self._answer, args=(_connect(),), name="torchrelay-job", daemon=True)
        self._thread.start()
        atexit.register(self._exit)

    def is_done(self) -> bool:
        if not self.attempt and self.store.check([_ANSWER]):
            attempt, answered, exited = json.loads(self.store.get(_ANSWER))
            arrival = _arrival_key(attempt, self._rank)
            # A rank 0 that has finished cannot answer. It is ours if it is of this launch, and still expects us.
            if answered >= self._ticket or (exited == self._launch and not self.store.check([arrival])):
                self.attempt = attempt
                self.store.set(arrival, "")
        return bool(self.attempt)

    def _answer(self, store: "Store") -> None:
        import torch.distributed as dist

        arrivals = [_arrival_key(self.attempt, rank) for rank in range(1, self._size)]
        exiting = False
        with contextlib.suppress(dist.DistError):
            while arrivals and not exiting and not store.check(arrivals):
                exiting = self._exiting.wait(_POLL_SECONDS)
                store.set(_ANSWER, json.dumps([self.attempt, store.add(_TICKETS, 0), exiting and self._launch]))

    def _exit(self) -> None:
        self._exiting.set()
        self._thread.join(LINGER_SECONDS)


def _arrival_key(attempt: str, rank: int) -> str:
    return f"torchrelay/{attempt}/arrived/{rank}"


def _connect() -> "Store":
    import torch.distributed as dist

    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        return dist.TCPStore(  # type: ignore[attr-defined]
            host,
            port,
            is_master=is_store_on_rank_0() and rank_and_size()[0] == 0,
            timeout=dist.constants.default_pg_timeout,
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=os.environ.get("USE_LIBUV", "0" if sys.platform == "win32" else "1") == "1",
        )
    except dist.DistError as error:
        raise WorkerError(
            f"The job's store at {host}:{port} cannot be reached: {error}. Check MASTER_ADDR and MASTER_PORT."
        ) from None


_handshake = functools.cache(_Handshake)
_environment_store = functools.cache(_connect)
