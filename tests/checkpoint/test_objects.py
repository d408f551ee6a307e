"""What people save beside plain data: configurations, containers of optimizers, and tensors made of other tensors."""

import argparse
import copy
import dataclasses
import enum
import json
from collections import defaultdict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torchrelay as tr
from tests.checkpoint.helpers import Net, assert_same, states, train, trained
from tests.checkpoint.test_format import metadata, rewrite

pytestmark = pytest.mark.filterwarnings("error::torchrelay.TorchrelayWarning", "ignore:.*([Ss]parse|quantiz)")

Size = namedtuple("Size", "height width")
Mode = enum.Enum("Mode", {"train": "t", "test": "e", "custom": object()})
Flags = enum.Flag("Flags", "a b")


@dataclasses.dataclass(frozen=True)
class Config:
    lr: float = 0.1
    mode: Mode = Mode.train
    size: Size = Size(1, 2)  # noqa: RUF009


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def test_without_a_target_they_come_back_as_plain_data(path):
    counts = defaultdict(lambda: 1, a=2)
    values = [argparse.Namespace(a=Config()), SimpleNamespace(b=1), {Mode.test: Mode.custom}, counts, Flags.b]
    tr.save(path, model=Net(), version=torch.__version__, values=values)
    plain = [{"a": {"lr": 0.1, "mode": "t", "size": (1, 2)}}, {"b": 1}, {"e": "custom"}, {"a": 2}, 2]
    assert_same(dict(tr.load(path, model=Net())), {"version": str(torch.__version__), "values": plain})
    released = tr.release(path, path.with_stem("released"), keep="values").output
    assert json.loads(metadata(released)["values"]) == json.loads(json.dumps(plain))


def test_a_dataclass_or_a_namespace_is_filled_in_place(path):
    saved = {"config": Config(0.5, Mode.custom, Size(3, 4)), "args": argparse.Namespace(mode=Mode.test, n=1)}
    tr.save(path, **saved)
    targets = {"config": Config(), "args": argparse.Namespace()}
    assert tr.load(path, **targets) == {}
    assert targets == saved and type(targets["config"].size) is Size
    config, args = Config(), argparse.Namespace(n=0, new=True)
    with pytest.raises(tr.MismatchError, match=r"(?s)'args\.new'.*'args\.mode'"):
        tr.load(path, config=config, args=args)
    assert (config, args.n) == (Config(), 0)
    tr.load(path, args=args, strict=False)
    assert vars(args) == {"n": 1, "new": True}


def test_a_parameter_in_a_namespace_stays_the_one_that_is_trained(path):
    tr.save(path, extras=SimpleNamespace(scale=nn.Parameter(torch.ones(2))))
    tr.load(path, extras=(extras := SimpleNamespace(scale=(scale := nn.Parameter(torch.zeros(2))))))
    assert extras.scale is scale and scale.tolist() == [1, 1]


def test_what_cannot_be_filled_gives_its_class_to_the_result(tmp_path):
    run, examples = tr.Checkpoints(tmp_path), {"mode": Mode.train, "size": Size(0, 0), "version": torch.__version__}
    assert run.resume(**examples) is None
    run.save(1, **(saved := examples | {"mode": Mode.test, "size": Size(1, 2)}))
    assert_same(dict(run.resume(**examples)), saved | {"step": 1})


def test_inside_a_state_dict_they_come_back_as_themselves(path):
    state = [Config(0.5), {Mode.test: Size(5, 6)}, Flags.a | Flags.b, SimpleNamespace(a=1), {Mode.custom}]
    tr.save(path, holder=Holder(state), counts=Holder(defaultdict(lambda: 7, a=1)))
    tr.load(path, holder=(holder := Holder()), counts=(counts := Holder(defaultdict(lambda: 7))))
    assert holder.state == state and type(holder.state[1][Mode.test]) is Size
    assert (counts.state["a"], counts.state["b"]) == (1, 7)
    with pytest.raises(tr.MismatchError, match=r"objects of 'collections\.defaultdict'"):
        tr.load(path, counts=Holder())


def test_a_class_that_is_not_at_hand_is_refused_and_never_imported(path):
    for name in "this.Config", "_pytest.config.argparsing.Config", "_pytest.cacheprovider.Cache":
        tr.save(path, holder=Holder(Config()))
        rewrite(path, edit=lambda manifest, name=name: manifest.replace(f"{__name__}.Config", name))
        with pytest.raises(tr.MismatchError, match=f"objects of '{name}'"):
            tr.load(path, holder=Holder())


def gan(seed):
    models = {"g": Net(seed=seed), "d": Net(seed=seed + 1)}
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.1 + seed) for model in models.values()]
    schedulers = tuple(torch.optim.lr_scheduler.StepLR(optimizer, 1 + seed) for optimizer in optimizers)
    return {"models": models, "optimizers": optimizers, "schedulers": schedulers}


def went_on(items):
    members = [*items["models"].values()], items["optimizers"], items["schedulers"]
    for model, optimizer, scheduler in zip(*members, strict=True):
        train(model, optimizer, range(2), scheduler)
    return [states(*each) for each in members]


@pytest.mark.parametrize("ours", [True, False], ids=["torchrelay", "torch.save"])
def test_lists_and_dicts_of_modules_and_optimizers(path, ours):
    saved, targets = gan(0), gan(2)
    weights, moments, schedules = went_on(saved)
    tree = {"models": dict(zip("gd", weights, strict=True)), "optimizers": moments, "schedulers": schedules}
    tr.save(path, **saved) if ours else torch.save(tree, path)
    assert tr.load(path, **targets) == {}
    assert_same(went_on(targets), went_on(saved))
    assert [len(state["state"]) for state in tr.load(path)["optimizers"]] == [5, 5]


def test_a_container_must_have_all_its_members_and_may_hold_data(path):
    model, optimizer = trained()
    tr.save(path, state={"model": model, "optimizer": optimizer, "epoch": 3})
    other, second = trained(1)
    assert tr.load(path, state={"model": other, "optimizer": second, "epoch": 0}) == {"state": {"epoch": 3}}
    assert_same(states(other, second), states(model, optimizer))
    tr.save(path, nets=[model, other])
    with pytest.raises(tr.MismatchError, match=r"unexpected in the file: 'nets\[1\]'"):
        tr.load(path, nets=[model])


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors(path, layout):
    def build(dense):
        module = nn.Linear(2, 2)
        options = {"layout": getattr(torch, f"sparse_{layout}"), "blocksize": (2, 2) if "b" in layout else None}
        module.register_buffer("graph", dense.to_sparse(**options))
        return module

    saved, model = build(torch.eye(4)), build(torch.ones(4, 4))
    tr.save(path, model=saved, empty=build(torch.zeros(2, 2)).graph)
    assert tr.load(path, model=model)["empty"].layout == model.graph.layout == saved.graph.layout
    assert torch.equal(model.graph.to_dense(), torch.eye(4))
    with pytest.raises(tr.MismatchError, match=r"\[4, 4\].*in the file.*\[2, 2\]"):
        tr.load(path, model=build(torch.eye(2)))
    with pytest.raises(tr.TorchrelayError, match="sparse tensor"):
        tr.release(path)


def test_sparse_momentum_goes_on_with_the_same_bits(path):
    def steps(model, optimizer):
        for rows in [1, 2, 2], [2, 5]:
            optimizer.zero_grad()
            model(torch.tensor(rows)).sin().sum().backward()
            optimizer.step()
        return model.weight.detach()

    models = [nn.Embedding(9, 4, sparse=True) for _ in range(2)]
    saved, targets = ({"model": each, "optimizer": torch.optim.SGD(each.parameters(), 0.1, 0.9)} for each in models)
    steps(**saved)
    tr.save(path, **saved)
    tr.load(path, **targets)
    assert_same(steps(**targets), steps(**saved))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_a_quantised_model(path, config):
    quantization = pytest.importorskip("torch.ao.quantization")
    spec = {nn.Linear: getattr(quantization, config)}
    saved, model = (quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)), spec) for _ in range(2))
    tr.save(path, model=saved)
    tr.load(path, model=model)
    assert torch.equal(model(x := torch.randn(3, 4)), saved(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_optimizers_go_on_with_the_same_bits(tmp_path, monkeypatch, kind):
    optim = pytest.importorskip("torchao.optim")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)

    def steps(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(128)).sin().sum().backward()
            optimizer.step()
        return model.weight.detach()

    models = [nn.Linear(128, 128) for _ in range(2)]
    saved, targets = ({"model": each, "optimizer": getattr(optim, kind)(each.parameters())} for each in models)
    run = tr.Checkpoints(tmp_path)
    run.resume(**saved)
    steps(**saved)
    run.save(2, **saved)
    run.resume(**targets)
    assert_same(steps(**targets), steps(**saved))
    assert tr.load(tmp_path)["optimizer"]["state"]["model.weight"]["exp_avg"]["tensors"]["codes"].itemsize == 1


def test_resume_tells_at_once_what_could_not_be_saved(tmp_path):
    run = tr.Checkpoints(tmp_path)
    with pytest.raises(tr.UsageError, match=r"args\['func'\] cannot be saved"):
        run.resume(model=Net(), args=argparse.Namespace(func=print))
    with pytest.raises(tr.UsageError, match=r"holders\[1\]\['state'\] cannot be saved"):
        run.resume(holders=[Holder(), Holder(print)])
    before = torch.get_rng_state()
    assert run.resume(lazy=nn.LazyLinear(2), meta=nn.Linear(2, 2, device="meta")) is None
    assert torch.equal(torch.get_rng_state(), before)


def test_an_optimizers_state_is_tried_after_its_first_step(tmp_path):
    class Remembers(torch.optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["rule"] = print

    model = Net()
    odd, sound = Remembers(model.parameters()), torch.optim.Adam(model.parameters())
    tr.Checkpoints(tmp_path).resume(model=model, odd=odd, sound=sound)
    train(model, copy.deepcopy(sound), [0]), train(model, sound, range(2))
    with pytest.raises(tr.UsageError, match=r"odd.*'rule'\] cannot be saved"):
        odd.step()
