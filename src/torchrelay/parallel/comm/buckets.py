"""Sums gradients over `torch.distributed` in buckets, each sent while the backward pass goes on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from torchrelay._torch import private
from torchrelay._torch.tensors import aligned
from torchrelay.parallel.comm.packing import PackedTensors
from torchrelay.parallel.comm.reductions import AllReduce, Collectives, Reduction, TreeReduce
from torchrelay.parallel.comm.sums import PLAIN, GradientSum, Key, SumLayout, Term, Trees, merged
from torchrelay.parallel.comm.tree import Tree, is_own

_CPU_BUCKET_BYTES = 4 << 20
_GPU_BUCKET_BYTES = 32 << 20
_LAG = 2  # A bucket's next collective starts this many buckets later, when the one before has likely ended.
_HELD_SHARDS = 4  # A round's buffers are freed after this many more shards, before those need a second partial sum.


@dataclass(eq=False)
class _Bucket:
    reduction: Reduction
    members: list[Key] = field(default_factory=list)
    offsets: list[int] = field(default_factory=lambda: [0])  # of each member, and of the end
    arrived: Counter[int] = field(default_factory=Counter)  # how many members have, by how many shards have given them
    sent: int = 0  # rounds


class _Stragglers(NamedTuple):
    """Subtrees that go whole to the callers, because no bucket has a place for them, as for sparse ones."""

    places: list[tuple[int, int, Term]]  # each one's start and size in its tree
    packed: PackedTensors
    used: list[Key]  # those with a gradient in some bucket


class _Offer(NamedTuple):
    ready: list[int]  # for each bucket, how many rounds this replica could send
    stragglers: _Stragglers | None  # once all its shards have ended


class BucketSum(GradientSum):
    """Every replica starts the same collectives in the same order, with zeros for the gradients that it lacks.

    In a steady pass a bucket leaves once it is full, and all of a round's have left before the next meeting, so nobody
    waits there for a replica that waits for a bucket. Otherwise buckets leave at meetings, where all agree on them.
    """

    def __init__(self, transport: Collectives, layout: SumLayout) -> None:
        super().__init__(layout)
        self._transport = transport
        self._buckets = _plan(transport, layout)
        self._bucket_of = {(key, PLAIN): bucket for bucket in self._buckets for key in bucket.members}
        self._round = self._cursor = 0  # of the next bucket to leave in a steady pass
        self._under_way: list[list[Iterator[None]]] = [[] for _ in range(_LAG)]
        self._failure: BaseException | None = None
        self._stragglers: _Stragglers | None = None
        self._own_stragglers: list[Tensor] = []
        self._offers: list[_Offer] = []

    def end_shard(self) -> None:
        super().end_shard()
        if self._ended % _HELD_SHARDS == 0 and self._ended not in self._round_ends:
            for bucket in self._buckets:
                bucket.reduction.wait()

    def offer(self) -> _Offer:
        if self._failure is not None:
            raise self._failure
        if self._layout.is_steady:
            self._send([self._round + 1] * len(self._buckets))
            self._start_the_rest()
        if self._stragglers is None and self._ended == len(self._layout.own):
            self._stragglers = self._pack_stragglers()
        return _Offer(list(map(self._rounds_ready, self._buckets)), self._stragglers)

    def exchange(self, offers: list[_Offer]) -> None:
        self._offers, ready = offers, list(map(min, *(offer.ready for offer in offers)))
        if not self._layout.is_steady:
            self._send(ready)
        elif min(ready, default=0) > self._round:
            self._round, self._cursor = self._round + 1, 0
        else:  # The shards have met after all. What they give from now on is straggling, in every round alike.
            self._send([len(self._trees)] * len(self._buckets))

    def totals(self) -> dict[Key, Tensor]:
        transport, dense, totals = self._transport, self._layout.dense, {}
        self._start_the_rest()
        everyones = [offer.stragglers for offer in self._offers if offer.stragglers]
        received = transport.gather([theirs.packed for theirs in everyones])
        received[transport.rank] = list(self._own_stragglers)
        used = {key for theirs in everyones for key in theirs.used}
        for bucket in self._buckets:
            flat = bucket.reduction.result()
            for key, offset in zip(bucket.members, bucket.offsets if transport.is_caller else (), strict=False):
                if key in used:
                    leaf = dense[key]
                    part = flat.as_strided(leaf.shape, _row_major(leaf.shape), flat.storage_offset() + offset)
                    totals[key] = part if leaf.device == flat.device else part.to(leaf.device)
        trees = Trees(Tree)
        pairs = [zip(theirs.places, sums, strict=False) for theirs, sums in zip(everyones, received, strict=True)]
        for (start, size, term), total in sorted((p for each in pairs for p in each), key=lambda pair: pair[0][0]):
            assert total is not None
            trees[term].add(start, size, total)
        return merged(totals, trees)

    def _push(self, term: Term, turn: int, gradient: Tensor) -> None:
        # Buckets leave one gradient late: until autograd lets go of a gradient, it would have to be copied.
        while self._layout.is_steady and self._cursor < len(self._buckets):
            bucket = self._buckets[self._cursor]
            if bucket.sent > self._round or bucket.arrived[self._round_ends[self._round]] < len(bucket.members):
                break
            self._send_next_round(bucket)
            self._cursor += 1
        super()._push(term, turn, gradient)
        if term in self._bucket_of:
            self._bucket_of[term].arrived[turn + 1] += 1

    def _rounds_ready(self, bucket: _Bucket) -> int:
        return sum(end <= self._ended or bucket.arrived[end] == len(bucket.members) for end in self._round_ends)

    def _send(self, rounds: Sequence[int]) -> None:
        for index in range(len(self._trees)):
            for bucket, count in zip(self._buckets, rounds, strict=True):
                if bucket.sent == index < count:
                    self._send_next_round(bucket)

    def _send_next_round(self, bucket: _Bucket) -> None:
        stages = bucket.reduction.stages(self._flat(bucket), bucket.sent)
        bucket.sent += 1
        self._advance(stages)

    def _advance(self, *new: Iterator[None]) -> None:
        """Start the next collective of the buckets whose turn it is."""
        try:
            due = [*self._under_way.pop(0), *new]
            self._under_way.append([stages for stages in due if next(stages, True) is None])
        except BaseException as error:  # This replica is out of step with the others from now on.
            self._failure = error
            raise

    def _start_the_rest(self) -> None:
        while any(self._under_way):
            self._advance()

    def _flat(self, bucket: _Bucket) -> Tensor:
        """In row-major order, since replicas' memory formats may differ. Adding -0.0 leaves any number's bits alone."""
        trees, device, dense = self._trees[bucket.sent], self._transport.device, self._layout.dense
        zero = torch.zeros((), dtype=dense[bucket.members[0]].dtype, device=device).neg_()
        zeros, parts = cache(zero.expand), []
        for key, (start, stop) in zip(bucket.members, pairwise(bucket.offsets), strict=True):
            part = tree.total() if (tree := trees.pop((key, PLAIN), None)) else zeros(stop - start)
            parts.append(part if part.device == zero.device else part.to(device))
            if padding := stop - start - part.numel():
                parts.append(zeros(padding))
        if len(parts) > 1:
            return private.flattened(parts)
        copy = not (self._layout.ordered or is_own(parts[0]))  # An all-reduce works in place.
        return parts[0].detach().to(device, copy=copy).contiguous().view(-1)

    def _pack_stragglers(self) -> _Stragglers:
        places = []
        for index, (round_, trees) in enumerate(zip(self._layout.rounds, self._trees, strict=True)):
            for term in [t for t in trees if t not in self._bucket_of or self._bucket_of[t].sent > index]:
                places.append((self._layout.own[self._round_of.index(index)], round_.size, term))
                self._own_stragglers.append(trees.pop(term).total())
        used = [term[0] for term in self._next_turn if term in self._bucket_of]
        return _Stragglers(places, self._transport.pack(self._own_stragglers), used)


@cache
def _row_major(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _plan(transport: Collectives, layout: SumLayout) -> list[_Bucket]:
    """Buckets in the order in which they are likely to fill: the last layer's first."""
    capacity = _CPU_BUCKET_BYTES if transport.device.type == "cpu" else _GPU_BUCKET_BYTES
    groups: list[list[Key]] = []
    filling: dict[torch.dtype, list[Key]] = {}
    filled = Counter[torch.dtype]()
    for key, leaf in reversed(layout.dense.items()):
        if leaf.nbytes >= capacity // 4:  # A large gradient goes alone, and so needs no copy.
            groups.append([key])
            continue
        filling.setdefault(leaf.dtype, []).append(key)
        filled[leaf.dtype] += leaf.nbytes
        if filled[leaf.dtype] >= capacity:
            groups.append(filling.pop(leaf.dtype))
            del filled[leaf.dtype]
    buckets = []
    for keys in (*groups, *filling.values()):
        bucket = _Bucket(TreeReduce(transport, layout.rounds) if layout.ordered else AllReduce(transport), keys)
        for leaf in map(layout.dense.__getitem__, keys):  # Some kernels round by the alignment.
            size = aligned(leaf.nbytes) // leaf.itemsize if len(keys) > 1 else leaf.numel()
            bucket.offsets.append(bucket.offsets[-1] + size)
        buckets.append(bucket)
    return buckets
