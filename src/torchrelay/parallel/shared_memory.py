"""The transport for replicas on one machine's CPU: each writes to an outbox, which the others read in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrelay.parallel import packing
from torchrelay.parallel.memory import Outbox
from torchrelay.parallel.packing import Parcel
from torchrelay.parallel.transport import GradientSum, Tensors, Transport, accumulate


class SharedMemory(Transport):
    shares_memory = True

    def __init__(self, rank: int, size: int, device: torch.device, outboxes: dict[int, Outbox]) -> None:
        super().__init__(rank, size, device)
        self._outboxes = outboxes
        self._used = 0

    def reset(self) -> None:
        self._used = 0

    def pack(self, tensors: Sequence[Tensor | None]) -> Parcel:
        parcel, dense = packing.plan(tensors, self._used)
        outbox = self._outboxes[self.rank]
        outbox.reach(parcel.stop)
        for spot, tensor in zip(parcel.spots, dense, strict=True):
            outbox.view(spot).copy_(tensor)
        self._used = parcel.stop
        return parcel

    def read(self, source: int, parcel: Parcel, *, copy: bool) -> Tensors:
        outbox = self._outboxes[source]
        outbox.reach(parcel.stop)
        return packing.unpack(parcel, outbox.view, self.device, copy=copy)

    def broadcast(self, parcel: Parcel, source: int = 0) -> Tensors:
        return [] if self.rank == source else self.read(source, parcel, copy=False)

    def scatter(self, parcels: list[Parcel]) -> Tensors:
        return [] if self.rank == 0 else self.read(0, parcels[self.rank - 1], copy=True)

    def gather(self, parcels: list[Parcel]) -> list[Tensors]:
        return [self.read(rank, p, copy=True) if self.rank == 0 and rank else [] for rank, p in enumerate(parcels)]

    def gradient_sum(self, leaves: list[Tensor], sparse: set[int], *, paced: bool) -> GradientSum:
        return _CallerSum(self, len(leaves)) if self.rank == 0 else _WorkerSum(self)


class _WorkerSum(GradientSum):
    """Copies each gradient out while it is still in the cache, and so frees its memory for the next one."""

    def __init__(self, transport: SharedMemory) -> None:
        self._transport = transport
        self._parcels: list[tuple[int, Parcel]] = []

    def add(self, index: int, gradient: Tensor) -> None:
        self._parcels.append((index, self._transport.pack([gradient])))

    def close(self) -> Any:
        return self._parcels

    def total(self, notes: list[Any]) -> Tensors:
        return []


class _CallerSum(GradientSum):
    """Adds the workers' gradients to the caller's own, in rank order, so that a run repeats bit for bit."""

    eager = False

    def __init__(self, transport: SharedMemory, count: int) -> None:
        self._transport = transport
        self._totals: Tensors = [None] * count

    def add(self, index: int, gradient: Tensor) -> None:
        self._totals[index] = gradient

    def close(self) -> Any:
        return []

    def total(self, notes: list[Any]) -> Tensors:
        totals, self._totals = self._totals, []
        for rank, parcels in enumerate(notes):
            for index, parcel in parcels:
                (gradient,) = self._transport.read(rank, parcel, copy=False)
                assert gradient is not None
                totals[index] = accumulate(totals[index], gradient)
        return totals
