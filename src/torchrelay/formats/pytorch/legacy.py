"""The two layouts from before PyTorch 1.6: pickles followed by raw storages, and before that a tar archive.

Neither has checksums, and both store their data little-endian whatever machine wrote them.
"""

import struct
from typing import Any

from torchrelay._errors import TorchrelayError
from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.storage import Bytes, Storage, damaged, truncated, well_formed
from torchrelay.formats.core.tensor import StridedTensor
from torchrelay.formats.core.tree import Contents, key_text
from torchrelay.formats.pytorch.rebuild import storage_dtype
from torchrelay.formats.pytorch.unpickle import Pickles

_MAGIC = 0x1950A86A20F9469CFC6C
_TAR_MEMBERS = ("storages", "tensors", "pickle")


def matches(head: bytes) -> bool:
    """The magic number, as any pickle protocol writes it."""
    return _MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(b"L%d" % _MAGIC)


def matches_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def read(file: Bytes) -> Contents:
    storages: dict[str, StridedTensor] = {}

    def resolve(pid: Any) -> StridedTensor:
        _, storage_class, key, device, count, view = pid
        if key_text(key) not in storages:  # its position is known only once the pickles end
            storages[key_text(key)] = _flat(file, 0, storage_class, count, device)
        data = storages[key_text(key)]
        return data if view is None else data.narrow(0, view[1], view[2])

    reader = Pickles(file, resolve)
    *_, tree, keys = [reader.load() for _ in ("magic", "version", "system", "object", "keys")]
    position = reader.stream.tell()
    with well_formed(file.name, "its list of storages"):
        if sorted(map(key_text, keys)) != sorted(storages):
            raise damaged(file.name, "it does not list the storages that its tensors use")
        for key in keys:
            data = storages[key_text(key)]
            if _count(file, position) != data.numel:
                raise damaged(file.name, f"the storage at byte {position:,} does not have its stated length")
            data.storage.start = position + 8
            position += 8 + data.nbytes
    if position > file.size:
        raise truncated(file.name, f"it has {file.size:,} bytes, and needs {position:,}")
    return Contents("PyTorch legacy", tree, list(reader.classes))


def read_tar(file: Bytes) -> Contents:
    members = _tar_members(file)
    objects: dict[int, StridedTensor] = {}
    with well_formed(file.name, "its table of tensors"):
        reader = Pickles(members["storages"])
        for _ in range(reader.load()):
            key, device, storage_class = reader.load()
            start = reader.stream.tell()
            data = _flat(reader.source, start + 8, storage_class, _count(reader.source, start), device)
            objects[int(key)] = data
            reader.stream.seek(start + 8 + data.nbytes)
        for key, root, offset, count in reader.load():
            objects[int(key)] = objects[int(root)].narrow(0, offset, count)
        reader = Pickles(members["tensors"])
        for _ in range(reader.load()):
            key, storage_key, _ = reader.load()
            (rank,) = struct.unpack("<I4x", reader.read(8))
            *sizes, offset = struct.unpack(f"<{2 * rank + 1}q", reader.read(16 * min(rank, limits.DIMENSIONS) + 8))
            data = objects[int(storage_key)]
            shape, strides = (sizes[:rank], sizes[rank:]) if rank or data.numel else ([0], [1])
            objects[int(key)] = StridedTensor(data.storage, data.dtype, shape, strides, data.offset + offset)
    reader = Pickles(members["pickle"], lambda pid: objects[int(pid)])
    return Contents("PyTorch tar", reader.load(), list(reader.classes))


def _tar_members(file: Bytes) -> dict[str, Storage]:
    import tarfile

    members: dict[str, Storage] = {}
    try:
        with tarfile.open(fileobj=storage.stream(Storage(file, 0, file.size)), mode="r:") as archive:
            for _, member in zip(range(8), archive, strict=False):
                members[member.name.removeprefix("./")] = Storage(file, member.offset_data, member.size)
    except TorchrelayError:
        raise
    except (tarfile.TarError, MemoryError, OSError, OverflowError, RecursionError, ValueError) as error:
        raise truncated(file.name, f"its tar archive cannot be followed ({error})") from None
    if all(name in members for name in _TAR_MEMBERS):
        return members
    if members.keys() <= {"sys_info", *_TAR_MEMBERS}:
        raise truncated(file.name, "its tar archive lacks a member")
    raise TorchrelayError(f"{file.name} is a tar archive of other files. Unpack it, and name the checkpoint inside.")


def _flat(source: Bytes, start: int, storage_class: Any, count: int, device: Any) -> StridedTensor:
    dtype = storage_dtype(storage_class)
    if not isinstance(count, int):
        raise TypeError("a storage's length must be a number")
    return StridedTensor(Storage(source, start, count * dtype.size, device=key_text(device)), dtype, (count,))


def _count(source: Bytes, position: int) -> int:
    return int.from_bytes(storage.read(source, position, 8), "little")
