"""Where a loader stands."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(eq=False)
class Position:
    """The place between two batches. Each batch comes with a new one, so an earlier one can be gone back to."""

    seed: int
    epoch: int = 0
    batch: int = 0  # batches handed out in this epoch
    step: int = 0  # batches handed out in all epochs
    peeks: int = 0  # loops in a row that were left after their first batch
    left: bool = False  # whether a `for` loop was left here, so that the next one starts a new epoch
    progress: Any = None  # of the sampler or the stream in this epoch, as plain data
    order: list[Any] | None = None  # identifies the order of the last epoch that a sampler began
    version: int = 2  # of the state that the run began with
    loaded: bool = False  # whether it came from a saved state, which the sampler has yet to match
    live: Any = None  # what goes on from here, if this process has got here by itself
    _next_epoch: "Position | None" = field(default=None, init=False)

    def after_batch(self, progress: Any, live: Any, order: list[Any] | None = None) -> "Position":
        counts = self.batch + 1, self.step + 1
        return Position(self.seed, self.epoch, *counts, 0, False, progress, order, self.version, False, live)

    def next_epoch(self) -> "Position":
        """The start of the next epoch. It is always the same object, so a sampler begins that epoch only once."""
        if self._next_epoch is None:
            self._next_epoch = replace(self, epoch=self.epoch + 1, batch=0, left=False, progress=None, live=None)
            self._next_epoch.loaded &= self.live is None
        return self._next_epoch

    def as_loaded(self) -> "Position":
        return replace(self, loaded=True, live=None)


# Gives the rest of an epoch from a position on, each batch with the position after it.
Batches = Callable[[Position], Iterator[tuple[Any, Position]]]
