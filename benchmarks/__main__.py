"""Runs the benchmarks named on the command line, and updates docs/benchmarks.md and the README's figures.

With no name it runs those that depend on the machine's devices, and with `all` every one.
"""

import importlib
import subprocess
import sys

from benchmarks import page

OF_DEVICES = ["training", "micro_batches", "softmax"]
NAMES = [
    *OF_DEVICES,
    "network",
    "fsdp_step",
    "overheads",
    "integrations",
    "generation",
    "loader",
    "streams",
    "release",
    "checkpoint",
    "fsdp",
    "bucket",
    "bucket_fsdp",
    "torch7",
    "sync",
    "tune",
]

names = NAMES if sys.argv[1:] == ["all"] else sys.argv[1:] or OF_DEVICES
if unknown := set(names) - set(NAMES):
    sys.exit(f"There is no benchmark called {min(unknown)!r}. Choose from: all {' '.join(NAMES)}")
if len(names) > 1:
    for name in names:  # each in a process of its own, so that none inherits another's heap or threads
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)
else:
    benchmark, rows = importlib.import_module(f"benchmarks.{names[0]}"), []
    for row in benchmark.rows():
        print(page.printed_line(row), flush=True)
        rows.append(row)
    page.record(names[0], benchmark, rows)
