"""Runs the benchmarks named on the command line, or all of them."""

import importlib
import statistics
import sys

NAMES = ["training", "torchrun", "release", "checkpoint", "torch7", "sync", "softmax", "tune"]

for name in sys.argv[1:] or NAMES:
    for row in importlib.import_module(f"benchmarks.{name}").rows():
        limit = f", limit {statistics.median(row.limit):.4g}" if row.limit else ""
        print(
            f"{row.case}: {statistics.median(row.ours):.4g} {row.unit}{limit}, {row.peer_name} "
            f"{statistics.median(row.peer):.4g}: {row.ratio:.2f} ({min(row.ratios):.2f} to {max(row.ratios):.2f})",
            flush=True,
        )
