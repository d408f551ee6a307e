"""`torch.distributed.checkpoint` folders: a pickled index of chunks, each of them a small `torch.save` file."""

import functools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from torchrelay._errors import FormatError
from torchrelay._fs import Location
from torchrelay.formats import detect, safetensors
from torchrelay.formats.core import limits
from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.storage import File, Files, Storage, damaged, well_formed
from torchrelay.formats.core.tensor import LazyTensor, Shape, checked_shape
from torchrelay.formats.core.tree import Contents, Inert, Unread, key_text
from torchrelay.formats.folders.shards import open_inside
from torchrelay.formats.pytorch.unpickle import Pickles

if TYPE_CHECKING:
    from numpy.typing import NDArray

METADATA = ".metadata"
_HEAD_BYTES = 64 << 10  # of a chunk, which hold its pickle and, if it is small, the rest of it
_RANK_METADATA = re.compile(r"__[0-9]+\.metadata")


class _Chunk(LazyTensor):
    """A chunk whose own pickle is read only if its data is: a large job writes millions, most for the optimizer."""

    __slots__ = ("_name", "_range", "_read", "_tensor")

    def __init__(
        self, data: Storage, dtype: DType, shape: Shape, name: str, read: Callable[[Storage, str, int], object]
    ) -> None:
        self.dtype, self.shape, self._range, self._name, self._read = dtype, shape, data, name, read
        self._tensor: LazyTensor | None = None

    def _opened(self) -> LazyTensor:
        if self._tensor is None:
            self._range.expect(0, min(self._range.size, _HEAD_BYTES))
            tensor, label = self._read(self._range, self._name, self.nbytes), f"tensor {self._name!r}"
            if not isinstance(tensor, LazyTensor) or (tensor.dtype, tensor.shape) != (self.dtype, self.shape):
                raise damaged(self._range.name, f"a chunk of {label} is not the {self} that {METADATA} states")
            for storage in tensor.storages:
                storage.label = label
            self._tensor = tensor
        return self._tensor

    @property
    def storages(self) -> Sequence[Storage]:
        return (self._range,)

    @property
    def identity(self) -> Hashable:
        return self

    def verify(self) -> bool:
        return self._opened().verify()

    def chunks(self) -> Iterator[memoryview]:
        return self._opened().chunks()

    def fill(self, corner: Shape, out: "NDArray[Any]") -> None:
        self._opened().fill(corner, out)


def is_metadata(head: bytes) -> bool:
    return head.startswith(b"\x80") and b"checkpoint.metadata" in head[:80]


def indexes_in(entries: Sequence[Location]) -> list[Location]:
    whole = [path for path in entries if path.name.lower() == METADATA]
    return whole or [path for path in entries if _RANK_METADATA.fullmatch(path.name)]


def read(indexes: Sequence[File], files: Files) -> Contents:
    """There is one index, or one for each rank after a save with `use_collectives=False`."""
    subject = indexes[0].name
    data = _Data(indexes[0], files)
    classes: dict[str, None] = {}
    entries: dict[str, list[Inert]] = {}
    paths: dict[str, Sequence[object]] = {}
    tree: dict[Any, Any] = {}
    with well_formed(subject, "its index"):
        for index in indexes:
            reader = Pickles(index, files)
            metadata = reader.load().attributes
            classes |= reader.classes
            data.add(metadata["storage_data"])
            paths |= metadata.get("planner_data") or {}
            for name, entry in metadata["state_dict_metadata"].items():
                entries.setdefault(name, []).append(entry)
        branches = {id(tree)}
        for name, copies in entries.items():
            # Only the planner's path tells a container's key from a dot in a parameter's name.
            *parents, leaf = paths.get(name) or (name,)
            node = tree
            for parent in map(key_text, parents[: limits.NESTING]):
                if parent not in node:
                    branches.add(id(node.setdefault(parent, {})))
                node = node[parent]
            if id(node) not in branches or key_text(leaf) in node:
                raise damaged(subject, f"it stores two values at {key_text(name)!r}")
            node[key_text(leaf)] = data.value(key_text(name), copies)
    return Contents("torch.distributed.checkpoint", tree, list(classes), flattened=True)


class _Data:
    """Finds the entries of an index in the folder's other files."""

    def __init__(self, index: File, files: Files) -> None:
        self._index, self._files = index, files
        self._open = functools.cache(lambda name: open_inside(index, name, files))
        self._table = functools.cache(
            lambda file, start: safetensors.read(Storage(file, start, file.size - start)).tree
        )
        self._ranges: dict[tuple[str, Shape], Storage] = {}  # by an entry's name and a chunk's corner

    def add(self, places: Mapping[Inert, Inert]) -> None:
        for key, value in places.items():
            chunk, place = key.attributes, value.attributes
            if place.get("transform_descriptors"):
                raise FormatError(
                    f"{self._index.path.parent} was saved with a stream transform, such as compression, which "
                    "torchrelay does not read. Convert it with torch.distributed.checkpoint.format_utils."
                )
            corner = checked_shape(self._index.name, chunk.get("offset") or ())
            data = Storage(self._open(key_text(place["relative_path"])), place["offset"], place["length"])
            self._ranges.setdefault((key_text(chunk["fqn"]), corner), data)

    def value(self, name: str, copies: Sequence[Inert]) -> object:
        """`copies` has the entry as each index gives it. Chunks at one corner are replicas."""
        first = copies[0]
        if first.class_name.endswith("BytesStorageMetadata"):
            return detect.read_file(self._ranges[name, ()], self._files).tree
        properties = first.attributes["properties"]
        dtype = properties.attributes.get("dtype") or properties.state[0]
        if not isinstance(dtype, DType):
            return Unread(f"tensor of type {dtype.name}", "Convert it to a standard type")
        tiles: dict[Shape, LazyTensor] = {}
        for chunk in (chunk for entry in copies for chunk in entry.attributes["chunks"]):
            corner, shape = (checked_shape(self._index.name, chunk.attributes[key]) for key in ("offsets", "sizes"))
            if 0 not in shape and corner not in tiles:
                tiles[corner] = _Chunk(self._ranges[name, corner], dtype, shape, name, self._read_chunk)
        subject = f"tensor {name!r} in {self._index.path.parent}"
        return TiledTensor(subject, dtype, first.attributes["size"], list(tiles.items()))

    def _read_chunk(self, data: Storage, name: str, nbytes: int) -> object:
        # With SerializationFormat.SAFETENSORS, the index gives each chunk its bare size and the place of their table.
        if data.size == nbytes:
            return self._table(cast(File, data.source), data.start).get(name)
        return detect.read_file(data, self._files).tree
