"""Keeps the weights that an aborted collective may have spoilt from being trained on or saved.

The host runs ahead of its GPU. When NCCL is aborted its kernels just end, and the optimizer's, which are queued behind
them, apply whatever the unfinished sums hold.
"""

import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch

from torchrelay._errors import WorkerError
from torchrelay._torch import devices

_groups: weakref.WeakSet["Progress"] = weakref.WeakSet()
_causes: list[str] = []


class Progress:
    """How far a device has come with the collectives of one group."""

    def __init__(self) -> None:
        self._event: torch.Event | None = None
        _groups.add(self)

    def note_pass(self, device: torch.device) -> None:
        """The results of the collectives so far are about to be handed to the user."""
        if (stream := devices.stream(device)) is not None:
            self._event = stream.record_event()

    def wait(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        while not (self._is_done() or _causes or gives_up()):
            time.sleep(0.001)

    def before_abort(self, cause: str) -> None:
        with suppress(RuntimeError):  # A device that has failed answers no question.
            if self._is_done():
                return
        _causes.append(cause)
        self._event = None

    def _is_done(self) -> bool:
        return (event := self._event) is None or event.query()


def refuse_spoilt_weights(*, waits: bool = False) -> None:
    """With `waits`, no later abort can spoil the weights as they are now."""
    for group in list(_groups) if waits else ():
        group.wait()
    if _causes:
        raise WorkerError(
            f"{_causes[0]} before this GPU had finished its last pass, so the weights and the optimizer's state may "
            "hold garbage. Go back to a checkpoint, with Checkpoints.resume or torchrelay.load."
        )


def note_loaded_weights() -> None:
    _causes.clear()


if hasattr(os, "register_at_fork"):  # A forked child cannot ask its parent's GPU.
    os.register_at_fork(after_in_child=_groups.clear)
