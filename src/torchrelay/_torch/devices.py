"""The one place that reaches accelerators, through the interfaces that torch has for all kinds of them."""

import functools
import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private

CPU = torch.device("cpu")


def kind() -> str | None:
    """The type of accelerator that this torch is built for, such as "cuda" or "mps"."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else None


def visible() -> list[torch.device]:
    """The accelerators that this process may use. Asking does not start them."""
    name = kind()
    return [torch.device(name, index) for index in range(torch.get_device_module(name).device_count())] if name else []


def current(*, start: bool = False) -> torch.device:
    """This thread's accelerator, or the CPU if there is none or it has not been started."""
    if (name := kind()) is not None:
        module = torch.get_device_module(name)
        if module.is_available() if start or not hasattr(module, "is_initialized") else module.is_initialized():
            return torch.device(name, torch.accelerator.current_device_index())
    return CPU


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def require(device: torch.device, *, has_replicas: bool) -> None:
    """Refuse a device on which shards would not give one device's results."""
    if has_replicas and device.type not in ("cpu", "cuda"):
        raise TorchrelayError(
            f"The module is on {device}, but replicas run on the CPU or on CUDA only. Use devices=1, in one process."
        )
    if is_accelerator(device) and generator(device) is None:
        raise TorchrelayError(
            f"The module is on {device}, whose random generator torch does not expose, so a micro-batch could not be "
            "run again with the same dropout. Leave out micro_batch_size."
        )


def generator(device: torch.device) -> torch.Generator | None:
    """The default generator of an accelerator that has been started."""
    if device.type != kind():
        return None
    if device.type == "mps":
        return private.mps_generator()
    generators = getattr(torch.get_device_module(device), "default_generators", ())
    return generators[device.index] if generators else None


def select(device: torch.device) -> None:
    """Make `device` this thread's current one."""
    if is_accelerator(device):
        torch.accelerator.set_device_index(device)


def selected(device: torch.device) -> AbstractContextManager[Any]:
    return torch.accelerator.device_index(device.index) if is_accelerator(device) else nullcontext()


def stream(device: torch.device) -> torch.Stream | None:
    """This thread's stream on an accelerator."""
    return torch.accelerator.current_stream(device) if is_accelerator(device) else None


def synchronize(device: torch.device) -> None:
    if is_accelerator(device):
        torch.accelerator.synchronize(device)


def identity(device: torch.device) -> str:
    """A name for a GPU that is the same in every process, whichever GPUs that sees."""
    return str(torch.get_device_module(device).get_device_properties(device).uuid)


def autocast_kinds() -> tuple[str, ...]:
    name = kind()
    return ("cpu", name) if name and torch.amp.is_autocast_available(name) else ("cpu",)


def autocast_dtypes() -> dict[str, torch.dtype]:
    """By type of device, for those on which this thread has autocast enabled."""
    return {name: torch.get_autocast_dtype(name) for name in autocast_kinds() if torch.is_autocast_enabled(name)}


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs, and some of Intel's, have no float64."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return torch.float32
    return torch.float64


class Readback:
    """A tensor on its way to the host. The host waits once for all that are under way when it first needs one."""

    _numbers = itertools.count()
    _newest: ClassVar[dict[torch.Stream, tuple[int, torch.Event]]] = {}
    _arrived: ClassVar[dict[torch.Stream, int]] = {}

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor.detach().to("cpu", non_blocking=tensor.is_cuda)
        self._stream = stream(tensor.device) if tensor.is_cuda else None
        if self._stream is not None:
            self._number = next(self._numbers)
            self._newest[self._stream] = self._number, self._stream.record_event()

    def get(self) -> Tensor:
        if self._stream is not None and self._arrived.get(self._stream, -1) < self._number:
            number, event = self._newest[self._stream]
            if number < self._number:  # Another thread has overtaken this one.
                number, event = self._number, self._stream.record_event()
            event.synchronize()
            self._arrived[self._stream] = number
        return self._values
