"""What a call does if it cannot simply be cut into shards. It takes the first of these steps that works:

1. It is cut by other `split` rules, guessed from the arguments' shapes.
2. The module's own `forward` runs once, in the caller, on the whole batch, and the layers that it calls are
   parallelized in its place. Each goes down this ladder by itself, so only those that mix samples reach step 3.
3. A layer with no layers inside it runs on one device.

Whatever runs in the caller is ordinary PyTorch, so its state, hooks and random draws are one device's.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from torchrelay._errors import UsageError
from torchrelay._torch import attachment, private
from torchrelay.parallel.batch.plan import ShardPlan
from torchrelay.parallel.batch.split import Batch
from torchrelay.parallel.check.verdict import SamplesMix, describe_layer
from torchrelay.parallel.context import CannotCut, logger
from torchrelay.parallel.driver import Notices


def form_of(module: nn.Module, plan: ShardPlan, batch: Batch | None) -> str:
    """What two calls must share for a finding on one to hold for the other. A shard of one row is often special."""
    layout = [
        (path, rule, value.dim() if isinstance(value, Tensor) else value if type(value) is bool else None)
        for path, value, rule in (batch.leaves if batch else ())
        if value is not None
    ]
    return repr((module.training, plan.count > 1, plan.sizes[-1] > 1, layout))


class Repairs:
    """What the engine of a parallelized module shares with the engines that it gives to the module's layers."""

    def __init__(self, module: nn.Module, whole_batch: Collection[Any]) -> None:
        self.refuted = attachment.repairs_of(module)  # the forms of call that cannot be cut, by the layer's name
        self.failures: dict[str, CannotCut] = {}  # by the layer's name, until the user has been told
        self.plan: ShardPlan | None = None  # the module's, while its own forward runs on the whole batch
        self.is_announced = False
        self._named = {key for entry in whole_batch for key in _layers_named(module, entry)}
        self._layers: list[weakref.ref[nn.Module]] = []  # that have been given engines

    def holds_named_layer(self, module: nn.Module) -> bool:
        return bool(self._named) and any(id(layer) in self._named for layer in module.modules())

    @contextmanager
    def opened(
        self, module: nn.Module, plan: ShardPlan, attach: Callable[[nn.Module, Any, str], Any]
    ) -> Iterator[None]:
        """Around the module's own `forward`. `attach(layer, the engine around it, its name)` gives a layer an engine.

        The engines stay afterwards, since activation checkpointing calls the layers again from backward.
        """
        if id(module) not in self._named:
            self._attach_inside(module, attachment.engine_of(module), "", attach)
        before, self.plan = self.plan, plan
        try:
            yield
        finally:
            self.plan = before

    def release(self) -> None:
        """Make the layers plain again."""
        while self._layers:
            layer = self._layers.pop()()
            if layer is not None and getattr(attachment.engine_of(layer), "repairs", None) is self:
                attachment.retire(layer)

    def announce(self, module: nn.Module, notices: Notices) -> None:
        """Say once which of the layers that have just been given the whole batch is to blame for it."""
        failures, self.failures = self.failures, {}
        for name, failure in failures.items():
            logger.debug("%s gets the whole batch. %s", name or type(module).__name__, failure)
        mixing = [name for name, failure in failures.items() if isinstance(failure, SamplesMix)]
        innermost = [name for name in mixing if not any(_is_inside(other, name) for other in mixing)]
        if names := innermost or [name for name in failures if not name]:
            layers, self.is_announced = dict(module.named_modules()), True
            where = describe_layer(layers, names[0]) + (f", like {len(names) - 1} more," if len(names) > 1 else "")
            rest = " The other layers still run on every replica." if len(layers) > 1 else ""
            notices.once(
                f"In the parallelized {type(module).__name__}, {where} gets the whole batch on one device. That gives "
                f"the right results, but costs time and memory.{rest} The reason: {failures[names[0]]}",
                key=("whole batch", names[0]),
            )

    def _attach_inside(self, module: nn.Module, around: Any, prefix: str, attach: Callable[..., Any]) -> None:
        for name, layer in module.named_children():
            if id(layer) in self._named or isinstance(layer, ParametrizationList | torch.jit.ScriptModule):
                continue
            engine = attachment.engine_of(layer)
            if engine is None and _is_worth_spreading(layer):
                engine = attach(layer, around, prefix + name)
                self._layers.append(weakref.ref(layer))
            if engine is None or engine.repairs is self:  # One that the user has parallelized looks after its own.
                self._attach_inside(layer, engine or around, f"{prefix}{name}.", attach)


def _layers_named(module: nn.Module, entry: str | type) -> list[int]:
    layers = module.named_modules(remove_duplicate=False)
    found = [
        id(layer) for name, layer in layers if (name == entry if isinstance(entry, str) else isinstance(layer, entry))
    ]
    if not found:
        children = ", ".join(name for name, _ in module.named_children()) or "none"
        raise UsageError(
            f"whole_batch names {entry!r}, but {type(module).__name__} has no such layer. Its children are: {children}."
        )
    return found


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(outer + "."))


def _is_worth_spreading(layer: nn.Module) -> bool:
    """A container has no `forward`, and a stock layer with no weights does less work than moving its rows would."""
    if type(layer).forward is nn.Module.forward and "forward" not in vars(layer):
        return False
    is_stock = type(layer).__module__.startswith("torch.nn.") and not isinstance(layer, private.BatchNorm)
    return not is_stock or bool(private.child_table(layer)) or next(layer.parameters(), None) is not None
