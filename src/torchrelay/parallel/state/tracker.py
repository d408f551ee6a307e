"""A caller's up-to-date knowledge of its module: the tensors in it, and what `forward` does to its state."""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError, warn
from torchrelay._torch import trees
from torchrelay.parallel.context import current, logger
from torchrelay.parallel.state.watch import ATTRIBUTES, ELSEWHERE, Changes, Inventory, Slot, Watch, is_simple

_AUDIT_EVERY = 100
_SLOW_INVENTORIES, _SLOW_SECONDS = 20, 0.1


class ModuleTracker:
    watch: Watch
    tensors: list[Tensor]

    def __init__(self, module: Callable[[], nn.Module], take_inventory: Callable[[nn.Module], Inventory]) -> None:
        self.module = module
        self.inventory = Inventory()
        self.written: set[Slot] = set()  # by forward, ever
        self.disputed: set[Slot] = set()  # written differently by different shards
        self.outdated: str | None = "this is its first call"  # why the next call needs a new inventory
        self._take_inventory = take_inventory
        self._row_state: dict[Slot, list[torch.Size]] = {}
        self._warned: set[Slot] = set()
        self._stray: set[Slot] = set()
        self._structure: list[tuple[str, type]] = []
        self._modes: set[Hashable] = set()
        self._checkable_calls: Counter[Hashable] = Counter()
        self._calls = self._pickled_at = self._slow_inventories = 0

    def refresh(self) -> dict[Slot, Any] | None:
        """Catch up with the module. Returns the slots to set in copies of it, or `None` if they must be made anew."""
        slots: dict[Slot, Any] = {}
        if not self.outdated:
            changes = self.watch.changes()
            slots = changes.slots | {slot: self.watch.get(slot) for slot in self._stray}
            if odd := [slot for slot, value in slots.items() if not is_simple(value)]:
                self.outdated = f"{odd[0].describe()} holds another object"
            elif changes.deep:
                self.outdated = "a layer, hook, container or global that it uses has changed"
        self._stray = set()
        if reason := self.outdated:
            self._start_over(reason)
        elif slots:
            self.watch.refresh()
        if reason or slots:
            self.tensors = list({id(t): t for t in [*self.watch.tensors.values(), *self.inventory.tensors]}.values())
        return None if reason else slots

    def trainable(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.requires_grad and tensor.is_leaf]

    def mode(self, grad: bool) -> Hashable:
        return grad, *(layer.training for layer in self.watch.layers.values())

    def is_new(self, mode: Hashable) -> bool:
        return mode not in self._modes

    def wants_audit(self, mode: Hashable) -> bool:
        """Whether this call should look for writes in place, which takes reading every tensor twice."""
        return self.is_new(mode) or self._calls % _AUDIT_EVERY == 0

    def count_checkable_call(self, mode: Hashable) -> int:
        self._checkable_calls[mode] += 1
        return self._checkable_calls[mode]

    def restart_checks(self) -> None:
        self._checkable_calls.clear()

    def row_state(self) -> frozenset[Slot]:
        """The attributes that still hold what the first shard left there for each of its own rows."""
        return frozenset(slot for slot, shapes in self._row_state.items() if _shapes(self.watch.get(slot)) == shapes)

    def record(self, mode: Hashable, own: Changes, writes: list[dict[Slot, Any]], rows: int) -> None:
        """Take in what a forward pass wrote: in the first shard here, of `rows`, and in each shard, as fingerprints."""
        self._modes.add(mode)
        self._calls += 1
        for slot in set().union(*writes):
            if slot != ELSEWHERE:
                self.written.add(slot)
                self._stray.add(slot)
            if len({write.get(slot, "unwritten") for write in writes} - {None}) > 1:
                self._dispute(slot, own.slots.get(slot), rows)
            else:
                self._row_state.pop(slot, None)
        for slot, value in [*own.slots.items(), (ELSEWHERE, own.arrivals)]:
            for tensor in trees.tensors_in(value):
                if tensor.grad_fn is not None:
                    refuse_outside_gradients(tensor, slot.describe())

    def _dispute(self, slot: Slot, value: Any, rows: int) -> None:
        shapes = _shapes(value)
        if slot.table == ATTRIBUTES and shapes and all(len(shape) > 1 and rows in shape[:2] for shape in shapes):
            self._row_state[slot] = shapes
        if slot not in self._warned:
            self._warned.add(slot)
            self.disputed |= {slot} - {ELSEWHERE}
            warn(
                f"The replicas wrote different values to {slot.describe()} in forward. The module keeps the first "
                "shard's, which covers only its rows. To get the whole batch's, return the value from forward, or "
                "compute it with torchrelay.all_sum. If the first batch sets it, make that call inside "
                "`with torchrelay.local(module):`."
            )

    def _start_over(self, reason: str) -> None:
        module, start = self.module(), time.perf_counter()
        logger.debug("Pickling %s, because %s.", type(module).__name__, reason)
        self.inventory = self._take_inventory(module)
        self.watch = Watch(module, self.inventory)
        self.inventory.objects.clear()  # They include the module itself.
        self.outdated = None
        structure: list[tuple[str, type]] = [(name, type(layer)) for name, layer in self.watch.layers.items()]
        if structure != self._structure:
            self._structure = structure
            self.restart_checks()
        slow = time.perf_counter() - start > _SLOW_SECONDS and self._calls == self._pickled_at + 1
        self._slow_inventories, self._pickled_at = self._slow_inventories + slow, self._calls
        if slow and self._slow_inventories == _SLOW_INVENTORIES:
            warn(
                f"The parallelized {type(module).__name__} is pickled again call after call, which is slow, "
                f"because {reason}. Keep logs and histories outside the module, and changing numbers in buffers."
            )


def _shapes(value: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in trees.tensors_in(value)]


def refuse_outside_gradients(tensor: Tensor, what: str) -> None:
    """A gradient that enters one shard's graph from the side would cover that shard's rows only."""

    def check(gradient: Tensor | None) -> None:
        if current.shard is None and gradient is not None:
            raise TorchrelayError(
                f"A gradient reached {what}, inside a parallelized module, by a way other than its output. It would "
                "cover the first shard's rows only. Return the tensor from forward, and use that."
            )

    tensor.register_hook(check)
