"""Where bytes are: open files, and the checksummed ranges of them that tensors view."""

import contextlib
import io
import itertools
import os
import stat
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from torchrelay._errors import DamagedFileError, TorchrelayError
from torchrelay._fs import unreadable
from torchrelay.formats.core import limits

CHUNK_BYTES = 1 << 20  # small enough to be hashed and written while it is still in the processor's cache
_KEPT_OPEN = 100  # a folder can hold more shards than a process may have open


def damaged(subject: object, cause: str) -> DamagedFileError:
    return DamagedFileError(f"{subject} is damaged: {cause}. Copy or download it again, or use an earlier checkpoint.")


def truncated(subject: object, cause: str) -> DamagedFileError:
    return DamagedFileError(
        f"{subject} is truncated or incomplete: {cause}. Copy or download it again, or use an earlier checkpoint."
    )


@contextlib.contextmanager
def well_formed(subject: object, what: str, *errors: type[Exception]) -> Iterator[None]:
    """Around code that takes a file's structure on trust: any surprise in it means damage."""
    errors += (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)
    try:
        yield
    except TorchrelayError:
        raise
    except errors as error:
        raise damaged(subject, f"{what} is malformed ({type(error).__name__}: {str(error)[:100]})") from error


class Bytes(Protocol):
    """Bytes that any thread may read at any position."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read_into(self, buffer: memoryview, position: int) -> None:
        """Fill all of `buffer`, a flat view of bytes."""


def read(source: Bytes, position: int, count: int) -> bytearray:
    """Exactly `count` bytes. The range is checked before any memory is taken for it."""
    if position < 0 or count < 0 or position + count > source.size:
        raise truncated(source.name, f"it has {source.size:,} bytes, and needs {position + count:,}")
    data = bytearray(count)
    source.read_into(memoryview(data), position)
    return data


def stream(source: Bytes, position: int = 0) -> io.BufferedReader:
    """An ordinary seekable stream, with a position of its own."""
    return io.BufferedReader(_Stream(source, position))


class _Stream(io.RawIOBase):
    def __init__(self, source: Bytes, position: int) -> None:
        self._source, self._position = source, position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._source.size - self._position)]
        self._source.read_into(view, self._position)
        self._position += len(view)
        return len(view)


class Memory:
    """Bytes that had to be decoded, such as the numbers of a text format."""

    def __init__(self, name: str, data: Any) -> None:
        self.name = name
        self._data = memoryview(data).cast("B") if len(data) else memoryview(b"")
        self.size = len(self._data)

    def read_into(self, buffer: memoryview, position: int) -> None:
        buffer[:] = self._data[position : position + len(buffer)]


class File:
    """A file on disk. It is read and never mapped, because mapped pages count as resident memory."""

    def __init__(self, path: Path, handle: io.FileIO, name: str | None = None) -> None:
        self.path, self.name, self.handle = path, name or str(path), handle
        self.status = os.fstat(handle.fileno())
        self.size = self.status.st_size
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview, position: int) -> None:
        try:
            if not self.handle.closed:
                return self._fill(self.handle, buffer, position)
            with io.FileIO(self.path) as handle:
                if not os.path.samestat(os.fstat(handle.fileno()), self.status):
                    raise self._changed()
                return self._fill(handle, buffer, position)
        except OSError as error:
            raise unreadable(self.name, error) from None

    def read_runs(self, runs: Sequence[memoryview], positions: range) -> bool:
        """Try to fill each run from its position, at little more than the system call's cost."""
        if self.handle.closed or not hasattr(os, "preadv"):
            return False
        try:
            counts = map(os.preadv, itertools.repeat(self.handle.fileno()), zip(runs), positions)
            return sum(counts) == sum(map(len, runs))
        except OSError:
            return False

    def append(self, data: bytes) -> None:
        view = memoryview(data)
        with self._lock:
            self.handle.seek(self.size)
            while view:
                view = view[self.handle.write(view) :]
            self.size += len(data)

    def check_unchanged(self) -> None:
        """Refuse a file that was overwritten in place, as `torch.save` does, since it was opened."""
        with contextlib.suppress(OSError):
            now = os.stat(self.path if self.handle.closed else self.handle.fileno())
            if (now.st_size, now.st_mtime_ns) != (self.size, self.status.st_mtime_ns):
                raise self._changed()

    def _changed(self) -> TorchrelayError:
        return TorchrelayError(f"{self.name} changed while it was being read. Wait for its writer, and try again.")

    def _fill(self, handle: io.FileIO, buffer: memoryview, position: int) -> None:
        while buffer:
            if hasattr(os, "preadv"):
                count = os.preadv(handle.fileno(), [buffer[: 1 << 30]], position)
            else:
                with self._lock:
                    handle.seek(position)
                    count = handle.readinto(buffer[: 1 << 30])
            if not count:
                raise truncated(self.name, f"it ends before byte {position + len(buffer):,}")
            buffer, position = buffer[count:], position + count


class Files:
    """Opens the files of one source, and closes them together."""

    def __init__(self) -> None:
        self.opened: dict[Path, File] = {}
        self.depth = 0  # how many archives lie around the file that is being described
        self._scratch: File | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self.opened.values():
            file.handle.close()
        if self._scratch:
            self._scratch.handle.close()

    def open(self, path: Path) -> File:
        if path not in self.opened:
            try:
                # Opening a pipe would wait for a writer.
                if not stat.S_ISREG(os.stat(path).st_mode):
                    raise TorchrelayError(f"{path} is not a regular file. Save the data to a file, and name that.")
                file = self.opened[path] = File(path, io.FileIO(path))
            except OSError as error:
                raise unreadable(path, error) from None
            if len(self.opened) > _KEPT_OPEN:
                file.handle.close()
        return self.opened[path]

    def close(self, path: Path) -> None:
        if file := self.opened.pop(path, None):
            file.handle.close()

    def spill(self, name: str, chunks: Iterable[bytes]) -> "Storage":
        """Keep unpacked data in a nameless temporary file, where it can be read in any order.

        The limit on expansion holds for all of it together, so archives inside archives do not multiply it.
        """
        import tempfile

        # Packed data may itself be packed. Its first chunk has that unpacked, which must not wait for our lock.
        chunks = iter(chunks)
        chunks = itertools.chain([next(chunks, b"")], chunks)
        with self._lock:
            try:
                if self._scratch is None:
                    handle = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed in __exit__)
                    self._scratch = File(Path(tempfile.gettempdir()), handle, "a temporary file")
                scratch = self._scratch
                start, stored = scratch.size, sum(file.size for file in self.opened.values())
                for chunk in chunks:
                    limits.check_expansion(name, stored, scratch.size + len(chunk))
                    scratch.append(chunk)
            except OSError as error:
                raise TorchrelayError(
                    f"{name} cannot be unpacked into the temporary folder: {error.strerror or error}. "
                    "Set TMPDIR to a folder with enough room."
                ) from None
            return Storage(scratch, start, scratch.size - start, name=name)


class Hasher(Protocol):
    def update(self, data: Any, /) -> object: ...

    def intdigest(self) -> int: ...


class Checksum(NamedTuple):
    """What a storage's bytes must hash to. `xxhash.xxh3_64` is a fit `hasher`."""

    hasher: Callable[[], Hasher]
    expected: int


class Storage:
    """A range of bytes that tensors view. Two tensors share memory exactly if they have the same instance."""

    __slots__ = ("big_endian", "checksum", "device", "label", "name", "size", "source", "start", "verified")

    def __init__(
        self,
        source: Bytes,
        start: int,
        size: int,
        *,
        name: str | None = None,
        label: str = "",
        device: str = "cpu",
        checksum: Checksum | None = None,
        big_endian: bool = False,
    ) -> None:
        if start < 0 or size < 0:
            raise damaged(source.name, "it gives a negative size or position")
        if start + size > source.size:
            raise truncated(source.name, f"it has {source.size:,} bytes, and needs {start + size:,}")
        self.source, self.start, self.size = source, start, size
        self.name = name or source.name
        self.label = label  # what an error calls these bytes, such as "tensor 'head.weight'"
        self.device, self.checksum, self.big_endian = device, checksum, big_endian
        self.verified = False

    def read_into(self, buffer: memoryview, position: int) -> None:
        """Raw bytes, with no check of the checksum."""
        self.source.read_into(buffer, self.start + position)

    def read_runs(self, runs: Sequence[memoryview], position: int, step: int) -> None:
        """Raw bytes from evenly spaced positions. Transposing a large tensor takes millions of such runs."""
        positions = range(self.start + position, self.start + position + len(runs) * step, step)
        if not (isinstance(self.source, File) and self.source.read_runs(runs, positions)):
            for run, start in zip(runs, positions, strict=True):
                self.source.read_into(run, start)

    def verify(self) -> None:
        """Raise `DamagedFileError` unless the bytes match their checksum. Only the first call reads them."""
        if self.checksum and not self.verified:
            for _ in self.chunks(0, self.size):
                pass

    def chunks(self, start: int, size: int, into: memoryview | None = None) -> Iterator[memoryview]:
        """Verified bytes, in successive parts of `into`, or else in one buffer that each step overwrites.

        A whole storage is hashed as it passes, so a mismatch is raised after its last chunk.
        """
        if size != self.size:
            self.verify()
        checksum = None if self.verified else self.checksum
        hasher = checksum.hasher() if checksum else None
        buffer = memoryview(bytearray(min(size, CHUNK_BYTES))) if into is None else into
        for done in range(0, size, CHUNK_BYTES):
            at = 0 if into is None else done
            chunk = buffer[at : at + min(CHUNK_BYTES, size - done)]
            self.source.read_into(chunk, self.start + start + done)
            if hasher:
                hasher.update(chunk)
            yield chunk
        if checksum and hasher:
            if hasher.intdigest() != checksum.expected:
                raise damaged(self.name, f"checksum mismatch in {self.label or 'its data'}, so the data is corrupt")
            self.verified = True
