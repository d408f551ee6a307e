"""The two layouts from before PyTorch 1.6: pickles followed by raw storages, and before that a tar archive.

Neither has checksums, and both store their data little-endian whatever machine wrote them. Plain pickles are here too.
"""

import struct
from typing import Any

from torchrelay._errors import DamagedFileError
from torchrelay.formats import foreign
from torchrelay.formats.arrays import Array
from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.archives import Archive
from torchrelay.formats.core.storage import Bytes, Files, Storage, damaged, truncated, well_formed
from torchrelay.formats.core.tensor import StridedTensor
from torchrelay.formats.core.tree import Contents, descendants, key_text
from torchrelay.formats.pytorch.rebuild import storage_dtype
from torchrelay.formats.pytorch.unpickle import Pickles

_MAGIC = 0x1950A86A20F9469CFC6C


def matches(head: bytes) -> bool:
    """The magic number, as any pickle protocol writes it."""
    return _MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(b"L%d" % _MAGIC)


def matches_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def matches_pickle(head: bytes) -> bool:
    return len(head) > 14 and head[0] == 0x80 and 2 <= head[1] <= 5  # a shorter one may be the magic number's start


def is_tar_layout(archive: Archive) -> bool:
    return bool(archive.sizes) and archive.sizes.keys() <= {"sys_info", "storages", "tensors", "pickle"}


def read_pickle(file: Bytes, files: Files) -> Contents:
    """A plain pickle counts if it holds NumPy arrays, as those of Detectron's model zoo do."""
    reader = Pickles(file, files)
    try:
        tree = reader.load()
    except DamagedFileError:
        if not any(name.startswith(("joblib.", "torch.")) for name in reader.classes):  # these keep data elsewhere
            raise
        tree = None
    if "torch.storage._load_from_bytes" in reader.classes or not any(isinstance(x, Array) for x in descendants(tree)):
        raise foreign.refusal(file.name, bytes(storage.read(file, 0, 15)))
    return Contents("pickle of NumPy arrays", tree, list(reader.classes))


def read(file: Bytes, files: Files) -> Contents:
    storages: dict[str, StridedTensor] = {}

    def resolve(pid: Any) -> StridedTensor:
        _, storage_class, key, device, count, view = pid
        if key_text(key) not in storages:  # its position is known only once the pickles end
            storages[key_text(key)] = _flat(file, 0, storage_class, count, device)
        data = storages[key_text(key)]
        return data if view is None else data.narrow(0, view[1], view[2])

    reader = Pickles(file, files, resolve)
    *_, tree, keys = [reader.load() for _ in ("magic", "version", "system", "object", "keys")]
    position = reader.stream.tell()
    with well_formed(file.name, "its list of storages"):
        if sorted(map(key_text, keys)) != sorted(storages):
            raise damaged(file.name, "it does not list the storages that its tensors use")
        for key in keys:
            data = storages[key_text(key)]
            # In a store each count costs a request, and the last is in its place only if the others are right.
            if (key is keys[-1] or not storage.is_remote(file)) and _count(file, position) != data.numel:
                raise damaged(file.name, f"the storage at byte {position:,} does not have its stated length")
            data.storage.start = position + 8
            position += 8 + data.nbytes
    if position > file.size:
        raise truncated(file.name, f"it has {file.size:,} bytes, and needs {position:,}")
    return Contents("PyTorch legacy", tree, list(reader.classes))


def read_tar(archive: Archive, files: Files) -> Contents:
    objects: dict[int, StridedTensor] = {}
    with well_formed(archive.name, "its table of tensors"):
        reader = Pickles(archive.open("storages"), files)
        for _ in range(reader.load()):
            key, device, storage_class = reader.load()
            start = reader.stream.tell()
            data = _flat(reader.source, start + 8, storage_class, _count(reader.source, start), device)
            objects[int(key)] = data
            reader.stream.seek(start + 8 + data.nbytes)
        for key, root, offset, count in reader.load():
            objects[int(key)] = objects[int(root)].narrow(0, offset, count)
        reader = Pickles(archive.open("tensors"), files)
        for _ in range(reader.load()):
            key, storage_key, _ = reader.load()
            (rank,) = struct.unpack("<I4x", reader.read(8))
            *sizes, offset = struct.unpack(f"<{2 * rank + 1}q", reader.read(16 * min(rank, limits.DIMENSIONS) + 8))
            data = objects[int(storage_key)]
            shape, strides = (sizes[:rank], sizes[rank:]) if rank or data.numel else ([0], [1])
            objects[int(key)] = StridedTensor(data.storage, data.dtype, shape, strides, data.offset + offset)
    reader = Pickles(archive.open("pickle"), files, lambda pid: objects[int(pid)])
    return Contents("PyTorch tar", reader.load(), list(reader.classes))


def _flat(source: Bytes, start: int, storage_class: Any, count: int, device: Any) -> StridedTensor:
    dtype = storage_dtype(storage_class)
    if not isinstance(count, int):
        raise TypeError("a storage's length must be a number")
    return StridedTensor(Storage(source, start, count * dtype.size, device=key_text(device)), dtype, (count,))


def _count(source: Bytes, position: int) -> int:
    return int.from_bytes(storage.read(source, position, 8), "little")
