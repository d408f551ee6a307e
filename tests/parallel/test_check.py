"""The check finds wrong results and names their layer, raises no false alarm, and is otherwise not noticed."""

import contextvars
import copy
import functools
import os
import queue
import random
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchrelay as tr
from tests.parallel.models import Lambda, mlp, normed, quiet, refused, step, triplet_loss
from torchrelay.parallel.check import compare

pytestmark = pytest.mark.slow

strictly = functools.partial(tr.parallelize, check="error")


@pytest.fixture
def checks(monkeypatch):
    """Counts the checks that the caller takes part in."""
    counter, run = types.SimpleNamespace(count=0), compare.run
    monkeypatch.setattr(compare, "run", lambda *args: setattr(counter, "count", counter.count + 1) or run(*args))

    def is_checked(call):
        before = counter.count
        call()
        return counter.count > before

    return is_checked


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
    with refused("first in layer '2.1' (Lambda)"):
        strictly(model, **setup)(torch.randn(8, 4, dtype=dtype))


@pytest.mark.parametrize("rows", [8, 256])
def test_mixing_of_a_hundred_thousandth(rows):
    model = nn.Sequential(mlp(4, 4), nn.Dropout(), Lambda(lambda self, x: x - 1e-5 * x.mean(0))).float()
    with refused("samples mix"):
        strictly(model, 1, micro_batch_size=rows // 2)(torch.randn(rows, 4).float())


def test_gradients_that_depend_on_the_batchs_size_in_a_large_model():
    def forward(self, x):
        (hidden := self.net(x)).register_hook(lambda gradient: gradient / len(gradient))
        return hidden.repeat(1, 1 << 18).tanh().sum(1)

    with refused("the backward pass through layer 'net'"):
        strictly(Lambda(forward, net=nn.Linear(4, 3)), 1, micro_batch_size=4)(torch.randn(8, 4))


def test_rows_that_are_all_alike_do_not_pass_for_a_check(setup):
    model = strictly(Lambda(lambda self, x: x.flip(0)), **setup)
    model(torch.ones(8, 4))
    with refused("depend on how the batch is cut"):
        model(torch.randn(8, 4))


def test_what_cannot_be_compared_is_no_pass(setup):
    model = Lambda(lambda self, x: x + torch.tensor(np.random.default_rng().random(x.shape)))
    with refused("other results each time for the same rows and seeds"):
        strictly(model, **setup)(torch.randn(8, 4))


def test_under_autocast():
    model = strictly(nn.Sequential(mlp(4, 4), Lambda(FAULTS["centring"])).float(), 2)
    with torch.autocast("cpu"), pytest.raises(tr.MismatchError, match="first in layer '1'"):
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


@pytest.mark.parametrize("precision", ["autocast", "autocast of 16-bit rows", "bfloat16", "float16"])
@pytest.mark.parametrize("network", [encoder, language_model, convolutions])
def test_slight_mixing_in_a_deep_16_bit_network(network, precision, setup):
    model, x = network(Lambda(lambda self, x: x + 0.05 * x.mean(0)))
    with pytest.raises(tr.MismatchError, match="first in layer '4'"):
        in_precision(precision, strictly(model, recompute=False, **setup), x)


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
def test_mixing_in_the_gradients_of_a_deep_network(precision):
    model, x = encoder(Lambda(in_gradients_only))
    with pytest.raises(tr.MismatchError, match="backward pass through layer '3"):
        in_precision(precision, strictly(model, 2), x)


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_a_slight_difference_in_a_16_bit_worker(precision, monkeypatch):
    model, x = encoder(Lambda(lambda self, x: x + getattr(sys.modules.get("a_library"), "shift", 0) * x.relu()))
    monkeypatch.setitem(sys.modules, "a_library", types.SimpleNamespace(shift=0.05))
    with pytest.raises(tr.MismatchError, match=r"Replica 1 computes other results .* first in layer '4'"):
        in_precision(precision, strictly(model, 2), x)


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_a_kernel_that_insists_on_16_bits(precision):
    def kernel(self, x):
        assert x.dtype == torch.bfloat16
        return x - x.mean(0)

    with pytest.raises(tr.MismatchError, match="first in layer '1'"):
        in_precision(precision, strictly(nn.Sequential(mlp(), Lambda(kernel)), 2), torch.randn(8, 4))


def test_every_replica_keeps_the_settings_of_autocast():
    def forward(self, x):
        return x + torch.is_autocast_cache_enabled() + (torch.get_autocast_dtype("cpu") == torch.float16)

    with quiet(), torch.autocast("cpu", torch.float16, cache_enabled=False):
        assert strictly(Lambda(forward), 2)(torch.zeros(4)).tolist() == [1] * 4


@functools.cache
def projection(source, width):
    if source == "numpy":
        return torch.from_numpy(np.random.randn(width, width))
    return torch.randn(width, width, generator=torch.Generator().manual_seed(0) if source == "seeded" else None)


@pytest.mark.parametrize("source", ["seeded", "torch", "numpy"])
def test_a_cached_random_matrix_is_not_held_still(source, setup):
    model = Lambda(lambda self, x: x @ projection(source, x.shape[1])[:4, :4].repeat(x.shape[1] // 4, 1))
    strictly(model, **setup)
    if setup["devices"] > 1 and source != "seeded":  # Each replica would cache another.
        with refused("Replica 1 computes other results"):
            model(torch.eye(4, 12).repeat(2, 1))
        return
    for width in (4, 8) if setup["devices"] == 1 else (12, 16):  # The second is first seen by the second check.
        with quiet():
            output = model(torch.eye(4, width).repeat(2, 1))
        assert len(output.unique()) == 16 and torch.equal(output[:4], projection(source, width)[:4, :4])


@pytest.mark.parametrize("owner", [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul])
def test_with_the_newer_switch_for_tensorfloat_32(owner, request):
    request.addfinalizer(functools.partial(setattr, owner, "fp32_precision", owner.fp32_precision))
    owner.fp32_precision = "tf32"
    model = nn.Sequential(mlp(), Lambda(FAULTS["centring"])).float()
    with pytest.raises(tr.MismatchError, match="first in layer '1'"):
        strictly(model, 1, micro_batch_size=4)(torch.randn(8, 4).float())


def test_mixing_in_the_gradients_alone(setup):
    model = strictly(nn.Sequential(nn.Linear(4, 4), Lambda(in_gradients_only), nn.Linear(4, 3)), **setup)
    with pytest.raises(tr.MismatchError, match="backward pass through layer '0'"):
        model(torch.randn(8, 4))


def test_a_batch_on_the_wrong_dimension(setup):
    model = Lambda(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(4, 4))
    with pytest.raises(tr.MismatchError, match="first in layer 'rnn'"):
        strictly(model, **setup)(torch.randn(8, 5, 4))
    with quiet():
        strictly(model, split=1, combine=1, **setup)(torch.randn(5, 8, 4))


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, labels: triplet_loss(y, labels),
        lambda y, labels: (y.square().sum(1) * (labels + 1) ** 3).sum() / ((labels + 1) ** 3).sum(),
    ],
)
def test_a_loss_that_is_no_mean_over_rows(loss):
    model = Lambda(lambda self, x, labels: loss(self.net(x), labels), net=mlp())
    with pytest.raises(tr.MismatchError, match="the module's own forward"):
        strictly(model, 2, combine="mean")(torch.randn(8, 4), torch.tensor([0, 0, 1, 2, 1, 1, 0, 2]))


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
    strictly(model, combine="mean" if forward is hardest_examples else 0, recompute=False, **options)
    with pytest.raises(tr.MismatchError, match="depend on how the batch is cut"):
        model(torch.randn(48, 4))


def test_a_ghost_batch_norm_that_is_not_synchronised():
    model, x = Lambda(ghost_batch_norm, norm=nn.BatchNorm1d(4)), torch.randn(48, 4)
    expected = copy.deepcopy(model)(x)
    with quiet():
        torch.testing.assert_close(strictly(model, 2, sync_batch_norm=False)(x), expected)


def test_mixup_with_a_weight_from_numpy(setup):
    def mixup(self, x):
        weight = np.random.beta(2, 2) if random.random() < 2 else 1
        return weight * x + (1 - weight) * x[torch.randperm(len(x))]

    with pytest.raises(tr.MismatchError, match="depend on how the batch is cut"):
        strictly(Lambda(mixup), **setup)(torch.randn(8, 4))


def shuffled_and_back(x):
    order = np.random.permutation(len(x))
    return x[order].tanh()[order.argsort()]


def two_different_columns(row):
    first = second = random.randrange(4)
    while second == first:
        second = random.randrange(4)
    return row + row[first] * row[second]


DRAWS = {
    "an array": lambda x: x + torch.from_numpy(np.random.randn(len(x), 1)),
    "a choice": lambda x: x * torch.from_numpy(np.random.choice([1.0, 2.0], x.shape, p=[0.3, 0.7])),
    "masked columns": lambda x: torch.stack([row[np.random.choice(4, 4, replace=False)] for row in x]),
    "a loop in Python": lambda x: torch.stack([row * random.uniform(1, 2) for row in x]),
    "a shuffle that is undone": shuffled_and_back,
    "around each value": lambda x: torch.from_numpy(np.random.normal(x.detach().numpy())),
    "a loop that waits": lambda x: torch.stack(list(map(two_different_columns, x))),
    "a number from torch for each": lambda x: torch.stack([row * torch.rand(()) for row in x]),
    "an operator with its own dropout": lambda x: dropped(x),
}


@torch.library.custom_op("torchrelay_tests::dropped", mutates_args=())
def dropped(x: torch.Tensor) -> torch.Tensor:
    return x * (torch.rand_like(x) > 0.2)


@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_for_each_row_are_no_fault(name, rows):
    draw = DRAWS[name]
    for seed in range(3):
        np.random.seed(seed), random.seed(seed)
        model = strictly(Lambda(lambda self, x: draw(x)), 1, micro_batch_size=rows // 2)
        with quiet():
            assert len(model(torch.randn(rows, 4))) == rows


@pytest.mark.parametrize("name", DRAWS)
def test_mixing_beside_draws_for_each_row(name):
    draw = DRAWS[name]
    model = nn.Sequential(Lambda(lambda self, x: draw(x)), Lambda(FAULTS["centring"]))
    with pytest.raises(tr.MismatchError, match="first in layer '1'"):
        strictly(model, 1, micro_batch_size=4)(torch.randn(8, 4))


def test_mixup_with_an_order_from_numpy(setup):
    model = Lambda(lambda self, x: 0.7 * x + 0.3 * x[np.random.permutation(len(x))])
    with pytest.raises(tr.MismatchError, match="depend on how the batch is cut"):
        strictly(model, **setup)(torch.randn(16, 4))


@pytest.mark.parametrize("start", [0, torch.tensor(0)])
def test_a_count_of_rows_that_even_shards_agree_on(start, setup):
    def counting(total):
        def forward(self, x):
            self.steps, self.seen = self.steps + 1, self.seen + total(len(x))
            return x

        return strictly(Lambda(forward, steps=start, seen=start), recompute=False, **setup)

    wrong, right = counting(int), counting(tr.all_sum)
    with pytest.raises(tr.MismatchError, match=r"'seen' depends on the rows.*all_sum"):
        wrong(torch.zeros(8))
    with quiet():
        right(torch.zeros(8)), right(torch.zeros(8))
    assert right.seen == 16


HOOKS = {
    "register_forward_hook": lambda layer, inputs, output: output - output.mean(0),
    "register_forward_pre_hook": lambda layer, inputs: inputs[0] / inputs[0].abs().max(),
    "register_full_backward_hook": lambda layer, gradients, _: (gradients[0] / gradients[0].norm(),),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_mixes_samples(kind, setup):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh())
    getattr(model[1], kind)(HOOKS[kind])
    strictly(model, **setup)
    with pytest.raises(tr.MismatchError, match="depend on how the batch is cut"):
        model(torch.randn(8, 4))


def test_hooks_that_replace_values_leave_no_trace_of_the_check(setup):
    def run(policy):
        torch.manual_seed(0)
        model, seen = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []

        def double(layer, inputs, output):
            seen.append(len(seen))
            return 2 * output

        model[0].register_forward_hook(double)
        strictly(model, check=policy, **setup)
        with quiet():
            return [step(model, torch.randn(8, 4)) for _ in range(4)], seen

    torch.testing.assert_close(run("auto"), run(False), rtol=0, atol=0)


def test_the_schedule(checks):
    model, x = strictly(mlp(), 1, micro_batch_size=4), torch.randn(8, 4)
    with torch.no_grad():
        assert [call for call in range(1, 300) if checks(lambda: model(x))] == [1, 8, 256]
        assert [checks(lambda: model.eval()(x)) for _ in range(2)] == [True, False]
        model.append(nn.Tanh().eval())
        assert checks(lambda: model(x))


@pytest.mark.parametrize("how", ["attribute", "argument"])
def test_a_number_that_changes_at_every_call_is_checked_ever_less_often(how, checks):
    model = strictly(Lambda(lambda self, x, scale: x * scale * self.scale, scale=1.0), 1, micro_batch_size=4)

    def call(number):
        model.scale = number if how == "attribute" else 1.0
        model(torch.randn(8, 4), number if how == "argument" else 1.0)

    assert [n for n in range(1, 120) if checks(functools.partial(call, n))] == [1, 2, 3, 4, 8, 24, 88]


def test_loops_of_any_length_are_checked_ever_less_often(checks):
    model = strictly(
        Lambda(lambda self, x: sum(self.net(column) for column in x.unbind(1)), net=mlp()), 1, micro_batch_size=2
    )
    assert sum(checks(functools.partial(model, torch.randn(4, length, 4))) for length in range(2, 42)) <= 6


@pytest.mark.parametrize("grad", [True, False])
def test_mixing_that_an_attribute_switches_on(grad, setup):
    model = strictly(Lambda(lambda self, x: x - self.strength * x.mean(0), strength=0.0), **setup)
    with torch.set_grad_enabled(grad):
        for _ in range(10):
            model(torch.randn(8, 4))
        model.strength = 0.1
        with refused("samples mix"):
            model(torch.randn(8, 4))


def test_mixing_on_a_path_that_only_some_rows_take(setup):
    model = strictly(
        Lambda(lambda self, x: self.net(x).softmax(0) if (x > 50).any() else self.net(x), net=mlp()), **setup
    )
    for _ in range(10):
        model(x := torch.randn(16, 4))
    with refused("depend on how the batch is cut"):
        model(x.index_fill(0, torch.tensor(15), 100))


SCALE, SPAN = contextvars.ContextVar("scale", default=1.0), contextvars.ContextVar("span")


def scaled(self, x):
    return x * SCALE.get()


def test_a_context_variable_that_is_set_for_one_call():
    model, x = tr.parallelize(Lambda(scaled), 2), torch.randn(8, 4)
    for _ in range(20):
        context = contextvars.copy_context()
        context.run(SPAN.set, object())  # as a tracing library does
        context.run(model, x)
    context.run(SCALE.set, 2.0)
    with refused("a context variable"):
        context.run(model, x)


def test_state_that_did_not_reach_a_worker(monkeypatch):
    library = types.SimpleNamespace(scale=2.0)
    layer = Lambda(lambda self, x: x * getattr(sys.modules.get("a_library"), "scale", 1.0))
    monkeypatch.setitem(sys.modules, "a_library", library)
    with pytest.raises(tr.MismatchError, match=r"Replica 1 computes other results .* first in layer '1'"):
        strictly(nn.Sequential(mlp(), layer), 2)(torch.randn(8, 4))


def test_a_file_that_was_edited_after_it_was_imported(tmp_path, monkeypatch):
    source = (
        "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n        return super().forward(x).{}()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_later.py").write_text(source.format("relu"))
    model = __import__("edited_later").Net(4, 4)
    (tmp_path / "edited_later.py").write_text(source.format("tanh"))
    with pytest.raises(tr.MismatchError, match="edited after it was imported"):
        strictly(model, 2)(torch.randn(8, 4))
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
        return self.net(x) * torch.rand((), generator=self.generator) * torch.tensor([[random.random()] for _ in x])

    def run(policy):
        global CALLS
        CALLS, seen = 0, []
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model = Lambda(forward, net=normed().append(nn.Dropout()), calls=0, generator=torch.Generator().manual_seed(0))
        model.net[2].register_forward_hook(lambda *_: print("hook", flush=True))
        model.net[3].bias.register_hook(lambda gradient: seen.append(gradient.clone()))
        strictly(model, check=policy, recompute=False, **setup)
        results = [step(model, torch.randn(8, 4)) for _ in range(4)]
        generators = torch.get_rng_state(), model.generator.get_state(), random.random(), np.random.rand()
        return results, seen, generators, model.calls, CALLS, capfd.readouterr().out.count("hook")

    torch.testing.assert_close(run("auto"), run(False), rtol=0, atol=0)


def test_state_beside_something_that_cannot_be_pickled():
    def forward(self, x):
        self.history["scales"].append(2.0)
        with self.guard:
            self.events.put(len(x))
        return x * sum(self.history["scales"])

    model = Lambda(forward, history={"scales": []}, guard=threading.Lock(), events=queue.Queue())
    strictly(model, 1, micro_batch_size=4)
    with quiet():
        assert [model(torch.ones(8)).tolist() for _ in range(3)] == [[2] * 8, [4] * 8, [6] * 8]
    assert model.history == {"scales": [2.0] * 3}
    assert model.events.qsize() >= 6  # Another thread may be reading it, so nothing is taken back.


def deep(width=16, depth=24):
    blocks = [
        nn.Sequential(nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(depth)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.BatchNorm1d(width))


def flex(self, x):
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(*[x.mT[:, None]] * 3)


class Experts(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.gate, self.experts = (
            nn.Linear(8, 4),
            nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout)) for _ in range(4)),
        )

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
    "experts with dropout": lambda: Experts(dropout=0.2),
    "a choice that is drawn and never taken": lambda: Lambda(lambda self, x: x if torch.rand(()) < 0 else x.sin()),
    "flex_attention": lambda: nn.Sequential(nn.Dropout(), Lambda(flex), nn.Linear(16, 4)),
    "numpy noise": lambda: Lambda(lambda self, x: x * torch.from_numpy(np.random.rand(len(x), 1, 1) > 0.5)),
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = strictly(RIGHT[name]().to(dtype), 2)
    with quiet(), torch.autocast("cpu", enabled=precision == "autocast"):
        for _ in range(2):
            assert len(model(torch.randn(8, 16, 8).to(dtype))) == 8


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_no_false_alarm_on_the_exactness_suite(precision):
    """The programs compare nothing here, and some insist on their types: only the warnings count."""
    from tests.parallel import cases

    torch.set_default_dtype(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    finished = 0
    programs = {name: program for name, (program, _) in cases.CASES.items() if not name.startswith("change")}
    if precision != "float32":  # The two share the programs out.
        programs = dict(list(programs.items())[precision == "autocast" :: 2])
    for name, program in programs.items():
        with warnings.catch_warnings(record=True) as caught, torch.autocast("cpu", enabled=precision == "autocast"):
            warnings.simplefilter("always")
            try:
                program(functools.partial(tr.parallelize, devices=2))
                finished += 1
            except (RuntimeError, TypeError, AssertionError):
                pass
        assert not [w for w in caught if "gets the whole batch" in str(w.message)] or name == "first_layer_in_place", (
            name
        )
    assert finished > 0.8 * len(programs)
