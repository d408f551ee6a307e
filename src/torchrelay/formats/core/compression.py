"""Gzip, deflate and CRC-32. Compressed data is unpacked to a temporary file, because tensors are read in any order."""

import threading
from collections.abc import Iterator
from typing import Any

from zlib_ng import zlib_ng

from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.storage import CHUNK_BYTES, Bytes, Files, Storage, damaged, truncated

_RAW, _GZIP = -15, 31  # zlib's names for the two framings


class Crc32:
    def __init__(self) -> None:
        self._value = 0

    def update(self, data: Any, /) -> None:
        self._value = zlib_ng.crc32(data, self._value)

    def intdigest(self) -> int:
        return self._value


class Inflated:
    """A deflated zip member, unpacked when it is first read."""

    def __init__(self, packed: Bytes, size: int, files: Files) -> None:
        self.name, self.size, self._packed, self._files = packed.name, size, packed, files
        self._data: Storage | None = None
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview, position: int) -> None:
        with self._lock:
            if self._data is None:
                self._data = self._files.spill(self.name, self._chunks())
        self._data.read_into(buffer, position)

    def _chunks(self) -> Iterator[bytes]:
        total = 0
        for chunk in _inflate(self._packed, _RAW):
            total += len(chunk)
            if total > self.size:
                break
            yield chunk
        if total != self.size:
            raise damaged(self.name, "a member does not unpack to the size that the archive states")


def gunzip_head(file: Bytes, count: int) -> bytes:
    """The start of what a gzip file holds."""
    head = b""
    for chunk in _inflate(file, _GZIP):
        head += chunk
        if len(head) >= count:
            break
    return head[:count]


def gunzip(file: Bytes, files: Files) -> Storage:
    def chunks() -> Iterator[bytes]:
        total = 0
        for chunk in _inflate(file, _GZIP):
            total += len(chunk)
            limits.check_expansion(file.name, file.size, total)
            yield chunk

    # The last four bytes state the size, modulo 4 GiB, so most refusals need no unpacking. In a truncated file they
    # are arbitrary, and deflate itself cannot expand by more than about 1,032 times.
    stated = int.from_bytes(storage.read(file, max(0, file.size - 4), 4), "little")
    if stated <= 1040 * file.size and file.size < 4 << 20:
        limits.check_expansion(file.name, file.size, stated)
    return files.spill(file.name, chunks())


def _inflate(source: Bytes, framing: int) -> Iterator[bytes]:
    stream, pending = storage.stream(source), b""
    while True:
        inflater = zlib_ng.decompressobj(framing)
        while not inflater.eof:
            pending = pending or stream.read(CHUNK_BYTES // 8)
            try:
                chunk = inflater.decompress(pending, CHUNK_BYTES)
            except zlib_ng.error as error:  # type: ignore[misc]
                raise damaged(source.name, f"its compressed data is corrupt ({error})") from None
            if chunk:
                yield chunk
            elif not pending and not inflater.eof:
                raise truncated(source.name, "its compressed data stops short")
            pending = inflater.unconsumed_tail
        # A gzip file may be several, end to end.
        pending = inflater.unused_data + stream.read(2)
        if framing == _RAW or not pending.startswith(b"\x1f\x8b"):
            return
