"""A folder belongs to one run.

A run knows the checkpoints that were there when it resumed or loaded, and those that it has saved since. Any other is
another run's, and stops its next save. That needs no lock, so it holds in a bucket too, and a killed job leaves nothing
to clear away. Where there are locks, the first job to save also holds one, which turns a second job away at once.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torchrelay._errors import TorchrelayError
from torchrelay._fs import AlreadyExistsError, Location, locked
from torchrelay.formats.native.folder import is_own, step_path


@dataclass
class Known:
    """The steps that a run has seen in its folder."""

    steps: set[int] = field(default_factory=set)
    damaged: set[int] = field(default_factory=set)
    has_every_rank: bool = False  # whether all ranks of a job saved the one that was loaded


class _Lock:
    """This process's lock on a folder. It ends with the process, or with its last `Checkpoints` that saved there."""

    def __init__(self, folder: Path) -> None:
        stack = contextlib.ExitStack()
        self.is_taken = stack.enter_context(locked(folder)) is False
        weakref.finalize(self, stack.close).atexit = False


_loaded: dict[str, Known] = {}  # by folder, what this process found there at its last load
_locks: weakref.WeakValueDictionary[tuple[int, int, int], _Lock] = weakref.WeakValueDictionary()


def note_load(folder: Location, known: Known) -> None:
    _loaded[str(folder.resolve())] = known


class Ownership:
    """One `Checkpoints`' right to its folder. Only rank 0 asks."""

    def __init__(self, folder: Location, *, overwrite: bool) -> None:
        self._folder, self._overwrite = folder, overwrite
        self._known: Known | None = None
        self._replaced: set[int] = set()  # another run's steps, which go once this one has a checkpoint
        self._lock: _Lock | None = None

    @property
    def damaged(self) -> set[int]:
        return self._known.damaged if self._known else set()

    def adopt(self, known: Known) -> None:
        self._known, self._replaced = Known({*known.steps}, {*known.damaged}), set()

    def admit(self, step: int, found: Iterable[int]) -> list[int]:
        """Refuse to save `step` beside the steps `found`, or return those of them that `overwrite` has doomed."""
        if not self._hold_lock():
            raise TorchrelayError(
                f"{self._folder} is in use by another job that is still running, so nothing was saved. Stop that job, "
                "or use another folder."
            )
        known = self._known or _loaded.get(str(self._folder.resolve())) or Known()
        found = [other for other in found if other not in known.damaged]
        foreign = [other for other in found if other not in known.steps and is_own(step_path(self._folder, other))]
        if foreign and self._known:
            raise self._intruded(foreign[0])
        if foreign and not self._overwrite:
            raise TorchrelayError(
                f"{self._folder} holds the checkpoints of another run, up to step {foreign[0]}, so nothing was saved. "
                "Call resume first to continue that run. A new run needs a folder of its own."
            )
        later = [other for other in found if other > step and is_own(step_path(self._folder, other))]
        if later and not self._overwrite:
            raise TorchrelayError(
                f"{self._folder} has a later checkpoint, of step {later[0]}, which resume would prefer to step {step}, "
                "so nothing was saved. Use another folder, or pass overwrite=True to delete the later ones."
            )
        self._known = Known(known.steps | {*foreign}, {*known.damaged})
        self._replaced = self._replaced.intersection(found).union(foreign)
        return sorted({*self._replaced, *later} - {step}, reverse=True)

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """Around the commit of an admitted `step`. Even one that fails may have left its file."""
        assert self._known
        self._known.steps.add(step)
        try:
            yield
        except AlreadyExistsError:
            self._known.steps.discard(step)
            raise self._intruded(step) from None
        self._known.damaged.discard(step)
        self._replaced.discard(step)
        self._hold_lock()  # The folder may not have existed before.

    def release(self) -> None:
        self._lock = None

    def _intruded(self, step: int) -> TorchrelayError:
        return TorchrelayError(
            f"Another job has saved step {step} in {self._folder} since this one began, so nothing was saved. Stop one "
            "of the two, and give each run a folder of its own."
        )

    def _hold_lock(self) -> bool:
        """False if another process has the lock."""
        if isinstance(self._folder, Path) and self._folder.is_dir():
            status = self._folder.stat()
            key = os.getpid(), status.st_dev, status.st_ino
            lock = _locks.get(key) or _Lock(self._folder)
            if lock.is_taken:
                return False
            self._lock = _locks[key] = lock
        return True
