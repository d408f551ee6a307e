"""Presents Lua values as the tree of lazy tensors that every format yields."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrelay.formats.core import storage as stored
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.tensor import StridedTensor
from torchrelay.formats.core.tree import Contents, Inert
from torchrelay.formats.t7 import values as lua
from torchrelay.formats.t7.reader import Document


@dataclass(eq=False, kw_only=True)
class Torch7Contents(Contents):
    document: Document


class LuaList(list[Any]):
    first_position = 1  # in dotted keys


def contents_of(document: Document) -> Torch7Contents:
    name = f"Torch7 {document.mode}" + (", 4-byte longs" if document.long_size == 4 else "")
    return Torch7Contents(name, _tree(document), classes=document.classes, bare=True, document=document)


def lazy_tensor(file_name: str, array: lua.Array) -> StridedTensor:
    """A view of the file's bytes where there is one, and otherwise of the array's."""
    storage = lua.storage_of(array)
    place = None if storage is None else lua.placement(array, storage)
    if storage is None or place is None:
        storage, place = np.ascontiguousarray(array).reshape(-1).view(lua.Storage), (0, ())
    if storage._origin is None:
        memory = stored.Memory(file_name, np.asarray(storage).view(np.uint8))
        storage._origin = stored.Storage(memory, 0, storage.nbytes, device="cuda" if storage.cuda else "cpu")
    offset, strides = place
    return StridedTensor(storage._origin, DTYPES[array.dtype.name], array.shape, strides or None, offset)


def _tree(document: Document) -> Any:
    values = list(lua.walk(document.value))
    nodes = {id(value): _node(document.name, value) for value in values}

    def node(value: Any) -> Any:
        return nodes.get(id(value), value)

    for value in values:
        if isinstance(value, dict):
            node(value).update((node(key), node(item)) for key, item in value.items())
        elif isinstance(value, list):
            node(value).extend(map(node, value))
        elif isinstance(value, lua.Object):
            node(value).state = node(value.fields)
    return node(document.value)


def _node(file_name: str, value: Any) -> Any:
    """A value's counterpart, still empty if it is a container."""
    match value:
        case np.ndarray():
            return lazy_tensor(file_name, value)
        case dict():
            return {}
        case list():
            return LuaList()
        case lua.Object():
            return Inert(value.class_name)
        case lua.TdsCounter():
            return value.value
    return Inert("Lua function" if isinstance(value, lua.Function) else "Lua key")
