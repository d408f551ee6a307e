"""Writes results into docs/benchmarks.md, which holds them, and copies the README's figures from there.

The page gets the first paragraph of a benchmark's docstring, the rows that a user would decide by, and each group's
mean. The command prints every row.
"""

import inspect
import os
import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

from benchmarks import headlines

PAGE = headlines.PAGE
_HEADER = "| Case | Ours | Peer | Ratio (range) |\n| --- | --: | --- | --: |"
# The rows that the page keeps, as a pattern to find in "case | peer". Any other benchmark keeps all of its rows.
_SHOWN = {
    "training": r"^(?!.*not synchronised).* replicas: .*\| DDP|plain module",
    "micro_batches": r"on 2|ranking|CUDA .* on 1",
    "network": r"^1 Gb/s: (MLP|encoder, 4)|^10 Gb/s: MLP, 4",
    "overheads": r"transformer|100 tiny|56 tiny|Start-up|Compiled",
    "loader": r"^augmented,|three generators, 0",
    "streams": r"^JSONL(?!.*buffer)|resume",
    "release": r"^release, 3 GB Adam checkpoint( \||:)|^release.*bfloat16.*imports|^(average|merge)(?!.*imports)",
    "checkpoint": r"^(?!save.*memory)",
    "fsdp": r"^(?!save.*memory)",
    "bucket_fsdp": r"^(?!.*away)",
    "torch7": r"400 MB|maskzero",
    "sync": r"^push",
    "softmax": r"(?!)",  # only the means
    "tune": r"training",
}
_SCALES = {"s": (("s", 1), ("ms", 1e-3), ("µs", 1e-6)), "B": (("MiB", 2**20),)}


def table_line(row):
    spread = f"{min(row.ratios):.2f}-{max(row.ratios):.2f}" if len(row.ratios) > 1 else "once"
    ours, peer = _cost(row.ours, row.unit), _cost(row.peer, row.unit)
    return f"| {row.case} | {ours} | {row.peer_name}: {peer} | {row.ratio:.2f} ({spread}) |"


def printed_line(row):
    return table_line(row) + (f" limit: {_cost(row.limit, row.unit)}" if row.limit else "")


def record(name, benchmark, rows):
    """Replace the benchmark's section. Rows from a GPU have their own, which a machine without one leaves alone."""
    on_gpu = [row for row in rows if row.case.startswith("CUDA ")]
    summary = inspect.getdoc(benchmark).partition("\n\n")[0]
    introduction = f"{summary}\n\n[`{name}`](../benchmarks/{name}.py), on {_processor()}."
    _replace(name, name, introduction, [row for row in rows if row not in on_gpu])
    if on_gpu:
        import torch

        machine = f"On {torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {version('torch')}:"
        _replace(name, f"{name} on a GPU", machine, on_gpu)
    headlines.README.write_text(headlines.current_readme())


def _replace(name, section, introduction, rows):
    groups = {row.group: [other.ratio for other in rows if other.group == row.group] for row in rows if row.group}
    shown = [row for row in rows if re.search(_SHOWN.get(name, ""), f"{row.case} | {row.peer_name}")]
    parts = [introduction]
    if shown:
        parts.append("\n".join([_HEADER, *map(table_line, shown)]))
    if groups:
        means = [f"| {key} | {statistics.geometric_mean(each):.2f} ({min(each):.2f}) |" for key, each in groups.items()]
        parts.append("\n".join(["| All cases | Mean ratio (worst) |\n| --- | --: |", *means]))
    PAGE.write_text(headlines.with_section(PAGE.read_text(), section, "\n\n".join(parts)))


def _cost(values, unit):
    value = statistics.median(values)
    name, scale = next((pair for pair in _SCALES[unit] if value >= pair[1]), _SCALES[unit][-1])
    return f"{value / scale:,.0f} {name}" if value / scale >= 100 else f"{value / scale:.3g} {name}"


def _processor():
    details = Path("/proc/cpuinfo").read_text()
    found = re.search(r"model name\s*: (.*)", details)
    cores = len(os.sched_getaffinity(0))
    model = found[1] if found else platform.machine()
    # A virtual machine gives one name to several generations, whose kernels differ much in speed.
    model += ", AVX-512" if "avx512f" in details else ", AVX2" if "avx2" in details else ""
    return f"{cores} cores ({model}), torch {version('torch')}"
