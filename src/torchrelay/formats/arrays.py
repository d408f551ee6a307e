"""NumPy's arrays as lazy tensors: in an `.npz` archive, or inside a pickle."""

import codecs
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torchrelay.formats.core import storage
from torchrelay.formats.core.archives import Archive
from torchrelay.formats.core.compression import Unpacked
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.storage import Files, Memory, Storage, well_formed
from torchrelay.formats.core.tensor import StridedTensor, checked_shape, row_major
from torchrelay.formats.core.tree import Contents, Inert, Skipped
from torchrelay.formats.native.values import LazyArray

if TYPE_CHECKING:
    from numpy.typing import NDArray

# By NumPy's letter for the kind, and the size in bytes.
TYPES = {
    f"{dtype.name[0]}{dtype.size}": dtype
    for dtype in DTYPES.values()
    if dtype.kind != "packed" and not dtype.name.startswith(("bfloat", "float8"))
}


class Array(LazyArray):
    """`load` gives one back as an array, and not as a tensor."""

    __slots__ = ()

    def __init__(self, data: Storage, code: str, shape: Sequence[int], *, fortran: bool, start: int = 0) -> None:
        """`code` is as in `dtype.str`, such as "<f4". The elements fill `data` from byte `start` on."""
        dtype, shape = TYPES[code[1:]], checked_shape(data.name, shape)
        if start % dtype.size or start + math.prod(shape) * dtype.size != data.size:
            raise ValueError(f"an array's shape {list(shape)} does not fit its {data.size - start:,} bytes")
        data.big_endian = code[0] == ">"
        strides = row_major(shape[::-1])[::-1] if fortran else None
        StridedTensor.__init__(self, data, dtype, shape, strides, start // dtype.size)
        self.array_type, self.array_shape = f"<{code[1:]}", shape

    def array(self) -> "NDArray[Any]":
        return self.numpy()


def pickled_array(instance: Inert, name: str, files: Files) -> Array | None:
    """The array that an `ndarray`'s stand-in describes, if it is complete and of numbers."""
    if instance.class_name != "numpy.ndarray":
        return None
    match instance.state, instance.args:
        case (_, tuple(shape), Inert() as dtype, fortran, data), _:
            pass
        case None, (data, Inert() as dtype, tuple(shape), "C" | "F" as order):  # protocol 5
            fortran = order == "F"
        case _:
            return None
    match dtype:
        case Inert(args=(str(code), *_), state=(_, str(byte_order), *_)) if code in TYPES:
            size = math.prod(checked_shape(name, shape)) * TYPES[code].size
            stored = _pickled_bytes(data, size, name, files)
            if stored and stored.size == size:
                return Array(stored, byte_order + code, shape, fortran=bool(fortran))
    return None


def _pickled_bytes(data: object, size: int, name: str, files: Files) -> Storage | None:
    """Protocol 2 spells bytes as the UTF-8 of their Latin-1 text. Python 2's bytes may have been taken for UTF-8."""
    match data:
        case Skipped():
            return Storage(data.data, 0, data.size)
        case Inert(class_name="bytes", args=(Skipped() as text,)) if size <= text.size <= 2 * size:
            return Storage(Unpacked(name, size, files, functools.partial(_latin1, text.data)), 0, size)
        case Inert(class_name="bytes", args=(str(characters),)):
            data = characters.encode("latin-1")
        case Inert(class_name="builtins.bytes" | "__builtin__.bytes", args=()):
            data = b""
        case str():
            data = data.encode()
    return Storage(Memory(name, data), 0, len(data)) if isinstance(data, bytes) else None


def _latin1(text: Storage) -> Iterator[bytes]:
    with well_formed(text.name, "an array"):
        for characters in codecs.iterdecode(map(bytes, text.chunks(0, text.size)), "utf-8"):
            yield characters.encode("latin-1")


def is_npz(archive: Archive) -> bool:
    return all(member.endswith(".npy") for member in archive.sizes)


def read_npz(archive: Archive) -> Contents:
    from tokenize import TokenError

    from numpy.lib import format as npy

    tree: dict[str, Array | Inert] = {}
    for member in archive.sizes:
        data, name = archive.open(member), member.removesuffix(".npy")
        stream = storage.stream(data)
        with well_formed(archive.name, f"its array {name!r:.200}", SyntaxError, TokenError):
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = read_header(stream)
            if dtype.str[1:] in TYPES:
                tree[name] = Array(data, dtype.str, shape, fortran=fortran, start=stream.tell())
            else:
                tree[name] = Inert("numpy.ndarray")  # of text, records or objects
    return Contents("NumPy archive", tree)
