"""Notices changes to a module between calls. A replica that missed one would be silently wrong.

It remembers which objects every container in the module holds, and compares them by identity, in a few calls into C.
"""

import array
import gc
import pickle
import random
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from torchrelay._torch import private, trees
from torchrelay._torch.tensors import digests, is_dense

PARAMETERS, BUFFERS, ATTRIBUTES = "parameters", "buffers", "attributes"

_MISSING = object()
_MOST_COPIED_BYTES = 1 << 20
_FIXED = (*trees.SCALARS, tuple, frozenset, type, FunctionType, BuiltinFunctionType, ModuleType, CodeType)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_OPAQUE = (np.ndarray, bytearray, array.array, Tensor, torch.Generator, random.Random, np.random.RandomState)


class Slot(NamedTuple):
    """Where a layer keeps one parameter, buffer or attribute."""

    layer: str
    table: str  # PARAMETERS, BUFFERS or ATTRIBUTES; empty for what no layer holds directly
    name: str

    def __str__(self) -> str:
        return f"{self.layer}.{self.name}" if self.layer else self.name

    def describe(self) -> str:
        return repr(str(self)) if self.table else "a container or tensor that the module or a hook refers to"


ELSEWHERE = Slot("", "", "")


class Changes(NamedTuple):
    slots: dict[Slot, Any]  # those that hold another value now
    deep: bool  # Something changed that setting scalars and tensors in slots would not reproduce.
    arrivals: list[Any]  # objects that have appeared anywhere but in a slot


@dataclass
class Inventory:
    """What a module consists of besides its layers, as pickling it has found."""

    pickled: bytes = b""
    tensors: list[Tensor] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)
    code: list[Any] = field(default_factory=list)  # functions and classes, whose own attributes count
    variables: list[tuple[Mapping[str, Any], str]] = field(default_factory=list)  # globals and class attributes
    withheld: dict[int, Any] = field(default_factory=dict)  # by id: bulky data that the code never names
    gathered: list[Tensor] = field(default_factory=list)  # FSDP2's weights, which are in the layers only as they run
    swapped: dict[int, Any] = field(default_factory=dict)  # by id: the containers that FSDP2 swaps those into


def is_simple(value: Any) -> bool:
    return type(value) in trees.SCALARS or is_dense(value)


class Watch:
    """Watches the layers of `module`, and all that `inventory` lists. It does not keep the module itself alive."""

    def __init__(self, module: nn.Module, inventory: Inventory) -> None:
        self._root = weakref.ref(module)
        self._descendants = {name: layer for name, layer in module.named_modules() if name}
        self.containers: Any = None  # for `Isolation` to fill in
        # The buffers of stock normalisation layers, which the engine itself makes alike on every shard.
        self.statistics = {
            Slot(name, BUFFERS, buffer)
            for name, layer in self.layers.items()
            if type(layer).forward in (private.BatchNorm.forward, private.InstanceNorm.forward)
            for buffer in _STATISTICS
        }
        self._inventoried, self.gathered = inventory.tensors, inventory.gathered
        self._tables: dict[tuple[str, str], dict[str, Any]] = {
            (name, kind): table
            for name, layer in self.layers.items()
            for kind, table in (
                (PARAMETERS, private.parameter_table(layer)),
                (BUFFERS, private.buffer_table(layer)),
                (ATTRIBUTES, vars(layer)),
            )
            if isinstance(table, dict) and not (kind == PARAMETERS and id(table) in inventory.swapped)
        }
        self.variables = inventory.variables
        # The classes and the variables' names that it watches. Some of those have stand-ins while a shard runs.
        self.outside = {name for _, name in self.variables} | {id(item) for item in inventory.code}
        self._classes = [vars(item) for item in inventory.code if isinstance(item, type)]
        self._sort_out(_without_temporaries(inventory.objects), inventory.withheld | inventory.swapped)
        self._others += [item for item in inventory.code if isinstance(item, FunctionType)]
        self.tensors: dict[Slot, Tensor] = {}
        self.refresh()

    @property
    def layers(self) -> dict[str, nn.Module]:
        root = self._root()
        return self._descendants if root is None else {"": root, **self._descendants}

    def mutable_objects(self) -> list[Any]:
        return [*self._tables.values(), *self._dicts, *self._empty, *self._others, *self._opaque]

    def get(self, slot: Slot) -> Any:
        return self._tables.get(slot[:2], {}).get(slot.name)

    def has(self, slot: Slot) -> bool:
        return slot.name in self._tables.get(slot[:2], ())

    def put(self, slot: Slot, value: Any) -> None:
        self._tables[slot[:2]][slot.name] = value

    def refresh(self) -> None:
        """Take the module as it is now for unchanged."""
        self._copies = {place: dict(table) for place, table in self._tables.items()}
        self._shallow, self._code, self._data = self._look_at_slots(), self._look_at_code(), self._look_at_data()
        self._contents = self._look_inside()
        known = self.tensors
        self.tensors = {
            slot: value
            for place, table in self._copies.items()
            for name, value in table.items()
            if isinstance(value, Tensor) and (known.get(slot := Slot(*place, name)) is value or is_dense(value))
        }
        in_slots = {id(tensor): slot.layer for slot, tensor in self.tensors.items()}
        loose = {Slot("", "", str(i)): t for i, t in enumerate(self._inventoried) if id(t) not in in_slots}
        self.all_tensors = self.tensors | loose
        self.bulky = {
            slot: tensor
            for slot, tensor in self.all_tensors.items()
            if isinstance(tensor, nn.Parameter) or slot.table == PARAMETERS or tensor.nbytes > _MOST_COPIED_BYTES
        }
        self.tensor_ids = set(map(id, self.all_tensors.values()))
        self.layer_names = in_slots | {id(layer): name for name, layer in self.layers.items()}

    def changes(self) -> Changes:
        data = self._look_at_data()
        deep = any(self._empty) or not _identical(data, self._data)
        arrivals = self._arrivals(data) if deep else []
        deep = deep or not _identical(self._look_at_code(), self._code) or self._look_inside() != self._contents
        slots = {}
        if not _identical(self._look_at_slots(), self._shallow):
            for place, table in self._tables.items():
                before = self._copies[place]
                deep = deep or before.keys() != table.keys()
                for name, value in table.items():
                    if not _same(old := before.get(name, _MISSING), value):
                        slots[Slot(*place, name)] = value
                        deep = deep or not is_simple(value) or isinstance(old, nn.Parameter)
        return Changes(slots, deep, arrivals)

    def identities(self) -> list[int]:
        """Numbers that change with any change other than in a tensor's values."""
        objects = chain(self._look_at_slots(), self._look_at_data())
        return [*map(id, objects), *map(len, self._empty), *self._look_inside()]

    def fingerprint_of_containers(self) -> tuple[Any, ...]:
        """Equal on replicas that have put equal data anywhere but in a slot. It is all empty if they have put none."""
        data = self._look_at_data()
        now, before = (Counter(repr(x) for x in each if type(x) in trees.SCALARS) for each in (data, self._data))
        before.update(repr(value) for table in self._dicts for key, value in table.items() if _is_compilers(key))
        opaque = zip(map(_fingerprint, self._opaque), self._contents[-len(self._opaque) :], strict=False)
        return (
            sorted((now - before).items()),
            *fingerprint(item for item in self._arrivals(data) if type(item) not in trees.SCALARS),
            sorted(new for new, old in opaque if new != old),
        )

    def _arrivals(self, data: list[Any]) -> list[Any]:
        known = set(map(id, self._data))
        filled = (
            [v for k, v in holder.items() if not _is_compilers(k)] if isinstance(holder, dict) else list(holder)
            for holder in self._empty
            if holder
        )
        return [item for item in data if id(item) not in known] + list(filter(None, filled))

    def _sort_out(self, objects: list[Any], withheld: Mapping[int, Any]) -> None:
        found = {id(item): item for item in objects}
        for item in [*objects, *self.layers.values()]:
            if isinstance(attributes := getattr(item, "__dict__", None), dict):
                # A __getstate__ may have given the pickler copies of these.
                found |= {id(value): value for value in attributes.values() if isinstance(value, dict | list | set)}
                found[id(attributes)] = attributes
        # A library's globals, which one of its closures has brought along, are the library's business.
        namespaces = [key for key, item in found.items() if type(item) is dict and "__builtins__" in item]
        for key in chain(map(id, self._tables.values()), map(id, self.layers.values()), namespaces, withheld):
            found.pop(key, None)
        for key in (
            id(each)
            for item in filter(private.is_compiler, objects)
            for each in (item, getattr(item, "__dict__", item))
        ):
            found.pop(key, None)
        self._empty: list[Any] = []  # Mostly hook tables. One that fills is a deep change.
        self._dicts: list[dict[Any, Any]] = []
        self._opaque: list[Any] = []
        self._others: list[Any] = []
        for item in found.values():
            if isinstance(item, dict):
                (self._dicts if item else self._empty).append(item)
            elif isinstance(item, (*_OPAQUE, np.random.BitGenerator)):
                self._opaque += [] if is_dense(item) else [item]
            else:
                (self._empty if type(item) in (list, set) and not item else self._others).append(item)

    def _look_at_slots(self) -> list[Any]:
        tables = self._tables.values()
        return [*chain.from_iterable(tables), *chain.from_iterable(map(dict.values, tables))]

    def _look_at_code(self) -> list[Any]:
        return [
            *map(type, self.layers.values()),
            *chain.from_iterable(self._dicts),
            *chain.from_iterable(attributes.values() for attributes in self._classes),
        ]

    def _look_at_data(self) -> list[Any]:
        return [
            *chain.from_iterable(map(dict.values, self._dicts)),
            *gc.get_referents(*self._others),
            *(namespace.get(name, _MISSING) for namespace, name in self.variables),
        ]

    def _look_inside(self) -> list[int]:
        lengths = [len(item) for item in chain(self._dicts, self._others) if type(item) in (dict, list)]
        return lengths + [_fingerprint(item) for item in self._opaque]


def fingerprint(values: Iterable[Any]) -> tuple[list[str], list[int]]:
    """Equal for equal numbers, arrays and tensors in `values`, and in their attributes, whatever the order."""
    values = [getattr(value, "__dict__", value) if _is_record(value) else value for value in values]
    try:
        template, tensors = trees.extract(values)
    except RecursionError:  # a container that holds itself
        return [], []
    plain = [repr(item) for item in template.objects() if isinstance(item, (*trees.SCALARS, np.generic))]
    arrays = [_fingerprint(item) for item in template.objects() if isinstance(item, np.ndarray)]
    return sorted(plain), sorted(digests(tensors) + arrays)


def _is_compilers(key: Any) -> bool:
    """`torch.compile` leaves marks on the tensors that it meets, and only in the shard in which it first does."""
    return isinstance(key, str) and key.startswith(private.COMPILER_MARK)


def _is_record(value: Any) -> bool:
    return not (callable(value) or isinstance(value, Tensor | ModuleType | Mapping | list | tuple))


def _without_temporaries(objects: list[Any]) -> list[Any]:
    """Take over `objects`, less the immutable ones and the state dictionaries that were made only for the pickle."""
    objects[:] = [item for item in objects if not isinstance(item, _FIXED)]
    objects.append([])  # the measure of an object that nothing else refers to
    counts = [sys.getrefcount(item) for item in objects]
    return [item for item, count in zip(objects, counts, strict=True) if count > counts[-1]]


def _identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in trees.SCALARS and old == new)


def _fingerprint(item: Any) -> int:
    if isinstance(item, Tensor):
        return private.versions([item])[0]
    if isinstance(item, np.ndarray) and item.dtype.hasobject:
        return hash(tuple(map(id, item.flat)))
    if isinstance(item, np.ndarray) and item.flags.forc:
        return xxhash.xxh3_64_intdigest(item.ravel("K").view(np.uint8).data, hash((item.shape, item.dtype.num)) % 2**64)
    if isinstance(item, torch.Generator):
        item = item.get_state().numpy()
    return xxhash.xxh3_64_intdigest(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
