"""Loads the kernels on first use: numba is slow to import, and programs that stay on a GPU never need it."""

import functools
import os
import threading
from types import ModuleType

from torchrelay._optional import needs_extra

# A fork waits for this. A child made while another thread imports or compiles would wait for its locks for ever.
lock = threading.Lock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@functools.cache
def load_kernels() -> ModuleType:
    with lock, needs_extra("torchrelay.spatial_softmax"):
        from torchrelay.softmax import kernels
    return kernels
