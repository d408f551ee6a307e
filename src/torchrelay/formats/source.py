"""Opens any source, telling formats apart by their content, because suffixes lie."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from torchrelay._errors import TorchrelayError
from torchrelay.formats import safetensors, storage
from torchrelay.formats.storage import Bytes, Files
from torchrelay.formats.tree import Contents


@contextlib.contextmanager
def open_source(source: str | os.PathLike[str]) -> Iterator[Contents]:
    """Read the description of a file or a folder. Its tensors can be read until the block ends."""
    path = Path(source)
    with Files() as files:
        if path.is_dir():
            from torchrelay.formats import native

            path = native.newest(path) or path
        contents = read_file(files.open(path), files)
        contents.path, contents.files = path, list(files.opened.values())
        yield contents


def read_file(file: Bytes, files: Files) -> Contents:
    head = bytes(storage.read(file, 0, min(file.size, 512)))
    if safetensors.matches(head):
        contents = safetensors.read(file)
        if "torchrelay.checkpoint" in contents.metadata:
            from torchrelay.formats import native

            return native.read(file.name, contents)
        return contents
    from torchrelay.formats import torch7

    if torch7.matches(head):
        return torch7.read(file)
    raise TorchrelayError(f"{file.name} is not a checkpoint of any kind that torchrelay reads. Check the path.")
