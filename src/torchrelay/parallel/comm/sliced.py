"""The ordered sum over `torch.distributed`, whose own reductions add in an order that depends on the world size.

The gradients of each dtype are laid end to end, and each replica owns an equal slice. After each round an all-to-all
brings every owner its slice of the round's gradients, which it adds by rank. At the end the slices are gathered.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._torch import private
from torchrelay._torch.tensors import aligned
from torchrelay.parallel.comm.buckets import Collectives, Stragglers
from torchrelay.parallel.comm.sums import GradientSum, Key, total_dtype
from torchrelay.parallel.comm.transport import SumLayout


class _Piece(NamedTuple):
    """The part of one gradient that one replica owns."""

    owner: int
    start: int  # in the gradient
    offset: int  # in the owner's slice
    length: int


class _Offer(NamedTuple):
    keys: list[Key]
    stragglers: Any


class SlicedSum(GradientSum):
    def __init__(self, transport: Collectives, layout: SumLayout) -> None:
        self._transport = transport
        self._leaves = layout.dense
        self._stragglers = Stragglers(transport, ordered=True)
        self._pending: list[tuple[Key, Tensor]] = []
        self._slices: dict[torch.dtype, Tensor] = {}
        self._used: set[Key] = set()
        self._starts: dict[Key, int] = {}  # of each gradient, among those of its dtype
        self._ends = Counter[torch.dtype]()
        for key, leaf in self._leaves.items():
            self._starts[key] = self._ends[leaf.dtype]
            self._ends[leaf.dtype] += aligned(leaf.nbytes) // leaf.itemsize  # Some kernels round by the alignment.

    def add(self, key: Key, gradient: Tensor) -> None:
        is_flat = key in self._leaves and not gradient.is_sparse
        (self._pending if is_flat else self._stragglers.pending).append((key, gradient))

    def offer(self) -> _Offer:
        return _Offer([key for key, _ in self._pending], self._stragglers.offer())

    def exchange(self, offers: list[_Offer]) -> None:
        self._stragglers.exchange([offer.stragglers for offer in offers])
        self._used.update(*(offer.keys for offer in offers))
        for dtype in dict.fromkeys(self._leaves[key].dtype for offer in offers for key in offer.keys):
            self._add_round(dtype, [[k for k in offer.keys if self._leaves[k].dtype == dtype] for offer in offers])

    def totals(self) -> dict[Key, Tensor]:
        wholes = {
            dtype: self._transport.gather_stack(self._slices.pop(dtype).to(dtype)) for dtype in list(self._slices)
        }
        totals = {}
        for key in self._used if self._transport.is_caller else ():
            leaf = self._leaves[key]
            totals[key] = wholes[leaf.dtype].narrow(0, self._starts[key], leaf.numel()).view(leaf.shape).to(leaf.device)
        return self._stragglers.added_to(totals)

    def _width(self, dtype: torch.dtype) -> int:
        return max(1, -(-self._ends[dtype] // self._transport.size))

    def _pieces(self, key: Key) -> Iterator[_Piece]:
        first, leaf = self._starts[key], self._leaves[key]
        position, width, end = first, self._width(leaf.dtype), first + leaf.numel()
        while position < end:
            owner, offset = divmod(position, width)
            yield _Piece(owner, position - first, offset, length := min(end - position, width - offset))
            position += length

    def _add_round(self, dtype: torch.dtype, everyones_keys: list[list[Key]]) -> None:
        transport = self._transport
        ours = [[p for key in keys for p in self._pieces(key) if p.owner == transport.rank] for keys in everyones_keys]
        lengths = [[piece.length for piece in pieces] for pieces in ours]
        lengths[transport.rank] = []
        own, sent, outgoing = self._outgoing(dtype)
        received = transport.all_to_all(sent, incoming := list(map(sum, lengths)), outgoing)
        del sent
        if dtype not in self._slices:  # -0.0 is the one number that leaves every other's bits as they are.
            self._slices[dtype] = received.new_zeros(self._width(dtype), dtype=total_dtype(dtype)).neg_()
        for rank, (flat, keys) in enumerate(zip(received.split(incoming), everyones_keys, strict=True)):
            targets = [self._slices[dtype].narrow(0, piece.offset, piece.length) for piece in ours[rank]]
            addends = own if rank == transport.rank else flat.split_with_sizes(lengths[rank])
            if len(set(keys)) == len(keys):
                private.add_each(targets, addends)
            else:  # A fused kernel would add to one target twice at once.
                for target, addend in zip(targets, addends, strict=True):
                    target.add_(addend)

    def _outgoing(self, dtype: torch.dtype) -> tuple[list[Tensor], Tensor, list[int]]:
        """The pending gradients of `dtype`: this replica's pieces, and the others' in one buffer, with their sizes."""
        device, rank = self._transport.device, self._transport.rank
        by_owner: list[list[Tensor]] = [[] for _ in range(self._transport.size)]
        for key, gradient in self._pending:
            if gradient.dtype == dtype:
                flat = gradient.to(device).reshape(-1)
                for piece in self._pieces(key):
                    part = flat.narrow(0, piece.start, piece.length)
                    would_keep_more = piece.owner == rank and piece.length < len(flat)
                    by_owner[piece.owner].append(part.clone() if would_keep_more else part)
        self._pending = [(key, gradient) for key, gradient in self._pending if gradient.dtype != dtype]
        own, by_owner[rank] = by_owner[rank], []
        parts = [part for parts in by_owner for part in parts] or [torch.empty(0, dtype=dtype, device=device)]
        return own, torch.cat(parts), [sum(map(len, parts)) for parts in by_owner]
