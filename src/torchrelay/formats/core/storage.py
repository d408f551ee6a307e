"""Where bytes are: open files, and the checksummed ranges of them that tensors view."""

import contextlib
import io
import itertools
import os
import stat
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from torchrelay._errors import DamagedFileError, FormatError, TorchrelayError
from torchrelay._fs import Location, Url, disk, ranges, unreadable
from torchrelay.formats.core import limits

CHUNK_BYTES = 1 << 20  # small enough to be hashed and written while it is still in the processor's cache
_STRIDE_BYTES = 256 << 10  # in a store, runs that are closer than this are fetched with what lies between them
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


def is_remote(source: Bytes) -> bool:
    return isinstance(source, File | Storage) and source.is_remote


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


class ChangedFileError(TorchrelayError):
    """A file was replaced, or in a store deleted, while it was being read."""


class File(ABC):
    """A file on a disk or in a store. Two processes have the same file if they have the same `stamp`."""

    path: Location
    name: str
    size: int
    stamp: str
    is_remote = False  # whether reading it takes requests

    @abstractmethod
    def read_into(self, buffer: memoryview, position: int) -> None:
        """Fill all of `buffer`, a flat view of bytes."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Refuse a file that was overwritten since it was opened, so that what was read may be a mixture."""

    @abstractmethod
    def close(self) -> None: ...

    def _changed(self) -> ChangedFileError:
        return ChangedFileError(f"{self.name} changed while it was being read. Wait for its writer, and try again.")


class RemoteFile(File):
    """A file in a store, which is read by ranges."""

    path: Url
    is_remote = True

    def __init__(self, path: Url) -> None:
        status = path.stat()
        if status.is_dir:
            raise TorchrelayError(f"{path} is a folder. Name a file in it.")
        self.path, self.name, self.size, self.stamp = path, str(path), status.st_size, status.stamp
        self.ranges = ranges.Ranges(self.size, self._fetch)
        self._request: Callable[[int, int], bytes | None] | None = None
        self._is_checked = True  # nothing has been fetched since the stamp was last compared
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview, position: int) -> None:
        if position + len(buffer) > self.size:
            raise truncated(self.name, f"it ends before byte {position + len(buffer):,}")
        self.ranges.read_into(buffer, position)

    def check_unchanged(self) -> None:
        if not self._is_checked:
            self._is_checked = True
            if (now := self.path.store.status(self.path.key)) and now.stamp != self.stamp:
                self._is_checked = False
                raise self._changed()

    def close(self) -> None:
        self.ranges.close()

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            with self._lock:
                self._request = self._request or self.path.store.open(self.path.key)
            data = self._request(start, stop)
        except TorchrelayError:
            self._is_checked = False
            self.check_unchanged()  # A store that holds to one version refuses in words of its own.
            raise
        self._is_checked = False
        if data is None:
            raise self._changed()
        if len(data) != stop - start:
            self.check_unchanged()
            raise TorchrelayError(f"{self.name} came with {len(data):,} bytes in place of {stop - start:,}. Try again.")
        return data


class DiskFile(File):
    """A file on a disk. It is read and never mapped, because mapped pages count as resident memory."""

    path: Path

    def __init__(self, path: Path, handle: io.FileIO, name: str | None = None) -> None:
        self.path, self.name, self.handle = path, name or str(path), handle
        self._status = os.fstat(handle.fileno())
        self.size, self.stamp = self._status.st_size, disk.stamp(self._status)
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview, position: int) -> None:
        try:
            if not self.handle.closed:
                return self._fill(self.handle, buffer, position)
            with io.FileIO(self.path) as handle:
                if not os.path.samestat(os.fstat(handle.fileno()), self._status):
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
        with contextlib.suppress(OSError):
            now = os.stat(self.path if self.handle.closed else self.handle.fileno())
            if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
                raise self._changed()

    def close(self) -> None:
        self.handle.close()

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
    """Opens the files of one source, and closes them together. `shapes_only` promises that no weight will be read."""

    def __init__(self, *, shapes_only: bool = False) -> None:
        self.shapes_only = shapes_only
        self.opened: dict[Location, File] = {}
        self.depth = 0  # how many archives lie around the file that is being described
        self._scratch: DiskFile | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A store is asked whether its files are still the same. If not, that is also the cause of any damage."""
        try:
            if kind is None or issubclass(kind, FormatError):
                check_unchanged(file for file in self.opened.values() if file.is_remote)
        finally:
            for file in filter(None, [*self.opened.values(), self._scratch]):
                file.close()

    def open(self, path: Location) -> File:
        """Any thread may call this."""
        if path not in self.opened:
            try:
                file = RemoteFile(path) if isinstance(path, Url) else _open_on_disk(path)
            except OSError as error:
                raise unreadable(path, error) from None
            if self.opened.setdefault(path, file) is not file or (len(self.opened) > _KEPT_OPEN and not file.is_remote):
                file.close()
        return self.opened[path]

    def open_all(self, paths: Sequence[Location]) -> list[File]:
        """Open files whose headers will be read. A store is asked for several at once."""
        if paths and isinstance(paths[0], Url):
            _at_once(lambda path: (file := self.open(path)).size and read(file, 0, 1), paths)
            for path in paths:  # in the order given, and not in that of the answers
                self.opened[path] = self.opened.pop(path)
        return [self.open(path) for path in paths]

    def close(self, path: Location) -> None:
        if file := self.opened.pop(path, None):
            file.close()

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
                    self._scratch = DiskFile(Path(tempfile.gettempdir()), handle, "a temporary file")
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


def _open_on_disk(path: Path) -> DiskFile:
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for a writer.
        raise TorchrelayError(f"{path} is not a regular file. Save the data to a file, and name that.")
    return DiskFile(path, io.FileIO(path))


def check_unchanged(files: Iterable[File]) -> None:
    """Refuse files of which any was overwritten since it was opened."""
    files = list(files)
    if any(file.is_remote for file in files[1:]):
        return _at_once(lambda file: file.check_unchanged(), files)
    for file in files:
        file.check_unchanged()


def _at_once(request: Callable[[Any], object], subjects: Sequence[Any]) -> None:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(ranges.REQUESTS, "torchrelay-open") as pool:
        list(pool.map(request, subjects))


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

    @property
    def is_remote(self) -> bool:
        return is_remote(self.source)

    def read_into(self, buffer: memoryview, position: int) -> None:
        """Raw bytes, with no check of the checksum."""
        self.source.read_into(buffer, self.start + position)

    def spans(self, start: int, size: int) -> list[ranges.Span]:
        """Where in a store some of these bytes are, if they are in one."""
        if isinstance(self.source, RemoteFile):
            return [ranges.Span(self.source.ranges, self.start + start, self.start + start + size)]
        return self.source.spans(self.start + start, size) if isinstance(self.source, Storage) else []

    def expect(self, start: int, size: int) -> None:
        """Announce that these bytes will be read next, so that a store is asked for them at once, and for no others."""
        if self.is_remote:
            ranges.expect(self.spans(start, size))

    def read_runs(self, runs: Sequence[memoryview], position: int, step: int) -> None:
        """Raw bytes from evenly spaced positions. Transposing a large tensor takes millions of such runs."""
        positions = range(self.start + position, self.start + position + len(runs) * step, step)
        if self.is_remote and runs:
            is_dense = step <= _STRIDE_BYTES
            starts = [position] if is_dense else range(position, position + len(runs) * step, step)
            size = len(runs[0]) + is_dense * (len(runs) - 1) * step
            ranges.expect(span for start in starts for span in self.spans(start, size))
        if not (isinstance(self.source, DiskFile) and self.source.read_runs(runs, positions)):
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
        if size >= CHUNK_BYTES:  # Smaller ones are better fetched with their neighbours.
            self.expect(start, size)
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
