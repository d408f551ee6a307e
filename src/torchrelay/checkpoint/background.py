"""A write that goes on while training does, and whose failure cannot be missed."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable


class Background:
    """Runs `write` on a thread that the interpreter waits for."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._failure: BaseException | None = None
        self._process = os.getpid()
        # Not Thread.join: once that has been interrupted, some Pythons take the thread for finished.
        self._finished = threading.Event()
        threading.Thread(target=self._run, args=(write,), name="torchrelay-save", daemon=False).start()
        atexit.register(self._report_at_exit)

    def wait(self) -> None:
        """Raises the write's failure, once."""
        self._finished.wait()
        atexit.unregister(self._report_at_exit)
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            self._failure = error
        finally:
            self._finished.set()

    def _report_at_exit(self) -> None:
        if os.getpid() != self._process:  # a forked child has this handler, but not the thread
            return
        self._finished.wait()
        if self._failure:
            print(f"torchrelay: the last checkpoint was not saved. {self._failure}", file=sys.stderr)
            # An exit handler cannot set the status, and os._exit would lose what other handlers and open files have
            # yet to write. So the C library is asked to end with status 1 after Python has shut down.
            with contextlib.suppress(AttributeError, OSError, TypeError):
                libc = ctypes.CDLL(None)
                libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
