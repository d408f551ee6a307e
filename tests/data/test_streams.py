"""Streams written by hand. The oracles are the unbroken run, the stream's own rows, and torch's loader."""

import io
import itertools
import multiprocessing
import random
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data

import torchrelay as tr
from tests.data.datasets import DividedRows, ResumableRows, Rows, noisy_collate
from tests.data.test_loader import epoch, resumed_from, run
from torchrelay._torch import rng

pytestmark = pytest.mark.filterwarnings("ignore:.*was read again")


class CountsLate(ResumableRows):
    """Its state is one row behind."""

    def __iter__(self):
        for number in self.numbers()[self.done :]:
            yield self.row(number)
            self.done += 1


class ForgetsItsBuffer(ResumableRows):
    def __iter__(self):
        rows = super().__iter__()
        while buffer := list(itertools.islice(rows, 7)):
            yield from reversed(buffer)


class DrawsAhead(ResumableRows):
    """It draws for ten rows at once, and for the same ten again after a load. Few rows show their draw."""

    def __iter__(self):
        draws = None
        for number in self.numbers()[self.done :]:
            draws = torch.rand(10) if draws is None or self.done % 10 == 0 else draws
            self.done += 1
            yield torch.tensor([number, draws[0] * (self.done == 21)])


class OwnIterator(ResumableRows):
    def __iter__(self):
        return self

    def __next__(self):
        self.done += 1
        for number in self.numbers()[self.done - 1 :]:
            return self.row(number)
        raise StopIteration


class ShufflesThenDivides(Rows):
    num_shards = 2

    def numbers(self):
        info = data.get_worker_info()
        return self.rng.permutation(self.length)[info.id :: info.num_workers].tolist()


KINDS = [Rows, DividedRows, ResumableRows, CountsLate, ForgetsItsBuffer, DrawsAhead, OwnIterator, ShufflesThenDivides]


def make(kind=ResumableRows, length=45, **options):
    return tr.DataLoader(kind(length), **{"batch_size": 4, "seed": 0} | options)


def numbers(batches):
    return [int(row[0]) for batch in batches for row in batch]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"readers": 5, "shuffle_buffer": 6}], ids=str)
def test_every_row_comes_once_and_only_the_last_batch_is_short(kind, options):
    batches = epoch(make(kind, **options))
    assert sorted(numbers(batches)) == list(range(45))
    assert list(map(len, batches)) == [4] * 11 + [1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shuffle_buffer", [0, 10])
def test_a_resume_after_every_step_is_the_unbroken_run(kind, shuffle_buffer):
    expected, loader = run(make(kind, shuffle_buffer=shuffle_buffer), 15), make(kind, shuffle_buffer=shuffle_buffer)
    for step in range(15):
        loader = resumed_from(loader, make(kind, shuffle_buffer=shuffle_buffer, seed=None))
        assert run(loader, step + 1) == [expected[step]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Rows, ResumableRows, CountsLate])
def test_workers_change_nothing(kind, tmp_path):
    options = {"length": 700, "batch_size": 8, "shuffle_buffer": 16, "collate_fn": noisy_collate}
    found = []
    for workers, stop in (2, 41), (1, 87), (0, 100):
        loader = make(kind, num_workers=workers, **options)
        (checkpoints := tr.Checkpoints(tmp_path)).resume(loader=loader)
        found += run(loader, stop)
        checkpoints.save(stop, loader=loader)
    assert found == run(make(kind, **options), 100)


@pytest.mark.slow
def test_without_a_buffer_the_batches_are_those_of_torchs_workers():
    class Words(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            return ({"x": np.full(2, row), "name": str(row)} for row in range(info.id, 24, info.num_workers))

    assert repr(list(tr.DataLoader(Words(), 3, readers=2))) == repr(list(data.DataLoader(Words(), 3, num_workers=2)))


def test_drop_last_and_no_batch_size():
    assert list(map(len, make(drop_last=True))) == [4] * 11
    assert sorted(numbers([make(batch_size=None)])) == list(range(45))
    with pytest.raises(tr.UsageError, match="no batch"):
        run(make(length=3, drop_last=True), 1)


def test_draws_differ_by_epoch_reader_and_seed_and_leave_the_callers_generators():
    before = repr(rng.get_states()), torch.get_rng_state().tolist()
    loader = make()
    rows = torch.tensor([row for each in (loader, loader, make(seed=1)) for batch in epoch(each) for row in batch])
    epoch(make(collate_fn=noisy_collate))
    assert rows[:, 1:4].unique().numel() == 3 * 45 * 3
    assert (repr(rng.get_states()), torch.get_rng_state().tolist()) == before
    assert data.get_worker_info() is None


def test_a_stream_that_seeds_itself_keeps_its_own_sequence():
    class Split(data.IterableDataset):
        def __iter__(self):
            random.seed(7)
            return (row for row in range(99) if random.random() < 0.5)

    assert torch.cat([batch for batch in tr.DataLoader(Split(), 4) if random.random() >= 0]).tolist() == list(Split())


def test_the_buffer_is_shuffled_anew_in_each_epoch():
    loader = make(Rows, 48, shuffle_buffer=22)
    first, second = numbers(epoch(loader)), numbers(epoch(loader))
    assert sorted(first[:24]) == sorted(second[:24]) == list(range(24))
    assert len({str(first[:24]), str(second[:24]), str([number - 24 for number in first[24:]])}) == 3


def divide(index):
    info = data.get_worker_info()
    info.dataset.part = range(index, info.dataset.length, info.num_workers)


def test_a_stream_may_be_divided_by_worker_init_fn_and_hold_what_cannot_be_copied(tmp_path):
    class Part(Rows):
        def numbers(self):
            assert self.tokens is tokens
            return self.part

    stream, tokens = Part(), np.memmap(tmp_path / "tokens", mode="w+", shape=4)
    stream.lock, stream.tokens = threading.Lock(), tokens
    assert sorted(numbers(tr.DataLoader(stream, 4, readers=3, worker_init_fn=divide))) == list(range(45))


@pytest.mark.slow
def test_a_collate_fn_can_tell_that_it_is_in_a_worker():
    """The collators of transformers raise otherwise."""
    assert list(make(Rows, 4, num_workers=1, collate_fn=lambda _: data.get_worker_info().dataset.length)) == [4]


def test_a_chain_that_divides_itself_only_later_loses_no_row():
    chain = data.ChainDataset([Rows(5), DividedRows(20)])
    assert numbers(tr.DataLoader(chain, 4, readers=3)) == [*range(5), *range(20)]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shuffle_buffer", [0, 600])
def test_a_resume_with_a_state_reads_one_window_however_far_the_run_has_got(shuffle_buffer):
    options = {"length": 10**12, "batch_size": 50, "shuffle_buffer": shuffle_buffer}
    run(loader := make(**options), 401)
    Rows.reads = 0
    found = run(resumed_from(loader, make(**options)), 402)
    assert Rows.reads <= 600 + 3 * 8
    assert found == run(loader, 402)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "advice"), [(Rows, "Give it state_dict"), (CountsLate, "count each row before")])
def test_a_stream_that_is_read_again_shows_progress_and_says_what_would_be_fast(kind, advice, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    run(loader := make(kind), 9)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    with pytest.warns(tr.TorchrelayWarning, match=f"was read again.*{advice}"):
        run(resumed_from(loader, make(kind)), 10)
    assert "Resuming the stream" in sys.stderr.getvalue()


def test_later_loops_and_peeks_read_nothing_twice():
    expected, loader = run(make(Rows), 12), make(Rows)
    Rows.reads = 0
    next(iter(loader)).zero_()
    assert run(loader, 3) + run(loader, 7) + run(loader, 12) == expected
    assert Rows.reads == 45


def test_a_failed_read_is_not_the_end_of_the_epoch(monkeypatch):
    expected, loader = run(make(), 14), make()
    found = run(loader, 5)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Rows, "row", lambda *_: 1 / 0)
        run(loader, 14)
    assert found + run(loader, 14) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DividedRows, ResumableRows])
@pytest.mark.parametrize("stop", [1, 7, 12, None])
def test_other_rows_are_refused_before_the_first_batch(kind, stop):
    class Shifted(kind):
        def row(self, number):
            return super().row(number + 1)

    loader = make(kind, shuffle_buffer=8)
    run(loader, stop) if stop else epoch(loader)
    with pytest.raises(tr.MismatchError, match="Shifted does not give the rows that it gave"):
        next(resumed_from(loader, make(Shifted, shuffle_buffer=8)).steps(99))


def test_another_processors_rounding_is_not_refused():
    class Rounded(ResumableRows):
        def row(self, number):
            return super().row(number) * torch.tensor([1, 1 + 1e-7, 1, 1 - 1e-7, 1], dtype=torch.float64)

    run(loader := make(), 7)
    found, expected = (numbers(x for _, x in run(each, 12)) for each in (resumed_from(loader, make(Rounded)), loader))
    assert found == expected


def test_only_the_windows_in_use_are_in_memory():
    alive = weakref.WeakSet()

    class Row:
        def __init__(self):
            alive.add(self)

    class Endless(DividedRows):
        def row(self, number):
            return Row()

    loader = make(Endless, 10**9, batch_size=100, shuffle_buffer=600, readers=8, collate_fn=list)
    assert max(len(alive) for _ in loader.steps(60)) <= 2 * 600


@pytest.mark.slow
def test_workers_end_with_the_epoch_or_the_loader():
    before = multiprocessing.active_children()
    epoch(loader := make(num_workers=1))
    assert multiprocessing.active_children() == before
    run(loader, 14)
    del loader
    assert multiprocessing.active_children() == before


@pytest.mark.slow
def test_large_and_odd_tensors_come_through_a_spawned_worker():
    found = list(tr.DataLoader(Odd(), 1, shuffle_buffer=20, num_workers=1, multiprocessing_context="spawn", seed=0))
    torch.testing.assert_close(found, list(tr.DataLoader(Odd(), 1, shuffle_buffer=20, seed=0)), rtol=0, atol=0)


class Odd(data.IterableDataset):
    def __iter__(self):
        return ((torch.rand(2**17), torch.rand(2).bfloat16(), torch.zeros(0), True) for _ in range(20))


@pytest.mark.slow
def test_readers_that_do_not_suit_the_stream():
    class OnlyLogs(data.IterableDataset):
        def __iter__(self):
            self.name = f"worker {data.get_worker_info().id}"
            return iter(range(9))

    class Uncounted(DividedRows):
        num_shards = None

    with pytest.raises(tr.UsageError, match="Two readers of OnlyLogs gave the same rows"):
        list(tr.DataLoader(OnlyLogs(), 4, readers=2))
    with pytest.warns(tr.TorchrelayWarning, match="Pass readers="):
        assert numbers(make(Uncounted, num_workers=2)) == list(range(45))


def test_bad_arguments_and_states():
    for options, message in [
        ({"shuffle": True}, "pass shuffle_buffer="),
        ({"readers": 0}, "readers is 0"),
        ({"shuffle_buffer": -1}, "shuffle_buffer is -1"),
    ]:
        with pytest.raises(tr.UsageError, match=message):
            make(**options)
    with pytest.raises(tr.UsageError, match="are for streams"):
        tr.DataLoader(range(4), shuffle_buffer=2)
    run(loader := make(), 2)
    for name in "readers", "batch_size", "shuffle_buffer":
        with pytest.raises(tr.MismatchError, match=f"its {name} is 2, and was"):
            resumed_from(loader, make(**{name: 2}))
    with pytest.raises(tr.MismatchError, match="its readers is None, and was 3"):
        resumed_from(loader, tr.DataLoader(range(45), 4))
