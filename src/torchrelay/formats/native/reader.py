"""Checks a checkpoint's header against its checksum, and rebuilds its items around lazy tensors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import xxhash

from torchrelay._errors import FormatError
from torchrelay.formats import safetensors
from torchrelay.formats.core.collector import collector_paused
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.storage import Files, damaged
from torchrelay.formats.core.tensor import StridedTensor
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.native.checksums import CheckedTensor
from torchrelay.formats.native.schema import CHECKSUM_KEY, MANIFEST_KEY, VERSION, VERSION_KEY, Item, Kind, stored_form
from torchrelay.formats.native.values import decode


@dataclass(eq=False)
class Checkpoint(Contents):
    """The contents of one of our files. `tree` has each item's state under the item's name."""

    items: dict[str, Item] = field(default_factory=dict)
    tensors: dict[str, CheckedTensor] = field(default_factory=dict)
    checksum: str = ""  # of the manifest, which has those of the tensors, so that it stands for the whole state


def matches(metadata: Mapping[str, str]) -> bool:
    """Whether a safetensors file is ours. Any one key will do, so that damage to another cannot turn the checks off."""
    return any(key in metadata for key in (VERSION_KEY, MANIFEST_KEY, CHECKSUM_KEY))


def open_checkpoint(path: Path, files: Files) -> Checkpoint:
    """Open a file that should be ours, so that anything else counts as damage."""
    file = files.open(path)
    contents = read(file.name, safetensors.read(file))
    contents.path, contents.files = path, [file]
    return contents


@collector_paused()
def read(subject: str, container: Contents) -> Checkpoint:
    """Interpret what the safetensors reader found in the file called `subject`."""
    version, manifest, checksum = (container.metadata.get(key, "") for key in (VERSION_KEY, MANIFEST_KEY, CHECKSUM_KEY))
    if version != str(VERSION):
        if not version.isdecimal() or version.startswith("0"):
            raise damaged(subject, "it has no valid format version")
        raise FormatError(
            f"{subject} is a checkpoint of format version {version[:20]}, which is newer than this torchrelay reads "
            f"(version {VERSION}). Upgrade torchrelay."
        )
    if xxhash.xxh3_64_hexdigest(manifest.encode(errors="replace")) != checksum:
        raise damaged(subject, "checksum mismatch in its manifest, so the header is corrupt")
    try:
        parsed = json.loads(manifest)
        if parsed["tensors"].keys() != container.tree.keys():
            raise damaged(subject, "its header and its manifest name different tensors")
        tensors = {name: _tensor(name, entry, container.tree[name]) for name, entry in parsed["tensors"].items()}
        items = {name: _item(entry, tensors) for name, entry in parsed["items"].items()}
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged(subject, f"its manifest is not valid ({type(error).__name__}: {error})") from None
    modules = {name: item.state for name, item in items.items() if item.kind == "module"}
    return Checkpoint(
        f"torchrelay checkpoint, version {version}",
        {name: item.state for name, item in items.items()},
        weight_sets=modules or None,
        items=items,
        tensors=tensors,
        checksum=checksum,
    )


def _tensor(name: str, entry: Mapping[str, Any], stored: StridedTensor) -> CheckedTensor:
    tensor = CheckedTensor(stored.storage, DTYPES[entry["dtype"]], entry["shape"], entry)
    if stored_form(tensor) != (stored.dtype, stored.shape):
        raise ValueError(f"the header gives {name!r} another type or shape")
    return tensor


def _item(entry: Mapping[str, Any], tensors: Mapping[str, StridedTensor]) -> Item:
    item = Item(entry["kind"], decode(entry["state"], tensors), decode(entry["details"], tensors))
    if item.kind not in get_args(Kind) or not isinstance(item.details, dict):
        raise ValueError("an item is of an unknown kind")
    if item.kind == "module" and not all(isinstance(name, str) for name, _ in item.state.items()):
        raise ValueError("a module's names are not strings")
    return item
