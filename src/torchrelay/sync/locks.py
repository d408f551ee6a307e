"""Locks that nothing can leave held: not kill -9, not a forked child, not Ctrl-C.

Each is a lock on a range of bytes of a store's empty lock file, of the kind that Linux ties to one `open` of that
file (F_OFD_SETLK). Every acquisition opens the file anew, so threads exclude each other just as processes do, and
closing the file, which the kernel does for the dead, releases everything.
"""

import enum
import fcntl
import io
import os
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from torchrelay import _os
from torchrelay._errors import TorchrelayError, UsageError, WaitTimeoutError

PREFIX = "torchrelay-sync-"  # begins the name of every store's folder

# Linux's numbers for F_OFD_*: a Python built against an old C library lacks the names.
_TEST, _TRY, _WAIT = 36, 37, 38
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_SPAN = 1 << 56


class Region(enum.IntEnum):
    """The lock file's ranges, by their first byte."""

    ATTACHED = 0  # one byte, shared by every handle
    CROSSING = 1  # one byte, held by a thread that has the write lock or the state's and waits for the other
    SLOTS = 1 * _SPAN  # a byte for each of the two copies of the weights
    # Mutexes.
    WRITE = 2 * _SPAN
    STATE = 3 * _SPAN
    COUNTERS = 4 * _SPAN
    BARRIER = 5 * _SPAN
    # Sets of workers: each member holds the byte of its id.
    WORKERS = 6 * _SPAN
    AVERAGERS = 7 * _SPAN
    AT_EVEN_BARRIER = 8 * _SPAN
    AT_ODD_BARRIER = 9 * _SPAN
    AT_EVEN_ROUND = 10 * _SPAN
    AT_ODD_ROUND = 11 * _SPAN


def attempts(timeout: float | None) -> Iterator[None]:
    """Yield at once and then ever more rarely, the last time when `timeout` seconds have passed."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < (float("inf") if timeout is None else timeout):
        time.sleep(min(waited / 16, 0.005))
        yield


class LockFile(io.FileIO):
    """One opening of a lock file, and the locks taken through it.

    The base class matters. Ctrl-C can strike on entry to any Python function, so an `__exit__` written in Python
    may never run. That of FileIO is in C.
    """

    def __init__(self, path: str) -> None:
        try:
            super().__init__(path, "r+")
        except FileNotFoundError:
            raise TorchrelayError(
                f"The store {os.path.dirname(path)} was deleted while in use. Attach again with a new ModelSync."
            ) from None

    def take(self, start: int, length: int = 1, *, shared: bool = False, wait: bool = False) -> bool:
        request = _FLOCK.pack(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
        while True:
            try:
                fcntl.fcntl(self, _WAIT if wait else _TRY, request)
            except BlockingIOError:
                return False
            except InterruptedError:
                continue
            return True

    def release(self, byte: int) -> None:
        fcntl.fcntl(self, _TRY, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, byte, 1, 0))

    def members(self, region: Region) -> set[int]:
        """Where the locks that other openings hold in `region` begin, counted from its start."""
        found = set()
        unsearched = [(int(region), region + _SPAN)]
        while unsearched:
            start, end = unsearched.pop()
            if start < end:
                answer = fcntl.fcntl(self, _TEST, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0))
                kind, _, byte, length, _ = _FLOCK.unpack(answer)
                if kind != fcntl.F_UNLCK:
                    found.add(byte - region)
                    unsearched += [(start, byte), (byte + length, end)]
        return found


class _Thread(threading.local):
    def __init__(self) -> None:
        self.taken: dict[tuple[str, Region], Mutex] = {}


_thread = _Thread()


def held_by_this_thread(path: str, region: Region) -> "Mutex | None":
    mutex = _thread.taken.get((path, region))
    return None if mutex is None or mutex.closed else mutex


class Mutex(LockFile):
    """A re-entrant lock for one `with` block, served in order of arrival. Only the outermost block opens the file."""

    def __init__(self, path: str, region: Region, timeout: float | None = None) -> None:
        self.path, self.region, self.timeout = path, region, timeout
        self.used = False

    def __enter__(self) -> Self:
        if self.used:
            raise UsageError("The result of lock() or state() serves one `with` block. Call it again for each block.")
        self.used = True
        if held_by_this_thread(self.path, self.region) is None:
            try:
                super().__init__(self.path)
                self._acquire()
                _thread.taken[self.path, self.region] = self
                self.acquired()
            except BaseException:
                self.close()
                raise
        return self

    def acquired(self) -> None:
        """Called once the outermost block has the lock."""

    def _acquire(self) -> None:
        # The kernel keeps no queue, so a worker in a tight loop would starve the others. Instead each waiter holds
        # the byte numbered by its time of arrival, and the mutex is all the bytes up to that one.
        if self.take(self.region, _now()):
            return
        self._refuse_deadlock()
        ticket = 0
        for _ in attempts(self.timeout):
            if not ticket and self.take(self.region + (now := _now())):
                ticket = now
            if ticket and self.take(self.region, ticket, wait=self.timeout is None):
                return
        raise WaitTimeoutError(
            f"The {self.region.name.lower()} lock of the store {os.path.dirname(self.path)} was still held by another "
            f"worker after {self.timeout} s. Raise the timeout, or look for a worker that is stuck while it holds it."
        )

    def _refuse_deadlock(self) -> None:
        other = {Region.WRITE: Region.STATE, Region.STATE: Region.WRITE}.get(self.region)
        if other is not None and held_by_this_thread(self.path, other) and not self.take(Region.CROSSING):
            raise UsageError(
                f"Two workers of the store {os.path.dirname(self.path)} would wait for each other for ever: one has "
                "lock() and wants state(), the other the reverse. Take lock() first, and never push within state()."
            )


def _now() -> int:
    return time.monotonic_ns() // 1000


def _disown_in_child() -> None:
    """A forked child shares its parent's openings, and would keep their locks held for as long as it lives."""
    _thread.taken.clear()
    # Only the kernel's list includes a file that another thread was just opening or closing. The descriptors are
    # replaced rather than closed, because the objects that own them will close them later.
    with suppress(OSError), open(os.devnull) as nothing:
        for descriptor, path in _os.open_descriptors():
            if f"/{PREFIX}{os.geteuid()}-" in path:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_disown_in_child)
