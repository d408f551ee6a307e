"""Measures contenders in turn, so that the machine's drift touches them all alike."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One comparison. Every figure is a cost (seconds or bytes), one for each round, so less is better."""

    case: str
    ours: Sequence[float]
    peer_name: str
    peer: Sequence[float]
    unit: str = "s"  # or "B"
    limit: Sequence[float] | None = None  # a simpler job that does the bulk of the work, such as a plain copy
    group: str = ""  # rows that share a group also get a geometric mean

    @property
    def ratios(self) -> list[float]:
        """The peer's cost over ours, round by round: above 1, we win."""
        return [peer / ours for peer, ours in zip(self.peer, self.ours, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def in_turn(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Collect what each contender returns, `rounds` times. A first round is thrown away.

    The order is shuffled, since each leaves the caches and the cores in its own state for the next.
    """
    names, shuffler = list(contenders), random.Random(0)
    costs: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds + 1):
        for name in shuffler.sample(names, len(names)):
            costs[name].append(contenders[name]())
    return {name: values[1:] for name, values in costs.items()}


def timed(function: Callable[[], object], calls: int = 1) -> Callable[[], float]:
    """A contender that returns the mean seconds of `calls` calls."""

    def measure() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    return measure


# The child reads its own high-water mark: ru_maxrss would include what this process held when it forked.
_REPORT_PEAK = """
import atexit as _atexit
_atexit.register(lambda: print(next(l for l in open('/proc/self/status') if l.startswith('VmHWM')).split()[1]))
"""


def run_python(code: str, *arguments: object) -> tuple[float, float]:
    """Run `code` in a new interpreter. Returns its seconds, start-up included, and its peak resident bytes."""
    command = [sys.executable, "-c", _REPORT_PEAK + code, *map(str, arguments)]
    start = time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - start, int(output.split()[-1]) * 1024
