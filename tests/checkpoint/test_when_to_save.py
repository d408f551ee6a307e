"""`Checkpoints`' `every`, `preemption` and `best`."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch

import torchrelay as tr
from tests.checkpoint.helpers import flip_bit
from tests.checkpoint.test_rotation import file_of, steps_in

pytestmark = pytest.mark.filterwarnings("error::torchrelay.TorchrelayWarning")
SIGNALS = [signal.SIGTERM, signal.SIGUSR1]


@pytest.fixture(autouse=True)
def default_handlers():
    before = [signal.signal(number, signal.SIG_DFL) for number in SIGNALS]
    yield
    for number, handler in zip(SIGNALS, before, strict=True):
        signal.signal(number, handler)


def test_every_so_many_steps(tmp_path):
    assert [step for step in range(10) if tr.Checkpoints(tmp_path, every=4).should_save(step)] == [4, 8]
    assert not tr.Checkpoints(tmp_path).should_save(4)


def test_every_so_long_after_the_last_save(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    run = tr.Checkpoints(tmp_path, every=timedelta(minutes=1), keep=None)
    for step in range(1, 9):
        now[0] += 25
        if run.should_save(step):
            run.save(step)
    assert run.paths == [file_of(tmp_path, 3), file_of(tmp_path, 6)]


@pytest.mark.parametrize(
    "options",
    [{"every": 0}, {"every": 1.5}, {"every": timedelta(0)}, {"every": True}, {"best": "loss"}, {"best": ("a", "low")}],
)
def test_wrong_options(tmp_path, options):
    with pytest.raises(tr.UsageError, match=min(options)):
        tr.Checkpoints(tmp_path, **options)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("number", SIGNALS)
def test_the_save_after_a_signal_ends_the_process(tmp_path, number, background):
    run = tr.Checkpoints(tmp_path, preemption=True, background=background)
    assert not run.should_save(1)
    signal.raise_signal(number)
    assert run.should_save(2)
    with pytest.raises(SystemExit) as caught:
        run.save(2, epoch=2)
    assert (type(caught.value), caught.value.code) == (tr.Preempted, 128 + number)
    assert tr.load(file_of(tmp_path, 2)) == {"epoch": 2, "step": 2}


@pytest.mark.parametrize("background", [False, True])
def test_a_signal_during_a_save_loses_neither_it_nor_the_next(tmp_path, monkeypatch, background):
    run, link, sent = tr.Checkpoints(tmp_path, preemption=True, background=background), os.link, threading.Event()

    def signalled(*paths):
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        sent.set()
        link(*paths)

    monkeypatch.setattr(os, "link", signalled)
    run.save(1)
    assert sent.wait(30)
    assert run.should_save(2)
    with pytest.raises(tr.Preempted):
        run.save(2)
    assert steps_in(tmp_path) == [1, 2]


def test_an_earlier_background_failure_does_not_cost_the_last_save(tmp_path):
    run = tr.Checkpoints(tmp_path, preemption=True, background=True)
    file_of(tmp_path, 1).mkdir()
    run.save(1)
    signal.raise_signal(signal.SIGTERM)
    with pytest.warns(tr.TorchrelayWarning, match="is a folder"), pytest.raises(tr.Preempted):
        run.save(2)
    assert file_of(tmp_path, 2).is_file()


@pytest.mark.parametrize("is_first", [True, False], ids=["installed-before", "installed-after"])
def test_the_scripts_handler_still_runs_and_is_put_back(tmp_path, is_first):
    gc.collect()  # of other tests' runs, which their exceptions hold
    seen = []

    def handler(number, _frame):
        seen.append(number)

    if is_first:
        signal.signal(signal.SIGTERM, handler)
    run = tr.Checkpoints(tmp_path, preemption=True)
    if not is_first:
        signal.signal(signal.SIGTERM, handler)
    assert not run.should_save(1)
    signal.raise_signal(signal.SIGTERM)
    assert (seen, run.should_save(2)) == ([signal.SIGTERM], True)
    del run
    assert [signal.getsignal(number) for number in SIGNALS] == [handler, signal.SIG_DFL]


def test_without_preemption_no_handler_is_installed(tmp_path):
    run = tr.Checkpoints(tmp_path, every=timedelta(0, 1))
    run.should_save(1)
    assert [signal.getsignal(number) for number in SIGNALS] == [signal.SIG_DFL] * 2


def test_a_forked_child_can_still_be_terminated(tmp_path):
    run = tr.Checkpoints(tmp_path, preemption=True)
    if not (child := os.fork()):
        try:
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert not run.should_save(1)


def test_preemption_needs_the_main_thread(tmp_path):
    with ThreadPoolExecutor() as pool, pytest.raises(tr.UsageError, match="main thread"):
        pool.submit(tr.Checkpoints, tmp_path, preemption=True).result()


def released_best(folder):
    """The step whose weights `release` takes. Each checkpoint's weight is its step."""
    return tr.load(tr.release(folder, folder.with_suffix(".safetensors"), best=True, force=True).output)["weight"]


def holding(step):
    return torch.nn.ParameterDict({"weight": torch.tensor([float(step)])})


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("mode", "best"), [("min", 3), ("max", 2)])
def test_the_best_survives_rotation_and_restarts(tmp_path, mode, best, background):
    nan = float("nan")
    scores = [nan, torch.tensor(5.0).bfloat16(), np.float32(1), None, 1, torch.tensor([nan]), np.array(3), 5]
    for step, score in enumerate(scores, 1):
        # Only the first launch names the criterion.
        run = tr.Checkpoints(tmp_path, keep=1, best=("score", mode) if step == 1 else None, background=background)
        run.resume()
        run.save(step, model=holding(step), **({} if score is None else {"score": score}))
        assert (run.best_path is None) == (step == 1)
    assert run.paths == [file_of(tmp_path, best), file_of(tmp_path, 8)]
    assert run.best_path == file_of(tmp_path, best)
    assert released_best(tmp_path) == best


def test_a_score_must_be_one_number(tmp_path):
    with pytest.raises(tr.UsageError, match="loss decides which checkpoint is the best"):
        tr.Checkpoints(tmp_path, best=("loss", "min")).save(1, loss=torch.ones(2))
    assert os.listdir(tmp_path) == []


def test_a_damaged_best_gives_way_to_the_next(tmp_path):
    run = tr.Checkpoints(tmp_path, best=("loss", "min"))
    for step, loss in enumerate([2, 1, 3]):
        run.save(step, loss=loss, model=holding(step))
    flip_bit(run.best_path, -1)
    with pytest.warns(tr.TorchrelayWarning, match="step 1"):
        assert released_best(tmp_path) == 0


def test_a_run_without_a_best_says_so(tmp_path):
    tr.Checkpoints(tmp_path).save(1, loss=1)
    with pytest.raises(tr.UsageError, match="does not record"):
        released_best(tmp_path)
    tr.Checkpoints(tmp_path, best=("val_loss", "min"), overwrite=True).save(2)
    with pytest.raises(tr.TorchrelayError, match="none holds a number for 'val_loss'"):
        released_best(tmp_path)
