"""Keeps Python's cycle collector out of the way while a checkpoint's description is built."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Thousands of tensors make enough small objects to set off several passes over the whole heap, all in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
