"""What `tune` tried, and the way to undo it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    """One attempt at a choice. `before` and `after` are seconds for a step, or None if it never came to timing."""

    choice: str
    kept: bool
    reason: str
    before: float | None = None
    after: float | None = None


class TuneReport:
    """The result of `tune`. It prints as a table.

    Attributes:
        trials: Each attempt in order, with its `choice`, `kept`, `reason`, and the seconds `before` and `after`.
        speedup: The product of the kept choices' gains, or 1.

    Example:
        report = tr.tune(torch.nn.Conv2d(3, 8, 3), torch.randn(2, 3, 16, 16))
        print(report, report.speedup)
        report.undo()
    """

    def __init__(self, trials: list[Trial], undo_steps: list[Callable[[], None]], timed: str) -> None:
        self.trials = tuple(trials)
        self.speedup = 1.0
        for trial in trials:
            if trial.kept and trial.before and trial.after:
                self.speedup *= trial.before / trial.after
        self._undo_steps = undo_steps
        self._timed = timed

    def undo(self) -> None:
        """Switch every kept choice off again. The weights keep their present values. A second call does nothing."""
        while self._undo_steps:
            self._undo_steps.pop()()

    def __repr__(self) -> str:
        if not self.trials:
            return "Nothing to try: no back-end choice would change this module."
        rows = [("choice", "before", "after", "result")]
        for trial in self.trials:
            result = f"{'kept' if trial.kept else 'dropped'}: {trial.reason}"
            rows.append((trial.choice, _milliseconds(trial.before), _milliseconds(trial.after), result))
        first, second, third = (max(len(row[column]) for row in rows) for column in range(3))
        lines = [
            f"{name:{first}}  {before:>{second}}  {after:>{third}}  {result}" for name, before, after, result in rows
        ]
        return "\n".join([*lines, f"{self._timed}: {self.speedup:.2f} times as fast"])


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.2f} ms"
