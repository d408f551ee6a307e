"""A caller's up-to-date knowledge of its module: the tensors in it, and what `forward` does to its state."""

import warnings
from typing import Any

from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay.parallel.context import current
from torchrelay.parallel.pickling import take_snapshot
from torchrelay.parallel.watch import ELSEWHERE, Changes, Slot, Watch, is_simple, tensors_in

_AUDIT_EVERY = 100


class Survey:
    watch: Watch
    tensors: list[Tensor]

    def __init__(self, module: nn.Module, combine: Any, *, must_pickle: bool) -> None:
        self.module = module
        self.combine = combine
        self.snapshot = b""
        self.written: set[Slot] = set()  # by forward, ever
        self.disputed: set[Slot] = set()  # written differently by different replicas
        self._warned: set[Slot] = set()
        self._must_pickle = must_pickle
        self.outdated = True
        self._stray: set[Slot] = set()
        self._pickled: list[Tensor] = []
        self._modes: set[Any] = set()
        self._calls = 0

    def refresh(self) -> dict[Slot, Any] | None:
        """Catch up with the module. Returns the slots to set in the copies, or `None` if they need the new snapshot."""
        slots = None
        if not self.outdated and not (changes := self.watch.changes()).deep:
            slots = changes.slots | {slot: self.watch.get(slot) for slot in self._stray}
        self._stray = set()
        if slots is None or not all(map(is_simple, slots.values())):
            self._start_over()
            slots = None
        elif slots:
            self.watch.refresh()
        else:
            return slots
        self.tensors = list({id(t): t for t in [*self.watch.tensors.values(), *self._pickled]}.values())
        return slots

    def trainable(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.requires_grad and tensor.is_leaf]

    def mode(self, grad: bool) -> Any:
        return grad, *(layer.training for layer in self.watch.layers.values())

    def is_new(self, mode: Any) -> bool:
        return mode not in self._modes

    def wants_audit(self, mode: Any) -> bool:
        """Whether this call should look for writes in place, which takes reading every tensor twice."""
        return self.is_new(mode) or self._calls % _AUDIT_EVERY == 0

    def record(self, mode: Any, own: Changes, writes: list[dict[Slot, Any]], *, copies_changed: bool) -> None:
        """Take in what a forward pass wrote: here, and on each replica that had rows (as fingerprints, by slot)."""
        self._modes.add(mode)
        self._calls += 1
        self.outdated |= copies_changed
        for slot in set().union(*writes):
            if slot != ELSEWHERE:
                self.written.add(slot)
                self._stray.add(slot)
            marks = {write.get(slot, "unwritten") for write in writes}
            if slot not in self._warned and len(marks - {None}) > 1:
                self._warned.add(slot)
                self.disputed |= {slot} - {ELSEWHERE}
                warnings.warn(
                    f"The replicas wrote different values to {slot.describe()} in forward. The module keeps the first "
                    "replica's, which covers only its rows. Return the value from forward to get the whole batch's.",
                    stacklevel=2,
                )
        for slot, value in [*own.slots.items(), (ELSEWHERE, own.arrivals)]:
            for tensor in tensors_in(value):
                if tensor.grad_fn is not None:
                    refuse_outside_gradients(tensor, slot.describe())

    def _start_over(self) -> None:
        self.outdated = True
        try:
            snapshot = take_snapshot(self.module, self.combine)
        except TorchrelayError:
            if self._must_pickle:
                raise
            self._pickled, self.watch = [], Watch(self.module, [])
        else:
            self.snapshot, self._pickled = snapshot.data, snapshot.tensors
            self.watch = Watch(self.module, snapshot.objects, snapshot.code, snapshot.bindings)
        self.outdated = False


def refuse_outside_gradients(tensor: Tensor, what: str) -> None:
    """A gradient that enters one replica's graph from the side would cover that replica's rows only."""

    def check(gradient: Tensor | None) -> None:
        if current.link is None and gradient is not None:
            raise TorchrelayError(
                f"A gradient reached {what}, inside a parallelized module, by a way other than its output. It would "
                "cover the first replica's rows only. Return the tensor from forward, and use that."
            )

    tensor.register_hook(check)
