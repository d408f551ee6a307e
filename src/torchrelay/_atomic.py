"""Outputs that appear whole or not at all: written beside the target, synced, and then renamed into place.

A writer holds a lock on its temporary. The system drops the lock however the writer dies, so the next writer in that
folder can tell an abandoned temporary from a live one, and removes it.
"""

import contextlib
import errno
import itertools
import os
import platform
import re
import shutil
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from torchrelay._errors import TorchrelayError

_HOST = f"{zlib.crc32(platform.node().encode(errors='replace')):08x}"
_TEMPORARY = re.compile(r"\.torchrelay-([0-9a-f]{8})-[0-9a-f]{12}\.tmp")
_SYNC_SECONDS = 0.02
_RESERVE_BYTES = 16 << 20
_IDLE_SECONDS = 3600  # after which a temporary counts as abandoned, where locks cannot tell


@contextlib.contextmanager
def atomic_file(target: Path, *, size: int = 0, force: bool = True) -> Iterator[BinaryIO]:
    """A seekable stream that becomes `target` if the block ends without an error. `size` bytes must be free."""
    with _explained(target):
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise TorchrelayError(f"{target} is {kind}. Name a file to write.")
        refuse_existing(target, force=force)
        with _parents(target), _temporary(target, size, lambda path: path.touch(exist_ok=False)) as temporary:
            with synced_file(temporary, size=size) as out:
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
def atomic_folder(target: Path, *, size: int = 0, force: bool = True) -> Iterator[Path]:
    """A folder to fill with `synced_file`, which replaces `target` and all that it holds."""
    with _explained(target):
        real = Path(os.path.realpath(target))
        if real.exists() and not real.is_dir():
            raise TorchrelayError(f"{target} is a file. Name a folder to write.")
        refuse_existing(target, force=force)
        with _parents(real), _temporary(real, size, Path.mkdir) as temporary:
            yield temporary
            sync_folder(temporary)
            refuse_existing(target, force=force)
            if not real.exists():
                temporary.rename(real)
            elif not _exchange(temporary, real):
                _replace_in_two_steps(temporary, real)


@contextlib.contextmanager
def synced_file(path: Path, *, size: int = 0) -> Iterator[BinaryIO]:
    """A new file of about `size` bytes, which are on the disk when the block ends."""
    with open(path, "wb", buffering=1 << 18) as out:
        reserved = size >= _RESERVE_BYTES and _reserve(out.fileno(), size)
        done = threading.Event()
        errors: list[OSError] = []

        def sync_meanwhile() -> None:
            # Left alone, the disk would idle until the last byte was written.
            try:
                while not done.wait(_SYNC_SECONDS):
                    os.fsync(out.fileno())
            except OSError as error:  # the system reports each failure only once
                errors.append(error)

        helper = threading.Thread(target=sync_meanwhile, name="torchrelay-sync", daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter shuts down
            helper.start()
        try:
            yield out
            out.flush()
        finally:
            done.set()
            if helper.is_alive():
                helper.join()
        if errors:
            raise errors[0]
        if reserved:
            out.truncate(os.fstat(out.fileno()).st_size)  # gives back what was not needed
        os.fsync(out.fileno())


def refuse_existing(target: Path, *, force: bool) -> None:
    """Refuse to replace anything but an empty folder, unless forced."""
    with _explained(target):
        if not force and os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
            raise TorchrelayError(f"{target} already exists. Pass --force to replace it, or choose another output.")


def sync_folder(folder: Path) -> None:
    """Make a folder's entries durable, on the systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_abandoned(folder: Path) -> None:
    """Delete the temporaries that dead writers left in `folder`."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if found := _TEMPORARY.fullmatch(name):
                path = folder / name
                with contextlib.suppress(OSError), _lock(path) as held:
                    # On a network file system, another machine's lock may be invisible here.
                    if held is not False and ((held and found[1] == _HOST) or _is_idle(path)):
                        _remove(path)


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
def _temporary(target: Path, size: int, create: Callable[[Path], None]) -> Iterator[Path]:
    folder = target.parent
    remove_abandoned(folder)
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size:  # some network file systems report zeros
        raise TorchrelayError(
            f"{target} needs {size:,} bytes, but its disk has only {usage.free:,} free. "
            "Make space, or write to another disk."
        )
    while True:
        path = folder / f".torchrelay-{_HOST}-{os.urandom(6).hex()}.tmp"
        try:
            create(path)
            with _lock(path) as held:
                # Until it was locked, another writer could take it for abandoned.
                if held is not False and path.exists():
                    yield path
                    return
        finally:
            _remove(path)
            sync_folder(folder)


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[bool | None]:
    """Try to lock `path`: True if that worked, False if it is taken or gone, None if there are no locks here."""
    held: bool | None = None
    with contextlib.ExitStack() as stack:
        try:
            import fcntl

            descriptor = os.open(path, (os.O_RDONLY if path.is_dir() else os.O_RDWR) | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        except (BlockingIOError, FileNotFoundError):
            held = False
        except (ImportError, OSError):
            pass
        yield held


def _is_idle(path: Path) -> bool:
    entries = [path, *path.iterdir()] if path.is_dir() else [path]
    return all(time.time() - entry.stat().st_mtime > _IDLE_SECONDS for entry in entries)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _reserve(descriptor: int, size: int) -> bool:
    """Allocate a file's blocks at once, which speeds up writing. (`posix_fallocate` may fall back to writing zeros.)"""
    import ctypes

    keep_size = 1
    return _linux_call("fallocate64", descriptor, keep_size, ctypes.c_int64(0), ctypes.c_int64(size))


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step."""
    at_cwd, exchange = -100, 2
    return _linux_call("renameat2", at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), exchange)


def _linux_call(name: str, *arguments: object) -> bool:
    """Whether this system has the call, and it worked. Every caller can do without."""
    import ctypes

    function = getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
    return function is not None and function(*arguments) == 0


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
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make space, or write to another disk" if full else "Check the path and its permissions"
        raise TorchrelayError(f"{target} could not be written: {error.strerror or error}. {remedy}.") from error
