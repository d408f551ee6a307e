"""Programs for GPUs. As a script, it is one rank of a job: `python -m ... FOLDER`."""

import os
import sys
from functools import partial

import torch
from torch import distributed as dist

from tests import simcuda
from tests.parallel import cases, job_cases

# Simulated GPUs are slow, so each program of the exactness suite runs there in one way only, unless this is set.
IS_THINNED = simcuda.IS_ACTIVE and "EVERY_CASE" not in os.environ
NOT_SIMULATED = ("sparse_embedding",)


def dealt(*ways):
    """Pairs of a program's name and a way to run it."""
    names = [name for name in cases.CASES if not (simcuda.IS_ACTIVE and name in NOT_SIMULATED)]
    return [
        (name, way)
        for turn, way in enumerate(ways)
        for name in (names[turn :: len(ways)] if IS_THINNED else names)
        if not (IS_THINNED and name.startswith("transformers"))  # The import alone takes seconds in every process.
    ]


def on_default_device(name):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("cuda"):
            cases.check(name, "auto")
    finally:
        torch.set_default_dtype(torch.float32)


def main(folder):
    os.environ["NCCL_HOSTID"] = f"node-{job_cases.RANK}"  # NCCL lets ranks share a GPU if they seem to be on two hosts.
    torch.cuda.set_device(job_cases.RANK % torch.cuda.device_count())
    dist.init_process_group("nccl")
    programs = {name: partial(on_default_device, name) for name, way in dealt(*range(7)) if not way}
    job_cases.run(programs, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
