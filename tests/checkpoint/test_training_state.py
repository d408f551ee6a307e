"""Optimizers, schedulers, scalers, loaders and generators: a resumed run equals one that never stopped."""

import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import torchrelay as tr
from tests.checkpoint.helpers import Net, assert_same, states, train, trained
from torchrelay.formats.core.collector import collector_paused

OPTIMIZERS = {
    "sgd": lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.9),
    "amsgrad": lambda parameters: optim.Adam(parameters, amsgrad=True),
    "fused": lambda parameters: optim.AdamW(parameters, fused=True),
    "tensor-lr": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01)),
    "nadam": optim.NAdam,  # its float32 scalars are among what Optimizer.load_state_dict casts
    "asgd": optim.ASGD,
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
    "rmsprop": optim.RMSprop,
}
SCHEDULERS = {
    "multi-step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 4, 4]),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=9),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, [0.01, 0.02], [0.1, 0.3], step_size_up=2),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 5)], [4]
    ),
}


def grouped(model, *, flipped=False):
    groups = [{"params": list(model.body.parameters()), "lr": 0.01}, {"params": list(model.head.parameters())}]
    if flipped:
        groups = [{**group, "params": group["params"][::-1]} for group in groups[::-1]]
    return optim.Adam(groups, lr=0.05)


@pytest.mark.parametrize("used", [False, True], ids=["fresh", "used"])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_resuming_is_bit_identical_with_dropout(path, make, used):
    def build(seed):
        model = Net(seed=seed, dropout=0.5).double().to(memory_format=torch.channels_last)
        return model, make(model.parameters())

    model, optimizer = build(0)
    train(model, optimizer, range(3))
    tr.save(path, model=model, optimizer=optimizer, rng=tr.RandomState())
    train(model, optimizer, range(3, 6))
    resumed, resumed_optimizer = build(1)
    train(resumed, resumed_optimizer, range(used))
    tr.load(path, rng=tr.RandomState(), optimizer=resumed_optimizer, model=resumed)
    train(resumed, resumed_optimizer, range(3, 6))
    assert_same(states(resumed, resumed_optimizer), states(model, optimizer))


@pytest.mark.parametrize("flipped", [False, True], ids=["same-order", "other-order"])
@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_the_order_of_parameters_and_groups_does_not_matter(path, make, flipped):
    model, resumed = Net(), Net(seed=1)
    optimizer, resumed_optimizer = grouped(model), grouped(resumed, flipped=flipped)
    scheduler, resumed_scheduler = make(optimizer), make(resumed_optimizer)
    train(model, optimizer, range(3), scheduler)
    tr.save(path, model=model, optimizer=optimizer, scheduler=scheduler)
    tr.load(path, scheduler=resumed_scheduler, model=resumed, optimizer=resumed_optimizer)
    train(model, optimizer, range(3, 7), scheduler)
    train(resumed, resumed_optimizer, range(3, 7), resumed_scheduler)
    assert_same(states(resumed), states(model))


def test_a_schedulers_own_list_is_not_reordered_by_guessing(path):
    model = Net()
    optimizer = grouped(model)
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    scheduler.floors = [0.1, 0.2]
    tr.save(path, model=model, optimizer=optimizer, scheduler=scheduler)
    other = grouped(model, flipped=True)
    with pytest.raises(tr.TorchrelayError, match=r"another order.*'floors'"):
        tr.load(path, model=model, optimizer=other, scheduler=lr_scheduler.StepLR(other, 1))


def test_parameters_outside_the_modules_go_by_position(path):
    def build(first):
        model, extras = Net(), [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))]
        return model, extras, optim.Adam([*extras, *model.parameters()] if first else [*model.parameters(), *extras])

    model, extras, optimizer = build(True)
    (extras[0].sum() + 3 * extras[1].sum()).backward()
    optimizer.step()
    tr.save(path, model=model, optimizer=optimizer)
    model, new_extras, new_optimizer = build(False)
    tr.load(path, model=model, optimizer=new_optimizer)
    assert_same([new_optimizer.state[p] for p in new_extras], [optimizer.state[p] for p in extras])


def test_an_optimizer_saved_alone_goes_by_position(path):
    _, optimizer = trained()
    tr.save(path, optimizer=optimizer)
    _, other = trained(1, steps=0)
    tr.load(path, optimizer=other)
    assert_same(states(other), states(optimizer))


def test_a_named_optimizer_needs_its_module(path):
    model, optimizer = trained()
    tr.save(path, model=model, optimizer=optimizer)
    with pytest.raises(tr.TorchrelayError, match="Load both in one call: model="):
        tr.load(path, optimizer=optimizer)
    _, other = trained(1, steps=0)
    other.load_state_dict(tr.load(path)["optimizer"])
    assert_same(states(other), states(optimizer))


def test_state_follows_its_parameters_type_layout_and_kernel(path):
    model, optimizer = trained()
    tr.save(path, model=model, optimizer=optimizer)
    other = Net().double().to(memory_format=torch.channels_last)
    fused = optim.AdamW(other.parameters(), fused=True)
    tr.load(path, model=other, optimizer=fused)
    weight = other.body[0].weight
    assert (fused.state[weight]["exp_avg"].dtype, fused.state[weight]["exp_avg"].stride()) == (
        weight.dtype,
        weight.stride(),
    )
    assert fused.param_groups[0]["fused"]
    train(model, optimizer, [5])
    train(other, fused, [5])
    torch.testing.assert_close(other.state_dict(), model.state_dict(), check_dtype=False, rtol=1e-4, atol=1e-5)


def test_lbfgs_keeps_its_history(path):
    def build():
        model = Net()
        return model, optim.LBFGS(model.parameters(), max_iter=2)

    def step(model, optimizer):
        def loss():
            optimizer.zero_grad()
            value = model(torch.linspace(-1, 1, 96).view(3, 2, 4, 4)).square().mean()
            value.backward()
            return value

        optimizer.step(loss)

    first, second = build(), build()
    step(*first)
    tr.save(path, model=first[0], optimizer=first[1])
    tr.load(path, model=second[0], optimizer=second[1])
    step(*first)
    step(*second)
    assert_same(states(*second), states(*first))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda model: optim.SGD(model.parameters()), "AdamW in the file, SGD in the target"),
        (lambda model: optim.AdamW(model.head.parameters()), "unexpected in the file: 'optimizer.model.body.0.weight'"),
        (lambda model: optim.AdamW([{"params": part.parameters()} for part in (model.body, model.head)]), "grouped"),
        (lambda model: optim.AdamW([*model.parameters(), nn.Parameter(torch.ones(1))]), "missing.*'optimizer.5'"),
    ],
)
def test_an_optimizer_that_does_not_fit_is_refused(path, make, words):
    model, optimizer = trained()
    tr.save(path, model=model, optimizer=optimizer)
    other = Net(seed=1)
    other_optimizer = make(other)
    before = states(other, other_optimizer)
    with pytest.raises(tr.TorchrelayError, match=words):
        tr.load(path, model=other, optimizer=other_optimizer)
    assert_same(states(other, other_optimizer), before)


def test_another_kind_of_scheduler_is_refused(path):
    _, optimizer = trained()
    tr.save(path, scheduler=lr_scheduler.StepLR(optimizer, 2))
    with pytest.raises(tr.TorchrelayError, match="StepLR in the file, ExponentialLR in the target"):
        tr.load(path, scheduler=lr_scheduler.ExponentialLR(optimizer, 0.5))


def test_a_partial_load_gives_a_new_head_no_state(path):
    model, optimizer = trained()
    tr.save(path, model=model, optimizer=optimizer)
    other, other_optimizer = trained(1, steps=0, classes=5)
    report = tr.load(path, model=other, optimizer=other_optimizer, strict=False)
    assert "optimizer.model.head.weight" in report.missing
    assert other.head.weight not in other_optimizer.state
    assert_same(other_optimizer.state[other.body[0].weight], optimizer.state[model.body[0].weight])
    train(other, other_optimizer, [0])


def test_scaler_ema_and_plateau(path):
    def build(seed):
        model, optimizer = trained(seed)
        ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
        scaler, plateau = torch.amp.GradScaler("cpu", growth_interval=2), lr_scheduler.ReduceLROnPlateau(optimizer)
        for _ in range(3 - 3 * seed):
            scaler.scale(model(torch.randn(3, 2, 4, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            ema.update_parameters(model)
            plateau.step(1.0)
        return {"model": model, "optimizer": optimizer, "ema": ema, "scaler": scaler, "plateau": plateau}

    saved, targets = build(0), build(1)
    tr.save(path, **saved)
    tr.load(path, **targets)
    assert_same(states(*targets.values()), states(*saved.values()))


def test_generators(path):
    own = torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()

    def draw():
        shared = [random.gauss(), np.random.randn(), torch.randn(3)]
        return [*shared, torch.randn(3, generator=own[0]), own[1].normal(), own[2].randn(), own[3].gauss()]

    draw()  # leaves the second of a pair of normal numbers waiting
    tr.save(path, rng=tr.RandomState(*own))
    expected = draw()
    tr.load(path, rng=tr.RandomState(*own))
    assert_same(draw(), expected)
    with pytest.raises(tr.TorchrelayError, match="saved with 4 generators"):
        tr.load(path, rng=tr.RandomState())
    with pytest.raises(tr.TorchrelayError, match="not a generator"):
        tr.RandomState(42)


def test_generators_are_left_alone_unless_they_are_a_target(path):
    model, optimizer = trained()
    before = states(tr.RandomState())
    tr.save(path, model=model, optimizer=optimizer, rng=tr.RandomState())
    assert_same(states(tr.RandomState()), before)
    torch.rand(1)
    before = states(tr.RandomState())
    tr.load(path, model=model, optimizer=optimizer)
    assert_same(states(tr.RandomState()), before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("stop", "workers"), [(2, 0), (5, 0), (7, 0), (2, 1)])
@pytest.mark.slow
def test_a_stateful_loader_continues_its_epoch(path, stop, workers):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")

    def run(seed, *, resume):
        torch.manual_seed(seed)
        loader = loaders.StatefulDataLoader(range(10), batch_size=2, shuffle=True, num_workers=workers)
        seen = tr.load(path, loader=loader, rng=tr.RandomState())["seen"] if resume else []
        while len(seen) < 15:
            for batch in loader:
                seen.append(batch + torch.rand(2))
                if len(seen) == stop:
                    tr.save(path, loader=loader, rng=tr.RandomState(), seen=seen)
        return seen

    expected = run(0, resume=False)
    assert_same(run(1, resume=True), expected)


def test_saving_changes_nothing(path):
    model, optimizer = trained()
    model.to(memory_format=torch.channels_last).head.eval()

    def facts():
        tensors = model.state_dict(keep_vars=True).values()
        places = [(t.data_ptr(), t.stride(), t._version, t.untyped_storage().resizable()) for t in tensors]
        return places, [m.training for m in model.modules()], [p.grad.clone() for p in model.parameters()]

    before = facts(), states(model, optimizer)
    tr.save(path, model=model, optimizer=optimizer)
    assert_same((facts(), states(model, optimizer)), before)


def test_a_load_keeps_no_old_state_alive(path):
    model, optimizer = trained()
    tr.save(path, model=model, optimizer=optimizer)
    old = weakref.ref(optimizer.state[model.head.weight]["step"])
    with collector_paused():
        tr.load(path, model=model, optimizer=optimizer)
        assert old() is None
