"""The transport for replicas on one machine's CPU: each writes to an outbox, which the others read in place."""

import mmap
import os
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from torchrelay._torch import private
from torchrelay.parallel.comm import packing
from torchrelay.parallel.comm.packing import PackedTensors, TensorSpan
from torchrelay.parallel.comm.sums import GradientSum, Key, SumLayout, Term
from torchrelay.parallel.comm.transport import Tensors, WorkerTransport

_MOST_CACHED_VIEWS = 4096
_SMALL_BYTES = 64 << 10  # Such gradients are packed together, at the end of their round.

_Offer = list[tuple[list[Term], PackedTensors]]


class Outbox:
    """A growing buffer in a file, which one process writes and others read. It is reused: fresh pages are slow."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._map: mmap.mmap | None = None
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._views: dict[TensorSpan, Tensor] = {}

    def reach(self, size: int) -> None:
        """Make the first `size` bytes accessible."""
        if size <= len(self._bytes):
            return
        length = os.fstat(self.descriptor).st_size
        if length < size:  # Only ever true for the writer. Pages that it does not touch cost nothing.
            length = -(-2 * size // mmap.PAGESIZE) * mmap.PAGESIZE
            os.ftruncate(self.descriptor, length)
        self._map = mmap.mmap(self.descriptor, length)
        self._bytes = torch.frombuffer(self._map, dtype=torch.uint8)
        self._views.clear()

    def view(self, span: TensorSpan) -> Tensor:
        if (view := self._views.get(span)) is None:
            if len(self._views) >= _MOST_CACHED_VIEWS:
                self._views.clear()
            view = self._views[span] = packing.view_at(self._bytes, span)
        return view

    def release_pages(self) -> None:
        if self._map is not None and hasattr(mmap, "MADV_REMOVE"):
            with suppress(OSError):  # Some sandboxes lack it, and the pages then merely stay.
                self._map.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        os.close(self.descriptor)


class SharedMemory(WorkerTransport):
    shares_memory = True

    def __init__(self, rank: int, size: int, device: torch.device, outboxes: dict[int, Outbox]) -> None:
        super().__init__(rank, size, device)
        self._outboxes = outboxes
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def pack(self, tensors: Sequence[Tensor | None]) -> PackedTensors:
        packed, dense = packing.plan(tensors, self._used)
        outbox = self._outboxes[self.rank]
        outbox.reach(packed.stop)
        private.copy_each(list(map(outbox.view, packed.spans)), dense)
        self._used = packed.stop
        return packed

    def read(self, source: int, packed: PackedTensors, *, copy: bool) -> Tensors:
        outbox = self._outboxes[source]
        outbox.reach(packed.stop)
        return packing.unpack(packed, outbox.view, self.device, copy=copy)

    def announce(self, storages: Sequence[Tensor]) -> PackedTensors | None:
        return self.pack(storages)

    def copy_from_first(self, storages: Sequence[Tensor], announced: PackedTensors | None) -> None:
        if self.rank and announced:
            self._outboxes[0].reach(announced.stop)
            private.copy_each(storages, [self._outboxes[0].view(span) for span in announced.spans])

    def scatter(self, workers: list[PackedTensors]) -> Tensors:
        return [] if self.rank == 0 else self.read(0, workers[self.rank - 1], copy=True)

    def gather(self, everyones: list[PackedTensors]) -> list[Tensors]:
        return [self.read(rank, p, copy=True) if self.rank == 0 and rank else [] for rank, p in enumerate(everyones)]

    def gradient_sum(self, layout: SumLayout) -> GradientSum:
        return (_CallerSum if self.rank == 0 else _WorkerSum)(self, layout)


class _WorkerSum(GradientSum):
    """Copies each subtree's sum out while it is still in the cache, and so frees its memory for the next one."""

    def __init__(self, transport: SharedMemory, layout: SumLayout) -> None:
        super().__init__(layout)
        self._transport = transport
        self._round = 0  # The outbox is emptied after each.
        self._pending: _Offer = []

    def offer(self) -> _Offer:
        if self._round == len(self._trees) or self._ended < self._round_ends[self._round]:
            return []
        self._pack(list(self._trees[self._round]))
        offer, self._pending, self._round = self._pending, [], self._round + 1
        return offer

    def totals(self) -> dict[Key, Tensor]:
        return {}

    def _push(self, term: Term, turn: int, gradient: Tensor) -> None:
        super()._push(term, turn, gradient)
        if turn + 1 == self._round_ends[self._round] and (gradient.is_sparse or gradient.nbytes > _SMALL_BYTES):
            self._pack([term])

    def _pack(self, terms: list[Term]) -> None:
        trees = self._trees[self._round]
        self._pending.append((terms, self._transport.pack([trees.pop(term).total() for term in terms])))


class _CallerSum(GradientSum):
    """The caller's subtree is the first of each round, so it goes straight into the trees of the first round."""

    def __init__(self, transport: SharedMemory, layout: SumLayout) -> None:
        super().__init__(layout)
        self.streaming = layout.ordered
        self._transport = transport
        self._round = 0
        self._offers: list[_Offer] = []

    def exchange(self, offers: list[_Offer]) -> None:
        self._offers = offers
        # The last round waits for `totals`, which has all the cores.
        if self._round + 1 < len(self._trees) and self._ended == self._round_ends[self._round]:
            self._add_round()
            self._round += 1
            self._trees[self._round] = self._trees[self._round] or self._trees[0]

    def totals(self) -> dict[Key, Tensor]:
        self._add_round()
        return super().totals()

    def _add_round(self) -> None:
        (start, _, size), trees, own = self._layout.rounds[self._round], self._trees[0], self._trees[self._round]
        while own and own is not trees:  # Shards that run side by side have begun it early.
            term, tree = own.popitem()
            trees[term].add(start, size, tree.total())
        for rank, offer in enumerate(self._offers[1:], 1):
            for terms, packed in offer:
                for term, total in zip(terms, self._transport.read(rank, packed, copy=False), strict=True):
                    trees[term].add(start + rank * size, size, total, borrowed=True)  # type: ignore[arg-type]
