"""A caller's up-to-date knowledge of its module: the tensors in it, and what `forward` does to its state."""

import time
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from torchrelay._errors import TorchrelayError, warn
from torchrelay._torch import private
from torchrelay.parallel.context import current, logger
from torchrelay.parallel.state.containers import Entries
from torchrelay.parallel.state.watch import ELSEWHERE, Inventory, Slot, Watch, is_simple

_SLOW_INVENTORIES, _SLOW_SECONDS = 20, 0.1


class ModuleTracker:
    watch: Watch
    tensors: list[Tensor]

    def __init__(self, module: Callable[[], nn.Module], take_inventory: Callable[[nn.Module], Inventory]) -> None:
        self.module = module
        self.inventory = Inventory()
        self.calls = 0
        self.written: set[Slot] = set()  # by forward, ever
        self.disputed: set[Slot] = set()  # buffers that shards write differently, which check="warn" allows
        self.outdated: str | None = "this is its first call"  # why the next call needs a new inventory
        self.edits: dict[str, Any] = {}  # what the user has changed, until the check takes note
        self._take_inventory = take_inventory
        self._stray: set[Slot] = set()
        self._marks: dict[Slot, Any] = {}
        self._pickled_at = self._slow_inventories = 0

    def refresh(self) -> dict[Slot, Any] | None:
        """Catch up with the module. Returns the slots to set in copies of it, or `None` if they must be made anew."""
        slots: dict[Slot, Any] = {}
        if hasattr(self, "watch"):
            changes = self.watch.changes()
            theirs = changes.slots.keys() - self.written
            self.edits |= {str(slot): changes.slots[slot] for slot in theirs if slot.name != "training"}
            for replaced, added, _ in (each for each in changes.elsewhere if isinstance(each, Entries)):
                self.edits |= {f"[{key}]": value for key, value in replaced.items() if isinstance(key, str)}
                self.edits.update(("a hook", value) for value in added.values() if callable(value))
            slots = changes.slots | {slot: self.watch.get(slot) for slot in self._stray}
            if changes.deep or self.watch.has_other_code():
                self.outdated, self.edits[""] = "a layer, hook, container or global that it uses has changed", None
            if odd := [slot for slot, value in slots.items() if not is_simple(value)]:
                self.outdated = f"{odd[0].describe()} holds another object"
        self._stray = set()
        if reason := self.outdated:
            self._start_over(reason)
        elif slots:
            self.watch.refresh()
        if reason or slots:
            self.tensors = list({id(t): t for t in self.watch.all_tensors.values()}.values())
        self._note_single_numbers()
        return None if reason else slots

    def trainable(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors + self.watch.gathered if tensor.requires_grad and tensor.is_leaf]

    def mode(self, grad: bool) -> Hashable:
        return grad, *(layer.training for layer in self.watch.layers.values())

    def record(self, written: set[Slot], *, restructured: bool) -> None:
        """Take in what the shards of a forward pass wrote, which the workers' copies must then be sent again."""
        self.written |= written - {ELSEWHERE}
        self._stray |= {slot for slot in written if slot.table and self.watch.has(slot)}
        if restructured:
            self.outdated = "forward changed more than the values of its attributes"

    def _note_single_numbers(self) -> None:
        """A tensor of one number is often a weight in a schedule, which the user changes in place."""
        numbers = {s: t for s, t in self.watch.single_numbers.items() if not (t.requires_grad or s in self.written)}
        marks = {s: repr(t.item()) if t.is_cpu else (id(t), private.versions([t])) for s, t in numbers.items()}
        self.edits |= {str(s): numbers[s].item() for s, mark in marks.items() if self._marks.get(s, mark) != mark}
        self._marks = marks

    def _start_over(self, reason: str) -> None:
        module, start = self.module(), time.perf_counter()
        logger.debug("Pickling %s, because %s.", type(module).__name__, reason)
        self.inventory = self._take_inventory(module)
        self.watch = Watch(module, self.inventory)
        self.inventory.objects.clear()  # They include the module itself.
        self.outdated = None
        slow = time.perf_counter() - start > _SLOW_SECONDS and self.calls == self._pickled_at + 1
        self._slow_inventories, self._pickled_at = self._slow_inventories + slow, self.calls
        if slow and self._slow_inventories == _SLOW_INVENTORIES:
            warn(
                f"The parallelized {type(module).__name__} is pickled again call after call, which is slow, "
                f"because {reason}. Keep logs and histories outside the module, and changing numbers in buffers."
            )


def refuse_outside_gradients(tensor: Tensor, what: str) -> None:
    """A gradient that enters one shard's graph from the side would cover that shard's rows only."""

    def check(gradient: Tensor | None) -> None:
        if current.shard is None and gradient is not None:
            raise TorchrelayError(
                f"A gradient reached {what}, inside a parallelized module, by a way other than its output. It would "
                "cover the first shard's rows only. Return the tensor from forward, and use that."
            )

    tensor.register_hook(check)
