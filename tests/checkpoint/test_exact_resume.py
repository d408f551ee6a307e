"""A resume is the saved run, or it says why not. Sound ones stay quiet: any other warning fails a test here."""

import copy
import itertools
import random
from collections import defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import torchrelay as tr
from tests.checkpoint.helpers import Net, assert_same, data_parallel, states, train, trained

pytestmark = pytest.mark.filterwarnings("error::torchrelay.TorchrelayWarning")


def warns(words):
    return pytest.warns(tr.TorchrelayWarning, match=words)


def refused(words, load, *source, **targets):
    """The load changes nothing, until strict=False lets it through."""

    def present():
        return copy.deepcopy([each.state_dict() if hasattr(each, "state_dict") else each for each in targets.values()])

    before = present()
    with pytest.raises(tr.MismatchError, match=f"(?s){words}.*strict=False"):
        load(*source, **targets)
    assert_same(present(), before)
    with warns(words):
        load(*source, strict=False, **targets)


def layers(order="ab"):
    """Two layers of one shape, so that nothing but their names tells their states apart."""
    made = {name: nn.Linear(3, 3, bias=False) for name in "ab"}
    for seed, layer in enumerate(made.values()):
        nn.init.normal_(layer.weight, generator=torch.Generator().manual_seed(seed))
    return nn.ModuleDict({name: made[name] for name in order})


def steps(model, optimizer, count, scale=1):
    def loss():
        optimizer.zero_grad()
        value = (scale * model.b(model.a(torch.eye(3, dtype=model.a.weight.dtype)).tanh()) - 1).square().mean()
        value.backward()
        return value

    for _ in range(count):
        optimizer.step(loss)
    return [model.a.weight.detach(), model.b.weight.detach()]


# Modules' own loading code


class DropsItsHead(Net):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict({k: v for k, v in state.items() if not k.startswith("head.")}, strict=False)


class WithExtraState(DropsItsHead):
    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        pass


class TakesNoStrict(Net):
    def load_state_dict(self, state):
        self.was_called = True
        return super().load_state_dict(state)


class Counts(Net):
    def state_dict(self, *, destination=None, prefix="", keep_vars=False):
        state = super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        state[f"{prefix}count"] = self.head.bias.sum().item()
        return state

    def load_state_dict(self, state, strict=True):
        self.count = state.pop("count")
        return super().load_state_dict(state, strict)


@pytest.mark.parametrize("kind", [DropsItsHead, WithExtraState, TakesNoStrict, Counts])
def test_a_child_is_restored_whatever_its_load_state_dict(path, kind):
    model, other = (nn.Sequential(kind(seed=seed)) for seed in (0, 1))
    tr.save(path, model=model)
    tr.load(path, model=other)
    assert_same(states(other), states(model))


@pytest.mark.parametrize("wrap", [lambda model: model, data_parallel])
def test_the_roots_override_is_called_even_if_it_takes_no_strict(path, wrap):
    tr.save(path, model=Net())
    model = TakesNoStrict(seed=1)
    tr.load(path, model=wrap(model))
    assert model.was_called
    assert_same(states(model), states(Net()))


def test_an_override_without_strict_still_reports_by_name_and_loads_in_part(path):
    tr.save(path, model=Net())
    model = TakesNoStrict(seed=1, classes=4)
    model.extra = nn.Parameter(torch.ones(1))
    with pytest.raises(tr.MismatchError, match=r"(?s)'model\.extra'.*'model\.head\.weight'"):
        tr.load(path, model=model)
    assert "model.extra" in tr.load(path, model=model, strict=False).missing
    assert_same(states(model.body), states(Net().body))


def test_what_the_roots_override_leaves_out_is_named(path):
    tr.save(path, model=Net())
    words = r"'model\.head\.weight' and 'model\.head\.bias' did not get the saved values"
    refused(words, tr.load, path, model=DropsItsHead(seed=1))


class Gain(nn.Module):
    _version = 2

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(2))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "gain"] = state[prefix + "gain"] - 1
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("wrap", [lambda model: model, data_parallel])
@pytest.mark.parametrize("build", [Gain, lambda: nn.Sequential(nn.Sequential(Gain()))])
def test_torch_saves_layer_versions_reach_the_layers(path, build, wrap):
    model, other = build(), build()
    torch.save({"weights": wrap(model).state_dict()}, path)
    tr.load(path, model=other)
    assert_same(states(other), states(model))


@pytest.mark.parametrize("protocol", [2, 4])
def test_torch_saves_plain_entries_come_back(path, protocol):
    entries = {
        "folder": Path("/data/a b"),
        "devices": [torch.device("cuda", 1), torch.device("cpu")],
        "history": defaultdict(list, loss=[torch.ones(1)]),
        "counts": defaultdict(int, a=2),
        "recent": [deque([1, 2], 5), deque("a")],
        "others": [range(3), 1 + 2j],
    }
    torch.save(entries, path, pickle_protocol=protocol)
    assert_same(dict(tr.load(path)), entries)


@pytest.mark.parametrize("layout", ["tutorial", "lightning", "nested", "folder"])
def test_a_lone_optimizer_and_scheduler_are_found_under_any_key(tmp_path, layout):
    def build(seed):
        model, optimizer = trained(seed)
        return {"model": model, "optimizer": optimizer, "scheduler": lr_scheduler.StepLR(optimizer, 1 + seed)}

    saved, targets = build(0), build(1)
    weights, moments, schedule = states(*saved.values())
    files = {
        "tutorial": {"last.pt": {"model_state_dict": weights, "optimizer_state_dict": moments, "sched": schedule}},
        "lightning": {"a.ckpt": {"state_dict": weights, "optimizer_states": [moments], "lr_schedulers": [schedule]}},
        "nested": {"last.pt": {"model": weights, "trainer": {"opt": moments, "lr": schedule}}},
        "folder": {"pytorch_model.bin": weights, "optimizer.pt": moments, "scheduler.pt": schedule},
    }[layout]
    for name, tree in files.items():
        torch.save(tree, tmp_path / name)
    assert tr.load(tmp_path, **targets) == {}
    assert_same(states(*targets.values()), states(*saved.values()))


def test_of_several_optimizers_none_is_guessed(path):
    model, optimizer = trained()
    torch.save({"model": model.state_dict(), "g": optimizer.state_dict(), "d": optimizer.state_dict()}, path)
    with pytest.raises(tr.MismatchError, match="'g' and 'd'"):
        tr.load(path, model=model, optimizer=optimizer)
    tr.load(path, model=model, g=optimizer)


# State goes back to its parameter


@pytest.mark.parametrize("named", [False, True], ids=["target-unnamed", "target-named"])
@pytest.mark.parametrize("wrap", [lambda model: model, data_parallel])
def test_torch_saves_param_names_are_followed(path, wrap, named):
    model, other = layers(), layers("ba")
    optimizer = optim.Adam(wrap(model).named_parameters())
    steps(model, optimizer, 2)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    resumed = optim.Adam(other.named_parameters() if named else other.parameters())
    tr.load(path, model=other, optimizer=resumed)
    assert_same(steps(other, resumed, 2), steps(model, optimizer, 2))


def test_without_names_the_order_of_the_weights_is_followed_only_on_request(path):
    model, other = layers(), layers("ba")
    optimizer, resumed = optim.Adam(model.parameters()), optim.Adam(other.parameters())
    steps(model, optimizer, 2)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    refused(
        "'model.b.weight' and 'model.a.weight' were then in another order",
        tr.load,
        path,
        model=other,
        optimizer=resumed,
    )
    assert_same(steps(other, resumed, 2), steps(model, optimizer, 2))


class ListsInGroups(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"rates": [0.9, 0.1]})
        self.param_groups[0]["velocities"] = [torch.zeros_like(p) for p in self.param_groups[0]["params"]]

    def velocities(self):
        return self.param_groups[0]["velocities"]

    def step(self, closure):
        closure()
        keep, rate = self.param_groups[0]["rates"]
        for position, parameter in enumerate(self.param_groups[0]["params"]):
            parameter.data -= rate * self.velocities()[position].mul_(keep).add_(parameter.grad)


class ListsBeside(ListsInGroups):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.own = dict(enumerate(self.param_groups[0].pop("velocities")))

    def velocities(self):
        return self.own

    def state_dict(self):
        return super().state_dict() | {"own": self.own}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.own = state["own"]


class Sharp(optim.Optimizer):
    """Its state_dict has nothing of Adam's, and loading it parts their groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.base_optimizer = optim.Adam(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups

    def step(self, closure):
        self.base_optimizer.step(closure)
        self.param_groups[0]["lr"] *= 0.9


class Several:
    def __init__(self, parameters):
        parameters = list(parameters)
        self.optimizers = [optim.Adam(parameters), optim.SGD(parameters, 0.1, momentum=0.9)]

    def zero_grad(self):
        self.optimizers[0].zero_grad()

    def step(self, closure):
        for optimizer in self.optimizers:
            optimizer.step(closure)

    def state_dict(self):
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_state_dict(self, state):
        for optimizer, saved in zip(self.optimizers, state, strict=True):
            optimizer.load_state_dict(saved)


class MasterWeights(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.masters = [p.detach().double() for p in self.param_groups[0]["params"]]
        self.inner = optim.Adam(self.masters, lr=0.1)

    def step(self, closure):
        closure()
        for master, parameter in zip(self.masters, self.param_groups[0]["params"], strict=True):
            master.grad = parameter.grad.double()
        self.inner.step()
        for master, parameter in zip(self.masters, self.param_groups[0]["params"], strict=True):
            parameter.data.copy_(master)


UNUSUAL = [ListsInGroups, ListsBeside, Sharp, Several, lambda parameters: optim.LBFGS(parameters, max_iter=2)]


@pytest.mark.parametrize(("make", "order"), [*itertools.product(UNUSUAL, ["ab", "ba"]), (MasterWeights, "ab")])
def test_any_optimizer_continues_in_any_order(path, make, order):
    model, other = layers(), layers(order)
    optimizer, resumed = make(model.parameters()), make(other.parameters())
    steps(model, optimizer, 2)
    tr.save(path, model=model, optimizer=optimizer)
    tr.load(path, model=other, optimizer=resumed)
    assert_same(steps(other, resumed, 3), steps(model, optimizer, 3))


def test_master_weights_in_another_order_are_refused(path):
    model, other = layers(), layers("ba")
    tr.save(path, model=model, optimizer=MasterWeights(model.parameters()))
    refused(
        "optimizer.inner holds tensors.*another order",
        tr.load,
        path,
        model=other,
        optimizer=MasterWeights(other.parameters()),
    )


def test_a_flat_vector_in_another_order_is_refused(path):
    model, other = layers(), layers("ba")
    optimizer = optim.SGD(model.parameters())
    optimizer.state[model.a.weight]["direction"] = torch.ones(18)
    tr.save(path, model=model, optimizer=optimizer)
    refused("another order.*direction", tr.load, path, model=other, optimizer=optim.SGD(other.parameters()))


def test_an_inner_optimizer_that_another_program_left_out_is_named(path):
    model = layers()
    optimizer = Sharp(model.parameters())
    steps(model, optimizer, 1)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    refused(r"optimizer\.base_optimizer", tr.load, path, model=model, optimizer=Sharp(model.parameters()))


@pytest.mark.parametrize("as_item", [False, True])
def test_a_trained_tensor_outside_the_model_is_restored(path, as_item):
    def build():
        model, scale = layers(), nn.Parameter(torch.ones(()))
        items = {"model": model, "optimizer": optim.Adam([scale, *model.parameters()], lr=0.1)}
        return items | ({"scale": scale} if as_item else {}), lambda: steps(model, items["optimizer"], 2, scale)

    (saved, go_on), (targets, resumed) = build(), build()
    go_on()
    tr.save(path, **saved)
    tr.load(path, **targets)
    assert_same(resumed(), go_on())


def test_a_trained_tensor_that_another_program_left_out_is_named(path):
    model = layers()
    optimizer = optim.Adam([nn.Parameter(torch.ones(5)), *model.parameters()])
    tree = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(tree, path)
    refused(r"optimizer\.0 of shape \[5\]", tr.load, path, model=model, optimizer=optimizer)
    torch.save(tree | {"scale": torch.ones(5)}, path)
    assert list(tr.load(path, model=model, optimizer=optimizer)) == ["scale"]


# Types


class Overrides(optim.SGD):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("ours", [True, False], ids=["torchrelay", "torch.save"])
@pytest.mark.parametrize("kind", [optim.SGD, Overrides])
def test_state_of_another_type_than_its_parameter_keeps_it(path, kind, ours):
    model = layers().bfloat16()
    optimizer, resumed = kind(model.parameters()), kind(model.parameters())
    optimizer.state[model.a.weight] = {
        "master": torch.rand(3, 3),
        "codes": torch.arange(250, 256, dtype=torch.uint8),
        "factors": [torch.rand(3), {"inner": (torch.rand(3).double(),)}],
        "recent": deque([torch.rand(3)], 4),
        "mode": "fast",
    }
    if ours:
        tr.save(path, model=model, optimizer=optimizer)
    else:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    tr.load(path, model=model, optimizer=resumed)
    assert_same(states(resumed), states(optimizer))


@pytest.mark.parametrize(
    ("values", "dtype", "words"),
    [
        (torch.tensor([1.0, 7e4]), torch.float16, "overflows from float32 to float16"),
        (torch.tensor([1e300], dtype=torch.float64), torch.float32, "overflows"),
        (torch.tensor([1e-12]), torch.float16, "underflows"),
        (torch.tensor([500.0]), torch.float8_e4m3fn, "overflows"),
        (torch.tensor([2**31]), torch.int32, "changed from int64 to int32"),
        (torch.tensor([200], dtype=torch.uint8), torch.int8, "changed"),
        (torch.tensor([257]), torch.bfloat16, "changed"),
        (torch.tensor([2]), torch.bool, "changed"),
        (torch.tensor([0.1, 1e-12, float("inf"), float("nan")]), torch.float16, None),
        (torch.tensor([0, 100]), torch.int8, None),
    ],
)
def test_a_value_that_does_not_survive_its_targets_type_is_named(path, values, dtype, words):
    tr.save(path, table=values)
    target = torch.zeros(values.shape, dtype=dtype)
    if words:
        refused(f"'table' \\({words}", tr.load, path, table=target)
    else:
        tr.load(path, table=target)
    assert_same(target, values.to(dtype))


def test_rounding_is_named_when_a_run_goes_on(path):
    model, optimizer = trained()
    tr.save(path, model=model, optimizer=optimizer)
    other = Net().bfloat16()
    tr.load(path, model=other)
    refused(
        r"'model\.head\.weight' \(rounded.*'optimizer\.model\.head\.weight\.exp_avg",
        tr.load,
        path,
        model=other,
        optimizer=optim.AdamW(other.parameters()),
    )


# Objects that would not continue the saved run


@pytest.mark.parametrize("starts_frozen", [True, False])
def test_a_resume_freezes_as_the_saved_run_had(tmp_path, starts_frozen):
    def build():
        model = layers()
        model.a.requires_grad_(not starts_frozen)
        return {"model": model, "optimizer": optim.Adam(model.parameters(), lr=0.1)}

    saved, targets = build(), build()
    steps(*saved.values(), 2)
    saved["model"].a.requires_grad_(starts_frozen)
    run = tr.Checkpoints(tmp_path)
    run.save(2, **saved)
    with warns(f"'model.a.weight' were.*requires_grad_\\({starts_frozen}\\)"):
        tr.load(tmp_path, strict=False, **(kept := build()))
    assert kept["model"].a.weight.requires_grad != starts_frozen
    run.resume(**targets) if starts_frozen else tr.load(tmp_path, **targets)
    assert_same(steps(*targets.values(), 2), steps(*saved.values(), 2))


def test_a_frozen_layer_that_another_programs_optimizer_trained_is_named(path):
    model, optimizer = trained()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    model.head.requires_grad_(False)
    refused(
        "'model.head.weight' and 'model.head.bias' were being trained", tr.load, path, model=model, optimizer=optimizer
    )


def test_a_group_added_after_the_schedulers_last_step(path):
    def build(count):
        model = Net()
        optimizer = optim.SGD(model.head.parameters(), lr=0.1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        train(model, optimizer, range(count), scheduler)
        optimizer.add_param_group({"params": model.body.parameters(), "lr": 0.01})
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    saved, targets = build(2), build(0)
    tr.save(path, **saved)
    tr.load(path, **targets)
    for items in saved, targets:
        train(items["model"], items["optimizer"], range(2), items["scheduler"])
    assert_same(states(*targets.values()), states(*saved.values()))


def scheduled(count=0, total=10):
    model = Net()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
    train(model, optimizer, range(count), scheduler)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def test_a_learning_rate_at_odds_with_its_schedule_is_named(path):
    saved, targets = scheduled(5), scheduled()
    tr.save(path, **saved)
    refused(
        "scheduler last set a learning rate of 0.05, but its optimizer has 0.1",
        tr.load,
        path,
        scheduler=targets["scheduler"],
    )
    refused("function now gives 0.075", tr.load, path, **scheduled(total=20))
    tr.load(path, model=targets["model"], optimizer=targets["optimizer"])  # The script may load the rest itself.
    tr.load(path, scheduler=targets["scheduler"])
    run = tr.Checkpoints(path.parent)
    run.save(5, **saved)
    del saved["scheduler"], targets["scheduler"]
    tr.save(path, **saved)
    refused("its scheduler is not loaded", tr.load, path, **targets)
    refused("its scheduler is not loaded", run.resume, **targets)


def test_a_rate_that_the_saved_run_had_set_by_hand_is_kept(path):
    saved, targets = scheduled(5), scheduled()
    saved["optimizer"].param_groups[0]["lr"] = 0.001
    tr.save(path, **saved)
    tr.load(path, **targets)
    assert targets["optimizer"].param_groups[0]["lr"] == 0.001


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("inv_freq", 0.9 ** torch.arange(8.0), persistent=False)
        self.register_buffer("scratch", torch.zeros(8), persistent=False)


def from_meta(garbage):
    with torch.device("meta"):
        model = Rotary()
    for buffer in model.to_empty(device="cpu").buffers():
        buffer.numpy().fill(garbage)
    return model


@pytest.mark.parametrize("garbage", [0, 0.5])
def test_non_persistent_buffers_are_restored_after_the_meta_device(path, garbage):
    tr.save(path, model=(saved := Rotary()))
    tr.load(path, model=(model := from_meta(garbage)))
    assert_same(dict(model.named_buffers()), dict(saved.named_buffers()))


def test_a_resume_restores_non_persistent_buffers_and_weights_alone_keep_the_constructors(tmp_path):
    saved, model, run = Rotary(), Rotary(), tr.Checkpoints(tmp_path)
    saved.scratch += 1
    run.save(1, model=saved)
    tr.load(tmp_path, model=model)
    assert not model.scratch.any()
    model.inv_freq = 0.5 ** torch.arange(8.0)
    refused(r"'model\.inv_freq'", tr.load, tmp_path, model=model)
    assert model.inv_freq[1] == 0.5
    run.resume(model=model)
    assert_same(dict(model.named_buffers()), dict(saved.named_buffers()))


def test_a_resume_restores_buffers_that_the_run_made_or_grew(tmp_path):
    saved, model, run = Rotary(), Rotary(), tr.Checkpoints(tmp_path)
    saved.scratch, model.inv_freq = torch.arange(20.0), None
    run.save(1, model=saved)
    run.resume(model=model)
    assert_same(dict(model.named_buffers()), dict(saved.named_buffers()))
    assert list(model.state_dict()) == ["weight", "bias"]


def test_weights_alone_go_into_a_model_whose_constants_depend_on_its_type(path):
    saved, model = Rotary(), Rotary().half()
    for each in saved, model:
        each.scratch = torch.full((8,), torch.finfo(each.weight.dtype).min, dtype=each.weight.dtype)
    tr.save(path, model=saved)
    tr.load(path, model=model)
    assert model.scratch.isfinite().all()


def test_equal_masks_are_stored_once(path):
    model = nn.Sequential(Rotary(), Rotary(), Rotary())
    for layer in model:
        layer.register_buffer("mask", torch.ones(256, 256).tril(), persistent=False)
    tr.save(path, model=model)
    assert path.stat().st_size < 1.1 * model[0].mask.nbytes


def test_a_buffer_that_another_programs_file_cannot_fill_is_named(path):
    torch.save(Rotary().state_dict(), path)
    tr.load(path, model=Rotary())
    with torch.device("meta"), pytest.raises(tr.UsageError, match="to_empty"):
        tr.load(path, model=Rotary())
    refused(r"'model\.inv_freq'", tr.load, path, model=from_meta(0))


class Draws(nn.Linear):
    def __init__(self, seed):
        super().__init__(2, 2)
        self.generator = torch.Generator().manual_seed(seed)
        self.others = {"numpy": [np.random.default_rng(seed)], "helper": SimpleNamespace(own=random.Random(seed))}

    def draws(self):
        others = self.others["numpy"][0].random(), self.others["helper"].own.random()
        return torch.rand((), generator=self.generator).item(), *others


@pytest.mark.parametrize("wrap", [lambda model: model, data_parallel])
def test_generators_are_restored_with_the_module_that_holds_them(tmp_path, wrap):
    saved, model, run = nn.Sequential(Draws(0)), nn.Sequential(Draws(1)), tr.Checkpoints(tmp_path)
    saved[0].draws()
    run.save(1, model=wrap(saved))
    tr.load(tmp_path, model=model)
    assert model[0].draws() == saved[0].draws()
    model[0].generator = None
    tr.load(tmp_path, model=model)
    refused(r"model\.0\.generator \(cpu\)", run.resume, model=model)


@pytest.mark.parametrize(("then", "now"), [(4, 8), (None, 8), (4, None), (4, 4)])
def test_another_micro_batch_size_is_refused(tmp_path, then, now):
    def build(size, seed):
        return nn.Sequential(tr.parallelize(Net(seed=seed), devices=1, micro_batch_size=size))

    run, model = tr.Checkpoints(tmp_path), build(now, 1)
    run.save(1, model=build(then, 0))
    if then == now:
        run.resume(model=model)
    else:
        refused(
            f"model.0 was saved with micro_batch_size={then}, and now has micro_batch_size={now}",
            run.resume,
            model=model,
        )
    assert_same(states(model[0]), states(Net()))
    run.resume(model=nn.Sequential(Net()))  # It may be parallelized next.
    tr.load(tmp_path, model=build(2, 1))  # Weights alone continue no run.
