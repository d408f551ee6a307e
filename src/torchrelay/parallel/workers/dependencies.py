"""Finds what a module's code depends on besides its attributes: globals, class attributes and patched functions.

A worker imports every file afresh, so it would otherwise miss a `config.SCALE = 2` or an `F.gelu = mine` that the
script has run.
"""

import dis
import enum
import functools
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from torchrelay._frameworks import REGISTRIES
from torchrelay._torch import trees
from torchrelay.parallel import origins

_REFLECTION = {"getattr", "vars", "__dict__", "globals", "eval", "asdict", "astuple", "attrgetter", "deepcopy"}
_DATA = (*trees.SCALARS, dict, list, tuple, set, frozenset, deque, enum.Enum, np.ndarray, np.generic, Tensor)
_replaced: set[tuple[Any, str]] = set()  # Workers no longer have what they imported there, so it must always be sent.


class Binding(NamedTuple):
    owner: Any  # a class or a Python module
    name: str
    value: Any

    @property
    def defining_module(self) -> Any:
        return sys.modules.get(self.owner.__module__) if isinstance(self.owner, type) else self.owner


class CodeDependencies:
    """What a module's code may read in imported files, found by following the names in it from file to file.

    `classes` are those of its layers, and `code` the other functions and classes that it holds. `code_in` gives those
    that some value holds, or `None` if the value cannot be sent.
    """

    def __init__(self, classes: list[type], code: Iterable[Any], code_in: Callable[[Any], list[Any] | None]) -> None:
        self.settings: list[Binding] = []  # data in the user's files
        self.patches: list[Binding] = []  # code that a worker must be sent
        self.imported: list[Binding] = []  # code that a worker should find, or can import
        self.blanks: list[dict[str, Any]] = []  # the attributes of objects that are watched, but not sent
        self._classes = classes
        self._code_in = code_in
        self._named = {"forward"}
        self._unnamed: dict[str, list[Binding]] = defaultdict(list)  # library classes' attributes, until they are named
        self._pending: list[Any] = [*code, *classes]
        self._seen = seen = dict[int, Any]()
        reached = set()
        while self._pending:
            if id(item := origins.innermost(self._pending.pop())) not in seen:
                seen[id(item)] = item
                for binding in self._read_by(item):
                    if (place := (id(binding.owner), binding.name)) not in reached:
                        reached.add(place)
                        self._sort(binding)

    def watched(self) -> list[Binding]:
        reloads = [Binding(module, "__spec__", None) for module in origins.users_modules().values()]
        return [*self.settings, *self.patches, *self.imported, *reloads]

    def users_functions(self) -> list[FunctionType]:
        functions = (item for item in self._seen.values() if isinstance(item, FunctionType))
        return [function for function in functions if not origins.is_librarys(function)]

    def names_read(self, roots: set[str], by_value: list[type]) -> set[str] | None:
        """The attributes and globals that code may read, from the methods `roots` on. `None`: it may read any."""
        methods = defaultdict(set)
        for cls in (*by_value, *(item for item in self._seen.values() if isinstance(item, type))):
            for name, value in vars(cls).items():
                methods[id(origins.innermost(value))].add(name)
        names, waiting = set(roots), [f for f in self._seen.values() if isinstance(f, FunctionType) and _is_followed(f)]

        def is_reached(function: FunctionType) -> bool:
            aliases = methods.get(id(function))
            return not aliases or any(name in names or name.startswith("__") for name in aliases)

        while reached := list(filter(is_reached, waiting)):
            waiting = [function for function in waiting if not is_reached(function)]
            for function in reached:
                loaded = _loaded_names(function.__code__)
                if loaded & _REFLECTION and not origins.is_library(sys.modules.get(origins.author(function))):
                    return None
                names |= loaded
        return names

    def _read_by(self, item: Any) -> Iterator[Binding]:
        if isinstance(item, FunctionType) and _is_followed(item):
            names = _all_names(item.__code__)
            yield from _globals_read(item, names)
            for name in names - self._named:
                yield from self._unnamed.pop(name, ())
            self._named |= names
            self._pending += _enclosed(item)
        elif isinstance(item, type) and not isinstance(item, enum.EnumType):
            home = sys.modules.get(item.__module__)
            if (own := origins.is_users(home)) or item in self._classes:
                for name, value in list(vars(item).items()):
                    if own or name in self._named or (_is_code(value) and origins.is_patch(value, home)):
                        yield Binding(item, name, value)
                    else:
                        self._unnamed[name].append(Binding(item, name, value))

    def _sort(self, binding: Binding) -> None:
        owner, name, value = binding
        own = origins.is_users(binding.defining_module)
        if _is_code(value):
            self._pending.append(value)
            if origins.is_tracked(binding.defining_module):
                is_sent = origins.is_patch(value, binding.defining_module) or (
                    own and _is_nameless(value) and self._take(value)
                )
                (self.patches if is_sent else self.imported).append(binding)
        elif own and not name.startswith("__"):
            is_blank = getattr(value, "__dict__", None) == {}  # a sentinel, or a config with only its class's values
            if (_is_data(value) or (is_blank and (owner, name) in _replaced)) and self._take(value):
                self.settings.append(binding)
                _replaced.add((owner, name))
            elif is_blank or isinstance(value, threading.local):
                self.blanks.append(vars(value))
                self._pending.append(type(value))

    def _take(self, value: Any) -> bool:
        """Follow the code in a value, if it can be sent. If not, a worker makes do with what it has imported."""
        code = self._code_in(value)
        self._pending += code or ()
        return code is not None


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return frozenset(names.union(*(global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))))


@functools.lru_cache(maxsize=4096)
def _loaded_names(code: CodeType) -> frozenset[str]:
    loads = (op.argval for op in dis.get_instructions(code) if op.opname.startswith(("LOAD_", "IMPORT_FROM")))
    inner = (_loaded_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(name for name in loads if isinstance(name, str)).union(*inner)


def registries(code: Iterable[Any]) -> list[tuple[ModuleType, str, dict[Any, Any]]]:
    """Only of the libraries whose classes are among `code`, since a worker would take seconds to import the others."""
    used = {origins.package_of(str(base.__module__)) for cls in code if isinstance(cls, type) for base in cls.__mro__}
    homes = [(sys.modules.get(home), name) for home, name in REGISTRIES if origins.package_of(home) in used]
    return [(home, name, dict(getattr(home, name))) for home, name in homes if home and hasattr(home, name)]


def fill_registries(contents: list[tuple[ModuleType, str, dict[Any, Any]]]) -> None:
    for home, name, entries in contents:
        dict.update(getattr(home, name), entries)


def _is_followed(function: FunctionType) -> bool:
    """Python's own code computes nothing for a model, nor does PyTorch's beyond its layers and their functions."""
    name = origins.author(function)
    if origins.package_of(name) == "torch":
        return name.startswith(("torch.nn.", "torch._jit_internal", "torch.utils._contextlib"))
    return origins.file_of(home := sys.modules.get(name)) is None or origins.is_tracked(home)


@functools.lru_cache(maxsize=4096)
def _all_names(code: CodeType) -> frozenset[str]:
    """Of globals and attributes alike."""
    return frozenset(code.co_names).union(*(_all_names(c) for c in code.co_consts if isinstance(c, CodeType)))


def _globals_read(function: FunctionType, names: frozenset[str]) -> Iterator[Binding]:
    """The function's own, and whatever it may name as `package.module.name` or import from the user's files."""
    namespace = function.__globals__
    home = sys.modules.get(origins.author(function))
    own = [Binding(home, name, namespace[name]) for name in global_names(function.__code__) & namespace.keys()]
    yield from own
    pending = [binding.value for binding in own]
    if names & _REFLECTION and origins.is_users(home):
        yield from _plain_globals(home)
    if not origins.is_library(home):
        spellings = (spelling for name in names for spelling in (name, f"{namespace.get('__package__')}.{name}"))
        pending += filter(origins.is_users, map(sys.modules.get, spellings))
    entered = set()
    while pending:
        if origins.is_tracked(module := pending.pop()) and module not in entered:
            entered.add(module)
            if names & _REFLECTION and origins.is_users(module):
                yield from _plain_globals(module)
            for name in names & vars(module).keys():
                yield Binding(module, name, value := vars(module)[name])
                pending.append(value)


def _plain_globals(module: Any) -> list[Binding]:
    """The numbers and strings in a file, any of which code may look up by a name that it computes."""
    return [Binding(module, name, value) for name, value in vars(module).items() if type(value) in trees.SCALARS]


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


def _is_data(value: Any) -> bool:
    """As opposed to a sentinel, or to a library's object that stands for a resource, such as a logger or a file."""
    if isinstance(value, _DATA) or origins.file_of(value):
        return True
    if isinstance(value, ModuleType) or not isinstance(attributes := getattr(value, "__dict__", None), dict):
        return is_dataclass(value)
    if not origins.is_library(sys.modules.get(origins.author(value))):
        return bool(attributes)
    try:
        return bool(attributes) and all(isinstance(leaf, _DATA) for leaf in trees.extract(attributes)[0].leaves)
    except RecursionError:
        return False
