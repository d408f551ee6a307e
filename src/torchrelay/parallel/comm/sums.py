"""How the shards' gradients become one.

With a `micro_batch_size` the sum is *ordered*: each element's gradients are added from left to right, in the order of
the shards, wherever those ran. Where shards meet during backward, that order holds between one collective and the
next. So the bits do not depend on the number of replicas, and one running total is all that has to be kept.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from torchrelay._torch import private

# Names a tensor that all shards share: an integer for a trainable one, and anything else for a computed attribute.
Key = Hashable


class GradientSum(ABC):
    """One replica's part in adding up the gradients of a backward pass."""

    streaming = True  # Whether `add` wants each gradient as soon as it exists.

    @abstractmethod
    def add(self, key: Key, gradient: Tensor) -> None:
        """Take one of this replica's gradients. A key comes once for each shard, or more under checkpointing."""

    def close(self) -> None:  # noqa: B027
        """No more gradients will come, whether the pass ended or failed."""

    def offer(self) -> Any:
        """What this replica says of its gradients whenever the replicas meet."""
        return None

    def exchange(self, offers: list[Any]) -> None:  # noqa: B027
        """After each meeting at which all went well: move what the offers announce."""

    @abstractmethod
    def totals(self) -> dict[Key, Tensor]:
        """After the last meeting: on a caller, the sum for each key that had a gradient on some shard."""


class Accumulator:
    """Running totals on one process."""

    def __init__(self, *, ordered: bool) -> None:
        self._ordered = ordered
        self._dense: dict[Key, Tensor] = {}
        self._sparse: dict[Key, list[Tensor]] = {}
        self._dtypes: dict[Key, torch.dtype] = {}

    def add(self, key: Key, gradient: Tensor, *, borrowed: bool = False) -> None:
        """`borrowed` says that the gradient's memory will soon be used for something else."""
        if gradient.is_sparse:
            self._sparse.setdefault(key, []).append(gradient)
        elif (total := self._dense.get(key)) is None:
            self._dtypes[key] = gradient.dtype
            self._dense[key] = gradient.to(
                total_dtype(gradient.dtype) if self._ordered else gradient.dtype, copy=borrowed
            )
        else:
            self._dense[key] = total.add_(gradient) if is_own(total) else total + gradient

    def totals(self) -> dict[Key, Tensor]:
        totals = {key: self._dense.pop(key).to(dtype) for key, dtype in self._dtypes.items()}
        for key, gradients in self._sparse.items():
            indices, values = zip(*map(private.sparse_parts, gradients), strict=True)
            parts = torch.cat(indices, 1), torch.cat(values), gradients[0].shape
            total = torch.sparse_coo_tensor(*parts, device=values[0].device, check_invariants=False)
            totals[key] = totals[key] + total if key in totals else total
        return totals


class LocalSum(GradientSum):
    """The sum where one replica runs every shard."""

    def __init__(self, *, ordered: bool) -> None:
        self.accumulator = Accumulator(ordered=ordered)

    def add(self, key: Key, gradient: Tensor) -> None:
        self.accumulator.add(key, gradient)

    def totals(self) -> dict[Key, Tensor]:
        return self.accumulator.totals()


def total_dtype(dtype: torch.dtype) -> torch.dtype:
    """A 16-bit total would stop growing after a few hundred shards."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def is_own(gradient: Tensor) -> bool:
    """Whether `gradient` can be changed in place: autograd hands out views, and one tensor to several leaves."""
    return private.is_unshared(gradient) and gradient.untyped_storage().nbytes() == gradient.nbytes
