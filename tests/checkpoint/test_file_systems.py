"""Saves under the documented rules of other file systems, on other hosts, and beside forks."""

import errno
import fcntl
import gc
import os
import platform
import stat
import threading
import time

import psutil
import pytest
import torch

import torchrelay as tr
from tests.checkpoint.helpers import Net, flip_bit, trained
from tests.checkpoint.test_rotation import file_of
from torchrelay._fs import disk
from torchrelay.checkpoint import transfer
from torchrelay.formats import safetensors


def failing(code):
    def fail(*_arguments):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_locked_file_is_written_through_its_lock_as_smb_demands(path, monkeypatch):
    locked, synced, flock, fsync = [], [], fcntl.flock, os.fsync
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, how: locked.append(descriptor) or flock(descriptor, how))

    def watched(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            synced.extend(file.fd for file in psutil.Process().open_files() if file.path.startswith(str(path.parent)))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    tr.save(path, epoch=1)
    assert synced == locked != []


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
def test_a_save_works_where_fsync_is_unsupported(path, monkeypatch, code):
    monkeypatch.setattr(os, "fsync", failing(code))
    tr.save(path, epoch=1)
    assert tr.load(path) == {"epoch": 1}


@pytest.mark.parametrize(
    ("call", "code", "words"), [("fsync", errno.EIO, "Input/output"), ("replace", errno.ENOSYS, "unable to rename")]
)
def test_other_failures_are_refused_with_the_cause(path, monkeypatch, call, code, words):
    monkeypatch.setattr(os, call, failing(code))
    with pytest.raises(tr.TorchrelayError, match=words):
        tr.save(path, epoch=1)
    assert os.listdir(path.parent) == []


def test_a_slow_file_is_synced_once_so_that_an_object_store_uploads_it_once(path, monkeypatch):
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    with disk.synced_file(path) as out:
        out.write(bytes(1 << 20))
        time.sleep(0.07)
    assert len(syncs) == 1


@pytest.mark.parametrize("in_a_run", [True, False])
def test_a_temporary_left_on_another_host_goes_at_once_but_not_another_writers(tmp_path, monkeypatch, in_a_run):
    def save(step):
        tr.Checkpoints(tmp_path).save(step) if in_a_run else tr.save(tmp_path / "last", step=step)

    with monkeypatch.context() as killed:
        killed.setattr(platform, "node", lambda: "another-pod")
        for commit in "replace", "link":
            killed.setattr(os, commit, lambda *_: None)
        killed.setattr(disk, "_remove", lambda *_: None)
        tr.save(tmp_path / "other")  # That writer may be alive, with a lock that does not show here.
        others = set(tmp_path.glob("*.tmp"))
        save(1)
    assert len(os.listdir(tmp_path)) == 2
    save(2)
    assert set(tmp_path.glob("*.tmp")) == others


@pytest.mark.parametrize(("owner", "name"), [(os, "link"), (safetensors, "layout")])
def test_a_child_forked_during_a_background_save_has_no_file_and_a_collector(tmp_path, monkeypatch, owner, name):
    reached, go, function = threading.Event(), threading.Event(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (reached.set(), go.wait(30), function(*arguments))[-1])
    run = tr.Checkpoints(tmp_path, background=True)
    run.save(1, weight=torch.ones(2))
    assert reached.wait(30)
    if not (child := os.fork()):
        try:
            holds = any(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files())
            os._exit(holds + 2 * (not gc.isenabled()))
        finally:
            os._exit(4)
    go.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert run.resume()["step"] == 1


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_bytes(bytes(5000)), lambda path: flip_bit(path, -20)], ids=["zeros", "optimizer"]
)
def test_resume_load_and_release_agree_on_the_newest_good_checkpoint(tmp_path, damage):
    run = tr.Checkpoints(tmp_path / "run")
    for step in 1, 2:
        model, optimizer = trained(step)
        run.save(step, model=model, optimizer=optimizer)
    damage(run.paths[-1])
    for call in lambda: run.resume(model=Net()), lambda: tr.load(tmp_path / "run", model=Net()):
        with pytest.warns(tr.TorchrelayWarning, match="step 2"):
            assert call()["step"] == 1
    with pytest.warns(tr.TorchrelayWarning, match="step 2"):
        released = tr.release(tmp_path / "run", tmp_path / "out.safetensors").output
    assert tr.diff(file_of(tmp_path / "run", 1), released).ok


def test_a_freed_storage_is_refused_by_name(path):
    model = Net()
    tr.save(path, model=model)
    model.head.weight.untyped_storage().resize_(0)
    for call in tr.save, tr.load:
        with pytest.raises(tr.UsageError, match=r"head\.weight.*freed"):
            call(path, model=model)


def test_one_thread_copies_to_a_device_that_is_not_thread_safe():
    assert transfer.thread_count(map(torch.device, ["cpu", "mps"])) == 1
    assert transfer.thread_count(map(torch.device, ["cpu", "cuda"])) > 1
