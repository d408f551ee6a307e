"""What the engine costs beside the kernels: the check, start-up, and its Python, which is nearly all of a tiny model's
step.

It runs on 2 replicas, or on one GPU. The check's rows add up the first step, the two other checked steps that 1,000
have, and 997 plain ones, each kind timed on its own. The first step includes sending the module to a worker that is
running already. Start-up runs from the launch of a script to the end of its first step. The compiled row has
`torch.compile` around both models.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row, in_turn, timed
from benchmarks.trainer import machine, trainer
from benchmarks.workloads import TINY, WORKLOADS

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
    with trainer("relay", replicas) as start:
        start("GRUCell loop of 100 steps, batch 64")
        for name in (name for name in WORKLOADS if name.startswith(("MLP", "5 conv", "4-layer transformer"))):
            ours = start(name, micro_batches=None if replicas > 1 else 2)
            for _ in range(5):
                ours()
            for row in ours.cost_of_checks(name):
                yield Row(**vars(row) | {"case": prefix + row.case})
    with trainer("relay", 1, threads=1) as ours, trainer("plain", 1, threads=1) as loop:
        for name, count in zip(TINY, (1, 4, 4), strict=True):
            costs = in_turn({"ours": ours(name, micro_batches=count), "loop": loop(name, micro_batches=count)}, 7)
            case = f"{prefix}{name}, {count} micro-batch{'es' * (count > 1)} on 1"
            yield Row(case, costs["ours"], "accumulation loop", costs["loop"])
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "script.py")).write_text(_FIRST_STEP)
        torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
        costs = in_turn({"ours": _launch(script), "peer": _launch(*torchrun, script)}, 3)
    yield Row("Start-up to the first step, on the CPU", costs["ours"], "torchrun and DDP", costs["peer"])
    name = next(iter(WORKLOADS))
    with trainer("relay", replicas) as ours, trainer("ddp", replicas) as ddp:
        costs = in_turn({"ours": ours(name, compiled=True), "peer": ddp(name, compiled=True)}, 15)
    yield Row(f"{prefix}Compiled: {name}", costs["ours"], "compiled DDP", costs["peer"])


def _launch(*arguments):
    return timed(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))
