"""Decides, for each call of a parallelized module, where it runs."""

import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._torch import trees
from torchrelay.parallel import combine as combining
from torchrelay.parallel.context import current
from torchrelay.parallel.cores import keep_freed_memory
from torchrelay.parallel.job import current_job, in_job
from torchrelay.parallel.job_driver import JobDriver
from torchrelay.parallel.job_state import adopt_weights
from torchrelay.parallel.pool_driver import PoolDriver
from torchrelay.parallel.split import Splitter
from torchrelay.parallel.survey import Survey
from torchrelay.parallel.tracing import HeldStill

Devices = int | str | Sequence[int | str | torch.device]


class Engine:
    """Stands in for one module's `forward`."""

    def __init__(self, module: nn.Module, devices: Devices, split: Any, combine: Any, sharded: bool) -> None:
        combining.check_rules(combine)
        self.sharded = sharded
        self.pauses = 0  # how many `local` blocks it is in
        self._module = module
        self._own_forward = vars(module).get("forward")
        self._devices = _parse(devices)
        self._split = Splitter(module.forward, split)
        self._combine = combine
        self._driver: PoolDriver | JobDriver | None = None
        self._lazy = [layer for layer in module.modules() if isinstance(layer, LazyModuleMixin)]
        self.job = current_job()
        if self.job is not None:
            home = self._home(None)
            if home.type == "cuda" and self.job.own_gpu not in (None, home):
                module.to(self.job.own_gpu)  # Every rank's `.to("cuda")` meant the first GPU until now.
            adopt_weights(self.job, module, self._home(None))
        elif in_job() or (self._devices == "auto" and torch.cuda.device_count() < 2):
            self._devices = 1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.pauses or current.link is not None:
            return self._forward(*args, **kwargs)
        if self._devices == 1 and self.job is None:
            return self._run_alone(args, kwargs)
        home = self._home((args, kwargs))
        devices = (home,) if self.job else _resolve(self._devices, home)
        if (len(devices) == 1 and self.job is None) or self._must_run_alone():
            return self._run_alone(args, kwargs)
        if self._driver is None or self._driver.devices != devices:
            if home.type == "cpu":
                keep_freed_memory()
            survey = Survey(self._module, self._combine, must_pickle=self.job is None)
            if self.job is None:
                self._driver = PoolDriver(survey, self._forward, self._split, devices)
            else:
                self._driver = JobDriver(survey, self._forward, self._split, self.job, home, self.sharded)
        return self._driver(args, kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._own_forward is not None:
            return self._own_forward(*args, **kwargs)
        return type(self._module).forward(self._module, *args, **kwargs)  # looked up anew, as the workers do

    def _run_alone(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = self._forward(*args, **kwargs)
        return output if type(self._combine) is int else combining.without_dropped(output, self._combine)

    def _must_run_alone(self) -> bool:
        """Whether this call involves something that cannot leave the process. One device gives the same numbers."""
        self._lazy = [
            lazy for lazy in self._lazy if isinstance(lazy, LazyModuleMixin) and lazy.has_uninitialized_params()
        ]
        alone = bool(
            self._lazy
            or torch._C._get_tracing_state()
            or torch.compiler.is_exporting()
            or torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
            or torch.utils.data.get_worker_info()
        )
        if alone and self.sharded and self.job is not None:
            raise TorchrelayError(
                "A module with sharded=True cannot set up lazy layers, be traced or run under torch.func, since this "
                "rank has only some of the rows. Make this call inside `with torchrelay.local(module):`."
            )
        if not alone and self.job is None and (interceptor := _interceptor()):
            warnings.warn(
                f"A parallelized module runs on one device while {interceptor} is active, since the other replicas "
                "would not run it. Hooks that are registered on the layers themselves do run on every replica.",
                stacklevel=1,
            )
            return True
        return alone

    def _home(self, arguments: Any) -> torch.device:
        for tensor in chain(self._module.parameters(), self._module.buffers()):
            return tensor.device
        return next((t.device for t in trees.extract(arguments)[1] if not t.is_cpu), torch.device("cpu"))


def _interceptor() -> str | None:
    """What steps into every layer or operation of this process, if anything does, and so may change their results."""
    if nn.modules.module._has_any_global_hook():
        return "a global module hook"
    modes = *torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()
    return next((type(mode).__name__ for mode in modes if not isinstance(mode, DeviceContext | HeldStill)), None)


def _parse(devices: Devices) -> int | str | list[torch.device]:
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


def _resolve(wanted: int | str | list[torch.device], home: torch.device) -> tuple[torch.device, ...]:
    """A device for each replica, the module's own first."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())] if home.type == "cuda" else []
    if isinstance(wanted, list):
        if home not in wanted:
            raise TorchrelayError(
                f"The module is on {home}, which is not among its devices ({', '.join(map(str, wanted))}). "
                f"Move it first: module.to('{wanted[0]}')."
            )
        devices = [home, *wanted]
        del devices[1 + wanted.index(home)]
    elif gpus:
        devices = [home, *(gpu for gpu in gpus if gpu != home)][: None if isinstance(wanted, str) else wanted]
    else:
        devices = [home] * (1 if isinstance(wanted, str) else wanted)
    if gpus and (not set(devices) <= set(gpus) or (isinstance(wanted, int) and wanted > len(gpus))):
        raise TorchrelayError(
            f"devices={wanted!r} asks for more than the {len(gpus)} visible GPUs. Use devices='auto'."
        )
    if len(devices) > 1 and home.type not in ("cpu", "cuda"):
        raise TorchrelayError(f"The module is on {home}, but replicas run on the CPU or on CUDA only. Use devices=1.")
    return tuple(devices)
