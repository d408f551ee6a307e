"""Paths that users give."""

import os
import re
from pathlib import Path

from torchrelay._errors import UsageError

StrPath = str | os.PathLike[str]
_URL = re.compile(r"[a-z][a-z0-9+]+:/", re.IGNORECASE)  # a Path has lost the second slash


def as_path(value: StrPath) -> Path:
    """A path that a user gave."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fsdecode(value):
        raise UsageError(f"{value!r:.80} is not a path. Pass the name of a file or folder, as a str or a Path.")
    # Writers make missing folders, so these two would quietly become local folders called "s3:" and "~".
    text = os.fsdecode(value)
    if (scheme := _URL.match(text)) and not os.path.isdir(scheme[0]):
        raise UsageError(f"{text!r} is a URL, and only local paths work. Mount the storage, or copy the file yourself.")
    return Path(os.path.expanduser(text))
