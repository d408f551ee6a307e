"""Whole tensors spread over several files, as Hugging Face's libraries write them."""

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from torchrelay._errors import DamagedFileError, TorchrelayError
from torchrelay._text import listed
from torchrelay.formats import detect, safetensors
from torchrelay.formats.core import limits, storage
from torchrelay.formats.core.storage import File, Files, damaged
from torchrelay.formats.core.tree import Contents

NUMBERED = re.compile(r"-([0-9]{1,6})-of-([0-9]{1,6})", re.IGNORECASE)
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{[\s\0]*\"")


def is_index(file: File, head: bytes) -> bool:
    if safetensors.matches(head) or b'"' not in head or re.match(rb"\s*<", head):
        return False
    is_named_so = ".index." in file.path.name.lower() and file.path.suffix.lower() == ".json"
    return is_named_so or bool(_JSON_OBJECT.match(head) and b'"weight_map"' in head.replace(b"\0", b""))


def read_index(file: File, files: Files) -> Contents:
    if file.size > limits.HEADER_BYTES:
        raise damaged(file.name, f"an index of {file.size:,} bytes is past the limit of {limits.HEADER_BYTES:,}")
    index = safetensors.parse_json(file.name, storage.read(file, 0, file.size))
    places = index.get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(shard, str) for shard in places.values()):
        raise damaged(file.name, "it has no weight_map from tensor names to file names")
    shards = {name: _shard(open_inside(file, name, files), files) for name in sorted(set(places.values()))}
    for name, shard in places.items():
        if name not in shards[shard].tree:
            raise damaged(file.name, f"it places {name!r} in {shard!r}, which has no such tensor")
    # The shards' own order is the model's, and does not depend on how the index was sorted.
    tree = {name: t for shard in shards for name, t in shards[shard].tree.items() if places.get(name) == shard}
    contents = _merged(file.name, shards, tree)
    if unlisted := [name for name in tree if name not in places]:
        contents.notes.append(f"The shards hold tensors that the index omits, and they count too: {listed(unlisted)}.")
    recorded = index.get("metadata")
    for alias, kept in recorded.items() if isinstance(recorded, dict) else ():
        if isinstance(kept, str) and safetensors.is_alias(alias, kept, tree):
            tree[alias] = tree[kept]
    return contents


def read_numbered(paths: list[Path], files: Files) -> Contents:
    """Shards that have lost their index, and whose names say how many there should be."""
    numbers = [(int(found[1]), int(found[2])) for path in paths if (found := NUMBERED.search(path.name))]
    total, first = numbers[0][1], min(numbers[0][0], 1)
    if any(count != total for _, count in numbers):
        raise TorchrelayError(f"{paths[0].parent} mixes the shards of several saves, and has no index. Remove the old.")
    if absent := sorted(set(range(first, first + total)) - {number for number, _ in numbers}):
        raise missing(paths[0].parent, f"number {absent[0]} of {total}")
    return _merged(str(paths[0].parent), {path.name: _shard(files.open(path), files) for path in paths}, {})


def path_inside(index: File, name: str) -> Path:
    """The path that an index names, which must lie in the index's folder. It may be a link to anywhere."""
    path = PureWindowsPath(name)  # which takes either kind of slash, and knows of drives
    if path.anchor or ".." in path.parts or not path.parts or not name.isprintable():
        raise TorchrelayError(
            f"{index.name} names {name!r}, a path that leaves its folder. Put the file in the folder, and correct "
            "the name."
        )
    return index.path.parent.joinpath(*path.parts)


def open_inside(index: File, name: str, files: Files) -> File:
    path = path_inside(index, name)
    if path not in files.opened and not path.exists():
        raise missing(path.parent, repr(name))
    return files.open(path)


def missing(folder: Path, shard: str) -> DamagedFileError:
    return DamagedFileError(
        f"{folder} is incomplete: shard {shard} is missing. Copy every shard into the folder; another machine of the "
        "job may have it."
    )


def _shard(file: File, files: Files) -> Contents:
    contents = detect.read_file(file, files)
    if not isinstance(contents.tree, Mapping):
        raise damaged(file.name, "it is not a table of tensors, as a shard should be")
    return contents


def _merged(subject: str, shards: Mapping[str, Contents], tree: dict[Any, Any]) -> Contents:
    """Add to `tree` whatever else the shards hold."""
    placed = set(tree)
    for shard in shards.values():
        for name, tensor in shard.tree.items():
            if name not in placed and tree.setdefault(name, tensor) is not tensor:
                raise damaged(subject, f"two shards hold {name!r:.200}, and no index says which counts")
    first = next(iter(shards.values()))
    classes = dict.fromkeys(name for shard in shards.values() for name in shard.classes)
    return Contents(f"{first.format}, sharded", tree, list(classes), first.metadata)
