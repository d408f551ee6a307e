"""Workers that run at the same time."""

import os
import subprocess
import sys
from multiprocessing import Pipe

import pytest

import torchrelay as tr
from tests.sync.support import PATIENCE, fill, pulled, uniform, until, value_of
from torchrelay.sync.barrier import Barrier
from torchrelay.sync.locks import Region


def increment(store, times):
    model = uniform()
    for _ in range(times):
        with store.lock():
            store.pull(model)
            store.push(fill(model, value_of(model) + 1))
        with store.state() as state:
            state["count"] = state.get("count", 0) + 1


def increment_together(name):
    with tr.ModelSync(name) as store:
        store.barrier(workers=4)
        store.initialize(uniform())
        increment(store, 1000)
        return store.worker_id


def test_four_processes_lose_none_of_their_increments(name, attach, start):
    store = attach(observer=True)
    children = [start(increment_together, name) for _ in range(4)]
    assert sorted(child.result() for child in children) == [0, 1, 2, 3]
    assert (pulled(store), store.version) == (4000, 4001)
    with store.state() as state:
        assert state == {"count": 4000}


def test_threads_lose_none_whether_or_not_they_share_a_handle(attach, store, threads):
    store.initialize(uniform())
    list(threads.map(increment, [store, store, attach(), attach()], [100] * 4))
    assert pulled(store) == 400


def push_versions(store, size):
    model = uniform(size=size)
    while True:
        with store.lock():
            store.push(fill(model, store.version + 1))


def test_pull_returns_one_whole_version_and_its_number(store, start):
    model = uniform(1, size=10_000)
    store.initialize(model)
    for _ in range(2):
        start(push_versions, store, 10_000)
    for _ in range(100):
        store.wait(store.version, timeout=PATIENCE)
        assert store.pull(model) == value_of(model)


@pytest.mark.slow
def test_an_unrelated_process_attaches_and_its_exit_removes_nothing(name, store):
    store.initialize(uniform(1))
    code = f"""
import torchrelay as tr
store = tr.ModelSync({name!r})
store.load_state_dict({{name: tensor + 1 for name, tensor in store.state_dict().items()}})
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    with tr.ModelSync(name) as later:
        assert (pulled(later), later.workers, later.worker_id) == (2, 2, 2)


def try_lock(lock, timeout=0.01):
    try:
        with lock(timeout=timeout):
            return True
    except TimeoutError as error:
        assert isinstance(error, tr.TorchrelayError)
        return False


def test_the_lock_is_reentrant_and_keeps_out_only_writers(attach, store, threads):
    store.initialize(uniform(1))
    with store.lock():
        with store.lock(timeout=0), attach().lock(timeout=0):
            store.push(uniform(2))
        assert not threads.submit(try_lock, store.lock).result()
        assert threads.submit(try_lock, store.state, 0).result()
        assert threads.submit(pulled, store).result() == 2
        push = threads.submit(store.push, uniform(3))
        with pytest.raises(TimeoutError, match="nothing newer than version 2"):
            store.wait(2, timeout=0.05)
        with pytest.raises(tr.TorchrelayError, match="Wait outside it"):
            store.wait(2)
    assert store.wait(2) == push.result() == 3


def test_a_waiter_goes_before_a_holder_that_comes_straight_back(store, threads):
    store.initialize(uniform())
    folder = store._attach().folder
    with store.lock():
        push = threads.submit(store.push, uniform(1))
        until(lambda: any(folder.members(Region.WRITE) - {0}))
    with store.lock():
        assert pulled(store) == 1
    assert push.result() == 2


def test_taking_the_two_locks_in_opposite_orders_is_an_error_not_a_hang(store, threads):
    store.initialize(uniform())

    def push_within_state():
        with store.state():
            return store.push(uniform())

    with store.lock():
        push = threads.submit(push_within_state)
        until(lambda: len(store._attach().folder.members(Region.WRITE)) == 2)
        with pytest.raises(tr.TorchrelayError, match="wait for each other"), store.state():
            pass
    assert push.result() == 2


def test_a_lock_object_serves_one_block(store):
    lock = store.lock()
    with lock:
        pass
    with pytest.raises(tr.TorchrelayError, match="one `with` block"), lock:
        pass


def test_state_changes_are_kept_together_or_not_at_all(store):
    with store.state() as state:
        state["history"] = [1]
        with store.state() as inner:
            inner["history"].append(2.5)
    with pytest.raises(KeyError), store.state() as state:
        state["history"].clear()
        state["absent"] += 1
    for bad, message in [({1: 2}, "the key 1"), ([uniform()[0]], r"\['bad'\]\[0\] is a Parameter")]:
        with pytest.raises(tr.TorchrelayError, match=message), store.state() as state:
            state.update(history=None, bad=bad)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with store.state() as state:
            state["stop"] = True
    with store.state() as state:
        assert state == {"history": [1, 2.5], "stop": True}


def test_ids_are_not_reused_and_observers_are_not_counted(attach):
    first, observer, second = attach(), attach(observer=True), attach()
    assert (first.worker_id, observer.worker_id, second.worker_id, observer.workers) == (0, -1, 1, 2)
    first.close()
    assert second.workers == 1
    second.barrier(timeout=0)
    assert attach().worker_id == 2
    with pytest.raises(tr.TorchrelayError, match="observer"):
        observer.barrier()


def test_nobody_passes_a_barrier_before_all_have_come(attach, threads):
    arrivals = []

    def meet(store):
        for number in range(30):
            arrivals.append(number)
            store.barrier(timeout=PATIENCE)
            assert arrivals.count(number) == 3

    list(threads.map(meet, [attach() for _ in range(3)]))
    assert arrivals == sorted(arrivals)


def test_a_worker_that_timed_out_is_no_longer_at_the_barrier(attach):
    first, second = attach(), attach()
    with pytest.raises(TimeoutError, match=r"Workers \[1, 2\]"):
        first.barrier(workers=3, timeout=0.01)
    with pytest.raises(TimeoutError, match=r"Workers \[0\]"):
        second.barrier(timeout=0.01)


def idle(store):
    yield store.worker_id


def test_a_killed_worker_leaves_the_count_and_the_barrier(store, start, threads):
    child = start(idle, store)
    assert (child.result(), store.workers) == (1, 2)
    waiting = threads.submit(store.barrier, workers=2, timeout=PATIENCE)
    until(Barrier(store._attach().folder).present)
    assert not waiting.done()
    child.kill()
    waiting.result()
    assert store.workers == 1


def test_a_worker_killed_at_the_barrier_does_not_stand_in_for_a_live_one(attach, store, start):
    attach()
    child = start(tr.ModelSync.barrier, store)
    until(Barrier(store._attach().folder).present)
    child.kill()
    with pytest.raises(TimeoutError, match=r"Workers \[1\]"):
        store.barrier(timeout=0.01)


def fork_while_holding(store, lifeline):
    with store.lock(), store.state():
        if not os.fork():
            lifeline.send("forked")
            lifeline.poll(PATIENCE)
            lifeline.send((store.worker_id, store.push(uniform(2))))
            os._exit(0)
        yield


def test_a_forked_child_holds_nothing_of_its_parent_and_becomes_a_worker_when_it_acts(store, start):
    store.initialize(uniform(1))
    ours, theirs = Pipe()
    parent = start(fork_while_holding, store, theirs)
    parent.result()
    assert ours.recv() == "forked"
    assert not try_lock(store.lock)
    parent.kill()
    assert (try_lock(store.lock, 0), try_lock(store.state, 0), store.workers) == (True, True, 1)
    ours.send(None)
    assert ours.recv() == (2, 2)
    assert pulled(store) == 2


def fork_and_leave_the_block(store):
    with store.lock():
        with store.state() as state:
            child = os.fork()
            state["writer"] = "parent" if child else "child"
        if not child:
            store.close()
            os._exit(0)
        os.waitpid(child, 0)
        yield


def test_a_forked_child_neither_releases_nor_writes_for_its_parent(store, start):
    start(fork_and_leave_the_block, store).result()
    assert (try_lock(store.lock), store.workers) == (False, 2)
    with store.state() as state:
        assert state == {"writer": "parent"}
