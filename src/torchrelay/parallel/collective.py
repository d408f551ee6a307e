"""The transport on `torch.distributed`: NCCL between GPUs, and gloo with the very same calls."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from torchrelay.parallel import packing
from torchrelay.parallel.buckets import BucketSum
from torchrelay.parallel.packing import Parcel
from torchrelay.parallel.transport import GradientSum, Tensors, Transport

_MOST_INLINE = 8 << 10  # On the CPU, this much goes with the message that announces it, and saves a collective.


class Collective(Transport):
    def __init__(self, group: Any, device: torch.device, *, all_are_callers: bool) -> None:
        super().__init__(group.rank(), group.size(), device, all_are_callers=all_are_callers)
        self._group = group
        self._packed: list[tuple[Parcel, Tensor]] = []

    def reset(self) -> None:
        self._packed.clear()

    def close(self) -> None:
        self._group.abort()

    def pack(self, tensors: Sequence[Tensor | None]) -> Parcel:
        parcel, dense = packing.plan(tensors)
        flat = self._bytes(parcel.size)
        if inline := parcel.size <= _MOST_INLINE and flat.is_cpu and self.all_are_callers:
            flat.zero_()
        if dense:
            torch._foreach_copy_([packing.view_at(flat, spot) for spot in parcel.spots], dense)
        if inline or parcel.size == 0:
            parcel = parcel._replace(inline=flat.numpy().tobytes() if parcel.size else b"")
        self._packed.append((parcel, flat))
        return parcel

    def broadcast(self, parcel: Parcel, source: int = 0) -> Tensors:
        flat = self._take(parcel) if self.rank == source else self._bytes(parcel.size)
        if parcel.inline is None:
            options = dist.BroadcastOptions()
            options.rootRank = source
            self._group.broadcast([flat], options).wait()
        return [] if self.rank == source else self._unpack(parcel, flat, copy=False)

    def scatter(self, parcels: list[Parcel]) -> Tensors:
        nothing = [0] * self.size
        if self.rank == 0:
            sent = torch.cat([self._take(parcel) for parcel in parcels])
            sizes = nothing, [0, *(parcel.size for parcel in parcels)]
        else:
            sent = self._bytes(0)
            sizes = [parcels[self.rank - 1].size, *nothing[1:]], nothing
        received = self._bytes(sum(sizes[0]))
        if any(parcel.inline is None for parcel in parcels):
            self._group.alltoall_base(received, sent, *sizes).wait()
        return [] if self.rank == 0 else self._unpack(parcels[self.rank - 1], received, copy=True)

    def gather(self, parcels: list[Parcel]) -> list[Tensors]:
        own = self._take(parcels[self.rank])
        sizes = [parcel.size for parcel in parcels]
        if all(parcel.inline is not None for parcel in parcels):
            flats: Sequence[Tensor] = [own] * self.size
        elif self.all_are_callers:
            padded = torch.nn.functional.pad(own, (0, max(sizes) - len(own)))
            flats = self._stack(padded).unbind()
        else:
            incoming = sizes if self.rank == 0 else [0] * self.size
            received = self._bytes(sum(incoming))
            self._group.alltoall_base(received, own, incoming, [len(own), *[0] * (self.size - 1)]).wait()
            flats = received.split(incoming)
        return [
            self._unpack(parcel, flat, copy=True) if self.is_caller and rank != self.rank else []
            for rank, (parcel, flat) in enumerate(zip(parcels, flats, strict=True))
        ]

    def offer(self, tensor: Tensor) -> bytes | None:
        return super().offer(tensor) if self.all_are_callers and self.device.type == "cpu" else None

    def all_gather(self, tensor: Tensor, offers: list[bytes | None]) -> Tensor:
        return super().all_gather(tensor, offers) if any(offers) else self._stack(tensor)

    def _stack(self, tensor: Tensor) -> Tensor:
        stack = torch.empty((self.size, *tensor.shape), dtype=tensor.dtype, device=self.device)
        self._group.allgather([list(stack.unbind())], [tensor.to(self.device).contiguous()]).wait()
        return stack.to(tensor.device)

    def gradient_sum(self, leaves: list[Tensor], sparse: set[int], *, paced: bool) -> GradientSum:
        return BucketSum(self, leaves, sparse, paced=paced)

    def start_sum(self, tensor: Tensor) -> Any:
        """Begin to replace `tensor` on the callers by its sum over all replicas. Returns what to wait on."""
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        if self.all_are_callers:
            return self._group.allreduce([tensor])
        return self._group.reduce([tensor], dist.ReduceOptions())

    def _bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _take(self, parcel: Parcel) -> Tensor:
        position = next(position for position, (packed, _) in enumerate(self._packed) if packed == parcel)
        return self._packed.pop(position)[1]

    def _unpack(self, parcel: Parcel, flat: Tensor, *, copy: bool) -> Tensors:
        if parcel.inline:
            flat = torch.frombuffer(bytearray(parcel.inline), dtype=torch.uint8)
        return packing.unpack(parcel, partial(packing.view_at, flat), self.device, copy=copy)
