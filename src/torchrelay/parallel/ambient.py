"""Finds what a module's code depends on besides its attributes: globals, class attributes and patched methods.

A worker imports the user's files afresh, so it would otherwise miss a `config.SCALE = 2` that the script has run.
"""

import dis
import functools
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torchrelay.parallel import trees

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
# Libraries' globals that a module's constructor fills and its forward reads. A worker never runs the constructor.
_REGISTRIES = [("transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY")]


class Binding(NamedTuple):
    owner: Any  # a class or a Python module
    name: str
    value: Any


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return frozenset(names.union(*(global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))))


def is_library(module: Any) -> bool:
    return (path := _file_of(module)) is not None and path.startswith(_LIBRARY_FOLDERS)


def users_modules() -> dict[str, ModuleType]:
    """The imported files that belong to no installed library."""
    return {name: module for name, module in list(sys.modules.items()) if _is_users(module)}


def import_path() -> list[str]:
    """`sys.path`, and the folders that were on it only for a moment, as `torch.hub` has them."""
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    for name, module in users_modules().items():
        if "." not in name:
            folder = os.path.dirname(_file_of(module) or "")
            entries.append(os.path.dirname(folder) if hasattr(module, "__path__") else folder)
    return list(dict.fromkeys(map(os.path.abspath, entries)))


def bindings(classes: Iterable[type], functions: Iterable[FunctionType]) -> tuple[list[Binding], list[Binding]]:
    """What to set in a worker, so that the imported `classes` and the `functions` find there what they do here.

    The second list has what a worker imports as it is, and so needs watching only: for a reload, or a later patch.
    """
    found = []
    watched = [Binding(module, "__spec__", None) for module in users_modules().values()]
    pending = list(functions)
    for cls in classes:
        home = sys.modules.get(cls.__module__)
        for name, value in vars(cls).items():
            if _is_patch(value, home) or (_is_users(home) and _is_setting(name, value)):
                found.append(Binding(cls, name, value))
            if isinstance(value, FunctionType | staticmethod | classmethod) and _is_users(home):
                pending.append(inspect.unwrap(value))  # type: ignore[arg-type]
    seen = set()
    while pending:
        if isinstance(function := pending.pop(), FunctionType) and function not in seen:
            seen.add(function)
            for binding in _globals_read(function):
                owner, name, value = binding
                if _is_users(owner) and (_is_setting(name, value) or _is_patch(value, owner)):
                    found.append(binding)
                elif isinstance(value, FunctionType):
                    pending.append(inspect.unwrap(value))
                    watched += [binding] if _is_users(owner) else []
    return list({(id(binding.owner), binding.name): binding for binding in found}.values()), watched


def registries() -> list[tuple[ModuleType, str, dict[Any, Any]]]:
    homes = [(sys.modules[home], name) for home, name in _REGISTRIES if home in sys.modules]
    return [(home, name, dict(getattr(home, name))) for home, name in homes if hasattr(home, name)]


def fill_registries(contents: list[tuple[ModuleType, str, dict[Any, Any]]]) -> None:
    for home, name, entries in contents:
        dict.update(getattr(home, name), entries)


def _globals_read(function: FunctionType) -> Iterator[Binding]:
    """The function's own, and what it may name as `module.name` in the user's files. Libraries are not followed."""
    namespace = function.__globals__
    home = sys.modules.get(namespace.get("__name__", ""))
    for name in () if is_library(home) else global_names(function.__code__) & namespace.keys():
        yield Binding(home, name, value := namespace[name])
        if _is_users(value):
            inside = vars(value)
            yield from (Binding(value, inner, inside[inner]) for inner in inside.keys() & function.__code__.co_names)


def _file_of(module: Any) -> str | None:
    path = vars(module).get("__file__") if type(module) is ModuleType and module.__name__ != "__main__" else None
    return path if isinstance(path, str) and os.path.isabs(path) else None


def _is_users(module: Any) -> bool:
    return _file_of(module) is not None and not is_library(module) and module.__name__.partition(".")[0] != "torchrelay"


def _is_patch(value: Any, home: Any) -> bool:
    """Whether `value` is a function that the script has put into something that a worker imports."""
    return isinstance(value, FunctionType) and value.__globals__.get("__name__") == "__main__" and bool(_file_of(home))


def _is_setting(name: str, value: Any) -> bool:
    """Plain data, or an object that consists of it."""
    if name.startswith("__") or callable(value) or isinstance(value, ModuleType):
        return False
    attributes = getattr(value, "__dict__", None)
    try:
        hollow, _ = trees.extract(attributes if attributes and not isinstance(value, dict) else value)
    except RecursionError:
        return False
    return all(isinstance(leaf, trees.SCALARS) for leaf in hollow.leaves)
