"""Checks on numbers that callers pass."""

import numpy as np

from torchrelay._errors import UsageError


def whole(name: str, value: int, *, least: int = 0) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return int(value)


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, int | float | np.number) and timeout >= 0):
        raise UsageError(f"timeout is {timeout!r}. Give a number of seconds, or None to wait without limit.")
