"""Opens any source: a file, an index of shards, or a folder."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from torchrelay._errors import DamagedFileError, UsageError
from torchrelay.formats import folders
from torchrelay.formats.core.storage import Files, unreadable
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, descendants
from torchrelay.formats.native.folder import step_path, steps

StrPath = str | os.PathLike[str]
_URL = re.compile(r"[a-z][a-z0-9+]+:/", re.IGNORECASE)  # a Path has lost the second slash


@contextlib.contextmanager
def open_source(source: StrPath, *, describe_only: bool = False) -> Iterator[Contents]:
    """Read the description of a file or a folder. Its tensors can be read until the block ends.

    Of a `Checkpoints` folder, this opens the newest file whose weights are whole; with `describe_only`, it does not
    read them to find out.
    """
    path = as_path(source)
    with Files() as files:
        try:
            if not path.is_dir():
                contents = folders.read_member(path, files)
            elif saved := [step_path(path, step) for step in steps(path)]:
                contents = _newest_good(saved, files, describe_only)
            else:
                contents = folders.read_folder(path, files)
        except OSError as error:
            raise unreadable(error.filename or path, error) from None
        contents.files = list(files.opened.values())
        yield contents


def _newest_good(paths: list[Path], files: Files, describe_only: bool) -> Contents:
    errors: list[DamagedFileError] = []
    for path in paths:
        try:
            contents = folders.read_member(path, files)
            for node in () if describe_only else descendants(contents.weight_sets):
                if isinstance(node, LazyTensor):
                    node.verify()
        except DamagedFileError as error:
            errors.append(error)
            files.close(path)
            continue
        for passed in errors:
            warnings.warn(f"Using the older checkpoint {path.name}. {passed}", stacklevel=5)
        return contents
    raise errors[0]


def as_path(value: StrPath) -> Path:
    """A path that a user gave."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fsdecode(value):
        raise UsageError(f"{value!r:.80} is not a path. Pass the name of a file or folder, as a str or a Path.")
    # Writers make missing folders, so these two would quietly become local folders called "s3:" and "~".
    text = os.fsdecode(value)
    if (scheme := _URL.match(text)) and not os.path.isdir(scheme[0]):
        raise UsageError(f"{text!r} is a URL, and only local paths work. Mount the storage, or copy the file yourself.")
    return Path(os.path.expanduser(text))
