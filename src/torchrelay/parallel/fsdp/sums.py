"""Sums the shards' gradients into FSDP2's layout: each rank adds up its own slice, in the order of the tree."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._errors import TorchrelayError
from torchrelay._torch import fsdp
from torchrelay._torch.tensors import ALIGNMENT
from torchrelay.parallel.comm.sums import GradientSum, Key, SumLayout
from torchrelay.parallel.comm.tree import Tree, plus
from torchrelay.parallel.fsdp.service import Service, unseen

Owners = tuple[tuple[int, ...], ...]  # for each chunk of a weight, the ranks that hold it, in ascending order


class Home(NamedTuple):
    """Where a trainable tensor's gradient goes. A tensor that FSDP2 ignores is one chunk, which all ranks hold."""

    unit: int | None
    owners: Owners
    reduce_dtype: torch.dtype | None = None
    weight: fsdp.Weight | None = None


def owners_of(weight: fsdp.Weight) -> Owners:
    ranks = weight.sharded.device_mesh.mesh
    axes = [axis for axis, placement in enumerate(weight.sharded.placements) if placement.is_shard()]
    rows = ranks.movedim(axes[0], 0).reshape(ranks.size(axes[0]), -1) if axes else ranks.reshape(1, -1)
    return tuple(tuple(sorted(row)) for row in rows.tolist())


class _Label(NamedTuple):
    bucket: int
    is_repeated: bool  # These came again in one shard, as under reentrant checkpointing, and are summed apart.
    shard: int
    keys: list[Key]


@dataclass
class _Bucket:
    """Tensors whose gradients travel together. Under HSDP the ranks that hold one chunk each sum a slice of it."""

    unit: int | None
    owners: Owners
    dtype: torch.dtype  # of the sum
    members: dict[Key, tuple[Tensor, fsdp.Weight | None]] = field(default_factory=dict)

    def pack(self, gradients: dict[Key, Tensor], device: torch.device) -> Tensor:
        """A row for each rank. What has no gradient is -0.0, which leaves the bits of any number alone."""
        chunks, replicas, parts = len(self.owners), len(self.owners[0]), []
        for key, (leaf, weight) in self.members.items():
            if (part := gradients.pop(key, None)) is None:
                part = torch.full((), -0.0, dtype=leaf.dtype, device=device).expand(leaf.shape)
            if weight is None:
                part = part.reshape(1, -1).to(device)
            parts.append(torch.cat(part.chunk(chunks, weight.dim)) if weight and weight.dim else part)
        used = sum(self._chunk_sizes())
        padding = -used % (replicas * ALIGNMENT)
        rows = torch.empty(chunks, used + padding, dtype=self.dtype, device=device)
        fsdp.rows_of_chunks(parts + [parts[0].new_zeros(chunks, padding)] * (padding > 0), rows)
        rows, ranks = rows.view(chunks * replicas, -1), [rank for holders in self.owners for rank in holders]
        return rows if ranks == sorted(ranks) else torch.stack([rows[ranks.index(rank)] for rank in sorted(ranks)])

    def unpack(self, chunk: Tensor) -> dict[Key, Tensor]:
        """From this rank's chunk of the sum, its gradient for each member."""
        totals, sizes = {}, self._chunk_sizes()
        for (key, (leaf, weight)), part in zip(self.members.items(), chunk[: sum(sizes)].split(sizes), strict=True):
            if weight is None:
                totals[key] = part.view(leaf.shape).to(leaf.device)
            else:
                own = part[: weight.local_shape.numel()].view(weight.local_shape)
                totals[key] = weight.as_sharded(own.to(weight.sharded.device, weight.sharded.dtype))
        return totals

    def _chunk_sizes(self) -> list[int]:
        chunks = len(self.owners)
        return [
            -(-len(leaf) // chunks) * leaf.shape[1:].numel() if weight and not weight.dim else leaf.numel() // chunks
            for leaf, weight in self.members.values()
        ]


@dataclass
class _Slice:
    """This rank's slice of one bucket's sum. The tree takes the shards in order, so one that comes early waits."""

    tree: Tree = field(default_factory=Tree)
    turn: int = 0
    waiting: dict[int, Tensor] = field(default_factory=dict)

    def add(self, shard: int, row: Tensor, ended: set[int]) -> None:
        self.waiting[shard] = row
        self.advance(ended)
        if shard in self.waiting:
            self.waiting[shard] = row.clone()  # A view would keep every rank's row.

    def advance(self, ended: set[int]) -> None:
        while self.turn in self.waiting or self.turn in ended:
            if self.turn in self.waiting:
                self.tree.add(self.turn, 1, self.waiting.pop(self.turn), borrowed=True)
            self.turn += 1


class ShardedSum(GradientSum):
    """A shard's gradients leave unit by unit, so no rank holds a whole gradient of the module."""

    def __init__(self, service: Service, homes: Mapping[int, Home], layout: SumLayout) -> None:
        """`homes` goes by the id of a gathered weight."""
        super().__init__(layout)
        self._service, service.receive = service, self._receive
        everywhere, buckets = Home(None, (tuple(range(service.transport.size)),)), dict[Any, _Bucket]()
        for key, leaf in layout.dense.items():
            unit, owners, dtype, weight = homes.get(id(leaf), everywhere)
            if leaf.numel():
                bucket = buckets.setdefault((unit, owners, leaf.dtype), _Bucket(unit, owners, dtype or leaf.dtype))
                bucket.members[key] = leaf, weight
        self._buckets = list(buckets.values())
        self._bucket_of = {key: index for index, bucket in enumerate(self._buckets) for key in bucket.members}
        # By shard, and then by bucket and whether they are repeated, the gradients that have yet to leave.
        self._unsent: dict[int, dict[tuple[int, bool], dict[Key, Tensor]]] = {shard: {} for shard in layout.own}
        self._seen: set[tuple[int, Key]] = set()
        self._sent: set[tuple[int, int]] = set()  # shards and buckets
        self._slices = defaultdict[tuple[int, bool], _Slice](_Slice)
        self._used: set[Key] = set()
        self._all_ended: set[int] = set()

    def add(self, key: Key, gradient: Tensor, shard: int) -> None:
        if not gradient.numel():
            return
        if gradient.is_sparse or key not in self._bucket_of:
            raise TorchrelayError(
                "Under FSDP2 only dense gradients of parameters can be summed, and this one is sparse, or that of an "
                "attribute that was computed before the call. Set sparse=False, or compute the attribute in forward."
            )
        bucket, is_repeated = self._bucket_of[key], (shard, key) in self._seen
        if (shard, bucket) in self._sent and not is_repeated:
            raise TorchrelayError(
                "A sharded layer's weight got its gradient after the layer's others had been sent. A layer that runs "
                "several times with different weights needs activation checkpointing with use_reentrant=False."
            )
        self._seen.add((shard, key))
        gradients = self._unsent[shard].setdefault((bucket, is_repeated), {})
        gradients[key] = plus(gradients[key], gradient) if key in gradients else gradient

    def end_unit(self, unit: int, shard: int) -> None:
        """The shard's backward pass has left the unit for good."""
        for bucket, is_repeated in list(self._unsent[shard]):
            if self._buckets[bucket].unit == unit and not is_repeated:
                self._post(bucket, False, shard)

    def end_shard(self) -> None:
        shard = self._layout.own[self._ended]
        for bucket, is_repeated in sorted(self._unsent[shard]):
            self._post(bucket, is_repeated, shard)
            self._service.request()
        self._service.request()
        self._ended += 1

    def offer(self) -> list[int]:
        return [shard for shard in self._layout.own[: self._ended] if shard not in self._all_ended]

    def exchange(self, offers: list[list[int]]) -> None:
        if any(offers):
            self._service.finish()
            self._all_ended.update(*offers)
            for each in self._slices.values():
                each.advance(self._all_ended)

    def totals(self) -> dict[Key, Tensor]:
        totals: dict[Key, Tensor] = {}
        for index, bucket in enumerate(self._buckets):
            if sums := [self._slices.pop(k).tree.total() for k in ((index, False), (index, True)) if k in self._slices]:
                totals |= bucket.unpack(self._whole_chunk(bucket, plus(*sums) if len(sums) > 1 else sums[0]))
        return {key: total for key, total in totals.items() if key in self._used}

    def _post(self, bucket: int, is_repeated: bool, shard: int) -> None:
        self._service.finish()  # That frees the buffers of the last bucket.
        gradients = self._unsent[shard].pop((bucket, is_repeated))
        self._sent.add((shard, bucket))
        label = _Label(bucket, is_repeated, shard, list(gradients))
        with unseen():
            self._service.post(label, self._buckets[bucket].pack(gradients, self._service.transport.device))

    def _receive(self, label: _Label, row: Tensor) -> None:
        self._used.update(label.keys)
        self._slices[label[:2]].add(label.shard, row.view(self._buckets[label.bucket].dtype), self._all_ended)

    def _whole_chunk(self, bucket: _Bucket, own: Tensor) -> Tensor:
        transport = self._service.transport
        holders = next(ranks for ranks in bucket.owners if transport.rank in ranks)
        if len(holders) == 1:
            return own
        sizes = [len(own) * (rank in holders) for rank in range(transport.size)]
        return transport.all_to_all(own.repeat(len(holders)), sizes, sizes)
