"""Reading ahead gives the file's bytes in any order, within its bounds on memory, requests and waste."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from torchrelay._fs import ranges

KIB, MIB = 1 << 10, 1 << 20


class Counted(ranges.Ranges):
    """A file of `data`, or of zeros, that records its requests."""

    def __init__(self, size, data=None):
        super().__init__(size, self.request)
        self.data, self.sizes = data, []

    def request(self, start, stop):
        assert 0 <= start < stop <= self.size
        self.sizes.append(stop - start)
        return bytes(stop - start) if self.data is None else self.data[start:stop]

    def read(self, start, size):
        self.read_into(memoryview(buffer := bytearray(size)), start)
        return buffer

    def held(self):
        alive = {*self.pieces, *(piece for piece in self._cache.planned if piece.file is self)}
        return sum(piece.size for piece in alive if piece._data is not None)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    monkeypatch.setattr(ranges, "_cache", functools.cache(lambda _: ranges._Cache()))


@pytest.mark.parametrize("seed", range(4))
def test_any_reads_from_any_threads_give_the_files_bytes(monkeypatch, seed):
    for name in [name for name in vars(ranges) if name.endswith("_BYTES")]:
        monkeypatch.setattr(ranges, name, getattr(ranges, name) >> 10)
    data = random.Random(seed).randbytes(200_000)
    file = Counted(len(data), data)

    def work(number):
        draw, start = random.Random(10 * seed + number), 0
        for _ in range(200):
            start = draw.choice([start, draw.randrange(len(data))]) % len(data)
            size = min(int(2 ** draw.uniform(0, 15)), len(data) - start)
            if draw.random() < 0.3:
                ranges.expect(ranges.Span(file, at, at + size) for at in (start, draw.randrange(len(data))))
            assert file.read(start, size) == data[start : start + size]
            start += size

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert file.held() <= ranges._UNREAD_BYTES + ranges._RECENT_BYTES
    file.close()
    assert not file.pieces


def test_small_reads_in_order_take_few_requests_and_waste_little():
    file = Counted(1 << 30)
    for start in range(0, 10_000 * 4 * KIB, 4 * KIB):
        file.read(start, 4 * KIB)
    assert len(file.sizes) < 40 and sum(file.sizes) < 1.15 * 10_000 * 4 * KIB


def test_announced_ranges_are_fetched_once_and_alone():
    file, starts = Counted(1 << 30), random.Random(0).sample(range(0, 1 << 30, MIB), 200)
    ranges.expect(ranges.Span(file, start, start + 300 * KIB) for start in starts)
    for start in starts:
        file.read(start, 100 * KIB), file.read(start + 100 * KIB, 200 * KIB)
    assert file.sizes == [300 * KIB] * 200


def test_many_files_that_are_read_in_step_share_the_memory():
    files = [Counted(10 * MIB) for _ in range(16)]
    ranges.expect(ranges.Span(file, 0, file.size) for file in files)
    for start in range(0, 10 * MIB, MIB):
        for file in files:
            file.read(start, MIB)
        assert sum(file.held() for file in files) <= 32 * MIB
    assert sum(sum(file.sizes) for file in files) < 1.05 * 160 * MIB
