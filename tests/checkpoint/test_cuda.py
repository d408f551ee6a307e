"""The GPU leaves no trace in a file, and a run on it resumes exactly."""

import pytest
import torch
from torch import nn

import torchrelay as tr
from tests.checkpoint.helpers import Net, assert_same, states, train, trained

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
@pytest.mark.parametrize("background", [False, True])
def test_resuming_is_bit_identical_with_dropout(tmp_path, options, background):
    def build(seed):
        model = Net(seed=seed, dropout=0.5).to("cuda", memory_format=torch.channels_last)
        return model, torch.optim.AdamW(model.parameters(), **options)

    run = tr.Checkpoints(tmp_path, background=background)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        model, optimizer = build(0)
        train(model, optimizer, range(3))
        run.save(3, model=model, optimizer=optimizer, rng=tr.RandomState())
        train(model, optimizer, range(3, 6))
        resumed, resumed_optimizer = build(1)
        for _ in range(2):  # into a fresh optimizer, and then into a used one
            run.resume(model=resumed, optimizer=resumed_optimizer, rng=tr.RandomState())
            train(resumed, resumed_optimizer, range(3, 6))
            assert_same(states(resumed, resumed_optimizer), states(model, optimizer))


def test_a_file_moves_between_devices_unchanged(path):
    model, optimizer = trained()
    large = torch.randn(3000, 3000)
    tr.save(path, model=model, optimizer=optimizer, large=large)
    other = Net(seed=1).cuda()
    targets = {"model": other, "optimizer": torch.optim.AdamW(other.parameters()), "large": large.cuda().T}
    with torch.cuda.stream(torch.cuda.Stream()):
        tr.load(path, **targets)
        tr.save(path.with_name("again"), **targets)
    assert targets["optimizer"].state[other.head.bias]["exp_avg"].is_cuda
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_an_object_gets_its_tensors_on_the_device_where_it_keeps_them(path):
    class Shadow:
        def __init__(self, value):
            self.tensors = [value]

        def state_dict(self):
            return {"tensors": self.tensors}

        def load_state_dict(self, state):
            self.tensors = state["tensors"]

    tr.save(path, ema=Shadow(torch.ones(2)), model=nn.Linear(2, 2).cuda())
    shadow = Shadow(torch.zeros(2, device="cuda"))
    assert tr.load(path, ema=shadow)["model"]["weight"].is_cpu
    assert torch.equal(shadow.tensors[0], torch.ones(2, device="cuda"))


def test_a_modules_generator_and_non_persistent_buffer_stay_on_the_gpu(tmp_path):
    def build(seed):
        model = Net().cuda()
        model.generator = torch.Generator("cuda").manual_seed(seed)
        model.register_buffer("mask", torch.rand(200, 200, device="cuda", generator=model.generator), persistent=False)
        return model

    saved, model, run = build(0), build(1), tr.Checkpoints(tmp_path)
    run.save(1, model=saved)
    run.resume(model=model)
    assert torch.equal(model.mask, saved.mask)
    assert torch.equal(*(torch.rand(3, device="cuda", generator=each.generator) for each in (saved, model)))
