"""Gives a pass the process to itself. It swaps the module's state, gradients and generators, and must put all back.

So other threads wait for their turn, and Ctrl-C waits until the pass runs the user's code or waits for a replica.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchrelay._torch import private
from torchrelay.parallel.context import current

pass_lock = threading.RLock()
_released = threading.Condition(pass_lock)
_accumulating: dict[int, tuple[int, bool]] = {}  # for each `Accumulation`, its thread and whether it is the CPU's
_interrupts: list[Callable[[], Any]] = []  # the deferred call of the user's SIGINT handler


@contextmanager
def own_turn(*, on_cpu: bool) -> Iterator[None]:
    thread, in_backward = threading.get_ident(), private.is_in_backward()

    def is_free() -> bool:
        # A GPU's backward passes all run on one thread, which may be serving this very pass.
        others = [is_cpus for owner, is_cpus in _accumulating.values() if owner != thread]
        return not (on_cpu and any(others) if in_backward else others)

    with _released:
        _released.wait_for(is_free)
        with _interrupts_deferred():
            yield


class Accumulation:
    """Keeps other threads from their turn until the running backward pass has added its gradients to `.grad`.

    A pass sets `.grad` aside, and would lose what autograd adds meanwhile.
    """

    def __init__(self, *, on_cpu: bool) -> None:
        _accumulating[id(self)] = threading.get_ident(), on_cpu
        private.after_backward(self.end)

    def end(self) -> None:
        if _accumulating.pop(id(self), None):  # A GPU's thread may free this late, when the next pass has the lock.
            with _released:
                _released.notify_all()

    __del__ = end  # A backward pass that fails drops its callbacks.


@contextmanager
def interruptible(flag: bool = True) -> Iterator[None]:
    before, current.is_interruptible = current.is_interruptible, flag
    try:
        if flag:
            _deliver()
        yield
    finally:
        current.is_interruptible = before


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """A second Ctrl-C is never deferred."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        handler := signal.getsignal(signal.SIGINT)
    ):
        yield
        return

    def defer(*arguments: Any) -> None:
        _interrupts.append(partial(handler, *arguments))
        if current.is_interruptible or len(_interrupts) > 1:
            _deliver()

    signal.signal(signal.SIGINT, defer)
    try:
        with interruptible(False):
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
        _deliver()


def _deliver() -> None:
    if _interrupts and threading.current_thread() is threading.main_thread():
        handle = _interrupts[0]
        _interrupts.clear()
        handle()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_accumulating.clear)
