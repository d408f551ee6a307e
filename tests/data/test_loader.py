import copy
import itertools
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

import torchrelay as tr
from tests.data import datasets
from tests.data.datasets import Augmented
from torchrelay._torch import rng
from torchrelay.data.fetching import Fetcher, Task

ORDERS = {
    "sequential": lambda: {"batch_size": 4},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "drop_last": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "collate_fn": lambda: {"batch_size": 4, "shuffle": True, "collate_fn": datasets.noisy_collate},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler(torch.arange(22.0), 18)},
    "own generator": lambda: {
        "batch_size": 4,
        "sampler": data.RandomSampler(range(22), replacement=True, generator=torch.Generator()),
    },
    "set_epoch": lambda: {"batch_size": 4, "sampler": data.DistributedSampler(range(22), 1, 0)},
    "buckets": lambda: {"batch_sampler": datasets.Buckets()},
    "in place": lambda: {"batch_size": 4, "sampler": datasets.ShuffledInPlace()},
    "counter": lambda: {"batch_size": 4, "sampler": datasets.CountsItsEpochs()},
    "held": lambda: {"batch_size": 4, "sampler": datasets.HoldsAGenerator()},
    "endless": lambda: {"batch_size": 4, "sampler": datasets.Endless()},
}


def make(order="shuffled", seed=0, **options):
    return tr.DataLoader(Augmented(), seed=seed, **ORDERS[order](), **options)


def run(loader, steps):
    return [(step, batch.tolist()) for step, batch in loader.steps(steps)]


def epoch(loader):
    return [batch.tolist() for batch in loader]


def resumed_from(loader, fresh):
    fresh.load_state_dict(pickle.loads(pickle.dumps(loader.state_dict())))
    return fresh


@pytest.mark.parametrize("order", ORDERS)
def test_a_resume_after_every_step_is_the_unbroken_run(order):
    expected, loader = run(make(order), 25), make(order)
    for step in range(1, 25, 1 if order == "shuffled" else 5):
        run(loader, step)
        loader = resumed_from(loader, make(order, seed=None))
        assert run(loader, step + 1) == [expected[step]]


@pytest.mark.parametrize("order", [order for order in ORDERS if order != "endless"])
def test_a_resume_between_epochs(order):
    unbroken, loader = make(order), make(order)
    for _ in range(3):
        assert epoch(loader) == epoch(unbroken)
        loader = resumed_from(loader, make(order, seed=1))


@pytest.mark.parametrize("order", ORDERS)
def test_steps_goes_on_from_where_it_stopped(order):
    loader = make(order)
    assert run(loader, 3) + run(loader, 3) + run(loader, 8) + run(loader, 14) == run(make(order), 14)


@pytest.mark.parametrize("start", [63, 64, 65, 140])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"sampler": range(300)}, {"batch_size": None}], ids=str)
@pytest.mark.slow
def test_a_resume_deep_in_an_epoch(start, options):
    loader, fresh = (tr.DataLoader(range(300), **{"batch_size": 2, "collate_fn": draw, **options}) for _ in range(2))
    list(loader.steps(start))
    assert list(resumed_from(loader, fresh).steps(155)) == list(loader.steps(155))


def draw(samples):
    return samples, random.random()


def test_a_lazy_sampler_keeps_its_stream_however_the_caller_draws():
    first, second = (tr.DataLoader(range(600), batch_sampler=datasets.Buckets(600), seed=0) for _ in range(2))
    batches = [batch.tolist() for batch in first if random.random() + torch.rand(()) >= 0]
    assert batches == epoch(second)
    assert list(map(len, batches[:64])) != list(map(len, batches[64:128]))


def test_a_resume_reads_no_skipped_sample():
    loader = tr.DataLoader(Augmented(10**12), batch_size=4)
    loader.load_state_dict(loader.state_dict() | {"batch": 10**11, "step": 10**11})
    assert next(loader.steps(10**12))[0] == 10**11 + 1
    assert loader.dataset.reads == [4 * 10**11 + row for row in range(4)]


def test_a_stop_at_the_last_batch_leaves_the_end_of_the_epoch_to_come():
    loader = make()
    run(loader, len(loader))
    fresh = resumed_from(loader, make())
    assert (fresh.epoch, epoch(fresh), fresh.epoch) == (0, [], 1)
    assert epoch(fresh) == epoch(loader)


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": 4, "drop_last": True}, {"batch_size": None}])
def test_batches_are_torchs(options):
    samples = [{"x": np.full(2, index), "name": str(index)} for index in range(10)]
    ours, theirs = tr.DataLoader(samples, **options), data.DataLoader(samples, **options)
    assert isinstance(ours, data.DataLoader)
    assert (len(ours), repr(list(ours))) == (len(theirs), repr(list(theirs)))


def test_epochs_seeds_samples_and_generators_all_differ():
    loader = make()
    epochs = [torch.cat(list(each)) for each in (loader, loader, make(seed=1))]
    assert all(sorted(rows[:, 0].tolist()) == list(range(22)) for rows in epochs)
    assert len({tuple(rows[:, 0].tolist()) for rows in epochs}) == 3
    assert torch.cat(epochs)[:, 1:].unique().numel() == 3 * 22 * 3


def test_neighbouring_samples_draw_independently():
    draws = torch.cat(list(tr.DataLoader(Augmented(2000), batch_size=500, seed=0)))[:, 1:]
    correlations = torch.corrcoef(torch.cat([draws[1:], draws[:-1]], 1).T) - torch.eye(6)
    assert correlations.abs().max() < 0.08


class Rare(Augmented):
    """Draws from a generator for the first time long after the first samples."""

    def __getitem__(self, index):
        return torch.tensor([random.random() if index % 25 == 24 else 0, np.random.randn() if index > 40 else 0])


class Noisy(Augmented):
    """Some samples draw hundreds of numbers."""

    def __getitem__(self, index):
        count = 400 if index % 25 == 24 else 1
        return torch.tensor([np.random.rand(count)[-1], [random.random() for _ in range(count)][-1]])


class ReadsMany(Augmented):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Transformed(Augmented):
    def __init__(self, length):
        super().__init__(length)
        self.transforms = [{"rng": np.random.default_rng()}, random.Random().random]

    def __getitem__(self, index):
        return torch.tensor([self.transforms[0]["rng"].random(), self.transforms[1]()])


@pytest.mark.parametrize(
    "kind", [Augmented, Rare, Noisy, ReadsMany, Transformed, lambda n: data.Subset(Rare(n), range(n))]
)
def test_a_sample_depends_only_on_its_place(kind):
    one_by_one = torch.cat([Fetcher(kind(60), torch.stack, True)[Task("0 0", at, [at])] for at in range(60)])
    for batch_size in (7, 60):
        assert torch.equal(torch.cat(list(tr.DataLoader(kind(60), batch_size, seed=0))), one_by_one)
    rows = [3, 24, 49, 50]
    assert torch.equal(Fetcher(kind(60), torch.stack, True).fetch(Task("0 0", 0, range(60)), rows), one_by_one[rows])


def test_getitems_is_given_whole_batches():
    class Table(Augmented):
        def __getitems__(self, indices):
            self.reads.append(indices)
            return torch.tensor(indices) + torch.rand(len(indices))

    loader, again = (tr.DataLoader(Table(5), 3, collate_fn=torch.clone, seed=0) for _ in range(2))
    assert epoch(loader) == epoch(again)
    assert loader.dataset.reads == [[0, 1, 2], [0, 1, 2], [3, 4], [3, 4]]  # A run's first samples are read twice.


def test_long_streams_have_nothing_in_common():
    class Long(Augmented):
        def __getitem__(self, index):
            return np.concatenate([np.random.rand(700), [random.random() for _ in range(700)]])

    assert torch.cat(list(tr.DataLoader(Long(40), 20, seed=0))).unique().numel() == 40 * 1400


RELEASED = json.loads(Path(__file__).with_name("positions-0.2.0.json").read_text())


@pytest.mark.parametrize("order", RELEASED)
def test_a_position_that_0_2_0_saved_goes_on_in_its_order(order):
    loader = make(order, seed=None)
    loader.load_state_dict(RELEASED[order]["state"])
    assert [batch.reshape(-1, 4)[:, 0].tolist() for _, batch in loader.steps(20)] == RELEASED[order]["batches"]


@pytest.mark.parametrize(("order", "workers", "normals"), [("collate_fn", 0, 1), ("buckets", 0, 2), ("buckets", 1, 1)])
def test_the_callers_generators_stay(order, workers, normals):
    np.random.seed(0), random.seed(0)
    for _ in range(normals):  # After an odd count, each keeps a number for the next call.
        np.random.randn(), random.gauss(0, 1)
    before = repr(rng.get_states()), torch.get_rng_state().tolist()
    run(make(order, num_workers=workers), 8)
    assert (repr(rng.get_states()), torch.get_rng_state().tolist()) == before


def test_no_seed_draws_one_from_torch():
    seeds = [tr.DataLoader([0]).seed for seed in (0, 0, 1) if torch.manual_seed(seed)]
    assert seeds[0] == seeds[1] != seeds[2]
    assert tr.DataLoader([0], generator=torch.Generator().manual_seed(0)).seed == seeds[0]


@pytest.mark.parametrize("order", ["shuffled", "counter", "endless"])
def test_epochs_cut_short_by_a_break_with_a_save_after_each(order):
    def short_epoch(loader):
        return [batch.tolist() for batch in itertools.islice(loader, 3)]

    unbroken, loader = make(order), make(order)
    for number in range(3):
        assert loader.epoch == unbroken.epoch == number
        next(iter(loader))
        assert short_epoch(loader) == short_epoch(unbroken)
        loader = resumed_from(loader, make(order))
    assert run(loader, 14) == run(unbroken, 14)


@pytest.mark.parametrize("order", ["shuffled", "in place", "buckets"])
@pytest.mark.parametrize("stop", [0, 2, 13])
def test_peeks_move_nothing(order, stop):
    run(saved := make(order), stop)
    plain, loader, stepped = (resumed_from(saved, make(order)) for _ in range(3))
    expected = epoch(plain) + epoch(plain)
    assert next(iter(loader)).tolist() == expected[0]
    kept = iter(loader)
    assert next(kept).tolist() == expected[0]
    assert epoch(loader) + epoch(loader) == expected
    assert loader.state_dict() == plain.state_dict()
    next(iter(stepped))
    assert run(stepped, 16) == run(saved, 16)


def test_a_peek_inside_a_loop_leaves_the_position_to_that_loop():
    loader, expected = make(), run(make(), 9)
    for step, batch in enumerate(loader, 1):
        next(iter(loader))
        assert (loader.step, batch.tolist()) == expected[step - 1]
        assert run(resumed_from(loader, make()), 9) == expected[step:]


def test_a_peek_with_no_batch_left_says_why():
    run(saved := make(), len(saved))
    with pytest.raises(StopIteration, match="Peek before the resume"):
        next(iter(resumed_from(saved, make())))


def test_a_script_that_only_peeks_gets_new_batches():
    loader = make()
    assert len({str(next(iter(loader))) for _ in range(10)}) == 7
    assert next(iter(resumed_from(loader, make()))).tolist() == next(iter(loader)).tolist()


def test_steps_follows_a_state_that_is_loaded_inside_it():
    loader, found = make(), []
    for step, batch in loader.steps(5):
        found.append((step, batch.tolist()))
        if len(found) == 2:
            state = loader.state_dict()
        if len(found) == 4:
            loader.load_state_dict(state)
    assert found[:2] + found[4:] == run(make(), 5)


@pytest.mark.parametrize("order", ["shuffled", "weighted", "in place"])
@pytest.mark.parametrize("size", [3, 7])
def test_another_batch_size_goes_on_with_the_same_samples(order, size):
    def resized():
        return tr.DataLoader(Augmented(), **ORDERS[order]() | {"batch_size": size})

    run(loader := make(order), 8)
    same, other = resumed_from(loader, make(order)), resumed_from(resumed_from(loader, resized()), resized())
    for _ in range(2):
        assert torch.equal(torch.cat(list(other)), torch.cat(list(same)))


@pytest.mark.parametrize("at_the_last_batch", [False, True])
def test_a_data_set_may_grow_between_epochs(at_the_last_batch):
    loader = make()
    run(loader, 6) if at_the_last_batch else epoch(loader)
    grown, fresh = (tr.DataLoader(Augmented(30), 4, shuffle=True, seed=0) for _ in range(2))
    fresh.set_epoch(1)
    assert [batch for _, batch in run(resumed_from(loader, grown), 14)] == epoch(fresh)


@pytest.mark.parametrize("batched", [False, True])
def test_an_order_that_differs_only_late_is_refused(batched):
    def build(keys):
        batches = [keys[at : at + 4] for at in range(0, 400, 4)]
        return tr.DataLoader(
            range(400), **{"batch_sampler": batches} if batched else {"batch_size": 4, "sampler": keys}
        )

    run(loader := build(list(range(400))), 80)
    assert run(resumed_from(loader, build(list(range(400)))), 81) == [(81, [320, 321, 322, 323])]
    with pytest.raises(tr.MismatchError, match="does not give the order"):
        run(resumed_from(loader, build([*range(256), *range(399, 255, -1)])), 81)


def test_the_ranks_of_a_distributed_sampler_are_not_augmented_alike():
    samplers = [data.DistributedSampler(range(22), 2, rank) for rank in range(2)]
    rows = torch.cat([batch for each in samplers for batch in tr.DataLoader(Augmented(), 4, sampler=each, seed=0)])
    assert rows[:, 1:].unique().numel() == 22 * 3


def test_two_loops_at_once_are_two_epochs():
    loader, other = make(), make()
    pairs = [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)]
    assert pairs == list(zip(epoch(other), epoch(other), strict=True))
    assert loader.epoch == 2


def test_set_epoch():
    loader, other = make(), make()
    epochs = [epoch(other) for _ in range(3)]
    loader.set_epoch(2)
    assert [batch.tolist() for batch in itertools.islice(loader, 2)] == epochs[2][:2]
    fresh = resumed_from(loader, make())
    for each, expected in ((fresh, epochs[2][2:]), (loader, epochs[2])):
        each.set_epoch(2)
        assert epoch(each) == expected


def test_a_copy_stands_where_the_loader_does():
    loader = make()
    run(loader, 2)
    assert run(copy.deepcopy(loader), 9) == run(loader, 9)


def test_a_failed_batch_is_not_counted():
    loader = make("sequential")
    run(loader, 2)
    reads, loader.dataset.reads = loader.dataset.reads, None
    with pytest.raises(AttributeError):
        run(loader, 4)
    loader.dataset.reads = reads
    assert run(loader, 8) == run(make("sequential"), 8)[2:]


def test_through_a_checkpoint(tmp_path):
    loader, fresh = make(seed=None), make(seed=None)
    run(loader, 8)
    tr.save(tmp_path / "state.safetensors", loader=loader)
    tr.load(tmp_path / "state.safetensors", loader=fresh)
    assert run(fresh, 14) == run(loader, 14)


def test_what_cannot_be_resumed_is_refused():
    with pytest.raises(tr.UsageError, match="A generator is not a data set"):
        tr.DataLoader(row for row in range(3))
    with pytest.raises(tr.UsageError, match="in_order"):
        make(in_order=False)
    with pytest.raises(tr.UsageError, match=r"seed is 0\.5"):
        make(seed=0.5)
    with pytest.raises(tr.UsageError, match="no batch"):
        run(tr.DataLoader(range(3), 4, drop_last=True), 1)
    run(begun := make(), 2)
    for saved, length in ((begun, 23), (make(), 21)):
        with pytest.raises(tr.MismatchError, match=f"dataset_length is {length}, and was 22"):
            resumed_from(saved, tr.DataLoader(Augmented(length), 4))
    with pytest.raises(tr.MismatchError, match="batch_size is None, and was 4"):
        resumed_from(make(), make("buckets"))
    with pytest.raises(tr.MismatchError, match="not the state of"):
        make().load_state_dict({"_num_yielded": 3})


def test_another_order_is_refused_until_a_new_epoch_is_chosen():
    loader = make("weighted")
    run(loader, 7)
    fresh = resumed_from(loader, make("shuffled"))
    with pytest.raises(tr.MismatchError, match=r"RandomSampler does not give the order .* loader.set_epoch\(2\)"):
        run(fresh, 8)
    fresh.set_epoch(2)
    assert len(run(fresh, 8)) == 1
