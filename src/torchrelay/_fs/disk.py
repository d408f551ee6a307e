"""Files on a disk. An output appears whole or not at all: it is written beside the target, synced, and renamed.

A writer holds a lock on its temporary. The system drops the lock however the writer dies, so the next writer in that
folder can tell an abandoned temporary from a live one, and removes it.
"""

import contextlib
import errno
import functools
import io
import itertools
import os
import platform
import re
import shutil
import stat
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError
from torchrelay._fs import linux
from torchrelay._fs.stores import Status

_TEMPORARY = re.compile(r"\.torchrelay-(?P<host>[0-9a-f]{8})-((?P<series>[0-9a-f]{8})-)?[0-9a-f]{12}\.tmp")
_WRITEBACK_SECONDS = 0.02
_RESERVE_BYTES = 16 << 20
_IDLE_SECONDS = 3600  # after which a temporary counts as abandoned, where locks cannot tell
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ESPIPE)

_descriptors: set[int] = set()  # those that a forked child must not keep
_descriptors_lock = threading.RLock()


class AlreadyExistsError(TorchrelayError):
    """A write that was not forced has found its target taken."""

    @classmethod
    def at(cls, target: object) -> Self:
        return cls(f"{target} already exists. Pass {option('force', True)} to replace it, or choose another output.")


class Lock(NamedTuple):
    held: bool | None  # False if it is taken or its file is gone; None if this file system has no locks
    descriptor: int | None = None  # through which it is held


class NewFolder:
    """A folder in the making, at a temporary `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.kept: list[str] = []

    def create(self, name: str, *, size: int = 0) -> contextlib.AbstractContextManager[BinaryIO]:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return synced_file(self.path / name, size=size)

    def take_over(self, old: Path, keeps: Callable[[str], object]) -> None:
        """Link in the files of the `old` folder that stay, and make the inner folders durable."""
        for path in sorted(old.rglob("*")):
            name = path.relative_to(old).as_posix()
            new = self.path / name
            if (path.is_symlink() or not path.is_dir()) and not new.exists() and keeps(name):
                self.kept.append(name)
                new.parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(path, new, follow_symlinks=False)
                except (OSError, NotImplementedError):
                    shutil.copy2(path, new, follow_symlinks=False)
        for inner in self.path.rglob("*/"):
            _sync_folder(inner)


def _status(path: Path) -> Status | None:
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from None
    return Status(stat.S_ISDIR(found.st_mode), found.st_size, found.st_mtime, stamp(found))


def stamp(found: os.stat_result) -> str:
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def listing(folder: Path) -> dict[str, Status]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise unreadable(folder, error) from None
    return {name: found for name in names if (found := _status(folder / name))}


def remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise TorchrelayError(f"{path} could not be deleted: {error.strerror or error}. Delete it yourself.") from None


@contextlib.contextmanager
def atomic_file(target: Path, *, size: int = 0, force: bool = True, series: str = "") -> Iterator[BinaryIO]:
    """A seekable stream that becomes `target` if the block ends without an error. `size` bytes must be free."""
    with _file_temporary(target, size, force, series) as (temporary, (_, descriptor)):
        # On SMB a lock is mandatory, so that only the descriptor that holds it can write.
        with synced_file(temporary, size=size) if descriptor is None else _synced(descriptor, size) as out:
            _inherit_access(temporary, target)
            yield out
        if not force:
            # Unlike a rename, a link fails if someone else has made the target meanwhile.
            try:
                os.link(temporary, target)
                return
            except OSError:
                refuse_existing(target, force=False)
        os.replace(temporary, target)


@contextlib.contextmanager
def staged_folder(target: Path, *, size: int = 0, force: bool = True) -> Iterator[Path]:
    """A folder to fill with `synced_file`, which replaces `target` and all that it holds."""
    with _explained(target):
        real = Path(os.path.realpath(target))
        if real.exists() and not real.is_dir():
            raise TorchrelayError(f"{target} is a file. Name a folder to write.")
        refuse_existing(target, force=force)
        with _parents(real), _temporary(real, size, "", Path.mkdir) as (temporary, _):
            _inherit_access(temporary, real, also=stat.S_IRWXU)
            yield temporary
            for path in temporary.rglob("*"):
                _inherit_access(path, real / path.relative_to(temporary))
            _sync_folder(temporary)
            refuse_existing(target, force=force)
            if not real.exists():
                temporary.rename(real)
            elif not linux.exchange_paths(temporary, real):
                _replace_in_two_steps(temporary, real)


@contextlib.contextmanager
def synced_file(path: Path, *, size: int = 0) -> Iterator[BinaryIO]:
    """A new file of about `size` bytes, which are on the disk when the block ends."""
    with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor, _synced(descriptor, size) as out:
        yield out


def refuse_existing(target: Path, *, force: bool) -> None:
    """Refuse to replace anything but an empty folder, unless forced."""
    with _explained(target):
        if not force and os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
            raise AlreadyExistsError.at(target)


def unreadable(name: object, error: OSError) -> TorchrelayError:
    if isinstance(error, FileNotFoundError):
        if os.path.islink(str(name)):
            return TorchrelayError(f"{name} is a link to a file that does not exist. Fetch the file that it names.")
        return TorchrelayError(f"{name} does not exist. Check the path.")
    return TorchrelayError(f"{name} cannot be read: {error.strerror or error}. Check the path and its permissions.")


def _sync_folder(folder: Path) -> None:
    """Make a folder's entries durable, on the systems that can."""
    with contextlib.suppress(OSError), _opened(folder, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def _inherit_access(new: Path, old: Path, *, also: int = 0) -> None:
    """Give `new` the mode, the group and, if we may, the owner of what it replaces, as writing in place would."""
    with contextlib.suppress(OSError):  # Nothing is replaced, or the file system has no modes.
        before = old.stat()
        if stat.S_IFMT(before.st_mode) == stat.S_IFMT(new.lstat().st_mode):
            with contextlib.suppress(OSError, AttributeError):
                os.chown(new, -1, before.st_gid)
                os.chown(new, before.st_uid, -1)
            new.chmod(stat.S_IMODE(before.st_mode) | also)


@contextlib.contextmanager
def _synced(descriptor: int, size: int) -> Iterator[BinaryIO]:
    reserved = size >= _RESERVE_BYTES and linux.reserve_blocks(descriptor, size)
    with _writing_back(descriptor), io.BufferedWriter(io.FileIO(descriptor, "w", closefd=False), 1 << 18) as out:
        yield out
    if reserved:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size)  # gives back what was not needed
    _sync(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        os.close(os.dup(descriptor))  # Such a file system writes, and reports a failure to, at each close.


@contextlib.contextmanager
def _writing_back(descriptor: int) -> Iterator[None]:
    """Keep the disk busy. Left alone, it would idle until the last byte was written."""
    done = threading.Event()

    def run() -> None:
        while not done.wait(_WRITEBACK_SECONDS) and linux.start_writeback(descriptor):
            pass

    helper = threading.Thread(target=run, name="torchrelay-writeback", daemon=True)
    with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter shuts down
        helper.start()
    try:
        yield
    finally:
        done.set()
        if helper.is_alive():
            helper.join()


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    """A descriptor that a forked child does not keep. A loader's worker would hold a deleted checkpoint's space."""
    with _descriptors_lock:
        _watch_forks()
        descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0), 0o666)
        _descriptors.add(descriptor)
    try:
        yield descriptor
    finally:
        with _descriptors_lock:
            _descriptors.discard(descriptor)
            os.close(descriptor)


@functools.cache
def _watch_forks() -> None:
    def in_child() -> None:
        _descriptors_lock.release()
        while _descriptors:
            # Not closed: a stream that the child has inherited might flush into whatever took its number next.
            with io.FileIO(os.devnull, "w") as null:
                os.dup2(null.fileno(), _descriptors.pop(), inheritable=False)

    if hasattr(os, "register_at_fork"):
        lock = _descriptors_lock
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=in_child)


@contextlib.contextmanager
def _file_temporary(target: Path, size: int, force: bool, series: str) -> Iterator[tuple[Path, Lock]]:
    with _explained(target):
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise TorchrelayError(f"{target} is {kind}. Name a file to write.")
        refuse_existing(target, force=force)
        with _parents(target), _temporary(target, size, series, lambda path: path.touch(exist_ok=False)) as made:
            yield made


@contextlib.contextmanager
def _parents(target: Path) -> Iterator[None]:
    """Make the folders above `target`. They are durable after a success, and gone after a failure."""
    made = list(itertools.takewhile(lambda folder: not folder.exists(), target.parents))
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()
        raise
    for folder in made:
        _sync_folder(folder.parent)


@contextlib.contextmanager
def _temporary(target: Path, size: int, series: str, create: Callable[[Path], None]) -> Iterator[tuple[Path, Lock]]:
    folder, tags = target.parent, [_tag(text) for text in (platform.node(), series or target.name)]
    clear_abandoned(folder, series or target.name)
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size:  # some network file systems report zeros
        raise TorchrelayError(
            f"{target} needs {size:,} bytes, but its disk has only {usage.free:,} free. "
            "Make space, or write to another disk."
        )
    while True:
        path = folder / f".torchrelay-{'-'.join([*tags, os.urandom(6).hex()])}.tmp"
        try:
            create(path)
            with lock(path) as locked:
                # Until it was locked, another writer could take it for abandoned.
                if locked.held is not False and path.exists():
                    yield path, locked
                    return
        finally:
            _remove(path)
            _sync_folder(folder)


def _tag(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def clear_abandoned(folder: Path, series: str) -> None:
    """Delete the temporaries that dead writers left in `folder`. An unlocked one of `series` is dead on any host."""
    host, series = _tag(platform.node()), _tag(series)
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if found := _TEMPORARY.fullmatch(name):
                path = folder / name
                with contextlib.suppress(OSError), lock(path) as (held, _):
                    # On a network file system, another machine's lock may be invisible here.
                    is_conclusive = held and (found["host"] == host or found["series"] == series)
                    if is_conclusive or (held is not False and _is_idle(path)):
                        _remove(path)


@contextlib.contextmanager
def lock(path: Path) -> Iterator[Lock]:
    """Try to lock an existing file or folder, until the block ends or this process dies."""
    locked = Lock(None)
    with contextlib.ExitStack() as stack:
        try:
            import fcntl

            flags = (os.O_RDONLY if path.is_dir() else os.O_RDWR) | os.O_NONBLOCK
            descriptor = stack.enter_context(_opened(path, flags))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = Lock(True, descriptor)
        except (BlockingIOError, FileNotFoundError):
            locked = Lock(False)
        except (ImportError, OSError):
            stack.close()
        yield locked


def _is_idle(path: Path) -> bool:
    entries = [path, *(path.iterdir() if path.is_dir() else ())]
    return all(time.time() - entry.stat().st_mtime > _IDLE_SECONDS for entry in entries)


def _remove(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _replace_in_two_steps(new: Path, target: Path) -> None:
    # The name is visible and no sweep removes it: after a crash between the steps, it is the only old copy.
    old = target.with_name(f"{target.name}.old-{os.urandom(4).hex()}")
    try:
        target.rename(old)
        new.rename(target)
    finally:
        if not target.exists():
            old.rename(target)
    _remove(old)


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except TorchrelayError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Make space, or write to another disk"
        elif error.errno in (*_UNSUPPORTED, errno.EXDEV):
            remedy = (
                "Its file system may be unable to rename a file or to write out of order, as a mounted object store "
                "often is. Write to a local disk, and copy the result"
            )
        else:
            remedy = "Check the path and its permissions"
        raise TorchrelayError(f"{target} could not be written: {error.strerror or error}. {remedy}.") from error
