"""Finds what a module's code depends on besides its attributes: globals, class attributes and patched functions.

A worker imports every file afresh, so it would otherwise miss a `config.SCALE = 2` or an `F.gelu = mine` that the
script has run.
"""

import dis
import enum
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from torchrelay.parallel import origins, trees

# Libraries' globals that a module's constructor fills and its forward reads. A worker never runs the constructor.
_REGISTRIES = [("transformers.utils.output_capturing", "_CAN_RECORD_REGISTRY")]


class Binding(NamedTuple):
    owner: Any  # a class or a Python module
    name: str
    value: Any

    @property
    def home(self) -> Any:
        return sys.modules.get(self.owner.__module__) if isinstance(self.owner, type) else self.owner


@dataclass
class Surroundings:
    settings: list[Binding] = field(default_factory=list)  # plain data in the user's files
    patches: list[Binding] = field(default_factory=list)  # code that a worker must be sent
    imported: list[Binding] = field(default_factory=list)  # code that a worker should find, or can import

    def watched(self) -> list[Binding]:
        reloads = [Binding(module, "__spec__", None) for module in origins.users_modules().values()]
        return [*self.settings, *self.patches, *self.imported, *reloads]


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return frozenset(names.union(*(global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))))


def surroundings(classes: list[type], code: Iterable[Any], can_send: Callable[[Any], bool]) -> Surroundings:
    """What the layers' imported `classes` and any other `code` may read, which must be in a worker what it is here."""
    found = Surroundings()
    for binding in _reach(classes, code):
        _, name, value = binding
        own = origins.is_users(binding.home)
        if not _is_code(value):
            found.settings += [binding] if own and _is_setting(name, value) else []
        elif origins.is_patch(value, binding.home) or (own and _is_nameless(value) and can_send(value)):
            found.patches.append(binding)
        else:
            found.imported.append(binding)
    return found


def registries() -> list[tuple[ModuleType, str, dict[Any, Any]]]:
    homes = [(sys.modules[home], name) for home, name in _REGISTRIES if home in sys.modules]
    return [(home, name, dict(getattr(home, name))) for home, name in homes if hasattr(home, name)]


def fill_registries(contents: list[tuple[ModuleType, str, dict[Any, Any]]]) -> None:
    for home, name, entries in contents:
        dict.update(getattr(home, name), entries)


def _reach(classes: list[type], code: Iterable[Any]) -> list[Binding]:
    """Follow the names in the code, from file to file, and return those that lie in files that a worker imports."""
    reached: dict[tuple[int, str], Binding] = {}
    unnamed: dict[str, list[Binding]] = defaultdict(list)  # A library class's attribute counts once code names it.
    named = {"forward"}
    pending: list[Any] = [*code, *classes]
    seen: set[int] = set()
    while pending:
        item = origins.innermost(pending.pop())
        if id(item) in seen:
            continue
        seen.add(id(item))
        read: list[Binding] = []
        if isinstance(item, FunctionType) and _is_followed(item):
            names = _all_names(item.__code__)
            read += _globals_read(item, names)
            read += [binding for name in names - named for binding in unnamed.pop(name, ())]
            named |= names
            pending += _enclosed(item)
        elif isinstance(item, type) and not isinstance(item, enum.EnumType):
            home = sys.modules.get(item.__module__)
            if (own := origins.is_users(home)) or item in classes:
                for name, value in vars(item).items():
                    counts = own or name in named or (_is_code(value) and origins.is_patch(value, home))
                    (read if counts else unnamed[name]).append(Binding(item, name, value))
        pending += [binding.value for binding in read if _is_code(binding.value)]
        reached |= {(id(binding.owner), binding.name): binding for binding in read if _is_tracked(binding.home)}
    return list(reached.values())


def _is_tracked(module: Any) -> bool:
    return origins.is_users(module) or origins.is_third_party(module)


def _is_followed(function: FunctionType) -> bool:
    """Python's own code computes nothing for a model, nor does PyTorch's beyond its layers and their functions."""
    name = origins.author(function)
    if origins.package_of(name) == "torch":
        return name.startswith(("torch.nn.", "torch._jit_internal", "torch.utils._contextlib"))
    return origins.file_of(home := sys.modules.get(name)) is None or _is_tracked(home)


@functools.lru_cache(maxsize=4096)
def _all_names(code: CodeType) -> frozenset[str]:
    """Of globals and attributes alike."""
    return frozenset(code.co_names).union(*(_all_names(c) for c in code.co_consts if isinstance(c, CodeType)))


def _globals_read(function: FunctionType, names: frozenset[str]) -> Iterator[Binding]:
    """The function's own, and whatever it may name as `package.module.name`."""
    namespace = function.__globals__
    home = sys.modules.get(origins.author(function))
    pending = [Binding(home, name, namespace[name]) for name in global_names(function.__code__) & namespace.keys()]
    entered = set()
    while pending:
        yield (binding := pending.pop())
        if _is_tracked(module := binding.value) and module not in entered:
            entered.add(module)
            pending += [Binding(module, name, vars(module)[name]) for name in names & vars(module).keys()]


def _enclosed(function: FunctionType) -> Iterator[Any]:
    """What a decorator has wrapped."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # of an empty cell
            yield cell.cell_contents


def _is_code(value: Any) -> bool:
    return callable(origins.innermost(value))


def _is_nameless(value: Any) -> bool:
    """Whether a callable was made at run time, so that its name does not say which one it is."""
    if isinstance(value, FunctionType):
        return "<" in value.__qualname__ and not origins.is_library(sys.modules.get(value.__module__))
    return isinstance(value, functools.partial | MethodType | nn.Module)


def _is_setting(name: str, value: Any) -> bool:
    """Plain data, or an object that consists of it."""
    if name.startswith("__") or isinstance(value, ModuleType):
        return False
    attributes = getattr(value, "__dict__", None)
    try:
        hollow, _ = trees.extract(attributes if attributes and not isinstance(value, dict) else value)
    except RecursionError:
        return False
    return all(isinstance(leaf, trees.SCALARS) for leaf in hollow.leaves)
