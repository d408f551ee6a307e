"""A write that goes on while training does, and whose failure cannot be missed."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

from torchrelay import _os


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
            _os.fail_at_exit()  # os._exit would lose what other handlers and open files have yet to write
