"""Decides where a release goes and in what form, and keeps it off its sources."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._fs import StrPath, as_path, refuse_existing
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.folders import companions
from torchrelay.formats.naming import PRETRAINED_WEIGHTS, stem
from torchrelay.weights.options import Options

Form = Literal["safetensors", "pt", "t7", "folder"]
_SUFFIXES: dict[str, Form] = {
    ".safetensors": "safetensors",
    **dict.fromkeys((".pt", ".pth", ".bin"), "pt"),
    **dict.fromkeys((".t7", ".th7", ".net"), "t7"),
}


class Target(NamedTuple):
    path: Path
    form: Form
    config_folder: Path | None = None  # whose files go beside the weights, in a folder
    tokenizer_folder: Path | None = None  # an adapter's, whose tokenizer replaces its base's


def check_form(output: StrPath | None, options: Options) -> Form | None:
    """The form that the output's name or the options call for. With none, it follows the source."""
    form = None if output is None else _form_of(output)
    if options.max_shard_size or (options.config_from and not options.merge_into):
        if form not in (None, "folder"):
            raise UsageError(
                f"{option('config_from')} and {option('max_shard_size')} need a folder, and {output} is a file. "
                "Name a folder."
            )
        return "folder"
    return form


def natural_form(model: Contents) -> Form:
    is_pretrained = any(PRETRAINED_WEIGHTS.fullmatch(file.path.name) for file in model.files)
    return (
        "folder" if is_pretrained and companions.has_config(model.path) else "t7" if model.is_torch7 else "safetensors"
    )


def default_output(source: Path, form: Form, suffix: str) -> Path:
    """NAME_suffix, beside the source."""
    if source.name in ("", "..", ".metadata"):
        source = Path(os.path.abspath(source.parent if source.name == ".metadata" else source))
    name = source.name if source.is_dir() else stem(source.name) if stem(source.name) != source.name else source.stem
    return source.parent / f"{name}_{suffix}{'' if form == 'folder' else f'.{form}'}"


def resolve_target(path: Path, form: Form, sources: Sequence[Contents], options: Options) -> Target:
    """`sources` end with the one that describes the model: the last of an average, or an adapter's base."""
    _refuse_source(path, sources)
    refuse_existing(path, force=options.force)
    if options.keep_gradients and form != "t7":
        raise UsageError(f"{option('keep_gradients', True)} is for a .t7 release, and {path} is none. Leave it out.")
    if form != "folder":
        return Target(path, form)
    model, given = sources[-1], options.config_from
    if given and not companions.has_config(given):
        raise TorchrelayError(f"{given} has no config.json. Name a local folder that save_pretrained wrote.")
    own = model.components[options.select].path if options.select in model.components else model.path
    if not options.merge_into:
        return Target(path, form, given or companions.config_folder(own))
    if given and not (given / companions.ADAPTER_CONFIG).exists():
        return Target(path, form, given)
    return Target(path, form, companions.config_folder(model.path), given or companions.config_folder(sources[-2].path))


def _form_of(output: StrPath) -> Form:
    path = as_path(output)
    suffix = path.suffix.lower()
    if str(output).endswith(("/", os.sep)):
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


def _refuse_source(output: Path, sources: Sequence[Contents]) -> None:
    """Refuse an output that is a source by any name or link, or holds one."""
    if os.path.exists(output):
        read = {path for source in sources for path in (source.path, *(file.path for file in source.files))}
        holders = {Path(os.path.abspath(path)).parent for path in read} | {path.resolve().parent for path in read}
        target = output.stat()
        for path in read | holders | {parent for holder in holders for parent in holder.parents}:
            if os.path.exists(path) and os.path.samestat(target, path.stat()):
                raise TorchrelayError(
                    f"{output} is the source itself, or holds or belongs to it, and a release never replaces its "
                    "source. Choose another output."
                )
