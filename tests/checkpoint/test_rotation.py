"""`Checkpoints`: what it keeps, what it resumes from, and saving in the background."""

import os
import threading

import numpy as np
import pytest
import torch

import torchrelay as tr
from tests.checkpoint.helpers import Net, assert_same, flip_bit, states, train, trained
from tests.checkpoint.test_format import rewrite

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def file_of(folder, step):
    return folder / f"step-{step:08d}.safetensors"


def steps_in(folder):
    return sorted(int(path.stem.removeprefix("step-")) for path in folder.iterdir())


def filled(folder, steps, **options):
    run = tr.Checkpoints(folder, **options)
    for step in steps:
        run.save(step, weight=torch.full((4,), float(step)))
    run.wait()
    return run


def test_nothing_to_resume(tmp_path):
    assert tr.Checkpoints(tmp_path / "absent").resume(model=Net()) is None
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("keep", "kept"), [(1, [10**9]), (2, [10, 10**9]), (None, [0, 9, 10, 10**9])])
def test_the_newest_are_kept(tmp_path, keep, kept, background):
    run = filled(tmp_path / "a" / "b", [0, 9, np.int64(10), 10**9], keep=keep, background=background)
    assert steps_in(tmp_path / "a" / "b") == kept
    assert_same(dict(run.resume()), {"weight": torch.full((4,), 1e9), "step": 10**9})
    assert tr.load(tmp_path / "a" / "b")["step"] == 10**9


def test_only_its_own_files_are_deleted(tmp_path):
    tr.save(tmp_path / "best.safetensors", epoch=1)
    file_of(tmp_path, 1).write_text("someone else's")
    file_of(tmp_path, 2).symlink_to("best.safetensors")
    file_of(tmp_path, 3).mkdir()
    (tmp_path / "notes.tmp").touch()
    before = set(tmp_path.iterdir())
    filled(tmp_path, [4, 5, 6], keep=1)
    assert set(tmp_path.iterdir()) == before | {file_of(tmp_path, 6)}


def test_the_old_one_goes_only_once_the_new_one_is_durable(tmp_path, monkeypatch):
    run, syncs, fsync = filled(tmp_path, [1], keep=1), [], os.fsync

    def watched(descriptor):
        fsync(descriptor)
        syncs.append((os.path.isdir(descriptor), file_of(tmp_path, 1).exists(), file_of(tmp_path, 2).exists()))

    monkeypatch.setattr(os, "fsync", watched)
    run.save(2, epoch=2)
    assert syncs[-2:] == [(False, True, False), (True, True, True)]
    assert steps_in(tmp_path) == [2]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip_bit(path, -1),
        lambda path: flip_bit(path, 200),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(bytes(500)),
    ],
    ids=["data", "header", "truncated", "empty", "zeros"],
)
def test_resume_passes_over_damage(tmp_path, damage):
    run, weight = filled(tmp_path, [1, 2, 3]), torch.zeros(4)
    damage(file_of(tmp_path, 3))
    with pytest.warns(UserWarning, match="Passing over the checkpoint of step 3") as caught:
        assert run.resume(weight=weight) == {"step": 2}
    assert caught[0].filename == __file__
    assert weight.tolist() == [2] * 4


def test_a_damaged_checkpoint_never_takes_a_good_ones_place(tmp_path):
    run = filled(tmp_path, [10, 20], keep=2)
    flip_bit(file_of(tmp_path, 20), -1)
    with pytest.warns(UserWarning, match="step 20"):
        run.resume()
    run.save(11, epoch=1)
    assert steps_in(tmp_path) == [10, 11, 20]
    run.save(21, epoch=1)
    assert steps_in(tmp_path) == [11, 21]


def test_all_damaged_is_not_a_fresh_start(tmp_path):
    run = filled(tmp_path, [1])
    flip_bit(file_of(tmp_path, 1), -1)
    with pytest.warns(UserWarning, match="step 1"), pytest.raises(tr.TorchrelayError, match="Every checkpoint"):
        run.resume()


def test_a_mismatch_or_a_newer_version_is_not_damage(tmp_path):
    run = filled(tmp_path, [1])
    run.save(2, weight=torch.zeros(5))
    with pytest.raises(tr.TorchrelayError, match="does not fit"):
        run.resume(weight=torch.zeros(4))
    assert run.resume(weight=torch.zeros(4), strict=False).missing == ["weight"]
    rewrite(file_of(tmp_path, 2), version="3")
    with pytest.raises(tr.TorchrelayError, match="newer"):
        run.resume()


@pytest.mark.parametrize(
    "call",
    [
        lambda folder: tr.Checkpoints(folder, keep=0),
        lambda folder: tr.Checkpoints(folder).save(-1),
        lambda folder: tr.Checkpoints(folder).save(1.5),
        lambda folder: tr.Checkpoints(folder).save(1, step=2),
        lambda folder: tr.Checkpoints(None),
    ],
)
def test_wrong_arguments(tmp_path, call):
    with pytest.raises(tr.TorchrelayError):
        call(tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_background_save_returns_with_a_copy(tmp_path, monkeypatch):
    (model, optimizer), history, array = trained(), [1], np.ones(3)
    go, mkdir = threading.Event(), os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda *arguments: go.wait(30) and mkdir(*arguments))
    before = states(model, optimizer)
    run = tr.Checkpoints(tmp_path / "run", background=True)
    run.save(1, model=model, optimizer=optimizer, history=history, array=array)
    train(model, optimizer, [3])
    history.append(2)
    array += 1
    assert os.listdir(tmp_path) == []
    go.set()
    assert_same(dict(run.resume(model=model, optimizer=optimizer)), {"history": [1], "array": np.ones(3), "step": 1})
    assert_same(states(model, optimizer), before)


@pytest.mark.parametrize("call", [lambda run: run.wait(), lambda run: run.save(3), lambda run: run.resume()])
def test_a_background_failure_surfaces_once_at_the_next_call(tmp_path, call):
    run = filled(tmp_path, [1], background=True)
    file_of(tmp_path, 2).mkdir()
    run.save(2, epoch=0)
    with pytest.raises(tr.TorchrelayError, match="is a folder"):
        call(run)
    file_of(tmp_path, 2).rmdir()
    assert run.resume()["step"] == 1


def test_no_folder_is_named_after_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    tr.Checkpoints("~/run").save(1, epoch=3)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert tr.load(tmp_path / "home" / "run") == {"epoch": 3, "step": 1}
