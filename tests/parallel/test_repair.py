"""With no option given, a module whose samples mix has one device's results, and its sound layers stay spread."""

import collections
import copy
import inspect
import itertools
import random
import signal
import threading

import numpy as np
import pytest
import torch
from torch import nn

import torchrelay as tr
from tests.parallel import mixing
from tests.parallel.models import Lambda, mlp, quiet, refused, repaired, state, step
from torchrelay.parallel.comm.sums import GradientSum
from torchrelay.parallel.replica.scheduler import Scheduler
from torchrelay.parallel.state.isolation import Isolation
from torchrelay.parallel.state.writes import Writes


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 1, "micro_batch_size": 3},
        pytest.param({"devices": 2}, marks=pytest.mark.slow),
        pytest.param({"devices": 3, "micro_batch_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * bool(i % 4)) for i, name in enumerate(mixing.CASES)]
)
def test_equals_one_device(name, options, capfd):
    mixing.check(name, lambda: capfd.readouterr().out, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["codebook", "contrastive_loss", "minibatch_statistics", "padded_loss_and_penalty"])
def test_the_same_bits_on_any_count(name):
    torch.set_default_dtype(torch.float32)
    found, *others = (mixing.train(name, dropout=0.2, devices=count, micro_batch_size=3) for count in (1, 2, 3))
    torch.testing.assert_close(others, [found] * 2, rtol=0, atol=0)


def centre():
    return Lambda(lambda self, x: x - x.mean(0))


def test_says_once_which_layer_is_to_blame(setup):
    model = tr.parallelize(nn.Sequential(mlp(), nn.Sequential(mlp(3, 3), centre())), **setup)
    with repaired(r"layer '1.1' \(Lambda\)"):
        for training in (True, True, False):
            model.train(training)(torch.randn(8, 4))


def test_a_repaired_module_stays_the_users(setup):
    model, x = nn.Sequential(mlp(), centre()), torch.randn(8, 4)
    attributes = [list(vars(layer)) for layer in model.modules()]
    with repaired():
        expected = tr.parallelize(model, **setup)(x)
    with tr.local(model):
        torch.testing.assert_close(model(x), expected)
    for plain in copy.deepcopy(model), tr.unparallelize(model):
        assert [list(vars(layer)) for layer in plain.modules()] == attributes


@pytest.mark.parametrize("check", ["auto", "error", False])
@pytest.mark.parametrize("layers", [["1"], [mixing.Unseen], "1"])
@pytest.mark.slow
def test_layers_that_the_user_names(layers, check, setup, capfd):
    plain, x = nn.Sequential(mixing.Spy(4, 4), mixing.Unseen(), nn.Linear(4, 3)), torch.randn(24, 4)
    expected = step(plain, x)
    model = tr.parallelize(copy.deepcopy(plain), whole_batch=layers, check=check, **setup)
    with quiet():
        torch.testing.assert_close(step(model, x), expected)
        capfd.readouterr(), model(x)
    assert max(map(int, capfd.readouterr().out.split())) <= 12


def test_the_other_policies():
    model, x = nn.Sequential(mlp(), centre()), torch.randn(8, 4)
    halves = torch.cat([model(half) for half in x.chunk(2)])
    with pytest.raises(tr.MismatchError, match=r"samples mix, first in layer '1'.*whole_batch="):
        tr.parallelize(model, 2, check="error")(x)
    with pytest.warns(tr.TorchrelayWarning, match="samples mix, first in layer '1'"):
        torch.testing.assert_close(tr.parallelize(model, 2, check="warn")(x), halves)
    with quiet():
        torch.testing.assert_close(tr.parallelize(model, 2, check=False)(x), halves)


def test_an_error_in_the_input_repairs_nothing(setup, capfd):
    model = tr.parallelize(nn.Sequential(mixing.Spy(4, 4), nn.Linear(4, 3)), **setup)
    with quiet():
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(torch.randn(8, 5))
        model(torch.randn(8, 4)), capfd.readouterr(), model(torch.randn(8, 4))
    assert set(capfd.readouterr().out.split()) == {"4"}


def test_a_failed_call_leaves_the_module_as_it_was(setup):
    def forward(self, x):
        self.log.append(1), self.norm(x)
        if x.isnan().any():
            raise KeyError("poison")
        return x

    model = tr.parallelize(Lambda(forward, log=[], norm=nn.BatchNorm1d(4)), recompute=False, **setup)
    with pytest.raises(KeyError):
        model(torch.randn(8, 4).index_fill(0, torch.tensor(7), torch.nan))
    assert (model.log, model.norm.num_batches_tracked, model.norm.running_mean.any()) == ([], 0, False)


COLLECTORS = {
    "tensors": lambda kept: lambda layer, args, out: kept.setdefault("rows", []).append(out.detach()),
    "arrays": lambda kept: lambda layer, args, out: kept.setdefault("rows", []).append(out.detach().numpy()),
    "numbers": lambda kept: lambda layer, args, out: kept.setdefault("rows", []).extend(out[:, 0].tolist()),
    "a count that equal shards agree on": lambda kept: lambda layer, args, out: kept.update(rows=len(out)),
}


@pytest.mark.parametrize("since", [0, 2])
@pytest.mark.parametrize("name", COLLECTORS)
@pytest.mark.slow
def test_hooks_that_collect(name, since, setup):
    def run(model):
        torch.manual_seed(0)
        kept = collections.Counter()
        for call in range(since + 2):
            if call == since:
                model[0].register_forward_hook(COLLECTORS[name](kept))
            model(torch.randn(8, 4))
        return kept["rows"]

    with repaired():
        found = run(tr.parallelize(copy.deepcopy(model := mlp()), **setup))
    torch.testing.assert_close(found, run(model))


@pytest.mark.parametrize("rows", [8, 1])
def test_a_loss_on_a_hooked_feature_and_its_gradient(rows, setup):
    def run(model):
        kept, x = {}, torch.ones(rows, 4).cumsum(0).sin()
        model[1].register_forward_hook(lambda layer, args, out: kept.update(feature=out))
        model[2].register_full_backward_hook(lambda layer, _, out: kept.update(gradient=out[0]))
        (model(x).square().sum() + kept["feature"].square().sum()).backward()
        return kept, state(model)

    with repaired():
        found = run(tr.parallelize(copy.deepcopy(model := mlp()), **setup))
    torch.testing.assert_close(found, run(model))


class Box:
    def __init__(self):
        self.calls = 0


WRITES = {
    "a tensor": (lambda: torch.zeros(8), lambda value: value.add_(1), lambda value: value),
    "a number in a dict": (lambda: {"calls": 0}, lambda value: value.update(calls=value["calls"] + 1), dict),
    "an array": (lambda: np.zeros(8), lambda value: value.__iadd__(1), torch.tensor),
    "an object": (Box, lambda value: setattr(value, "calls", value.calls + 1), vars),
    "a generator": (torch.Generator, lambda value: torch.rand(3, generator=value), torch.Generator.get_state),
}


@pytest.mark.parametrize("name", WRITES)
def test_arguments_that_forward_changes(name, setup):
    make, write, read = WRITES[name]
    model, ours, theirs = Lambda(lambda self, x, other: (write(other), x)[1]), make(), make()
    model(torch.zeros(8), theirs)
    with repaired():
        tr.parallelize(model, **setup)(torch.zeros(8), ours)
    torch.testing.assert_close(read(ours), read(theirs))


DRAWS = {
    "torch": lambda: torch.rand(()) < 0.1,
    "python": lambda: random.random() < 0.4,
    "numpy": lambda: np.random.uniform() < 0.4,
}


@pytest.mark.parametrize("source", DRAWS)
@pytest.mark.slow
def test_a_layer_that_is_dropped_once_a_batch(source, setup):
    random.seed(0), np.random.seed(0)
    model = Lambda(
        lambda self, x: x if DRAWS[source]() else self.layer(x), layer=nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    )
    x = torch.randn(8, 4)
    tr.parallelize(model, **setup)
    with repaired():
        assert {int((model(x) == x).all(1).sum()) for _ in range(25)} == {0, 8}


def test_noise_that_cannot_be_repeated_has_the_right_gradient():
    def forward(self, x):
        mask = torch.from_numpy(np.random.default_rng().random(x.shape) >= self.rate)
        return self.layer(x * mask), mask

    model, x = (
        tr.parallelize(Lambda(forward, layer=nn.Linear(64, 1), rate=0.0), 1, micro_batch_size=2),
        torch.randn(8, 64),
    )
    model(x), model(x)
    model.rate = 0.5
    with repaired():
        output, mask = model(x)
    output.sum().backward()
    torch.testing.assert_close(model.layer.weight.grad[0], (x * mask).sum(0))


def test_a_tensor_with_a_graph_in_a_closure(setup):
    def run(wrap):
        torch.manual_seed(0)
        net = mlp()
        hidden = net[0].weight[0] * 2
        return step(wrap(Lambda(lambda self, x: self.net(x * hidden), net=net)), torch.randn(8, 4))

    with repaired():
        torch.testing.assert_close(run(lambda model: tr.parallelize(model, **setup)), run(lambda model: model))


def test_a_repair_that_came_late_survives_a_resume(tmp_path):
    """The resumed run never sees the rows that showed the fault, and must still cut its calls as the unbroken one."""

    def forward(self, x):
        h = self.net(x)
        return h - h.mean(0) if (x > 50).any() else h

    def build():
        torch.manual_seed(0)
        model = tr.parallelize(Lambda(forward, net=mlp().append(nn.Dropout())), 1, micro_batch_size=2)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "rng": tr.RandomState()}

    first, second, x = build(), build(), torch.randn(8, 4)
    first["model"](x)
    with repaired():
        first["model"](x + 100)
    tr.save(tmp_path / "state.safetensors", **first)
    expected = step(first["model"], x)
    tr.load(tmp_path / "state.safetensors", **second)
    with repaired():
        torch.testing.assert_close(step(second["model"], x), expected, rtol=0, atol=0)


def test_the_gradient_of_an_output_that_another_was_computed_from(setup):
    def run(model, position):
        outputs = model(torch.ones(8, 4).cumsum(0).sin())
        outputs[position].retain_grad()
        sum(output.square().sum() for output in outputs).backward()
        return outputs[position].grad

    plain = Lambda(lambda self, x: (latent := self.first(x), self.second(latent)), first=mlp(), second=mlp(3))
    model = tr.parallelize(copy.deepcopy(plain), **setup)
    torch.testing.assert_close(run(model, 1), run(plain, 1))
    with refused("would miss the gradient that comes through"):
        run(model, 0)


@pytest.mark.parametrize("owner", [GradientSum, Isolation, Writes, Scheduler], ids=lambda owner: owner.__name__)
@pytest.mark.slow
def test_ctrl_c_anywhere_in_a_pass_leaves_the_next_step_right(owner, monkeypatch):
    def interrupted(method):
        def call(*args, **kwargs):
            if next(calls) == 0:
                signal.raise_signal(signal.SIGINT)
            return method(*args, **kwargs)

        return call

    plain, x = mlp(), torch.randn(8, 4)
    model, expected = tr.parallelize(copy.deepcopy(plain), 1, micro_batch_size=2), step(plain, x)
    step(model, x)
    for name, method in list(vars(owner).items()):
        if inspect.isfunction(method):
            monkeypatch.setattr(owner, name, interrupted(method))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for start in range(0, 8, 2):
            calls = itertools.count(-start)
            with pytest.raises(KeyboardInterrupt):
                step(model, x)
            torch.testing.assert_close(step(model, x), expected)
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.slow
def test_a_compiled_forward_that_fails_on_a_shard():
    plain, x = Lambda(lambda self, x: self.net(x).topk(7, 0).values, net=mlp()), torch.randn(8, 4)
    (model := tr.parallelize(copy.deepcopy(plain), 1, micro_batch_size=4)).compile(backend="eager")
    with repaired():
        torch.testing.assert_close(step(model, x), step(plain, x))


LOCAL = threading.local()


def reads_thread_local(self, x):
    return x * getattr(LOCAL, "scale", 1.0)


def test_replicas_that_compute_different_things_are_an_error(monkeypatch):
    model, x = tr.parallelize(Lambda(reads_thread_local), 2), torch.randn(8, 4)
    for _ in range(4):
        model(x)
    monkeypatch.setattr(LOCAL, "scale", 2.0, raising=False)
    for _ in range(2):
        with refused("Replica 1 computes other results than replica 0"):
            model(x)


@pytest.mark.parametrize("rows", [5, 6, 8])  # as many as the positions, and twice the layers in a shard
@pytest.mark.parametrize("name", mixing.STOCK_CALLS)
@pytest.mark.slow
def test_stock_layers_as_people_call_them(name, rows, setup):
    mixing.check_stock(name, rows, **setup)
