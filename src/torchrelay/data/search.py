"""Finds the objects that a data set, a sampler or a `collate_fn` holds."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

_MOST_ENTRIES = 64  # A longer container holds data, and is not searched.
_MOST_OBJECTS = 2000


def _reachable(root: object) -> Iterator[tuple[str, Any]]:
    """`root` and the objects in its attributes and short containers, nearest first, each with its path."""
    pending: deque[tuple[str, Any]] = deque([("", root)])
    seen = {}
    while pending:
        path, value = pending.popleft()
        if id(value) in seen or isinstance(value, int | float | str | type | ModuleType):
            continue
        seen[id(value)] = value  # Kept alive, so that no other object takes its id.
        yield path, value
        entries: Iterable[tuple[object, object]]
        if isinstance(value, MethodType | BuiltinMethodType):
            entries = [("self", value.__self__)]
        elif isinstance(value, functools.partial):
            entries = enumerate([value.func, value.args, value.keywords])
        elif type(value) in (list, tuple, dict):
            members = value.values() if isinstance(value, dict) else value
            entries = enumerate(members) if len(value) <= _MOST_ENTRIES else ()
        else:
            entries = getattr(value, "__dict__", {}).items()
        pending.extend((f"{path}.{key}", member) for key, member in entries)


def nearby(root: object, kind: Any) -> dict[str, Any]:
    """The instances of `kind` that `root` holds, by their paths."""
    return {path: value for path, value in islice(_reachable(root), _MOST_OBJECTS) if isinstance(value, kind)}
