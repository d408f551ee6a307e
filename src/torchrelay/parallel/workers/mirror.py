"""Keeps the workers' copies of a module equal to the caller's.

Whole storages are mirrored, so tensors that overlap in the caller overlap in the copies. A storage is either shared or
copied. One that holds only parameters is copied only when its digest has changed, except on a GPU in training, where
the host would have to wait for a digest that has changed anyway.
Only parameters are shared, and only after a trial call in each mode has shown that `forward`
leaves them alone: replicas that wrote to shared memory would each apply the write, and race.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from torchrelay._torch import private
from torchrelay._torch.tensors import digests
from torchrelay.parallel.state.containers import are_identical
from torchrelay.parallel.state.tracker import ModuleTracker
from torchrelay.parallel.state.watch import PARAMETERS, Slot
from torchrelay.parallel.workers import arena as arenas

keys = itertools.count()  # for everything that workers keep for the caller
_MOST_UNHASHED_BYTES = 32 << 20  # of frozen weights, which are then sent sooner than hashed


class StorageEntry(NamedTuple):
    size: int
    on_cpu: bool
    arena_location: tuple[int, int] | None  # its arena's key and its offset there, if it is shared


class TensorEntry(NamedTuple):
    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    computed: bool
    is_parameter: bool


class CopyLayout(NamedTuple):
    storages: dict[int, StorageEntry]
    tensors: dict[int, TensorEntry]


class Update(NamedTuple):
    """What a copy needs before a call."""

    pickled: bytes | None
    slots: dict[Slot, tuple[bool, Any]]  # whether the value is a tensor's key, and the value
    layout: CopyLayout | None
    changed: list[int]  # the tensors whose version counters have moved
    arenas: list[int]  # whose descriptors follow
    sent: list[int]  # the storages whose contents follow


def marks(tensors: list[Tensor]) -> list[Any]:
    """Changes with `p.data = ...`, `.to()`, `requires_grad_()` and the like."""
    return [(t.data_ptr(), t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors]


def as_bytes(storage: UntypedStorage) -> Tensor:
    """With a version counter of its own: copying into it does not look to autograd like a change in place."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Mirror:
    """Holds on to all that the workers know by `id`, so that no id is reused meanwhile."""

    def __init__(self, tracker: ModuleTracker, *, can_share: bool) -> None:
        self.key = next(keys)
        self.contents: list[Tensor] = []  # to be copied on this call
        self.arenas: dict[int, arenas.Arena] = {}  # to be opened on this call
        self.on_trial = False
        self.has_trained = False  # The last call made a graph.
        self._tracker = tracker
        self._can_share = can_share
        self._tensors: list[Tensor] = []
        self._storages: dict[int, UntypedStorage] = {}
        self._marks: list[Any] = []
        self._versions: list[int] = []
        self._untried: set[int] = set()
        self._cleared: set[int] = set()
        self._shared: set[int] = set()
        self._copied: dict[int, Tensor] = {}
        self._constant: set[int] = set()
        self._digests: dict[int, int] = {}  # of what the workers have

    def update(self, slots: dict[Slot, Any] | None, *, new_mode: bool) -> Update:
        tracker = self._tracker
        changed = self.changed_in_place()
        layout = None
        self.arenas = {}
        same = are_identical(tracker.tensors, self._tensors)
        if self.on_trial or (new_mode and self._can_share) or not (same and marks(self._tensors) == self._marks):
            layout = self._lay_out(new_mode)
        sent = self._stale_storages()
        self.contents = [self._copied[key] for key in sent]
        patch = {slot: (True, id(v)) if isinstance(v, Tensor) else (False, v) for slot, v in (slots or {}).items()}
        pickled = tracker.inventory.pickled if slots is None else None
        return Update(pickled, patch, layout, changed, list(self.arenas), sent)

    def _stale_storages(self) -> list[int]:
        """Version counters would miss `.data` and fused optimizers."""
        constant = {key: flat for key, flat in self._copied.items() if key in self._constant}
        if self.has_trained and not all(flat.is_cpu for flat in constant.values()):
            trainable = {private.storage_id(tensor.untyped_storage()) for tensor in self._tracker.trainable()}
            frozen = {key: flat for key, flat in constant.items() if key not in trainable}
            constant = frozen if sum(map(len, frozen.values())) > _MOST_UNHASHED_BYTES else {}
        self.has_trained = False
        before, self._digests = self._digests, dict(zip(constant, digests(constant.values()), strict=True))
        return [key for key in self._copied if key not in before or before[key] != self._digests.get(key)]

    def changed_in_place(self) -> list[int]:
        """Since the last pass. The workers tell their own autograd, which then objects wherever one device's would."""
        before, self._versions = self._versions, private.versions(self._tensors)
        return [id(t) for t, old, new in zip(self._tensors, before, self._versions, strict=True) if old != new]

    def note_writes(self, written: set[Slot]) -> set[Slot]:
        """After a forward pass, in which some replica has `written` to these slots. Returns those that were shared."""
        self.changed_in_place()  # The workers have made the same changes.
        watch = self._tracker.watch
        in_place = [slot for slot in written if slot in watch.tensors and watch.get(slot) is watch.tensors[slot]]
        touched = {private.storage_id(watch.tensors[slot].untyped_storage()): slot for slot in in_place}
        self._constant -= touched.keys()
        self._cleared = (self._cleared | self._untried) - touched.keys()
        if passed := self._untried & self._cleared:
            arenas.share([storage for key, storage in self._storages.items() if key in passed])
        self.on_trial |= bool(self._shared & touched.keys())  # The next call lays them out as copies.
        return {slot for key, slot in touched.items() if key in self._shared}

    def _lay_out(self, new_mode: bool) -> CopyLayout:
        tracker = self._tracker
        tensors = list(tracker.tensors)
        owners = [tensor.untyped_storage() for tensor in tensors]
        storages = {private.storage_id(storage): storage for storage in owners}
        self._constant = self._only_read(tensors, owners)
        readable = {key for key in self._constant if self._can_share and storages[key].device.type == "cpu"}
        self._cleared &= readable
        self._untried = readable if new_mode else readable - self._cleared
        self.on_trial = bool(self._untried)
        located = {key: found for key in readable - self._untried if (found := arenas.locate(storages[key]))}
        self.arenas = {arena.key: arena for arena, _ in located.values()}
        sizes = {key: len(flat) for key, flat in self._copied.items()}
        self._copied = {key: as_bytes(storage) for key, storage in storages.items() if key not in located}
        self._digests = {
            k: v for k, v in self._digests.items() if k in self._copied and len(self._copied[k]) == sizes[k]
        }
        self._shared = set(located)
        self._tensors, self._storages = tensors, storages
        self._marks, self._versions = marks(tensors), private.versions(tensors)
        places = {key: (arena.key, offset) for key, (arena, offset) in located.items()}
        return CopyLayout(
            {key: StorageEntry(s.nbytes(), s.device.type == "cpu", places.get(key)) for key, s in storages.items()},
            {id(tensor): _entry(tensor, storage) for tensor, storage in zip(tensors, owners, strict=True)},
        )

    def _only_read(self, tensors: list[Tensor], owners: list[UntypedStorage]) -> set[int]:
        """The storages that hold only parameters, none of which forward has been seen to write to."""
        tracker = self._tracker
        parameters = {id(t) for s, t in tracker.watch.tensors.items() if s.table == PARAMETERS}
        parameters -= {id(tracker.watch.get(slot)) for slot in tracker.written}
        others = {private.storage_id(s) for t, s in zip(tensors, owners, strict=True) if id(t) not in parameters}
        return set(map(private.storage_id, owners)) - others


def _entry(tensor: Tensor, storage: UntypedStorage) -> TensorEntry:
    geometry = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
    kind = tensor.requires_grad, not tensor.is_leaf, isinstance(tensor, nn.Parameter)
    return TensorEntry(private.storage_id(storage), tensor.dtype, *geometry, *kind)
