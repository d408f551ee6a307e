"""Gzip and CRC-32. Packed data is unpacked to a temporary file, because tensors are read in any order."""

import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from zlib_ng import zlib_ng

from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.storage import CHUNK_BYTES, Bytes, Files, Storage, damaged, truncated

GZIP_MAGIC = b"\x1f\x8b"


class Crc32:
    def __init__(self) -> None:
        self._value = 0

    def update(self, data: Any, /) -> None:
        self._value = zlib_ng.crc32(data, self._value)

    def intdigest(self) -> int:
        return self._value


class Unpacked:
    """`size` bytes that are made when they are first read, such as a deflated zip member's."""

    def __init__(self, name: str, size: int, files: Files, chunks: Callable[[], Iterator[bytes]]) -> None:
        self.name, self.size, self._files, self._chunks = name, size, files, chunks
        self._data: Storage | None = None
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview, position: int) -> None:
        with self._lock:
            if self._data is None:
                self._data = self._files.spill(self.name, self._chunks())
        if self._data.size != self.size:
            raise damaged(self.name, "its data does not unpack to the size that it states")
        self._data.read_into(buffer, position)


def decompressed(name: str, open_stream: Callable[[], IO[bytes]], size: int = CHUNK_BYTES) -> Iterator[bytes]:
    """What one of the standard readers yields, with its errors in our words."""
    from gzip import BadGzipFile

    try:
        with open_stream() as stream:
            while chunk := stream.read(size):
                yield chunk
    except EOFError:
        raise truncated(name, "its compressed data stops short") from None
    except (BadGzipFile, zipfile.BadZipFile, zlib.error, zlib_ng.error, RuntimeError, UnicodeError) as error:  # type: ignore[misc]
        raise damaged(name, f"its compressed data is corrupt ({error})") from None


def gunzip_head(file: Bytes, count: int) -> bytes:
    """The start of what a gzip file holds."""
    return next(_gunzipped(file, count), b"")


def gunzip(file: Bytes, files: Files) -> Storage:
    # The last four bytes state the size, modulo 4 GiB, so most refusals need no unpacking. In a truncated file they
    # are arbitrary, and deflate itself cannot expand by more than about 1,032 times.
    stated = int.from_bytes(storage.read(file, max(0, file.size - 4), 4), "little")
    if stated <= 1040 * file.size and file.size < 4 << 20:
        limits.check_expansion(file.name, file.size, stated)
    return files.spill(file.name, _gunzipped(file, CHUNK_BYTES))


def _gunzipped(file: Bytes, size: int) -> Iterator[bytes]:
    from zlib_ng import gzip_ng

    return decompressed(file.name, lambda: gzip_ng.open(storage.stream(file)), size)
