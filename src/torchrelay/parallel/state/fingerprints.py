"""Short values that are equal for equal data, in whichever process or shard that was made."""

import array
import inspect
import numbers
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Set
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from torchrelay._torch import private, trees
from torchrelay._torch.tensors import digests, is_plain
from torchrelay.parallel import origins

# What changes inside, with no change to the objects that it refers to.
OPAQUE = (np.ndarray, bytearray, array.array, torch.Generator, random.Random, np.random.RandomState)


def fingerprint(value: Any) -> tuple[int, ...]:
    """Of the numbers, texts, arrays and tensors in `value`, at any depth. It is empty if there are none."""
    tensors: list[Tensor] = []
    entered: dict[int, Any] = {}

    def describe(item: Any) -> str:
        if isinstance(item, (*trees.SCALARS, np.generic, numbers.Number)):
            return f"{item!r},"
        if isinstance(item, Tensor):
            if is_plain(item):
                tensors.append(item)
            return ""
        if isinstance(item, OPAQUE):
            return f"{digest(item)},"
        if callable(item) or id(item) in entered:
            return ""
        if not isinstance(item, tuple):
            entered[id(item)] = item
        parts = map(describe, _parts(item))
        return "".join(sorted(parts) if isinstance(item, Set) else parts)

    text = describe(value)
    return *[xxhash.xxh3_64_intdigest(text.encode())] * bool(text), *digests(tensors)


def digest(item: Any) -> int:
    """Changes with the inside of an `OPAQUE` object, an iterator, or a tensor that is not dense."""
    if isinstance(item, Tensor):
        return private.versions([item])[0]
    if isinstance(item, Iterator):
        variables = inspect.getgeneratorlocals(item) if inspect.isgenerator(item) else {}
        plain = [value if type(value) in trees.SCALARS else id(value) for value in variables.values()]
        return hash((repr((item, plain)), operator.length_hint(item)))
    if isinstance(item, np.ndarray) and item.dtype.hasobject:
        return hash(tuple(map(id, item.flat)))
    if isinstance(item, np.ndarray) and item.flags.forc:
        return xxhash.xxh3_64_intdigest(item.ravel("K").view(np.uint8).data, hash((item.shape, item.dtype.num)) % 2**64)
    if isinstance(item, torch.Generator):
        item = item.get_state().numpy()
    return xxhash.xxh3_64_intdigest(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))


def slot_names(item: Any) -> list[str]:
    """Of an object whose class has `__slots__`."""
    tables = (table for table in map(vars, type(item).__mro__) if "__slots__" in table)
    return [name for table in tables for name, member in table.items() if isinstance(member, MemberDescriptorType)]


def _parts(item: Any) -> list[Any]:
    if isinstance(item, Mapping):  # A hook's key is a serial number.
        return [pair for pair in item.items() if not callable(pair[1])]
    if isinstance(item, list | tuple | deque | Set):
        return list(item)
    is_pythons = origins.package_of(str(type(item).__module__)) in sys.stdlib_module_names
    if is_pythons and not isinstance(item, SimpleNamespace):  # A module, a logger or a thread holds no results.
        return []
    return [*getattr(item, "__dict__", {}).values(), *(getattr(item, name, None) for name in slot_names(item))]
