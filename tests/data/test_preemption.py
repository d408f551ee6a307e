"""A run that is stopped several times, and resumed in another way each time, is the unbroken run bit for bit."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil
import pytest
import torch

import torchrelay as tr
from tests.data.preemptible import STEPS
from tests.support.jobs import ROOT, agent

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


class Launch(NamedTuple):
    devices: int
    workers: int
    torchrun: bool = False
    sharded: bool = False
    signal: int = signal.SIGTERM


LAUNCHES = [
    Launch(devices=3, workers=2),
    Launch(devices=2, workers=1, torchrun=True, sharded=True),
    Launch(devices=2, workers=0, torchrun=True, signal=signal.SIGUSR1),
    Launch(devices=1, workers=1),
]


@contextmanager
def started(launch, folder, stop=None):
    arguments = ["-m", "tests.data.preemptible", str(folder), f"--workers={launch.workers}"]
    arguments += [f"--sharded={launch.sharded:d}", *([f"--stop={stop}"] if stop else [])]
    if launch.torchrun:
        with agent(launch.devices, *arguments, options=["--signals-to-handle=SIGTERM,SIGUSR1"]) as process:
            yield process
        return
    command = [sys.executable, *arguments, f"--devices={launch.devices}"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, **output) as process:
        try:
            yield process
        finally:
            process.kill()


def preempt(process, folder, number):
    """Signal every process of the job, as Slurm does, once it is at its step."""
    while not (folder / "waiting").exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)
    leader = psutil.Process(process.pid)
    for each in [*leader.children(recursive=True), leader]:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)
    (folder / "signalled").touch()
    output = process.communicate(timeout=120)[0]  # Every process of the job holds the pipe, so all have ended.
    (folder / "waiting").unlink(), (folder / "signalled").unlink()
    return output


def run_to_the_end(launch, folder):
    with started(launch, folder) as process:
        output = process.communicate(timeout=200)[0]
        assert (process.returncode, output) == (0, "")
    return tr.load(tr.Checkpoints(folder / "run").paths[-1])


def flattened(value, path=""):
    if isinstance(value, dict):
        return {name: leaf for key, item in value.items() for name, leaf in flattened(item, f"{path}/{key}").items()}
    return {path: value.tolist() if isinstance(value, torch.Tensor) else repr(value)}


def test_a_run_that_is_preempted_again_and_again_ends_with_the_bits_of_an_unbroken_one(tmp_path_factory):
    expected = run_to_the_end(Launch(devices=1, workers=0), tmp_path_factory.mktemp("unbroken"))
    folder = tmp_path_factory.mktemp("preempted")
    stops = sorted(random.Random(0).sample(range(1, STEPS), len(LAUNCHES) - 1))
    for launch, stop in zip(LAUNCHES, stops, strict=False):
        with started(launch, folder, stop) as process:
            output = preempt(process, folder, launch.signal)
        assert launch.torchrun or (process.returncode, output) == (128 + launch.signal, "")
        assert tr.load(tr.Checkpoints(folder / "run").paths[-1])["step"] == stop, output
    found = run_to_the_end(LAUNCHES[-1], folder)
    assert found["step"] == STEPS
    for each in (found, expected):
        each["rng"] = each["rng"]["torch"]  # The others are not seeded by the script, and nothing draws from them.
    assert flattened(found) == flattened(expected)
