"""Writes results into docs/benchmarks.md, the one place that holds them, and draws the chart from that page."""

import inspect
import os
import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_HEADER = "| Case | Ours | Limit | Peer | Peer's cost | Ratio | Range |\n| --- | --: | --: | --- | --: | --: | --: |"
_CHART_END = 16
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

        _replace(f"{name} on a GPU", f"On one {torch.cuda.get_device_name()}, torch {version('torch')}:", on_gpu)


def draw_chart():
    """A dot for each row's ratio, and a line for each benchmark."""
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams |= {"svg.hashsalt": "torchrelay", "svg.fonttype": "none"}
    from matplotlib import pyplot

    lines = {}
    for name, body in re.findall(r"<!-- ([^/].*?) -->(.*?)<!-- /\1 -->", PAGE.read_text(), re.DOTALL):
        for cells in (line.split(" | ") for line in body.splitlines()):
            if len(cells) == 7 and cells[1].endswith("s") and cells[1][0].isdigit():
                lines.setdefault(f"{name}: {cells[3]}", []).append(min(float(cells[5]), _CHART_END))
    figure, axes = pyplot.subplots(figsize=(9, 1 + 0.3 * len(lines)), layout="constrained")
    for position, ratios in enumerate(lines.values()):
        colours = ["#1b6ca8" if ratio >= 1 else "#d1603d" for ratio in ratios]
        axes.scatter(ratios, [position] * len(ratios), c=colours, alpha=0.7, linewidths=0, clip_on=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel=f"The peer's time over ours, cut off at {_CHART_END}. Each dot is a row.")
    axes.set_xticks([0.5, 1, 2, 4, 8, _CHART_END])
    axes.minorticks_off()
    axes.set_yticks(range(len(lines)), list(lines))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="y", alpha=0.3)
    axes.invert_yaxis()
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


def _replace(section, introduction, rows):
    parts = [introduction, "\n".join([_HEADER, *map(table_line, rows)])]
    groups = {row.group: [other.ratio for other in rows if other.group == row.group] for row in rows if row.group}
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
