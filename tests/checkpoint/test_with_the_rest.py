"""Checkpoints of parallelized modules and of a ModelSync."""

import uuid

import pytest
import torch

import torchrelay as tr
from tests.checkpoint.helpers import Net, assert_same, states, train, trained

pytestmark = pytest.mark.slow


def run(folder, devices, until, *, seed=0, dropout=0.0):
    """What a script does: build, resume if it can, train, save."""
    model = tr.parallelize(Net(seed=seed, dropout=dropout).double(), devices=devices)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    items = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": tr.RandomState()}
    checkpoints = tr.Checkpoints(folder)
    state = checkpoints.resume(**items)
    train(model, optimizer, range(state["step"] if state else 0, until), scheduler)
    checkpoints.save(until, **items)
    return [model.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr()]


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_the_same_count_is_bit_identical_with_dropout(tmp_path, devices):
    expected = run(tmp_path / "whole", devices, 6, dropout=0.5)
    run(tmp_path / "stopped", devices, 3, dropout=0.5)
    assert_same(run(tmp_path / "stopped", devices, 6, seed=1, dropout=0.5), expected)


@pytest.mark.parametrize("second", [1, 2, 3])
@pytest.mark.parametrize("first", [1, 2, 3])
def test_another_count_is_equal_up_to_rounding(tmp_path, first, second):
    model = Net().double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    train(model, optimizer, range(6), scheduler)
    expected = [model.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr()]
    run(tmp_path, first, 3)
    torch.testing.assert_close(run(tmp_path, second, 6, seed=1), expected, rtol=1e-9, atol=1e-11)


def test_replicas_leave_no_trace_and_see_a_later_load(path):
    plain, model, x = Net(seed=1).eval(), tr.parallelize(Net().eval(), devices=2), torch.randn(4, 2, 4, 4)
    model(x)
    tr.save(path, model=plain)
    tr.load(path, model=model)
    torch.testing.assert_close(model(x), plain(x))
    tr.save(path.with_name("again"), model=model)
    assert path.with_name("again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("wrap", [tr.AsyncOptimizer, lambda *arguments: tr.LocalSGD(*arguments, every=1)])
def test_a_store_and_a_model_load_each_others_checkpoints(path, wrap):
    model, optimizer = trained()
    tr.save(path, model=model, optimizer=optimizer)
    worker, inner = trained(1, steps=0)
    with tr.ModelSync(uuid.uuid4().hex) as store:
        wrapper = wrap(inner, worker, store)
        tr.load(path, model=store, optimizer=wrapper)
        store.pull(worker)
        train(worker, wrapper, [2])
        tr.save(path, model=store, optimizer=wrapper)
    train(model, optimizer, [2])
    other, other_optimizer = trained(2, steps=0)
    tr.load(path, model=other, optimizer=other_optimizer)
    torch.testing.assert_close(other.state_dict(), model.state_dict())
    torch.testing.assert_close(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    tr.release(path, path.with_name("released.safetensors"))
    released = Net()
    tr.load(path.with_name("released.safetensors"), model=released)
    assert_same(states(released), states(other))
