"""A store's private folder: attaching to it, the files in it, and its removal when nobody is left."""

import enum
import errno
import fcntl
import mmap
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.util import Finalize, register_after_fork

from torchrelay._errors import MismatchError, TorchrelayError, UsageError
from torchrelay.sync.locks import PREFIX, LockFile, Region

_FORMAT = 1
_HEADER_BYTES = 4096


class Word(enum.IntEnum):
    """The 64-bit words of the header. Each changes in one machine instruction, which no kill can cut in two."""

    FORMAT = 0
    WORKERS_EVER = 1
    BARRIERS = 2
    PUSHES = 3
    STEPS_IN_PLACE = 4
    LAST_LOAD = 5  # the version that load_state_dict made, or is about to make
    LEDGERS = 8  # from here to the end


def store_path(name: str, parent: str | os.PathLike[str]) -> str:
    if sys.platform != "linux":
        raise TorchrelayError(f"ModelSync needs Linux's file locks, and this is {sys.platform}. Run it on Linux.")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,199}", name, re.ASCII):
        raise UsageError(
            f"{name!r} cannot name a store. Use up to 200 ASCII letters, digits, '_', '.' and '-', "
            "starting with a letter or a digit."
        )
    return os.path.join(os.path.realpath(parent), f"{PREFIX}{os.geteuid()}-{name}")


class Folder:
    """One handle's attachment to a store. It ends with `leave()`, with this object, or with the process."""

    def __init__(self, path: str, *, observer: bool) -> None:
        self.path = path
        self.locks = os.path.join(path, "locks")
        _remove_abandoned(os.path.dirname(path))
        try:
            while not self._attach(observer):
                pass
        except OSError as error:
            raise TorchrelayError(
                f"The store {path} cannot be opened: {error.strerror}. "
                "Give ModelSync a folder= that exists and that this user can write to."
            ) from error

    def _attach(self, observer: bool) -> bool:
        with suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        with _gate(self.path, wait=True) as entered:
            if not entered:
                return False
            fresh = not _is_live(self.path)
            if fresh:
                _empty(self.path)
                self.write("locks", b"")
            presence = self._presence = LockFile(self.locks)
            self._leave_in_the_end()
            # A multiprocessing child unpickles its arguments first, and then forgets all finalizers.
            register_after_fork(self, Folder._leave_in_the_end)
            self.header = memoryview(self.map("header", _HEADER_BYTES)).cast("Q")
            if fresh:
                self.header[Word.FORMAT] = _FORMAT
            elif self.header[Word.FORMAT] != _FORMAT:
                raise MismatchError(
                    f"The store {self.path} belongs to another version of torchrelay. Use one version in all workers."
                )
            presence.take(Region.ATTACHED, shared=True)
            self.worker_id = -1 if observer else self.header[Word.WORKERS_EVER]
            if not observer:
                # Alive first and counted second: a barrier must not find a worker counted but missing.
                presence.take(Region.WORKERS + self.worker_id)
                self.header[Word.WORKERS_EVER] += 1
            return True

    def _leave_in_the_end(self) -> None:
        # Unlike atexit, this also runs when a multiprocessing child ends, and never in a forked copy.
        Finalize(self, _leave, (self._presence, self.path), exitpriority=-1)

    def leave(self) -> None:
        _leave(self._presence, self.path)

    def members(self, region: Region) -> set[int]:
        with LockFile(self.locks) as locks:
            return locks.members(region)

    def map(self, name: str, size: int | None = None) -> mmap.mmap:
        """Map a file: all of it, or `size` bytes, which are first reserved so that no write can be a bus error."""
        with open(os.path.join(self.path, name), "r+b", buffering=0, opener=_private) as file:
            if size is not None:
                needed = size - os.fstat(file.fileno()).st_blocks * 512
                with self._needing(needed):
                    # A refused fallocate would fill the machine's memory before it gave up.
                    if needed > self._free():
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    os.posix_fallocate(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size or 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), open(os.path.join(self.path, name), "rb", buffering=0) as file:
            return file.read()
        return None

    def write(self, name: str, content: bytes) -> None:
        """Replace a small file in one step. The caller holds the lock that guards it."""
        path = os.path.join(self.path, name)
        with self._needing(len(content)), open(f"{path}.new", "wb", opener=_private) as file:
            file.write(content)
        os.replace(f"{path}.new", path)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.path, name))

    def _free(self) -> float:
        space = os.statvfs(self.path)
        return space.f_bavail * space.f_frsize if space.f_blocks else float("inf")  # a tmpfs may have no limit

    @contextmanager
    def _needing(self, size: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM):
                raise
            raise TorchrelayError(
                f"The store {self.path} needs {size / 1e6:,.1f} MB more shared memory and cannot have it "
                f"({error.strerror}; {self._free() / 1e6:,.1f} MB free). Enlarge {os.path.dirname(self.path)} "
                "(in Docker, with --shm-size), or give every ModelSync a folder= with more room."
            ) from None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


@contextmanager
def _gate(path: str, *, wait: bool) -> Iterator[bool]:
    """Keep others from attaching to a store or removing it. Yields False if it is gone, or busy and not waited for."""
    with ExitStack() as stack:
        entered = False
        with suppress(FileNotFoundError, BlockingIOError):
            _refuse_foreign(path, os.lstat(path))
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            _refuse_foreign(path, opened := os.fstat(descriptor))
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            entered = os.path.samestat(opened, os.lstat(path))
        yield entered


def _refuse_foreign(path: str, found: os.stat_result) -> None:
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise TorchrelayError(
            f"{path} is not a folder that this user alone can open, so it cannot hold a store. "
            "Remove it, or choose another name."
        )


def _is_live(path: str) -> bool:
    with suppress(TorchrelayError), LockFile(os.path.join(path, "locks")) as locks:
        return bool(locks.members(Region.ATTACHED))
    return False


def _empty(path: str) -> None:
    for name in os.listdir(path):
        os.unlink(os.path.join(path, name))


def _remove_if_abandoned(path: str) -> None:
    # This never waits, since the garbage collector may call it in a thread that is at the gate already. Whoever has
    # the gate is about to use the store or to remove it.
    with suppress(OSError, TorchrelayError):
        _refuse_foreign(path, os.lstat(path))
        entered = True
        while entered and not _is_live(path):  # again, if a newcomer left while this thread had the gate
            with _gate(path, wait=False) as entered:
                if entered and not _is_live(path):
                    _empty(path)
                    os.rmdir(path)


def _remove_abandoned(parent: str) -> None:
    """Free the memory of this user's runs whose workers were all killed."""
    with suppress(OSError):
        for name in os.listdir(parent):
            if name.startswith(f"{PREFIX}{os.geteuid()}-"):
                _remove_if_abandoned(os.path.join(parent, name))


def _leave(presence: LockFile, path: str) -> None:
    presence.close()
    _remove_if_abandoned(path)
