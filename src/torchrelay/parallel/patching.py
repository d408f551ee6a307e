"""The one place that replaces attributes of torch. `replica/stand_ins.py` has the replacements."""

from collections.abc import Iterable
from typing import Any, NamedTuple

_INHERITED = object()
_stock: dict[tuple[int, str], Any] = {}


class StandIn(NamedTuple):
    """A replacement for an attribute. On a thread that runs no shard, it must do what the stock one does."""

    owner: Any
    name: str
    replacement: Any


def stock(owner: Any, name: str) -> Any:
    """What a stand-in has replaced."""
    return _stock[id(owner), name]


class Patch:
    """Some stand-ins that go in and out together. One that is in force already is left to whoever put it there."""

    def __init__(self, stand_ins: Iterable[StandIn]) -> None:
        self._stand_ins = list(stand_ins)
        self._replaced: list[tuple[Any, str, Any]] = []  # with what was there

    def __enter__(self) -> "Patch":
        self.install()
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def install(self) -> None:
        for owner, name, replacement in self._stand_ins:
            if (own := vars(owner).get(name, _INHERITED)) is not replacement:
                _stock[id(owner), name] = getattr(owner, name) if own is _INHERITED else own
                self._replaced.append((owner, name, own))
                setattr(owner, name, replacement)

    def remove(self) -> None:
        while self._replaced:
            owner, name, own = self._replaced.pop()
            delattr(owner, name) if own is _INHERITED else setattr(owner, name, own)
