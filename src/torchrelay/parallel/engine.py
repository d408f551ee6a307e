"""Decides, for each call of a parallelized module, where it runs."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules.lazy import LazyModuleMixin

from torchrelay import _os
from torchrelay._errors import TorchrelayError, warn
from torchrelay._torch import private, trees
from torchrelay._torch.attachment import ModuleRef
from torchrelay._torch.tensors import ALIGNMENT, is_dense
from torchrelay.parallel.batch import combine
from torchrelay.parallel.batch.plan import ShardPlan
from torchrelay.parallel.batch.split import Splitter
from torchrelay.parallel.context import current, logger, pass_lock
from torchrelay.parallel.driver import Driver, LocalDriver, Notices, Request
from torchrelay.parallel.options import Options
from torchrelay.parallel.replica.trace import HeldStill
from torchrelay.parallel.state.tracker import ModuleTracker
from torchrelay.parallel.state.watch import Inventory
from torchrelay.parallel.torchrun.driver import JobDriver
from torchrelay.parallel.torchrun.group import current_job, in_job
from torchrelay.parallel.torchrun.state import join_job
from torchrelay.parallel.workers import arena
from torchrelay.parallel.workers.driver import PoolDriver
from torchrelay.parallel.workers.serialize import take_inventory


class Engine:
    """Stands in for one module's `forward`."""

    def __init__(self, module: ModuleRef, options: Options) -> None:
        combine.check_rules(options.combine)
        self.options = options
        self.split = Splitter(module().forward, options.split)
        self.notices = Notices()
        self.job = current_job(options.timeout)
        self._module = module
        self._pauses = 0
        self._driver: Driver | None = None
        self._cores_used = 1
        self._lazy = any(isinstance(layer, LazyModuleMixin) for layer in module().modules())
        if self.job is not None:
            join_job(self.job, module(), self._device)
        few_gpus = options.devices == "auto" and torch.cuda.device_count() < 2 and not options.micro_batch_size
        self._is_single = self.job is None and (in_job() or options.devices == 1 or few_gpus)
        self._unused = None if self.is_bypassed() else _warn_if_trained(module())

    def pause(self) -> None:
        self._pauses += 1
        self._note_use()

    def resume(self) -> None:
        self._pauses -= 1

    def release(self) -> None:
        """Let go of all that refers to the module's tensors, here and in the workers."""
        self._driver = None
        self._note_use()

    def is_bypassed(self) -> bool:
        return self._pauses > 0 or (self._is_single and self.options.micro_batch_size is None)

    def run_plain(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], forward: Callable[..., Any] | None = None
    ) -> Any:
        output = (forward or self._module.plain_forward())(*args, **kwargs)
        if self._pauses or type(self.options.combine) is int:
            return output
        return combine.without_dropped(output, self.options.combine, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._note_use()
        forward = self._module.plain_forward()
        if current.shard is not None:
            return forward(*args, **kwargs)
        if reason := self._why_plain():
            logger.debug("Running %s on one device, because %s.", type(self._module()).__name__, reason)
            return self.run_plain(args, kwargs)
        if compiler := private.enclosing_compiler():
            forward = compiler(forward)
        devices = self._devices(args, kwargs)
        if len(devices) == 1 and self.job is None and self.options.micro_batch_size is None:
            logger.debug("Running %s on one device, %s.", type(self._module()).__name__, devices[0])
            return self.run_plain(args, kwargs, forward)
        with pass_lock:
            if self._driver is None or self._driver.devices != devices:
                self._driver = self._new_driver(devices)
            try:
                return self._driver(Request(args, kwargs, forward, compiler, self._saved_tensor_hooks()))
            except (RuntimeError, ValueError, IndexError) as error:
                if not isinstance(error, TorchrelayError | torch.OutOfMemoryError):
                    self.split.annotate(error)
                raise

    def _new_driver(self, devices: tuple[torch.device, ...]) -> Driver:
        has_workers = len(devices) > 1
        tracker = ModuleTracker(self._module, partial(_inventory, options=self.options, send=has_workers))
        if devices[0].type == "cpu":
            _os.keep_freed_memory()
        if self.job is not None:
            return JobDriver(tracker, self.options, self.split, self.notices, devices, self.job)
        return (PoolDriver if has_workers else LocalDriver)(tracker, self.options, self.split, self.notices, devices)

    def _devices(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.device, ...]:
        device, options = self._device((args, kwargs)), self.options
        if self._is_single or self.job is not None:
            return (device,)
        if options.micro_batch_size and options.devices == "auto" and device.type == "cpu":
            if self._cores_used < _os.core_count():
                shards = ShardPlan(self.split(args, kwargs).rows, 1, options.micro_batch_size).count
                self._cores_used = max(self._cores_used, min(shards, _os.core_count()))
            devices = (device,) * self._cores_used
        else:
            devices = options.devices_for(device)
        if len(devices) > 1 and (interceptor := _interceptor()):
            warn(
                f"A parallelized module runs on one device while {interceptor} is active, since the other replicas "
                "would not run it. Hooks that are registered on the layers themselves do run on every replica."
            )
            return (device,)
        return devices

    def _device(self, arguments: Any = None) -> torch.device:
        for tensor in chain(self._module().parameters(), self._module().buffers()):
            return tensor.device
        return next((t.device for t in trees.extract(arguments)[1] if not t.is_cpu), torch.device("cpu"))

    def _why_plain(self) -> str | None:
        """What in this call cannot be cut into shards, if anything. One device gives the same numbers."""
        if self._lazy:
            layers: list[Any] = [layer for layer in self._module().modules() if isinstance(layer, LazyModuleMixin)]
            self._lazy = any(layer.has_uninitialized_params() for layer in layers)
        if self._lazy:
            reason = "it has lazy layers to set up"
        elif private.is_transforming() or torch.compiler.is_exporting():
            reason = "it is being traced, exported or transformed"
        elif torch.utils.data.get_worker_info():
            reason = "this is a data loader's worker"
        else:
            return None
        if self.options.sharded and self.job is not None:
            raise TorchrelayError(
                f"A module with sharded=True cannot run on one device, as it must because {reason}: this rank has only "
                "some of the rows. Make this call inside `with torchrelay.local(module):`."
            )
        return reason

    def _saved_tensor_hooks(self) -> private.SavedTensorHooks | None:
        hooks = private.saved_tensor_hooks()
        if hooks is None or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
            return hooks
        if self.options.micro_batch_size is None or self.options.recompute is False:
            self.notices.once(
                "torch.utils.checkpoint around a parallelized module saves none of the module's activations. Pass "
                "micro_batch_size to parallelize and call it on the whole batch, or put the checkpoint inside it."
            )
        return None

    def _note_use(self) -> None:
        if self._unused is not None:
            self._unused[1].remove()
            self._unused = None


def _inventory(module: torch.nn.Module, options: Options, *, send: bool) -> Inventory:
    inventory = take_inventory(module, options.combine, send=send)
    if options.micro_batch_size:
        # Weights that are mapped from a file are not aligned as a worker's are, and matrix products round by that.
        storages = (tensor.untyped_storage() for tensor in inventory.tensors)
        arena.share(list({private.storage_id(s): s for s in storages if s.data_ptr() % ALIGNMENT}.values()))
    return inventory


def _interceptor() -> str | None:
    """What steps into every layer or operation of this process, if anything does, and so may change their results."""
    if private.has_global_module_hooks():
        return "a global module hook"
    return next((type(mode).__name__ for mode in private.active_modes() if not isinstance(mode, HeldStill)), None)


def _warn_if_trained(module: torch.nn.Module) -> tuple[Any, Any] | None:
    """Hook a parameter's `AccumulateGrad`, which unlike the parameter's own hooks no copy or pickle carries along."""
    name, given = type(module).__name__, False

    def notice(_: tuple[Tensor, ...]) -> None:
        nonlocal given
        if not given and current.shard is None:
            given = True
            warn(
                f"The parallelized {name} is being trained on one device, because its forward has never been called: "
                "something calls its layers directly. Parallelize the layers that are called."
            )

    for parameter in module.parameters():
        if parameter.requires_grad and parameter.is_leaf and is_dense(parameter):
            with torch.inference_mode(False), torch.enable_grad():
                node = get_gradient_edge(parameter).node
            return node, node.register_prehook(notice)
    return None
