"""Text for people."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")
_SUSPECT = re.compile(r"[^ -~]")


def printable(text: str) -> str:
    """One line in which nothing can move a terminal's cursor, change its colours or reverse its direction."""
    return _SUSPECT.sub(lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], text)


def size_text(count: float) -> str:
    """A number of bytes, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, limit: int = 200) -> str:
    """Text from a file, with its middle cut out if it is too long to read."""
    return text if len(text) <= limit else f"{text[: limit * 2 // 3]}...{text[-(limit // 4) :]}"


def quoted(name: object) -> str:
    return shortened(repr(name))


def listed(names: Iterable[_T], limit: int = 10, *, show: Callable[[_T], str] = quoted) -> str:
    """The first few, as a phrase: "'a', 'b' and 3 more". Pass `show=str` for texts that need no quotes."""
    names = list(names)
    shown = [show(name) for name in names[:limit]]
    if len(names) > limit:
        shown.append(f"{len(names) - limit:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
