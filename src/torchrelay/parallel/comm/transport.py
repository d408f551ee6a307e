"""What a transport must do: move tensors between replicas. Messages that describe them go ahead, by other means."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from torchrelay._torch.tensors import bytes_of
from torchrelay.parallel.comm.packing import PackedTensors
from torchrelay.parallel.comm.sums import GradientSum, SumLayout

Tensors = list[Tensor | None]


class Transport(ABC):
    """One replica's end. A *caller* is a process that runs the user's script: replica 0, or every rank of a job.

    Apart from `pack` and `inline`, every replica must call the same methods in the same order.
    """

    shares_memory = False

    def __init__(self, rank: int, size: int, device: torch.device, *, all_are_callers: bool = False) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.all_are_callers = all_are_callers
        self.is_caller = all_are_callers or rank == 0
        self.sends_results = all_are_callers or rank != 0

    def reset(self) -> None:  # noqa: B027
        """Nobody needs what has been packed so far."""

    @abstractmethod
    def pack(self, tensors: Sequence[Tensor | None]) -> PackedTensors:
        """Copy tensors, for another method to deliver."""

    @abstractmethod
    def gather(self, everyones: list[PackedTensors]) -> list[Tensors]:
        """Each replica has packed some tensors. The callers get them all, with an empty list in place of their own."""

    def inline(self, tensor: Tensor) -> bytes | None:
        """What goes into the message that announces an `all_gather`: by default, the tensor itself."""
        flat = tensor.detach().resolve_conj().cpu().contiguous()
        return bytes(bytes_of(flat))

    def all_gather(self, tensor: Tensor, inlined: list[bytes | None]) -> Tensor:
        """Stack every replica's small `tensor`. An idle replica has sent nothing, and gives zeros."""
        data = bytearray().join(part or bytes(tensor.nbytes) for part in inlined)
        return torch.frombuffer(data, dtype=tensor.dtype).view(self.size, *tensor.shape).to(tensor.device)

    @abstractmethod
    def gradient_sum(self, layout: SumLayout) -> GradientSum:
        """Begin a sum."""

    def close(self) -> None:  # noqa: B027
        """Let go of everything, without waiting for the other replicas."""


class WorkerTransport(Transport):
    """A transport on which replica 0 also hands out the work."""

    @abstractmethod
    def scatter(self, workers: list[PackedTensors]) -> Tensors:
        """Replica 0 has packed tensors for each worker. A worker gets its own."""

    @abstractmethod
    def announce(self, storages: Sequence[Tensor]) -> PackedTensors | None:
        """On replica 0, before a command: whatever the workers need for `copy_from_first`."""

    @abstractmethod
    def copy_from_first(self, storages: Sequence[Tensor], announced: PackedTensors | None) -> None:
        """Overwrite each worker's `storages`, which are flat bytes, with replica 0's."""


class Local(Transport):
    """For a lone replica, which has nothing to move."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(0, 1, device)

    def pack(self, tensors: Sequence[Tensor | None]) -> PackedTensors:
        return PackedTensors([], [], 0, 0)

    def gather(self, everyones: list[PackedTensors]) -> list[Tensors]:
        return [[]]

    def inline(self, tensor: Tensor) -> bytes | None:
        return None

    def all_gather(self, tensor: Tensor, inlined: list[bytes | None]) -> Tensor:
        return tensor[None]

    def gradient_sum(self, layout: SumLayout) -> GradientSum:
        return GradientSum(layout)
