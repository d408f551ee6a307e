"""Lays a checkpoint out, and writes it in one pass over its tensors."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._fs import atomic_file
from torchrelay.formats import safetensors
from torchrelay.formats.core import limits
from torchrelay.formats.core.collector import collector_paused
from torchrelay.formats.native import checksums
from torchrelay.formats.native.checksums import Checksums
from torchrelay.formats.native.schema import CHECKSUM_KEY, MANIFEST_KEY, VERSION, VERSION_KEY, stored_form
from torchrelay.formats.safetensors import Described, Layout, Streamed


class Outline:
    """Where everything will be in the file. `items` is the manifest's JSON, and `tensors` is what that refers to."""

    def __init__(self, items: Mapping[str, Any], tensors: Mapping[str, Described]) -> None:
        self._items, self._tensors = items, tensors
        sizes = {name: math.prod(tensor.shape) * tensor.dtype.size for name, tensor in tensors.items()}
        self.block_bytes = checksums.block_bytes(sum(sizes.values()))
        try:
            layout = self._layout({name: checksums.placeholder(size, self.block_bytes) for name, size in sizes.items()})
        except TorchrelayError:
            largest = max(items, key=lambda name: len(json.dumps(items[name])))
            raise UsageError(
                f"{largest} cannot be saved: its plain data takes the header past the {limits.HEADER_BYTES:,} bytes "
                "that safetensors allows. Keep long lists and bytes in NumPy arrays or tensors."
            ) from None
        self.header_bytes, self.starts, self.size = len(layout.header), layout.starts, layout.size

    def header(self, found: Mapping[str, Checksums]) -> bytes:
        """Checksums have a fixed width, so this fits the room that was left for it."""
        return self._layout(found).header

    @collector_paused()
    def _layout(self, found: Mapping[str, Checksums]) -> Layout:
        tensors = self._tensors
        table = {name: {"dtype": each.dtype.name, "shape": each.shape, **found[name]} for name, each in tensors.items()}
        manifest = json.dumps({"items": self._items, "tensors": table}, separators=(",", ":"), allow_nan=False)
        metadata = {
            VERSION_KEY: str(VERSION),
            "format": "pt",
            CHECKSUM_KEY: xxhash.xxh3_64_hexdigest(manifest.encode()),
            MANIFEST_KEY: manifest,
        }
        return safetensors.layout({name: stored_form(tensor) for name, tensor in tensors.items()}, metadata)


def write(path: Path, items: Mapping[str, Any], tensors: Mapping[str, Streamed], *, series: str) -> None:
    """Replace `path`, durably."""
    outline = Outline(items, tensors)
    with atomic_file(path, size=outline.size, series=series) as out:

        def written(tensor: Streamed) -> Iterator[memoryview]:
            for chunk in tensor.chunks():
                yield chunk
                out.write(chunk)

        out.seek(outline.header_bytes)
        found = {name: checksums.of_chunks(written(tensors[name]), outline.block_bytes) for name in outline.starts}
        out.seek(0)
        out.write(outline.header(found))
