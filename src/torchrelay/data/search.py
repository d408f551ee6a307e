"""Finds the objects that a data set, a sampler or a `collate_fn` can reach, through its attributes and its code."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, filterfalse, islice
from operator import call
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, get_args

import numpy as np
import torch

from torchrelay._torch import rng

_SHORT = 64  # A longer container is searched only if its first members are not plain data.
_MOST_OBJECTS = 100_000
_CONTAINERS = (list, tuple, dict, deque)
_ATOMS = (type(None), int, float, str, bytes, np.generic)
_PLAIN = {type(None), bool, int, float, str, bytes, np.float32, np.float64, np.int64, np.ndarray, torch.Tensor}
_GENERATORS = set(get_args(rng.Generator))
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")
_NEVER_ENTERED = ("torchrelay", "logging", "tempfile")

Members = Callable[[], Iterable[Any]]  # gives an object's members as they are now
_Edges = Iterator[tuple[Iterable[object], Members]]  # the names of some members, and those members


class Search:
    """The objects that `root` reaches, nearest first, by paths that are the same in every process.

    It follows attributes, containers, classes, closures and the globals that functions name. Of an installed library's
    code it reads only the functions that are held, and `_ENTRY_POINTS`. A `narrow` search follows only attributes and
    short containers, which is how version 1 of a loader's state found a sampler's generators.
    """

    def __init__(self, root: object, *, narrow: bool = False) -> None:
        self.objects: dict[str, Any] = {}
        self._narrow = narrow
        self._watched: list[Members] = []
        self._holders: list[tuple[int, Members]] = []  # of the generators, by id
        self._parents: dict[str, Any] = {}
        pending, seen = deque([("", root)]), {id(root)}
        while pending and len(self.objects) < _MOST_OBJECTS:
            path, value = pending.popleft()
            self.objects[path] = value
            with suppress(ReferenceError):  # a dead proxy
                for names, members in self._edges(value):
                    found = list(zip(names, members(), strict=False))
                    self._watched.append(members)
                    for name, member in found:
                        if _is_generator(member):
                            self._holders.append((id(member), members))
                        if id(member) not in seen and not issubclass(type(member), _ATOMS):
                            seen.add(id(member))
                            pending.append((f"{path}.{name}", member))
                            self._parents[pending[-1][0]] = value
        self._types = self._current_types()

    def instances(self, kind: Any) -> dict[str, Any]:
        return {path: value for path, value in self.objects.items() if issubclass(type(value), kind)}

    def holder_of(self, path: str) -> Any:
        return self._parents.get(path)

    def is_stale(self) -> bool:
        """Whether a generator may have been made or replaced since the search. This costs far less than another."""
        return self._current_types() != self._types or any(key not in map(id, held()) for key, held in self._holders)

    def _current_types(self) -> list[type]:
        """Numbers and tensors are left out, since a counter or a log must not cause a search at every batch."""
        return list(filterfalse(_PLAIN.__contains__, map(type, chain.from_iterable(map(call, self._watched)))))

    def _edges(self, value: Any) -> _Edges:
        kind = type(value)
        if kind in (MethodType, BuiltinMethodType):
            yield _fixed(self=value.__self__, function=None if self._narrow else getattr(value, "__func__", None))
        elif issubclass(kind, partial):
            yield range(3), [value.func, value.args, value.keywords].copy
        elif kind in (list, tuple, dict) or (issubclass(kind, _CONTAINERS) and not self._narrow):
            if len(value) <= _SHORT or not (self._narrow or is_data(value)):
                is_named = isinstance(value, dict) and not self._narrow and all(type(key) is str for key in value)
                most = len(value) + _SHORT  # Watching a list that keeps growing must not get ever slower.
                yield list(value) if is_named else range(len(value)), lambda: islice(_members(value), most)
        elif issubclass(kind, type):
            yield from () if self._narrow else _class_edges(value)
        elif not issubclass(kind, ModuleType) and _package(kind) not in _NEVER_ENTERED:
            if type(attributes := getattr(value, "__dict__", None)) is dict:
                yield attributes, attributes.values
            if not self._narrow:
                yield from _code_edges(value) if kind is FunctionType else _instance_edges(value)


def is_data(value: Any) -> bool:
    """Whether `value`, judged by its first members, neither is nor holds a generator, a transform or a data set."""
    if isinstance(value, _CONTAINERS):
        return all(member is value or is_data(member) for member in islice(_members(value), 4))
    if isinstance(value, (*_ATOMS, np.ndarray, torch.Tensor)):
        return True
    return not (isinstance(value, rng.Generator | torch.utils.data.Dataset) or callable(value))


def is_of_a_library(value: Any) -> bool:
    """Whether the class of `value` comes from an installed package, and not from Python or the user's own code."""
    kind = type(value)
    return _package(kind) not in sys.stdlib_module_names and _is_installed(sys.modules.get(kind.__module__))


def _is_generator(value: Any) -> bool:
    return not _GENERATORS.isdisjoint(type(value).__mro__)  # `isinstance` is slow for torch's, and wakes lazy proxies.


def _members(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _fixed(**members: Any) -> tuple[Iterable[object], Members]:
    return members, members.values


def _instance_edges(value: Any) -> _Edges:
    if _package(kind := type(value)) in sys.stdlib_module_names or _package(kind) in ("torch", "numpy"):
        if isinstance(value, staticmethod | classmethod | property):
            yield _fixed(function=value.fget if isinstance(value, property) else value.__func__)
        return
    yield _fixed(__class__=kind)
    if slots := [name for base in kind.__mro__ for name, x in vars(base).items() if type(x) is MemberDescriptorType]:
        yield slots, lambda: [getattr(value, name, None) for name in slots]


def _class_edges(kind: type) -> _Edges:
    if _package(kind) in sys.stdlib_module_names or _package(kind) in ("torch", "numpy", *_NEVER_ENTERED):
        return
    namespace = vars(kind)
    if _is_installed(sys.modules.get(kind.__module__)):
        names = [name for name, x in namespace.items() if name in _ENTRY_POINTS or _is_generator(x)]
        yield names, partial(map, namespace.get, names)
    else:
        yield namespace, namespace.values
    yield (f"base{index}" for index in range(len(kind.__bases__))), kind.__bases__.__iter__


def _code_edges(function: FunctionType) -> _Edges:
    code, scope = function.__code__, function.__globals__
    yield _fixed(__defaults__=function.__defaults__, __kwdefaults__=function.__kwdefaults__)
    if function.__closure__:
        yield code.co_freevars, partial(map, _contents, function.__closure__)
    names = sorted(set(_names_in(code)))
    if _is_installed(sys.modules.get(scope.get("__name__", ""))):
        names = [name for name in names if _is_generator(scope.get(name))]
    scopes = [scope]
    for each in scopes:  # The list grows by the modules that are named, as `utils` is in `utils.rng`.
        yield names, partial(map, each.get, names)
        modules = [module for name in names if type(module := each.get(name)) is ModuleType]
        scopes += [vars(x) for x in modules if not _is_installed(x) and all(vars(x) is not y for y in scopes)]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not set.
        return None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_installed(module: ModuleType | None) -> bool:
    package = getattr(module, "__name__", "").partition(".")[0]
    if package in sys.stdlib_module_names or package in _NEVER_ENTERED:
        return True
    return package != "__main__" and "-packages" in (getattr(module, "__file__", None) or "")
