"""`micro_batch_size`: the same bits on any count, one device's gradients, and bounded memory."""

import copy
import functools
import random
import re
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import torchrelay as tr
from tests.parallel import cases, same_bits
from tests.parallel.models import Lambda, convnet, mlp, normed, refused, state, step
from torchrelay._torch import private
from torchrelay.parallel.batch.plan import ShardPlan

pytestmark = pytest.mark.filterwarnings("ignore:micro_batch_size saves no memory")


@pytest.fixture
def float32():
    torch.set_default_dtype(torch.float32)


@functools.cache
def on_one_device(name):
    return same_bits.train(name, 1)


@pytest.mark.parametrize("devices", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4))])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in ("encoder", "batch_norm"))) for n in same_bits.RUNS]
)
def test_the_same_bits_on_any_count(name, devices, transport, float32):
    same_bits.assert_same_bits(same_bits.train(name, devices), on_one_device(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["encoder", "loss_inside", "batch_norm", "repaired"])
def test_the_same_bits_when_resumed_on_other_counts(name, tmp_path, float32):
    for index, devices in enumerate((3, 1, 4, 2)):
        found = same_bits.train(name, devices, steps=range(index, index + 1), file=tmp_path / "state.safetensors")
    same_bits.assert_same_bits(found, on_one_device(name))


@pytest.mark.slow
@pytest.mark.parametrize(  # Every program runs on one device, and the two transports share them out.
    ("name", "devices", "backend"),
    [(name, *way) for i, name in enumerate(cases.CASES) for way in ((1, None), [(2, None), (3, "gloo")][i % 2])],
)
def test_equals_one_device(name, devices, backend, monkeypatch):
    monkeypatch.setattr("torchrelay.parallel.workers.rendezvous.choose_backend", lambda devices: backend)
    cases.check(name, devices, micro_batch_size=2, recompute=False if name.startswith(cases.NEED_A_GRAPH) else None)


@pytest.mark.skipif(not private.CAN_SWAP_MEMORY, reason="this torch cannot move a storage")
def test_the_same_bits_from_weights_that_are_mapped_from_a_file(tmp_path, float32):
    save_file(mlp(67, 5).state_dict(), tmp_path / "weights")
    x, results = torch.randn(5, 67), []
    for devices in (1, 2):
        model = mlp(67, 5)
        model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
        results.append(step(tr.parallelize(model, devices, micro_batch_size=1), x))
        assert [parameter.data_ptr() % 64 for parameter in model.parameters()] == [0] * 4
    same_bits.assert_same_bits(*results)


@pytest.mark.parametrize("rows", range(12))
def test_shards_are_sized_as_by_tensor_split(rows):
    expected = [len(part) for part in torch.arange(rows).tensor_split(max(1, -(-rows // 3)))]
    for replicas in (1, 2, 5):
        plan = ShardPlan(rows, replicas, 3)
        assert plan.sizes == expected
        assert sorted(row for r in range(replicas) for own in plan.rows_of(r) for row in own) == list(range(rows))


@pytest.mark.parametrize("devices", [1, 2])
def test_no_two_shards_or_calls_share_a_mask_and_backward_uses_forwards(devices):
    def forward(self, x):
        return F.dropout(x) * torch.tensor([[random.uniform(1, 2) * np.random.uniform(1, 2)] for _ in x])

    model = tr.parallelize(Lambda(forward), devices, micro_batch_size=1)
    inputs = [torch.ones(6, 64, requires_grad=True) for _ in range(2)]
    outputs = torch.cat([model(x) for x in inputs])
    outputs.sum().backward()
    assert len(outputs.gt(0).unique(dim=0)) == len(outputs.amax(1).unique()) == 12
    assert torch.equal(torch.cat([x.grad for x in inputs]), outputs)


def test_draws_in_backward_differ_by_shard_and_call_and_repeat_with_the_seed():
    def run():
        torch.manual_seed(0), random.seed(0)
        inputs = [torch.ones(4, 8, requires_grad=True) for _ in range(2)]
        sum(model(x).sum() for x in inputs).backward()
        return torch.cat([x.grad for x in inputs])

    model = tr.parallelize(Lambda(lambda self, x: same_bits.NoisyGradient.apply(x)), 2)
    assert len(run().unique(dim=0)) == 8 and torch.equal(run(), run())


class Activations:
    """Counts the tensors that autograd holds, whatever their size."""

    def __init__(self):
        self.alive, self.peak = weakref.WeakSet(), 0

    class Box:
        pass

    def pack(self, tensor):
        box = self.Box()
        box.tensor = tensor.detach()
        self.alive.add(box)
        self.peak = max(self.peak, len(self.alive))
        return box

    def during(self, function):
        with torch.autograd.graph.saved_tensors_hooks(self.pack, lambda box: box.tensor):
            output = function()
        output.sum().backward()
        return self.peak


@pytest.mark.parametrize(("recompute", "shards_held"), [(None, 1), (True, 1), (False, 8)])
def test_activations_are_held_for_one_micro_batch(recompute, shards_held):
    model, x = mlp(), torch.randn(16, 4)
    one = Activations().during(lambda: model(x))
    tr.parallelize(model, 1, micro_batch_size=2, recompute=recompute, check=False)
    assert Activations().during(lambda: model(x)) == shards_held * one


@pytest.mark.parametrize(("combine", "forwards"), [("mean", 4), (0, 8)])
def test_a_loss_inside_is_not_recomputed(combine, forwards, capsys):
    def forward(self, x):
        print("forward")
        return self.net(x).square().mean((0, 1) if combine else 1)

    model = tr.parallelize(Lambda(forward, net=mlp()), 1, combine=combine, micro_batch_size=2, check=False)
    model(torch.randn(8, 4)).sum().backward()
    assert capsys.readouterr().out.count("forward") == forwards


@pytest.mark.parametrize(("recompute", "forwards"), [(None, 7), (True, 8)])
def test_the_first_micro_batch_is_not_recomputed_and_no_more_is_held(recompute, forwards, capsys):
    model, x = Lambda(lambda self, x: print("forward") or self.net(x), net=mlp()), torch.randn(8, 4)
    one = Activations().during(lambda: model(x))
    step(tr.parallelize(model, 1, micro_batch_size=2, recompute=recompute, check=False), x)
    capsys.readouterr()
    assert Activations().during(lambda: model(x)) == one
    assert capsys.readouterr().out.count("forward") == forwards


def test_the_bits_do_not_depend_on_what_earlier_calls_returned(float32):
    def forward(self, x):
        return (y := self.net(x)).square().sum(), y if x.min() > 0 else y.detach()

    def gradients(*batches):
        torch.manual_seed(0)
        model = tr.parallelize(Lambda(forward, net=mlp()), 1, combine=("sum", 0), micro_batch_size=2, check=False)
        for x in batches:
            model.zero_grad()
            (model(x)[0] / 3).backward()
        return state(model)

    x = torch.rand(8, 4)
    same_bits.assert_same_bits(gradients(x, x, -x), gradients(-x))
    same_bits.assert_same_bits(gradients(-x, -x, x), gradients(x))


@pytest.mark.parametrize("devices", [1, 2])
def test_an_eager_loss_can_be_scaled_retained_and_differentiated_in_part(devices):
    def run(wrap):
        torch.manual_seed(0)
        model = wrap(Lambda(lambda self, x: self.net(x).square().sum(), net=mlp()))
        x = torch.randn(7, 4, requires_grad=True)
        loss = model(x).sin() + model(x * 2).cos()
        part = torch.autograd.grad(loss, [model.net[0].bias, x], retain_graph=True)
        (3 * loss).backward()
        return part, x.grad, state(model)

    found = run(lambda model: tr.parallelize(model, devices, combine="sum", micro_batch_size=2))
    torch.testing.assert_close(found, run(lambda model: model), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("devices", [1, 2])
def test_shards_that_disagree_on_being_eager(devices):
    def forward(self, x):
        y = self.net(x)
        return y.square().sum(), y if x[0, 0] > 0 else y.detach()

    model, x = (
        Lambda(forward, net=mlp()),
        torch.randn(8, 4).abs() * torch.tensor([-1, -1, -1, -1, -1, -1, 1, 1])[:, None],
    )
    twin = copy.deepcopy(model)
    tr.parallelize(model, devices, combine=("sum", 0), micro_batch_size=2, check=False)
    for each in (model, twin):
        each(x)[0].backward()
    torch.testing.assert_close(state(model), state(twin), rtol=1e-10, atol=1e-10)


def test_float16_waits_for_the_scale(float32):
    """Unscaled, these gradients would underflow."""
    model = Lambda(lambda self, x: self.net(x).float().mean() * 1e-8, net=nn.Linear(4, 3))
    tr.parallelize(model, 1, combine="mean", micro_batch_size=2)
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.ones(6, 4))
    (loss * 1e8).backward()
    torch.testing.assert_close(model.net.bias.grad, torch.full((3,), 1 / 3), rtol=1e-2, atol=0)


@pytest.mark.slow
def test_a_16_bit_sum_does_not_stop_growing():
    model = tr.parallelize(nn.Linear(1, 1).bfloat16(), 1, micro_batch_size=1, check=False)
    model(torch.ones(512, 1).bfloat16()).sum().backward()
    assert model.bias.grad == 512  # In bfloat16, 256 + 1 is 256.


@pytest.mark.parametrize("devices", [1, 2])
def test_each_shard_starts_from_the_state_at_the_call(devices):
    def forward(self, x):
        self.log.append(len(self.log))
        self.large.data.add_(1)
        noise = torch.rand((), generator=self.generator)
        return self.net(x) * len(self.log) * self.large[0].clone() * noise

    def run(wrap):
        torch.manual_seed(0)
        model = Lambda(forward, net=normed(), log=[], generator=torch.Generator().manual_seed(0))
        model.register_buffer("large", torch.zeros(1 << 18))
        wrap(model)
        return [step(model, torch.randn(7, 4)) for _ in range(3)], model.log

    found = run(lambda model: tr.parallelize(model, devices, micro_batch_size=2))
    torch.testing.assert_close(found, run(lambda model: model), rtol=1e-10, atol=1e-10)


def test_a_recomputation_sees_the_module_as_forward_did():
    def run(wrap):
        torch.manual_seed(0)
        model = wrap(Lambda(lambda self, x: self.net(x).sin() * self.scale, net=mlp(), scale=2.0))
        model.net[0].requires_grad_(False)
        x = torch.randn(6, 4)
        output = model(x.clone() if wrap is plain else x)
        model.scale = 5.0
        model.requires_grad_().eval()
        x.zero_()
        output.sum().backward()
        return state(model), model.scale, model.training

    def plain(model):
        return model

    found = run(lambda model: tr.parallelize(model, 1, micro_batch_size=2))
    torch.testing.assert_close(found, run(plain), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(("devices", "size"), [(3, None), (1, 3), (2, 3)])
@pytest.mark.slow
def test_without_sync_each_shard_has_its_own_statistics(devices, size):
    model, x = convnet(), torch.randn(8, 2, 5, 5)
    copies = [copy.deepcopy(model) for _ in range(3)]
    parts = x.tensor_split(3)
    expected = torch.cat([each(part) for each, part in zip(copies, parts, strict=True)])
    expected.sin().sum().backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        output = tr.parallelize(model, devices, micro_batch_size=size, sync_batch_norm=False)(x)
    output.sin().sum().backward()
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(model[0].weight.grad, sum(each[0].weight.grad for each in copies))
    for name in ("running_mean", "running_var"):
        mean = sum(getattr(each[4], name) * len(part) / 8 for each, part in zip(copies, parts, strict=True))
        torch.testing.assert_close(getattr(model[4], name), mean)
    assert model[4].num_batches_tracked == 1


def test_batch_norm_warns_once_that_memory_is_not_saved():
    model, x = tr.parallelize(normed(), 1, micro_batch_size=2), torch.randn(6, 4)
    with pytest.warns(tr.TorchrelayWarning, match="layer '1'.*sync_batch_norm=False.*recompute=False") as w:
        model(x), model(x)
    assert len(w) == 1 and w[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tr.parallelize(model, 1, micro_batch_size=2, recompute=False)(x)
        with torch.autograd.graph.save_on_cpu():
            tr.parallelize(model, 1, micro_batch_size=2)(x)
    with refused("recompute=True holds one micro-batch's activations at a time, but at the batch norm in layer '1'"):
        tr.parallelize(model, 1, micro_batch_size=2, recompute=True)(x)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("row", [0, 3, 7])
@pytest.mark.slow
def test_a_failure_among_suspended_shards(row, devices):
    def forward(self, x):
        y = self.net(x)
        if (x[:, 0] == 1).any():
            raise KeyError("poison")
        return y if (x[:, 0] == 2).any() else self.norm(y)

    model = tr.parallelize(Lambda(forward, net=normed(), norm=nn.BatchNorm1d(3)), devices, micro_batch_size=2)
    model(torch.randn(8, 4)).sum().backward()
    threads = threading.active_count()
    with pytest.raises(KeyError, match="poison"):
        model(torch.randn(8, 4).index_fill(0, torch.tensor(row), 1))
    with pytest.raises(tr.MismatchError, match="Collective mismatch"):
        model(torch.randn(8, 4).index_fill(0, torch.tensor(row), 2))
    assert threading.active_count() <= threads and tr.verify(model, torch.randn(8, 4)).ok


@pytest.mark.parametrize("rows", [2, 6])
def test_create_graph_is_refused_with_the_remedy(rows):
    x = torch.randn(rows, 4, requires_grad=True)
    with refused("Pass recompute=False"):
        torch.autograd.grad(tr.parallelize(mlp(), 1, micro_batch_size=2)(x).sum(), x, create_graph=True)


def test_a_weight_changed_before_the_recomputation():
    model = tr.parallelize(mlp(), 1, micro_batch_size=2)
    output = model(torch.randn(6, 4))
    nn.init.zeros_(model[0].bias)
    with refused("'0.bias' was modified by an inplace operation"):
        output.sum().backward()


def test_randomness_that_cannot_be_repeated():
    model = Lambda(lambda self, x: self.net(x) * torch.tensor(np.random.default_rng().random(3)), net=mlp())
    with refused("other outputs when a micro-batch was run again"):
        tr.parallelize(model, 1, micro_batch_size=2, check=False)(torch.randn(6, 4)).sum().backward()


def test_every_recomputation_is_compared():
    def forward(self, x):
        return self.net(x) * (torch.tensor(np.random.default_rng().random(3)) if x[0, 0] == 7 else 1)

    model = tr.parallelize(Lambda(forward, net=mlp()), 1, micro_batch_size=2, check=False)
    for _ in range(3):
        model(torch.randn(6, 4)).sum().backward()
    with refused("other outputs when a micro-batch was run again"):
        model(torch.full((6, 4), 7.0)).sum().backward()


def test_a_parameter_that_forward_starts_writing_to():
    def forward(self, x):
        if x.sum() > 0:
            self.net.bias.data.add_(1)
        return self.net(x)

    model = tr.parallelize(Lambda(forward, net=nn.Linear(4, 3)), 1, micro_batch_size=2)
    model(-torch.rand(6, 4))
    with refused("forward wrote to 'net.bias'"):
        model(torch.ones(6, 4))
    before = model.net.bias.clone()
    model(torch.ones(6, 4))
    torch.testing.assert_close(model.net.bias, before + 1)


def test_auto_takes_a_core_for_each_shard_with_one_thread(monkeypatch):
    import os

    monkeypatch.setattr("torchrelay._os.core_count", lambda: 2)
    model = Lambda(lambda self, x: x + torch.tensor([os.getpid(), torch.get_num_threads()]))
    tr.parallelize(model, micro_batch_size=2, check=False)
    assert model(torch.zeros(2, 2)).tolist() == [[os.getpid(), 1]] * 2
    output = model(torch.zeros(8, 2))
    assert len(output[:, 0].unique()) == 2 and output[:, 1].eq(1).all()


@pytest.mark.parametrize(
    "options",
    [
        *({"micro_batch_size": size} for size in (0, -1, 2.0, True, "8")),
        {"recompute": True},
        {"recompute": "yes"},
        {"sync_batch_norm": None},
        {"check": True},
        {"timeout": 0},
    ],
)
def test_wrong_options(options):
    ((name, value),) = options.items()
    with pytest.raises(tr.UsageError, match=f"{name}(=| is ){re.escape(repr(value))}"):
        tr.parallelize(mlp(), **options)
