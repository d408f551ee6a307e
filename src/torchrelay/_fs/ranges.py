"""Reads files in stores by ranges, in few requests and in bounded memory.

A reader that says what it will need gets just that, with neighbours merged and several requests under way at once. A
small read that nobody announced fetches ahead, by more the longer the reads have followed each other.
"""

import bisect
import contextlib
import functools
import operator
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

PIECE_BYTES = 4 << 20  # the most that one request asks for
REQUESTS = 8  # under way at once
_GAP_BYTES = 32 << 10  # fetching this much in vain costs less than another request
_LEAST_BYTES = 8 << 10
_DOUBLING_BYTES = 256 << 10  # up to which a guess is as long as the run before it; after that it is a quarter
_LARGE_BYTES = 1 << 20  # a read that is worth a request of its own
# These hold for the process, however many files it reads in step.
_AHEAD_BYTES = 16 << 20  # fetched before they are asked for
_UNREAD_BYTES = 24 << 20  # fetched and not yet read to their end
_RECENT_BYTES = 8 << 20  # kept after they were read
_STALE_BYTES = 128 << 20  # read elsewhere, after which a piece is no longer waited for
_TRAILER_BYTES = 1 << 10  # at a piece's end, which a reader may skip

_start = operator.attrgetter("start")


class Span(NamedTuple):
    file: "Ranges"
    start: int
    stop: int


class _Piece:
    """A range that one request fetches. `run` is the length of the unannounced reads that led up to its end."""

    __slots__ = ("_data", "_lock", "file", "is_dropped", "run", "size", "start", "stop")

    def __init__(self, file: "Ranges", start: int, stop: int, run: int = 0) -> None:
        self.file, self.start, self.stop, self.size, self.run = file, start, stop, stop - start, run
        self.is_dropped = False
        self._data: bytes | Exception | None = None
        self._lock = threading.Lock()

    def load(self) -> bytes | Exception:
        with self._lock:
            if self._data is None:
                try:
                    self._data = self.file.fetch(self.start, self.stop)
                except Exception as error:
                    self._data = error
            return self._data


class _Cache:
    """A piece is planned, then unread, then recent, and then dropped. `lock` guards this and every file's pieces."""

    def __init__(self) -> None:
        from concurrent.futures import ThreadPoolExecutor  # which a local command would import in vain

        self.lock = threading.Lock()
        self.planned: OrderedDict[_Piece, None] = OrderedDict()
        self._unread: dict[_Piece, int] = {}  # with the value of `_traffic` when each was last wanted
        self._recent: dict[_Piece, None] = {}
        self._unread_bytes = self._recent_bytes = self._traffic = 0
        self._pool = ThreadPoolExecutor(REQUESTS, "torchrelay-fetch")

    def has_room_for(self, piece: _Piece) -> bool:
        return piece in self._unread or piece in self._recent or self._unread_bytes + piece.size <= _UNREAD_BYTES

    def use(self, piece: _Piece, start: int, stop: int) -> None:
        """Note a read of part of a piece. A guess is never waited for."""
        self._traffic += stop - start
        if piece.run or piece in self._recent or stop > piece.stop - _TRAILER_BYTES:
            self._retire(piece)
        else:
            self._release(piece)
            self._hold(piece)

    def fetch_ahead(self) -> None:
        while self._unread and self._traffic - self._unread[oldest := next(iter(self._unread))] > _STALE_BYTES:
            self.drop(oldest)
        while self.planned and self._unread_bytes < _AHEAD_BYTES:
            piece, _ = self.planned.popitem(last=False)
            self._hold(piece)
            with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
                self._pool.submit(_load, piece)

    def drop(self, piece: _Piece) -> None:
        self._release(piece)
        piece.is_dropped = True
        del piece.file.pieces[bisect.bisect_left(piece.file.pieces, piece.start, key=_start)]

    def _hold(self, piece: _Piece) -> None:
        self._unread[piece] = self._traffic
        self._unread_bytes += piece.size

    def _retire(self, piece: _Piece) -> None:
        self._release(piece)
        self._recent[piece] = None
        self._recent_bytes += piece.size
        while self._recent_bytes > _RECENT_BYTES:
            self.drop(next(iter(self._recent)))

    def _release(self, piece: _Piece) -> None:
        if piece in self._unread:
            del self._unread[piece]
            self._unread_bytes -= piece.size
        elif piece in self._recent:
            del self._recent[piece]
            self._recent_bytes -= piece.size
        else:
            self.planned.pop(piece, None)


@functools.cache
def _cache(process: int) -> _Cache:
    """A forked child has none of its parent's threads, and so needs its own."""
    return _Cache()


def _load(piece: _Piece) -> None:
    if not piece.is_dropped:
        piece.load()


class Ranges:
    """The `size` bytes of one file, which any thread may read. `fetch` makes a request, from a start to a stop."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.size, self.fetch = size, fetch
        self.pieces: list[_Piece] = []  # in order, and disjoint
        self._cache = _cache(os.getpid())

    def read_into(self, buffer: memoryview, position: int) -> None:
        end = position + len(buffer)
        if len(buffer) > PIECE_BYTES:
            expect([Span(self, position, end)])
        while position < end:
            with self._cache.lock:
                piece = self._piece_at(position, end)
                stop = min(end, piece.stop)
                self._cache.use(piece, position, stop)
                self._cache.fetch_ahead()
            if isinstance(data := piece.load(), Exception):
                raise data
            buffer[: stop - position] = memoryview(data)[position - piece.start : stop - piece.start]
            buffer, position = buffer[stop - position :], stop

    def close(self) -> None:
        with self._cache.lock:
            while self.pieces:
                self._cache.drop(self.pieces[-1])

    def plan(self, start: int, stop: int) -> None:
        """Queue whatever no piece covers yet."""
        with self._cache.lock:
            index, stop = max(0, bisect.bisect_right(self.pieces, start, key=_start) - 1), min(stop, self.size)
            while start < stop:
                following = self.pieces[index].start if index < len(self.pieces) else stop
                if start < following:
                    self.pieces.insert(index, _Piece(self, start, min(stop, following, start + PIECE_BYTES)))
                    self._cache.planned[self.pieces[index]] = None
                start, index = max(start, self.pieces[index].stop), index + 1
            self._cache.fetch_ahead()

    def _piece_at(self, position: int, end: int) -> _Piece:
        """The piece that holds `position`, which is a new one if the read up to `end` was not foreseen."""
        index = bisect.bisect_right(self.pieces, position, key=_start)
        before = self.pieces[index - 1] if index else None
        if before and position < before.stop:
            if self._cache.has_room_for(before):
                return before
            self._cache.drop(before)
            return self._piece_at(position, end)
        run = before.run if before and position - before.stop <= _GAP_BYTES else 0
        guess = max(_LEAST_BYTES, min(run, _DOUBLING_BYTES), run // 4) if end - position < _LARGE_BYTES else 0
        following = self.pieces[index].start if index < len(self.pieces) else self.size
        stop = min(max(end, position + guess), position + PIECE_BYTES, following)
        self.pieces.insert(index, _Piece(self, position, stop, run + stop - position))
        return self.pieces[index]


def expect(spans: Iterable[Span]) -> None:
    """Announce ranges in the order in which they will be read. Those that are due together are merged where close."""
    for batch in _batches(spans):
        for file, ranges in batch.items():
            (start, stop), *rest = sorted(ranges)
            for next_start, next_stop in rest:
                if next_start > stop + _GAP_BYTES:
                    file.plan(start, stop)
                    start = next_start
                stop = max(stop, next_stop)
            file.plan(start, stop)


def _batches(spans: Iterable[Span]) -> Iterator[dict[Ranges, list[tuple[int, int]]]]:
    """Successive spans of one piece's size in all, by their files."""
    batch: dict[Ranges, list[tuple[int, int]]] = {}
    total = 0
    for file, start, stop in spans:
        if total + stop - start > PIECE_BYTES:
            yield batch
            batch, total = {}, 0
        batch.setdefault(file, []).append((start, stop))
        total += stop - start
    yield batch
