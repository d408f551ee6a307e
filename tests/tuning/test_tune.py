import copy
import dataclasses
import itertools
import pickle
import random
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchrelay as tr
from tests.tuning.models import CUDNN, LAYOUT, SOFTMAX, images, network, switched_on
from torchrelay.tuning import choices, moments

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def outcomes(report):
    return [(trial.choice, trial.kept) for trial in report.trials]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def cudnn_defaults(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)


@pytest.mark.parametrize("training", [True, False])
def test_faster_choices_are_kept_and_can_be_undone(clock, training):
    model, x = network().train(training), images()
    untuned, stock = copy.deepcopy(model), model[-1]
    report = tr.tune(model, x)
    assert switched_on(model) == {LAYOUT, SOFTMAX}
    assert {layer.training for layer in model.modules()} == {training}
    assert str(report).splitlines() == [
        "choice                     before      after  result",
        "channels-last weights  1000.00 ms  500.00 ms  kept: faster in 8 of 8 rounds",
        "torchrelay's softmax    500.00 ms  250.00 ms  kept: faster in 8 of 8 rounds",
        f"{'forward and backward' if training else 'forward'}: 4.00 times as fast",
    ]
    expected = untuned(x)
    for tuned in (pickle.loads(pickle.dumps(model)), torch.fx.symbolic_trace(copy.deepcopy(model)), model):
        torch.testing.assert_close(tuned(x), expected)

    with torch.no_grad():
        model[0].weight += 1
    model.train(not training)
    report.undo()
    report.undo()
    assert not model._forward_hooks
    assert model[-1] is stock and stock.training != training
    assert [p.stride() for p in model.parameters()] == [p.stride() for p in untuned.parameters()]
    assert torch.equal(model[0].weight, untuned[0].weight + 1)


@pytest.mark.parametrize("factor", [1.5, 1.0, 0.99])
def test_a_choice_that_is_not_clearly_faster_leaves_no_trace(clock, factor):
    clock(lambda on: factor ** len(on))
    model = network()
    addresses = [p.data_ptr() for p in model.parameters()]
    report = tr.tune(model, images())
    assert outcomes(report) == [(LAYOUT, False), (SOFTMAX, False)]
    assert report.speedup == 1 and not switched_on(model) and not model._forward_hooks
    assert [p.data_ptr() for p in model.parameters()] == addresses


def test_a_loss_that_needs_contiguous_outputs_still_works(clock):
    model = network()
    tr.tune(model, images())
    nn.functional.nll_loss(model(images()), torch.zeros(4, 8, 8, dtype=torch.int64)).backward()
    assert model[0].weight.grad.stride() == model[0].weight.stride()

    classifier = network().extend([nn.Flatten(), nn.Linear(640, 2)])
    tr.tune(classifier, images())
    assert switched_on(classifier) == {LAYOUT, SOFTMAX} and not classifier._forward_hooks


def test_noise_is_not_taken_for_a_gain(clock):
    noise = itertools.cycle([0.3, 0.4, 1.2])
    clock(lambda on: next(noise) if on else 1.0)
    assert outcomes(tr.tune(network()[:-1], images())) == [(LAYOUT, False)]


def test_a_choice_gets_another_chance_when_a_later_one_is_kept(clock):
    clock(lambda on: {(): 10, (LAYOUT,): 12, (SOFTMAX,): 9, (LAYOUT, SOFTMAX): 6}[tuple(sorted(on))])
    assert outcomes(tr.tune(network(), images())) == [(LAYOUT, False), (SOFTMAX, True), (LAYOUT, True)]


@pytest.mark.parametrize("training", [True, False])
def test_the_backward_pass_is_timed_in_training_mode(monkeypatch, training):
    now = [0.0]

    def charge(x):
        cost = 2.0 if x.is_contiguous() else 1.0
        now[0] += 1
        if x.requires_grad:
            x.register_hook(lambda _: now.__setitem__(0, now[0] + cost))
        return x

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    (trial,) = tr.tune(network(Apply(charge))[:-1].train(training), images()).trials
    assert (trial.kept, trial.before, trial.after) == ((True, 3, 2) if training else (False, 1, 1))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.view(4, -1).view(x.shape), "failed with RuntimeError: view size"),
        (lambda x: x if x.requires_grad else x.view(4, -1).view(x.shape), "failed with RuntimeError: view size"),
        (lambda x: x.as_strided(x.shape, x.contiguous().stride()), "outputs differ"),
    ],
    ids=["view", "view in eval mode", "silent"],
)
def test_a_choice_that_breaks_the_model_is_dropped(clock, function, reason):
    model = network(Apply(function))
    report = tr.tune(model, images())
    assert outcomes(report) == [(LAYOUT, False), (SOFTMAX, True)]
    assert f"dropped: {reason}" in str(report)
    assert switched_on(model) == {SOFTMAX}


@pytest.mark.parametrize("layer", [nn.Dropout(), Apply(lambda x: checkpoint(torch.sin, x, use_reentrant=True))])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_dropout_and_checkpointing_are_no_obstacle(clock, layer):
    assert outcomes(tr.tune(network(layer), images())) == [(LAYOUT, True), (SOFTMAX, True)]


class Restless(nn.Module):
    """Changes everything that a forward pass can change."""

    def __init__(self):
        super().__init__()
        self.body = network(nn.Dropout())
        self.embedding = nn.Embedding(2, 50, max_norm=1)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("expanded", torch.ones(1).expand(3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.mean = self.mean + x.mean().detach()
        self.last = random.random() + np.random.rand()
        return {"y": self.body(x.mul_(2)), "more": [self.embedding(torch.tensor([0], device=x.device)), None]}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("interrupted", [False, True])
def test_nothing_else_changes(clock, device, interrupted):
    model, leaf = Restless().to(device), images(device).requires_grad_()
    model.body[1].eval()
    model.body.append(nn.BatchNorm2d(10, device=device))
    model.body(leaf.detach()).pow(3).sum().backward()
    x, hook_calls = leaf * 1, []
    hook = model.body[0].weight.register_post_accumulate_grad_hook(hook_calls.append)

    def observe():
        identities = [(id(p), id(p.grad), p._version) for p in model.body.parameters()]
        modes = [layer.training for layer in model.modules()]
        plain = identities, modes, list(model.state_dict()), list(vars(model)), model.calls, random.getstate()
        generators = torch.get_rng_state(), torch.get_device_module(device).get_rng_state() if x.is_cuda else None
        tensors = model.state_dict(), [p.grad for p in model.parameters()], x.detach(), np.random.get_state()[1:3]
        return plain, copy.deepcopy((generators, tensors))

    before = observe()
    if interrupted:

        def interrupt(on):
            if SOFTMAX in on:
                raise KeyboardInterrupt
            return 0.5 ** len(on)

        clock(interrupt)
        with pytest.raises(KeyboardInterrupt):
            tr.tune(model, x)
        assert not switched_on(model) and not model._forward_hooks
    else:
        tr.tune(model, x)
        assert switched_on(model) >= {LAYOUT, SOFTMAX}
    after = observe()
    assert after[0] == before[0]
    torch.testing.assert_close(after[1], before[1], rtol=0, atol=0)
    assert leaf.grad is None and not hook_calls
    model(x)["y"].sum().backward()
    assert len(hook_calls) == 1
    hook.remove()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_optimizers_do_not_notice(clock, device, options):
    def train(tuning):
        model, x = network().double().to(device), images(device).double()
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-4, **options)
        for step in range(8):
            optimizer.zero_grad()
            model(x)[:, 0].sum().backward()
            if step == 1:
                saved = copy.deepcopy(optimizer.state_dict())
            if step == 4:
                optimizer.load_state_dict(saved)
            if tuning and step == 2:
                report = tr.tune(model, x)
                assert LAYOUT in switched_on(model)
            if tuning and step == 6:
                report.undo()
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(tuning=True), train(tuning=False))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    "stock", [nn.Softmax(1), nn.Softmax(-1), nn.LogSoftmax(0), nn.LogSoftmax(), nn.Softmax2d()], ids=str
)
def test_the_new_softmax_means_the_same_at_any_rank(clock, kernels_always, stock):
    model = nn.Sequential(stock, stock)
    tr.tune(model, images())
    assert model[0] is model[1] is not stock
    for rank in range(7):
        x = torch.randn([2, 10, 17, 2, 2, 2][:rank])
        try:
            expected = stock(x)
        except (IndexError, ValueError):
            continue
        torch.testing.assert_close(model[0](x), expected)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_tritons_kernel_is_chosen_only_by_a_trial_on_a_gpu(on_gpu):
    model = nn.Sequential(nn.Softmax(1), tr.SpatialSoftmax())
    (choice,) = choices.find_choices(model, None, on_gpu)
    choice.switch(True)
    assert [layer._uses_triton for layer in model] == [on_gpu, on_gpu]
    choice.switch(False)
    assert not model[1]._uses_triton


def test_customised_softmax_layers_stay(clock):
    class Tempered(nn.Softmax):
        pass

    hooked = nn.Softmax(1)
    hooked.register_forward_hook(lambda *_: None)
    report = tr.tune(nn.Sequential(Tempered(1), hooked), images())
    assert not report.trials and str(report).startswith("Nothing to try")


def test_excluded_layers_and_weights_that_share_memory_stay(clock):
    tied, viewed, free, inner = (nn.Conv2d(3, 3, 3, padding=1) for _ in range(4))
    tied.weight = inner.weight
    viewed.register_buffer("first_filter", viewed.weight.detach()[0])
    head = nn.Sequential(inner, nn.Softmax(1))
    model = nn.Sequential(tied, viewed, free, head)
    assert outcomes(tr.tune(model, images(), exclude=lambda layer: layer is head)) == [(LAYOUT, True)]
    assert [layer.weight.is_contiguous() for layer in (tied, viewed, free, inner)] == [True, True, False, True]


def test_volumes_several_inputs_and_a_dataclass(clock):
    @dataclasses.dataclass
    class Output:
        volume: torch.Tensor
        count: torch.Tensor

    class Model(nn.ConvTranspose3d):
        def forward(self, batch, scale):
            return Output(super().forward(batch["x"]) * scale, torch.tensor(3))

    model = Model(2, 4, 2)
    inputs = {"x": torch.randn(1, 2, 3, 3, 3)}, 2.0
    tr.tune(model, *inputs)
    assert model(*inputs).volume.is_contiguous()
    assert model.weight.is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "context", [lambda device: torch.inference_mode(), lambda device: torch.no_grad(), torch.autocast]
)
def test_the_callers_mode(clock, device, context):
    model = network().to(device)
    with context(device):
        report = tr.tune(model, images(device))
    assert switched_on(model) >= {LAYOUT, SOFTMAX}
    with torch.inference_mode():
        report.undo()
    model(images(device)).sum().backward()
    assert model[0].weight.grad is not None and not model[0].weight.is_inference()


@pytest.mark.cuda
@pytest.mark.parametrize("gain", [True, False])
def test_cudnn_autotuning(clock, gain):
    clock(lambda on: 0.5 if gain and CUDNN in on else 1.0)
    report = tr.tune(network().cuda(), images("cuda"))
    assert (CUDNN, gain) in outcomes(report) and torch.backends.cudnn.benchmark == gain
    report.undo()
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("device", DEVICES)
def test_with_the_real_clock(device):
    model, x = network().to(device).eval(), images(device)
    expected = model(x)
    report = tr.tune(model, x)
    assert all(trial.before > 0 and trial.after > 0 for trial in report.trials)
    assert switched_on(model) == {trial.choice for trial in report.trials if trial.kept}
    torch.testing.assert_close(model(x), expected, rtol=1e-2, atol=1e-4)


def test_the_models_own_error_comes_through():
    with pytest.raises(RuntimeError, match="channels"):
        tr.tune(network(), torch.ones(1, 5, 9, 9))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tr.tune(images()), "torch.nn.Module"),
        (lambda: tr.tune(network(), images(), exclude=nn.Softmax), "function of a layer"),
        (lambda: tr.tune(network(), images(), exclude=["0"]), "function of a layer"),
        (lambda: tr.tune(nn.LazyConv2d(3, 3), images()), "'weight' has no values"),
        (lambda: tr.tune(network().append(Apply(torch.Tensor.tolist)), images()), "no tensor"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(tr.TorchrelayError, match=message):
        call()


def test_memory_that_other_processes_share_stays_where_it_is(clock):
    model = network()
    shared = model[0].share_memory().weight
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    moment = torch.zeros_like(shared, memory_format=torch.channels_last).share_memory_()
    optimizer.state[shared]["momentum_buffer"] = moment
    address = shared.data_ptr()
    tr.tune(model, images())
    optimizer.step()
    assert LAYOUT in switched_on(model) and shared.data_ptr() == address
    assert optimizer.state[shared]["momentum_buffer"] is moment


def test_all_optimizers_are_watched_only_while_weights_are_channels_last(clock, monkeypatch):
    monkeypatch.setattr(moments.MomentsFollowWeights, "_count", 0)
    monkeypatch.setattr(moments.MomentsFollowWeights, "_hook", None, raising=False)
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    before = len(hooks)
    reports = [tr.tune(network(), images()) for _ in range(2)]
    for report in reports:
        assert len(hooks) == before + 1
        report.undo()
    clock(lambda on: 1.0 if LAYOUT in on else 0.5)
    tr.tune(network(), images())
    assert len(hooks) == before


def test_moments_follow_their_weights_back(clock):
    model = network()
    report = tr.tune(model, images())
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model(images()).sum().backward()
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    with torch.inference_mode():
        report.undo()
    for _ in range(2):
        moment = optimizer.state[model[0].weight]["exp_avg"]
        assert moment.is_contiguous() and not moment.is_inference()
        assert torch.equal(moment, saved["state"][0]["exp_avg"])
        optimizer.load_state_dict(saved)


def test_inputs_in_a_dataclass_and_lists_in_the_model_stay_as_they_were(clock):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    class Model(nn.Conv2d):
        def forward(self, batch):
            self.seen.append(len(batch.x))
            return super().forward(batch.x.mul_(2))

    model, batch = Model(3, 4, 2), Batch(images())
    model.seen = []
    tr.tune(model, batch)
    assert torch.equal(batch.x, images()) and not model.seen
