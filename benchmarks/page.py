"""Writes results into docs/benchmarks.md, the one place that holds them."""

import inspect
import os
import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_HEADER = "| Case | Ours | Limit | Peer | Peer's cost | Ratio | Range |\n| --- | --: | --: | --- | --: | --: | --: |"
_MOST_ROWS = 24  # A longer table keeps only the worst row of each group. The command prints them all.
_SCALES = {"s": (("s", 1), ("ms", 1e-3), ("µs", 1e-6)), "B": (("MiB", 2**20),)}


def table_line(row):
    limit = _cost(row.limit, row.unit) if row.limit else ""
    ours, peer, ratios = _cost(row.ours, row.unit), _cost(row.peer, row.unit), row.ratios
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one round"
    return f"| {row.case} | {ours} | {limit} | {row.peer_name} | {peer} | {row.ratio:.2f} | {spread} |"


def record(name, benchmark, rows):
    """Replace the benchmark's section. Rows from a GPU have their own, which a machine without one leaves alone."""
    on_gpu = [row for row in rows if row.case.startswith("CUDA ")]
    introduction = f"{inspect.getdoc(benchmark)}\n\n`make bench ONLY={name}`, on {_processor()}."
    _replace(name, introduction, [row for row in rows if row not in on_gpu])
    if on_gpu:
        import torch

        _replace(
            f"{name} on a GPU",
            f"On {torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {version('torch')}:",
            on_gpu,
        )


def _replace(section, introduction, rows):
    groups = {row.group: [other.ratio for other in rows if other.group == row.group] for row in rows if row.group}
    shown = [row for row in rows if len(rows) <= _MOST_ROWS or not row.group or row.ratio == min(groups[row.group])]
    parts = [introduction, "\n".join([_HEADER, *map(table_line, shown)])]
    if len(shown) < len(rows):
        parts.append("The table has the worst row of each group.")
    if means := [f"{group} {statistics.geometric_mean(ratios):.2f}" for group, ratios in groups.items()]:
        parts.append(f"Geometric means: {'; '.join(means)}.")
    opening, closing = f"<!-- {section} -->", f"<!-- /{section} -->"
    before, _, rest = PAGE.read_text().partition(opening)
    _, _, after = rest.partition(closing)
    PAGE.write_text("\n\n".join([before + opening, *parts, closing + after]))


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
    return f"{cores} cores ({model}), Python {platform.python_version()}, torch {version('torch')}"
