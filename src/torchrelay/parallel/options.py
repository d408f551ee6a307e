"""The options of `parallelize`, checked once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from torchrelay._arguments import whole_number
from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._torch.devices import visible

Devices = int | str | Sequence[int | str | torch.device]
CheckPolicy = Literal["auto", "warn", "error", False]


@dataclass(frozen=True, kw_only=True)
class Options:
    devices: Devices
    split: Any
    combine: Any
    sharded: bool
    micro_batch_size: int | None
    recompute: bool | None
    sync_batch_norm: bool
    check: CheckPolicy
    whole_batch: Any
    methods: Any
    timeout: float | None
    is_layer: bool = False  # The engine itself has parallelized this layer, of a module that gets the whole batch.

    @property
    def may_guess(self) -> bool:
        """Whether missing `split` and `combine` rules are guessed, which only the check makes safe."""
        return self.check == "auto" or self.is_layer

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", _parsed(self.devices))
        if (size := self.micro_batch_size) is not None:
            object.__setattr__(self, "micro_batch_size", whole_number("micro_batch_size", size, least=1))
        if not isinstance(self.recompute, bool | None):
            raise UsageError(f"recompute={self.recompute!r} is not True, False or None.")
        if self.recompute and size is None:
            raise UsageError("recompute=True runs one micro-batch at a time, so it needs a micro_batch_size.")
        if not isinstance(self.sync_batch_norm, bool):
            raise UsageError(f"sync_batch_norm={self.sync_batch_norm!r} is not True or False.")
        if self.check is not False and self.check not in ("auto", "warn", "error"):
            raise UsageError(f"check={self.check!r} is not 'auto', 'warn', 'error' or False.")
        layers = (
            self.whole_batch if isinstance(self.whole_batch, list | tuple | set | frozenset) else [self.whole_batch]
        )
        if not all(isinstance(x, str) or (isinstance(x, type) and issubclass(x, torch.nn.Module)) for x in layers):
            raise UsageError(f"whole_batch={self.whole_batch!r} is not a list of layers' names or classes.")
        object.__setattr__(self, "whole_batch", tuple(layers))
        names = [self.methods] if isinstance(self.methods, str) else self.methods
        if not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
            raise UsageError(f"methods={self.methods!r} is not a list of methods' names.")
        object.__setattr__(self, "methods", dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, 0))
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise UsageError(f"timeout={self.timeout!r} is not a positive number of seconds, or None.")

    def devices_for(self, module_device: torch.device) -> tuple[torch.device, ...]:
        """A device for each replica, the module's own first."""
        wanted: Any = self.devices
        gpus = visible() if module_device.type == "cuda" else []
        count = len(gpus)
        if isinstance(wanted, list):
            if module_device not in wanted:
                raise TorchrelayError(
                    f"The module is on {module_device}, which is not among its devices "
                    f"({', '.join(map(str, wanted))}). Move it first: module.to('{wanted[0]}')."
                )
            devices = [module_device, *wanted]
            del devices[1 + wanted.index(module_device)]
        elif gpus:
            devices = [module_device, *(gpu for gpu in gpus if gpu != module_device)]
            devices = devices if wanted == "auto" else devices[:wanted]
        else:
            devices = [module_device] * (1 if wanted == "auto" else wanted)
        if gpus and (not set(devices) <= set(gpus) or (isinstance(wanted, int) and wanted > count)):
            raise TorchrelayError(
                f"devices={wanted!r} asks for more than the {count} visible GPUs. Use devices='auto'."
            )
        return tuple(devices)


def _parsed(devices: Devices) -> Devices:
    if devices == "auto" or (type(devices) is int and devices > 0):
        return devices
    if isinstance(devices, list | tuple | range) and devices:
        try:
            parsed = [torch.device("cuda", item) if isinstance(item, int) else torch.device(item) for item in devices]
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"devices={devices!r} has an entry that is not a device: {error}") from None
        if len({device.type for device in parsed}) == 1:
            return [torch.device("cpu") if d.type == "cpu" else torch.device(d.type, d.index or 0) for d in parsed]
    raise UsageError(f"devices={devices!r} is not 'auto', a count of 1 or more, or a list of devices of one kind.")
