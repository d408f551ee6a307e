"""Keeps the workers' copies of a module equal to the caller's.

Whole storages are mirrored, so tensors that overlap in the caller overlap in the copies. A storage is either copied on
every call or shared. Only parameters are shared, and only after a trial call in each mode has shown that `forward`
leaves them alone: replicas that wrote to shared memory would each apply the write, and race.
"""

import itertools
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from torchrelay._errors import TorchrelayError
from torchrelay.parallel import memory, pickling
from torchrelay.parallel.survey import Survey
from torchrelay.parallel.watch import Slot, Watch

keys = itertools.count()  # for everything that workers keep for the caller


class StorageEntry(NamedTuple):
    size: int
    on_cpu: bool
    home: tuple[int, int] | None  # its arena's key and its offset there, if it is shared


class TensorEntry(NamedTuple):
    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    computed: bool
    is_parameter: bool


class Layout(NamedTuple):
    storages: dict[int, StorageEntry]
    tensors: dict[int, TensorEntry]


class Update(NamedTuple):
    """What a copy needs before a call, beside the contents of the storages that are not shared."""

    snapshot: bytes | None
    slots: dict[Slot, tuple[bool, Any]]  # whether the value is a tensor's key, and the value
    layout: Layout | None
    changed: list[int]


def marks(tensors: list[Tensor]) -> list[Any]:
    """Changes with `p.data = ...`, `.to()`, `requires_grad_()` and the like."""
    return [(t.data_ptr(), t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors]


def as_bytes(storage: UntypedStorage) -> Tensor:
    """With a version counter of its own: copying into it does not look to autograd like a change in place."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _versions(tensors: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


class Mirror:
    """The caller's side. It holds on to all that the workers know by `id`, so that no id is reused meanwhile."""

    def __init__(self, survey: Survey, *, can_share: bool) -> None:
        self.key = next(keys)
        self.contents: list[Tensor] = []  # to be copied on this call
        self.arenas: dict[int, memory.Arena] = {}  # to be opened on this call
        self.on_trial = False
        self._survey = survey
        self._can_share = can_share
        self._tensors: list[Tensor] = []
        self._storages: dict[int, UntypedStorage] = {}
        self._marks: list[Any] = []
        self._versions: list[int] = []
        self._untried: set[int] = set()
        self._cleared: set[int] = set()
        self._shared: set[int] = set()

    def update(self, slots: dict[Slot, Any] | None, *, new_mode: bool) -> Update:
        survey = self._survey
        changed = self.changed_in_place()
        layout = None
        self.arenas = {}
        same = len(survey.tensors) == len(self._tensors) and all(map(is_, survey.tensors, self._tensors))
        if self.on_trial or (new_mode and self._can_share) or not (same and marks(self._tensors) == self._marks):
            layout = self._lay_out(new_mode)
        if slots is None:
            return Update(survey.snapshot, {}, layout, changed)
        patch = {slot: (True, id(v)) if isinstance(v, Tensor) else (False, v) for slot, v in slots.items()}
        return Update(None, patch, layout, changed)

    def changed_in_place(self) -> list[int]:
        """Since the last pass. The workers tell their own autograd, which then objects wherever one device's would."""
        before, self._versions = self._versions, _versions(self._tensors)
        return [id(t) for t, old, new in zip(self._tensors, before, self._versions, strict=True) if old != new]

    def check_writes(self, written: set[Slot]) -> None:
        """After a forward pass, which is known to have `written` to these slots, and perhaps to others."""
        changed = set(self.changed_in_place())
        watch = self._survey.watch
        slots = [s for s, t in watch.tensors.items() if id(t) in changed or s in written] if changed or written else []
        touched = {watch.tensors[s].untyped_storage()._cdata: s for s in slots if watch.get(s) is watch.tensors[s]}
        self._cleared = (self._cleared | self._untried) - touched.keys()
        if passed := self._untried & self._cleared:
            memory.share([storage for key, storage in self._storages.items() if key in passed])
        self._survey.written.update(slot for slot in touched.values() if slot.table == "_parameters")
        for key in self._shared & touched.keys():
            raise TorchrelayError(
                f"forward wrote to the parameter {str(touched[key])!r}, which it had left alone until now, so the "
                "replicas shared its memory and may each have applied the write. From the next call on they have "
                "copies. To be safe from the start, make it a buffer, or change it outside forward."
            )

    def _lay_out(self, new_mode: bool) -> Layout:
        survey = self._survey
        tensors = list(survey.tensors)
        owners = [tensor.untyped_storage() for tensor in tensors]
        storages = {storage._cdata: storage for storage in owners}
        readable = self._only_read(tensors, owners) if self._can_share else set()
        self._cleared &= readable
        self._untried = readable if new_mode else readable - self._cleared
        self.on_trial = bool(self._untried)
        homes = {key: home for key in readable - self._untried if (home := memory.locate(storages[key]))}
        self.arenas = {arena.key: arena for arena, _ in homes.values()}
        self.contents = [as_bytes(storage) for key, storage in storages.items() if key not in homes]
        self._shared = set(homes)
        self._tensors, self._storages = tensors, storages
        self._marks, self._versions = marks(tensors), _versions(tensors)
        places = {key: (arena.key, offset) for key, (arena, offset) in homes.items()}
        return Layout(
            {key: StorageEntry(s.nbytes(), s.device.type == "cpu", places.get(key)) for key, s in storages.items()},
            {id(tensor): _entry(tensor, storage) for tensor, storage in zip(tensors, owners, strict=True)},
        )

    def _only_read(self, tensors: list[Tensor], owners: list[UntypedStorage]) -> set[int]:
        """The storages that hold only parameters, none of which forward has been seen to write to."""
        survey = self._survey
        parameters = {id(t) for s, t in survey.watch.tensors.items() if s.table == "_parameters" and t.is_cpu}
        parameters -= {id(survey.watch.get(slot)) for slot in survey.written}
        others = {s._cdata for t, s in zip(tensors, owners, strict=True) if id(t) not in parameters}
        return {storage._cdata for storage in owners} - others


def _entry(tensor: Tensor, storage: UntypedStorage) -> TensorEntry:
    geometry = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
    kind = tensor.requires_grad, not tensor.is_leaf, isinstance(tensor, nn.Parameter)
    return TensorEntry(storage._cdata, tensor.dtype, *geometry, *kind)


def _refuse_computed(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise TorchrelayError(
            "forward uses a tensor that was computed from trainable ones before the call, and is kept in a container, "
            "a closure or a global, so its gradient has no way back. Pass it as an argument."
        )


class Copy:
    """A worker's side."""

    module: nn.Module
    rules: Any
    watch: Watch

    def __init__(self, device: torch.device) -> None:
        self.trainable: list[Tensor] = []
        self._device = device
        self._layout = Layout({}, {})
        self._storages: dict[int, Tensor] = {}
        self._tensors: dict[int, Tensor] = {}
        self._marks: list[Any] = []

    def apply(self, update: Update, contents: list[Any], arenas: dict[int, memory.Arena]) -> None:
        self.note_changed(update.changed)
        if update.layout is not None or marks(list(self._tensors.values())) != self._marks:
            self._bind(update.layout or self._layout, arenas)
        if contents:
            own = [self._storages[key] for key, entry in self._layout.storages.items() if entry.home is None]
            torch._foreach_copy_(own, contents)
        if update.snapshot is not None:
            self.module, self.rules, objects = pickling.open_snapshot(update.snapshot, self._tensors)
            self.watch = Watch(self.module, objects)
        elif update.slots:
            for slot, (is_tensor, value) in update.slots.items():
                self.watch.put(slot, self._tensors[value] if is_tensor else value)
            self.watch.refresh()

    def note_changed(self, keys: list[int]) -> None:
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
