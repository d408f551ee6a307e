"""Torch7's `.t7` format: bytes to Lua values, and back. NumPy is imported only once a file is known to be one."""

from torchrelay.formats.core.storage import Bytes, Files
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.t7.sniff import matches

__all__ = ["matches", "read"]


def read(file: Bytes, files: Files) -> Contents:
    from torchrelay.formats.t7.lazy import contents_of
    from torchrelay.formats.t7.reader import parse

    return contents_of(parse(file, files))
