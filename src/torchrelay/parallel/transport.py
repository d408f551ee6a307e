"""What a transport must do: move tensors between replicas. Messages that describe them go ahead, by other means."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrelay.parallel.packing import Parcel

Tensors = list[Tensor | None]


class GradientSum(ABC):
    """Adds up the replicas' gradients of the tensors that they share, during one backward pass."""

    eager = True  # Whether `add` wants each gradient as soon as it exists.
    ready = 0  # How many buckets this replica could send. `Link` launches those that all replicas have.

    @abstractmethod
    def add(self, index: int, gradient: Tensor) -> None:
        """Take one of this replica's gradients. Under reentrant checkpointing an index can come several times."""

    @abstractmethod
    def close(self) -> Any:
        """No more gradients will come, whether the pass ended or failed. Returns a note for the callers."""

    @abstractmethod
    def total(self, notes: list[Any]) -> Tensors:
        """Given all notes, the sums: `None` where no replica had a gradient. Workers get an empty list."""

    def launch(self, count: int) -> None:  # noqa: B027 (only sums that use buckets have work to do)
        """Start sending the first `count` buckets."""


class Transport(ABC):
    """One replica's end. A *caller* is a process that runs the user's script: replica 0, or every rank of a job.

    Apart from `pack` and `offer`, every replica must call the same methods in the same order.
    """

    shares_memory = False

    def __init__(self, rank: int, size: int, device: torch.device, *, all_are_callers: bool = False) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.all_are_callers = all_are_callers
        self.is_caller = all_are_callers or rank == 0
        self.is_heard = all_are_callers or rank != 0  # Another process needs this replica's results.

    @abstractmethod
    def reset(self) -> None:
        """Begin a pass: nobody needs the parcels of the last one any more."""

    @abstractmethod
    def pack(self, tensors: Sequence[Tensor | None]) -> Parcel:
        """Copy tensors into a parcel, for one of the next three methods to deliver."""

    @abstractmethod
    def broadcast(self, parcel: Parcel, source: int = 0) -> Tensors:
        """The tensors that `source` packed, valid until the pass ends. `source` itself gets an empty list."""

    @abstractmethod
    def scatter(self, parcels: list[Parcel]) -> Tensors:
        """Replica 0 packed one parcel for each worker. A worker gets its own."""

    @abstractmethod
    def gather(self, parcels: list[Parcel]) -> list[Tensors]:
        """Each replica packed one parcel. The callers get them all, with an empty list in place of their own."""

    def offer(self, tensor: Tensor) -> bytes | None:
        """What goes into the message that announces an `all_gather`: by default, the tensor itself."""
        return tensor.numpy(force=True).tobytes()

    def all_gather(self, tensor: Tensor, offers: list[bytes | None]) -> Tensor:
        """Stack every replica's small `tensor`. An idle replica has offered nothing, and gives zeros."""
        data = bytearray().join(offer or bytes(tensor.nbytes) for offer in offers)
        return torch.frombuffer(data, dtype=tensor.dtype).view(self.size, *tensor.shape).to(tensor.device)

    @abstractmethod
    def gradient_sum(self, leaves: list[Tensor], sparse: set[int], *, paced: bool) -> GradientSum:
        """Begin a sum. `paced` says that other collectives may come during the pass."""

    def close(self) -> None:  # noqa: B027 (not every transport holds anything)
        """Let go of everything, without waiting for the other replicas."""


def is_own(gradient: Tensor) -> bool:
    """Whether `gradient` can be changed in place: autograd hands out views, and one tensor to several leaves."""
    return (
        not gradient.is_sparse
        and gradient._use_count() == 1  # type: ignore[attr-defined]
        and torch._C._storage_Use_Count(gradient.untyped_storage()._cdata) <= 2  # the tensor, and that Python object
        and gradient.untyped_storage().nbytes() == gradient.nbytes
    )


def accumulate(total: Tensor | None, gradient: Tensor) -> Tensor:
    """`total + gradient`, leaving `gradient` unchanged and unshared."""
    if total is None:
        return gradient.clone()
    if total.is_sparse:
        return total + gradient if gradient.is_sparse else gradient + total
    return total.add_(gradient) if is_own(total) else total + gradient
