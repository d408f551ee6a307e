import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

import torchrelay as tr
from tests.parallel.models import Lambda, mlp, normed, observer, repaired, state, step


def centre():
    return Lambda(lambda self, x: x - x.mean(0))


@functools.cache
def projection(width):
    return torch.randn(width, width, generator=torch.Generator().manual_seed(0))


def test_a_cached_random_matrix_is_not_held_still():
    model = tr.parallelize(Lambda(lambda self, x: x @ projection(x.shape[1])), 2)
    assert tr.verify(model, torch.randn(4, 6)).ok
    assert torch.equal(model(torch.eye(6)), projection.__wrapped__(6))


def test_names_the_layer_that_mixes_samples():
    report = tr.verify(tr.parallelize(nn.Sequential(mlp(), nn.Sequential(centre(), nn.Tanh())), 2), torch.randn(6, 4))
    assert (report.ok, report.layer) == (False, "1.0")
    assert "first in layer '1.0' (Lambda)" in str(report)


def test_names_the_parent_that_mixes_between_its_children():
    block = Lambda(lambda self, x: self.b((y := self.a(x)) - y.mean(0)), a=mlp(), b=mlp(3, 3))
    assert tr.verify(tr.parallelize(nn.Sequential(nn.Tanh(), block), 3), torch.randn(6, 4)).layer == "1"
    assert tr.verify(tr.parallelize(block, 2), torch.randn(6, 4)).layer == ""


def test_parallelizing_the_children_is_the_remedy():
    model = nn.Sequential(tr.parallelize(normed(), 2), centre(), tr.parallelize(mlp(3, 3), 2))
    assert tr.verify(model, torch.randn(6, 4)).ok
    model[2].append(centre())
    assert tr.verify(model, torch.randn(6, 4)).layer == "2.3"


def test_a_wrong_combine_rule():
    model = tr.parallelize(Lambda(lambda self, x: self.net(x).square().mean(), net=mlp()), 2, combine="sum")
    assert tr.verify(model, torch.randn(6, 4)).layer == ""


def test_a_difference_in_the_gradients_alone():
    def forward(self, x):
        mean = x.mean(0)
        return x + (mean - mean.detach())

    model = tr.parallelize(nn.Sequential(nn.Linear(4, 4), Lambda(forward), nn.Linear(4, 3)), 2)
    report = tr.verify(model, torch.randn(6, 4))
    assert (report.ok, report.layer) == (False, "0")
    assert "the backward pass through layer '0'" in str(report)


def test_a_difference_in_the_buffers_alone():
    model = tr.parallelize(nn.Sequential(observer()), 2)
    report = tr.verify(model, torch.randn(6, 3, 4))
    assert (report.ok, report.layer) == (False, "0")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_random_layers_are_held_still(dtype):
    model = nn.Sequential(
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True),
        Lambda(lambda self, x: self.lstm(x + torch.randn_like(x))[0], lstm=nn.LSTM(4, 4, 2, True, True, 0.5)),
        nn.Dropout1d(),
        nn.RReLU(),
        nn.BatchNorm1d(3),
    )
    report = tr.verify(tr.parallelize(model.to(dtype), 2), torch.randn(6, 3, 4, dtype=dtype))
    assert report.ok, report


@pytest.mark.slow
def test_a_repaired_module_agrees_and_verify_itself_repairs_nothing():
    model, x = tr.parallelize(nn.Sequential(mlp(), centre(), mlp(3, 3)), 2), torch.randn(6, 4)
    assert [tr.verify(model, x).layer for _ in range(2)] == ["1", "1"]
    with repaired():
        model(x)
    assert "agree with one device" in str(tr.verify(model, x))


def test_what_could_not_be_compared_is_no_pass():
    model = Lambda(lambda self, x: x + torch.tensor(np.random.default_rng().random(x.shape)))
    report = tr.verify(tr.parallelize(model, 2), torch.randn(6, 4))
    assert not report.ok and "could not be compared" in str(report) and "other results each time" in str(report)


def test_nothing_changes():
    def forward(self, x):
        self.calls += 1
        self.log[0].append(1)
        return self.net(x)

    model = tr.parallelize(Lambda(forward, net=normed().append(nn.Dropout()), calls=0, log=[[]]), 2)
    x = torch.randn(6, 4, requires_grad=True)
    step(model, x)
    before = copy.deepcopy((state(model), model.calls, model.log, x.grad, torch.get_rng_state()))
    assert tr.verify(model, x).ok
    torch.testing.assert_close(
        (state(model), model.calls, model.log, x.grad, torch.get_rng_state()), before, rtol=0, atol=0
    )


def test_says_when_nothing_was_compared():
    assert "One replica did all the work" in str(tr.verify(tr.parallelize(centre(), 2), torch.randn(1, 4)))


def test_a_plain_module_is_refused():
    with pytest.raises(tr.TorchrelayError, match="Call parallelize first"):
        tr.verify(mlp(), torch.randn(6, 4))


def test_lazy_layers_are_refused():
    with pytest.raises(tr.TorchrelayError, match="Call the module once first"):
        tr.verify(tr.parallelize(nn.LazyLinear(3), 2), torch.randn(6, 4))
