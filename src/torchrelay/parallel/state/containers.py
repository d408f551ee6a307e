"""Snapshots of what a module's Python objects hold. Comparing two shows a change, and restoring one takes it back."""

import gc
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from operator import is_
from types import CellType
from typing import Any, NamedTuple

from torchrelay._torch import private, trees
from torchrelay._torch.module_state import contents_of, put_back

SIZED = (dict, list, set, deque)
_GONE = "<gone>"


@dataclass
class Variables:
    """Some of a file's globals, a class's attributes, or an object's `__slots__`, seen as one container."""

    owner: Any
    names: dict[str, None] = field(default_factory=dict)  # A class needs none.

    def read(self) -> list[tuple[str, Any]]:
        owner = self.owner
        if isinstance(owner, dict):
            return [(name, owner[name]) for name in self.names if name in owner]
        if isinstance(owner, type):
            return list(vars(owner).items())
        return [(name, getattr(owner, name)) for name in self.names if hasattr(owner, name)]

    def write(self, contents: list[tuple[str, Any]]) -> None:
        owner, now, wanted = self.owner, dict(self.read()), dict(contents)
        for name in now.keys() - wanted.keys():
            owner.pop(name) if isinstance(owner, dict) else delattr(owner, name)
        for name, value in wanted.items():
            if now.get(name, _GONE) is not value:
                owner.update({name: value}) if isinstance(owner, dict) else setattr(owner, name, value)


class Entries(NamedTuple):
    """How a dict or some `Variables` have changed."""

    replaced: dict[Any, Any]
    added: dict[Any, Any]
    removed: list[Any]


@dataclass(eq=False)
class Snapshot:
    objects: list[Any]  # All that is held, in one list. With `layout`, it tells quickly that nothing has changed.
    layout: list[int | str]  # the containers' lengths, and the names in the layers' tables
    held: dict[int, tuple[Any, list[Any]]]  # by id: each container that is not empty, and its contents

    def contents(self, holder: Any) -> list[Any]:
        return self.held.get(id(holder), (holder, []))[1]


class Containers:
    """`tables` are the layers' own, and `holders` all other containers, closures' cells and `Variables`."""

    def __init__(self, tables: list[dict[str, Any]], holders: list[Any]) -> None:
        self._table_ids, self._tables = set(map(id, tables)), list(filter(None, tables))
        self._empty = [each for each in (*tables, *holders) if isinstance(each, SIZED) and not each]  # mostly for hooks
        self._sized = [each for each in holders if isinstance(each, SIZED) and each]
        self._dicts = [each for each in self._sized if isinstance(each, dict)]
        self._cells = [each for each in holders if isinstance(each, CellType)]
        self._variables = [each for each in holders if isinstance(each, Variables)]
        self._last = Snapshot([], [], {})

    def snapshot(self) -> Snapshot:
        """The same object as before, if nothing has changed. Finding that out takes only a few calls into C."""
        filled, variables = list(filter(None, self._empty)), list(map(Variables.read, self._variables))
        dicts = self._tables + self._dicts + [each for each in filled if isinstance(each, dict)]
        objects = list(chain(*map(dict.values, dicts), *self._sized, *filled, *chain(*variables), filled))
        objects += gc.get_referents(*self._cells)
        layout: list[Any] = [*map(len, chain(self._tables, self._sized, filled, variables)), *chain(*self._tables)]
        if layout != self._last.layout or not are_identical(objects, self._last.objects):
            holders: list[Any] = [*self._tables, *self._sized, *filled, *self._cells]
            pairs = zip(holders + self._variables, [*map(contents_of, holders), *variables], strict=True)
            self._last = Snapshot(objects, layout, {id(pair[0]): pair for pair in pairs})
        return self._last

    def restore(self, snapshot: Snapshot) -> None:
        for holder in filter(None, self._empty):
            if id(holder) not in snapshot.held:
                holder.clear()
        for holder, contents in snapshot.held.values():
            holder.write(contents) if isinstance(holder, Variables) else put_back(holder, contents)
        self._last = snapshot

    def differences(self, before: Snapshot, now: Snapshot) -> Iterator[Any]:
        """What the containers other than the tables have gained and lost."""
        for key, (holder, _) in (before.held | now.held).items():
            if key in self._table_ids:
                continue
            old, new = before.contents(holder), now.contents(holder)
            if isinstance(holder, dict | Variables):
                was, has = ({name: value for name, value in each if not _is_a_mark(name)} for each in (old, new))
                replaced = {name: value for name, value in has.items() if not is_same(was.get(name, value), value)}
                if replaced or not are_identical(list(was), list(has)):
                    added = {name: value for name, value in has.items() if name not in was}
                    yield Entries(replaced, added, [name for name in was if not (name in has or callable(was[name]))])
            elif isinstance(holder, set):
                yield from filter(None, [{*old} ^ {*new}])
            else:
                yield from filter(None, [[b for a, b in zip_longest(old, new, fillvalue=_GONE) if not is_same(a, b)]])


def are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in trees.SCALARS and old == new)


def _is_a_mark(name: Any) -> bool:
    """Python leaves these on classes, and `torch.compile` on tensors, in whichever shard first meets them."""
    return isinstance(name, str) and name.startswith(("__slotnames__", "__annotations__", private.COMPILER_MARK))
