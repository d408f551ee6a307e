"""Decides where a release goes and in what form, and keeps it off its sources."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from torchrelay._advice import option
from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._fs import Location, StrPath, Url, as_location, refuse_existing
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
    path: Location
    form: Form
    config_folder: Location | None = None  # whose files go beside the weights, in a folder
    adapter_folder: Location | None = None  # of a merge; its tokenizer and pooling replace the base's
    notice_folders: Sequence[Location] = ()  # whose licences and model card travel with the weights


def check_form(output: StrPath | None, options: Options) -> Form | None:
    """The form that the output's name or the options call for. With none, it follows the source."""
    form = None if output is None else _form_of(output)
    if options.max_shard_size or (options.config_from and not options.merge_into):
        if form not in (None, "folder"):
            raise UsageError(
                f"{option('config_from')} and {option('max_shard_size')} need a folder, and "
                f"{as_location(output or '.')} is a file. Name a folder."
            )
        return "folder"
    return form


def natural_form(model: Contents) -> Form:
    is_pretrained = any(PRETRAINED_WEIGHTS.fullmatch(file.path.name) for file in model.files)
    return (
        "folder" if is_pretrained and companions.has_config(model.path) else "t7" if model.is_torch7 else "safetensors"
    )


def default_output(source: Location, form: Form, suffix: str) -> Location:
    """NAME_suffix, beside the source, or in the current folder if the source's place can only be read."""
    if source.name == ".metadata":
        source = source.parent
    if isinstance(source, Path) and source.name in ("", ".."):
        source = Path(os.path.abspath(source))
    folder = Path() if isinstance(source, Url) and not source.is_writable else source.parent
    name = source.name if source.is_dir() else stem(source.name) if stem(source.name) != source.name else source.stem
    return folder / f"{name}_{suffix}{'' if form == 'folder' else f'.{form}'}"


def resolve_target(
    path: Location, form: Form, sources: Sequence[Contents], base: Contents | None, options: Options, *, named: Location
) -> Target:
    """An adapter's `base` describes the model, or else the last source does. `named` is what the user gave for it."""
    _refuse_source(path, [*sources, base] if base else sources)
    refuse_existing(path, force=options.force)
    if options.keep_gradients and form != "t7":
        raise UsageError(f"{option('keep_gradients', True)} is for a .t7 release, and {path} is none. Leave it out.")
    if form != "folder":
        return Target(path, form)
    last, given = sources[-1], options.config_from
    if given and not companions.has_config(given):
        raise TorchrelayError(f"{given} has no config.json. Name a folder that save_pretrained wrote.")
    if base:
        adapter = companions.adapter_folder(last.path, given)
        config = given if given and not adapter else companions.config_folder(base.path)
    else:
        own = last.components[options.select].path if options.select in last.components else last.path
        adapter, config = None, given or companions.config_folder(own)
    folders = [config, *(source.path for source in sources), adapter, named]
    return Target(path, form, config, adapter, [each for each in folders if each and each.is_dir()])


def _form_of(output: StrPath) -> Form:
    path = as_location(output)
    suffix = path.suffix.lower()
    if str(output).endswith(("/", os.sep)):
        return "folder"
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    # The dot in a name such as llama-3.1-8b starts no suffix.
    if path.is_dir() or not suffix[1:].isalpha():
        return "folder"
    raise UsageError(
        f"{path} ends in {path.suffix!r}, which is not a form that release writes. End the name in .safetensors or "
        ".pt, or in a slash for a folder."
    )


def _refuse_source(output: Location, sources: Sequence[Contents]) -> None:
    """Refuse an output that is a source by any name or link, or holds one."""
    read = {path for source in sources for path in (source.path, *(file.path for file in source.files))}
    if isinstance(output, Url):
        is_source = any(output == path or output in path.parents for path in read if isinstance(path, Url))
    elif is_source := os.path.exists(output):
        local = {path for path in read if isinstance(path, Path)}
        holders = {Path(os.path.abspath(path)).parent for path in local} | {path.resolve().parent for path in local}
        places = local | holders | {parent for holder in holders for parent in holder.parents}
        target = output.stat()
        is_source = any(os.path.exists(path) and os.path.samestat(target, path.stat()) for path in places)
    if is_source:
        raise TorchrelayError(
            f"{output} is the source itself, or holds or belongs to it, and a release never replaces its source. "
            "Choose another output."
        )
