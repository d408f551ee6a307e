"""Objects that are plain data under a class of their own: dataclasses, namespaces, enums, named tuples and the like."""

import argparse
import copy
import dataclasses
import enum
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

_NAMESPACES = (argparse.Namespace, SimpleNamespace)


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def is_record(value: object) -> bool:
    """Whether `value` is a dataclass or a namespace, which a load can fill in place."""
    return isinstance(value, _NAMESPACES) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def is_example(value: object) -> bool:
    """Whether `value` is of a class that cannot be filled, such as an enum, but that a saved value can be given."""
    return isinstance(value, enum.Enum) or (isinstance(value, str | tuple) and type(value) not in (str, tuple))


def fields_of(record: Any) -> dict[str, Any]:
    names = vars(record) if isinstance(record, _NAMESPACES) else [each.name for each in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def set_fields(record: object, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        object.__setattr__(record, name, value)  # which a frozen dataclass allows too


def plain_form(value: Any) -> Any:
    """The plain data that says all there is to say of `value`, or `NotImplemented`."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, int | float | str | bytes | tuple) else value.name
    if is_record(value):
        return fields_of(value)
    if isinstance(value, Mapping):
        return dict(value)
    if not getattr(value, "__dict__", None):
        if isinstance(value, str):
            return str.__str__(value)
        for kind in (tuple, list, int, float):
            if issubclass(type(value), kind):
                return kind(value)
    return NotImplemented


def imported_class(name: str) -> type | None:
    """The class of that name, if the program has imported it. A file never causes an import."""
    segments = name.split(".")
    cut = next((cut for cut in range(len(segments) - 1, 0, -1) if ".".join(segments[:cut]) in sys.modules), 0)
    found = sys.modules[".".join(segments[:cut])] if cut else None
    for segment in segments[cut:]:
        found = getattr(found, "__dict__", {}).get(segment)
    return found if isinstance(found, type) else None


def is_kin(kind: type, owner: object) -> bool:
    """Whether a class comes from the same package as `owner`'s class, or as one of its bases."""
    packages = {base.__module__.partition(".")[0] for base in type(owner).__mro__}
    return kind.__module__.partition(".")[0] in packages


def revived(name: str, plain: Any, like: Any, owner: object) -> Any:
    """The object whose `plain_form` is `plain`, for the state of `owner`, which now has `like` at that place.

    A file chooses no constructor to call: only `like`'s class is ever called. `LookupError` says that the class is not
    at hand.
    """
    is_like = type(like).__name__ == name.rpartition(".")[2]
    kind: Any = type(like) if is_like else imported_class(name)
    if kind is None:
        raise LookupError(name)
    if issubclass(kind, enum.Enum):
        members = [member for member in kind if plain_form(member) == plain]
        return members[0] if members else kind(plain)  # Flags may be combined.
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind._make(plain)
    if issubclass(kind, _NAMESPACES) or dataclasses.is_dataclass(kind):
        if not (is_like or kind in _NAMESPACES or is_kin(kind, owner)):
            raise LookupError(name)
        record = copy.copy(like) if is_like else SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        set_fields(record, plain)
        return record
    if not issubclass(kind, Mapping):
        return kind(plain) if is_like else plain  # which equals what was saved
    if is_like and isinstance(like, dict):  # A copy keeps what else it has, such as a default.
        mapping = copy.copy(like)
        mapping.clear()
        mapping.update(plain)
        return mapping
    if not (is_like and (mapping := kind(plain)).keys() == plain.keys()):
        raise LookupError(name)
    return mapping
