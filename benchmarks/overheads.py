"""What the engine costs beside the steps themselves, on 2 replicas (or on one GPU).

The check's rows add up 990 plain passes (forward and backward) and the 10 checked ones that 1,000 calls have, each kind
timed on its own. Start-up runs from the launch of a script to the end of its first step. The compiled row has
`torch.compile` around both models.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torchrelay as tr
from benchmarks.harness import Row, in_turn, timed
from benchmarks.trainer import machine, trainer
from benchmarks.workloads import WORKLOADS, cross_entropy
from torchrelay._torch import attachment

_FIRST_STEP = """
import os, torch
model = torch.nn.Linear(8, 8)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
else:
    import torchrelay
    torchrelay.parallelize(model, 2)
model(torch.ones(8, 8)).sum().backward()
"""


def rows():
    device, most = machine()
    prefix, replicas = "CUDA " if device == "cuda" else "", min(2, most)
    for name in (name for name in WORKLOADS if name.startswith(("MLP", "5 conv", "4-layer transformer"))):
        yield _check(prefix, name, device, replicas)
    tr.shutdown()
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "script.py")).write_text(_FIRST_STEP)
        torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
        costs = in_turn({"ours": _launch(script), "peer": _launch(*torchrun, script)}, 2)
    yield Row("Start-up to the first step, on the CPU", costs["ours"], "torchrun and DDP", costs["peer"])
    name = next(iter(WORKLOADS))
    with trainer("relay", replicas) as ours, trainer("ddp", replicas) as ddp:
        costs = in_turn({"ours": ours(name, compiled=True), "peer": ddp(name, compiled=True)}, 5)
    yield Row(f"{prefix}Compiled: {name}", costs["ours"], "compiled DDP", costs["peer"])


def _launch(*arguments):
    return timed(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))


def _check(prefix, name, device, replicas):
    model, x, y = (part.to(device) for part in WORKLOADS[name]())
    tr.parallelize(model, replicas, micro_batch_size=None if replicas > 1 else len(x) // 2)
    tracker = None

    def step(checked):
        tracker and tracker.restart_checks()
        for _ in range(2 if tracker and not checked else 0):
            tracker.count_checkable_call(tracker.mode(True))  # The third call is not checked.
        model.zero_grad()
        (loss := cross_entropy(model(x), y)).backward()
        loss.item()

    step(True)
    tracker = attachment.engine_of(model)._driver.tracker
    costs = in_turn({checked: timed(lambda checked=checked: step(checked)) for checked in (True, False)}, 5)
    ours = [990 * plain + 10 * checked for plain, checked in zip(costs[False], costs[True], strict=True)]
    return Row(f"{prefix}1,000 checked steps: {name}", ours, "check=False", [1000 * plain for plain in costs[False]])
