"""Runs the benchmarks named on the command line, or all of them, and updates docs/benchmarks.md."""

import importlib
import subprocess
import sys

from benchmarks import page

NAMES = ["training", "torchrun", "release", "checkpoint", "torch7", "sync", "softmax", "tune"]

names = sys.argv[1:] or NAMES
if unknown := set(names) - set(NAMES):
    sys.exit(f"There is no benchmark called {min(unknown)!r}. Choose from: {' '.join(NAMES)}")
if len(names) > 1:
    for name in names:  # each in a process of its own, so that none inherits another's heap or threads
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)
else:
    benchmark, rows = importlib.import_module(f"benchmarks.{names[0]}"), []
    for row in benchmark.rows():
        print(page.table_line(row), flush=True)
        rows.append(row)
    page.record(names[0], benchmark, rows)
    page.draw_chart()
