"""Calls on files that only Linux has. Each says whether it worked."""

import ctypes
import os
from pathlib import Path

from torchrelay import _os

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_FALLOC_FL_KEEP_SIZE = 1
_SYNC_FILE_RANGE_WRITE = 2


def reserve_blocks(descriptor: int, size: int) -> bool:
    """Allocate a file's blocks at once, which speeds up writing. (`posix_fallocate` may fall back to writing zeros.)"""
    return _os.succeeds("fallocate64", descriptor, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))


def start_writeback(descriptor: int) -> bool:
    """Not `fsync`, at each of which a mounted object store would upload the file again."""
    return _os.succeeds("sync_file_range", descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def exchange_paths(first: Path, second: Path) -> bool:
    """Swap two files or folders in one step."""
    return _os.succeeds("renameat2", _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE)
