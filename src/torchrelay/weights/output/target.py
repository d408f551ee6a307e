"""Decides where a release goes and in what form, and keeps it off its source."""

import os
from pathlib import Path
from typing import Literal

from torchrelay._atomic import refuse_existing
from torchrelay._errors import TorchrelayError, UsageError
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.folders.locate import stem
from torchrelay.formats.source import StrPath, as_path

Form = Literal["safetensors", "pt", "t7", "folder"]
_SUFFIXES: dict[str, Form] = {
    ".safetensors": "safetensors",
    **dict.fromkeys((".pt", ".pth", ".bin"), "pt"),
    **dict.fromkeys((".t7", ".th7", ".net"), "t7"),
}


def default_output(source: Path, form: Form) -> Path:
    """NAME_release, beside the source."""
    if source.name in ("", "..", ".metadata"):
        source = Path(os.path.abspath(source.parent if source.name == ".metadata" else source))
    name = source.name if source.is_dir() else stem(source.name) if stem(source.name) != source.name else source.stem
    return source.parent / f"{name}_release{'' if form == 'folder' else f'.{form}'}"


def form_of(output: StrPath) -> Form:
    path = as_path(output)
    suffix = path.suffix.lower()
    if os.fsdecode(output).endswith(("/", os.sep)):
        return "folder"
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    # The dot in a name such as llama-3.1-8b starts no suffix.
    if os.path.isdir(path) or not suffix[1:].isalpha():
        return "folder"
    raise UsageError(
        f"{path} ends in {path.suffix!r}, which is not a form that release writes. End the name in .safetensors or "
        ".pt, or in a slash for a folder."
    )


def check_output(output: Path, source: Path, contents: Contents, *, force: bool) -> None:
    """Refuse an output that is the source by any name or link, or holds it, or exists and is not to be replaced."""
    if os.path.exists(output):
        read = {source, *(file.path for file in contents.files)}
        holders = {Path(os.path.abspath(path)).parent for path in read} | {path.resolve().parent for path in read}
        target = output.stat()
        for path in read | holders | {parent for holder in holders for parent in holder.parents}:
            if os.path.exists(path) and os.path.samestat(target, path.stat()):
                raise TorchrelayError(
                    f"{output} is the source itself, or holds or belongs to it, and a release never replaces its "
                    "source. Choose another output."
                )
    refuse_existing(output, force=force)
