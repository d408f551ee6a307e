"""A folder belongs to one run, and readers follow it while it rotates."""

import contextlib
import fcntl
import os
import signal

import pytest

import torchrelay as tr
from tests.checkpoint.helpers import Net, flip_bit
from tests.checkpoint.test_file_systems import failing
from tests.checkpoint.test_rotation import file_of, filled, steps_in
from torchrelay import _fs

pytestmark = pytest.mark.filterwarnings("error::torchrelay.TorchrelayWarning")


@pytest.mark.parametrize("step", [5, 20, 500])
def test_a_run_that_has_not_resumed_cannot_save_over_another(tmp_path, step):
    old = tr.Checkpoints(tmp_path)
    old.resume()
    for each in 10, 20, 30:
        old.save(each, owner="old")
    with pytest.raises(tr.TorchrelayError, match=r"another run, up to step 30.*Call resume first"):
        tr.Checkpoints(tmp_path, background=True).save(step, owner="new")
    assert [tr.load(path)["owner"] for path in old.paths] == ["old"] * 3


@pytest.mark.parametrize("step", [5, 20, 500])
def test_overwrite_replaces_the_whole_run_but_only_with_a_checkpoint(tmp_path, step):
    old = tr.Checkpoints(tmp_path, best=("loss", "min"))
    for each in 10, 20, 30:
        old.save(each, loss=0)
    new = tr.Checkpoints(tmp_path, overwrite=True, keep=None)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tr.TorchrelayError, match="Make space"):
        patch.setattr(os, "fsync", failing(28))
        new.save(step, loss=1)
    assert steps_in(tmp_path) == [10, 20, 30]
    new.save(step, loss=1)
    new.save(step + 1, loss=1)
    assert (steps_in(tmp_path), new.best_path) == ([step, step + 1], None)


@pytest.mark.parametrize("source", ["", "step-00000002.safetensors"])
def test_a_load_from_the_folder_continues_its_run(tmp_path, source):
    filled(tmp_path, [1, 2])
    tr.load(tmp_path / source)
    filled(tmp_path, [3, 4])
    assert steps_in(tmp_path) == [2, 3, 4]


def test_a_load_that_passed_over_damage_continues_before_it(tmp_path):
    filled(tmp_path, [10, 20])
    flip_bit(file_of(tmp_path, 20), -1)
    with pytest.warns(tr.TorchrelayWarning, match="step 20"):
        tr.load(tmp_path)
    assert filled(tmp_path, [15]).paths[1] == file_of(tmp_path, 15)


def test_going_back_to_an_earlier_step_needs_overwrite(tmp_path):
    tr.load(filled(tmp_path, [10, 20, 30]).paths[0])
    with pytest.raises(tr.TorchrelayError, match="later checkpoint, of step 30"):
        filled(tmp_path, [15])
    filled(tmp_path, [15], overwrite=True)
    assert steps_in(tmp_path) == [10, 15]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("step", [2, 3])
def test_without_locks_the_job_that_saves_second_is_refused(tmp_path, monkeypatch, step, overwrite):
    monkeypatch.setattr(fcntl, "flock", failing(38))
    filled(tmp_path, [1])
    first, second = tr.Checkpoints(tmp_path), tr.Checkpoints(tmp_path, keep=1, overwrite=overwrite)
    first.resume(), second.resume()
    first.save(2, owner="first")
    tr.load(tmp_path)  # as an evaluation would
    with pytest.raises(tr.TorchrelayError, match="Another job has saved step 2"):
        second.save(step, owner="second")
    first.save(3, owner="first")
    assert steps_in(tmp_path) == [1, 2, 3]


def test_of_two_saves_of_one_step_at_once_only_one_commits(tmp_path, monkeypatch):
    link = os.link

    def overtaken(*paths):
        monkeypatch.undo()
        tr.Checkpoints(tmp_path).save(1, owner="fast")
        link(*paths)

    monkeypatch.setattr(os, "link", overtaken)
    with pytest.raises(tr.TorchrelayError, match="Another job has saved step 1"):
        tr.Checkpoints(tmp_path).save(1, owner="slow")
    assert tr.load(tmp_path)["owner"] == "fast"


def test_a_live_job_keeps_others_out_and_a_killed_one_does_not(tmp_path):
    listen, announce = os.pipe()
    if not (child := os.fork()):
        try:
            (run := tr.Checkpoints(tmp_path / "run")).save(1)
            os.write(announce, b".")
            signal.pause()
        finally:
            os._exit(1)
    try:
        os.close(announce)
        assert os.read(listen, 1)
        run = tr.Checkpoints(tmp_path / "run", overwrite=True)
        assert run.resume() == {"step": 1}
        with pytest.raises(tr.TorchrelayError, match="in use by another job"):
            run.save(2)
    finally:
        os.kill(child, signal.SIGKILL), os.waitpid(child, 0), os.close(listen)
    run.save(2)
    assert steps_in(tmp_path / "run") == [1, 2]


@pytest.mark.parametrize(
    "read",
    [
        tr.load,
        lambda folder: tr.Checkpoints(folder).resume(),
        tr.inspect,
        lambda folder: tr.release(folder, folder.with_name("best.safetensors"), best=True, force=True),
    ],
    ids=["load", "resume", "inspect", "release"],
)
def test_a_reader_gets_a_checkpoint_whenever_the_folder_rotates(tmp_path, monkeypatch, read):
    run, listing, model = tr.Checkpoints(tmp_path / "run", keep=1, best=("step", "max")), _fs.listing, Net()
    run.save(0, model=model)
    for moment in range(1, 5):  # after the reader's first listing, its second, and so on
        left = [moment]

        def listed_and_then_saved(folder, left=left, step=moment):
            with contextlib.ExitStack() as afterwards:
                left[0] -= 1
                if not left[0]:
                    afterwards.callback(run.save, step, model=model)
                return listing(folder)

        monkeypatch.setattr(_fs, "listing", listed_and_then_saved)
        assert read(tmp_path / "run")
