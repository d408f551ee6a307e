"""The one way to files, on disks and in the stores that fsspec knows.

A `Location` is a `Path` or a `Url`, which answer the same questions. Whatever changes a file is a function here. False
and an empty listing mean that nothing is there; a disk or a store that does not answer is an error.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, Protocol

from torchrelay._fs import disk, uploads
from torchrelay._fs.disk import AlreadyExistsError, unreadable
from torchrelay._fs.paths import Location, StrPath, as_location
from torchrelay._fs.stores import Status
from torchrelay._fs.url import Url

__all__ = [
    "AlreadyExistsError",
    "Location",
    "NewFolder",
    "Status",
    "StrPath",
    "Url",
    "as_location",
    "atomic_file",
    "atomic_folder",
    "clear_abandoned",
    "entries",
    "files_under",
    "listing",
    "locked",
    "refuse_existing",
    "relative",
    "remembering",
    "remove",
    "unreadable",
]


class NewFolder(Protocol):
    """A folder in the making. Once it is in place, `kept` names the files that it took over from the old one."""

    kept: list[str]

    def create(self, name: str, *, size: int = 0) -> contextlib.AbstractContextManager[BinaryIO]:
        """A stream for one file, whose name may hold slashes."""


def listing(folder: Location) -> dict[str, Status]:
    """A folder's entries by name."""
    return folder.store.listing(folder.key) if isinstance(folder, Url) else disk.listing(folder)


def entries(folder: Location) -> list[Location]:
    """A folder's entries, in the order of their names."""
    found: list[Location] = [*folder.iterdir()]
    return sorted(found, key=lambda path: path.name)


def files_under(folder: Location) -> dict[str, Location]:
    """The files in a folder and in its inner folders, by their relative names, in order."""
    found: dict[str, Location] = {relative(path, folder): path for path in folder.rglob("*") if path.is_file()}
    return {name: found[name] for name in sorted(found, key=lambda name: name.split("/"))}


def relative(path: Location, folder: Location) -> str:
    """The name of `path` within `folder`, with forward slashes."""
    return path.relative_to(str(folder)).as_posix()


def remembering(path: Location) -> contextlib.AbstractContextManager[None]:
    """Around the many questions that find a source's files. A store is asked each once, except by `listing`."""
    return path.store.remembering() if isinstance(path, Url) else contextlib.nullcontext()


def remove(*paths: Location) -> None:
    """Delete files, in order. One that is already gone is no error."""
    for path in paths:
        if isinstance(path, Url):
            path.store.remove(path.key)
        else:
            disk.remove(path)


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[bool | None]:
    """Try to lock an existing folder until the block ends or this process dies. A forked child does not keep the lock.

    This yields whether the lock is held, or None where there are no locks, as in a store.
    """
    if isinstance(folder, Url):
        yield None
    else:
        with disk.lock(folder) as lock:
            yield lock.held


def atomic_file(
    target: Location, *, size: int = 0, force: bool = True, series: str = "", frugal: bool = False
) -> contextlib.AbstractContextManager[BinaryIO]:
    """A stream of about `size` bytes, which becomes `target` if the block ends without an error. Only a disk's seeks.

    `series` is a glob of the names that one writer at a time produces in the folder. What a killed writer left of that
    series is cleared first, even if it ran on another host, as before a pre-emption. A `frugal` upload takes less
    memory, and more requests.
    """
    if isinstance(target, Url):
        return uploads.atomic_file(target, size=size, force=force, series=series, frugal=frugal)
    return disk.atomic_file(target, size=size, force=force, series=series)


@contextlib.contextmanager
def atomic_folder(
    target: Location, *, size: int = 0, force: bool = True, keeps: Callable[[str], object] = lambda _: False
) -> Iterator[NewFolder]:
    """A folder that replaces `target`, of whose files only those stay that `keeps` accepts by their relative names.

    In a store the files appear in the order of their creation, so an index should come last.
    """
    if isinstance(target, Url):
        with uploads.atomic_folder(target, force=force, keeps=keeps) as folder:
            yield folder
    else:
        with disk.staged_folder(target, size=size, force=force) as path:
            staged = disk.NewFolder(path)
            yield staged
            staged.take_over(target, keeps)


def clear_abandoned(folder: Location, series: str) -> None:
    """Clear what killed writers left of a `series`. In a store, that is every unfinished upload of such a name."""
    if isinstance(folder, Url):
        folder.store.abort_uploads(folder.key, series)
    else:
        disk.clear_abandoned(folder, series)


def refuse_existing(target: Location, *, force: bool) -> None:
    """Refuse to replace anything but an empty folder, unless forced. A place that can only be read is refused too."""
    if isinstance(target, Url):
        uploads.refuse_existing(target, force=force)
    else:
        disk.refuse_existing(target, force=force)
