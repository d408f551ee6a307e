"""How the ranks of a `torch.distributed` job agree on a save or a load, and hear of each other's failures.

Messages go through the job's store and not through collectives. So they need no process group, a background thread may
send them, and a rank that fails cannot leave the others inside a collective.
"""

import contextlib
import json
import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from torchrelay import _errors, _job
from torchrelay._errors import TorchrelayError, WaitTimeoutError, WorkerError


class Call:
    """One call that several ranks make, paired by `action` and by how many such calls came before.

    Outside a job, or with `alone`, this process is the only rank, and nothing is sent.
    """

    def __init__(self, action: str = "", remedy: str = "", *, alone: bool = False) -> None:
        self.rank, self.size = (0, 1) if alone else _job.rank_and_size()
        self._action, self._remedy = action, remedy
        self._round = 0
        self._known_to_all: BaseException | None = None
        if self.size > 1:
            with self._connected():
                self._store: Any = _job.attempt_store(action, remedy)
                if self.rank == 0:
                    self._store.set("begun", "")

    # From rank 0 to whichever ranks make the call. Rank 0 does not depend on them, and so may make it alone.

    def announce(self, topic: str, value: object = None) -> None:
        self._announce(topic, {"value": value})

    @contextlib.contextmanager
    def announcing_failure(self, *topics: str) -> Iterator[None]:
        """On rank 0, have an error in the block raised on the ranks that listen for any of `topics`."""
        try:
            yield
        except BaseException as error:
            for topic in topics if self.rank == 0 else ():
                self._announce(topic, _failure(error))
            raise

    def listen(self, topic: str) -> Any:
        """What rank 0 announces."""
        with self._connected(), self._reading(topic):
            self._wait("begun", _job.timeout_of(self._store))
            self._wait(topic, math.inf, warns=False)  # If rank 0 dies, the launcher ends this process too.
            message = json.loads(self._store.get(topic))
        if "error" in message:
            raise self._error(0, message)
        return message["value"]

    # Among all ranks.

    def all_gather(self, value: object = None) -> list[Any]:
        """Every rank's `value`, by way of JSON. If a rank has failed inside `together`, its error is raised."""
        if self.size == 1:
            return [value]
        messages = self._exchange({"value": value})
        self._raise_first(messages)
        return [message["value"] for message in messages]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that ends on all ranks or on none. Of several errors, all raise that of the lowest rank."""
        try:
            yield
        except BaseException as error:
            if self.size > 1 and error is not self._known_to_all:
                # It takes the place of this rank's next message, whichever one the others are waiting for.
                self._known_to_all = error
                messages = self._exchange(_failure(error), waits=isinstance(error, Exception))
                # Only an error that is not ours keeps its own class, on the rank where it arose.
                self._raise_first(messages if isinstance(error, TorchrelayError) else messages[: self.rank])
            raise
        self.all_gather()

    def _exchange(self, message: dict[str, Any], *, waits: bool = True) -> list[dict[str, Any]]:
        store, turn = self._store, self._round
        self._round += 1
        with self._connected(), self._reading(turn):
            store.append(f"{turn}/messages", json.dumps([self.rank, message]) + "\n")
            if store.add(f"{turn}/count", 1) == self.size:
                store.set(f"{turn}/complete", "")
                # Every rank has read the round before, or it would not be here.
                for key in ("messages", "count", "complete") if turn else ():
                    store.delete_key(f"{turn - 1}/{key}")
            if not waits:
                return []
            self._wait(f"{turn}/complete", _job.timeout_of(store), turn, warns=turn == 0)
            return [message for _, message in sorted(self._messages(turn).items())]

    def _messages(self, turn: int) -> dict[int, dict[str, Any]]:
        return dict(map(json.loads, self._store.get(f"{turn}/messages").splitlines()))

    def _raise_first(self, messages: list[dict[str, Any]]) -> None:
        for rank, message in enumerate(messages):
            if "error" in message:
                self._known_to_all = self._error(rank, message)
                raise self._known_to_all from None

    def _error(self, rank: int, message: dict[str, Any]) -> TorchrelayError:
        kind = getattr(_errors, message["class"], TorchrelayError)
        return kind(f"Rank {rank} could not {self._action}: {message['error']}")

    def _announce(self, topic: str, message: dict[str, Any]) -> None:
        if self.size > 1:
            with self._connected(), self._reading(topic):
                self._store.set(topic, json.dumps(message))

    def _wait(self, key: str, timeout: float, turn: int | None = None, *, warns: bool = True) -> None:
        def awaited() -> str:
            absent = 0 if turn is None else min(set(range(self.size)) - self._messages(turn).keys(), default=0)
            return f"rank {absent} to {self._action}. {self._remedy}"

        _job.wait_until(lambda: self._store.check([key]), timeout, awaited, warns=warns)

    @contextlib.contextmanager
    def _reading(self, subject: int | str) -> Iterator[None]:
        """Without `torchrun` the store lives in rank 0, which therefore stays until the others have read from it."""
        key = f"{subject}/readers"
        if not _job.is_store_on_rank_0():
            yield
        elif self.rank:
            self._store.add(key, 1)
            yield
            with contextlib.suppress(dist.DistError):
                self._store.add(key, -1)
        else:
            yield
            deadline = time.monotonic() + _job.LINGER_SECONDS
            _job.wait_until(lambda: self._store.add(key, 0) <= 0 or time.monotonic() > deadline, math.inf, str)
            self._store.delete_key(key)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except WaitTimeoutError as error:
            self._known_to_all = error  # There is nobody to tell.
            raise
        except dist.DistError as error:
            self._known_to_all = WorkerError(
                f"Rank {self.rank} lost touch with the job during the call to {self._action}: {error}. "
                "See rank 0's output. If it merely finished first, end the script with a barrier."
            )
            raise self._known_to_all from None


def share_out(tasks: Mapping[str, tuple[int, Sequence[int]]]) -> dict[str, int]:
    """Give each task, which has a size and some ranks that can do it, to one rank. Every rank gets the same answer."""
    loads: Counter[int] = Counter()
    owners = {}
    for key, (size, takers) in sorted(tasks.items(), key=lambda task: (-task[1][0], task[0])):
        owners[key] = min(takers, key=loads.__getitem__)
        loads[owners[key]] += size
    return owners


def loading(path: Path) -> Call:
    return Call("load into sharded targets", f"Load {str(path)!r} on every rank")


def saving(path: Path) -> Call:
    remedy = "Save to the same path on every rank; or, if no item is sharded, on rank 0 alone"
    return Call(f"save {str(path)!r}", remedy)


def resuming(folder: Path) -> Call:
    return Call(
        f"resume from {str(folder)!r}", "Resume from the same folder on every rank; for one rank alone, use load"
    )


def _failure(error: BaseException) -> dict[str, str]:
    if isinstance(error, TorchrelayError):
        return {"error": str(error), "class": type(error).__name__}
    return {"error": repr(error), "class": WorkerError.__name__}
