"""Says which calls are checked: the first, a few later ones, and any that may compute something new."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchrelay.parallel.replica.forward import ShardReport
from torchrelay.parallel.replica.graph import Schedule

_ROUTINE_CALLS, _ROUTINE_GAP = (8, 256), 1024
# The calls from each check that a kind of change has caused until the next, since a number may change at every call.
_GAPS = (0, 0, 4, 16, 64, 256)


def kinds_of(edits: Mapping[str, Any]) -> set[Hashable]:
    """A number that leaves zero, or a flag that is set, is another kind of change than one that merely moves."""
    return {(name, bool(value) if isinstance(value, int | float) else None) for name, value in edits.items()}


@dataclass
class History:
    """What is known of the calls of one module that have the same modes, and arguments that are cut alike."""

    calls: int = 0
    is_new: bool = True  # No pass has ended well yet.
    schedule: Schedule | None = None  # of the last pass, which the next is expected to repeat
    rules: dict[str, Any] = field(default_factory=dict)  # the `combine` rules that have been inferred
    arguments: dict[str, Any] = field(default_factory=dict)  # the last values of those that are plain
    paths: frozenset[int] = frozenset()  # that shards have taken
    needs_scale: bool = False  # Some shard has computed in float16.
    _edges: set[str] = field(default_factory=set)  # in the graphs of the shards that have been checked
    _next_routine: int = 0
    _changes: set[Hashable] = field(default_factory=set)  # the kinds that have happened since the last check
    _checks: Counter[Hashable] = field(default_factory=Counter)  # how many each kind has caused
    _quiet_until: dict[Hashable, int] = field(default_factory=dict)

    @property
    def is_checked(self) -> bool:
        return self._next_routine > 0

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
        self._next_routine = next(later, self.calls // _ROUTINE_GAP * _ROUTINE_GAP + _ROUTINE_GAP)
        self._changes.clear()
