"""The generators that a data set, a sampler or a `collate_fn` may draw from, and the streams that we start them on."""

import functools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

from torchrelay._torch import rng
from torchrelay.data.generators import Seedable, Use, global_generators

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


class Generators:
    """The global generators of torch, Python and NumPy, and those that `owner` holds, each under a lasting name."""

    def __init__(self, owner: object) -> None:
        self.by_name = global_generators()
        known = [each.generator for each in self.by_name.values()]
        for path, held in nearby(owner, rng.Generator).items():
            if held not in known and not isinstance(held, random.SystemRandom):
                self.by_name[path] = Seedable(held)

    def states(self) -> list[Any]:
        return [each.state() for each in self.by_name.values()]

    def set_states(self, states: list[Any]) -> None:
        for each, state in zip(self.by_name.values(), states, strict=True):
            each.set_state(state)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.states()
        try:
            yield
        finally:
            self.set_states(states)

    def start(self, key: str, place: int = 0) -> None:
        """Start every generator on the stream that `key` and `place` stand for."""
        for name, each in self.by_name.items():
            next(zip(*each.starts(f"{key} {name}", [place], Use.ALL), strict=False))
