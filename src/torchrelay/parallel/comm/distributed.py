"""The transport on `torch.distributed`: NCCL between GPUs, and gloo with nearly the same calls."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from torchrelay._torch import private
from torchrelay.parallel.comm import packing
from torchrelay.parallel.comm.buckets import BucketSum
from torchrelay.parallel.comm.packing import PackedTensors
from torchrelay.parallel.comm.sums import GradientSum, SumLayout
from torchrelay.parallel.comm.transport import Tensors, WorkerTransport

_MOST_INLINE = 8 << 10  # On the CPU, this much goes with the message that announces it, and saves a collective.
_BROADCAST_BUCKET_BYTES = 32 << 20
_WARM_UP_BYTES = 16 << 20  # NCCL connects only as many channels as a message needs.


class _Transfers:
    """Sends and receives that are under way. gloo needs each kept until it has ended, even if its pass has failed."""

    def __init__(self, works: list[Any]) -> None:
        self._works = works

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()

    def __del__(self) -> None:
        if self._works and not sys.is_finalizing():
            threading.Thread(target=_wait_quietly, args=(self._works,), daemon=True).start()


def _wait_quietly(works: list[Any]) -> None:
    for work in works:
        with suppress(RuntimeError):  # The next collective will report a peer that is gone.
            work.wait()


class Distributed(WorkerTransport):
    def __init__(self, group: Any, device: torch.device, *, all_are_callers: bool, machine_size: int = 1) -> None:
        super().__init__(group.rank(), group.size(), device, all_are_callers=all_are_callers)
        self.machine_size = machine_size
        self._group = group
        self._packed: list[tuple[PackedTensors, Tensor]] = []

    def reset(self) -> None:
        self._packed.clear()

    def close(self) -> None:
        self._group.abort()

    def warm_up(self) -> None:
        """Have NCCL make its buffers for all-to-alls, which may take gigabytes, before torch's cache has filled."""
        sizes = [_WARM_UP_BYTES // self.size] * self.size
        self.all_to_all(self._bytes(sum(sizes)), sizes, sizes)

    def pack(self, tensors: Sequence[Tensor | None]) -> PackedTensors:
        packed, dense = packing.plan(tensors)
        if not packed.size:
            return packed._replace(inline=b"")
        flat = self._bytes(packed.size)
        if inline := packed.size <= _MOST_INLINE and flat.is_cpu and self.all_are_callers:
            flat.zero_()
        private.copy_each([packing.view_at(flat, span) for span in packed.spans], dense)
        if inline:
            packed = packed._replace(inline=flat.numpy().tobytes())
        self._packed.append((packed, flat))
        return packed

    def broadcast(self, packed: PackedTensors, source: int) -> Tensors:
        """The tensors that `source` packed. `source` itself gets an empty list."""
        flat = self._take(packed) if self.rank == source else self._bytes(packed.size)
        if packed.inline is None:
            self._broadcast(flat, source)
        return [] if self.rank == source else self._unpack(packed, flat, copy=False)

    def announce(self, storages: Sequence[Tensor]) -> PackedTensors | None:
        return None

    def copy_from_first(self, storages: Sequence[Tensor], announced: PackedTensors | None) -> None:
        for bucket in _buckets(storages):
            if len(bucket) == 1 and bucket[0].device == self.device:
                self._broadcast(bucket[0], 0)
            elif self.rank == 0:
                self._broadcast(torch.cat([part.to(self.device) for part in bucket]), 0)
            else:
                sizes = [len(part) for part in bucket]
                self._broadcast(flat := self._bytes(sum(sizes)), 0)
                private.copy_each(bucket, flat.split(sizes))

    def scatter(self, workers: list[PackedTensors]) -> Tensors:
        nothing = [0] * self.size
        if self.rank == 0:
            sent = torch.cat([self._take(packed) for packed in workers])
            incoming, outgoing = nothing, [0, *(packed.size for packed in workers)]
        else:
            sent = self._bytes(0)
            incoming, outgoing = [workers[self.rank - 1].size, *nothing[1:]], nothing
        received = self.all_to_all(sent, incoming, outgoing) if any(p.inline is None for p in workers) else sent
        return [] if self.rank == 0 else self._unpack(workers[self.rank - 1], received, copy=True)

    def gather(self, everyones: list[PackedTensors]) -> list[Tensors]:
        own = self._take(everyones[self.rank])
        if all(packed.inline is not None for packed in everyones):
            flats: Sequence[Tensor] = [own] * self.size
        else:
            flats = self.gather_flat(own, [packed.size for packed in everyones])
        return [
            self._unpack(packed, flat, copy=True) if self.is_caller and rank != self.rank else []
            for rank, (packed, flat) in enumerate(zip(everyones, flats, strict=True))
        ]

    def gather_flat(self, own: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        """On the callers, every replica's one-dimensional tensor, perhaps with padding after it."""
        if self.all_are_callers:
            padding = max(sizes) - len(own)
            return self._stack(torch.nn.functional.pad(own, (0, padding)) if padding else own).unbind()
        incoming = sizes if self.rank == 0 else [0] * self.size
        return self.all_to_all(own, incoming, [len(own), *[0] * (self.size - 1)]).split(incoming)

    def all_to_all(self, sent: Tensor, incoming: list[int], outgoing: list[int]) -> Tensor:
        received, work = self.start_all_to_all(sent, incoming, outgoing)
        work.wait()
        return received

    def start_all_to_all(self, sent: Tensor, incoming: list[int], outgoing: list[int]) -> tuple[Tensor, Any]:
        """Returns what to wait on too. The sizes count elements, which go as bytes: a back end may lack their dtype.

        gloo's own posts each send before its receive. The peer's data then has to wait for a go-ahead that is queued
        behind ours, so the two directions of a link take turns. So between ranks all receives are posted first.
        """
        received = sent.new_empty(sum(incoming))
        if not (sent.is_cpu and self.all_are_callers):
            sizes = ([count * sent.itemsize for count in counts] for counts in (incoming, outgoing))
            return received, self._group.alltoall_base(received.view(torch.uint8), sent.view(torch.uint8), *sizes)
        targets, sources = received.split(incoming), sent.split(outgoing)
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        works = [self._group.recv([targets[peer].view(torch.uint8)], peer, 0) for peer in peers if incoming[peer]]
        works += [self._group.send([sources[peer].view(torch.uint8)], peer, 0) for peer in peers if outgoing[peer]]
        targets[self.rank].copy_(sources[self.rank])
        return received, _Transfers(works)

    def inline(self, tensor: Tensor) -> bytes | None:
        return super().inline(tensor) if self.all_are_callers and self.device.type == "cpu" else None

    def all_gather(self, tensor: Tensor, inlined: list[bytes | None]) -> Tensor:
        return super().all_gather(tensor, inlined) if any(inlined) else self._stack(tensor)

    def gradient_sum(self, layout: SumLayout) -> GradientSum:
        return BucketSum(self, layout)

    def start_sum(self, tensor: Tensor) -> Any:
        """Begin to replace `tensor` on the callers by its sum over all replicas. Returns what to wait on."""
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        if self.all_are_callers:
            return self._group.allreduce([tensor])
        return self._group.reduce([tensor], dist.ReduceOptions())

    def _broadcast(self, flat: Tensor, source: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = source
        self._group.broadcast([flat], options).wait()

    def _stack(self, tensor: Tensor) -> Tensor:
        stack = torch.empty((self.size, *tensor.shape), dtype=tensor.dtype, device=self.device)
        own = tensor.detach().to(self.device).contiguous()
        private.all_gather_into(self._group, stack.view(-1).view(torch.uint8), own.view(-1).view(torch.uint8))
        return stack.to(tensor.device)

    def _bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _take(self, packed: PackedTensors) -> Tensor:
        if not packed.size:
            return self._bytes(0)
        position = next(position for position, (known, _) in enumerate(self._packed) if known == packed)
        return self._packed.pop(position)[1]

    def _unpack(self, packed: PackedTensors, flat: Tensor, *, copy: bool) -> Tensors:
        if packed.inline:
            flat = torch.frombuffer(bytearray(packed.inline), dtype=torch.uint8)
        return packing.unpack(packed, partial(packing.view_at, flat), self.device, copy=copy)


def _buckets(storages: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Large storages in pieces that go alone, and so in place; small ones together."""
    small: list[Tensor] = []
    size = 0
    for piece in (piece for storage in storages if len(storage) for piece in storage.split(_BROADCAST_BUCKET_BYTES)):
        if len(piece) >= _BROADCAST_BUCKET_BYTES // 32:
            yield [piece]
            continue
        small.append(piece)
        if (size := size + len(piece)) >= _BROADCAST_BUCKET_BYTES:
            yield small
            small, size = [], 0
    if small:
        yield small
