"""The master copy, and how a new version replaces the last in one step.

The weights have two slots. A push fills the spare one and then adds one to a word of the header, whose parity says
which slot is current. A writer that dies earlier has changed nothing that anyone reads. Readers hold a shared lock on
their slot, so they wait for no writer and the push after next waits for them.

Each slot also has a ledger of named counters, which change together with the weights. An optimizer's state has two
files, and the parity of its counter says which is current.
"""

import hashlib
import os
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from torchrelay._errors import TorchrelayError
from torchrelay.sync.binding import Binding
from torchrelay.sync.folder import Folder, Word
from torchrelay.sync.layout import Layout, copy, flat_size, require_module, views
from torchrelay.sync.locks import LockFile, Mutex, Region, attempts
from torchrelay.sync.state_file import Tree, TreeFile

_PART = "part-"
_LEDGER_WORDS = 248  # pairs of a key and a count, ended by a zero key


def ledger_key(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) | 1


class Master:
    """One handle's view of a store."""

    def __init__(self, name: str, folder: Folder) -> None:
        self.name, self.folder = name, folder
        self.header = folder.header
        self.ledgers = [self.header[Word.LEDGERS + slot * _LEDGER_WORDS :][:_LEDGER_WORDS] for slot in (0, 1)]
        self.averagers: weakref.WeakSet[Any] = weakref.WeakSet()  # the open LocalSGDs on this handle
        self._bindings = WeakIdKeyDictionary()
        self._files: dict[str, TreeFile] = {}

    @property
    def version(self) -> int:
        return self.header[Word.PUSHES] + self.header[Word.STEPS_IN_PLACE]

    @property
    def slot(self) -> int:
        """The current slot. It stays current for as long as the caller holds the write lock."""
        return self.header[Word.PUSHES] % 2

    @cached_property
    def layout(self) -> Layout:
        content = self.folder.read("layout") if self.version else None
        if content is None:
            raise TorchrelayError(
                f"The store {self.name!r} holds no weights yet. Call initialize(model), or wait(0) for another worker "
                "to do so. A store lasts only while something is attached to it."
            )
        return Layout.decode(content)

    @cached_property
    def slots(self) -> list[list[Tensor]]:
        specs = self.layout.stored.values()
        memory = self.folder.map("weights")
        return [views(memory, specs, slot * flat_size(specs)) for slot in (0, 1)]

    def named(self, slot: int) -> dict[str, Tensor]:
        """The tensors of a slot by bare name, tied names included."""
        stored = dict(zip(self.layout.stored, self.slots[slot], strict=True))
        return {name: stored[self.layout.owners[name]] for name in self.layout.specs}

    def was_loaded_between(self, earlier: int, later: int) -> bool:
        return earlier < self.header[Word.LAST_LOAD] <= later

    def lock(self, timeout: float | None = None) -> Mutex:
        return Mutex(self.folder.locks, Region.WRITE, timeout)

    def binding(self, model: nn.Module) -> Binding:
        require_module(model)
        binding = self._bindings.get(model)
        if binding is None:
            binding = self._bindings[model] = Binding(self.layout, self.name)
        return binding

    def create(self, tensors: Mapping[str, Tensor]) -> int:
        """Make the first version. The caller holds the write lock."""
        layout = Layout.of(tensors)
        specs = layout.stored.values()
        self.folder.remove("weights")  # of a worker that died here
        memory = self.folder.map("weights", 2 * flat_size(specs))
        copy(views(memory, specs, flat_size(specs)), layout.select(tensors))
        self.folder.write("layout", layout.encode())
        self.header[Word.PUSHES] = 1
        return 1

    def hold_current(self, locks: LockFile) -> tuple[int, int]:
        """Keep writers out of the current slot until `locks` is closed. Returns the slot and its version."""
        pauses = attempts(None)
        while True:
            slot = self.slot
            if locks.take(Region.SLOTS + slot, shared=True):
                pushes = self.header[Word.PUSHES]
                if pushes % 2 == slot:
                    return slot, pushes + self.header[Word.STEPS_IN_PLACE]
                locks.release(Region.SLOTS + slot)
            next(pauses)

    def read(self, targets: Sequence[Tensor]) -> int:
        slots = self.slots
        with LockFile(self.folder.locks) as locks:
            slot, version = self.hold_current(locks)
            copy(targets, slots[slot])
        return version

    def publish(self, sources: Sequence[Tensor], trees: Mapping[int, Tree] | None = None) -> int:
        """Make a new version of these weights and, by ledger key, these trees. The caller holds the write lock."""
        spare = 1 - self.slot
        with LockFile(self.folder.locks) as locks:
            locks.take(Region.SLOTS + spare, wait=True)
            copy(self.slots[spare], sources)
            self.ledgers[spare][:] = self.ledgers[1 - spare]
            for key, tree in (trees or {}).items():
                self._advance(spare, key, tree)
        # After the unlock, which on any processor makes the writes above visible to whoever locks the slot next.
        self.header[Word.PUSHES] += 1
        return self.version

    def replace_tree(self, key: int, tree: Tree) -> None:
        """Change a tree and leave the weights and their version alone. The caller holds the write lock."""
        with LockFile(self.folder.locks) as locks:
            locks.take(Region.SLOTS, 2, wait=True)
            self._advance(self.slot, key, tree)

    def count(self, slot: int, key: int) -> int:
        """How often the tree of `key` has been written."""
        return self.ledgers[slot][self._entry(slot, key) + 1]

    def tree(self, slot: int, key: int) -> Tree:
        """The tree of `key`, in shared memory. It is empty until it has been written."""
        count = self.count(slot, key)
        return self._file(f"tree-{key:x}-{count % 2}").read() if count else {}

    def part(self, worker: int) -> TreeFile:
        """A file that only `worker` writes."""
        return self._file(f"{_PART}{worker}")

    def discard_parts(self, keep: set[int]) -> None:
        """Free the files of the workers that have left, except those in `keep`."""
        names = {*os.listdir(self.folder.path), *self._files}  # first, or a newcomer's could be taken for a leaver's
        keep = keep | self.folder.members(Region.WORKERS)
        for name in names:
            if name.startswith(_PART) and int(name.removeprefix(_PART)) not in keep:
                self._files.pop(name, None)
                self.folder.remove(name)

    def _file(self, name: str) -> TreeFile:
        if name not in self._files:
            self._files[name] = TreeFile(self.folder, name)
        return self._files[name]

    def _advance(self, slot: int, key: int, tree: Tree) -> None:
        entry, ledger = self._entry(slot, key), self.ledgers[slot]
        count = ledger[entry + 1] + 1
        self._file(f"tree-{key:x}-{count % 2}").write(tree)
        ledger[entry] = key
        ledger[entry + 1] = count

    def _entry(self, slot: int, key: int) -> int:
        for entry in range(0, _LEDGER_WORDS, 2):
            if self.ledgers[slot][entry] in (key, 0):
                return entry
        raise TorchrelayError(
            f"The store {self.name!r} has room for the state of {_LEDGER_WORDS // 2} different optimizers, and this is "
            "one more. Use one optimizer with several parameter groups."
        )
