"""Recognises a `.t7` file, without NumPy."""

import re

_START = re.compile(rb"[\x00-\x08]\x00\x00\x00|[0-8]\r?\n")


def matches(head: bytes) -> bool:
    """The format has no magic number, but a file starts with the tag of a value. Zeros would pass for Lua's nil."""
    return _START.match(head) is not None and not head.startswith(bytes(64))
