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
from functools import partial
from typing import Any

import torch.distributed as dist

from torchrelay import _errors, _job
from torchrelay._errors import TorchrelayError, WaitTimeoutError, WorkerError
from torchrelay._fs import Location

_PATIENCE_SECONDS = 3  # for which rank 0 waits to learn whether it is alone


class Call:
    """One call that several ranks make, paired by `action` and by how many such calls came before.

    Outside a job, or with `alone`, this process is the only rank, and nothing is sent.
    """

    _last_open: "Call | None" = None  # the last call at which rank 0 asked whether it was alone

    def __init__(self, action: str = "", remedy: str = "", *, alone: bool = False) -> None:
        self.rank, self.size = (0, 1) if alone else _job.rank_and_size()
        self._action, self._remedy = action, remedy
        self._round = 0
        self._known_to_all: BaseException | None = None
        self._relayed: tuple[BaseException, dict[str, Any]] | None = None  # another rank's failure, and its message
        if self.size > 1:
            with self._connected():
                self._store: Any = _job.attempt_store(action, remedy)
                if self.rank == 0:
                    self._store.set("begun", "")

    # From rank 0 to whichever ranks make the call. Rank 0 does not depend on them, and so may make it alone.

    def announce(self, topic: str, value: object = None) -> None:
        self._announce(topic, {"value": value})

    @contextlib.contextmanager
    def reporting_failure(self, *topics: str) -> Iterator[None]:
        """Have rank 0's error raised on the ranks that listen for any of `topics`, and send another's to rank 0."""
        try:
            yield
        except BaseException as error:
            message = self._relayed[1] if self._relayed and self._relayed[0] is error else _failure(error)
            if error is self._known_to_all:
                raise
            if self.rank:
                self._send(message)
            for topic in () if self.rank else topics:
                self._announce(topic, message)
            raise

    def listen(self, topic: str) -> Any:
        """What rank 0 announces."""
        with self._connected(), self._reading(topic):
            self._wait("begun", _job.timeout_of(self._store))
            self._wait(topic, math.inf, warns=False)  # If rank 0 dies, the launcher ends this process too.
            message = json.loads(self._store.get(topic))
        if "error" in message:
            raise self._error(message.get("rank", 0), message)
        return message["value"]

    # To rank 0, which may not know whether the others make the call.

    def join(self) -> bool:
        """On another rank: whether rank 0 will wait for its message. It will not if it has already gone on alone."""
        if self.rank == 0:
            return True
        with self._connected():
            self._store.append("arrived", f"{self.rank} ")
            return bool(self._store.compare_set("company", "", "joined") == b"joined")

    def is_joined(self) -> bool:
        """On rank 0: whether another rank has joined. Unless the last call was made alone, it waits a moment."""
        last, Call._last_open = Call._last_open, self
        deadline = time.monotonic() + _PATIENCE_SECONDS
        deadline = deadline if last is None or last.was_joined() else 0
        with self._connected():
            _job.wait_until(lambda: self._store.check(["company"]) or time.monotonic() > deadline, math.inf, str)
            return bool(self._store.compare_set("company", "", "alone") == b"joined")

    def was_joined(self) -> bool:
        """On rank 0: whether another rank has made the call by now, in time or not."""
        with contextlib.suppress(dist.DistError):  # An earlier call's store may be gone.
            return self.size > 1 and bool(self._store.check(["arrived"]))
        return True

    def send(self, value: object, data: bytes = b"") -> None:
        self._send({"value": value}, data)

    def collect(self, *, forgets: str) -> list[tuple[Any, bytes]]:
        """On rank 0: what each of the others sends, or the first one's failure. They have all heard topic `forgets`."""
        store, ranks = self._store, range(1, self.size)

        def absent() -> list[int]:
            arrived = store.get("arrived").split() if store.check(["arrived"]) else []
            return sorted(set(ranks) - set(map(int, arrived)))

        def awaited(rank: int) -> str:
            return f"rank {rank} to {self._action}. {self._remedy}"

        received = []
        with self._connected():
            timeout = _job.timeout_of(store)
            _job.wait_until(lambda: not absent(), timeout, lambda: awaited(min(absent(), default=1)))
            for rank in ranks:
                key = f"from/{rank}"
                _job.wait_until(partial(store.check, [key]), timeout, partial(awaited, rank), warns=False)
                message, _, data = store.get(key).partition(b"\n")
                store.delete_key(key)
                received.append((json.loads(message), data))
            for rank, (message, _) in zip(ranks, received, strict=True):
                if "error" in message:
                    error = self._error(rank, message)
                    self._relayed = error, message | {"rank": rank}
                    raise error
            store.delete_key(forgets)
        return [(message["value"], data) for message, data in received]

    def _send(self, message: dict[str, Any], data: bytes = b"") -> None:
        with self._connected():
            self._store.set(f"from/{self.rank}", json.dumps(message).encode() + b"\n" + data)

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


def loading(path: Location) -> Call:
    return Call("load into sharded targets", f"Load {str(path)!r} on every rank")


def saving(path: Location) -> Call:
    remedy = "Save to the same path on every rank; or, if no item is sharded, on rank 0 alone"
    return Call(f"save {str(path)!r}", remedy)


def resuming(folder: Location) -> Call:
    return Call(
        f"resume from {str(folder)!r}", "Resume from the same folder on every rank; for one rank alone, use load"
    )


def _failure(error: BaseException) -> dict[str, str]:
    if isinstance(error, TorchrelayError):
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == _errors.__name__)
        return {"error": str(error), "class": kind.__name__}
    return {"error": repr(error), "class": WorkerError.__name__}
