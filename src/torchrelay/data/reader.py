"""Reads one part of a stream, a window at a time, and finds its place again after a resume."""

import gc
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

from torchrelay._errors import MismatchError
from torchrelay.data.digests import Digest, digest
from torchrelay.data.source import Source

CHECKED_ROWS = 8  # at the end of each window
# A window spreads the cost of changing readers over many rows, and is what a resume reads again. The order of the
# batches, and so saved positions, depend on these limits.
_MOST_ROWS, _MOST_BYTES, _MOST_OF_ROWS_READ = 512, 2**21, 1 / 4


@dataclass(frozen=True)
class Stream:
    """An iterable data set, and the loader's settings that decide its batches."""

    dataset: Any
    readers: int
    batch_size: int
    shuffle_buffer: int
    worker_init_fn: Callable[[int], None] | None
    finish: Callable[[list[Any], str, int, bool], Any]  # makes a batch of rows, and is called as a `Collator` is
    most_rows: int = _MOST_ROWS  # of a window, unless one block has more
    is_worker: bool = True  # False leaves `get_worker_info` empty, for a lone reader.

    @property
    def block(self) -> int:
        """The rows that are shuffled together, rounded up to whole batches. A window is one block or several."""
        return max(-(-self.shuffle_buffer // self.batch_size), 1) * self.batch_size

    def source(self, seed: int, epoch: int, index: int) -> Source:
        return Source(self.dataset, index, self.readers, seed, epoch, self.worker_init_fn, self.is_worker)

    def first_rows(self, seed: int, epoch: int, count: int) -> Digest:
        source = self.source(seed, epoch, 0)
        with source.turn():
            found = digest(list(islice(source.rows, count)))
        source.close()
        return found

    def changed(self, where: str) -> MismatchError:
        return MismatchError(
            f"The loader cannot resume: {type(self.dataset).__name__} does not give the rows that it gave {where} in "
            "the saved run. Give it the same files and transforms, and a seed for any shuffle of its own. To go on "
            "with other rows, leave the loader out of the resume and call loader.set_epoch."
        )


class Mark(NamedTuple):
    """The end of a window. It holds no rows, only what recognises them."""

    rows: int = 0  # read in this epoch
    chain: str = ""  # a digest of the last rows of every window so far
    last: Any = None  # the `Digest` of this window's last rows, as a list
    checked: int = 0  # the number of those rows
    state: Any = None  # the source's, from just before them
    draws: str = ""  # a digest of its generators, from just after them

    def is_close(self, other: "Mark") -> bool:
        return self[:2] == other[:2] and Digest(*self.last).is_close(Digest(*other.last))


class Place(NamedTuple):
    """Where a reader stands, as plain data."""

    start: Any = ()  # the `Mark` before its window, as a list
    taken: int = 0  # the window's batches that have been handed out
    end: Any = ()  # the window's own `Mark`, if it has been read


class Window(NamedTuple):
    batches: list[Any]  # less those taken before a resume
    end: Mark
    tail: list[Any] | None  # in a reader's last window, the rows that fill no batch
    first: tuple[int, Digest] | None  # in its first window, a count of the first rows and their digest
    asked: set[str]  # what the stream has asked of `get_worker_info`


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Rows that wait in a window would otherwise age into the oldest generation, and set off full collections."""
    first, *others = gc.get_threshold()
    gc.set_threshold(first and max(first, 10_000), *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)


class Reader:
    def __init__(self, stream: Stream, seed: int, epoch: int, index: int, place: Place) -> None:
        self._stream, self._place, self._index = stream, place, index
        self._seed, self._epoch = seed, epoch
        self._mark = Mark()
        self._opened: Source | None = None
        self._restored: list[Window] = []  # the window that the saved run stopped in

    @property
    def _source(self) -> Source:
        self._opened = self._opened or self._stream.source(self._seed, self._epoch, self._index)
        return self._opened

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()
        self._opened = None

    def restore(self) -> Generator[int, None, str]:
        """Go to the saved place and check its rows. Yield counts of the rows passed.

        Return what would make it fast, if the stream had to be read from its start.
        """
        saved, advice = Mark(*self._place.start), ""
        if saved.state is not None and self._jump(saved):
            yield saved.rows
        elif saved.rows:
            self.close()
            if saved.rows > CHECKED_ROWS:
                advice = self._source.why_no_state or (
                    "Its state did not lead to the saved rows. For that, it must count each row before yielding it, "
                    "and neither keep rows nor draw random numbers ahead"
                )
            while (before := self._mark.rows) < saved.rows and not self._read()[1]:
                yield self._mark.rows - before
            self._check(saved)
        if self._place.end:
            self._restored.append(self.next_window(self._place.taken))
            self._check(Mark(*self._place.end))
        return advice

    @_fewer_collections()
    def next_window(self, taken: int = 0) -> Window:
        if self._restored:
            return self._restored.pop()
        stream, size, start = self._stream, self._stream.batch_size, self._mark.rows
        name = f"{self._seed} {self._epoch} reader {self._index}"
        rows, is_last = self._read()
        first = None if start else (len(rows[:CHECKED_ROWS]), digest(rows[:CHECKED_ROWS]))
        asked = self._source.info.asked
        if is_last:
            self.close()
        if stream.shuffle_buffer:
            # Unlike NumPy's newer generators, this one is promised to give the same numbers in every version.
            order = np.random.RandomState(xxhash.xxh32_intdigest(f"{name} {start}".encode()))
            blocks = (rows[at : at + stream.block] for at in range(0, len(rows), stream.block))
            rows = [block[row] for block in blocks for row in order.permutation(len(block)).tolist()]
        whole = len(rows) - len(rows) % size
        begins_run = not (self._epoch or self._index or start)
        starts = range(taken * size, whole, size)
        batches = [stream.finish(rows[at : at + size], name, start + at, begins_run and not at) for at in starts]
        return Window(batches, self._mark, rows[whole:] if is_last else None, first, asked)

    def _read(self) -> tuple[list[Any], bool]:
        """Read the next window's rows, and tell whether the stream has ended."""
        mark, source = self._mark, self._source
        row_bytes = Digest(*mark.last).size // mark.checked + 1 if mark.checked else 1
        most = min(self._stream.most_rows, _MOST_BYTES // row_bytes, int(mark.rows * _MOST_OF_ROWS_READ))
        size = max(most // self._stream.block, 1) * self._stream.block
        with source.turn():
            rows = list(islice(source.rows, max(size - CHECKED_ROWS, 0)))
            state = source.state() if rows or mark.rows else None  # A stream that has not begun may have none.
            rows += islice(source.rows, size - len(rows))
        last = digest(checked := rows[-CHECKED_ROWS:])
        chain = xxhash.xxh3_64_hexdigest(f"{mark.chain} {last.exact}".encode())
        self._mark = Mark(
            mark.rows + len(rows), chain, list(last), len(checked), state, source.draws() if state else ""
        )
        return rows, len(rows) < size

    def _jump(self, saved: Mark) -> bool:
        """Load the saved state. Trust it only if it leads to the saved rows, bit for bit, and by the same draws."""
        source, found = self._source, ""
        with suppress(Exception), source.turn():  # If the stream itself is at fault, it raises again when it is read.
            source.load(saved.state)
            found = digest(list(islice(source.rows, saved.checked))).bits
        if (found, source.draws()) == (Digest(*saved.last).bits, saved.draws):
            self._mark = saved
        return self._mark is saved

    def _check(self, saved: Mark) -> None:
        if not self._mark.is_close(saved):
            raise self._stream.changed(f"before row {saved.rows:,} of reader {self._index}")
