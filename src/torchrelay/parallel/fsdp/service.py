"""The collectives that shard a module's weights and gradients, run on demand.

A rank that needs a unit's weights, or has gradients to send, asks for that in place of its next message. Every rank
then takes part, whatever it was doing: running another layer, waiting at a batch norm, reporting a failure, or sitting
out a short batch. So the ranks need not take the same path through the module, and none waits in a collective alone.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._torch import private
from torchrelay.parallel.comm.distributed import Distributed
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.context import no_grad_no_inference
from torchrelay.parallel.torchrun.collectives import unguarded

_REQUEST = b"R"  # No pickle begins with this.
_STILL_WAITING = b"W"


class _Request(NamedTuple):
    unit: int | None  # to gather
    parcels: list[tuple[Any, int]]  # each one's label, and the bytes that it has for each rank


class Service:
    """Sits between a link and the job's messages, for one pass. `gather` runs the all-gather of a unit."""

    def __init__(self, link: Link, gather: Callable[[int], None]) -> None:
        assert isinstance(link.transport, Distributed)
        self.link, self.transport = link, link.transport
        self.receive: Callable[[Any, Tensor], None] = _discard  # this rank's bytes of each parcel
        self._gather = gather
        self._exchange = link.reroute(self._meet)
        self._posts: dict[int, bytes] = {}  # of the ranks that wait at the link's next meeting
        self._outbox: list[tuple[Any, Tensor]] = []
        self._arrival: Callable[[], None] | None = None

    def post(self, label: Any, rows: Tensor) -> None:
        """With the next request, send each rank its row of `rows`."""
        self._outbox.append((label, rows.view(torch.uint8)))

    def request(self, unit: int | None = None) -> None:
        """Have all ranks gather `unit`, and take what has been posted."""
        if stopped := self.link.broken or self.link.verdict:
            raise stopped
        if unit is not None or self._outbox:
            request = _Request(unit, [(label, rows.shape[1]) for label, rows in self._outbox])
            with self.link.committed():
                self._serve(self._exchange(_REQUEST + pickle.dumps(request), True), self._outbox)

    def finish(self) -> None:
        """Wait for the parcels that are on their way. They travel while the next layer runs."""
        arrival, self._arrival = self._arrival, None
        if arrival is not None:
            with self.link.committed(), unseen():
                arrival()

    def close(self) -> None:
        """Let go of the buffers, and of the link, which refers to this."""
        self.link.reroute(self._exchange)
        self.link.gradients, self.receive, self._arrival, self._outbox = None, _discard, None, []

    def _meet(self, own: bytes, listening: bool) -> list[bytes]:
        while self._serve(self._exchange(own, True), []):
            own = _STILL_WAITING
        posts, self._posts = self._posts, {}
        return [posts[rank] for rank in range(len(posts))]

    def _serve(self, messages: list[bytes], outbox: list[tuple[Any, Tensor]]) -> bool:
        """Returns whether any of the messages was a request."""
        requests: dict[int, _Request] = {}
        for rank, message in enumerate(messages):
            if message.startswith(_REQUEST):
                requests[rank] = pickle.loads(message[1:])
            elif message != _STILL_WAITING:
                self._posts[rank] = message
        if requests:
            with unseen():
                for unit in sorted({request.unit for request in requests.values() if request.unit is not None}):
                    self._gather(unit)
                for turn in range(max(len(request.parcels) for request in requests.values())):
                    parcels = {rank: each.parcels[turn] for rank, each in requests.items() if turn < len(each.parcels)}
                    self._send(parcels, outbox.pop(0)[1] if outbox else None)
        return bool(requests)

    def _send(self, parcels: dict[int, tuple[Any, int]], own: Tensor | None) -> None:
        self.finish()
        size = self.transport.size
        own = torch.empty(size, 0, dtype=torch.uint8, device=self.transport.device) if own is None else own
        incoming = [parcels[rank][1] if rank in parcels else 0 for rank in range(size)]
        received, work = self.transport.start_all_to_all(own.view(-1), incoming, [own.shape[1]] * size)
        self._arrival = partial(self._deliver, work, received, list(parcels.values()))

    def _deliver(self, work: Any, received: Tensor, parcels: list[tuple[Any, int]]) -> None:
        work.wait()
        for (label, _), row in zip(parcels, received.split([width for _, width in parcels]), strict=True):
            self.receive(label, row)


def _discard(label: Any, row: Tensor) -> None:
    """A rank that has failed before its sum began still takes part."""


@contextmanager
def unseen() -> Iterator[None]:
    """For work in the middle of the user's `forward` or backward pass, which their modes must not reach."""
    with no_grad_no_inference(), private.dispatch_modes_paused(), unguarded():
        yield
