"""A worker's copy of a module, which a `Mirror` in the caller keeps up to date."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay.parallel import memory, patches, pickling
from torchrelay.parallel.ambient import Binding
from torchrelay.parallel.mirror import Layout, TensorEntry, Update, as_bytes, marks
from torchrelay.parallel.watch import Watch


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
        self._layout = Layout({}, {})
        self._storages: dict[int, Tensor] = {}
        self._tensors: dict[int, Tensor] = {}
        self._marks: list[Any] = []

    def apply(self, update: Update, contents: list[Any], arenas: dict[int, memory.Arena]) -> None:
        self._note_changed(update.changed)
        if update.layout is not None or marks(list(self._tensors.values())) != self._marks:
            self._bind(update.layout or self._layout, arenas)
        if contents:
            own = [self._storages[key] for key, entry in self._layout.storages.items() if entry.home is None]
            torch._foreach_copy_(own, contents)
        if update.snapshot is not None:
            opened = pickling.open_snapshot(update.snapshot, self._tensors)
            self.module, self.rules, self._settings, self._patches, objects = opened
            self.watch = Watch(self.module, objects)
        elif update.slots:
            for slot, (is_tensor, value) in update.slots.items():
                self.watch.put(slot, self._tensors[value] if is_tensor else value)
            self.watch.refresh()
        self._surround()

    def resume(self, changed: list[int]) -> None:
        """Before a backward pass, in which activation checkpointing runs the module's code again."""
        self._note_changed(changed)
        if Copy._in_force is not self._settings:
            self._surround()

    def _surround(self) -> None:
        patches.enforce(self._patches)
        for owner, name, value in self._settings:
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)
        Copy._in_force = self._settings

    def _note_changed(self, keys: list[int]) -> None:
        if keys:
            torch.autograd.graph.increment_version([self._tensors[key] for key in keys])

    def _bind(self, layout: Layout, arenas: dict[int, memory.Arena]) -> None:
        storages = {}
        for key, entry in layout.storages.items():
            if self._layout.storages.get(key) == entry and self._storages[key].untyped_storage().nbytes() == entry.size:
                storages[key] = self._storages[key]
            elif entry.home is not None:
                storages[key] = as_bytes(arenas[entry.home[0]].storage(entry.home[1], entry.size))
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
        if entry.computed and not tensor._backward_hooks:
            tensor.register_hook(_refuse_computed)
        return tensor
