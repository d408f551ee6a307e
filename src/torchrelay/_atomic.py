"""Outputs that appear whole or not at all: written beside the target, synced, and then renamed into place.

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
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from torchrelay import _os
from torchrelay._advice import option
from torchrelay._errors import TorchrelayError

_TEMPORARY = re.compile(r"\.torchrelay-(?P<host>[0-9a-f]{8})-((?P<series>[0-9a-f]{8})-)?[0-9a-f]{12}\.tmp")
_WRITEBACK_SECONDS = 0.02
_RESERVE_BYTES = 16 << 20
_IDLE_SECONDS = 3600  # after which a temporary counts as abandoned, where locks cannot tell
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ESPIPE)

_descriptors: set[int] = set()  # those that a forked child must not keep
_descriptors_lock = threading.RLock()


class _Lock(NamedTuple):
    held: bool | None  # False if it is taken or its file is gone; None if this file system has no locks
    descriptor: int | None = None  # through which it is held


@contextlib.contextmanager
def atomic_file(target: Path, *, size: int = 0, force: bool = True, series: str = "") -> Iterator[BinaryIO]:
    """A seekable stream that becomes `target` if the block ends without an error. `size` bytes must be free.

    Files that one writer at a time produces in a folder may share a `series`. An unlocked temporary of that series is
    then removed at once, even if it was made under another host name, as after a pre-emption.
    """
    with _file_temporary(target, size, force, series) as (temporary, lock):
        # On SMB a lock is mandatory, so that only the descriptor that holds it can write.
        with synced_file(temporary, size=size) if lock.descriptor is None else _synced(lock.descriptor, size) as out:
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
def atomic_shared_file(target: Path, *, size: int, series: str) -> Iterator[str]:
    """The name of a file of `size` zeros beside `target`, which any process may fill through `shared_part`."""
    with _file_temporary(target, size, True, series) as (temporary, _):
        data = _data_file(temporary)  # The lock is on an empty file, where it cannot keep the others out.
        with _opened(data, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            _os.reserve_blocks(descriptor, size)
            os.ftruncate(descriptor, size)
        yield data.name
        os.replace(data, target)


@contextlib.contextmanager
def shared_part(target: Path, name: str, *, reads: bool = False, syncs: bool = False) -> Iterator[int]:
    """A descriptor for `atomic_shared_file`'s file. Other machines see what was written once the block has ended."""
    with _explained(target), _opened(target.with_name(name), os.O_RDWR if reads else os.O_WRONLY) as descriptor:
        with _writing_back(descriptor):
            yield descriptor
        if syncs:
            _sync(descriptor)


@contextlib.contextmanager
def atomic_folder(target: Path, *, size: int = 0, force: bool = True) -> Iterator[Path]:
    """A folder to fill with `synced_file`, which replaces `target` and all that it holds."""
    with _explained(target):
        real = Path(os.path.realpath(target))
        if real.exists() and not real.is_dir():
            raise TorchrelayError(f"{target} is a file. Name a folder to write.")
        refuse_existing(target, force=force)
        with _parents(real), _temporary(real, size, "", Path.mkdir) as (temporary, _):
            yield temporary
            sync_folder(temporary)
            refuse_existing(target, force=force)
            if not real.exists():
                temporary.rename(real)
            elif not _os.exchange_paths(temporary, real):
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
            raise TorchrelayError(
                f"{target} already exists. Pass {option('force', True)} to replace it, or choose another output."
            )


def sync_folder(folder: Path) -> None:
    """Make a folder's entries durable, on the systems that can."""
    with contextlib.suppress(OSError), _opened(folder, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _synced(descriptor: int, size: int) -> Iterator[BinaryIO]:
    reserved = size >= _RESERVE_BYTES and _os.reserve_blocks(descriptor, size)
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
        while not done.wait(_WRITEBACK_SECONDS) and _os.start_writeback(descriptor):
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
def _file_temporary(target: Path, size: int, force: bool, series: str) -> Iterator[tuple[Path, _Lock]]:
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
        sync_folder(folder.parent)


@contextlib.contextmanager
def _temporary(target: Path, size: int, series: str, create: Callable[[Path], None]) -> Iterator[tuple[Path, _Lock]]:
    folder, host, series = target.parent, _tag(platform.node()), series and _tag(series)
    _remove_abandoned(folder, host, series)
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size:  # some network file systems report zeros
        raise TorchrelayError(
            f"{target} needs {size:,} bytes, but its disk has only {usage.free:,} free. "
            "Make space, or write to another disk."
        )
    while True:
        path = folder / f".torchrelay-{'-'.join(filter(None, [host, series, os.urandom(6).hex()]))}.tmp"
        try:
            create(path)
            with _lock(path) as lock:
                # Until it was locked, another writer could take it for abandoned.
                if lock.held is not False and path.exists():
                    yield path, lock
                    return
        finally:
            _remove(_data_file(path), path)
            sync_folder(folder)


def _tag(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _data_file(temporary: Path) -> Path:
    return temporary.with_suffix(".data")


def _remove_abandoned(folder: Path, host: str, series: str) -> None:
    """Delete the temporaries that dead writers left in `folder`."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if found := _TEMPORARY.fullmatch(name):
                path = folder / name
                with contextlib.suppress(OSError), _lock(path) as (held, _):
                    # On a network file system, another machine's lock may be invisible here.
                    is_conclusive = held and (found["host"] == host or found["series"] == series)
                    if is_conclusive or (held is not False and _is_idle(path)):
                        _remove(_data_file(path), path)


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[_Lock]:
    lock = _Lock(None)
    with contextlib.ExitStack() as stack:
        try:
            import fcntl

            flags = (os.O_RDONLY if path.is_dir() else os.O_RDWR) | os.O_NONBLOCK
            descriptor = stack.enter_context(_opened(path, flags))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock = _Lock(True, descriptor)
        except (BlockingIOError, FileNotFoundError):
            lock = _Lock(False)
        except (ImportError, OSError):
            stack.close()
        yield lock


def _is_idle(path: Path) -> bool:
    entries = [path, *(path.iterdir() if path.is_dir() else filter(Path.exists, [_data_file(path)]))]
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
