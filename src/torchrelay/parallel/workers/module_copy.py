"""A worker's copy of a module, which a `Mirror` in the caller keeps up to date."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private
from torchrelay.parallel.state.watch import Watch
from torchrelay.parallel.workers import patches, serialize
from torchrelay.parallel.workers.arena import Arena
from torchrelay.parallel.workers.dependencies import Binding
from torchrelay.parallel.workers.mirror import CopyLayout, TensorEntry, Update, as_bytes, marks


def _refuse_computed(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise TorchrelayError(
            "forward uses a tensor that was computed from trainable ones before the call, and is kept in a container, "
            "a closure or a global, so its gradient has no way back. Pass it as an argument."
        )


class Copy:
    module: nn.Module
    rules: Any
    watch: Watch
    _in_force: ClassVar[list[Binding]] = []  # the settings of the copy that ran last

    def __init__(self, device: torch.device) -> None:
        self.trainable: list[Tensor] = []
        self._settings: list[Binding] = []
        self._patches: list[Binding] = []
        self._device = device
        self._layout = CopyLayout({}, {})
        self._storages: dict[int, Tensor] = {}
        self._tensors: dict[int, Tensor] = {}
        self._marks: list[Any] = []

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._tensors.values())

    def make_room(self, update: Update, arenas: dict[int, Arena]) -> list[Tensor]:
        """Lay the tensors out as the caller has them. Returns the storages whose contents it is about to send."""
        self._note_changed(update.changed)
        if update.layout is not None or marks(self.tensors) != self._marks:
            self._bind(update.layout or self._layout, arenas)
        return [self._storages[key] for key in update.sent]

    def apply(self, update: Update) -> None:
        if update.pickled is not None:
            opened = serialize.open_inventory(update.pickled, self._tensors)
            self.module, self.rules, self._settings, self._patches, inventory = opened
            self._put_globals_in_force()
            self.watch = Watch(self.module, inventory)
        elif update.slots:
            for slot, (is_tensor, value) in update.slots.items():
                self.watch.put(slot, self._tensors[value] if is_tensor else value)
            self.watch.refresh()
        self._put_globals_in_force()

    def resume(self, changed: list[int]) -> None:
        """Before a backward pass, in which activation checkpointing runs the module's code again."""
        self._note_changed(changed)
        if Copy._in_force is not self._settings:
            self._put_globals_in_force()

    def _put_globals_in_force(self) -> None:
        patches.enforce(self._patches)
        for owner, name, value in self._settings:
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)
        Copy._in_force = self._settings

    def _note_changed(self, keys: list[int]) -> None:
        if keys:
            torch.autograd.graph.increment_version([self._tensors[key] for key in keys])

    def _bind(self, layout: CopyLayout, arenas: dict[int, Arena]) -> None:
        storages = {}
        for key, entry in layout.storages.items():
            if self._layout.storages.get(key) == entry and self._storages[key].untyped_storage().nbytes() == entry.size:
                storages[key] = self._storages[key]
            elif entry.arena_location is not None:
                storages[key] = as_bytes(arenas[entry.arena_location[0]].storage(entry.arena_location[1], entry.size))
            else:
                storages[key] = torch.empty(
                    entry.size, dtype=torch.uint8, device="cpu" if entry.on_cpu else self._device
                )
        self._tensors = {
            key: self._tensor(key, entry, storages[entry.storage]) for key, entry in layout.tensors.items()
        }
        self._layout, self._storages = layout, storages
        self._marks = marks(list(self._tensors.values()))
        self.trainable = [self._tensors[k] for k, e in layout.tensors.items() if e.requires_grad and not e.computed]

    def _tensor(self, key: int, entry: TensorEntry, flat: Tensor) -> Tensor:
        data = torch.empty(0, dtype=entry.dtype, device=flat.device)
        data.set_(flat.untyped_storage(), entry.offset, entry.shape, entry.strides)
        tensor = self._tensors.get(key)
        if tensor is None:
            tensor = nn.Parameter(data, requires_grad=False) if entry.is_parameter else data
        else:
            tensor.detach_() if not tensor.is_leaf else tensor.requires_grad_(False)
            tensor.data = data
        tensor.requires_grad_(entry.requires_grad)
        if entry.computed and not private.gradient_hook_tables([tensor]):
            tensor.register_hook(_refuse_computed)
        return tensor
