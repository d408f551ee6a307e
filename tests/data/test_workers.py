import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import torchrelay as tr
from tests.data.datasets import Augmented
from tests.data.test_loader import make, resumed_from, run


@pytest.fixture
def new_children():
    before = set(multiprocessing.active_children())
    return lambda: set(multiprocessing.active_children()) - before


@pytest.mark.parametrize("order", ["collate_fn", "buckets"])
def test_workers_change_nothing(order):
    loader = make(order, num_workers=2, persistent_workers=True)
    first = run(loader, 3) + run(loader, 9)
    assert first + run(resumed_from(loader, make(order, num_workers=1)), 14) == run(make(order), 14)


def test_persistent_workers_take_a_loaded_seed_and_end_with_the_loader(new_children):
    loader = make(num_workers=1, persistent_workers=True)
    run(loader, 8)
    workers = new_children()
    assert run(resumed_from(make(seed=5), loader), 8) == run(make(seed=5), 8)
    assert new_children() == workers != set()
    del loader
    assert not new_children()


def test_workers_end_with_the_loop(new_children):
    loader = make(num_workers=1)
    run(loader, 2)
    assert not new_children()


def shorten(_):
    torch.utils.data.get_worker_info().dataset.length = 7


class OwnLength(Augmented):
    def __getitem__(self, index):
        return self.length


def test_worker_init_fn_finds_the_users_dataset():
    assert next(iter(tr.DataLoader(OwnLength(), num_workers=1, worker_init_fn=shorten))).item() == 7


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(method, marks=pytest.mark.slow) for method in ("spawn", "forkserver"))]
)
def test_workers_outlive_the_jobs_signals_from_their_first_instant(method, monkeypatch, new_children):
    def signal_all():
        for worker in new_children():
            os.kill(worker.pid, signal.SIGTERM)
            os.kill(worker.pid, signal.SIGUSR1)

    start = multiprocessing.process.BaseProcess.start
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda self: (start(self), signal_all()))
    found = []
    for step, batch in make(num_workers=1, multiprocessing_context=method).steps(6):
        signal_all()
        found.append((step, batch.tolist()))
    assert found == run(make(), 6)
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


class Stuck(Augmented):
    def __getitem__(self, index):
        time.sleep(600 * index)
        return index


def test_a_stuck_worker_is_ended(monkeypatch, new_children):
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.05)
    batches = iter(tr.DataLoader(Stuck(), num_workers=1))
    next(batches)
    (worker,) = new_children()
    del batches
    worker.join(30)
    assert worker.exitcode == 0


SCRIPT = """
import multiprocessing, os, signal, torchrelay as tr
from tests.data.test_workers import Stuck
batches = iter(tr.DataLoader(Stuck(), num_workers=2, persistent_workers=True))
next(batches)
print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
input()
"""


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, -signal.SIGTERM])
def test_workers_end_with_a_caller_that_exits_or_does_not_handle_the_signal(status, root):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=root, text=True, start_new_session=True, **pipes) as job:
        workers = [psutil.Process(int(pid)) for pid in job.stdout.readline().split()]
        if status:
            os.killpg(job.pid, signal.SIGTERM)
        errors = job.communicate("\n", timeout=60)[1]  # The workers hold the pipes too, so this waits for them.
    assert (len(workers), job.returncode, errors) == (2, status, "")
