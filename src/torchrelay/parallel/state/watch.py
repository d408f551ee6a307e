"""Notices changes to a module, between calls and in `forward`. A replica that missed one would be silently wrong."""

import gc
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from torchrelay._torch import private, trees
from torchrelay._torch.tensors import is_dense
from torchrelay.parallel import origins
from torchrelay.parallel.state.containers import SIZED, Containers, Variables, are_identical, is_same
from torchrelay.parallel.state.fingerprints import OPAQUE, digest, slot_names

PARAMETERS, BUFFERS, ATTRIBUTES = "parameters", "buffers", "attributes"

_MISSING = object()
_MOST_COPIED_BYTES = 1 << 20
_FIXED = (*trees.SCALARS, tuple, frozenset, PurePath, type, FunctionType, BuiltinFunctionType, ModuleType, CodeType)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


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
    elsewhere: list[Any]  # for each other object that has changed, what is new in it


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
        # The buffers of stock normalisation layers, which the engine itself makes alike on every shard. Not the
        # module's own: its `forward` is looked up before that has a stand-in.
        self.statistics = {
            Slot(name, BUFFERS, buffer)
            for name, layer in self._descendants.items()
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
        self._variables = inventory.variables
        code = {*inventory.code, *(base for layer in self.layers.values() for base in type(layer).__mro__)}
        self._classes = [item for item in code if isinstance(item, type)]
        self._sort_out(self._mutable_objects(inventory))
        self._others += code - set(self._classes)
        self.tensors: dict[Slot, Tensor] = {}
        self.refresh()

    @property
    def layers(self) -> dict[str, nn.Module]:
        root = self._root()
        return self._descendants if root is None else {"": root, **self._descendants}

    def get(self, slot: Slot) -> Any:
        return self._tables.get(slot[:2], {}).get(slot.name)

    def has(self, slot: Slot) -> bool:
        return slot.name in self._tables.get(slot[:2], ())

    def put(self, slot: Slot, value: Any) -> None:
        self._tables[slot[:2]][slot.name] = value

    def refresh(self) -> None:
        """Take the module as it is now for unchanged."""
        self._snapshot, self._digests = self.containers.snapshot(), list(map(digest, self.opaque))
        self._code, known = self._look_at_code(), self.tensors
        self.tensors = {
            slot: value
            for place, table in self._tables.items()
            for name, value in table.items()
            if isinstance(value, Tensor) and (known.get(slot := Slot(*place, name)) is value or is_dense(value))
        }
        in_slots = {id(tensor): slot.layer for slot, tensor in self.tensors.items()}
        loose = {Slot("", "", str(i)): t for i, t in enumerate(self._inventoried) if id(t) not in in_slots}
        self.all_tensors = self.tensors | loose
        bulky = {
            id(tensor)
            for slot, tensor in self.all_tensors.items()
            if isinstance(tensor, nn.Parameter) or slot.table == PARAMETERS or tensor.nbytes > _MOST_COPIED_BYTES
        }
        self.bulky = {slot: tensor for slot, tensor in self.all_tensors.items() if id(tensor) in bulky}
        self.single_numbers = {slot: tensor for slot, tensor in self.all_tensors.items() if tensor.numel() == 1}
        self.tensor_ids = set(map(id, self.all_tensors.values()))
        self.layer_names = in_slots | {id(layer): name for name, layer in self.layers.items()}

    def changes(self) -> Changes:
        """In the module's data."""
        before, now = self._snapshot, self.containers.snapshot()
        elsewhere = [new for old, new in zip(self._digests, map(digest, self.opaque), strict=True) if new != old]
        slots, deep = {}, False
        if now is not before:
            elsewhere += self.containers.differences(before, now)
            for place, table in self._tables.items():
                held = dict(before.contents(table))
                deep = deep or held.keys() != table.keys()
                for name, value in table.items():
                    if not is_same(old := held.get(name, _MISSING), value):
                        slots[Slot(*place, name)] = value
                        deep = deep or not is_simple(value) or isinstance(old, nn.Parameter)
            if not (slots or deep or elsewhere):  # It has only been given equal values.
                self._snapshot = now
        return Changes(slots, deep or bool(elsewhere), elsewhere)

    def has_other_code(self) -> bool:
        """Whether a function or a class has been replaced. It cannot tell while torch's have stand-ins."""
        return not are_identical(self._look_at_code(), self._code)

    def irreversible_change(self) -> Any:
        """An iterator that has advanced, or a tensor that is not dense and has been written to, or else `None`."""
        pairs = zip(self.opaque, self._digests, strict=True)
        return next((item for item, old in pairs if isinstance(item, Iterator | Tensor) and digest(item) != old), None)

    def state(self) -> Any:
        """A value that changes with any change other than in a tensor's values."""
        return self.containers.snapshot(), list(map(digest, self.opaque))

    def _mutable_objects(self, inventory: Inventory) -> list[Any]:
        objects = _without_temporaries(inventory.objects)
        found = {id(item): item for item in objects}
        for item in [*objects, *self.layers.values(), *inventory.code]:
            if isinstance(attributes := getattr(item, "__dict__", None), dict):
                # A __getstate__ may have given the pickler copies of these.
                found |= {id(value): value for value in attributes.values() if isinstance(value, dict | list | set)}
                found[id(attributes)] = attributes
        # A library's globals, which one of its closures has brought along, are the library's business.
        ignored: list[Any] = [item for item in found.values() if type(item) is dict and "__builtins__" in item]
        ignored += [x for item in filter(private.is_compiler, objects) for x in (item, getattr(item, "__dict__", item))]
        ignored += *self._tables.values(), *self.layers.values()
        for key in (*map(id, ignored), *inventory.withheld, *inventory.swapped):
            found.pop(key, None)
        return [item for item in found.values() if not is_dense(item)]

    def _sort_out(self, objects: list[Any]) -> None:
        self.opaque: list[Any] = []
        self._others: list[Any] = []
        # torch's classes have stand-ins while a shard runs, even if it was built from source.
        own = (cls for cls in self._classes if origins.package_of(str(cls.__module__)) not in ("torch", "builtins"))
        holders: list[Any] = [Variables(cls) for cls in own if not origins.is_librarys(cls)]
        for item in objects:
            is_iterator = isinstance(item, Iterator) and type(item).__module__ in ("builtins", "itertools")
            if is_iterator or isinstance(item, (*OPAQUE, Tensor, np.random.Generator, np.random.BitGenerator)):
                self.opaque.append(item)
            elif isinstance(item, (*SIZED, CellType)):
                holders.append(item)
            else:
                self._others.append(item)
                holders += [Variables(item, dict.fromkeys(names)) for names in [slot_names(item)] if names]
        files: dict[int, Variables] = {}
        for namespace, name in self._variables:
            if type(namespace) is dict and not callable(namespace.get(name)):
                files.setdefault(id(namespace), Variables(namespace)).names[name] = None
        holders += files.values()
        self.containers = Containers(list(self._tables.values()), holders)

    def _look_at_code(self) -> list[Any]:
        return [
            *map(type, self.layers.values()),
            *chain.from_iterable(vars(cls).values() for cls in self._classes),
            *gc.get_referents(*self._others),
            *(namespace.get(name, _MISSING) for namespace, name in self._variables),
        ]


def _without_temporaries(objects: list[Any]) -> list[Any]:
    """Take over `objects`, less the immutable ones and the state dictionaries that were made only for the pickle."""
    objects[:] = [item for item in objects if not isinstance(item, _FIXED)]
    objects.append([])  # the measure of an object that nothing else refers to
    counts = [sys.getrefcount(item) for item in objects]
    return [item for item, count in zip(objects, counts, strict=True) if count > counts[-1]]
