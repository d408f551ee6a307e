"""The engine finds its own wrong results, and is otherwise not noticed."""

import contextvars
import copy
import functools
import gc
import os
import queue
import random
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchrelay as tr
from tests.parallel.models import Lambda, mlp, normed, quiet, step, triplet_loss
from torchrelay.parallel.replica import check


def in_gradients_only(self, x):
    mean = x.mean(0)
    return x + (mean - mean.detach())


FAULTS = {
    "centring": lambda self, x: x - x.mean(0),
    "softmax over the batch": lambda self, x: x.softmax(0),
    "the batch's size": lambda self, x: x / len(x),
    "a row's position": lambda self, x: x + torch.arange(len(x), dtype=x.dtype)[:, None],
    "mixup": lambda self, x: 0.7 * x + 0.3 * x[torch.randperm(len(x))],
    "a native batch norm": lambda self, x: torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[0],
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("fault", FAULTS)
def test_names_the_layer_whose_outputs_depend_on_the_cut(fault, dtype, setup):
    model = nn.Sequential(mlp(4, 4), nn.Dropout(), nn.Sequential(nn.Tanh(), Lambda(FAULTS[fault])), mlp()).to(dtype)
    with pytest.warns(tr.TorchrelayWarning, match=r"outputs depend .* first in layer '2.1' \(Lambda\).*all_sum") as w:
        tr.parallelize(model, **setup)
        for _ in range(2):
            model(torch.randn(8, 4, dtype=dtype))
    assert len(w) == 1 and w[0].filename == __file__


def test_under_autocast():
    model = tr.parallelize(nn.Sequential(mlp(4, 4), Lambda(FAULTS["centring"])).float(), 2)
    with torch.autocast("cpu"), pytest.warns(tr.TorchrelayWarning, match="first in layer '1'"):
        model(torch.randn(8, 4).float())


def encoder(middle):
    layers = [nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(8)]
    return nn.Sequential(*layers[:4], middle, *layers[4:]), torch.randn(16, 6, 16)


def language_model(middle):
    def cast_first(self, x):  # as T5's layers do
        return self.layer(x.to(self.layer.linear1.weight.dtype))

    layers = [layer if layer is middle else Lambda(cast_first, layer=layer) for layer in encoder(middle)[0][1:]]
    return nn.Sequential(nn.Embedding(50, 16), *layers), torch.randint(50, (16, 6))


def convolutions(middle):
    layers = deep(depth=10)[:10]
    return nn.Sequential(*layers[:4], middle, *layers[4:]), torch.randn(16, 16, 12)


def in_precision(precision, model, x):
    dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision, torch.float32)
    x = x.to(torch.bfloat16 if precision == "autocast of 16-bit rows" else dtype) if x.is_floating_point() else x
    with torch.autocast("cpu", enabled=precision.startswith("autocast")):
        return model.to(dtype)(x)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["autocast", "autocast of 16-bit rows", "bfloat16", "float16"])
@pytest.mark.parametrize("network", [encoder, language_model, convolutions])
def test_slight_mixing_in_a_deep_16_bit_network(network, precision, setup):
    model, x = network(Lambda(lambda self, x: x + 0.05 * x.mean(0)))
    with pytest.warns(tr.TorchrelayWarning, match="outputs depend on how the batch is cut, first in layer '4'"):
        in_precision(precision, tr.parallelize(model, recompute=False, **setup), x)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "autocast"])
def test_mixing_in_the_gradients_of_a_deep_network(precision):
    model, x = encoder(Lambda(in_gradients_only))
    with pytest.warns(tr.TorchrelayWarning, match="gradients depend .* backward pass through layer '3"):
        in_precision(precision, tr.parallelize(model, 2), x)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_a_slight_difference_in_a_16_bit_worker(precision, monkeypatch):
    model, x = encoder(Lambda(lambda self, x: x + getattr(sys.modules.get("a_library"), "shift", 0) * x.relu()))
    monkeypatch.setitem(sys.modules, "a_library", types.SimpleNamespace(shift=0.05))
    with pytest.warns(tr.TorchrelayWarning, match="Replica 1 computes other results .* first in layer '4'"):
        in_precision(precision, tr.parallelize(model, 2), x)


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_a_kernel_that_insists_on_16_bits(precision):
    def kernel(self, x):
        assert x.dtype == torch.bfloat16
        return x - x.mean(0)

    with pytest.warns(tr.TorchrelayWarning, match="first in layer '1'"):
        in_precision(precision, tr.parallelize(nn.Sequential(mlp(), Lambda(kernel)), 2), torch.randn(8, 4))


def test_every_replica_keeps_the_settings_of_autocast():
    def forward(self, x):
        return x + torch.is_autocast_cache_enabled() + (torch.get_autocast_dtype("cpu") == torch.float16)

    with quiet(), torch.autocast("cpu", torch.float16, cache_enabled=False):
        assert tr.parallelize(Lambda(forward), 2)(torch.zeros(4)).tolist() == [1] * 4


@functools.cache
def position_table(length, dtype):
    return torch.arange(length).to(dtype).mul(0.37).sin()


@functools.cache
def projection(source, width):
    if source == "numpy":
        return torch.from_numpy(np.random.randn(width, width))
    return torch.randn(width, width, generator=torch.Generator().manual_seed(0) if source == "seeded" else None)


@pytest.mark.parametrize("source", ["seeded", "torch", "numpy"])
def test_a_cached_random_matrix_is_not_held_still(source, setup):
    model = Lambda(lambda self, x: x @ projection(source, x.shape[1])[:4, :4].repeat(x.shape[1] // 4, 1))
    tr.parallelize(model, **setup)
    for width in (4, 8) if setup["devices"] == 1 else (12, 16):  # The second is first seen by the second check.
        with quiet():
            output = model(torch.eye(4, width).repeat(2, 1))
        assert len(output.unique()) == 16 and torch.equal(output[:4], projection(source, width)[:4, :4])


def test_a_cached_table_keeps_its_16_bits():
    position_table.cache_clear()
    model = Lambda(lambda self, x: self.net(x) + position_table(3, self.net[0].weight.dtype), net=mlp()).bfloat16()
    assert tr.parallelize(model, 1, micro_batch_size=4)(torch.randn(8, 4).bfloat16()).dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.Linear, functools.partial(nn.Conv1d, kernel_size=1)])
def test_a_large_weight_is_never_whole_in_float32(kind, monkeypatch):
    copied, to_float32 = [], torch.Tensor.float
    monkeypatch.setattr(torch.Tensor, "float", lambda self: copied.append(4 * self.numel()) or to_float32(self))
    model = nn.Sequential(kind(4096, 2100), Lambda(lambda self, x: x + 0.02 * x.mean(0))).bfloat16()
    x = torch.randn(4, 4096) if kind is nn.Linear else torch.randn(4, 4096, 1)
    with pytest.warns(tr.TorchrelayWarning, match="layer '1'") if kind is nn.Linear else quiet():
        tr.parallelize(model, 1, micro_batch_size=2)(x.bfloat16())
    assert 0 < max(copied) <= 32 << 20 < 4 * model[0].weight.numel()


@pytest.mark.parametrize("owner", [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul])
def test_with_the_newer_switch_for_tensorfloat_32(owner, request):
    request.addfinalizer(functools.partial(setattr, owner, "fp32_precision", owner.fp32_precision))
    owner.fp32_precision = "tf32"
    model = nn.Sequential(mlp(), Lambda(FAULTS["centring"])).float()
    with pytest.warns(tr.TorchrelayWarning, match="first in layer '1'"):
        tr.parallelize(model, 1, micro_batch_size=4)(torch.randn(8, 4).float())


def test_mixing_in_the_gradients_alone(setup):
    model = tr.parallelize(nn.Sequential(nn.Linear(4, 4), Lambda(in_gradients_only), nn.Linear(4, 3)), **setup)
    with pytest.warns(tr.TorchrelayWarning, match="gradients depend .* backward pass through layer '0'"):
        model(torch.randn(8, 4))


def test_a_batch_on_the_wrong_dimension(setup):
    model = Lambda(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(4, 4))
    with pytest.warns(tr.TorchrelayWarning, match="layer 'rnn'.*not on dimension 0"):
        tr.parallelize(model, **setup)(torch.randn(8, 5, 4))
    with quiet():
        tr.parallelize(model, split=1, combine=1, **setup)(torch.randn(5, 8, 4))


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, labels: triplet_loss(y, labels),
        lambda y, labels: (y.square().sum(1) * (labels + 1) ** 3).sum() / ((labels + 1) ** 3).sum(),
    ],
)
def test_a_loss_that_is_no_mean_over_rows(loss):
    model = Lambda(lambda self, x, labels: loss(self.net(x), labels), net=mlp())
    with pytest.warns(tr.TorchrelayWarning, match="the module's own forward.*`combine` rule"):
        tr.parallelize(model, 2, combine="mean")(torch.randn(8, 4), torch.tensor([0, 0, 1, 2, 1, 1, 0, 2]))


def ghost_batch_norm(self, x):
    return torch.cat([self.norm(ghost) for ghost in x.split(12)])


def expert_capacity(self, x):
    chosen = F.one_hot(x[:, 0].gt(0).long(), 2)
    return x * ((chosen.cumsum(0) * chosen).sum(1, keepdim=True) <= 9)


def hardest_examples(self, x):
    return x.square().sum(1).topk(min(10, len(x))).values.mean()


@pytest.mark.parametrize("options", [{"devices": 2}, {"devices": 1, "micro_batch_size": 24}])
@pytest.mark.parametrize("forward", [ghost_batch_norm, expert_capacity, hardest_examples])
def test_mixing_that_shows_only_in_many_rows(forward, options):
    model = Lambda(forward, norm=nn.BatchNorm1d(4))
    tr.parallelize(model, combine="mean" if forward is hardest_examples else 0, recompute=False, **options)
    with pytest.warns(tr.TorchrelayWarning, match="outputs depend on how the batch is cut"):
        model(torch.randn(48, 4))


@pytest.mark.parametrize("width", [3 << 18, 1])
def test_a_probe_that_is_given_up_leaves_no_activations(width, request, capsys):
    """Four wide rows are more than the check may keep, and four narrow ones are refused."""

    def forward(self, x):
        hidden = self.net(x).expand(-1, width).tanh()
        print("made"), weakref.finalize(hidden, sys.stdout.write, "freed\n")
        if width == 1 and len(x) == 4:
            raise ValueError("too many rows")
        return hidden.tanh().sum(1)

    gc.disable(), request.addfinalizer(gc.enable)
    with torch.set_grad_enabled(width > 1):
        tr.parallelize(Lambda(forward, net=nn.Linear(4, 1)), 1, micro_batch_size=2)(torch.randn(4, 4))
    events = capsys.readouterr().out.split()
    assert len(events) > 6 and events == ["made", "freed"] * (len(events) // 2)


def test_a_ghost_batch_norm_that_is_not_synchronised():
    model, x = Lambda(ghost_batch_norm, norm=nn.BatchNorm1d(4)), torch.randn(48, 4)
    expected = copy.deepcopy(model)(x)
    with quiet():
        torch.testing.assert_close(tr.parallelize(model, 2, sync_batch_norm=False)(x), expected)


@pytest.mark.parametrize(("depth", "grad", "most_rows"), [(12, True, 64), (1, True, 32), (12, False, 32)])
def test_two_shards_are_tried_at_once_only_in_the_memory_of_the_real_pass(depth, grad, most_rows, capfd):
    def forward(self, x):
        print(len(x))
        wide = self.net(x)[:, :1].expand(-1, 1 << 16)  # half a MiB a row
        for _ in range(depth):
            wide = wide.tanh()
        return wide.square().sum(1)

    with quiet(), torch.set_grad_enabled(grad):
        tr.parallelize(Lambda(forward, net=mlp()), 1, micro_batch_size=32)(torch.randn(64, 4))
    assert max(map(int, capfd.readouterr().out.split())) == most_rows


def test_mixup_with_a_weight_from_numpy(setup):
    def mixup(self, x):
        weight = np.random.beta(2, 2) if random.random() < 2 else 1
        return weight * x + (1 - weight) * x[torch.randperm(len(x))]

    with pytest.warns(tr.TorchrelayWarning, match="outputs depend on how the batch is cut"):
        tr.parallelize(Lambda(mixup), **setup)(torch.randn(8, 4))


def shuffled_and_back(x):
    order = np.random.permutation(len(x))
    return x[order].tanh()[order.argsort()]


def two_different_columns(row):
    first = second = random.randrange(4)
    while second == first:
        second = random.randrange(4)
    return row + row[first] * row[second]


HELD_DRAWS = {
    "an array": lambda x: x + torch.from_numpy(np.random.randn(len(x), 1)) * np.random.randint(1, 6),
    "a choice": lambda x: x * torch.from_numpy(np.random.choice([1.0, 2.0], x.shape, p=[0.3, 0.7])),
    "masked columns": lambda x: torch.stack([row[np.random.choice(4, 4, replace=False)] for row in x]),
    "a loop in Python": lambda x: torch.stack([row * random.uniform(1, 2) for row in x]),
    "a shuffle that is undone": shuffled_and_back,
}
FREE_DRAWS = {
    "around each value": lambda x: torch.from_numpy(np.random.normal(x.detach().numpy())),
    # Normal numbers are made in pairs, and randint draws until it gets a number in range.
    "imported by name": lambda x, normal=np.random.randn, whole=np.random.randint: (
        (x + torch.from_numpy(normal(len(x), 1))) * whole(1, 6)
    ),
    "a loop that waits": lambda x: torch.stack(list(map(two_different_columns, x))),
}


@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.parametrize("name", HELD_DRAWS | FREE_DRAWS)
def test_draws_for_each_row_are_no_fault(name, rows):
    draw = (HELD_DRAWS | FREE_DRAWS)[name]
    for seed in range(20 if name == "imported by name" else 2):
        np.random.seed(seed), random.seed(seed)
        model = tr.parallelize(Lambda(lambda self, x: draw(x)), 1, micro_batch_size=rows // 2)
        with quiet():
            assert len(model(torch.randn(rows, 4))) == rows


@pytest.mark.parametrize("name", HELD_DRAWS)
def test_mixing_beside_draws_for_each_row(name, setup):
    draw = HELD_DRAWS[name]
    model = nn.Sequential(Lambda(lambda self, x: draw(x)), Lambda(FAULTS["centring"]))
    with pytest.warns(tr.TorchrelayWarning, match="depend on how the batch is cut, first in layer '1'"):
        tr.parallelize(model, **setup)(torch.randn(8, 4))


def test_mixup_with_an_order_from_numpy(setup):
    model = Lambda(lambda self, x: 0.7 * x + 0.3 * x[np.random.permutation(len(x))])
    with pytest.warns(tr.TorchrelayWarning, match="outputs depend on how the batch is cut"):
        tr.parallelize(model, **setup)(torch.randn(16, 4))


def test_a_file_that_forward_imports_draws_freely(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "imported_late.py").write_text("from numpy.random import rand")
    model = Lambda(lambda self, x: torch.from_numpy(__import__("imported_late").rand(len(x))))
    assert len(tr.parallelize(model, 1, micro_batch_size=4)(torch.zeros(8)).unique()) == 8
    del sys.modules["imported_late"]


@pytest.mark.parametrize("start", [0, torch.tensor(0)])
def test_a_count_of_rows_that_even_shards_agree_on(start, setup):
    def counting(total):
        def forward(self, x):
            self.steps, self.rows, self.seen = self.steps + 1, len(x), self.seen + total(len(x))
            return x

        return tr.parallelize(Lambda(forward, steps=start, rows=0, seen=start), recompute=False, **setup)

    wrong, right = counting(int), counting(tr.all_sum)
    with pytest.warns(tr.TorchrelayWarning, match="counts rows in 'seen'.*all_sum") as caught:
        wrong(torch.zeros(8)), wrong(torch.zeros(8))
    with quiet():
        right(torch.zeros(8)), right(torch.zeros(8))
    assert len(caught) == 1 and right.seen == 16


HOOKS = {
    "register_forward_hook": lambda layer, inputs, output: output - output.mean(0),
    "register_forward_pre_hook": lambda layer, inputs: inputs[0] / inputs[0].abs().max(),
    "register_full_backward_hook": lambda layer, gradients, _: (gradients[0] / gradients[0].norm(),),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_mixes_samples(kind, setup):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh())
    getattr(model[1], kind)(HOOKS[kind])
    tr.parallelize(model, **setup)
    with pytest.warns(tr.TorchrelayWarning, match="depend on how the batch is cut"):
        step(model, torch.randn(8, 4)), step(model, torch.randn(8, 4))


def test_a_hook_that_needs_another_does_not_end_the_check():
    def forward(self, x):
        self.calls += 1
        return self.net(x) - (x.mean() if self.calls > 1 else 0)

    model, stack = Lambda(forward, net=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), calls=0), []
    model.net[0].register_forward_hook(lambda layer, inputs, output: stack.append(output))
    model.net[1].register_forward_hook(lambda layer, inputs, output: output + stack.pop())
    tr.parallelize(model, 2)
    with quiet():
        step(model, torch.randn(8, 4))
    with pytest.warns(tr.TorchrelayWarning, match="depend on how the batch is cut"):
        step(model, torch.randn(8, 4))


def test_hooks_that_replace_values_leave_no_trace_of_the_check(setup):
    def run(policy):
        torch.manual_seed(0)
        model, seen = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []

        def double(layer, inputs, output):
            seen.append(len(output))
            return 2 * output

        model[0].register_forward_hook(double)
        tr.parallelize(model, check=policy, **setup)
        with quiet():
            return [step(model, torch.randn(8, 4)) for _ in range(4)], seen

    torch.testing.assert_close(run("warn"), run(False), rtol=0, atol=0)


def test_the_policy():
    model, x = Lambda(FAULTS["centring"]), torch.randn(8, 4)
    with pytest.raises(tr.MismatchError, match="depend on how the batch is cut"):
        tr.parallelize(model, 2, check="error")(x)
    with quiet():
        tr.parallelize(model, 2, check=False)(x)


def test_the_schedule(monkeypatch):
    checked, run = [], check.run
    monkeypatch.setattr(check, "run", lambda *args: checked.append(calls) or run(*args))
    model, x = tr.parallelize(mlp(), 2), torch.randn(8, 4)
    for calls in range(1, 21):
        if calls == 10:
            model.append(nn.Tanh())
        model.train(calls < 18)(x)
    assert checked == [1, 2, 4, 8, 10, 11, 13, 17, 18, 19]


def test_a_long_run_is_checked_at_even_intervals():
    assert list(filter(check.is_due, range(500, 5200))) == [512, 1024, 2048, 3072, 4096, 5120]


SCALE, SPAN = contextvars.ContextVar("scale", default=1.0), contextvars.ContextVar("span")


def scaled(self, x):
    return x * SCALE.get()


def test_a_context_variable_that_is_set_for_one_call(monkeypatch):
    checked, run = [], check.run
    monkeypatch.setattr(check, "run", lambda *args: checked.append(calls) or run(*args))
    model, x = tr.parallelize(Lambda(scaled), 2), torch.ones(8, 4)
    for calls in range(1, 22):
        context = contextvars.copy_context()
        context.run(SPAN.set, object() if calls > 9 else None)  # as a tracing library does
        context.run(SCALE.set, 2.0) if calls == 21 else None
        with pytest.warns(tr.TorchrelayWarning, match="a context variable") if calls == 21 else quiet():
            context.run(model, x)
    assert checked == [1, 2, 4, 8, 10, 11, 13, 16, 17, 21]


def test_state_that_did_not_reach_a_worker(monkeypatch):
    library = types.SimpleNamespace(scale=2.0)
    layer = Lambda(lambda self, x: x * getattr(sys.modules.get("a_library"), "scale", 1.0))
    monkeypatch.setitem(sys.modules, "a_library", library)
    with pytest.warns(tr.TorchrelayWarning, match="Replica 1 computes other results .* first in layer '1'"):
        tr.parallelize(nn.Sequential(mlp(), layer), 2)(torch.randn(8, 4))


def test_a_file_that_was_edited_after_it_was_imported(tmp_path, monkeypatch):
    source = (
        "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n        return super().forward(x).{}()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_later.py").write_text(source.format("relu"))
    model = __import__("edited_later").Net(4, 4)
    (tmp_path / "edited_later.py").write_text(source.format("tanh"))
    with pytest.warns(tr.TorchrelayWarning, match="edited after it was imported"):
        tr.parallelize(model, 2)(torch.randn(8, 4))
    del sys.modules["edited_later"]


def test_the_environment_reaches_the_workers(monkeypatch):
    def shifted():
        return tr.parallelize(Lambda(lambda self, x: x + float(os.environ.get("TEST_SHIFT", "0"))), 2, check=False)

    models = shifted(), shifted()
    for turn, shift in enumerate([0, 2, 0, 3, 3]):
        monkeypatch.setenv("TEST_SHIFT", str(shift))
        assert models[turn % 2](torch.zeros(4)).tolist() == [shift] * 4


CALLS = 0


def test_nobody_can_tell_that_it_ran(setup, capfd):
    def forward(self, x):
        global CALLS
        CALLS += 1
        self.calls += 1
        self.net[0].weight.data.mul_(0.9)
        return self.net(x) * random.random() * np.random.rand() * torch.rand((), generator=self.generator)

    def run(policy):
        global CALLS
        CALLS, seen = 0, []
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = Lambda(forward, net=normed().append(nn.Dropout()), calls=0, generator=torch.Generator().manual_seed(0))
        model.net[2].register_forward_hook(lambda *_: print("hook", flush=True))
        model.net[3].bias.register_hook(lambda gradient: seen.append(gradient.clone()))
        tr.parallelize(model, check=policy, recompute=False, **setup)
        results = [step(model, torch.randn(8, 4)) for _ in range(4)]
        generators = torch.get_rng_state(), model.generator.get_state(), random.random(), np.random.rand()
        return results, seen, generators, model.calls, CALLS, capfd.readouterr().out.count("hook")

    torch.testing.assert_close(run("warn"), run(False), rtol=0, atol=0)


def test_state_beside_something_that_cannot_be_pickled():
    def forward(self, x):
        self.history["scales"].append(2.0)
        with self.guard:
            self.events.put(len(x))
        return x * sum(self.history["scales"])

    model = Lambda(forward, history={"scales": []}, guard=threading.Lock(), events=queue.Queue())
    tr.parallelize(model, 1, micro_batch_size=4)
    with quiet():
        assert [model(torch.ones(8)).tolist() for _ in range(3)] == [[2] * 8, [4] * 8, [6] * 8]
    assert model.history == {"scales": [2.0] * 3}
    assert model.events.qsize() >= 6  # Another thread may be reading it, so nothing is taken back.


def deep(width=16, depth=24):
    blocks = [
        nn.Sequential(nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(depth)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.BatchNorm1d(width))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        chosen, out = self.gate(tokens).argmax(1), torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            out[chosen == index] = expert(tokens[chosen == index]).to(out.dtype)
        return out.view_as(x)


RIGHT = {
    "deep": deep,
    "transformer": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 6),
    "experts": Experts,
    "numpy noise": lambda: Lambda(lambda self, x: x * torch.from_numpy(np.random.rand(len(x), 1, 1) > 0.5)),
    "unseeded noise": lambda: Lambda(lambda self, x: x + torch.tensor(np.random.default_rng().random(x.shape))),
    "a loop that waits for a draw": lambda: Lambda(
        lambda self, x: x * next(1 for _ in iter(int, 1) if torch.rand(()) > 0.6)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = tr.parallelize(RIGHT[name]().to(dtype), 2)
    with quiet(), torch.autocast("cpu", enabled=precision == "autocast"):
        for _ in range(2):
            assert len(model(torch.randn(8, 16, 8).to(dtype))) == 8


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_no_false_alarm_on_the_exactness_suite(precision):
    """The programs compare nothing here, and some insist on their types: only the warnings count."""
    from tests.parallel import cases

    torch.set_default_dtype(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    finished = 0
    programs = {name: program for name, (program, _) in cases.CASES.items() if not name.startswith("change")}
    for name, program in programs.items():
        with warnings.catch_warnings(record=True) as caught, torch.autocast("cpu", enabled=precision == "autocast"):
            warnings.simplefilter("always")
            try:
                program(functools.partial(tr.parallelize, devices=2))
                finished += 1
            except (RuntimeError, TypeError, AssertionError):
                pass
        assert not [w for w in caught if "how the batch is cut" in str(w.message) or "Replica" in str(w.message)], name
    assert finished > 0.8 * len(programs)
