"""Turns values into the bytes of a `.t7` file."""

import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from torchrelay._errors import UsageError
from torchrelay._fs import StrPath, as_location, atomic_file
from torchrelay.formats.core import storage as stored
from torchrelay.formats.t7 import values as lua

_ELEMENT_NAMES = {dtype: name for name, dtype in lua.ELEMENTS.items()}
_INT, _DOUBLE = struct.Struct("<i").pack, struct.Struct("<d").pack


def save(path: StrPath, value: object, *, mode: str = "binary", long_size: int = 8) -> None:
    """Write `value` for Torch7's `torch.load`. The file appears whole or not at all.

    Args:
        path: The file to write or replace.
        value: Numbers, strings, lists, dicts and NumPy arrays, or anything that `load` returns. Cycles and sharing
            are kept. As in Torch7, a view of a loaded tensor is saved with its whole storage, and its `.copy()` is not.
        mode: "binary" or "ascii".
        long_size: 8, or 4 for Torch7 on Windows and on 32-bit systems.

    Raises:
        UsageError: Torch7 has no form for something in `value`.

    Example:
        torch7.save("data.t7", {"images": np.zeros((10, 28, 28), np.uint8), "classes": ["cat", "dog"]})
    """
    if mode not in ("binary", "ascii") or long_size not in (4, 8):
        raise UsageError(f"mode must be 'binary' or 'ascii' and long_size 4 or 8, not {mode!r} and {long_size!r}.")
    with atomic_file(as_location(path)) as out:
        (AsciiWriter if mode == "ascii" else Writer)(out, long_size).write(value)


class Writer:
    """Writes one value in binary mode."""

    def __init__(self, out: BinaryIO, long_size: int = 8) -> None:
        self._put: Callable[[Any], object] = out.write
        self._long_size = long_size
        self._indices: dict[int, int] = {}
        self._alive: list[Any] = []  # a temporary's id must not be given to another
        self._shared: dict[int, lua.Storage] = {}

    def write(self, root: Any) -> None:
        self._shared = _shared_memory(root)
        open_containers = [iter(root if isinstance(root, lua.Several) else [root])]
        while open_containers:
            for value in open_containers[-1]:
                if (content := self._value(value)) is not None:
                    open_containers.append(iter(content))
                    break
            else:
                open_containers.pop()

    def class_of(self, storage: lua.Storage) -> str:
        """The class that a storage is written as, less its last word."""
        dtype = np.dtype("u1") if storage.dtype == bool else storage.dtype.newbyteorder("<")
        if dtype not in _ELEMENT_NAMES:
            known = ", ".join(dtype.name for dtype in _ELEMENT_NAMES)
            raise UsageError(f"Torch7 has no tensor of {storage.dtype}. Convert the array to one of {known}.")
        if storage.cuda and storage.opencl and dtype == np.float32:
            return lua.OPENCL
        return lua.class_prefix(_ELEMENT_NAMES[dtype], storage.cuda)

    def blocks(self, storage: lua.Storage) -> Iterator[lua.Array]:
        """A storage's elements, a bounded number at a time."""
        flat, step = np.asarray(storage).reshape(-1), stored.CHUNK_BYTES // storage.itemsize
        return (flat[start : start + step] for start in range(0, len(flat), step))

    def _integer(self, value: int) -> None:
        self._put(_INT(value))

    def _number(self, value: float) -> None:
        self._put(_DOUBLE(value))

    def _raw(self, data: bytes) -> None:
        self._put(data)

    def _elements(self, blocks: Iterable[lua.Array], element: str) -> None:
        narrow = element == "Long" and self._long_size == 4
        for block in blocks:
            data = np.ascontiguousarray(block, "<i4" if narrow else lua.ELEMENTS[element])
            if narrow and (data != block).any():
                raise UsageError("A size or a LongTensor's element does not fit in 4 bytes. Use long_size=8.")
            self._put(data.view(np.uint8).data)

    def _longs(self, *values: int) -> None:
        self._elements([np.array(values, np.int64)] if values else [], "Long")

    def _text(self, text: str | bytes) -> None:
        try:
            data = text.encode(errors="surrogateescape") if isinstance(text, str) else text
        except UnicodeEncodeError:
            raise UsageError(f"The string {text[:40]!r} is not valid Unicode. Save it as bytes.") from None
        self._integer(len(data))
        self._raw(data)

    def _value(self, value: Any) -> Iterable[Any] | None:
        """Write a value's own record, and return the values that must follow it."""
        if isinstance(value, lua.Key):
            return [value.value]
        if isinstance(value, str | bytes):
            self._integer(lua.STRING)
            self._text(value)
        elif isinstance(value, bool | np.bool_):
            self._integer(lua.BOOLEAN)
            self._integer(int(value))
        elif isinstance(value, int | float | np.integer | np.floating):
            self._integer(lua.NUMBER)
            self._number(_double(value))
        elif value is None:
            self._integer(lua.NIL)
        elif isinstance(value, np.ndarray) and not value.ndim:
            return [value.item()]
        elif isinstance(value, lua.Function):
            if self._begin(value.tag, value):
                self._text(value.bytecode)
                return [value.upvalues]
        elif isinstance(value, np.ndarray | lua.Object | lua.TdsHash | lua.TdsVec | lua.TdsCounter):
            if self._begin(lua.OBJECT, value):
                return self._object(value)
        elif isinstance(value, Mapping | list | tuple):
            if self._begin(lua.TABLE, value):
                content = _pairs(value)
                self._integer(len(content) // 2)
                return content
        else:
            raise UsageError(
                f"Torch7 has no form for a {type(value).__name__}. Give numbers, strings, lists, dicts and NumPy "
                "arrays (for a PyTorch tensor, its .numpy(force=True))."
            )
        return None

    def _begin(self, tag: int, value: Any) -> bool:
        """Write the tag and the index, and say whether the value is new."""
        self._integer(tag)
        if tag == lua.OLDEST_FUNCTION:
            return True
        new = id(value) not in self._indices
        if new:
            self._alive.append(value)
            self._indices[id(value)] = len(self._alive)
        self._integer(self._indices[id(value)])
        return new

    def _class(self, name: str, version: int) -> None:
        self._text(f"V {version}")
        self._text(name)

    def _object(self, value: Any) -> Iterable[Any] | None:
        if isinstance(value, lua.Object):
            self._class(value.class_name, value.class_version)
            if value.class_name == lua.TIMER:
                return None
            return [value.fields] if value.preamble is None else [value.preamble, value.fields]
        if isinstance(value, lua.Storage):
            prefix = self.class_of(value)
            self._class(prefix + "Storage", 1)
            self._longs(value.size)
            self._elements(self.blocks(value), lua.PREFIXES[prefix][0])
            return None
        if isinstance(value, np.ndarray):
            return self._tensor(value)
        if isinstance(value, lua.TdsCounter):
            self._class("tds.AtomicCounter", 0)
            self._longs(value.value)
            return None
        is_hash = isinstance(value, lua.TdsHash)
        content = _pairs(value) if is_hash else value
        self._class("tds.Hash" if is_hash else "tds.Vec", 0)
        self._longs(len(content) // 2 if is_hash else len(content))
        return content

    def _tensor(self, tensor: lua.Array) -> Iterable[Any]:
        storage = lua.storage_of(tensor)
        if storage is None:
            storage = self._shared.get(id(_owner(tensor)))
        place = None if storage is None else lua.placement(tensor, storage)
        if storage is None or place is None:
            packed = np.ascontiguousarray(tensor)
            storage = packed.reshape(-1).view(lua.Storage)
            storage._absent = not tensor.size
            place = 0, tuple(int(np.prod(packed.shape[axis + 1 :])) for axis in range(packed.ndim))
        offset, strides = place
        self._class(self.class_of(storage) + "Tensor", 1)
        self._integer(tensor.ndim if tensor.size else 0)
        if tensor.size:
            self._longs(*tensor.shape)
            self._longs(*strides)
        self._longs(offset + 1)
        return [None if storage._absent else storage]


class AsciiWriter(Writer):
    def _integer(self, value: int) -> None:
        self._put(b"%d\n" % value)

    def _number(self, value: float) -> None:
        self._put(b"%.17g\n" % value)

    def _raw(self, data: bytes) -> None:
        self._put(data + b"\n" if data else b"")

    def _elements(self, blocks: Iterable[lua.Array], element: str) -> None:
        raw = element in ("Byte", "Char")
        form = {"Double": b"%.17g", "Float": b"%.9g", "Half": b"%.9g"}.get(element, b"%d")
        started = False
        for block in blocks:
            self._put(block.tobytes() if raw else b" " * started + b" ".join([form % item for item in block.tolist()]))
            started = True
        self._put(b"\n" * started)


class CpuWriter(Writer):
    """Writes GPU tensors as CPU ones and floating ones as `element`, streaming them from their file, which is open."""

    def __init__(self, out: BinaryIO, element: str, advance: Callable[[int], object]) -> None:
        super().__init__(out)
        self._element, self._advance = element, advance
        self.overflows = 0  # doubles that were too large for a float

    def class_of(self, storage: lua.Storage) -> str:
        return f"torch.{self._element if storage.dtype.kind == 'f' else lua.PREFIXES[super().class_of(storage)][0]}"

    def blocks(self, storage: lua.Storage) -> Iterator[lua.Array]:
        for chunk in storage._origin.chunks(0, storage.nbytes) if storage._origin else super().blocks(storage):
            block = np.frombuffer(chunk, storage.dtype)
            if block.dtype == np.float64 and self._element == "Float":
                block, overflows = lua.to_floats(block)
                self.overflows += overflows
            yield block
            self._advance(chunk.nbytes)


def _double(number: Any) -> float:
    if isinstance(number, int | np.integer) and (int(number).bit_length() > 1023 or float(number) != int(number)):
        raise UsageError("An integer is too large for a Lua number to hold exactly. Put it in an int64 array.")
    return float(number)


def _pairs(table: Any) -> list[Any]:
    """Keys and values in turn. In Lua an entry whose value is nil does not exist."""
    content: list[Any] = []
    for key, value in table.items() if isinstance(table, Mapping) else enumerate(table, 1):
        if key is None or (isinstance(key, float) and key != key):
            raise UsageError(f"A Lua table cannot have {key} as a key. Remove that entry.")
        if isinstance(key, bytes) and key.decode(errors="surrogateescape") in table:
            raise UsageError(f"A dict has {key!r} as bytes and as a string, one key in Lua. Remove one.")
        if value is not None:
            content += key, value
    return content


def _owner(array: lua.Array) -> lua.Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _shared_memory(root: Any) -> dict[int, lua.Storage]:
    """One storage for each array that several of the caller's own arrays view, by that array's id."""
    owners = [_owner(value) for value in lua.walk(root) if lua.is_tensor(value) and lua.storage_of(value) is None]
    uses = Counter(map(id, owners))
    return {
        id(owner): owner.ravel("K").view(lua.Storage) for owner in owners if uses[id(owner)] > 1 and owner.flags.forc
    }
