"""Run by test_crashes.py, in a process that has no threads yet and so can fork many savers cheaply."""

import json
import os
import random
import resource
import signal
import sys
import time
import warnings
from pathlib import Path

import torch

import torchrelay as tr

SIZE = 500_000


def save_for_ever(folder, step, announce, background):
    run = tr.Checkpoints(folder, keep=1, background=background)
    run.resume()
    while True:
        step += 1
        os.write(announce, b".")
        run.save(step, weight=torch.full((SIZE,), step))


def observe(folder):
    weight = torch.zeros(SIZE, dtype=torch.int64)
    step = tr.Checkpoints(folder).resume(weight=weight)["step"]
    names = os.listdir(folder)
    temporaries = sum(not name.startswith("step-") for name in names)
    return {"step": step, "right": bool((weight == step).all()), "temporaries": temporaries, "files": len(names)}


def kills(folder):
    chance = random.Random(0)
    start = time.perf_counter()
    tr.Checkpoints(folder).save(0, weight=torch.full((SIZE,), 0))
    duration = min(time.perf_counter() - start, 0.05)
    seen = [observe(folder)]
    for turn in range(50):
        listen, announce = os.pipe()
        if not (child := os.fork()):
            try:
                save_for_ever(folder, seen[-1]["step"], announce, background=turn % 2)
            finally:
                os._exit(1)
        os.close(announce)
        for _ in range(chance.randint(1, 3)):
            os.read(listen, 1)
        time.sleep(chance.uniform(0, duration))
        os.kill(child, signal.SIGKILL)
        killed = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        os.close(listen)
        seen.append(observe(folder) | {"killed": killed})
    tr.Checkpoints(folder, keep=1).save(seen[-1]["step"] + 1, weight=torch.full((SIZE,), seen[-1]["step"] + 1))
    return [*seen[1:], observe(folder)]


def full_disk(folder):
    run = tr.Checkpoints(folder, keep=1)
    run.save(1, weight=torch.full((SIZE,), 1))
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE, SIZE))
    try:
        run.save(2, weight=torch.full((SIZE,), 2))
    except tr.TorchrelayError as error:
        return observe(folder) | {"error": str(error)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    root = Path(sys.argv[1])
    results = {"kills": kills(root / "kills"), "full": full_disk(root / "full")}
    unclosed = open(root / "results.json", "w")  # noqa: SIM115 (the failure at exit must not lose buffered output)
    json.dump(results, unclosed)
    tr.Checkpoints(root / "last", background=True).save(1, weight=torch.zeros(1))
    tr.Checkpoints(root / "full", background=True).save(3, weight=torch.full((SIZE,), 3))
