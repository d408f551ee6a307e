"""An epoch of a stream: deals its readers to ranks and workers, and hands out their windows in a fixed order.

The readers take turns, a window each. The rows that are left over when they have all ended make the last batches.
"""

import copy
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from torchrelay._errors import MismatchError, UsageError, warn
from torchrelay._torch import private
from torchrelay.data.digests import Digest
from torchrelay.data.generators import Generators
from torchrelay.data.packing import packed
from torchrelay.data.position import Position
from torchrelay.data.reader import CHECKED_ROWS, Mark, Place, Reader, Stream, Window
from torchrelay.data.workers import in_a_worker


class Ranks(Protocol):
    """The processes that share the reading. All of them call each method at the same point."""

    rank: int
    size: int

    def agree(self, work: Callable[[], Any]) -> list[Any]:
        """Return every rank's result of `work`. If it raises on one rank, raise on all."""

    def broadcast(self, value: Any, source: int) -> Any:
        """Return the `value` of rank `source`."""


class _Alone:
    rank, size = 0, 1

    def agree(self, work: Callable[[], Any]) -> list[Any]:
        return [work()]

    def broadcast(self, value: Any, source: int) -> Any:
        return value


class _Progress(NamedTuple):
    """How far an epoch has got. It is plain data, and the same on every rank."""

    places: list[Any]  # each reader's `Place`, as a list
    turn: int = 0  # the reader whose window comes next
    tails: int = 0  # the batches of left-over rows that have been handed out


class _Ready(NamedTuple):
    """Says that a process has brought its readers to their places."""

    first_rows: Digest | None
    advice: str


@dataclass
class StreamBatches:
    """Gives the rest of an epoch from a position on, each batch with the position after it."""

    loader: Any
    stream: Stream
    ranks: Ranks = _Alone()  # noqa: RUF009
    own_part: Callable[[Any, Position], Any] = lambda batch, _: batch
    kind: Hashable = None  # equal for those that make the same batches, and so can go on with each other's readers

    def __call__(self, at: Position) -> Iterator[tuple[Any, Position]]:
        pins = self.loader.pin_memory and torch.accelerator.is_available()
        first = at.batch
        while True:
            if at.live is None or not at.live.can_give(self.kind, at.batch):
                at.live = _Live(self.kind, at.batch, self._epoch(replace(at, live=None)))
            if (found := at.live.get(at.batch)) is None:
                return
            batch, progress, order = found
            with suppress(Exception):  # A peek may change the batch that the next loop gets. Not all can be copied.
                batch = copy.deepcopy(batch) if at.batch == first else batch
            at = at.after_batch(list(progress), at.live, order)
            batch = self.own_part(batch, at)
            yield private.pinned(batch) if pins else batch, at

    def _epoch(self, at: Position) -> Iterator[tuple[Any, _Progress, Any]]:
        """The readers outlive a loop, so this generator must not keep the loader alive."""
        workers = self.loader.num_workers
        start = in_a_worker(self.loader) if workers else None
        could_divide = self.loader._readers_are_unknown and max(workers, 1) * self.ranks.size > 1
        epoch = _Epoch(self.stream, self.ranks, at, workers, start, could_divide)
        return epoch.batches(drop_last=self.loader.drop_last)


class _Live:
    """Keeps an epoch's readers from one loop to the next, and the last batch for a loop that follows a peek."""

    def __init__(self, kind: Hashable, start: int, batches: Any) -> None:
        self._kind, self._batches = kind, batches
        self._next: int | None = start  # None once the stream has raised
        self._last = None
        weakref.finalize(self, batches.close)  # At exit, that is while the modules that a stream needs are whole.

    def can_give(self, kind: Hashable, number: int) -> bool:
        return kind == self._kind and (self._next == number or (self._next == number + 1 and self._last is not None))

    def get(self, number: int) -> Any:
        if self._next == number:
            self._next = None
            self._last = next(self._batches, None)
            self._next = number + (self._last is not None)
        return self._last


class _Epoch:
    def __init__(
        self, stream: Stream, ranks: Ranks, at: Position, workers: int, start: Any, could_divide: bool
    ) -> None:
        self._stream, self._ranks, self._at, self._could_divide = stream, ranks, at, could_divide
        self._progress = _Progress(*at.progress or ([[]] * stream.readers,))
        self._turns = deque((self._progress.turn + step) % stream.readers for step in range(stream.readers))
        self._own = deque(index for index in self._turns if index % ranks.size == ranks.rank)
        # Between epochs no reader has a place to check, so the start of the last epoch stands in for them.
        self._saved = at.order if at.loaded and not at.batch else None
        probe: Any = self._saved and self._saved[:2]
        if ranks.size > 1 and not probe:
            probe = at.epoch, min(stream.block, CHECKED_ROWS)
        count = max(min(workers, len(self._own)), 1)
        self._feeds: list[Iterator[Any]] = []
        for worker in range(count):
            own = {i: Place(*self._progress.places[i]) for i in self._own if i // ranks.size % count == worker}
            read = partial(_read, stream, at.seed, at.epoch, own, None if worker else probe)
            self._feeds.append(
                map(pickle.loads, start(stream.dataset, partial(_packed, read))) if workers else _in_caller(read())
            )
        self._ahead: list[Window] = []  # this rank's next window, once it has been read
        self._ranks_ahead: set[int] = set()
        self._first_rows: set[str] = set()

    def batches(self, *, drop_last: bool) -> Iterator[tuple[Any, _Progress, Any]]:
        probed = self._begin()
        stream, at, places, order = self._stream, self._at, self._progress.places, self._at.order
        tails: dict[int, list[Any]] = {}
        while self._turns:
            window = self._window(index := self._turns.popleft())
            start, taken, _ = Place(*places[index])
            if window.first:
                self._check_division(window)
            if window.first and index == 0:
                order = [at.epoch, window.first[0], list(window.first[1])]
                if probed and not self._saved and not probed.is_close(window.first[1]):
                    raise UsageError(
                        f"{type(stream.dataset).__name__} gives other rows when it is read again, so the ranks cannot "
                        "share it. Open its files in __iter__, and give a seed to any shuffle of its own."
                    )
            after: list[Any]
            end, total = list(window.end._replace(state=None)), taken + len(window.batches)
            if window.tail is None:
                self._turns.append(index)
                after = [list(window.end)]
            else:
                tails[index], after = window.tail, [start, total, end]
            others, places = places, _with(places, index, after)
            for count, batch in enumerate(window.batches, taken + 1):
                if count < total:
                    yield batch, _Progress(_with(others, index, [start, count, end]), index), order
                else:
                    yield batch, _Progress(places, (index + 1) % stream.readers), order
            del window
        rows, size = [row for index in sorted(tails) for row in tails[index]], stream.batch_size
        for first in range(self._progress.tails * size, len(rows) - (size - 1 if drop_last else 0), size):
            with Generators.of_process().preserved():
                batch = stream.finish(rows[first : first + size], f"{at.seed} {at.epoch} tails", first, False)
            yield batch, _Progress(places, 0, first // size + 1), order

    def _begin(self) -> Digest | None:
        """Bring every reader to its place. Return the digest of the stream's first rows, if they were looked at."""
        found: list[list[_Ready]] = self._ranks.agree(self._restore)
        probed = [ready.first_rows for each in found for ready in each if ready.first_rows]
        first = probed[0] if probed else None
        if first and not all(map(first.is_close, probed)):
            raise MismatchError(
                "The ranks' streams begin with different rows, so rows would be repeated or dropped. shard divides the "
                "stream itself: give every rank the whole of it, and a seed for any shuffle of its own."
            )
        if first and self._saved and not first.is_close(Digest(*self._saved[2])):
            raise self._stream.changed(f"at the start of epoch {self._saved[0]}")
        if (advice := max(ready.advice for each in found for ready in each)) and self._ranks.rank == 0:
            name = type(self._stream.dataset).__name__
            warn(f"{name} was read again up to its saved position, which takes longer as the epoch goes on. {advice}.")
        return first

    def _restore(self) -> list[_Ready]:
        """Wait until this rank's readers are at their places. The workers are heard in turn, so that all go on."""
        waiting, found = deque(self._feeds), []
        total = sum(Mark(*Place(*self._progress.places[index]).start).rows for index in self._own)
        with _progress_bar(total if self._ranks.rank == 0 else 0) as advance:
            while waiting:
                if isinstance(message := next(feed := waiting.popleft()), _Ready):
                    found.append(message)
                else:
                    advance(message)
                    waiting.append(feed)
        return found

    def _window(self, index: int) -> Window:
        """When one rank has to read, all that have no window ready do, so the ranks read at the same time."""
        owner = index % self._ranks.size
        if owner not in self._ranks_ahead:
            self._ranks.agree(self._read_ahead)
            self._ranks_ahead = set(range(self._ranks.size))
        self._ranks_ahead.remove(owner)
        return self._ranks.broadcast(self._ahead.pop() if owner == self._ranks.rank else None, owner)

    def _read_ahead(self) -> None:
        if self._own and not self._ahead:
            index = self._own.popleft()
            self._ahead.append(next(self._feeds[index // self._ranks.size % len(self._feeds)]))
            if self._ahead[0].tail is None:
                self._own.append(index)

    def _check_division(self, window: Window) -> None:
        """Look at a reader's first window for signs that the number of readers does not suit the stream."""
        name = type(self._stream.dataset).__name__
        if window.asked and "num_workers" not in window.asked and window.end.rows:
            if (bits := Digest(*window.end.last).bits) in self._first_rows:
                raise UsageError(
                    f"Two readers of {name} gave the same rows. Have it divide its rows by get_worker_info().id and "
                    "num_workers, or leave readers= out."
                )
            self._first_rows.add(bits)
        if "num_workers" in window.asked and self._could_divide:
            warn(
                f"{name} can divide itself, but has no num_shards, so one process reads all of it. Pass readers= to "
                "the loader: as many as the workers of all ranks, in the largest job that may resume this run."
            )


def _with(places: list[Any], index: int, place: list[Any]) -> list[Any]:
    return [*places[:index], place, *places[index + 1 :]]


def _read(stream: Stream, seed: int, epoch: int, places: dict[int, Place], probe: Any) -> Iterator[Any]:
    """The work of one process: yield counts of rows while restoring, then `_Ready`, then the readers' windows."""
    readers = [Reader(stream, seed, epoch, index, place) for index, place in places.items()]
    try:
        first_rows, advice = probe and stream.first_rows(seed, *probe), ""
        for reader in readers:
            advice = (yield from reader.restore()) or advice
        yield _Ready(first_rows, advice)
        turns = deque(readers)
        while turns:
            if (window := turns[0].next_window()).tail is None:
                turns.rotate(-1)
            else:
                turns.popleft()
            yield window
            del window
    finally:
        for reader in readers:
            reader.close()


def _in_caller(messages: Any) -> Iterator[Any]:
    """Yield `messages`, and keep the script's generators from what the readers do meanwhile."""

    def take() -> Any:
        with Generators.of_process().preserved():
            return next(messages, None)

    try:
        yield from iter(take, None)
    finally:
        with Generators.of_process().preserved():
            messages.close()


def _packed(read: Callable[[], Iterator[Any]]) -> Iterator[bytes]:
    return map(partial(packed, may_share=True), read())


@contextmanager
def _progress_bar(rows: int) -> Iterator[Callable[[int], object]]:
    if not (rows and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), "rows", progress.TimeRemainingColumn()
    with progress.Progress("Resuming the stream", *columns, console=Console(stderr=True), transient=True) as bar:
        yield partial(bar.advance, bar.add_task("", total=rows))
