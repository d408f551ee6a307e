"""Checks on numbers that callers pass."""

import contextlib
import numbers
import operator
from typing import Any

from torchrelay._errors import UsageError


def whole_number(name: str, value: Any, *, least: int = 0) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    raise UsageError(f"{name} is {value!r}. Give a whole number, {least} or more.")


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise UsageError(f"timeout is {timeout!r}. Give a number of seconds, or None to wait without limit.")
