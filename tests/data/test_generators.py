"""Wherever a data set keeps its generator, the loader seeds it for each sample, or refuses the data set."""

import functools
import os
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils import data

import torchrelay as tr
from tests.data.datasets import Drawn
from tests.data.test_loader import resumed_from
from torchrelay.data import generators

RNG = None
helpers = types.ModuleType("helpers")
PLACES = {}


def place(make):
    """`make` returns a function that draws, as a restarted script would make it."""
    PLACES[make.__name__] = make


def helper():
    return RNG.random()


@place
def a_global():
    global RNG
    RNG = np.random.default_rng(0)
    return lambda: sum(helper() for _ in range(1))


@place
def a_global_made_on_first_use():
    def draw():
        global RNG
        RNG = RNG or random.Random()
        return RNG.random()

    globals()["RNG"] = None
    return draw


@place
def another_modules_global():
    helpers.generator = torch.Generator()
    return lambda: torch.rand((), generator=helpers.generator).item()


@place
def a_closure():
    rng = np.random.RandomState(0)
    return lambda: rng.random()


@place
def a_default_argument():
    default = random.Random(0)
    return lambda rng=default: rng.random()


@place
def a_base_class_attribute():
    class Base:
        rng = np.random.default_rng(0)

    class Jitter(Base):
        @classmethod
        def draw(cls):
            return cls.rng.random()

    return Jitter.draw


@place
def a_slot_filled_on_first_use():
    class Jitter:
        __slots__ = ("rng",)

        def __call__(self):
            if not hasattr(self, "rng"):
                self.rng = np.random.default_rng()
            return self.rng.random()

    return Jitter()


@place
def a_cached_property():
    class Jitter:
        rng = functools.cached_property(lambda self: np.random.default_rng())

        def __call__(self):
            return self.rng.random()

    return Jitter()


@place
def replaced_in_each_process():
    held = types.SimpleNamespace(process=0, rng=random.Random(0))

    def draw():
        if held.process != os.getpid():
            held.process, held.rng = os.getpid(), random.Random()
        return held.rng.random()

    return draw


@place
def a_thread_local():
    local = threading.local()
    return lambda: vars(local).setdefault("rng", random.Random(0)).random()


@place
def a_long_list():
    transforms = [(random.Random(seed).random, 1.0) for seed in range(70)]
    return lambda: transforms[-1][0]()


def draws(loader, steps):
    return [value for _, batch in loader.steps(steps) for value in batch.tolist()]


def assert_is_seeded(make, **options):
    whole = draws(tr.DataLoader(make(), 8, seed=0), 6)
    assert len(set(whole)) == len(whole)
    draws(first := tr.DataLoader(make(), 8, seed=0), 1)
    assert draws(resumed_from(first, tr.DataLoader(make(), 8, **options)), 6) == whole[8:]


@pytest.mark.slow
@pytest.mark.parametrize("name", PLACES)
def test_a_data_sets_generator_is_seeded(name):
    assert_is_seeded(lambda: Drawn(PLACES[name]()))


@pytest.mark.slow
@pytest.mark.parametrize("name", PLACES)
def test_a_collate_fns_generator_is_seeded(name):
    def build():
        draw = PLACES[name]()
        return tr.DataLoader(range(4), 2, seed=0, collate_fn=lambda _: torch.tensor([draw()]))

    whole = draws(build(), 4)
    draws(first := build(), 1)
    assert len(set(whole)) == 4 and draws(resumed_from(first, build()), 4) == whole[1:]


def test_a_samplers_global_generator_is_seeded_and_left_to_the_script():
    class Sampler:
        def __iter__(self):
            return iter(RNG.permutation(8).tolist())

    PLACES["a_global"]()
    loader, fresh = (tr.DataLoader(range(8), 4, sampler=Sampler(), seed=0) for _ in range(2))
    draws(loader, 3)
    assert RNG.random() == np.random.default_rng(0).random()
    assert draws(resumed_from(loader, fresh), 7) == draws(loader, 7)


@pytest.mark.slow
def test_every_member_of_a_long_concatenation_is_seeded():
    def make():
        members = [Drawn(PLACES["a_cached_property" if index % 2 else "a_closure"](), 1) for index in range(100)]
        return data.Subset(data.ConcatDataset(members), range(99, 79, -1))

    assert_is_seeded(make, num_workers=1)


def test_a_data_set_that_seeds_a_generator_for_each_sample_keeps_its_draws():
    class OwnSeeds(data.Dataset):
        reads = 0

        def __getitem__(self, index):
            self.reads, self.rng = self.reads + 1, random.Random(index)
            return self.rng.random()

    loader = tr.DataLoader(OwnSeeds(), 50, sampler=range(200))
    assert draws(loader, 4) == [random.Random(index).random() for index in range(200)]
    assert loader.dataset.reads < 220


def test_a_data_set_that_counts_and_logs_is_searched_once(monkeypatch):
    class Logged(data.Dataset):
        def __init__(self):
            self.log, self.last = [], None

        def __getitem__(self, index):
            self.log.append(index)
            self.last = torch.ones(1) if index % 3 else None
            return index

    searches, search = [], generators.Search
    monkeypatch.setattr(generators, "Search", lambda owner: searches.append(owner) or search(owner))
    list(tr.DataLoader(Logged(), 2, sampler=range(100)))
    assert len(searches) == 1


def unseeded():
    return np.random.default_rng().random()


@pytest.mark.parametrize(
    "draw", [unseeded, iter(range(99)).__next__, lambda: {"image": torch.full((3, 99, 99), 9 + unseeded() / 10)}]
)
def test_samples_that_cannot_be_repeated_are_refused_at_the_start(draw):
    with pytest.raises(tr.UsageError, match="Drawn gave two different samples"):
        next(iter(tr.DataLoader(Drawn(draw), 4)))


def test_a_collate_fn_that_cannot_be_repeated_is_refused_and_one_that_changes_its_samples_is_not():
    with pytest.raises(tr.UsageError, match="collate_fn gave two different batches"):
        next(iter(tr.DataLoader(range(4), 4, collate_fn=lambda _: os.urandom(8))))
    assert list(tr.DataLoader([{"y": 1}, {"y": 2}], 2, collate_fn=lambda rows: [x.pop("y") for x in rows])) == [[1, 2]]
