"""Finds the checkpoint in a folder."""

import re
from collections.abc import Iterable

from torchrelay._errors import TorchrelayError
from torchrelay._fs import Location
from torchrelay._text import listed
from torchrelay.formats import bundles, detect
from torchrelay.formats.core import archives
from torchrelay.formats.core.storage import Files
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.folders import dcp, deepspeed, pieces, ranks, shards
from torchrelay.formats.naming import (
    CHECKPOINT_SUFFIX,
    NUMBERED,
    PRETRAINED_WEIGHTS,
    TRAINING_STATE,
    natural_order,
    stem,
)
from torchrelay.formats.pytorch.archive import PICKLE

# What Hugging Face's loaders look for, in their order.
_STANDARD = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model", "pytorch_model_fsdp")
_ACCELERATE = re.compile(r"(pytorch_)?model(_fsdp)?(_[0-9]{1,2})?")


def read_member(path: Location, files: Files) -> Contents:
    """One file, or all that it is the index of."""
    file = files.open(path)
    head = detect.read_head(file)
    if shards.is_index(file, head):
        contents = shards.read_index(file, files)
    elif dcp.is_metadata(head):
        contents = dcp.read([file], files)
    elif path.name == PICKLE and _is_unpacked(path.parent):
        contents = _read_unpacked(path.parent, files)
    else:
        contents = detect.read_file(file, files)
        deepspeed.mark_placeholders(contents)
        pieces.refuse_piece(contents, path)
        if NUMBERED.search(path.name):
            contents.notes.append("This file is one shard of several. Name its folder to get the whole model.")
    contents.path = path
    return contents


def _listing(folder: Location) -> list[Location]:
    return sorted(folder.iterdir(), key=lambda path: natural_order(path.name))


def _is_unpacked(folder: Location) -> bool:
    return (folder / PICKLE).is_file() and ((folder / "data").is_dir() or (folder / "version").is_file())


def _read_unpacked(folder: Location, files: Files) -> Contents:
    """A `torch.save` file that was unzipped, as happens to those whose names end in .tar or .zip."""
    contents = detect.read_archive(archives.open_folder(folder, files), "unpacked", files)
    contents.format += ", unpacked"
    return contents


def read_folder(folder: Location, files: Files) -> Contents:
    entries = _listing(folder)
    names = {path.name.lower() for path in entries}
    if indexes := dcp.indexes_in(entries):
        return dcp.read(files.open_all(indexes), files)
    if _is_unpacked(folder):
        return _read_unpacked(folder, files)
    if any(name.endswith(".distcp") for name in names):
        raise TorchrelayError(
            f"{folder} has torch.distributed.checkpoint shards, but the hidden file {dcp.METADATA} is missing. Copy "
            "it too; if it was never written, the save did not finish."
        )
    if deepspeed.is_step_folder(entries):
        return deepspeed.read(folder, entries, files)
    shares = [path for path in entries if pieces.RANK_FILE.fullmatch(path.name)]
    if shares and not any(map(PRETRAINED_WEIGHTS.fullmatch, names)):
        return pieces.read(folder, shares, files)
    # Accelerate numbers its models as others number their ranks, and always has one with no number.
    models = _models(entries, has_several=any(stem(name) in _STANDARD or "_fsdp_" in name for name in names))
    standard = [name for name in _STANDARD if name in models]
    if len(models) > 1 and all(_ACCELERATE.fullmatch(name) for name in models) and len(standard) < 2:
        return bundles.side_by_side(
            "Accelerate folder", {name: _read_model(paths, files) for name, paths in models.items()}
        )
    is_pretrained = names & {"config.json", "adapter_config.json"} or len(standard) == len(models)
    if len(models) == 1 or (standard and is_pretrained):
        return _read_model(models[standard[0] if standard else next(iter(models))], files)
    if "latest" in names and (folder / "latest").is_file():
        step = deepspeed.latest(files.open(folder / "latest"))
        return deepspeed.read(step, _listing(step), files)
    if len(entries) == 1 and _is_unpacked(entries[0]):
        return _read_unpacked(entries[0], files)
    raise _no_single_model(folder, [paths[0] for paths in models.values()], entries)


def _models(entries: Iterable[Location], *, has_several: bool) -> dict[str, list[Location]]:
    """The files that could hold weights, grouped by the model that they belong to."""
    forms: dict[str, dict[tuple[bool, int, str], list[Location]]] = {}
    for path in entries:
        name = path.name.lower()
        if TRAINING_STATE.match(name) or not (
            _ACCELERATE.fullmatch(name) if path.is_dir() else CHECKPOINT_SUFFIX.search(name)
        ):
            continue
        if path.is_dir() and not dcp.indexes_in(_listing(path)):
            continue
        model = NUMBERED.sub("", stem(name))
        if not (has_several and _ACCELERATE.fullmatch(model)):
            model, _ = ranks.split_rank(model)
        # Of one model's forms, safetensors goes before a pickle, and a whole file before an index and its shards.
        kind = 1 if name.endswith(".json") else 0 if model == stem(name) else 2
        suffix = name[len(stem(name)) :]
        forms.setdefault(model, {}).setdefault((".safetensors" not in name, kind, suffix), []).append(path)
    models = {}
    for model, found in forms.items():
        if model in _STANDARD or _ACCELERATE.fullmatch(model) or any(kind == 1 for _, kind, _ in found):
            models[model] = found[min(found)]
        else:
            models.update({model + suffix: paths for (_, _, suffix), paths in found.items()})
    return models


def _read_model(paths: list[Location], files: Files) -> Contents:
    first = paths[0]
    if first.is_dir():
        return read_folder(first, files)
    if NUMBERED.search(first.name):
        return shards.read_numbered(paths, files)
    if len(paths) > 1 or "rank" in first.name.lower():
        return ranks.read(paths, [ranks.split_rank(stem(path.name))[1] for path in paths], files)
    return read_member(first, files)


def _no_single_model(folder: Location, models: list[Location], entries: list[Location]) -> TorchrelayError:
    if models:
        return TorchrelayError(
            f"{folder} holds several checkpoints: {listed(p.name for p in models)}. Name one of them."
        )
    if inner := [path.name for path in entries if path.is_dir() and not path.name.startswith(".")]:
        return TorchrelayError(f"{folder} holds no checkpoint itself. Name one of its folders: {listed(inner)}.")
    holds = f"only {listed(path.name for path in entries)}" if entries else "being empty"
    return TorchrelayError(f"{folder} holds no model weights, {holds}. Name the checkpoint's file or folder.")
