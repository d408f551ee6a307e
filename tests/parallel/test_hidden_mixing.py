"""Mixing that a first look at the outputs would miss: it is switched on later, or happens in backward."""

import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchrelay as tr
from tests.parallel.models import Lambda, quiet, state

pytestmark = pytest.mark.slow


def train(forward, options=None, *, prepare=lambda model, step: None, scale=1.0):
    torch.manual_seed(0)
    model = Lambda(forward, first=nn.Linear(4, 4), last=nn.Linear(4, 3), config=types.SimpleNamespace(mix=0, step=0))
    model.register_buffer("mix", torch.zeros(()))
    batches, results = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(6)], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3 / scale)
    if options:
        tr.parallelize(model, **options)
    for step, batch in enumerate(batches):
        prepare(model, step), optimizer.zero_grad()
        output = model(*batch)
        (scale * (output.sin().mean() if output.dim() else output)).backward()
        optimizer.step()
        results.append((output.detach(), state(model)))
    return results


def check(forward, options, **rest):
    with warnings.catch_warnings(action="ignore", category=tr.TorchrelayWarning):
        torch.testing.assert_close(train(forward, options, **rest), train(forward, **rest))


def gated(self, x, y):
    h = self.first(x)
    return self.last(h + (self.mix + self.config.mix) * h.mean(0))


SCHEDULES = {
    "a buffer": lambda model, step: model.mix.fill_(step > 3),
    "a buffer's data": lambda model, step: model.mix.data.fill_(step > 3),
    "a config that changes at every step": lambda model, step: vars(model.config).update(mix=int(step > 3), step=step),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_weight_that_leaves_zero(name, setup):
    check(gated, setup, prepare=SCHEDULES[name])


def test_a_term_that_forward_itself_warms_up(setup):
    def forward(self, x, y):
        self.mix += 1
        h = self.first(x)
        return F.cross_entropy(self.last(h), y) + (self.mix > 3) * F.cross_entropy(h @ h.T, torch.arange(len(h)))

    check(forward, setup)


def test_a_hook_that_is_replaced_at_every_step(setup):
    def halve(layer, args, output):
        return output / 2

    def normalise(layer, args, output):
        return output / output.detach().std()

    def prepare(model, step):
        model.first._forward_hooks.clear()
        model.first.register_forward_hook(normalise if step == 5 else halve)

    check(lambda self, x, y: self.last(self.first(x)), setup, prepare=prepare)


def test_a_layer_that_starts_at_zero(setup):
    def prepare(model, step):
        for parameter in model.first.parameters() if step == 0 else ():
            nn.init.zeros_(parameter)

    check(lambda self, x, y: self.last(self.first(x) * (1 + self.first(x).mean(0))), setup, prepare=prepare)


def clipped(tensor, limit):
    tensor.register_hook(lambda gradient: gradient.clamp(-limit, limit))
    return tensor


@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize(("limit", "scale"), [(0.01, 0.25), (100, 1e5)])
def test_clipped_gradients_wait_for_the_scale_of_the_loss(limit, scale, size):
    def forward(self, x, y):
        return F.cross_entropy(self.last(clipped(self.first(x), limit)), y)

    with quiet():
        found = train(forward, {"devices": 1, "micro_batch_size": size}, scale=scale)
    torch.testing.assert_close(found, train(forward, scale=scale))


def test_a_forward_that_goes_backward(setup):
    def forward(self, x, y):
        F.cross_entropy(self.first(x), y, reduction="sum").backward()
        return self.last(self.first(x))

    check(forward, setup)


def test_a_forward_that_seeds_the_generator(setup):
    def forward(self, x, y):
        torch.manual_seed(1)
        return self.last(self.first(x) + torch.randn(x.shape))

    check(forward, setup)


def test_a_text_that_follows_the_rows(setup):
    with warnings.catch_warnings(action="ignore", category=tr.TorchrelayWarning):
        assert tr.parallelize(Lambda(lambda self, x: (x, f"{len(x)} rows")), **setup)(torch.randn(8, 4))[1] == "8 rows"


def outputs(forward, calls, options=None):
    """`calls` makes the arguments of each call."""
    torch.manual_seed(0)
    model = Lambda(forward)
    with warnings.catch_warnings(action="ignore", category=tr.TorchrelayWarning):
        return [(tr.parallelize(model, **options) if options and not i else model)(*a) for i, a in enumerate(calls())]


class Settings:
    def __init__(self, mix):
        self.mix = mix


def centred(x):
    return x - x.mean(0)


GATE = 0.0, 0.0, 0.0, 1.0
# forward, and its other arguments in each call. Only the last call mixes.
ARGUMENTS = {
    "a tensor": (lambda self, x, w: x + w * x.mean(0), [(torch.tensor(w),) for w in GATE]),
    "NumPy's number": (lambda self, x, w: x + w * x.mean(0), [(np.float32(w),) for w in GATE]),
    "an attribute": (lambda self, x, s: x + s.mix * x.mean(0), [(Settings(w),) for w in GATE]),
    "an item": (lambda self, x, w: x + w[1] * x.mean(0), [([1, w],) for w in GATE]),
    "a function": (lambda self, x, f: f(x), [(f,) for f in (torch.tanh, torch.tanh, torch.relu, centred)]),
    "a text": (lambda self, x, mode: centred(x) if mode == "f" else x, [(mode,) for mode in "abcdef"]),
    "a dimension": (lambda self, x, dim: x.softmax(dim), [(dim,) for dim in (1, -1, 1, -1, 1, -2)]),
    "two flags at once": (lambda self, x, a, b: x + a * b * x.mean(0), [(0, 0), (1, 0), (0, 1)] * 4 + [(1, 1)]),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument_that_switches_mixing_on(name, setup):
    forward, others = ARGUMENTS[name]

    def calls():
        return [(torch.randn(8, 4), *each) for each in others]

    torch.testing.assert_close(outputs(forward, calls, setup), outputs(forward, calls))


@pytest.mark.parametrize("last", [torch.randn, lambda *shape: torch.randint(9, shape)])
def test_real_rows_after_dummies(last, setup):
    def calls():
        return [(torch.ones(8, 4),)] * 5 + [(last(8, 4),)]

    def forward(self, x):
        return x / x.max()

    torch.testing.assert_close(outputs(forward, calls, setup), outputs(forward, calls))
