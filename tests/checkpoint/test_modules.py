"""Any wrapping loads into any other, and a load that fails changes nothing."""

import signal
import threading
import time
import warnings

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import torchrelay as tr
from tests.checkpoint.helpers import Net, Tied, assert_same, data_parallel, flip_bit, states, train, trained
from torchrelay.checkpoint import transfer


@pytest.fixture(scope="module")
def wrappers():
    def ddp(module):
        return nn.parallel.DistributedDataParallel(module)

    def compiled(module):
        return torch.compile(module, backend="eager")

    def on_head(wrap):
        def apply(model):
            model.head = wrap(model.head)
            return model

        return apply

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    simple = [data_parallel, ddp, compiled, checkpoint_wrapper, lambda module: compiled(ddp(module))]
    yield [lambda model: model, *simple, *map(on_head, simple)]
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_every_wrapping_writes_the_same_bytes_and_loads_them(path, wrappers):
    model, optimizer = trained()
    tr.save(path, model=model, optimizer=optimizer)
    for wrap in wrappers:
        other, other_optimizer = trained(1, steps=0)
        tensors = list(other.state_dict().values())
        wrapped = wrap(other)
        tr.load(path, model=wrapped, optimizer=other_optimizer)
        assert_same([tensors, *states(other_optimizer)], [list(model.state_dict().values()), *states(optimizer)])
        tr.save(path.with_name("again"), model=wrapped, optimizer=other_optimizer)
        assert path.with_name("again").read_bytes() == path.read_bytes()


def test_a_child_really_called_module_keeps_its_name(path):
    model, other = (nn.ModuleDict({"module": Net(seed=seed)}) for seed in (0, 1))
    tr.save(path, model=data_parallel(model))
    with safe_open(path, "pt") as file:
        assert "model.module.head.bias" in file.keys()  # noqa: SIM118 (not a dict)
    tr.load(path, model=other)
    assert_same(states(other), states(model))


def test_loading_is_in_place_and_autograd_notices(path):
    tr.save(path, model=Net())
    model = Net(seed=1).share_memory()
    pointers = [tensor.data_ptr() for tensor in model.state_dict().values()]
    loss = model(torch.randn(2, 2, 4, 4)).sum()
    tr.load(path, model=model)
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == pointers
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_large_tensors_of_another_type_and_layout(path):
    model, other = nn.Conv2d(200, 300, 3), nn.Conv2d(200, 300, 3).to(torch.bfloat16, memory_format=torch.channels_last)
    tr.save(path, model=model)
    tr.load(path, model=other)
    assert torch.equal(other.weight, model.weight.bfloat16())
    tr.save(path, model=other)
    tr.load(path, model=model)
    assert torch.equal(model.weight, other.weight.float())


def test_ties(path):
    model, tied, untied = Tied(), Tied(seed=1), Tied(seed=2, tied=False)
    tr.save(path, model=model)
    for other in (tied, untied):
        tr.load(path, model=other)
        assert_same(states(other), states(model))
    assert tied.out.weight is tied.embed.weight
    tr.save(path, model=untied)
    tr.load(path, model=tied)  # equal values can be tied
    tr.save(path, model=Tied(tied=False))
    with pytest.raises(tr.TorchrelayError, match=r"tied to 'embed\.weight', but saved with other values"):
        tr.load(path, model=tied)


class Vocabulary(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words, self.scale = words, nn.Parameter(torch.rand(2))

    def get_extra_state(self):
        return {"words": self.words}

    def set_extra_state(self, state):
        self.words = state["words"]
        if "refuse" in self.words:
            raise ValueError("an unwelcome word")


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))


def expanded():
    module = nn.Module()
    module.register_buffer("table", torch.rand(3).expand(2, 3))
    return module


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.spectral_norm(nn.Linear(3, 2)),
        lambda: parametrizations.weight_norm(nn.Linear(3, 2)),
        lambda: parametrizations.orthogonal(nn.Linear(3, 3)),
        lambda: Vocabulary({torch.rand(1).item()}),
        lambda: nn.LSTM(2, 3),
        torch.inference_mode()(lambda: nn.Linear(2, 2)),
        pytest.param(scripted, marks=pytest.mark.torchscript),
        expanded,
    ],
)
def test_unusual_modules(path, make):
    model, other = (nn.Sequential(nn.Linear(2, 2), make()) for _ in range(2))
    tr.save(path, model=model)
    tr.load(path, model=data_parallel(other))
    assert_same(states(other), states(model))


def test_a_lazy_module_takes_its_shapes_from_the_file(path):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval()
    lazy = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).eval()
    tr.save(path, model=model)
    tr.load(path, model=lazy)
    x = torch.randn(2, 4)
    assert torch.equal(lazy(x), model(x))


def test_a_modules_own_loading_code_may_rename_and_resize(path):
    class First(nn.Module):
        _version = 2

        def __init__(self):
            super().__init__()
            self.register_buffer("old", torch.rand(4))

    class Second(nn.Module):
        _version = 3

        def __init__(self):
            super().__init__()
            self.register_buffer("new", torch.empty(0))

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] == 2:
                state[prefix + "new"] = state.pop(prefix + "old")
            self.new.resize_(state[prefix + "new"].shape)
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    first, second = nn.Sequential(First()), nn.Sequential(Second())
    tr.save(path, model=data_parallel(first))
    tr.load(path, model=second)
    assert torch.equal(second[0].new, first[0].old)


def layers(**sizes):
    made = {name: nn.Linear(2, size, bias=False) for name, size in sizes.items()}
    return nn.ModuleDict({name: parametrizations.weight_norm(m) if name == "normed" else m for name, m in made.items()})


def test_a_mismatch_lists_everything_and_changes_nothing(path):
    saved, model = layers(same=2, old=2, wide=2, normed=2), layers(same=2, new=2, wide=3, normed=3)
    tr.save(path, model=saved)
    before = states(model)
    with pytest.raises(tr.TorchrelayError) as caught:
        tr.load(path, model=model, other=nn.Linear(1, 1))
    _, missing, unexpected, misshapen, remedy = str(caught.value).splitlines()
    assert missing == "  missing from the file: 'model.new.weight', 'other'"
    assert unexpected == "  unexpected in the file: 'model.old.weight'"
    assert "'model.wide.weight' ([2, 2] in the file, [3, 2] in the target)" in misshapen
    assert "'model.normed.parametrizations.weight.original1'" in misshapen
    assert "strict=False" in remedy
    assert_same(states(model), before)

    report = tr.load(path, model=model, strict=False)
    misfits = ["model.wide.weight", *(f"model.normed.parametrizations.weight.original{i}" for i in (0, 1))]
    assert (report.missing, report.unexpected) == (["model.new.weight", *misfits], ["model.old.weight", *misfits])
    before[0]["same.weight"] = saved.same.weight.detach()
    assert_same(states(model), before)


def test_fractions_are_not_rounded_into_integers(path):
    tr.save(path, count=torch.tensor(1.5))
    with pytest.raises(tr.TorchrelayError, match="float32 in the file, int64 in the target"):
        tr.load(path, count=torch.tensor(0))


def test_a_module_without_memory_is_refused(path):
    tr.save(path, model=Net())
    with pytest.raises(tr.TorchrelayError, match="to_empty"):
        tr.load(path, model=Net().to("meta"))


class Fussy:
    def __init__(self, value):
        self.value = torch.tensor(value)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value.copy_(state["value"])
        if self.value < 0:
            raise ValueError("a negative value")


@pytest.mark.parametrize(
    "fault", ["object", "extra state", "model.head.bias", "optimizer.state.model.head.bias.exp_avg"]
)
def test_a_failure_in_any_target_changes_none(path, fault):
    def build(seed, word="a", value=1):
        model, optimizer = trained(seed)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1 + seed)
        items = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": tr.RandomState()}
        return items | {"good": Vocabulary([seed]), "words": Vocabulary([word]), "fussy": Fussy(value)}

    tr.save(path, **build(0, "refuse" if fault == "extra state" else "b", -1 if fault == "object" else 2))
    if "." in fault:
        with safe_open(path, "np") as file:
            flip_bit(path, path.read_bytes().index(file.get_tensor(fault).tobytes()))
    targets = build(1)
    before = states(*targets.values())
    with pytest.raises(tr.TorchrelayError, match=f"checksum.*{fault}" if "." in fault else "refused its saved state"):
        tr.load(path, **targets)
    assert_same(states(*targets.values()), before)
    train(targets["model"], targets["optimizer"], [0], targets["scheduler"])


def test_select_names_another_item_or_a_part_of_one(path):
    model, ema = Net(), torch.optim.swa_utils.AveragedModel(Net(seed=1))
    tr.save(path, model=model, ema=ema, epoch=3)
    other = Net(seed=2)
    assert tr.load(path, model=other, select="ema") == {"epoch": 3}
    assert_same(states(other), states(ema.module))
    tr.load(path, head=other.head, select="model.head")
    assert_same(states(other.head), states(model.head))
    with pytest.raises(tr.TorchrelayError, match="several sets of weights"):
        tr.load(path, net=other)
    with pytest.raises(tr.TorchrelayError, match="exactly one module"):
        tr.load(path, model=other, ema=ema, select="ema")


def test_a_lone_module_may_have_been_saved_under_any_name_or_as_a_dict(path):
    model = Net()
    for items in ({"net": model}, {"model": data_parallel(model).state_dict()}):
        other = Net(seed=1)
        tr.save(path, **items, epoch=3)
        assert tr.load(path, model=other) == {"epoch": 3}
        assert_same(states(other), states(model))


def test_ctrl_c_does_not_leave_a_module_half_filled(path, monkeypatch):
    model, other, copy, first = Net(), Net(seed=1), transfer._copy, threading.Lock()

    def interrupted(*arguments):
        time.sleep(0.05)
        if first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        copy(*arguments)

    tr.save(path, model=model)
    monkeypatch.setattr(transfer, "_copy", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            tr.load(path, model=other)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_same(states(other), states(model))
