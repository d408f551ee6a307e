"""Turns the bytes of a `.t7` file into values."""

import contextlib
import io
import mmap
import struct
from collections.abc import Generator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import numpy as np

from torchrelay._errors import TorchrelayError
from torchrelay.formats.core import limits
from torchrelay.formats.core import storage as stored
from torchrelay.formats.source import StrPath, as_path
from torchrelay.formats.t7 import matches
from torchrelay.formats.t7 import values as lua
from torchrelay.formats.t7.decoding import (
    AsciiDecoder,
    BinaryDecoder,
    Malformed,
    Truncated,
    python_number,
    python_string,
)

_SMALL_FILE = 1 << 18  # is read whole: each mapping holds a file descriptor, and data sets have thousands of files
_SCALARS, _PLAIN_KEYS, _POSITIONS = {str, int, float}, {str, int}, {int}
_INDEXED = {lua.TABLE, lua.OBJECT, lua.OLD_FUNCTION, lua.FUNCTION}
_UNHASHABLE = (list, dict, np.ndarray)

# A container being read. It yields the reader of a nested container, and is sent that container.
Nested = Generator[Any, Any, Any]


@dataclass
class Document:
    """A file's value, and how it was encoded."""

    name: str
    value: Any
    mode: str
    long_size: int
    classes: list[str]


class _UnknownBody(Malformed):
    pass


def load(path: StrPath) -> Any:
    """Read the value in a Torch7 file, in any mode and from any machine. No Lua code is run.

    A table is a list if its keys are 1..n and otherwise a dict. A tensor is a NumPy array that maps the file; changing
    it leaves the file alone.

    Example:
        model = torch7.load("model.t7")
        model.modules[0].weight.shape
    """
    return load_document(path).value


def load_document(path: StrPath) -> Document:
    with stored.Files() as files:
        return parse(files.open(as_path(path)))


def parse(file: stored.Bytes) -> Document:
    head = bytes(stored.read(file, 0, min(file.size, 512)))
    if not matches(head):
        raise _not_torch7(file.name, head)
    decoder, long_sizes = (BinaryDecoder, (8, 4)) if head[0] <= lua.FUNCTION else (AsciiDecoder, (8,))
    memory = _memory(file)
    failures: list[_Parser] = []
    # Nothing records the size of a long, or that a class writes two values. Only the right guess ends with the file.
    for guess_subclasses in (False, True):
        for long_size in long_sizes:
            parser = _Parser(decoder(file, _stream(file), memory, long_size), guess_subclasses)
            with contextlib.suppress(Malformed):
                return Document(file.name, parser.run(), decoder.mode, long_size, sorted(parser.classes))
            failures.append(parser)
        if not any(parser.saw_gpu_list for parser in failures):
            break
    raise max(failures, key=lambda parser: parser.records).error()


def _stream(file: stored.Bytes) -> io.BufferedReader:
    """Records are a few bytes each, and small reads are much faster on a real file than on one written in Python."""
    if not isinstance(file, stored.File):
        return stored.stream(file)
    raw = io.FileIO(file.handle.fileno(), closefd=False)
    raw.seek(0)
    return io.BufferedReader(raw)


def _memory(file: stored.Bytes) -> Any:
    if isinstance(file, stored.File) and file.size > _SMALL_FILE:
        with contextlib.suppress(OSError, ValueError):  # some file systems cannot map
            return mmap.mmap(file.handle.fileno(), file.size, access=mmap.ACCESS_COPY)
    return stored.read(file, 0, file.size)


def _not_torch7(name: str, head: bytes) -> TorchrelayError:
    if not head:
        return stored.truncated(name, "it is empty, and ends at offset 0")
    if head.startswith((b"\x80", b"PK")) or head[257:262] == b"ustar":
        advice = "It looks like a PyTorch file (a pickle, zip or tar). Open it with torchrelay.load or torch.load."
    elif head.startswith(b"version https://git-lfs"):
        advice = "It is a Git LFS pointer. Run `git lfs pull` to fetch the file itself."
    elif head.startswith(b"\x1f\x8b"):
        advice = "It is compressed with gzip. Unpack it first."
    else:
        advice = f"No Lua value starts with {head[:4]!r}, found at offset 0. Check the path, or copy the file again."
    return TorchrelayError(f"{name} is not a Torch7 file. {advice}")


def is_data_parallel(class_name: str) -> bool:
    return "DataParallel" in class_name and class_name.rpartition(".")[2] not in ("Basic", "Threads")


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


class _Parser:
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
            value = self._drive()
            self.decoder.finish()
        except (Malformed, struct.error) as error:
            cause = error if isinstance(error, Malformed) else Truncated("the file ends inside a record")
            self._failure = cause, self.decoder.stream.tell()
            self._known.clear()
            raise cause from None
        if self._became_lists:
            value = lua.substitute(value, {id(old): new for old, new in self._became_lists})
        return value

    def error(self) -> TorchrelayError:
        (cause, offset), name = self._failure, self.decoder.file.name
        if isinstance(cause, _UnknownBody):
            return TorchrelayError(
                f"{name} cannot be read past offset {offset}: {cause}. Remove that object in Torch7, and save again."
            )
        return (stored.truncated if isinstance(cause, Truncated) else stored.damaged)(
            name, f"at offset {offset}, {cause}"
        )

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
        storage.cuda = cuda
        if storage._origin and cuda:
            storage._origin.device = "cuda"
        self.records += 1
        return storage

    def _tensor(self, index: int, prefix: str) -> lua.Array:
        decoder, (element, cuda) = self.decoder, lua.PREFIXES[prefix]
        dtype, rank = lua.ELEMENTS[element], decoder.integer()
        if not 0 <= rank <= limits.DIMENSIONS:
            raise Malformed(f"a tensor has {rank} dimensions")
        shape, strides, offset = decoder.longs(rank), decoder.longs(rank), decoder.longs(1)[0] - 1
        storage = self._storage_of_tensor(prefix)
        if not rank:
            tensor = lua.empty_tensor(dtype, cuda=cuda) if storage is None else np.ndarray(0, dtype, storage)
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
        body = yield self._body(name)
        # A subclass of DataParallelTable may have any name, and starts like its parent with a list of GPUs.
        gpu_list = type(body) is list and all(type(item) is int for item in body)
        self.saw_gpu_list |= gpu_list
        if (
            name == "nn.GPU"
            or (is_data_parallel(name) and (gpu_list or not body))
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
