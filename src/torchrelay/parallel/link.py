"""Keeps the replicas in lockstep through one pass, so that no fault can leave one waiting for another.

Replicas meet only through `exchange`, where each posts one message and receives everyone's. The end of a pass and a
failure are messages like any other. So all replicas see a failure or a mismatch at the same meeting, and stop there.
"""

import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._errors import TorchrelayError
from torchrelay.parallel.transport import GradientSum, Transport

# Posts a message and returns everyone's. One who is not listening (the second argument) gets none, and does not wait.
Exchange = Callable[[bytes, bool], list[bytes]]


class RemoteTraceback(Exception):
    """Shows where another replica failed, as the cause of the exception that the caller gets."""


class _Post(NamedTuple):
    place: str | None  # None: this replica has no rows, and goes wherever the others go.
    note: Any = None
    final: bool = False
    tensor: tuple[tuple[int, ...], torch.dtype] | None = None  # The shape and dtype that an all-gather follows with.
    offer: bytes | None = None
    failure: tuple[bytes | None, str] | None = None
    buckets: int = 0


class Link:
    """One replica's connection to the others, for one forward or backward pass."""

    def __init__(self, transport: Transport, exchange: Exchange, dumps: Callable[[Any], bytes]) -> None:
        self.transport = transport
        self.rank = transport.rank
        self.dumps = dumps
        self.gradients: GradientSum | None = None
        self.idle = False
        self.meetings = 0  # not counting the one that ends the pass
        self.verdict: Exception | None = None  # Why the replicas stopped together. They can go on after this.
        self._exchange = exchange
        self._broken: Exception | None = None

    def share(self, place: str, note: Any) -> list[Any]:
        """Every replica's `note`, with `None` for the idle ones."""
        return [post.note if post.place else None for post in self._meet(_Post(place, note))]

    def all_gather(self, place: str, tensor: Tensor, count: int = 0) -> tuple[Tensor, list[int]]:
        """Every replica's `tensor`, stacked, and its `count`. Idle replicas give zeros."""
        form = (tuple(tensor.shape), tensor.dtype)
        posts = self._meet(_Post(place, count, tensor=form, offer=self.transport.offer(tensor)))
        stack = self.transport.all_gather(tensor, [post.offer for post in posts])
        return stack, [post.note if post.place else 0 for post in posts]

    def run(self, end: str, work: Callable[[], Any]) -> list[Any]:
        """Do this replica's part of a pass, and return what `work` returned on every replica.

        If `work` sets `idle`, this replica then follows the others through their meetings.
        """
        try:
            note = work()
        except Exception as error:
            if self._broken is None and self.verdict is None:
                if self.gradients is not None:
                    self.gradients.close()
                self._meet(_Post(end, final=True, failure=self._describe(error)), error)
            raise
        while True:
            posts = self._meet(_Post(None if self.idle else end, note, final=True))
            leader = next((post for post in posts if post.place), posts[0])
            if leader.final:
                return [post.note for post in posts]
            if leader.tensor is not None:
                zeros = torch.zeros(leader.tensor[0], dtype=leader.tensor[1], device=self.transport.device)
                self.transport.all_gather(zeros, [post.offer for post in posts])

    def _meet(self, own: _Post, error: Exception | None = None) -> list[_Post]:
        if stopped := self._broken or self.verdict:  # The user's code caught it, and carried on.
            raise stopped
        if self.gradients is not None:
            own = own._replace(buckets=self.gradients.ready)
        # A worker whose results lie in shared memory has no more to do, whatever the others say, and frees its core.
        finished = own.final and own.place is not None and self.transport.shares_memory and self.rank != 0
        try:
            messages = self._exchange(pickle.dumps(tuple(own), pickle.HIGHEST_PROTOCOL), not finished)
        except Exception as broken:
            self._broken = broken
            raise
        posts = [own if rank == self.rank else _Post(*pickle.loads(data)) for rank, data in enumerate(messages)]
        posts = posts or [own] * self.transport.size
        self.verdict = error or _judge(posts)
        if self.verdict is not None:
            raise self.verdict
        if self.gradients is not None:
            self.gradients.launch(min(post.buckets for post in posts))
        self.meetings += not all(post.final for post in posts)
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


def _judge(posts: list[_Post]) -> Exception | None:
    for rank, post in enumerate(posts):
        if post.failure is not None:
            return _remote_error(rank, *post.failure)
    active = [(rank, post) for rank, post in enumerate(posts) if post.place]
    for rank, post in active[1:]:
        first_rank, first = active[0]
        if (post.place, post.tensor) != (first.place, first.tensor):
            return TorchrelayError(
                f"The replicas went different ways: replica {first_rank} reached {first.place}, while replica {rank} "
                f"reached {post.place}. Every replica must run the same batch-norm layers in the same order, and "
                "every rank must make the same calls. Move a branch that depends on the data outside the "
                "parallelized module, and put a call that only one rank makes inside `with torchrelay.local(module):`."
            )
    return None


def _remote_error(rank: int, pickled: bytes | None, text: str) -> Exception:
    try:
        error = pickle.loads(pickled or b"")
    except Exception:
        error = TorchrelayError(f"Replica {rank} failed: {text.splitlines()[-1]}")
    error.__cause__ = RemoteTraceback(f"in replica {rank}\n{text}")
    return error
