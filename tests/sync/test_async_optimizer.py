import itertools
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
    fill,
    network,
    pulled,
    train,
    uniform,
    value_of,
)

both_modes = pytest.mark.parametrize("locked", [True, False], ids=["locked", "lock-free"])


class Counting(optim.Optimizer):
    """Keeps its state as some third-party optimizers do: replaced rather than changed, and partly global."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["sum"] = state.get("sum", 0) + parameter.grad
            state["decay"] = state.get("decay", 0.1) * 0.9
            parameter -= state["decay"] * state["sum"] / self.state["calls"]


class Rebinding(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            velocity = self.state[parameter].setdefault("velocity", torch.zeros_like(parameter))
            velocity.data = 0.9 * velocity + parameter.grad
            parameter.data = parameter.data - 0.1 * velocity


class CountsInGroups(optim.Optimizer):
    """Keeps counts where third-party optimizers do: among the defaults, and in a tensor made on first use."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr, "k": 0, "ready": False})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            if not group["ready"]:
                group.update(ready=True, step=torch.tensor(0))
            group["k"] += 1
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad / (group["k"] + group["step"].add_(1))


class CountsInItself(optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= self.calls
        super().step()


OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
} | {
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "amsgrad": partial(optim.Adam, amsgrad=True, foreach=True),
    "fused": partial(optim.AdamW, fused=True),
    "third party": Counting,
    "rebinding": Rebinding,
}


def worker(store, make=optim.Adam, model=None, **options):
    model = network(store.worker_id) if model is None else model
    return model, tr.AsyncOptimizer(make(model.parameters()), model, store, **options)


def take_turns(stores, workers, seeds):
    for seed in seeds:
        model, optimizer = workers[seed % len(workers)]
        stores[seed % len(workers)].pull(model)
        train(model, optimizer, [seed])


@both_modes
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_workers_that_take_turns_equal_ordinary_training(attach, make, locked):
    stores = [attach() for _ in range(3)]
    workers = [worker(store, make, locked=locked) for store in stores]
    take_turns(stores, workers, range(7))
    expected = network()
    reference = make(expected.parameters())
    train(expected, reference, range(7))
    assert_same(stores[0], expected)
    assert_same(workers[1][1].state_dict()["state"], reference.state_dict()["state"])
    assert stores[0].version == 8


@both_modes
def test_one_worker_with_batch_norm_a_scheduler_and_a_closure_equals_ordinary_training(store, locked):
    expected = network(norm=True)
    losses = []
    shared = worker(store, model=network(norm=True), locked=locked)
    for model, optimizer in [shared, (expected, optim.Adam(expected.parameters()))]:
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        for seed in range(5):
            losses.append(optimizer.step(partial(backward, model, optimizer, batch(seed))).item())
            scheduler.step()
    assert losses[:5] == losses[5:]
    assert_same(store, expected)


@pytest.mark.parametrize("make", [CountsInGroups, CountsInItself])
def test_counts_outside_the_state_are_shared_or_refused(attach, make):
    stores, expected = [attach(), attach()], network()
    take_turns(stores, [worker(store, make) for store in stores], range(5))
    train(expected, make(expected.parameters()), range(5))
    assert_same(stores[0], expected)
    for store in (stores[0], attach("-new")):
        lock_free = worker(store, make, locked=False)
        version = store.version
        with pytest.raises(tr.UsageError, match=r"'(k|calls)' cannot be changed in place"):
            train(*lock_free, [0])
        assert store.version == version


def test_loaded_counts_reach_a_worker_that_has_never_stepped_and_its_rate_stays(attach):
    expected = network()
    reference = CountsInGroups(expected.parameters())
    train(expected, reference, range(3))
    stores = [attach() for _ in range(3)]
    workers = [worker(store, partial(CountsInGroups, lr=0.5)) for store in stores]
    stores[2].load_state_dict(expected.state_dict())
    workers[2][1].load_state_dict(reference.state_dict())
    take_turns(stores, workers, [3, 4])
    reference.param_groups[0]["lr"] = 0.5
    train(expected, reference, [3, 4])
    assert_same(stores[0], expected)
    assert workers[2][1].state_dict()["param_groups"][0]["k"] == 5


def test_counts_in_other_groups_are_refused(store):
    train(*worker(store, lambda parameters: CountsInGroups([{"params": [p]} for p in parameters])), [0])
    with pytest.raises(tr.MismatchError, match="Group the parameters alike"):
        train(*worker(store, CountsInGroups), [1])


@pytest.mark.parametrize("holding", [lambda inner: inner, lambda inner: [inner], lambda inner: {"all": inner}])
def test_an_optimizer_inside_the_optimizer_is_refused(store, holding):
    def make(parameters):
        outer = optim.SGD(parameters)
        outer.base = holding(optim.Adam(outer.param_groups))
        return outer

    with pytest.raises(tr.UsageError, match="another optimizer in 'base'"):
        worker(store, make)


def test_lbfgs_shares_its_growing_history(attach):
    make = partial(optim.LBFGS, max_iter=3, history_size=4)
    stores, expected = [attach(), attach()], network()
    workers, reference = [worker(store, make) for store in stores], make(expected.parameters())
    for model, optimizer in [*workers * 2, *[(expected, reference)] * 4]:
        optimizer.step(partial(backward, model, optimizer, batch(0)))
    assert_same(stores[0], expected)


@both_modes
@pytest.mark.parametrize("make", [optim.SparseAdam, optim.Adagrad, partial(optim.SGD, lr=0.1, momentum=0.5)])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients(attach, make, locked):
    def embedding():
        torch.manual_seed(0)
        return nn.Embedding(5, 2, sparse=True).double()

    stores, expected = [attach(), attach()], embedding()
    workers = [worker(store, make, embedding(), locked=locked) for store in stores]
    reference = make(expected.parameters())
    for row in range(4):
        for model, optimizer in [workers[row % 2], (expected, reference)]:
            optimizer.zero_grad()
            model(torch.tensor([row, 4])).sum().backward()
            optimizer.step()
    assert_same(stores[0], expected, 1e-14)


@both_modes
def test_a_fused_optimizer_on_channels_last_weights(attach, locked):
    def convolution():
        torch.manual_seed(0)
        return nn.Conv2d(2, 3, 2).double().to(memory_format=torch.channels_last)

    make, stores, expected = partial(optim.Adam, fused=True), [attach(), attach()], convolution()
    workers = [worker(store, make, convolution(), locked=locked) for store in stores]
    reference = make(expected.parameters())
    for turn, x in enumerate(torch.randn(4, 1, 2, 3, 3).double()):
        for model, optimizer in [workers[turn % 2], (expected, reference)]:
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    assert_same(stores[0], expected, 1e-14)


@both_modes
def test_state_that_appears_late_and_two_optimizers_on_one_model(attach, locked):
    def run(model, optimizers, turn):
        for index in {0, 2, turn // 3}:
            model[index].grad = torch.full((4,), turn + 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def plain(model):
        return [optim.Adam([model[0], model[1]]), optim.Adam([model[2]], lr=0.5)]

    stores, models, expected = [attach(), attach()], [uniform(), uniform()], uniform()
    pairs = zip(models, stores, strict=True)
    workers = [(m, [tr.AsyncOptimizer(inner, m, s, locked=locked) for inner in plain(m)]) for m, s in pairs]
    reference = plain(expected)
    for turn in range(6):
        run(*workers[turn % 2], turn)
        run(expected, reference, turn)
    assert_same(stores[0], expected)


def descend(model, optimizer):
    """With SGD at a rate of 1, this adds 1 to every weight."""
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, -1)
    optimizer.step()


@both_modes
def test_a_stale_gradient_is_applied_to_the_newest_weights_within_the_bound(attach, locked):
    make = partial(optim.SGD, lr=1)
    fast, slow = (worker(attach(), make, uniform(), locked=locked, max_staleness=2) for _ in range(2))
    for ahead, value, dropped in [(2, 3, 0), (3, 6, 1), (0, 7, 1)]:
        for _ in range(ahead):
            descend(*fast)
        descend(*slow)
        assert (value_of(slow[0]), slow[1].dropped, slow[1].staleness) == (value, dropped, ahead)


@both_modes
def test_a_worker_publishes_the_buffers_that_it_changed_and_no_others(store, locked):
    model, optimizer = worker(store, model=network(norm=True), locked=locked)
    train(model, optimizer, [0])
    other = network(norm=True)
    other[1].running_mean.fill_(7)
    store.push(other)
    train(model.eval(), optimizer, [1])
    assert store.state_dict()["1.running_mean"].tolist() == model[1].running_mean.tolist() == [7] * 5
    backward(model.train(), optimizer, batch(2))
    changed = model[1].running_mean.clone()
    store.push(other)
    optimizer.step()
    assert torch.equal(store.state_dict()["1.running_mean"], changed)


@both_modes
def test_an_edit_counts_unless_the_master_copy_has_moved_on(store, locked):
    model, optimizer = worker(store, partial(optim.SGD, lr=1), uniform(), locked=locked)
    descend(model, optimizer)
    descend(fill(model, 5), optimizer)
    assert pulled(store) == 6
    store.push(uniform(10))
    model[1].data.clamp_(max=3)
    with pytest.raises(tr.MismatchError, match="'1' was changed outside the optimizer"):
        descend(model, optimizer)
    assert pulled(store) == 10
    store.load_state_dict(uniform(20).state_dict())
    descend(model, optimizer)
    assert value_of(model) == 20


@both_modes
def test_weights_are_clipped_in_a_hook(attach, locked):
    def clip(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data.clamp_(max=2.5)

    workers = [worker(attach(), partial(optim.SGD, lr=1), uniform(), locked=locked) for _ in range(2)]
    for _, optimizer in workers:
        optimizer.register_step_post_hook(clip)
    assert [descend(*pair) or value_of(pair[0]) for pair in workers * 2] == [1, 2, 2.5, 2.5]


@both_modes
@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_sees_every_workers_batches(attach, locked, momentum):
    make = partial(nn.BatchNorm1d, 3, momentum=momentum, dtype=torch.float64)
    workers, expected = [worker(attach(), partial(optim.SGD, lr=0), make(), locked=locked) for _ in range(3)], make()
    for turn, (model, optimizer) in enumerate(workers * 3):
        for x in torch.randn(1 + turn % 2, 4, 3, dtype=torch.float64) + turn:
            model(x).sum().backward(), expected(x)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-12, atol=1e-12)


def test_another_buffer_that_two_workers_change_needs_a_closure(attach):
    def counting():
        model = uniform()
        model.register_buffer("seen", torch.zeros(()))
        model.register_buffer("unset", torch.tensor(torch.nan))
        return model

    workers = [worker(attach(), partial(optim.SGD, lr=1), counting()) for _ in range(2)]
    for model, optimizer in workers * 2:
        optimizer.step(partial(model.seen.add_, 1))
    assert model.seen == 4
    workers[0][0].seen += 1
    with pytest.raises(tr.MismatchError, match="both changed the buffer 'seen'"):
        descend(*workers[0])


def test_a_gradient_scaler_unscales_for_a_fused_optimizer(store):
    make, expected = partial(optim.SGD, lr=0.1, fused=True), network()
    model, optimizer = worker(store, make)
    scaler = torch.amp.GradScaler("cpu")
    x, y = batch(0)
    scaler.scale(nn.functional.mse_loss(model(x), y)).backward()
    scaler.step(optimizer)
    train(expected, make(expected.parameters()), [0])
    assert_same(store, expected, 1e-14)


def test_lock_free_steps_do_not_wait_for_the_lock(store, threads):
    model, optimizer = worker(store, partial(optim.SGD, lr=1), uniform(), locked=False)
    descend(model, optimizer)
    with store.lock():
        threads.submit(descend, model, optimizer).result(PATIENCE)
    assert (pulled(store), store.version) == (2, 3)


def descend_together(name, locked):
    with tr.ModelSync(name) as store:
        model, optimizer = worker(store, optim.Adam, uniform(), locked=locked)
        store.barrier(workers=3)
        for _ in range(100):
            descend(model, optimizer)


@both_modes
def test_processes_at_once_lose_no_step_count(name, attach, start, locked):
    store = attach(observer=True)
    for child in [start(descend_together, name, locked) for _ in range(3)]:
        child.result()
    model, optimizer = worker(store, optim.Adam, uniform())
    assert [state["step"] for state in optimizer.state_dict()["state"].values()] == [300] * 3
    assert store.version == 301
    if locked:
        expected = uniform()
        reference = optim.Adam(expected.parameters())
        for _ in range(300):
            descend(expected, reference)
        assert_same(model, expected)


def step_and_die(store, point):
    model, optimizer = worker(store, partial(optim.SGD, lr=1, momentum=1), uniform())
    die_at(point, "Master.publish", "Master._advance")
    descend(model, optimizer)


def test_kill_at_every_point_of_a_step_keeps_weights_and_state_together(store, start):
    model, optimizer = worker(store, partial(optim.SGD, lr=1, momentum=1), uniform())
    descend(model, optimizer)
    steps = 1
    for point in itertools.count(step=2):
        before = store.version
        killed = start(step_and_die, store, point).was_killed()
        steps += store.version - before
        store.pull(model)
        store.push(model)  # which must not bring to light what the dead worker left
        momenta = torch.cat([state["momentum_buffer"] for state in optimizer.state_dict()["state"].values()])
        assert (value_of(model), set(momenta.tolist())) == (steps * (steps + 1) / 2, {-steps})
        if not killed:
            break
    assert point > 20


@both_modes
@pytest.mark.cuda
@pytest.mark.parametrize("make", [optim.Adam, optim.NAdam, partial(optim.AdamW, fused=True)])
def test_workers_on_a_gpu_and_on_the_cpu_share_one_state(attach, make, locked):
    stores = [attach() for _ in range(3)]
    models = [network(norm=True).to(device) for device in ("cuda", "cpu", "cuda")]
    workers = [worker(store, make, model, locked=locked) for store, model in zip(stores, models, strict=True)]
    take_turns(stores, workers, range(7))
    expected = network(norm=True)
    train(expected, make(expected.parameters()), range(7))
    assert_same(stores[0], expected, 1e-6)


def test_misuse(store):
    model = network()
    for arguments, options, message in [
        ((model, optim.Adam(model.parameters()), store), {}, r"given \(Sequential, Adam, ModelSync\)"),
        ((optim.Adam(network().parameters()), model, store), {}, r"shape \(5, 3\) that is not in the model"),
        ((optim.Adam(model.parameters()), model, store), {"max_staleness": -1}, "max_staleness is -1"),
        ((optim.LBFGS(model.parameters()), model, store), {"locked": False}, "Use locked=True"),
    ]:
        with pytest.raises(tr.TorchrelayError, match=message):
            tr.AsyncOptimizer(*arguments, **options)
    model, optimizer = worker(store)
    model[0] = nn.Linear(3, 5, bias=False).double()
    with pytest.raises(tr.TorchrelayError, match="not in the model"):
        train(model, optimizer, [0])


@both_modes
def test_a_buffer_that_a_worker_only_pulled_is_not_published_again(store, locked):
    model, optimizer = worker(store, model=network(norm=True).eval(), locked=locked)
    train(model, optimizer, [0])
    other = network(norm=True)
    other[1].running_mean.fill_(7)
    store.push(other)
    store.pull(model)
    other[1].running_mean.fill_(8)
    store.push(other)
    train(model, optimizer, [1])
    assert store.state_dict()["1.running_mean"].tolist() == [8] * 5
