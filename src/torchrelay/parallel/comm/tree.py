"""The one order in which the shards' gradients are added, so that the bits do not depend on where the shards ran.

The shards are the leaves of a fixed tree, and each node adds its children from left to right. A child that has no
gradient is left out. So a replica can sum a whole subtree by itself, and keeps one partial sum for each of its levels.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchrelay._torch import private
from torchrelay.parallel.batch.plan import RADIX


class Tree:
    """Sums one tensor's gradients. It takes subtrees from left to right, and may write to those it alone refers to."""

    __slots__ = ("_open",)

    def __init__(self) -> None:
        self._open: list[tuple[int, int, Tensor]] = []  # From the root down: each node's stop, size and sum so far.

    def add(self, start: int, size: int, total: Tensor, *, borrowed: bool = False) -> None:
        """`total` is that of the `size` shards from `start` on. If it is `borrowed`, its memory will soon be reused."""
        nodes, stop = self._open, start + size
        while nodes and nodes[-1][0] <= start:  # Its last children had no gradient.
            self._close()
        size *= RADIX
        if nodes and nodes[-1][1] == size:
            nodes[-1] = nodes[-1][0], size, plus(nodes[-1][2], total)
        else:
            nodes.append((start - start % size + size, size, total.clone() if borrowed else total))
        if nodes[-1][0] == stop:
            self._close()

    def total(self) -> Tensor:
        total = self._open.pop()[2]
        while self._open:
            total = plus(self._open.pop()[2], total)
        return total

    def _close(self) -> None:
        stop, size, total = self._open.pop()
        self.add(stop - size, size, total)


def partial_sums(shards: range, size: int) -> Iterator[tuple[range, int]]:
    """The fewest sums that stand for a run of subtrees of `size`: the shards in each, and its size for `Tree.add`.

    A node's first few children can be added up without the others, and then count as its first.
    """
    start, stop = shards.start, -(-shards.stop // size) * size
    while start < stop:
        child = size
        while start % (child * RADIX) == 0 and start + child * RADIX <= stop:
            child *= RADIX
        end = start + child * ((stop - start) // child if start % (child * RADIX) == 0 else 1)
        yield range(start, end), child
        start = end


def plus(total: Tensor, addend: Tensor) -> Tensor:
    """Sparse gradients are only laid end to end."""
    if total.is_sparse and addend.is_sparse:
        indices, values = zip(*map(private.sparse_parts, (total, addend)), strict=True)
        parts = torch.cat(indices, 1), torch.cat(values), total.shape
        return torch.sparse_coo_tensor(*parts, device=total.device, check_invariants=False)
    return total.add_(addend) if is_own(total) else total + addend


def is_own(gradient: Tensor) -> bool:
    """Whether `gradient` can be changed in place: autograd hands out views, and one tensor to several leaves."""
    return private.is_unshared(gradient) and gradient.untyped_storage().nbytes() == gradient.nbytes
