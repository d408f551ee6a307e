"""A place in a store, with the methods of `pathlib.Path` that the readers use."""

import errno
import functools
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Self

from torchrelay._fs.stores import Status, Store, store_of


@functools.total_ordering
class Url:
    """A file or a folder in a store. Its text omits any query or password, so pass on the object and not its text.

    A URL that came from a listing answers with what the listing said, as `os.DirEntry` does. Any other asks the store.
    """

    __slots__ = ("_listed", "key", "store")

    def __init__(self, store: Store, key: str, listed: Status | None = None) -> None:
        self.store, self.key, self._listed = store, key, listed

    @classmethod
    def parse(cls, scheme: str, rest: str) -> Self:
        return cls(*store_of(scheme, rest))

    def __str__(self) -> str:
        return self.store.shown(self.key)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __lt__(self, other: object) -> bool:
        return str(self).split("/") < str(other).split("/")

    def __truediv__(self, name: str | PurePosixPath) -> "Url":
        return self.joinpath(name)

    @property
    def is_writable(self) -> bool:
        return self.store.is_writable

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        return Url(self.store, self.key.rpartition("/")[0])

    @property
    def parents(self) -> tuple["Url", ...]:
        return (self.parent, *self.parent.parents) if self.key else ()

    def joinpath(self, *names: str | PurePosixPath) -> "Url":
        parts = [part for name in names for part in PurePosixPath(name).parts]
        return Url(self.store, "/".join([self.key, *parts] if self.key else parts))

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def relative_to(self, folder: object) -> PurePosixPath:
        return PurePosixPath(str(self)).relative_to(str(folder))

    def absolute(self) -> Self:
        return self

    def resolve(self) -> Self:
        return self

    def status(self) -> Status | None:
        return self._listed or self.store.known_status(self.key)

    def stat(self) -> Status:
        if found := self.status():
            return found
        raise self._absent()

    def exists(self) -> bool:
        return self.status() is not None

    def is_dir(self) -> bool:
        return (found := self.status()) is not None and found.is_dir

    def is_file(self) -> bool:
        return (found := self.status()) is not None and not found.is_dir

    def is_symlink(self) -> bool:
        return False

    def iterdir(self) -> Iterator["Url"]:
        """A store has no empty folders, so one that does not exist has no entries."""
        return (Url(self.store, (self / name).key, found) for name, found in self.store.known_listing(self.key).items())

    def glob(self, pattern: str) -> Iterator["Url"]:
        """The entries whose names match. A pattern that ends in a slash takes only folders."""
        matching = (entry for entry in self.iterdir() if fnmatchcase(entry.name, pattern.removesuffix("/")))
        return (entry for entry in matching if entry.is_dir() or not pattern.endswith("/"))

    def rglob(self, pattern: str) -> Iterator["Url"]:
        for entry in self.iterdir():
            if fnmatchcase(entry.name, pattern):
                yield entry
            if entry.is_dir():
                yield from entry.rglob(pattern)

    def read_bytes(self) -> bytes:
        if (data := self.store.read(self.key)) is None:
            raise self._absent()
        return data

    def _absent(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "No such file or folder", str(self))
