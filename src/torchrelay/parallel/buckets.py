"""Sums gradients over `torch.distributed` in buckets, each sent while the backward pass goes on."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchrelay.parallel.transport import GradientSum, Tensors, accumulate, is_own

if TYPE_CHECKING:
    from torchrelay.parallel.collective import Collective

_CPU_BUCKET_BYTES = 4 << 20
_GPU_BUCKET_BYTES = 32 << 20


@dataclass
class _Bucket:
    members: list[int] = field(default_factory=list)
    size: int = 0
    arrived: int = 0
    flat: Tensor | None = None
    work: Any = None


def _plan(leaves: list[Tensor], skipped: set[int], capacity: int) -> list[_Bucket]:
    """Buckets in the order in which they are likely to fill: the last layer's first."""
    buckets: list[_Bucket] = []
    filling: dict[torch.dtype, _Bucket] = {}
    for index in reversed(range(len(leaves))):
        leaf = leaves[index]
        if index in skipped:
            continue
        if leaf.nbytes >= capacity // 4:  # A large gradient goes alone, and so needs no copy.
            buckets.append(_Bucket([index]))
            continue
        bucket = filling.setdefault(leaf.dtype, _Bucket())
        bucket.members.append(index)
        bucket.size += leaf.nbytes
        if bucket.size >= capacity:
            buckets.append(filling.pop(leaf.dtype))
    return buckets + list(filling.values())


class BucketSum(GradientSum):
    """Every replica sends the same buckets in the same order, with zeros for the gradients that it lacks.

    What no bucket can take (a sparse gradient, or a second one for a bucket that has left) follows at the end.
    """

    def __init__(self, transport: "Collective", leaves: list[Tensor], sparse: set[int], *, paced: bool) -> None:
        self._transport = transport
        self._leaves = leaves
        self._paced = paced
        capacity = _CPU_BUCKET_BYTES if transport.device.type == "cpu" else _GPU_BUCKET_BYTES
        self._buckets = _plan(leaves, sparse, capacity)
        self._bucket_of = {index: bucket for bucket in self._buckets for index in bucket.members}
        self._waiting: dict[int, Tensor] = {}
        self._sent: set[int] = set()
        self._extra: dict[int, Tensor] = {}
        self._launched = 0

    def add(self, index: int, gradient: Tensor) -> None:
        bucket = self._bucket_of.get(index)
        if bucket is None or bucket.work is not None or gradient.is_sparse or index in self._waiting:
            self._extra[index] = accumulate(self._extra[index], gradient) if index in self._extra else gradient
            return
        self._waiting[index] = gradient
        self._sent.add(index)
        bucket.arrived += 1
        while self.ready < len(self._buckets) and (next_up := self._buckets[self.ready]).arrived == len(
            next_up.members
        ):
            self.ready += 1
        # Among batch norm's collectives, a bucket may leave only at a meeting, where all replicas agree on the order.
        if not self._paced:
            self.launch(self.ready)

    def launch(self, count: int) -> None:
        for bucket in self._buckets[self._launched : count]:
            parts = [self._flat_gradient(index) for index in bucket.members]
            bucket.flat = parts[0] if len(parts) == 1 else torch.cat(parts)
            bucket.work = self._transport.start_sum(bucket.flat)
            self._launched += 1

    def close(self) -> Any:
        self.ready = len(self._buckets)
        if not self._paced:
            self.launch(self.ready)
        return sum(1 << index for index in self._sent), list(self._extra), self._transport.pack([*self._extra.values()])

    def total(self, notes: list[Any]) -> Tensors:
        transport = self._transport
        extras = transport.gather([parcel for _, _, parcel in notes])
        extras[transport.rank] = list(self._extra.values())
        for bucket in self._buckets:
            bucket.work.wait()
        if not transport.is_caller:
            return []
        used = 0
        for mask, _, _ in notes:
            used |= mask
        totals: Tensors = [None] * len(self._leaves)
        for bucket in self._buckets:
            assert bucket.flat is not None
            parts = bucket.flat.split([self._leaves[index].numel() for index in bucket.members])
            for index, part in zip(bucket.members, parts, strict=True):
                if used >> index & 1:
                    totals[index] = part.view(self._leaves[index].shape).to(self._leaves[index].device)
        self._buckets.clear()
        for (_, indices, _), gradients in zip(notes, extras, strict=True):
            for index, gradient in zip(indices, gradients, strict=True):
                assert gradient is not None
                totals[index] = accumulate(totals[index], gradient)
        return totals

    def _flat_gradient(self, index: int) -> Tensor:
        """In row-major order, since replicas' memory formats may differ, and ours to overwrite if it goes alone."""
        leaf, device = self._leaves[index], self._transport.device
        gradient = self._waiting.pop(index, None)
        if gradient is None:
            return torch.zeros(leaf.numel(), dtype=leaf.dtype, device=device)
        copy = len(self._bucket_of[index].members) == 1 and not is_own(gradient)
        return gradient.detach().to(device, copy=copy).contiguous().view(-1)
