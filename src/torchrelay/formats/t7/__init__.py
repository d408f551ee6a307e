"""Torch7's `.t7` format: bytes to Lua values, and back. NumPy is imported only once a file is known to be one."""

import re

from torchrelay.formats.core.storage import Bytes
from torchrelay.formats.core.tree import Contents

_START = re.compile(rb"[\x00-\x08]\x00\x00\x00|[0-8]\r?\n")


def matches(head: bytes) -> bool:
    """The format has no magic number, but a file starts with the tag of its one value."""
    return _START.match(head) is not None


def read(file: Bytes) -> Contents:
    from torchrelay.formats.t7.lazy import contents_of
    from torchrelay.formats.t7.reader import parse

    return contents_of(parse(file))
