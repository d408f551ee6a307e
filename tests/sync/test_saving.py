from functools import partial

import pytest
from safetensors.torch import load_file
from torch import optim

import torchrelay as tr
from tests.sync.support import Mixed, assert_same, backward, batch, network, train

WRAPPERS = [
    tr.AsyncOptimizer,
    partial(tr.AsyncOptimizer, locked=False),
    partial(tr.LocalSGD, every=2, block_momentum=0.5),
]
NAMES = ["locked", "lock-free", "LocalSGD"]


@pytest.mark.parametrize("wrap", [*WRAPPERS[:2], partial(tr.LocalSGD, every=2)], ids=NAMES)
@pytest.mark.parametrize("order", ["backward load", "load backward", "backward load pull"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_no_gradient_from_before_a_load_is_applied(store, wrap, order, steps_before):
    model, loaded = network(0), network(1)
    optimizer = wrap(optim.SGD(model.parameters(), 0.1), model, store)
    train(model, optimizer, range(steps_before))
    actions = {
        "backward": lambda: backward(model, optimizer, batch(0)),
        "load": lambda: store.load_state_dict(loaded.state_dict()),
        "pull": lambda: store.pull(model),
    }
    for action in order.split():
        actions[action]()
    optimizer.step()
    assert_same(model, loaded)
    assert getattr(optimizer, "dropped", 1) == 1
    train(model, optimizer, [1, 2])
    train(loaded, optim.SGD(loaded.parameters(), 0.1), [1, 2])
    assert_same(model, loaded)


@pytest.mark.parametrize("wrap", WRAPPERS, ids=NAMES)
def test_a_resumed_run_equals_an_unbroken_one(attach, tmp_path, wrap):
    def begin(store, seed):
        model = network(seed, norm=True)
        return store, model, wrap(optim.Adam(model.parameters()), model, store)

    unbroken, model, optimizer = begin(attach(), 0)
    train(model, optimizer, range(4))
    tr.save(tmp_path / "saved", model=unbroken, optimizer=optimizer)
    train(model, optimizer, range(4, 8))

    resumed, model, optimizer = begin(attach("-resumed"), 1)
    tr.load(tmp_path / "saved", model=resumed, optimizer=optimizer)
    resumed.pull(model)
    train(model, optimizer, range(4, 8))
    assert_same(resumed, unbroken)


def test_one_worker_loads_the_state_for_all(attach, tmp_path):
    expected = network()
    reference = optim.Adam(expected.parameters())
    train(expected, reference, range(3))
    tr.save(tmp_path / "saved", model=expected, optimizer=reference)
    train(expected, reference, [3])

    stores, models = [attach(), attach()], [network(1), network(2)]
    optimizers = [tr.AsyncOptimizer(optim.Adam(m.parameters()), m, s) for m, s in zip(models, stores, strict=True)]
    train(models[1], optimizers[1], [9])
    tr.load(tmp_path / "saved", model=stores[0], optimizer=optimizers[0])
    stores[1].pull(models[1])
    train(models[1], optimizers[1], [3])
    assert_same(stores[0], expected)


def test_a_saved_store_is_a_plain_model(attach, store, tmp_path):
    expected, model, empty = Mixed(0), Mixed(1), attach("-empty")
    store.initialize(expected)
    tr.save(tmp_path / "saved", model=store)
    for target in (model, empty):
        tr.load(tmp_path / "saved", model=target)
        assert_same(target, expected)
    assert empty.initialize(model) == 1  # so the tie has survived


def test_a_saved_store_releases(store, tmp_path):
    store.initialize(network(norm=True))
    tr.save(tmp_path / "saved", model=store)
    tr.release(tmp_path / "saved", tmp_path / "model.safetensors")
    assert_same(load_file(tmp_path / "model.safetensors"), network(norm=True))


@pytest.mark.slow
def test_a_parallelized_model_trains_on_a_store(store):
    expected, model = network(norm=True), tr.parallelize(network(norm=True), devices=2)
    try:
        optimizer = tr.AsyncOptimizer(optim.SGD(model.parameters(), lr=0.1), model, store)
        train(model, optimizer, [0])
        store.push(expected)
        store.pull(model)
        train(model, optimizer, range(3))
    finally:
        tr.unparallelize(model)
    train(expected, optim.SGD(expected.parameters(), lr=0.1), range(3))
    assert_same(store, expected, 1e-12)
