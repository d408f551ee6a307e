import itertools
import os
from functools import partial

import pytest
import torch
from torch import nn, optim

import torchrelay as tr
from tests.sync.support import (
    PATIENCE,
    assert_same,
    backward,
    batch,
    die_at,
    network,
    pulled,
    train,
    uniform,
    until,
    value_of,
)
from torchrelay.sync.barrier import Rendezvous
from torchrelay.sync.locks import Region

SGD = partial(optim.SGD, lr=0.1)


def worker(store, model, make=SGD, **options):
    return model, tr.LocalSGD(make(model.parameters()), model, store, **{"timeout": PATIENCE} | options)


def move(model, optimizer, amount):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, -amount)
    optimizer.step()
    return value_of(model)


def mover(store, **options):
    return partial(move, *worker(store, uniform(), partial(optim.SGD, lr=1), **{"every": 1} | options))


def test_one_worker_equals_ordinary_training(store):
    model, optimizer = worker(store, network(norm=True), optim.Adam, every=3)
    train(model, optimizer, range(7))
    assert store.version == 3
    optimizer.average()
    expected = network(norm=True)
    train(expected, optim.Adam(expected.parameters()), range(7))
    assert_same(store, expected)


def train_on_a_third(name, momentum):
    with tr.ModelSync(name) as store:
        model, optimizer = worker(store, network(), every=1, block_momentum=momentum)
        store.barrier(workers=3)
        for seed in range(8):
            backward(model, optimizer, [tensor.chunk(3)[store.worker_id] for tensor in batch(seed)])
            optimizer.step()


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_averaging_after_every_step_equals_sgd_on_the_whole_batch(name, attach, start, momentum):
    store = attach(observer=True)
    for child in [start(train_on_a_third, name, momentum) for _ in range(3)]:
        child.result()
    expected = network()
    train(expected, SGD(expected.parameters(), momentum=momentum), range(8))
    assert_same(store, expected, 1e-13)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_blocks_with_momentum_follow_the_formula(attach, threads, device):
    store, blocks = attach(), [[0, 1, 2], [3, 4, 5]]
    workers = [worker(attach(), network(norm=True).to(device), every=3, block_momentum=0.5) for _ in blocks]
    expected, change = network(norm=True).state_dict(), {}
    for _ in range(3):
        list(threads.map(lambda pair, seeds: train(*pair, seeds), workers, blocks))
        ends = []
        for seeds in blocks:
            model = network(norm=True)
            model.load_state_dict(expected)
            train(model, SGD(model.parameters()), seeds)
            ends.append(model.state_dict())
        mean = {name: ((ends[0][name] + ends[1][name]) / 2).to(tensor.dtype) for name, tensor in expected.items()}
        for name, _ in model.named_parameters():
            change[name] = 0.5 * change.get(name, 0) + mean[name] - expected[name]
            mean[name] = expected[name] + change[name]
        expected = mean
    for actual in (store, workers[0][0], workers[1][0]):
        assert_same(actual, expected, 1e-12)


def test_averaging_neither_overflows_nor_moves_what_is_the_same_everywhere(attach, threads):
    def model():
        module = nn.ParameterList([torch.full((2,), 60000.0).half()])
        module.register_buffer("constants", torch.tensor([-torch.inf, *torch.linspace(0.1, 1, 50)]))
        return module

    movers = [partial(move, *worker(attach(), model(), partial(optim.SGD, lr=1), every=1)) for _ in range(3)]
    assert list(threads.map(lambda step, amount: step(amount), movers, [0, 32, 64])) == [60032] * 3
    assert torch.equal(attach().state_dict()["constants"], model().constants)


def someone_waits(store):
    folder = store._attach().folder
    return folder.members(Region.AT_EVEN_ROUND) | folder.members(Region.AT_ODD_ROUND)


def join_and_idle(store):
    step = mover(store)
    yield step(4)


def test_a_killed_worker_drops_out_and_its_memory_is_freed(store, start, threads):
    step = mover(store)
    child = start(join_and_idle, store)
    until(lambda: someone_waits(store))
    assert step(2) == child.result() == 3
    waiting = threads.submit(step, 1)
    until(lambda: someone_waits(store))
    child.kill()
    assert waiting.result() == 4
    assert [name for name in os.listdir(store._path) if name.startswith("part")] == ["part-0"]


def end_the_round_and_die(store, point):
    step = mover(store, block_momentum=0.5)
    wait = Rendezvous.wait

    def come_and_end_the_round(meeting, timeout):
        with meeting.lock():  # or the worker that is waiting might end it first
            wait(meeting, timeout)

    Rendezvous.wait = come_and_end_the_round
    yield
    die_at(point, "Master.publish", "Master._advance")
    step(2)


def test_a_round_is_applied_once_wherever_its_last_worker_is_killed(store, start, threads):
    step = mover(store, block_momentum=0.5)
    value = change = 0
    for point in itertools.count(step=4):
        child = start(end_the_round_and_die, store, point)
        child.result()
        waiting = threads.submit(step, 2)
        until(lambda: someone_waits(store))
        child.resume()
        change = change / 2 + 2
        value += change
        assert waiting.result() == pytest.approx(value)
        if not child.was_killed():
            break
    assert point > 20
    assert store.version == 2 + point // 4


def test_workers_that_have_finished_are_not_waited_for(attach, threads):
    stores = [attach() for _ in range(3)]
    step = mover(stores[0])
    _, closed = worker(stores[1], uniform(), every=1)
    resting = mover(stores[2])
    closed.close()
    waiting = threads.submit(stores[2].barrier, timeout=PATIENCE)
    assert (step(1), step(1)) == (1, 2)
    stores[0].close()
    stores[1].close()
    waiting.result()
    assert resting(1) == 3


def test_a_timeout_names_the_absent_and_loses_no_step(attach):
    step, absent = mover(attach(), timeout=0.01), attach()
    _kept = mover(absent)
    with pytest.raises(TimeoutError, match=r"Workers \[1\] .* LocalSGD"):
        step(1)
    absent.close()
    assert step(1) == 2


def test_a_block_goes_on_top_of_a_push_and_starts_anew_after_a_load(store):
    model, optimizer = worker(store, uniform(), partial(optim.SGD, lr=1), every=3)
    step = partial(move, model, optimizer)
    step(1)
    store.push(uniform(10))
    assert (step(1), step(1)) == (2, 13)
    step(1)
    store.push(model)  # Its own step must not count twice.
    store.push(uniform(24))
    assert (step(1), step(1)) == (15, 26)
    step(1)
    store.load_state_dict(uniform(50).state_dict())
    assert (step(1), step(1), step(1), pulled(store)) == (50, 51, 52, 52)


def test_an_average_after_no_steps_changes_nothing(store):
    model, optimizer = worker(store, uniform(), partial(optim.SGD, lr=1), every=1, block_momentum=0.5)
    move(model, optimizer, 1)
    optimizer.average()
    assert (pulled(store), move(model, optimizer, 1)) == (1, 2.5)


def test_misuse(attach, store):
    for options, message in [({"every": 0}, "every is 0"), ({"block_momentum": 1}, "block_momentum is 1")]:
        with pytest.raises(tr.TorchrelayError, match=message):
            mover(store, **options)
    with pytest.raises(tr.TorchrelayError, match="observer"):
        mover(attach(observer=True))
    with store.lock(), pytest.raises(tr.TorchrelayError, match="Step outside it"):
        mover(store)(1)


def test_threads_cannot_average_different_models_as_one_worker(store, threads):
    _, first = worker(store, network(), every=1)
    with pytest.raises(tr.TorchrelayError, match="each thread a ModelSync of its own"):
        threads.submit(worker, store, network(), every=1).result()
    first.close()
    threads.submit(worker, store, network(), every=1).result()
