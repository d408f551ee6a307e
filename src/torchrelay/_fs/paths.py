"""Paths and URLs that users give."""

import os
import re
from pathlib import Path
from typing import TypeAlias

from torchrelay._errors import UsageError
from torchrelay._fs.url import Url

Location: TypeAlias = Path | Url
StrPath: TypeAlias = str | os.PathLike[str] | Url
_URL = re.compile(r"(?P<chain>[a-z]+::)*(?P<scheme>[a-z][a-z0-9+]+):(?P<slashes>//?)", re.IGNORECASE)


def as_location(value: StrPath) -> Location:
    """A path or a URL that a user gave."""
    if isinstance(value, Url):
        return value
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fsdecode(value):
        shown = repr(value).partition("?")[0][:80]
        raise UsageError(f"{shown} is not a path. Pass the name of a file or folder, as a str or a Path.")
    text = os.fsdecode(value)
    found = _URL.match(text)
    # A Path has lost a URL's second slash. Writers make missing folders, so it would become a folder called "s3:".
    if not found or (found["slashes"] == "/" and os.path.isdir(found[0])):
        return Path(os.path.expanduser(text))
    if found["chain"]:
        raise UsageError(f"{found[0]}... chains several file systems. Name the file by the URL of its own store.")
    scheme, rest = found["scheme"].lower(), text[found.end() :]
    if scheme in ("file", "local"):
        return Path(os.path.expanduser(rest if found["slashes"] == "//" else f"/{rest}"))
    return Url.parse(scheme, rest)
