"""The way into libc, OpenMP and /proc. Each call does nothing, or says so, on a system that lacks it."""

import ctypes
import functools
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_MADV_HUGEPAGE = 14
_MAP_FIXED = 0x10  # on Linux and macOS alike; the mmap module lacks it
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_HEAP_BYTES = 32 << 20  # of one block. glibc allows no more.
_OMP_PAUSE_SOFT = 1
_PF_FORKNOEXEC = 0x40
_SPIN_SECONDS = 0.02


@functools.cache
def _function(name: str, library: str | None = None) -> Any:
    """A C function of the process, or of `library` and what that is linked with; or `None`."""
    return getattr(ctypes.CDLL(library, use_errno=True), name, None) if os.name == "posix" else None


def succeeds(name: str, *arguments: object) -> bool:
    """Call a function of Linux's libc, and say whether it returned 0."""
    return sys.platform == "linux" and (function := _function(name)) is not None and function(*arguments) == 0


# Descriptors


def anonymous_file() -> int:
    """A file in memory with no name, so that nothing outlives its processes and a small /dev/shm does not limit it."""
    if hasattr(os, "memfd_create"):
        return above_stdio(os.memfd_create("torchrelay"))
    with tempfile.TemporaryFile() as file:
        return above_stdio(os.dup(file.fileno()))


def above_stdio(descriptor: int) -> int:
    """Move a descriptor that has taken the number of a closed standard stream."""
    if descriptor > 2:
        return descriptor
    try:
        return above_stdio(os.dup(descriptor))
    finally:
        os.close(descriptor)


def open_descriptors() -> Iterator[tuple[int, str]]:
    """This process's file descriptors, each with the path that it refers to."""
    with suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):  # It has been closed since.
                yield int(name), os.readlink(f"/proc/self/fd/{name}")


# Memory


def memory_at(address: int, size: int) -> memoryview:
    """Raw bytes, whose owner the caller keeps alive."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def advise_huge_pages(address: int, size: int) -> None:
    skipped = -address % mmap.PAGESIZE
    length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    succeeds("madvise", ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), _MADV_HUGEPAGE)


def remap_private(address: int, size: int, descriptor: int) -> None:
    """Turn the shared mapping of a file into a copy-on-write one, at the same address."""
    remap = _function("mmap")
    remap.restype = ctypes.c_void_p
    remap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if remap(address, size, access, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), "A shared mapping could not be made private")


def private_file_mappings() -> list[range]:
    """The addresses at which files are mapped copy-on-write."""
    try:
        lines = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return []
    spans = (span.split(b"-") for span, access, _, _, inode, *_ in lines if access.endswith(b"p") and inode != b"0")
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


@functools.cache
def keep_freed_memory(parts: int = 1) -> None:
    """Have glibc reuse freed tensors' pages. It would return them after each step, and fault them in on the next.

    Large tensors are mapped afresh, though. With `parts`, so are those that are large if so many are taken together:
    the holes between them on the heap would add half as much again.
    """
    chosen_by_user = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if not chosen_by_user and (mallopt := _function("mallopt")):
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_MMAP_THRESHOLD, max(_MOST_HEAP_BYTES // parts, 128 << 10))


def leak(value: object) -> None:
    """Keep `value` from ever being destroyed, even as the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


# Threads and processes


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spin_until(is_done: Callable[[], object], processes: int) -> None:
    """Poll for a moment, if each of the machine's `processes` has a core: waking one costs more than a short wait."""
    if hasattr(os, "sched_yield") and processes <= core_count():
        end = time.monotonic() + _SPIN_SECONDS
        while not is_done() and time.monotonic() < end:
            os.sched_yield()


def pause_openmp(library: str) -> None:
    """Put to sleep the OpenMP threads of the runtime that `library` is linked with. They spin after their last task."""
    if pause := _function("omp_pause_resource_all", library):
        pause(_OMP_PAUSE_SOFT)


def openmp_parallel() -> Callable[[int, Any, int, int], None] | None:
    """`GOMP_parallel(function, argument, threads, flags)` of the loaded runtime, unless this is a forked child."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return None
    if flags & _PF_FORKNOEXEC or (parallel := _function("GOMP_parallel")) is None:
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def live_and_die_with(parent: int, ignored: Iterable[int]) -> None:
    """In a child that was started with the `ignored` signals blocked: leave those to `parent`, and end with it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    for number in ignored:
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, this does not pass on to other programs.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    threading.Thread(target=watch, daemon=True).start()


def fail_at_exit() -> None:
    """From an `atexit` handler, which cannot set the status: end with status 1 once Python has shut down."""
    if (register := _function("__cxa_atexit")) and (end := _function("_exit")):
        register(end, ctypes.c_void_p(1), None)
