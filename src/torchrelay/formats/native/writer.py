"""Lays out one file of a checkpoint, and writes it."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import xxhash

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._text import quoted
from torchrelay.formats import safetensors
from torchrelay.formats.core import limits
from torchrelay.formats.core.collector import collector_paused
from torchrelay.formats.native import checksums
from torchrelay.formats.native.checksums import Checksums
from torchrelay.formats.native.schema import CHECKSUM_KEY, MANIFEST_KEY, TOKEN_KEY, VERSION, VERSION_KEY, stored_form
from torchrelay.formats.safetensors import Layout, Streamed


class Outline:
    """A file that is ready to write. `manifest` is all of its manifest but the table of `tensors`."""

    def __init__(self, manifest: Mapping[str, Any], tensors: Mapping[str, Streamed]) -> None:
        self._manifest, self._tensors = manifest, tensors
        self.checksum = ""  # of the manifest, which is final once the file has been written
        sizes = {name: math.prod(tensor.shape) * tensor.dtype.size for name, tensor in tensors.items()}
        self._block = checksums.block_bytes(sum(sizes.values()))
        try:
            self._plan = self._layout({name: checksums.placeholder(size, self._block) for name, size in sizes.items()})
        except TorchrelayError:
            items = manifest["items"]
            largest = max(items, key=lambda name: len(json.dumps(items[name])))
            raise UsageError(
                f"{largest} cannot be saved: its plain data takes the header past the {limits.HEADER_BYTES:,} bytes "
                "that safetensors allows. Keep long lists and bytes in NumPy arrays or tensors."
            ) from None
        self.size = self._plan.size

    def write(self, out: BinaryIO, advance: Callable[[int], object] = lambda _: None) -> None:
        """The header holds the checksums, which have a fixed width. So it goes last, where the stream can seek."""

        def written(name: str) -> Iterator[memoryview]:
            for chunk in self._tensors[name].chunks():
                yield chunk
                out.write(chunk)
                advance(len(chunk))

        names = self._plan.starts
        if out.seekable():
            out.seek(len(self._plan.header))
            found = {name: checksums.of_chunks(written(name), self._block) for name in names}
            out.seek(0)
            out.write(self._layout(found).header)
            return
        found = {name: checksums.of_chunks(self._tensors[name].chunks(), self._block) for name in names}
        out.write(self._layout(found).header)
        for name in names:
            if checksums.of_chunks(written(name), 1 << 62)["checksum"] != found[name]["checksum"]:
                raise TorchrelayError(
                    f"{quoted(name)} changed while it was being uploaded, so nothing was saved. Pause whatever "
                    "updates it, or save with Checkpoints(..., background=True), which uploads a copy."
                )

    @collector_paused()
    def _layout(self, found: Mapping[str, Checksums]) -> Layout:
        tensors = self._tensors
        table = {name: {"dtype": each.dtype.name, "shape": each.shape, **found[name]} for name, each in tensors.items()}
        manifest = json.dumps({**self._manifest, "tensors": table}, separators=(",", ":"), allow_nan=False)
        self.checksum = xxhash.xxh3_64_hexdigest(manifest.encode())
        metadata = {
            VERSION_KEY: str(VERSION),
            **({TOKEN_KEY: self._manifest["job"]["token"]} if "job" in self._manifest else {}),
            "format": "pt",
            CHECKSUM_KEY: self.checksum,
            MANIFEST_KEY: manifest,
        }
        return safetensors.layout({name: stored_form(tensor) for name, tensor in tensors.items()}, metadata)
