"""Writes a checkpoint in one pass over its tensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from torchrelay._atomic import atomic_file
from torchrelay._errors import TorchrelayError
from torchrelay.formats import safetensors
from torchrelay.formats.core import limits
from torchrelay.formats.core.collector import collector_paused
from torchrelay.formats.native.schema import CHECKSUM_KEY, MANIFEST_KEY, VERSION, VERSION_KEY, stored_form
from torchrelay.formats.safetensors import Layout, Streamed


def write(path: Path, items: Mapping[str, Any], tensors: Mapping[str, Streamed]) -> None:
    """Replace `path`, durably. `items` is the manifest's JSON for them, and `tensors` is what that refers to."""
    checksums = dict.fromkeys(tensors, "0" * 16)
    try:
        plan = _layout(items, tensors, checksums)
    except TorchrelayError:
        largest = max(items, key=lambda name: len(json.dumps(items[name])))
        raise TorchrelayError(
            f"{largest} cannot be saved: its plain data takes the header past the {limits.HEADER_BYTES:,} bytes that "
            "safetensors allows. Keep long lists and bytes in NumPy arrays or tensors."
        ) from None
    with atomic_file(path, size=plan.size) as out:
        out.seek(len(plan.header))
        for name in plan.starts:
            hasher = xxhash.xxh3_64()
            for chunk in tensors[name].chunks():
                hasher.update(chunk)
                out.write(chunk)
            checksums[name] = hasher.hexdigest()
        # Checksums have a fixed width, so the header fits the room that was left for it.
        out.seek(0)
        out.write(_layout(items, tensors, checksums).header)


@collector_paused()
def _layout(items: Mapping[str, Any], tensors: Mapping[str, Streamed], checksums: Mapping[str, str]) -> Layout:
    table = {
        name: {"dtype": tensor.dtype.name, "shape": tensor.shape, "checksum": checksums[name]}
        for name, tensor in tensors.items()
    }
    manifest = json.dumps({"items": items, "tensors": table}, separators=(",", ":"), allow_nan=False)
    metadata = {
        VERSION_KEY: str(VERSION),
        "format": "pt",
        CHECKSUM_KEY: xxhash.xxh3_64_hexdigest(manifest.encode()),
        MANIFEST_KEY: manifest,
    }
    return safetensors.layout({name: stored_form(tensor) for name, tensor in tensors.items()}, metadata)
