"""The zip layout, which `torch.save` has written since PyTorch 1.6."""

import struct
import zipfile
from typing import Any

from torchrelay._errors import TorchrelayError
from torchrelay.formats import foreign, safetensors
from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.compression import Crc32, Inflated
from torchrelay.formats.core.storage import Bytes, Checksum, Files, Storage, damaged, truncated
from torchrelay.formats.core.tensor import StridedTensor
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.pytorch.rebuild import storage_dtype
from torchrelay.formats.pytorch.unpickle import Pickles

METADATA_MEMBER = "torchrelay.json"  # what a safetensors release keeps in its header
LOCAL_HEADER = struct.Struct("<4s22xHH")
_SIGNATURE = b"PK\x03\x04"
_PICKLE_FLOOR = 16 << 20  # a pickle grows again in memory, so it may expand less than tensors may


def matches(head: bytes) -> bool:
    return head.startswith(_SIGNATURE)


def read(file: Bytes, files: Files) -> Contents:
    members = _members(file)
    pickles = [name for name in members if name.rpartition("/")[2] == "data.pkl"]
    folder = min(pickles, key=len, default="").removesuffix("data.pkl")
    foreign.refuse_archive(file.name, list(members), folder if pickles else None)
    limits.check_expansion(file.name, file.size, sum(member.file_size for member in members.values()))

    def member(name: str) -> Storage:
        if folder + name not in members:
            raise damaged(file.name, f"its member {name!r} is missing")
        return _storage(file, members[folder + name], files)

    def whole(name: str) -> Storage:
        data = member(name)
        limits.check_expansion(file.name, members[folder + name].compress_size, data.size, floor=_PICKLE_FLOOR)
        data.label = name
        data.verify()
        return data

    def small(name: str, default: bytes) -> bytes | bytearray:
        if folder + name not in members:
            return default
        data = whole(name)
        return storage.read(data, 0, min(data.size, limits.HEADER_BYTES))

    order = small("byteorder", b"little")
    if order not in (b"little", b"big"):
        raise damaged(file.name, "it states an unknown byte order")
    storages: dict[str, Storage] = {}

    def resolve(pid: Any) -> StridedTensor:
        _, storage_class, key, device, count = pid
        if not isinstance(key, str) or not isinstance(device, str):
            raise TypeError("a storage's key and device must be text")
        if key not in storages:
            storages[key] = member(f"data/{key}")
            storages[key].device, storages[key].big_endian = device, order == b"big"
        return StridedTensor(storages[key], storage_dtype(storage_class), (count,))

    reader = Pickles(whole("data.pkl"), resolve)
    tree = reader.load()
    metadata = safetensors.parse_json(file.name, small(METADATA_MEMBER, b"{}"))
    return Contents(
        "PyTorch zip", tree, list(reader.classes), {k: v for k, v in metadata.items() if isinstance(v, str)}
    )


def _members(file: Bytes) -> dict[str, zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(storage.stream(file)) as archive:
            listed = archive.infolist()
    except TorchrelayError:
        raise
    except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError, struct.error) as error:
        if "not a zip file" in str(error):
            raise truncated(file.name, "the zip archive has no end, as after an interrupted save or copy") from None
        raise damaged(file.name, f"its zip directory is corrupt ({error})") from None
    members = {member.filename.replace("\\", "/"): member for member in listed}
    if len(members) < len(listed):
        raise damaged(file.name, "two of its members have one name")
    return members


def _storage(file: Bytes, member: zipfile.ZipInfo, files: Files) -> Storage:
    # Only the local header knows the padding that aligns the data.
    signature, name_size, extra_size = LOCAL_HEADER.unpack(storage.read(file, member.header_offset, LOCAL_HEADER.size))
    if signature != _SIGNATURE:
        raise damaged(file.name, f"its member {member.filename!r} is not where the directory says")
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise TorchrelayError(
            f"{file.name} is encrypted, or compressed by a method other than deflate. Unpack it, and zip it again."
        )
    start = member.header_offset + LOCAL_HEADER.size + name_size + extra_size
    checksum = Checksum(Crc32, member.CRC) if member.CRC else None  # torch writes 0 when told to skip checksums
    if member.compress_type == zipfile.ZIP_STORED:
        return Storage(file, start, member.file_size, checksum=checksum)
    inflated = Inflated(Storage(file, start, member.compress_size), member.file_size, files)
    return Storage(inflated, 0, member.file_size, checksum=checksum)
