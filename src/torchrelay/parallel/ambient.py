"""Finds the globals and class attributes that a module's code reads, since they shape its result as attributes do."""

import argparse
import dis
import functools
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torchrelay.parallel import trees

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return frozenset(names.union(*(global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))))


def imported_settings(classes: Iterable[type]) -> list[tuple[Any, str, Any]]:
    """`(owner, name, value)` for plain data in the user's own importable files that methods of `classes` may read.

    A worker imports those files afresh, so it would otherwise miss a `config.SCALE = 2` that the script ran.
    """
    found = {}
    for cls in {base for derived in classes for base in derived.__mro__}:
        if _is_users(sys.modules.get(cls.__module__)) and "<locals>" not in cls.__qualname__:
            for owner, name in _references(cls):
                if not name.startswith("__") and name in vars(owner) and _is_plain_data(vars(owner)[name]):
                    found[id(owner), name] = (owner, name, vars(owner)[name])
    return list(found.values())


def _references(cls: type) -> Iterator[tuple[Any, str]]:
    home = sys.modules[cls.__module__]
    for attribute, value in vars(cls).items():
        yield cls, attribute
        if isinstance(value, FunctionType) and isinstance(method := inspect.unwrap(value), FunctionType):
            for name in global_names(method.__code__):
                yield home, name
                if _is_users(imported := vars(home).get(name)):
                    yield from ((imported, inner) for inner in method.__code__.co_names)


def _is_users(module: Any) -> bool:
    if not isinstance(module, ModuleType) or module.__name__ == "__main__":
        return False
    path = vars(module).get("__file__")
    return path is not None and not path.startswith(_LIBRARY_FOLDERS)


def _is_plain_data(value: Any) -> bool:
    try:
        hollow, _ = trees.extract(vars(value) if isinstance(value, argparse.Namespace) else value)
    except RecursionError:
        return False
    return all(isinstance(leaf, trees.SCALARS) for leaf in hollow.leaves)
