"""Reads a pickle without running it: every class that it names becomes an inert stand-in.

This builds on the standard library's Python unpickler, and not its C one, because each step can be checked. The C one
takes gigabytes of memory on a file's say-so, and crashes when it hashes a deeply nested key.
"""

import contextlib
import functools
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from torchrelay._errors import FormatError
from torchrelay.formats.arrays import Array, pickled_array
from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.storage import Bytes, Files, Memory, Storage, damaged, truncated, well_formed
from torchrelay.formats.core.tree import Inert, Skipped, children, descendants, is_container
from torchrelay.formats.pytorch import rebuild
from torchrelay.formats.pytorch.rebuild import Global, Instance, Table

_LOADED_BYTES = 1 << 20  # longer strings are skipped
_KEY_PARTS = 1000


class Pickles(pickle._Unpickler):
    """Successive pickles in one file. `resolve` turns a persistent id into the thing that it stands for."""

    stack: list[Any]
    metastack: list[list[Any]]
    memo: dict[int, Any]
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, source: Bytes, files: Files, resolve: Callable[[Any], Any] | None = None) -> None:
        self.source, self.stream, self._files = source, storage.stream(source), files
        super().__init__(self.stream)
        self.read = self.stream.read
        self.readline = functools.partial(self.stream.readline, _LOADED_BYTES)
        self.classes: dict[str, None] = {}  # in order of first use
        self._resolve = resolve
        self._steps = limits.PICKLE_STEPS
        self._late: dict[Instance, Any] = {}

    def load(self) -> Any:
        """The next pickle's value."""
        self.stack, self.metastack, self.memo, self.proto = [], [], {}, 0
        self.append = self.stack.append
        with well_formed(self.source.name, "its pickle"):
            try:
                value = self._run()
            except pickle.UnpicklingError as error:
                raise ValueError(error) from None
            except (IndexError, ValueError, struct.error):
                if not self.stream.peek(1):
                    raise self._cut_short() from None
                raise
            self._check_nesting(value)
        self.memo = {}
        return self._with_late_tensors(value) if self._late else value

    def _run(self) -> Any:
        read, dispatch, stop = self.read, self.dispatch, pickle.STOP
        while (code := read(1)) != stop:
            self._steps -= 1
            if self._steps < 0:
                raise self._past_limit(f"{limits.PICKLE_STEPS:,} steps")
            dispatch[code[0]](self)
        return self.stack.pop()

    def _cut_short(self) -> FormatError:
        return truncated(self.source.name, "it ends in the middle of a pickle")

    def _past_limit(self, limit: str) -> FormatError:
        return FormatError(
            f"The pickle in {self.source.name} is past the limit of {limit}. If you trust it, load it with PyTorch "
            "and save its state_dict alone."
        )

    def _check_nesting(self, root: Any) -> None:
        level, seen = [root], {id(root)}
        for _ in range(limits.NESTING):
            inside = {id(child): child for node in level for _, child in children(node) if is_container(child)}
            level = [child for key, child in inside.items() if key not in seen]
            if not level:
                return
            seen.update(inside)
        raise self._past_limit(f"{limits.NESTING} levels of nesting")

    def _with_late_tensors(self, root: Any) -> Any:
        """NumPy and early PyTorch fill a tensor after making it, when a container might already hold the stand-in."""
        for node in descendants(root):
            if isinstance(node, dict | list):
                for key, child in list(children(node)):
                    if isinstance(child, Instance):
                        node[key] = self._late.get(child, child)
        return root

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{module}.{name}"
        self.classes[dotted] = None
        return DTYPES[name] if module == "torch" and name in DTYPES else Global(dotted)

    def persistent_load(self, pid: Any) -> Any:
        if isinstance(pid, tuple) and (pid[0] == "module" or isinstance(pid[0], Global)):
            return pid[pid[0] == "module"]  # a class, followed by its source text
        if self._resolve is None:
            raise damaged(self.source.name, "it refers to data that is stored elsewhere")
        return self._resolve(pid)

    def get_extension(self, code: int) -> None:
        self.append(Global(f"extension {code}"))

    def _decode_string(self, value: bytes) -> str | bytes:
        """Python 2 had one type for names and for data."""
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
        return value

    def _instantiate(self, callee: Any, args: Iterable[Any]) -> None:
        args = tuple(args)
        self._steps -= len(args)
        if isinstance(callee, Global) and callee.name in rebuild.COLLECTIONS:
            self.append(self._collection(rebuild.COLLECTIONS[callee.name], *args))
        else:
            made = rebuild.call(callee, args)
            self.append((isinstance(made, Instance) and self._array(made)) or made)
            if isinstance(made, bytes | tuple):  # a copy, which a pickle can ask for again and again
                self._steps -= len(made) // 4

    def _array(self, instance: Instance) -> Array | None:
        array = pickled_array(instance, self.source.name, self._files)
        if array and isinstance(array.storage.source, Memory):  # a copy, as above
            self._steps -= array.nbytes // 256
        return array

    def _collection(self, kind: type, items: Any = ()) -> Any:
        self._steps -= len(items)
        if kind is Table:
            pairs = list(items.items() if isinstance(items, dict) else items)
            self._checked(key for key, _ in pairs)
            return Table(pairs)
        return kind(self._checked(items))

    def _checked(self, keys: Iterable[Any]) -> list[Any]:
        """Hashing a tuple visits every part of it, recursively and as often as it occurs."""
        keys = list(keys)
        for key in keys:
            parts = [key]
            for part in parts:
                if isinstance(part, tuple | frozenset):
                    parts.extend(part)
                    self._steps -= len(part)
                    if len(parts) > _KEY_PARTS:
                        raise self._past_limit("nesting within one key")
        return keys

    def _call(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args)

    def _call_with_keywords(self) -> None:
        self.stack.pop()
        self._call()

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Instance):
            target.state = state
            if (tensor := rebuild.from_state(target) or self._array(target)) is not None:
                self.stack[-1] = self._late[target] = tensor
        elif isinstance(target, Table) and isinstance(state, dict) and "_metadata" in state:
            target._metadata = state["_metadata"]

    def _mark(self) -> None:
        if len(self.metastack) > limits.NESTING:
            raise self._past_limit(f"{limits.NESTING} levels of nesting")
        self.metastack.append(self.stack)
        self.stack = []
        self.append = self.stack.append

    def _frame(self) -> None:
        self.read(8)  # only a hint for buffering

    def _sized(self, width: int, convert: Callable[[bytes], Any]) -> None:
        size = int.from_bytes(self.read(width), "little")
        if size <= _LOADED_BYTES:
            self.append(convert(self.read(size)))
        elif self.stream.tell() + size <= self.source.size:
            self.append(Skipped(Storage(self.source, self.stream.tell(), size)))
            self.stream.seek(size, 1)
        else:
            raise self._cut_short()


def _sized(width: int, convert: Callable[[bytes], Any]) -> Callable[[Pickles], None]:
    return lambda self: self._sized(width, convert)


def _hashing(code: bytes, keys: slice) -> Callable[[Pickles], None]:
    """The standard step, after a check of the stack's entries that it will hash."""
    step = Pickles.dispatch[code[0]]

    def checked(self: Pickles) -> None:
        self._checked(self.stack[keys])
        step(self)

    return checked


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


_STEPS: dict[bytes, Callable[[Pickles], None]] = {
    pickle.REDUCE: Pickles._call,
    pickle.NEWOBJ: Pickles._call,
    pickle.NEWOBJ_EX: Pickles._call_with_keywords,
    pickle.BUILD: Pickles._build,
    pickle.MARK: Pickles._mark,
    pickle.FRAME: Pickles._frame,
    pickle.BINUNICODE: _sized(4, _text),
    pickle.BINUNICODE8: _sized(8, _text),
    pickle.BINBYTES: _sized(4, bytes),
    pickle.BINBYTES8: _sized(8, bytes),
    pickle.BYTEARRAY8: _sized(8, bytes),
    pickle.BINSTRING: lambda self: self._sized(4, self._decode_string),
    pickle.LONG4: _sized(4, lambda data: Inert("int", data)),
    pickle.READONLY_BUFFER: lambda self: None,
    pickle.SETITEM: _hashing(pickle.SETITEM, slice(-2, -1)),
    pickle.SETITEMS: _hashing(pickle.SETITEMS, slice(0, None, 2)),
    pickle.DICT: _hashing(pickle.DICT, slice(0, None, 2)),
    pickle.ADDITEMS: _hashing(pickle.ADDITEMS, slice(None)),
    pickle.FROZENSET: _hashing(pickle.FROZENSET, slice(None)),
}
Pickles.dispatch.update({code[0]: step for code, step in _STEPS.items()})
