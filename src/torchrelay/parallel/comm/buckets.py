"""Sums gradients over `torch.distributed` in buckets, each sent while the backward pass goes on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchrelay.parallel.comm.packing import PackedTensors
from torchrelay.parallel.comm.sums import Accumulator, GradientSum, Key, is_own
from torchrelay.parallel.comm.transport import SumLayout, Tensors

_CPU_BUCKET_BYTES = 4 << 20
_GPU_BUCKET_BYTES = 32 << 20


class Collectives(Protocol):
    """What the sums need of the transport on `torch.distributed`."""

    rank: int
    size: int
    device: torch.device
    is_caller: bool

    def pack(self, tensors: Sequence[Tensor | None]) -> PackedTensors: ...
    def gather(self, everyones: list[PackedTensors]) -> list[Tensors]: ...
    def gather_stack(self, own: Tensor) -> Tensor: ...
    def all_to_all(self, sent: Tensor, incoming: list[int], outgoing: list[int]) -> Tensor: ...
    def start_sum(self, tensor: Tensor) -> Any: ...


class Stragglers:
    """Gradients that go whole to the callers, because a flat buffer has no place for them, as for sparse ones."""

    def __init__(self, transport: Collectives, *, ordered: bool) -> None:
        self.accumulator = Accumulator(ordered=ordered)
        self.pending: list[tuple[Key, Tensor]] = []
        self._transport = transport

    def offer(self) -> tuple[list[Key], PackedTensors]:
        return [key for key, _ in self.pending], self._transport.pack([gradient for _, gradient in self.pending])

    def exchange(self, offers: list[tuple[list[Key], PackedTensors]]) -> None:
        everyones = self._transport.gather([packed for _, packed in offers])
        everyones[self._transport.rank] = [gradient for _, gradient in self.pending]
        self.pending = []
        for (keys, _), gradients in zip(offers, everyones, strict=True) if self._transport.is_caller else ():
            for key, gradient in zip(keys, gradients, strict=True):
                assert gradient is not None
                self.accumulator.add(key, gradient)

    def added_to(self, totals: dict[Key, Tensor]) -> dict[Key, Tensor]:
        for key, total in self.accumulator.totals().items():
            totals[key] = totals[key] + total if key in totals else total
        return totals


@dataclass
class _Bucket:
    members: list[Key] = field(default_factory=list)
    size: int = 0
    arrived: int = 0
    flat: Tensor | None = None
    work: Any = None


class _Offer(NamedTuple):
    ready: int  # how many buckets this replica could send
    sent: Sequence[Key] = ()  # once it has closed, as is the next
    stragglers: Any = None


def _plan(leaves: dict[Key, Tensor], capacity: int) -> list[_Bucket]:
    """Buckets in the order in which they are likely to fill: the last layer's first."""
    buckets: list[_Bucket] = []
    filling: dict[torch.dtype, _Bucket] = {}
    for key, leaf in reversed(leaves.items()):
        if leaf.nbytes >= capacity // 4:  # A large gradient goes alone, and so needs no copy.
            buckets.append(_Bucket([key]))
            continue
        bucket = filling.setdefault(leaf.dtype, _Bucket())
        bucket.members.append(key)
        bucket.size += leaf.nbytes
        if bucket.size >= capacity:
            buckets.append(filling.pop(leaf.dtype))
    return buckets + list(filling.values())


class BucketSum(GradientSum):
    """Every replica sends the same buckets in the same order, with zeros for the gradients that it lacks."""

    def __init__(self, transport: Collectives, layout: SumLayout) -> None:
        self._transport = transport
        self._leaves = layout.dense
        # Among batch norm's collectives, a bucket may leave only at a meeting, where all replicas agree on the order.
        self._at_meetings_only = layout.has_collectives
        self._buckets = _plan(layout.dense, _CPU_BUCKET_BYTES if transport.device.type == "cpu" else _GPU_BUCKET_BYTES)
        self._bucket_of = {key: bucket for bucket in self._buckets for key in bucket.members}
        self._stragglers = Stragglers(transport, ordered=False)
        self._waiting: dict[Key, Tensor] = {}
        self._sent: list[Key] = []
        self._ready = self._launched = 0
        self._last_offer: _Offer | None = None
        self._offers: list[_Offer] = []

    def add(self, key: Key, gradient: Tensor) -> None:
        bucket = self._bucket_of.get(key)
        if bucket is None or bucket.work is not None or gradient.is_sparse or key in self._waiting:
            self._stragglers.pending.append((key, gradient))
            return
        if not self._at_meetings_only:
            self._launch(self._ready)  # One gradient late: until autograd lets go of one, it would have to be copied.
        self._waiting[key] = gradient
        self._sent.append(key)
        bucket.arrived += 1
        while self._ready < len(self._buckets) and (ahead := self._buckets[self._ready]).arrived == len(ahead.members):
            self._ready += 1

    def close(self) -> None:
        if not self._at_meetings_only:
            self._launch(len(self._buckets))
        self._last_offer = self._last_offer or _Offer(len(self._buckets), self._sent, self._stragglers.offer())

    def offer(self) -> _Offer:
        return self._last_offer or _Offer(self._ready)

    def exchange(self, offers: list[_Offer]) -> None:
        self._offers = offers
        self._launch(min(offer.ready for offer in offers))

    def totals(self) -> dict[Key, Tensor]:
        self._stragglers.exchange([offer.stragglers for offer in self._offers])
        for bucket in self._buckets:
            bucket.work.wait()
        used = {key for offer in self._offers for key in offer.sent} if self._transport.is_caller else set()
        totals = {}
        for bucket in self._buckets:
            assert bucket.flat is not None
            parts = bucket.flat.split([self._leaves[key].numel() for key in bucket.members])
            for key, part in zip(bucket.members, parts, strict=True):
                if key in used:
                    totals[key] = part.view(self._leaves[key].shape).to(self._leaves[key].device)
            bucket.flat = bucket.work = None
        return self._stragglers.added_to(totals)

    def _launch(self, count: int) -> None:
        for bucket in self._buckets[self._launched : count]:
            parts = [self._flat_gradient(key) for key in bucket.members]
            bucket.flat = parts[0] if len(parts) == 1 else torch.cat(parts)
            bucket.work = self._transport.start_sum(bucket.flat)
            self._launched += 1

    def _flat_gradient(self, key: Key) -> Tensor:
        """In row-major order, since replicas' memory formats may differ, and ours to overwrite if it goes alone."""
        leaf, device = self._leaves[key], self._transport.device
        gradient = self._waiting.pop(key, None)
        if gradient is None:
            return torch.zeros(leaf.numel(), dtype=leaf.dtype, device=device)
        copy = len(self._bucket_of[key].members) == 1 and not is_own(gradient)
        return gradient.detach().to(device, copy=copy).contiguous().view(-1)
