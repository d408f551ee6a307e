"""Opens any source: a file, an index of shards, or a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torchrelay._errors import DamagedFileError, warn
from torchrelay._paths import StrPath as StrPath
from torchrelay._paths import as_path as as_path
from torchrelay.formats import folders
from torchrelay.formats.core.storage import Files, unreadable
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, descendants
from torchrelay.formats.native.folder import step_path, steps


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
            warn(f"Using the older checkpoint {path.name}. {passed}")
        return contents
    raise errors[0]
