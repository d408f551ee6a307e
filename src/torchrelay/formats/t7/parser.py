"""Turns the records of a `.t7` file into values."""

import struct
from collections.abc import Generator
from types import GeneratorType
from typing import Any

import numpy as np

from torchrelay._errors import FormatError
from torchrelay.formats.core import limits
from torchrelay.formats.core import storage as stored
from torchrelay.formats.t7 import values as lua
from torchrelay.formats.t7.decoding import BinaryDecoder, Malformed, Truncated, python_number, python_string

_SCALARS, _PLAIN_KEYS, _POSITIONS = {str, int, float}, {str, int}, {int}
_INDEXED = {lua.TABLE, lua.OBJECT, lua.OLD_FUNCTION, lua.FUNCTION}
_UNHASHABLE = (list, dict, np.ndarray)

# A container being read. It yields the reader of a nested container, and is sent that container.
Nested = Generator[Any, Any, Any]


class _UnknownBody(Malformed):
    pass


def _fill(table: dict[Any, Any], content: list[Any]) -> set[type]:
    """Put keys and values, which `content` has in turn, into `table`. Returns the keys' types."""
    keys, pairs = content[::2], iter(content)
    types = set(map(type, keys))
    if not types <= _PLAIN_KEYS:
        if any(key is None or (type(key) is float and key != key) for key in keys):
            raise Malformed("a table has nil or NaN as a key")
        numbers = {key for key in keys if type(key) in (int, float)}
        keys = content[::2] = [
            lua.Key(key) if isinstance(key, _UNHASHABLE) or (type(key) is bool and key in numbers) else key
            for key in keys
        ]
    for key in pairs:
        table[key] = next(pairs)
    if len(table) != len(keys):
        raise Malformed("a table has the same key twice")
    return types


class Parser:
    """One attempt at a file. Containers are read by generators, so that depth costs no Python stack."""

    def __init__(self, decoder: BinaryDecoder, guess_subclasses: bool) -> None:
        self.decoder, self.guess_subclasses = decoder, guess_subclasses
        self.classes: set[str] = set()
        self.saw_gpu_list = False
        self.records = 0  # tensors and storages read so far: the wrong size of long fails at the first of them
        self._known: dict[int, Any] = {}
        self._referenced: set[int] = set()
        self._became_lists: list[tuple[dict[Any, Any], list[Any]]] = []
        self._failure = Malformed(), 0

    def run(self) -> Any:
        try:
            value = self._all_values()
        except (Malformed, struct.error) as error:
            cause = error if isinstance(error, Malformed) else Truncated("the file ends inside a record")
            self._failure = cause, self.decoder.stream.tell()
            self._known.clear()
            raise cause from None
        if self._became_lists:
            value = lua.substitute(value, {id(old): new for old, new in self._became_lists})
        return value

    def error(self) -> FormatError:
        (cause, offset), name = self._failure, self.decoder.file.name
        if isinstance(cause, _UnknownBody):
            return FormatError(
                f"{name} cannot be read past offset {offset}: {cause}. Remove that object in Torch7, and save again."
            )
        return (stored.truncated if isinstance(cause, Truncated) else stored.damaged)(
            name, f"at offset {offset}, {cause}"
        )

    def _all_values(self) -> Any:
        values = [self._drive()]
        end = self.decoder.stream.tell()
        while not self.decoder.at_end():
            start = self.decoder.stream.tell()
            if self.decoder.integer() in _INDEXED and self.decoder.integer() == 1:
                self._known = {}  # the file was opened again to append, and its indices start afresh
                self._referenced.clear()
            self.decoder.stream.seek(start)
            values.append(self._drive())
            if values[-1] is None:
                break
        # Padding reads as nil. A table whose length is damaged leaves its last keys and values over.
        rest = values[1:]
        if (rest and rest[-1] is None) or (len(rest) > 1 and type(rest[-2]) in _SCALARS):
            self.decoder.stream.seek(end)
            raise Malformed(f"{self.decoder.file.size - end:,} bytes follow the value")
        return lua.Several(values) if rest else values[0]

    def _drive(self) -> Any:
        open_containers: list[Nested] = []
        value = self._value()
        while True:
            if type(value) is GeneratorType:
                open_containers.append(value)
                value = None
            elif not open_containers:
                return value
            try:
                value = open_containers[-1].send(value)
            except StopIteration as finished:
                open_containers.pop()
                value = finished.value

    def _value(self) -> Any:
        """The next value, or the generator that will read it."""
        decoder = self.decoder
        tag = decoder.integer()
        if tag == lua.NUMBER:
            return python_number(decoder.number())
        if tag == lua.STRING:
            return python_string(decoder.text())
        if tag == lua.BOOLEAN:
            return decoder.integer() == 1
        return None if tag == lua.NIL else self._referable(tag)

    def _referable(self, tag: int) -> Any:
        if tag not in _INDEXED:
            if tag == lua.OLDEST_FUNCTION:
                return self._function(tag, None)
            raise Malformed(f"{tag} is not the tag of any Lua value")
        index = self.decoder.integer()
        if index in self._known:
            self._referenced.add(index)
            return self._known[index]
        if tag == lua.TABLE:
            return self._table(index)
        return self._object(index) if tag == lua.OBJECT else self._function(tag, index)

    def _table(self, index: int) -> Any:
        table: dict[Any, Any] = {}
        self._known[index] = table
        length = 2 * self.decoder.integer()
        content = self.decoder.scalars(length)
        if len(content) == length:
            return self._finish_table(index, table, content)
        return self._rest_of_table(index, table, content, length)

    def _rest_of_table(self, index: int, table: dict[Any, Any], content: list[Any], length: int) -> Nested:
        yield from self._extend(content, length)
        return self._finish_table(index, table, content)

    def _finish_table(self, index: int, table: dict[Any, Any], content: list[Any]) -> Any:
        if _fill(table, content) != _POSITIONS or min(table) != 1 or max(table) != len(table):
            return table
        as_list = self._known[index] = list(map(table.__getitem__, range(1, len(table) + 1)))
        if index in self._referenced:  # by its own content, before it was known to be a list
            self._became_lists.append((table, as_list))
        return as_list

    def _extend(self, values: list[Any], length: int) -> Nested:
        """Read values until there are `length` of them."""
        if length < 0:
            raise Malformed("a table has a negative length")
        while len(values) < length:
            value = self._value()
            if type(value) is GeneratorType:
                value = yield value
            values.append(value)
            if not len(values) % 2 and type(value) in _SCALARS:  # one entry of scalars is seldom alone
                values += self.decoder.scalars(length - len(values))
        return values

    def _function(self, tag: int, index: int | None) -> Nested:
        function = lua.Function(self.decoder.text(), None, tag)
        if index is not None:
            self._known[index] = function
        function.upvalues = yield self._value()
        return function

    def _class(self) -> tuple[str, int]:
        name, version = self.decoder.text(), 0
        if name.startswith(b"V ") and name[2:].isdigit() and len(name) < 12:
            name, version = self.decoder.text(), int(name[2:])
        return name.decode(errors="surrogateescape"), version

    def _object(self, index: int) -> Any:
        name, version = self._class()
        if name.endswith("Tensor") and name.removesuffix("Tensor") in lua.PREFIXES:
            return self._tensor(index, name.removesuffix("Tensor"))
        if name.endswith("Storage") and name.removesuffix("Storage") in lua.PREFIXES:
            return self._storage(index, name.removesuffix("Storage"))
        self.classes.add(name)
        if name in ("tds.Hash", "tds_hash", "tds.Vec", "tds.AtomicCounter"):
            return self._tds(index, name)
        return self._instance(index, lua.Object(name, class_version=version))

    def _storage(self, index: int, prefix: str) -> lua.Storage:
        element, cuda = lua.PREFIXES[prefix]
        storage = self._known[index] = self.decoder.storage(element, self.decoder.longs(1)[0])
        storage.cuda, storage.opencl = cuda, prefix == lua.OPENCL
        if storage._origin and cuda:
            storage._origin.device = "cuda"
        self.records += 1
        return storage

    def _tensor(self, index: int, prefix: str) -> lua.Array:
        decoder, (element, _) = self.decoder, lua.PREFIXES[prefix]
        dtype, rank = lua.ELEMENTS[element], decoder.integer()
        if not 0 <= rank <= limits.DIMENSIONS:
            raise Malformed(f"a tensor has {rank} dimensions")
        shape, strides, offset = decoder.longs(rank), decoder.longs(rank), decoder.longs(1)[0] - 1
        storage = self._storage_of_tensor(prefix)
        if not rank:
            tensor = lua.empty_tensor(dtype, prefix) if storage is None else np.ndarray(0, dtype, storage)
        else:
            if storage is None or offset < 0 or min(shape) < 1 or min(strides) < 0:
                raise Malformed(f"a tensor of size {list(shape)} has an impossible size, stride, offset or storage")
            end = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if end > len(storage):
                raise Malformed(f"a tensor of size {list(shape)} reaches outside its storage of {len(storage):,}")
            try:
                steps = [stride * dtype.itemsize for stride in strides]
                tensor = np.ndarray(shape, dtype, storage, offset * dtype.itemsize, steps)
            except (ValueError, OverflowError):
                raise Malformed(f"a tensor has the impossible size {list(shape)}") from None
        self._known[index] = tensor
        self.records += 1
        return tensor

    def _storage_of_tensor(self, prefix: str) -> lua.Storage | None:
        tag = self.decoder.integer()
        if tag == lua.NIL:
            return None
        if tag == lua.OBJECT:
            index = self.decoder.integer()
            if index not in self._known and self._class()[0] == prefix + "Storage":
                return self._storage(index, prefix)
            known, (element, cuda) = self._known.get(index), lua.PREFIXES[prefix]
            if isinstance(known, lua.Storage) and (known.dtype, known.cuda) == (lua.ELEMENTS[element], cuda):
                return known
        raise Malformed(f"a {prefix}Tensor is not followed by a {prefix}Storage")

    def _tds(self, index: int, name: str) -> Nested:
        (count,) = self.decoder.longs(1)
        if name == "tds.AtomicCounter":
            self._known[index] = lua.TdsCounter(count)
        elif name == "tds.Vec":
            self._known[index] = lua.TdsVec()
            yield from self._extend(self._known[index], count)
        else:
            self._known[index] = lua.TdsHash()
            _fill(self._known[index], (yield from self._extend([], 2 * count)))
        return self._known[index]

    def _instance(self, index: int, instance: lua.Object) -> Nested:
        self._known[index] = instance
        name = instance.class_name
        if name == lua.TIMER:
            return instance
        body = yield self._body(name)
        # A subclass of DataParallelTable may have any name, and starts like its parent with a list of GPUs.
        gpu_list = type(body) is list and all(type(item) is int for item in body)
        self.saw_gpu_list |= gpu_list
        if (
            name == "nn.GPU"
            or (lua.is_data_parallel(name) and (gpu_list or not body))
            or (gpu_list and self.guess_subclasses)
        ):
            instance.preamble, body = body, (yield self._body(name))
        instance.fields = body if type(body) is dict else dict(lua.entries(body))
        return instance

    def _body(self, class_name: str) -> Any:
        try:
            is_table = self.decoder.integer() == lua.TABLE
        except Truncated:
            raise
        except Malformed:
            is_table = False
        if not is_table:
            raise _UnknownBody(f"the class {class_name!r} is damaged, or writes a body that only its own code can read")
        body = self._referable(lua.TABLE)
        if type(body) not in (GeneratorType, dict, list):
            raise Malformed(f"the fields of a {class_name!r} are not a table")
        return body
