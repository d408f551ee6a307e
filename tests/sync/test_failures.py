"""kill -9 and Ctrl-C at every point, and the life and safety of a store's folder."""

import errno
import itertools
import os
import stat
import sys

import pytest
import torch
from torch import nn

import torchrelay as tr
from tests.sync.support import die_at, pulled, uniform
from torchrelay.sync.locks import Region


def assert_unlocked(store):
    with store.lock(timeout=0), store.state(timeout=0):
        pass


def push_and_die(store, point):
    model = uniform(store.version + 1)
    die_at(point, "Master.publish")
    store.push(model)


def test_kill_at_every_point_of_a_push(store, start):
    store.initialize(uniform(1))
    for point in itertools.count():
        killed = start(push_and_die, store, point).was_killed()
        assert (pulled(store), store.workers) == (store.version, 1)
        assert_unlocked(store)
        if not killed:
            break
    assert point > 10
    assert store.version == 3  # one child died just after its push, and the last did not die


def initialize_and_die(store, point):
    die_at(point, "Master.create", "Folder.write")
    store.initialize(uniform(1, size=100))


def test_kill_at_every_point_of_initialize(attach, start):
    outcomes = set()
    for point in itertools.count():
        with attach() as store:
            killed = start(initialize_and_die, store, point).was_killed()
            outcomes.add(store.version)
            if store.version:
                assert pulled(store, size=100) == 1
            else:
                assert (store.initialize(uniform(2)), pulled(store)) == (1, 2)
            assert_unlocked(store)
        if not killed:
            break
    assert outcomes == {0, 1}


def attach_and_die(name, point):
    die_at(point, "Folder._attach")
    tr.ModelSync(name)


def test_kill_at_every_point_of_making_a_store(name, attach, start, leftovers):
    for point in itertools.count():
        killed = start(attach_and_die, name, point).was_killed()
        with attach() as store:
            assert (store.version, store.workers, store.worker_id) == (0, 1, 0)
        assert not leftovers()
        if not killed:
            break
    assert point > 10


def count_and_die(store, point):
    with store.state() as state:
        state.update(a=state["a"] + 1, b=state["b"] + 1)
        die_at(point, "Folder.write")


def test_kill_at_every_point_of_writing_the_state(store, start):
    with store.state() as state:
        state.update(a=0, b=0)
    for point in itertools.count():
        killed = start(count_and_die, store, point).was_killed()
        with store.state(timeout=0) as state:
            assert state == {"a": 1 - killed, "b": 1 - killed}
        if not killed:
            break
    assert point > 2


def interrupt_at(point):
    """Python looks for Ctrl-C when a function starts and when a built-in returns."""

    def count(frame, event, argument):
        nonlocal point
        if event in ("call", "c_return") and "torchrelay" in frame.f_globals["__name__"] and (point := point - 1) < 0:
            raise KeyboardInterrupt

    sys.setprofile(count)


def interrupt_everywhere(name):
    kept = []  # as a notebook keeps the last traceback, and every object that it refers to
    with tr.ModelSync(name) as store:
        store.initialize(uniform(1))
        locks = store._attach().folder
        for point in itertools.count():
            model = uniform(store.version + 1)
            try:
                interrupt_at(point)
                with store.lock(), store.state() as state:
                    state["version"] = store.push(model)
                    store.pull(model)
                store.barrier()
            except KeyboardInterrupt as interrupt:
                kept.append(interrupt)
            else:
                break
            finally:
                sys.setprofile(None)
            held = [region.name for region in Region if locks.members(region)]
            assert (held, pulled(store)) == (["ATTACHED", "WORKERS"], store.version)
    return len(kept)


def test_ctrl_c_at_every_point_leaves_no_lock_held(name, start):
    assert start(interrupt_everywhere, name).result() > 100


def run_and_idle(name):
    store = tr.ModelSync(name)
    store.initialize(uniform(1))
    with store.state() as state:
        state["stop"] = True
    yield


def test_a_crashed_run_is_not_taken_for_a_live_one(name, attach, start):
    child = start(run_and_idle, name)
    child.result()
    child.kill()
    store = attach()
    with store.state() as state:
        assert (store.version, store.worker_id, state) == (0, 0, {})


def test_any_later_store_frees_the_memory_of_a_crashed_run(name, start, leftovers):
    child = start(run_and_idle, name)
    child.result()
    tr.ModelSync(f"other-{os.getpid()}").close()
    assert leftovers()
    child.kill()
    tr.ModelSync(f"other-{os.getpid()}").close()
    assert not leftovers()


def test_the_last_to_leave_frees_the_memory(name, attach, leftovers):
    first, second = attach(), attach(observer=True)
    first.initialize(uniform(1))
    first.close()
    assert pulled(second) == 1
    second.close()
    assert not leftovers()
    with open("/proc/self/maps") as maps:
        assert name not in maps.read()


def forget_to_close(name):
    sys.store = tr.ModelSync(name)
    sys.store.initialize(uniform())


def test_a_handle_that_is_never_closed_leaves_when_it_or_its_process_ends(name, start, leftovers):
    assert not start(forget_to_close, name).was_killed()
    assert not leftovers()
    tr.ModelSync(name).initialize(uniform())
    assert not leftovers()


def outlive(store, close):
    sys.store = store
    yield
    if close:
        store.close()
        yield


@pytest.mark.parametrize("close", [False, True])
def test_a_handle_that_was_passed_to_a_child_cleans_up_too(store, start, leftovers, close):
    child = start(outlive, store, close)
    child.result()
    store.close()
    child.resume()
    assert child.result() is None if close else not child.was_killed()
    assert not leftovers()


def test_workers_that_come_and_go_always_find_one_store(name, threads, leftovers):
    def visit(_):
        for _ in range(50):
            with tr.ModelSync(name) as first, tr.ModelSync(name) as second:
                first.initialize(uniform())
                assert first.push(uniform()) <= second.version

    list(threads.map(visit, range(4)))
    assert not leftovers()


@pytest.mark.parametrize("bad", ["", "..", "../x", "a/b", "/tmp/x", "a\0b", "a\n", "x" * 201, None])
def test_a_name_cannot_escape_its_folder(tmp_path, bad):
    with pytest.raises(tr.TorchrelayError, match="cannot name a store"):
        tr.ModelSync(bad, folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_only_the_owner_can_open_a_store(tmp_path):
    umask = os.umask(0)
    try:
        with tr.ModelSync("run", folder=tmp_path) as store:
            store.initialize(uniform())
            assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    finally:
        os.umask(umask)


@pytest.mark.parametrize("fault", ["link", "mode", "owner"])
def test_a_folder_that_is_not_private_is_refused_and_left_alone(tmp_path, monkeypatch, fault):
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    path = real = tmp_path / f"torchrelay-sync-{os.geteuid()}-run"
    if fault == "link":
        path.symlink_to(real := tmp_path / "elsewhere")
    real.mkdir()
    real.chmod(0o755 if fault == "mode" else 0o700)
    (real / "precious").touch()
    with pytest.raises(tr.TorchrelayError, match="this user alone"):
        tr.ModelSync("run", folder=tmp_path)
    assert [entry.name for entry in real.iterdir()] == ["precious"]


def test_a_missing_folder(tmp_path):
    with pytest.raises(tr.TorchrelayError, match="No such file or directory"):
        tr.ModelSync("run", folder=tmp_path / "absent")


def test_too_little_memory_is_an_error_up_front(store):
    huge = nn.Module()
    huge.register_buffer("table", torch.zeros(1).expand(10**14))
    with pytest.raises(tr.TorchrelayError, match=r"needs 800,000,000\.0 MB more shared memory.*--shm-size"):
        store.initialize(huge)
    assert (store.initialize(uniform(1)), pulled(store)) == (1, 1)


def test_no_room_for_the_optimizer_leaves_the_last_version(store, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = uniform(1)
    optimizer = tr.AsyncOptimizer(torch.optim.SGD(model.parameters(), lr=1), model, store)
    sum(parameter.sum() for parameter in model).backward()
    with monkeypatch.context() as patch, pytest.raises(tr.TorchrelayError, match="shared memory"):
        patch.setattr(os, "posix_fallocate", full)
        optimizer.step()
    assert (store.version, pulled(store)) == (1, 1)
    optimizer.step()
    assert (store.version, pulled(store)) == (2, 0)
