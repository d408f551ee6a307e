"""Whatever `forward` keeps between calls ends as on one device, in any kind of Python object."""

import array
import collections
import copy
import dataclasses
import itertools
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Independent, Normal

import torchrelay as tr
from tests.parallel.models import Lambda, quiet, refused, repaired, state, step


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int = 0


def a_class():
    class Counted:
        value = 0

    return Counted


def a_function():
    def counted():
        pass

    counted.value = 0
    return counted


def add(holder, count):
    holder.value += count


def assign(value):
    return lambda self, x, y: setattr(self, "kept", value(self, x, y))


def value_of(kept):
    return kept.value


# What the module keeps, what forward does to it, and how to read it.
COUNTS_CALLS = {
    "a slot": (Slotted, lambda self, x, y: add(self.kept, 1), value_of),
    "a class's attribute": (a_class, lambda self, x, y: add(self.kept, 1), value_of),
    "a function's attribute": (a_function, lambda self, x, y: add(self.kept, 1), value_of),
    "a key": (dict, lambda self, x, y: self.kept.update({len(self.kept): True}), dict),
    "a queue": (lambda: [*range(9)], lambda self, x, y: self.kept.pop(), list),
    "an array of Python's": (lambda: array.array("i"), lambda self, x, y: self.kept.append(1), list),
    "a new set": (set, assign(lambda self, x, y: self.kept | {f"call {len(self.kept)}"}), set),
}
FOLLOWS_ROWS = {
    "a slot": (Slotted, lambda self, x, y: add(self.kept, len(x)), value_of),
    "a class's attribute": (a_class, lambda self, x, y: add(self.kept, int(y.sum())), value_of),
    "keys": (dict, lambda self, x, y: self.kept.update({int(y[-1]): True}), dict),
    "a queue": (lambda: [*range(99)], lambda self, x, y: [self.kept.pop() for _ in x], list),
    "a ring": (lambda: collections.deque(range(99)), lambda self, x, y: self.kept.rotate(len(x)), list),
    "what is left of a set": (lambda: {*range(99)}, lambda self, x, y: self.kept.discard(int(y[-1])), set),
    "a new set": (set, assign(lambda self, x, y: self.kept | {*y.tolist()}), set),
    "new keys": (dict, assign(lambda self, x, y: {int(y[-1]): True}), dict),
    "a new deque": (list, assign(lambda self, x, y: collections.deque(y.tolist())), list),
    "a shape": (tuple, assign(lambda self, x, y: x.shape), tuple),
    "a new slot": (Slotted, assign(lambda self, x, y: Slotted(int(y.sum()))), value_of),
    "a nested record": (
        list,
        assign(lambda self, x, y: Independent(Normal(x.detach(), 1.0), 1)),
        lambda kept: kept.mean.tolist(),
    ),
    "a record's array": (
        lambda: types.SimpleNamespace(seen=np.zeros(99)),
        lambda self, x, y: self.kept.seen.put(y.tolist(), 1),
        lambda kept: kept.seen.tolist(),
    ),
}


def kept_after_three_calls(make, change, read, options=None):
    torch.manual_seed(0)
    model = Lambda(lambda self, x, y: (change(self, x, y), self.net(x))[1], net=nn.Linear(4, 2), kept=make())
    if options:
        tr.parallelize(model, **options)
    for call in range(3):
        model(torch.randn(8, 4), torch.arange(8) + 8 * call).sum().backward()
    return read(model.kept)


@pytest.mark.parametrize("name", COUNTS_CALLS)
def test_state_that_counts_calls_moves_once_a_call(name, setup):
    with quiet():
        assert kept_after_three_calls(*COUNTS_CALLS[name], setup) == kept_after_three_calls(*COUNTS_CALLS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLLOWS_ROWS)
def test_state_that_follows_the_rows_sees_them_all(name, setup):
    with warnings.catch_warnings(action="ignore", category=tr.TorchrelayWarning):
        assert kept_after_three_calls(*FOLLOWS_ROWS[name], setup) == kept_after_three_calls(*FOLLOWS_ROWS[name])


ITERATORS = [itertools.count, lambda: itertools.cycle([1, 2]), lambda: iter(range(99)), lambda: (n for n in range(99))]


@pytest.mark.parametrize("make", ITERATORS)
def test_an_iterator_cannot_be_put_back(make):
    setup = {"devices": 1, "micro_batch_size": 4}

    def build():
        return nn.Sequential(nn.Linear(4, 2), Lambda(lambda self, x: x + next(self.steps), steps=make()))

    with refused("whole_batch="):
        tr.parallelize(build(), **setup)(torch.randn(8, 4))
    named, plain = tr.parallelize(build(), whole_batch=["1"], **setup), build()
    for model in (named, plain) * 3:
        model(torch.randn(8, 4))
    assert next(named[1].steps) == next(plain[1].steps)


def test_nor_can_a_sparse_tensor(setup):
    model = Lambda(lambda self, x: x * self.table.mul_(2).sum(), table=torch.eye(2).to_sparse())
    with refused("writes to a sparse or subclassed tensor"):
        tr.parallelize(model, **setup)(torch.randn(8, 4))


def test_a_hook_that_counts_backward_passes(setup):
    model, passes = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), []
    model[1].register_full_backward_hook(lambda *_: passes.append(1))
    with warnings.catch_warnings(action="ignore", category=tr.TorchrelayWarning):
        tr.parallelize(model, **setup)
        for _ in range(3):
            model(torch.randn(8, 4)).sum().backward()
    assert passes == [1] * 3


LOG = []
CALLBACKS = {
    "a method": lambda log: log.append,
    "a closure": lambda log: lambda value: log.append(value),
    "a function with a global": lambda log: lambda value: LOG.append(value),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback_sees_the_whole_batch_once(name, setup):
    LOG.clear()
    model = tr.parallelize(Lambda(lambda self, x, report: (report(len(x)), x)[1]), **setup)
    with repaired():
        model(torch.randn(8, 4), CALLBACKS[name](LOG))
    assert LOG == [8]


@pytest.mark.parametrize("alias", [lambda x: x.data, torch.Tensor.numpy])
def test_a_write_to_an_argument_that_leaves_no_mark(alias, setup):
    x = torch.ones(8, 4)
    with repaired():
        tr.parallelize(Lambda(lambda self, x: (alias(x).__imul__(2), x + 1)[1]), **setup)(x)
    assert x.eq(2).all()


def test_an_attribute_of_an_argument(setup):
    x = torch.ones(8, 4)
    x.scale = 3
    with repaired():
        assert tr.parallelize(Lambda(lambda self, x: x * getattr(x, "scale", 1)), **setup)(x).eq(3).all()


def test_a_tensor_that_is_returned_twice_stays_one(setup):
    first, second = tr.parallelize(Lambda(lambda self, x: [x + 1] * 2), **setup)(torch.randn(8, 4))
    assert first is second


def test_cached_parametrizations(setup):
    def run(options):
        torch.manual_seed(0)
        model, x = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), torch.randn(8, 4)
        with nn.utils.parametrize.cached():
            (tr.parallelize(model, **options) if options else model)(model(x)).sum().backward()
        return state(model)

    torch.testing.assert_close(run(setup), run(None))


def test_numpys_draws_around_a_batch_norm_have_the_same_bits_on_any_count():
    def forward(self, x):
        return self.norm(x + torch.tensor(np.random.randn(len(x), 1))) + torch.tensor(np.random.randn(len(x), 1))

    found = []
    for devices in 1, 2:
        torch.manual_seed(0), np.random.seed(0)
        model = Lambda(forward, norm=nn.BatchNorm1d(4))
        with quiet():
            found.append(tr.parallelize(model, devices, micro_batch_size=3, recompute=False)(torch.randn(6, 4)))
    assert torch.equal(*found)


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_the_scripts_numpy_generator_is_left_alone(kind, setup):
    before, expected = np.random.get_bit_generator(), np.random.RandomState(kind(1)).randn(3)
    np.random.set_bit_generator(own := kind(1))
    try:
        found = [np.random.randn()]  # It keeps the second of a pair.
        tr.parallelize(nn.BatchNorm1d(4), recompute=False, **setup)(torch.randn(8, 4)).sum().backward()
        assert [*found, *np.random.randn(2)] == list(expected) and np.random.get_bit_generator() is own
    finally:
        np.random.set_bit_generator(before)


@pytest.mark.parametrize("check", ["auto", False])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_a_norm_that_is_parallelized_by_itself(kind, check, setup):
    plain, batches = kind(4, affine=True, track_running_stats=True), torch.randn(3, 8, 4, 5)
    model = tr.parallelize(copy.deepcopy(plain), check=check, recompute=False, **setup)
    with quiet():
        torch.testing.assert_close(*([step(each, x) for x in batches] for each in (model, plain)))
