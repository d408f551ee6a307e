"""The safetensors format: a reader, and a writer that streams, which the library's cannot."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple, Protocol

from torchrelay._errors import FormatError
from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.dtypes import DTYPES, DType
from torchrelay.formats.core.jsonfile import parse_json
from torchrelay.formats.core.storage import Bytes, Storage, damaged
from torchrelay.formats.core.tensor import LazyTensor, Shape, StridedTensor, checked_shape, expect
from torchrelay.formats.core.tree import Contents, Unread

_BY_CODE = {dtype.code: dtype for dtype in DTYPES.values() if dtype.code}
_METADATA = "__metadata__"
_FLOAT4 = DTYPES["float4_e2m1fn_x2"]  # PyTorch counts pairs of these along the last dimension, and the header singles


class Described(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...


class Streamed(Described, Protocol):
    def chunks(self) -> Iterable[memoryview]: ...


class Layout(NamedTuple):
    """A file's plan, known before any data is read."""

    header: bytes  # with its length in front
    starts: dict[str, int]  # each tensor's position in the file, in the file's order
    size: int


def matches(head: bytes) -> bool:
    """A length, which no text would be, and then a JSON object."""
    return head[8:9] == b"{" and (b"\0" in head[:8] or head[7] >= 0x7F)


def read(file: Bytes) -> Contents:
    """The tensors by name, including the tied names that `safetensors.torch.save_model` leaves in the metadata."""
    length = int.from_bytes(storage.read(file, 0, 8), "little")
    if length > limits.HEADER_BYTES:
        raise damaged(file.name, f"its header of {length:,} bytes is past the limit of {limits.HEADER_BYTES:,}")
    header = parse_json(file.name, storage.read(file, 8, length))
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise damaged(file.name, "its metadata is not a table of strings")
    tensors = {name: _tensor(file, 8 + length, name, entry) for name, entry in header.items()}
    end = 0
    for start, stop in sorted(entry["data_offsets"] for entry in header.values()):
        if start != end:
            raise damaged(file.name, f"its tensors overlap or leave a gap at byte {8 + length + end:,}")
        end = stop
    if 8 + length + end != file.size:
        raise damaged(file.name, f"{file.size - 8 - length - end:,} bytes follow its last tensor")
    aliases = {name: kept for name, kept in metadata.items() if is_alias(name, kept, tensors)}
    tensors.update({name: tensors[kept] for name, kept in aliases.items()})
    return Contents("safetensors", tensors, metadata={k: v for k, v in metadata.items() if k not in aliases})


def is_alias(key: str, value: str, stored: Mapping[str, object]) -> bool:
    """Whether a metadata entry records a tie."""
    return value in stored and key not in stored and key != "format" and not key.startswith("torchrelay")


def _tensor(file: Bytes, base: int, name: str, entry: Any) -> StridedTensor | Unread:
    match entry:
        case {"dtype": str(code), "shape": list(sizes), "data_offsets": [int(start), int(stop)]}:
            data = Storage(file, base + start, stop - start, label=f"tensor {name!r:.200}")
        case _:
            raise damaged(file.name, f"the header's entry for {name!r} lacks a type, a shape or a position")
    shape, dtype = checked_shape(file.name, sizes), _BY_CODE.get(code)
    if dtype is _FLOAT4 and shape:
        shape = (*shape[:-1], shape[-1] // 2)
    if dtype is None:
        return Unread(f"tensor of type {code!r}", "Convert it to a type that PyTorch has")
    if math.prod(shape) * dtype.size != data.size:
        raise damaged(file.name, f"{name!r} has {data.size:,} bytes, which does not fit {dtype}{list(shape)}")
    return StridedTensor(data, dtype, shape)


def layout(tensors: Mapping[str, Described], metadata: Mapping[str, str]) -> Layout:
    """Plan a file. Wider elements go first, which keeps every tensor aligned; otherwise the order is kept."""
    entries: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    starts, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.size):
        dtype, shape = tensor.dtype, list(tensor.shape)
        if dtype.code is None or name == _METADATA:
            what = f"the type {dtype}" if dtype.code is None else "that name"
            raise FormatError(f"{name!r} cannot be stored: safetensors does not allow {what}. Write a .pt file.")
        starts[name], end = end, end + math.prod(shape) * dtype.size
        if dtype is _FLOAT4 and shape:
            shape[-1] *= 2
        entries[name] = {"dtype": dtype.code, "shape": shape, "data_offsets": [starts[name], end]}
    try:
        text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise FormatError(f"A name is not valid Unicode, as safetensors needs: {near!r}. Rename it.") from None
    text += b" " * (-len(text) % 8)
    if len(text) > limits.HEADER_BYTES:
        raise FormatError(
            f"The header would take {len(text):,} bytes, and safetensors allows {limits.HEADER_BYTES:,}. "
            "Spread the tensors over several files."
        )
    header = len(text).to_bytes(8, "little") + text
    return Layout(header, {name: len(header) + start for name, start in starts.items()}, len(header) + end)


def write(out: BinaryIO, plan: Layout, tensors: Mapping[str, Streamed], advance: Callable[[int], object]) -> None:
    """Stream the file that `plan` describes, telling `advance` of each chunk's size."""
    out.write(plan.header)
    expect(tensor for name in plan.starts if isinstance(tensor := tensors[name], LazyTensor))
    for name in plan.starts:
        for chunk in tensors[name].chunks():
            out.write(chunk)
            advance(len(chunk))
