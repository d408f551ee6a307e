"""Keeps the replicas in lockstep through one pass, so that no fault can leave one waiting for another.

Replicas meet only through `exchange`, where each posts one message and receives everyone's. The end of a pass and a
failure are messages like any other. So all replicas see a failure or a mismatch at the same meeting, and stop there.
"""

import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._errors import MismatchError, WorkerError
from torchrelay.parallel.comm.sums import GradientSum
from torchrelay.parallel.comm.transport import Transport
from torchrelay.parallel.turns import interruptible

# Posts a message and returns everyone's. One who is not listening (the second argument) gets none, and does not wait.
Exchange = Callable[[bytes, bool], list[bytes]]


class RemoteTraceback(Exception):
    """Shows where another replica failed, as the cause of the exception that the caller gets."""


class _Post(NamedTuple):
    place: str | None  # None: this replica has no rows, and goes wherever the others go.
    note: Any = None
    final: bool = False
    form: tuple[tuple[int, ...], torch.dtype] | None = None  # of the tensor that an all-gather follows with
    inline: bytes | None = None
    failure: tuple[bytes | None, str] | None = None
    gradients: Any = None


class Link:
    """One replica's connection to the others, for one forward or backward pass."""

    def __init__(
        self, transport: Transport, exchange: Exchange | None = None, dumps: Callable[[Any], bytes] = lambda _: b""
    ) -> None:
        self.transport = transport
        self.rank = transport.rank
        self.dumps = dumps
        self.gradients: GradientSum | None = None
        self.idle = False
        self.verdict: Exception | None = None  # Why the replicas stopped together. They can go on after this.
        self.broken: Exception | None = None  # Why this one fell out of step, so that none can go on.
        self._exchange = exchange

    def reroute(self, exchange: Exchange) -> Exchange:
        """Post all further messages through `exchange`. Returns the one that it replaces."""
        assert self._exchange is not None
        before, self._exchange = self._exchange, exchange
        return before

    def share(self, place: str, note: Any) -> list[Any]:
        """Every replica's `note`, with `None` for the idle ones."""
        return [post.note if post.place else None for post in self._meet(_Post(place, note))]

    def all_gather(self, place: str, tensor: Tensor, note: Any) -> tuple[Tensor, list[Any]]:
        """Every replica's `tensor`, stacked, and its `note`. Idle replicas give zeros and `None`."""
        form = (tuple(tensor.shape), tensor.dtype)
        posts = self._meet(_Post(place, note, form=form, inline=self.transport.inline(tensor)))
        with self.committed():
            stack = self.transport.all_gather(tensor, [post.inline for post in posts])
        return stack, [post.note if post.place else None for post in posts]

    def end_round(self, note: Any = None) -> list[Any]:
        """Add up the gradients of the shards that the replicas have just run, so that none has to keep them."""
        notes = self.share("the end of a round of micro-batches", note)
        if self.transport.shares_memory:
            self.share("the sum of a round's gradients", None)  # The caller has now read the workers' outboxes.
            self.transport.reset()
        return notes

    def run(self, end: str, work: Callable[[], Any]) -> list[Any]:
        """Do this replica's part of a pass, and return what `work` returned on every replica.

        If `work` sets `idle`, this replica then follows the others through their meetings.
        """
        try:
            note = work()
        except Exception as error:
            if self.broken is None and self.verdict is None:
                self._meet(_Post(end, final=True, failure=self._describe(error)), error)
            raise
        while True:
            posts = self._meet(_Post(None if self.idle else end, note, final=True))
            leader = next((post for post in posts if post.place), posts[0])
            if leader.final:
                return [post.note for post in posts]
            if leader.form is not None:
                with self.committed():
                    zeros = torch.zeros(leader.form[0], dtype=leader.form[1], device=self.transport.device)
                    self.transport.all_gather(zeros, [post.inline for post in posts])

    @contextmanager
    def committed(self) -> Iterator[None]:
        """Around collectives that a meeting has agreed on. A failure there cannot be told: the others are inside."""
        try:
            yield
        except Exception as error:
            self.broken = error
            raise

    def _meet(self, own: _Post, error: Exception | None = None) -> list[_Post]:
        if stopped := self.broken or self.verdict:  # The user's code caught it, and carried on.
            raise stopped
        if self.gradients is not None:
            with self.committed():
                own = own._replace(gradients=self.gradients.offer())
        posts = [own._replace(failure=None)] * self.transport.size
        if self._exchange is not None:
            # A worker whose results lie in shared memory has no more to do, whatever others say, and frees its core.
            finished = own.final and own.place is not None and self.transport.shares_memory and self.rank != 0
            message = pickle.dumps(tuple(own), pickle.HIGHEST_PROTOCOL)
            with self.committed(), interruptible():
                for rank, data in enumerate(self._exchange(message, not finished)):
                    posts[rank] = own if rank == self.rank else _Post(*pickle.loads(data))
        # If several have failed, all raise the first one's error, so that all can deal with it alike.
        self.verdict = error if error and not any(post.failure for post in posts[: self.rank]) else _judge(posts)
        if self.verdict is not None:
            raise self.verdict
        if self.gradients is not None:
            with self.committed():
                self.gradients.exchange([post.gradients for post in posts])
        return posts

    def _describe(self, error: Exception) -> tuple[bytes | None, str]:
        text = "".join(traceback.format_exception(error))
        try:
            return self.dumps(_Portable(error)), text
        except Exception:
            return None, text


class _Portable:
    """Pickles an exception without calling its `__init__`, whose arguments need not be its `args`."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> Any:
        if type(self.error).__reduce__ is not BaseException.__reduce__ or type(self.error).__module__ == "builtins":
            return self.error.__reduce__()
        return _revive, (type(self.error), self.error.args), vars(self.error)


def _revive(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    return kind.__new__(kind, *args)


def mismatch(who: str, place: str, other: str, other_place: str) -> MismatchError:
    remedy = (
        "Every shard must run the same batch-norm layers and all_sum calls in the same order, with the same shapes. "
        "Name the layer that makes the choice in whole_batch=."
        if "(exchange" in place + other_place
        else "Every rank must make the same calls. Put one that only some make inside `with torchrelay.local(module):`."
    )
    return MismatchError(f"Collective mismatch: {who} reached {place}, while {other} reached {other_place}. {remedy}")


def _judge(posts: list[_Post]) -> Exception | None:
    for rank, post in enumerate(posts):
        if post.failure is not None:
            return _remote_error(rank, *post.failure)
    active = [(rank, post) for rank, post in enumerate(posts) if post.place]
    for rank, post in active[1:]:
        first_rank, first = active[0]
        if (post.place, post.form) != (first.place, first.form):
            places = [
                p.place if p.place != q.place else f"{p.place} with {p.form}" for p, q in ((first, post), (post, first))
            ]
            return mismatch(f"replica {first_rank}", str(places[0]), f"replica {rank}", str(places[1]))
    return None


def _remote_error(rank: int, pickled: bytes | None, text: str) -> Exception:
    try:
        error = pickle.loads(pickled or b"")
    except Exception:
        error = WorkerError(f"Replica {rank} failed: {text.splitlines()[-1]}")
    error.__cause__ = RemoteTraceback(f"in replica {rank}\n{text}")
    return error
