"""Keeps Python's cycle collector out of the way while a checkpoint's description is built."""

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Thousands of tensors make enough small objects to set off several passes over the whole heap, all in vain.

    Only the main thread pauses it: a process that forks meanwhile from another thread would never have it back.
    """
    pauses = gc.isenabled() and threading.current_thread() is threading.main_thread()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()
