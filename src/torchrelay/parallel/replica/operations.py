"""What the check does to each of torch's operations, and what it learns from them."""

import functools
import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, backends

from torchrelay._torch import private
from torchrelay.parallel.replica import trace
from torchrelay.parallel.replica.widening import TooLarge, Widening, in_float32, is_narrow

_PATTERN_LENGTH = 4099  # a prime, so that no two rows are likely to get the same values
_ROUNDING_OPERATIONS = ("mm", "conv", "norm", "attention", "rnn", "sum", "mean")
_REDUCED_EPS = {"tf32": 2**-10, "bf16": 2**-7}  # of float32 operations, by their `fp32_precision`


class _Skipped(Exception):
    """The check cannot tell anything about this module, or not without being noticed."""


@functools.cache
def _irregular(device: torch.device) -> Tensor:
    """Made without a random operation, which would be held still."""
    return torch.tensor(
        [math.sin(step**2) for step in range(1, _PATTERN_LENGTH + 1)], dtype=torch.float32, device=device
    )


def pattern(like: Tensor) -> Tensor:
    repeats = -(-like.numel() // _PATTERN_LENGTH)
    return _irregular(like.device).to(like.dtype).repeat(repeats)[: like.numel()].view(like.shape)


class _Operator(NamedTuple):
    is_random: bool
    communicates: bool
    written: list[str]
    rounds: bool  # by an amount that depends on the order of a sum
    normalises: bool
    looks_up: bool
    is_torchs: bool  # and so takes float32 wherever it takes 16 bits

    @staticmethod
    @functools.cache
    def of(func: Any) -> "_Operator":
        name, written = func.name(), private.written_arguments(func)
        rounds = not written and any(word in name for word in _ROUNDING_OPERATIONS)
        return _Operator(
            is_random=torch.Tag.nondeterministic_seeded in func.tags,
            communicates="c10d" in func.namespace,
            written=written,
            rounds=rounds,
            normalises="norm" in name,
            looks_up=name == "aten::embedding",
            is_torchs=func.namespace == "aten",
        )


def _eps(operation: str, dtype: torch.dtype, device: torch.device) -> float:
    """Of an operation's results. Some products of float32 numbers keep fewer bits than the type has."""
    switches: Any = backends.cuda if device.type == "cuda" else backends.mkldnn
    if dtype == torch.float32 and "mm" in operation:
        return _REDUCED_EPS.get(switches.matmul.fp32_precision, torch.finfo(dtype).eps)
    if dtype == torch.float32 and (kind := next((kind for kind in ("conv", "rnn") if kind in operation), None)):
        # cuDNN also picks its algorithm by the batch's size, and some are far less exact than others.
        precision = "tf32" if device.type == "cuda" else getattr(switches, kind).fp32_precision
        return _REDUCED_EPS.get(precision, torch.finfo(dtype).eps)
    return torch.finfo(dtype).eps


class Memory:
    """Counts the bytes of the storages that it is shown, for as long as they live."""

    def __init__(self, known: list[Tensor], most: float) -> None:
        self.peak = self._live = 0
        self._most = most
        self._storages: dict[int, Any] = dict.fromkeys(private.storage_id(t.untyped_storage()) for t in known)

    def note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if (key := private.storage_id(storage)) not in self._storages:
            self._storages[key] = weakref.ref(storage, functools.partial(self._free, key, storage.nbytes()))
            self._live += storage.nbytes()
            self.peak = max(self.peak, self._live)
            if self._live > self._most:
                raise TooLarge

    def _free(self, key: int, size: int, _: object) -> None:
        del self._storages[key]
        self._live -= size


class Probing(trace.HeldStill):
    """Holds random operations still, disturbs sums of products, and stops before anything that could not be undone.

    With `widening`, sums of 16-bit values, and rows of a 16-bit embedding, come out in float32.
    """

    def __init__(
        self, constants: list[Tensor], memory: Memory, widening: Widening | None, disturbance: float, holds_still: bool
    ) -> None:
        super().__init__()
        self.memory: Memory | None = memory
        self.draws = 0
        self._constants = {private.storage_id(tensor.untyped_storage()) for tensor in constants}
        self._disturbance = disturbance
        self._widening = widening
        self._holds_still = holds_still
        self._results: set[tuple[Any, torch.dtype, torch.device]] = set()

    @property
    def eps(self) -> float:
        """Of the least exact operation so far."""
        each = (_eps(func.name(), dtype, device) for func, dtype, device in self._results)
        return max(each, default=torch.finfo(torch.float64).eps)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = _Operator.of(func)
        self.draws += operator.is_random
        if operator.communicates or self.draws > trace.MOST_HELD_DRAWS:
            raise _Skipped(f"forward calls {func}")
        if operator.written:
            given = dict(zip(private.argument_names(func), args, strict=False)) | (kwargs or {})
            for target in map(given.get, operator.written):
                for tensor in target if isinstance(target, list | tuple) else [target]:
                    if (
                        tensor is not None
                        and not tensor.is_sparse
                        and private.storage_id(tensor.untyped_storage()) in self._constants
                    ):
                        raise _Skipped("forward writes to a parameter or a large buffer")
        widening = self._widening if operator.is_torchs else None
        if widening and operator.rounds:
            args = widening.copies(args)
        disturbs = self._disturbance and operator.rounds
        if disturbs and operator.normalises and _is_float(args[0]):  # Subtracting a large mean magnifies its rounding.
            args = (self._disturbed(args[0].clone()), *args[1:])
        result = (
            super().__torch_dispatch__(func, types, args, kwargs)
            if operator.is_random and self._holds_still
            else func(*args, **(kwargs or {}))
        )
        if widening and operator.looks_up:
            result = in_float32(result)
        if _is_float(first := result[0] if isinstance(result, tuple) and result else result):
            # What is left in 16 bits rounds alike however the batch is cut, but for ties, which a disturbance flips.
            if not (widening and is_narrow(first)):
                self._results.add((func, first.dtype, first.device))
            if self.memory is not None and type(first) is Tensor:
                self.memory.note(first)
            if disturbs:
                self._disturbed(first)
        return result

    def _disturbed(self, tensor: Tensor) -> Tensor:
        return tensor.mul_(pattern(tensor).mul_(self._disturbance).add_(1))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout is torch.strided
