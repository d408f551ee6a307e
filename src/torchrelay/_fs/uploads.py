"""Files and folders in a store that appear whole or not at all. A store shows an upload only once it is committed."""

import contextlib
import glob
import io
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

from torchrelay._errors import TorchrelayError
from torchrelay._fs.disk import AlreadyExistsError
from torchrelay._fs.stores import Status
from torchrelay._fs.url import Url

_PART_BYTES = 32 << 20  # Each part waits for the one before it, so large ones hide a store's latency.
_FRUGAL_PART_BYTES = 8 << 20  # But the back end holds about four copies of a part.
_END_BYTES = 64 << 10  # of a file's start and of its end, by which its writer recognises it
_MOST_PARTS = 9_000  # Stores allow 10,000, and a size may be an estimate.


class _Upload(io.RawIOBase):
    """A stream that cannot seek. A file smaller than one part waits in memory, and takes one request."""

    def __init__(self, target: Url, size: int, *, force: bool, frugal: bool) -> None:
        self.target, self._force = target, force
        self._part_bytes = max(_FRUGAL_PART_BYTES if frugal else _PART_BYTES, -(-size // _MOST_PARTS >> 20) << 20)
        self._held, self._position = bytearray(), 0
        self._head = self._tail = b""
        self._handle: Any = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        view = memoryview(data)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        self._position += len(view)
        if len(self._head) < _END_BYTES:
            self._head += view[: _END_BYTES - len(self._head)]
        self._tail = bytes(view[-_END_BYTES:]) or self._tail
        if self._handle is None and self._position < self._part_bytes:
            self._held += view
            return len(view)
        with self._requests():
            self._begin()
            for start in range(0, len(view), self._part_bytes):
                self._handle.write(view[start : start + self._part_bytes])
        return len(view)

    def set_aside(self) -> None:
        """Send what is still in memory, so that many files can wait for their commit."""
        from fsspec.spec import AbstractBufferedFile

        if self._position > 1 << 20:
            with self._requests():
                self._begin()
                # A back end with no commit of its own publishes a file as it is closed.
                if type(self._handle).commit is not AbstractBufferedFile.commit:
                    self._handle.close()

    def commit(self) -> None:
        store = self.target.store
        with self._requests():
            if self._handle is None:
                mode = "overwrite" if self._force else "create"
                store.fs.pipe_file(store.address(self.target.key), bytes(self._held), mode=mode)
            else:
                self._handle.close()
                self._handle.commit()
        self._handle = None

    def is_stored(self, found: Status) -> bool:
        """Whether the object in the store is this file, as after a commit whose answer was lost."""
        if found.st_size != self._position or not self._position:
            return False
        fetch, end = self.target.store.open(self.target.key), self._position
        return (fetch(0, len(self._head)), fetch(end - len(self._tail), end)) == (self._head, self._tail)

    def discard(self) -> None:
        """Drop whatever was not committed."""
        if self._handle is not None:
            with contextlib.suppress(AttributeError):
                self._handle.closed = True  # or the collector would close it, which may publish it
            with contextlib.suppress(Exception):  # If the store is out of reach, a later writer clears it.
                self._handle.discard()

    def _begin(self) -> None:
        if self._handle is None:
            store, mode = self.target.store, "wb" if self._force else "xb"
            address = store.address(self.target.key)
            self._handle = store.fs.open(address, mode, block_size=self._part_bytes, autocommit=False)
            self._handle.write(self._held)
            self._held = bytearray()

    def _requests(self) -> contextlib.AbstractContextManager[None]:
        return self.target.store.writing(self.target.key)


@contextlib.contextmanager
def atomic_file(target: Url, *, size: int, force: bool, series: str, frugal: bool) -> Iterator[BinaryIO]:
    store = target.store
    with store.writing(target.key):
        before = store.status(target.key)
    if before and before.is_dir:
        raise TorchrelayError(f"{target} is a folder. Name a file to write.")
    if before and not force:
        raise AlreadyExistsError.at(target)
    store.abort_uploads(target.parent.key, series or glob.escape(target.name))
    upload = _Upload(target, size, force=force, frugal=frugal)
    try:
        yield cast(BinaryIO, upload)
        try:
            upload.commit()
        except TorchrelayError:
            # The back end repeats a commit that got no answer, and may then be refused because the first was made.
            now = None
            with contextlib.suppress(TorchrelayError):
                now = store.status(target.key)
            if not now or (before and now.stamp == before.stamp):
                raise
            if not upload.is_stored(now):
                refuse_existing(target, force=force)
                raise
    finally:
        upload.discard()


def refuse_existing(target: Url, *, force: bool) -> None:
    with target.store.writing(target.key):
        found = None if force else target.store.status(target.key)
    if found and not (found.is_dir and not any(target.iterdir())):
        raise AlreadyExistsError.at(target)


class NewFolder:
    """A folder in the making, whose files wait as uploads."""

    def __init__(self, target: Url) -> None:
        self._target = target
        self.uploads: list[_Upload] = []
        self.kept: list[str] = []

    @contextlib.contextmanager
    def create(self, name: str, *, size: int = 0) -> Iterator[BinaryIO]:
        path = self._target / name
        path.store.abort_uploads(path.parent.key, glob.escape(path.name))
        self.uploads.append(upload := _Upload(path, size, force=True, frugal=True))
        yield cast(BinaryIO, upload)
        upload.set_aside()


@contextlib.contextmanager
def atomic_folder(target: Url, *, force: bool, keeps: Callable[[str], object]) -> Iterator[NewFolder]:
    """No store swaps folders. The old files go before a new one appears, so that no reader finds a mixture."""
    refuse_existing(target, force=force)
    if target.is_file():
        raise TorchrelayError(f"{target} is a file. Name a folder to write.")
    folder = NewFolder(target)
    try:
        yield folder
        refuse_existing(target, force=force)
        new = {upload.target for upload in folder.uploads}
        for old in sorted(path for path in target.rglob("*") if not path.is_dir()):
            name = old.relative_to(target).as_posix()
            if old not in new and keeps(name):
                folder.kept.append(name)
            else:
                old.store.remove(old.key)
        for upload in folder.uploads:
            upload.commit()
    finally:
        for upload in folder.uploads:
            upload.discard()
