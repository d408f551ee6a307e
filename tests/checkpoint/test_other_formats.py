"""`load` takes whatever `release` reads."""

import argparse
import json

import pytest
import safetensors.torch
import torch
from torch import nn

import torchrelay as tr
from tests.checkpoint.helpers import Net, Tied, assert_same, data_parallel, flip_bit, raw, states, trained
from tests.checkpoint.test_modules import Vocabulary
from tests.support.corpus import corpus_files


def module_like(tensors):
    root = nn.Module()
    for name, tensor in tensors.items():
        *parents, leaf = name.split(".")
        owner = root
        for parent in parents:
            owner = owner._modules.setdefault(parent, nn.Module())
        owner._buffers[leaf] = torch.empty_like(tensor)
    return root


@pytest.mark.parametrize("description", corpus_files("checkpoints*/*/case.json"))
@pytest.mark.slow
def test_the_corpus(description):
    case, folder = json.loads(description.read_text()), description.parent
    arguments = case.get("args") or []
    select = arguments[arguments.index("--select") + 1] if "--select" in arguments else None
    if case["outcome"] == "refuse":
        with pytest.raises(tr.TorchrelayError):
            tr.load(folder / case["path"], model=Net(), select=select)
        return
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    model = module_like(expected)
    tr.load(folder / case["path"], model=model, select=select)
    assert {name: raw(t) for name, t in model.state_dict().items()} == {name: raw(t) for name, t in expected.items()}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_run_saved_by_torch_save_resumes(path, zipped):
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    saved = {"state_dict": data_parallel(model), "optimizer": optimizer, "scheduler": scheduler}
    rest = {"epoch": 4, "history": [(1, torch.tensor(0.5))]}
    tree = {name: each.state_dict() for name, each in saved.items()} | rest | {"args": argparse.Namespace(a=1)}
    torch.save(tree, path, _use_new_zipfile_serialization=zipped)
    other, other_optimizer = trained(1, steps=0)
    other_scheduler = torch.optim.lr_scheduler.MultiStepLR(other_optimizer, [1])
    assert_same(dict(tr.load(path, model=other, optimizer=other_optimizer, scheduler=other_scheduler)), rest)
    assert_same(states(other, other_optimizer), states(model, optimizer))
    assert other_scheduler.state_dict() == scheduler.state_dict()
    with pytest.raises(tr.TorchrelayError, match="another kind of optimizer"):
        tr.load(path, optimizer=torch.optim.SGD(other.parameters()))
    with pytest.raises(tr.TorchrelayError, match=r"'optimizer\.3' \(\[3, 16\] in the file"):
        tr.load(path, optimizer=trained(classes=4)[1])


def test_several_modules_go_by_their_keys(path):
    first, second = Net(), nn.Sequential(nn.Linear(2, 2), Vocabulary(["a"]))
    torch.save({"generator": first.state_dict(), "critic": second.state_dict()}, path)
    targets = {"generator": Net(seed=1), "critic": nn.Sequential(nn.Linear(2, 2), Vocabulary([]))}
    assert tr.load(path, **targets) == {}
    assert_same(states(*targets.values()), states(first, second))
    with pytest.raises(tr.TorchrelayError, match="select"):
        tr.load(path, model=Net())


@pytest.mark.parametrize("wrap", [lambda model: nn.ModuleDict({"module": model}), torch.optim.swa_utils.AveragedModel])
@pytest.mark.parametrize("outer", [lambda model: model, data_parallel])
def test_the_target_settles_what_is_a_wrapper(path, wrap, outer):
    model, other = wrap(Net()), wrap(Net(seed=1))
    torch.save(outer(model).state_dict(), path)
    tr.load(path, model=other)
    assert_same(states(other), states(model))


def test_one_name_of_a_tie_is_enough(path):
    model, other = Tied(), Tied(seed=1)
    safetensors.torch.save_file({"embed.weight": model.embed.weight.detach()}, path)
    assert tr.load(path, model=other) == {}
    assert_same(states(other), states(model))


def test_a_bad_crc_changes_nothing(path):
    model, other = Net(), Net(seed=1)
    torch.save(model.state_dict(), path)
    flip_bit(path, path.read_bytes().index(raw(model.head.bias)))
    before = states(other)
    with pytest.raises(tr.TorchrelayError, match="damaged"):
        tr.load(path, model=other)
    assert_same(states(other), before)


def test_entries_without_end_are_left_out(path):
    loop, doubling = [], [1]
    loop.append(loop)
    for _ in range(60):
        doubling = [doubling, doubling]
    torch.save({"model": Net().state_dict(), "loop": loop, "doubling": doubling, "epoch": 1}, path)
    assert tr.load(path, model=Net()) == {"epoch": 1}


def test_asking_for_an_entry_that_was_left_out_says_why(tmp_path):
    torch.save({"args": argparse.Namespace(lr=0.1), "epoch": 3}, tmp_path / "old.pt")
    state = tr.load(tmp_path / "old.pt")
    with pytest.raises(KeyError, match="args holds objects that only unpickling"):
        state["args"]
    with pytest.raises(KeyError, match=r"^'typo'$"):
        state["typo"]
