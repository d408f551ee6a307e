"""`torch.distributed.checkpoint` folders: a pickled index of chunks, each of them a small `torch.save` file."""

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torchrelay._errors import TorchrelayError
from torchrelay.formats import detect
from torchrelay.formats.core import limits
from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.storage import File, Files, Storage, damaged, well_formed
from torchrelay.formats.core.tensor import LazyTensor, Shape, checked_shape
from torchrelay.formats.core.tree import Contents, Unread, key_text
from torchrelay.formats.folders.shards import open_inside
from torchrelay.formats.pytorch.unpickle import Pickles

if TYPE_CHECKING:
    from numpy.typing import NDArray

METADATA = ".metadata"


class _Chunk(LazyTensor):
    """A chunk whose own pickle is read only if its data is: a large job writes millions, most for the optimizer."""

    __slots__ = ("_files", "_label", "_range", "_tensor")

    def __init__(self, data: Storage, files: Files, dtype: DType, shape: Shape, label: str) -> None:
        self.dtype, self.shape = dtype, checked_shape(data.name, shape)
        self._range, self._files, self._label = data, files, label
        self._tensor: LazyTensor | None = None

    def _opened(self) -> LazyTensor:
        if self._tensor is None:
            tensor = detect.read_file(self._range, self._files).tree
            if not isinstance(tensor, LazyTensor) or (tensor.dtype, tensor.shape) != (self.dtype, self.shape):
                raise damaged(self._range.name, f"a chunk of {self._label} is not the {self} that {METADATA} states")
            for storage in tensor.storages:
                storage.label = self._label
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


def read(file: File, files: Files) -> Contents:
    reader = Pickles(file)
    index = reader.load()
    tree: dict[Any, Any] = {}
    with well_formed(file.name, "its index"):
        metadata = index.attributes
        ranges = _ranges(file, metadata["storage_data"], files)
        paths = metadata.get("planner_data") or {}
        branches = {id(tree)}
        for name, entry in metadata["state_dict_metadata"].items():
            # Only the planner's path tells a container's key from a dot in a parameter's name.
            *parents, leaf = paths.get(name) or (name,)
            node = tree
            for parent in map(key_text, parents[: limits.NESTING]):
                if parent not in node:
                    branches.add(id(node.setdefault(parent, {})))
                node = node[parent]
            if id(node) not in branches or key_text(leaf) in node:
                raise damaged(file.name, f"it stores two values at {key_text(name)!r}")
            node[key_text(leaf)] = _value(file, key_text(name), entry, ranges[name], files)
    return Contents("torch.distributed.checkpoint", tree, list(reader.classes), flattened=True)


def _ranges(file: File, places: Any, files: Files) -> dict[str, dict[Shape, Storage]]:
    """Each entry's byte ranges, by the corner of the chunk in them."""
    ranges: dict[str, dict[Shape, Storage]] = {}
    shards: dict[str, File] = {}
    for key, value in places.items():
        index, place = key.attributes, value.attributes
        if place.get("transform_descriptors"):
            raise TorchrelayError(
                f"{file.path.parent} was saved with a stream transform, such as compression, which torchrelay does "
                "not read. Convert it with torch.distributed.checkpoint.format_utils."
            )
        name = key_text(place["relative_path"])
        if name not in shards:
            shards[name] = open_inside(file, name, files)
        corner = checked_shape(file.name, index.get("offset") or ())
        ranges.setdefault(key_text(index["fqn"]), {})[corner] = Storage(shards[name], place["offset"], place["length"])
    return ranges


def _value(file: File, name: str, entry: Any, ranges: dict[Shape, Storage], files: Files) -> Any:
    if entry.class_name.endswith("BytesStorageMetadata"):
        return detect.read_file(ranges[()], files).tree
    properties = entry.attributes["properties"]
    dtype = properties.attributes.get("dtype") or properties.state[0]
    if not isinstance(dtype, DType):
        return Unread(f"tensor of type {dtype.name}", "Convert it to a standard type")
    label, tiles = f"tensor {name!r}", []
    for chunk in entry.attributes["chunks"]:
        corner, shape = (checked_shape(file.name, chunk.attributes[key]) for key in ("offsets", "sizes"))
        if 0 not in shape:
            tiles.append((corner, _Chunk(ranges[corner], files, dtype, shape, label)))
    return TiledTensor(f"{label} in {file.path.parent}", dtype, entry.attributes["size"], tiles)
