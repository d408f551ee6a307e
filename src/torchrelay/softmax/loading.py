"""Loads the kernels on first use: numba is slow to import, and programs that stay on a GPU never need it."""

import functools
from types import ModuleType

from torchrelay._optional import needs_extra
from torchrelay.softmax.compile_lock import lock


@functools.cache
def load_kernels() -> ModuleType:
    with lock, needs_extra("torchrelay.spatial_softmax"):
        from torchrelay.softmax import kernels
    return kernels
