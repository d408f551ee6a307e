"""Notes the signals by which a scheduler says that it is about to stop a job."""

import os
import signal
import threading
import weakref
from collections.abc import Callable
from types import FrameType

from torchrelay._errors import UsageError

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Listener:
    """Catches the signals for as long as it lives. `received` is the first that came, or 0."""

    def __init__(self) -> None:
        if not _on_main_thread():
            raise UsageError(
                "preemption=True installs signal handlers, which Python allows only on the main thread. "
                "Make the Checkpoints there."
            )
        self.received = 0
        _listeners.add(self)
        self.keep_listening()
        weakref.finalize(self, _uninstall).atexit = False

    def keep_listening(self) -> None:
        """Get in front of any handler that the script has installed since."""
        for number in _SIGNALS if _on_main_thread() else ():
            if not isinstance(previous := signal.getsignal(number), _Handler):
                signal.signal(number, _Handler(previous))


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


class _Handler:
    """Tells the listeners, and then calls the handler that it replaced."""

    def __init__(self, previous: Callable[[int, FrameType | None], object] | int | None) -> None:
        self.previous = signal.SIG_DFL if previous is None else previous
        self._process = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        listeners = list(_listeners)
        for listener in listeners:
            listener.received = listener.received or number
        if callable(self.previous):
            self.previous(number, frame)
        # A forked child inherits this handler, and `multiprocessing` ends its children with SIGTERM.
        elif not listeners or (os.getpid() != self._process and number == signal.SIGTERM):
            signal.signal(number, self.previous)
            signal.raise_signal(number)


def _uninstall() -> None:
    if _on_main_thread() and not list(_listeners):
        for number in _SIGNALS:
            if isinstance(handler := signal.getsignal(number), _Handler):
                signal.signal(number, handler.previous)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
