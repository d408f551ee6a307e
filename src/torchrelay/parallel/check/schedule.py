"""Says which calls are checked: the first, a few later ones, and any that may compute something new."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from torchrelay.parallel.replica.forward import ShardReport
from torchrelay.parallel.replica.graph import Schedule

_ROUTINE_CALLS, _ROUTINE_GAP = (8, 256), 1024
# The calls from each check that a kind of change has caused until the next, since a number may change at every call.
_GAPS = (0, 0, 4, 16, 64, 256)
_MOST_SETTINGS = 8  # Each new combination of flags, texts and signs is checked at once, up to this many.
_MOST_PARTS = 32  # of an argument that are looked at


def class_of(value: Any) -> Hashable:
    """What of a value may choose a path through `forward`. A number that merely moves keeps its class."""
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.is_cpu and not value.dim()):
        value = value.item()
    if isinstance(value, int | float):  # A small negative one may be a dimension.
        return max(value, -3) if isinstance(value, int) and value < 0 else bool(value)
    if isinstance(value, Tensor):
        return str(value.dtype)
    if isinstance(value, str | Enum):
        return str(value)
    if isinstance(value, FunctionType):
        return value.__qualname__, value.__code__.co_firstlineno
    return value.__qualname__ if isinstance(value, type | BuiltinFunctionType) else type(value).__name__


def classes_in(value: Any, path: str) -> dict[str, Hashable]:
    """Of an argument, and of the items or attributes in it."""
    attributes = {} if isinstance(value, Tensor | Enum) else getattr(value, "__dict__", {})
    parts = enumerate(value) if type(value) in (list, tuple) else attributes.items()
    return {path: class_of(value)} | {f"{path}.{key}": class_of(part) for key, part in islice(parts, _MOST_PARTS)}


@dataclass
class History:
    """What is known of the calls of one module that have the same modes, and arguments that are cut alike."""

    calls: int = 0
    is_new: bool = True  # No pass has ended well yet.
    schedule: Schedule | None = None  # of the last pass, which the next is expected to repeat
    rules: dict[str, Any] = field(default_factory=dict)  # the `combine` rules that have been inferred
    arguments: dict[str, Any] = field(default_factory=dict)  # what is known of the last call's
    had_equal_rows: bool = False  # in the last check, which therefore showed little
    _settings: dict[str, Hashable] = field(default_factory=dict)  # the class of each value that has ever changed
    paths: frozenset[int] = frozenset()  # that shards have taken
    needs_scale: bool = False  # Some shard has computed in float16, or its backward pass is not linear.
    _edges: set[str] = field(default_factory=set)  # in the graphs of the shards that have been checked
    _next_routine: int = 0
    _changes: set[Hashable] = field(default_factory=set)  # the kinds that have happened since the last check
    _checks: Counter[Hashable] = field(default_factory=Counter)  # how many each kind has caused
    _quiet_until: dict[Hashable, float] = field(default_factory=dict)

    @property
    def is_checked(self) -> bool:
        return self._next_routine > 0

    def kinds_of(self, edits: Mapping[str, Any]) -> set[Hashable]:
        """A number that leaves zero, or a flag that is set, is another kind of change than one that merely moves."""
        self._settings |= {name: class_of(value) for name, value in edits.items()}
        kinds: set[Hashable] = {(name, self._settings[name] is False) for name in edits}
        has_room = edits and sum(isinstance(kind, frozenset) for kind in self._checks) < _MOST_SETTINGS
        return kinds | {frozenset(self._settings.items())} if has_room else kinds

    def note(self, changes: Iterable[Hashable]) -> None:
        self._changes.update(changes)

    def has_news(self, changes: Iterable[Hashable] = ()) -> bool:
        """Whether anything other than the count of calls asks for a check."""
        return not self.is_checked or any(
            self._quiet_until.get(kind, 0) <= self.calls for kind in (*self._changes, *changes)
        )

    def shard_to_check(self, shards: Sequence[ShardReport]) -> ShardReport | None:
        """After a pass. A graph that differs only in size, as with a loop over lengths, is checked ever less often."""
        new = [shard for shard in shards if shard.path not in self.paths]
        if odd := [shard for shard in new if not shard.edges <= self._edges]:
            self._quiet_until.pop("graph", None)
        self.note(["graph"] if odd else ["path"] if new else [])
        if self.has_news() or self.calls >= self._next_routine:
            return (odd or new or shards)[0]
        self.paths |= {shard.path for shard in new}
        return None

    def record_check(self, checked: ShardReport, shards: Sequence[ShardReport]) -> None:
        self._edges |= checked.edges
        self.paths |= {shard.path for shard in shards if shard.edges <= self._edges}
        later = (number for number in _ROUTINE_CALLS if number > self.calls)
        if self.is_checked:
            self._checks.update(self._changes)
            self._quiet_until |= {k: self.calls + _GAPS[min(self._checks[k], len(_GAPS)) - 1] for k in self._changes}
            self._quiet_until |= {kind: math.inf for kind in self._changes if isinstance(kind, frozenset)}
        self._next_routine = next(later, self.calls // _ROUTINE_GAP * _ROUTINE_GAP + _ROUTINE_GAP)
        self._changes.clear()
