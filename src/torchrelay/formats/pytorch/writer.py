"""Streams a state_dict into the zip layout, in a form that `torch.load(weights_only=True, mmap=True)` accepts."""

import json
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterable, Mapping
from typing import BinaryIO

from torchrelay.formats.core.archives import LOCAL_HEADER
from torchrelay.formats.core.tensor import LazyTensor, expect, row_major
from torchrelay.formats.pytorch.archive import METADATA_MEMBER
from torchrelay.formats.pytorch.rebuild import STORAGE_CLASSES

BYTES_PER_TENSOR = 400  # generously: its part of the pickle and its two zip headers, less its name
_CLASSES = {dtype: name for name, dtype in STORAGE_CLASSES.items()}
_ALIGNMENT = 64
_ZIP64_EXTRA = 20


def write(
    out: BinaryIO,
    tensors: Mapping[str, LazyTensor],
    names: Mapping[str, str],
    *,
    metadata: Mapping[str, str],
    versions: Mapping[str, object],
    advance: Callable[[int], object],
) -> None:
    """`names` maps every name of the state_dict to its entry in `tensors`; names that share an entry are tied.

    `versions` is plain data, and becomes the `_metadata` by which `load_state_dict` knows each layer's version.
    """
    keys = {name: str(index) for index, name in enumerate(tensors)}
    entries = b"".join(_text(name) + _tensor(tensors[kept], keys[kept]) for name, kept in names.items())
    state = (_ordered_dict() if versions else pickle.EMPTY_DICT) + pickle.MARK + entries + pickle.SETITEMS
    if versions:
        state += pickle.dumps({"_metadata": dict(versions)}, 2)[2:-1] + pickle.BUILD
    small = {
        "data.pkl": pickle.PROTO + b"\x02" + state + pickle.STOP,
        "byteorder": b"little",
        "version": b"3\n",
        METADATA_MEMBER: json.dumps(metadata).encode(),
    }
    expect(tensors.values())
    with zipfile.ZipFile(out, "w") as archive:

        def add(name: str, size: int, chunks: Iterable[bytes | memoryview], advance: Callable[[int], object]) -> None:
            member = zipfile.ZipInfo(f"archive/{name}")
            member.create_system = 3  # the same bytes on every system
            large = size >= 1 << 30
            data = out.tell() + LOCAL_HEADER.size + len(member.filename) + 4 + _ZIP64_EXTRA * large
            padding = -data % _ALIGNMENT
            member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=large) as stream:
                for chunk in chunks:
                    stream.write(chunk)
                    advance(len(chunk))

        for name, content in small.items():
            add(name, len(content), [content], lambda _: None)
        for name, tensor in tensors.items():
            add(f"data/{keys[name]}", tensor.nbytes, tensor.chunks(), advance)


def _tensor(tensor: LazyTensor, key: str) -> bytes:
    dtype, count = tensor.dtype, tensor.numel
    if dtype.name in _CLASSES:
        function, storage_class, last = "_rebuild_tensor_v2", _global("torch", _CLASSES[dtype.name]), []
    else:
        function, storage_class = "_rebuild_tensor_v3", _global("torch.storage", "UntypedStorage")
        count, last = count * dtype.size, [_global("torch", dtype.name)]
    storage = _tuple(_text("storage"), storage_class, _text(key), _text("cpu"), _integer(count)) + pickle.BINPERSID
    shape, strides = (_tuple(*map(_integer, sizes)) for sizes in (tensor.shape, row_major(tensor.shape)))
    arguments = _tuple(storage, _integer(0), shape, strides, pickle.NEWFALSE, _ordered_dict(), *last)
    return _global("torch._utils", function) + arguments + pickle.REDUCE


def _ordered_dict() -> bytes:
    return _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*parts: bytes) -> bytes:
    return pickle.MARK + b"".join(parts) + pickle.TUPLE


def _text(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _integer(value: int) -> bytes:
    return pickle.BININT + struct.pack("<i", value) if value < 1 << 31 else pickle.LONG1 + struct.pack("<Bq", 8, value)
