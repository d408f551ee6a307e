"""Names an option as its reader would type it: a keyword for a Python caller, and a flag for the command."""

import contextlib
import shlex
from collections.abc import Iterator
from contextvars import ContextVar

_in_command = ContextVar("in_command", default=False)


def option(name: str, value: object = ...) -> str:
    """For errors, warnings and notes. Every flag is its keyword with hyphens.

    | Call                          | In Python          | In the command     |
    | `option("select")`            | `select=`          | `--select`         |
    | `option("force", True)`       | `force=True`       | `--force`          |
    | `option("dtype", "bfloat16")` | `dtype='bfloat16'` | `--dtype bfloat16` |
    """
    if not _in_command.get():
        return f"{name}=" if value is ... else f"{name}={value!r}"
    flag = f"--{name.replace('_', '-')}"
    return flag if value is ... or value is True else f"{flag} {shlex.quote(str(value))}"


@contextlib.contextmanager
def advising_flags() -> Iterator[None]:
    """The command runs inside this."""
    token = _in_command.set(True)
    try:
        yield
    finally:
        _in_command.reset(token)
