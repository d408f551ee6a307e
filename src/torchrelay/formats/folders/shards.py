"""Whole tensors spread over several files, as Hugging Face's libraries write them."""

import json
from pathlib import PureWindowsPath

from torchrelay._errors import FormatError
from torchrelay._fs import Location
from torchrelay._text import listed
from torchrelay.formats import bundles, detect, safetensors
from torchrelay.formats.core.jsonfile import read_json
from torchrelay.formats.core.storage import File, Files, damaged
from torchrelay.formats.core.tree import Contents


def is_index(file: File, head: bytes) -> bool:
    """Whether a file is JSON, and either is named as an index or starts as one does."""
    if safetensors.matches(head):
        return False
    is_named_so = ".index." in file.path.name.lower() and file.path.suffix.lower() == ".json"
    try:
        text = json.dumps(json.loads(head))
    except json.JSONDecodeError as error:  # as a rule, only because the head stops short
        text = error.doc.lstrip()
    except (ValueError, RecursionError):  # not text, or cut within a character
        return is_named_so
    if '"' not in text or text.startswith("<"):
        return False
    return is_named_so or (text.startswith("{") and '"weight_map"' in text)


def read_index(file: File, files: Files) -> Contents:
    index = read_json(file)
    places = index.get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(shard, str) for shard in places.values()):
        raise damaged(file.name, "it has no weight_map from tensor names to file names")
    shards = {name: detect.read_file(open_inside(file, name, files), files) for name in sorted(set(places.values()))}
    for name, shard in places.items():
        if name not in bundles.table_of(file.name, shards[shard]):
            raise damaged(file.name, f"it places {name!r} in {shard!r}, which has no such tensor")
    # The shards' own order is the model's, and does not depend on how the index was sorted.
    tree = {name: t for shard in shards for name, t in shards[shard].tree.items() if places.get(name) == shard}
    contents = bundles.merged(file.name, shards, tree)
    if unlisted := [name for name in tree if name not in places]:
        contents.notes.append(f"The shards hold tensors that the index omits, and they count too: {listed(unlisted)}.")
    recorded = index.get("metadata")
    for alias, kept in recorded.items() if isinstance(recorded, dict) else ():
        if isinstance(kept, str) and safetensors.is_alias(alias, kept, tree):
            tree[alias] = tree[kept]
    return contents


def read_numbered(paths: list[Location], files: Files) -> Contents:
    """Shards that have lost their index, and whose names say how many there should be."""
    bundles.check_numbers(paths[0].parent, [path.name for path in paths])
    return bundles.merged(
        str(paths[0].parent), {path.name: detect.read_file(files.open(path), files) for path in paths}, {}
    )


def path_inside(index: File, name: str) -> Location:
    """The path that an index names, which must lie in the index's folder. It may be a link to anywhere."""
    path = PureWindowsPath(name)  # which takes either kind of slash, and knows of drives
    if path.anchor or ".." in path.parts or not path.parts or not name.isprintable():
        raise FormatError(
            f"{index.name} names {name!r}, a path that leaves its folder. Put the file in the folder, and correct "
            "the name."
        )
    return index.path.parent.joinpath(*path.parts)


def open_inside(index: File, name: str, files: Files) -> File:
    path = path_inside(index, name)
    if path not in files.opened and not path.exists():
        raise bundles.missing(path.parent, repr(name))
    return files.open(path)
