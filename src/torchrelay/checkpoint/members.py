"""Lists and dicts of modules, optimizers and the like. Each member is an item of its own, called `name[key]`."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from torchrelay.checkpoint import objects
from torchrelay.checkpoint.items.stateful import is_stateful
from torchrelay.formats.native.schema import Item

_DEPTH = 4


class Member(NamedTuple):
    """Where an item is: the keyword that its container was given under, and the keys that lead from there."""

    keyword: str
    keys: list[str | int]


def spread(items: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Member]]:
    """The items, with the members in place of each container that holds something with a `state_dict`."""
    flat, members = {}, {}
    for keyword, item in items.items():
        for keys, value in _leaves(item, []):
            flat[name := keyword + "".join(f"[{key}]" for key in keys)] = value
            if keys:
                members[name] = Member(keyword, keys)
    return flat, members


def _leaves(value: Any, keys: list[str | int]) -> Iterator[tuple[list[str | int], Any]]:
    if not _holds_stateful(value, _DEPTH - len(keys)):
        yield keys, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(inner, [*keys, key])


def _holds_stateful(value: Any, depth: int) -> bool:
    if not depth or not isinstance(value, dict | list | tuple) or is_stateful(value):
        return False
    inside = value.values() if isinstance(value, dict) else value
    if not any(is_stateful(each) or _holds_stateful(each, depth - 1) for each in inside):
        return False
    return not isinstance(value, dict) or {*map(type, value)} in ({str}, {int})


def can_be_filled(target: object) -> bool:
    if isinstance(target, type):
        return False
    return isinstance(target, Tensor) or hasattr(target, "load_state_dict") or objects.is_record(target)


def member_of(item: Item) -> Member | None:
    match item.details.get("member"):
        case [str(keyword), [_, *_] as keys] if all(isinstance(key, str | int) for key in keys):
            return Member(keyword, list(keys))
    return None


def gathered(values: Mapping[str, Any], items: Mapping[str, Item]) -> dict[str, Any]:
    """`values`, with the members back in containers. One whose keys count from 0 is a list."""
    result: dict[str, Any] = {}
    for name, value in values.items():
        keyword, keys = member_of(items[name]) or (name, [])
        *path, last = keyword, *keys
        holder: Any = result
        for key in path:
            holder = holder.setdefault(key, _Container())
        holder[last] = value
    return {keyword: _settled(value) for keyword, value in result.items()}


class _Container(dict[str | int, Any]):
    pass


def _settled(value: Any) -> Any:
    if not isinstance(value, _Container):
        return value
    inner = {key: _settled(each) for key, each in value.items()}
    return list(inner.values()) if list(inner) == list(range(len(inner))) else inner
