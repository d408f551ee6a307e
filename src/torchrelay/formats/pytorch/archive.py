"""The zip layout, which `torch.save` has written since PyTorch 1.6."""

from typing import Any

from torchrelay._errors import FormatError
from torchrelay.formats.core import storage
from torchrelay.formats.core.archives import ZIP_MAGIC, Archive
from torchrelay.formats.core.jsonfile import read_json
from torchrelay.formats.core.storage import Files, Storage, damaged
from torchrelay.formats.core.tensor import StridedTensor
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.pytorch.rebuild import storage_dtype
from torchrelay.formats.pytorch.unpickle import Pickles

METADATA_MEMBER = "torchrelay.json"  # what a safetensors release keeps in its header
PICKLE = "data.pkl"


def matches(head: bytes) -> bool:
    return head.startswith(ZIP_MAGIC)


def read(archive: Archive, files: Files, record: str = "data") -> Contents:
    """`record` names a pickle, and the folder of its storages."""
    big_endian = is_big_endian(archive)
    storages: dict[str, Storage] = {}

    def resolve(pid: Any) -> StridedTensor:
        _, storage_class, key, device, count = pid
        if not isinstance(key, str) or not isinstance(device, str):
            raise TypeError("a storage's key and device must be text")
        if key not in storages:
            storages[key] = archive.open(f"{record}/{key}")
            storages[key].device, storages[key].big_endian = device, big_endian
        return StridedTensor(storages[key], storage_dtype(storage_class), (count,))

    pickle = archive.description(f"{record}.pkl")
    reader = Pickles(pickle, files, resolve)
    tree = reader.load()
    if pickle.checksum and _are_holes([data for data in storages.values() if data.size]):
        raise FormatError(
            f"{archive.name} has no data in its tensors, as when it is saved under torch.serialization.skip_data. "
            "Save it again without that."
        )
    metadata = read_json(archive.description(METADATA_MEMBER)) if METADATA_MEMBER in archive else {}
    return Contents(
        "PyTorch zip", tree, list(reader.classes), {k: v for k, v in metadata.items() if isinstance(v, str)}
    )


def is_big_endian(archive: Archive) -> bool:
    order = archive.text("byteorder") if "byteorder" in archive else "little"
    if order not in ("little", "big"):
        raise damaged(archive.name, "it states an unknown byte order")
    return order == "big"


def _are_holes(storages: list[Storage]) -> bool:
    """`skip_data` leaves zeros and no checksums. Its owner may since have filled them in through a mapping."""
    return bool(storages) and not any(
        data.checksum or any(storage.read(data, 0, min(data.size, 4096))) for data in storages
    )
