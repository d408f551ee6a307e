"""Dotted keys into a file's value. List positions count from 1, as in Lua."""

from collections import deque
from typing import NamedTuple

from torchrelay.formats.core.tree import dotted, key_text
from torchrelay.formats.t7.values import Object, entries
from torchrelay.weights.lua_nn.structure import is_layer


class Found(NamedTuple):
    key: str
    value: object
    rest: str  # the part of the key that leads nowhere from there


class _Path(NamedTuple):
    parent: "_Path | None"
    segment: str

    def __str__(self) -> str:
        segments: list[str] = []
        path: _Path | None = self
        while path:
            segments.append(path.segment)
            path = path.parent
        return dotted(*reversed(segments))


def containers_in(value: object) -> dict[str, object]:
    """The tables and objects directly inside `value`, by key segment. Keys that print alike, as 1 and "1", get a #."""
    found: dict[str, object] = {}
    for key, item in entries(value):
        if isinstance(item, dict | list | Object):
            text = key_text(key)
            found[f"{text}#{len(found) + 1}" if text in found else text] = item
    return found


def find_networks(value: object, key: str = "") -> dict[str, Object]:
    """The outermost layers in `value`, other than criteria, by their shortest key."""
    found, seen = {}, set()
    pending = deque([(_Path(None, key), value)])
    while pending:
        path, value = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not is_layer(value):
            pending += [(_Path(path, segment), item) for segment, item in containers_in(value).items()]
        elif not value.class_name.endswith("Criterion"):
            found[str(path)] = value
    return dict(sorted(found.items()))


def follow(value: object, key: str) -> Found:
    """Go as far along `key` as the tables lead. Their own keys may hold dots."""
    rest = key
    while rest:
        steps = {segment: item for segment, item in containers_in(value).items() if starts_with(rest, segment)}
        if not steps:
            break
        step = max(steps, key=len)
        value, rest = steps[step], rest[len(step) + 1 :]
    return Found(key.removesuffix(rest).removesuffix("."), value, rest)


def starts_with(key: str, segments: str) -> bool:
    return key == segments or key.startswith(f"{segments}.")
