"""One `torch.save` file for each rank, holding that rank's share of every DTensor or ShardedTensor."""

import re
from collections.abc import Mapping
from typing import Any

from torchrelay._errors import TorchrelayError
from torchrelay._fs import Location
from torchrelay._text import listed
from torchrelay.formats import detect
from torchrelay.formats.bundles import missing
from torchrelay.formats.core.storage import Files, well_formed
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, dotted, key_text
from torchrelay.formats.pytorch.distributed import Share, join

# The rank follows that word, or else ends the name.
_RANK = [re.compile(r"(?<=rank)[-_.]?([0-9]+)", re.IGNORECASE), re.compile(r"([0-9]+)$")]
_WORLD_SIZE = re.compile(r"world_?size[-_]?([0-9]{1,6})", re.IGNORECASE)
_DEPTH = 16  # dicts around a state_dict


def split_rank(stem: str) -> tuple[str, int | None]:
    """What a file's name shares with the other ranks', and the number in it that could be its rank."""
    for pattern in _RANK:
        if found := pattern.search(stem):
            return f"{stem[: found.start()]}*{stem[found.end() :]}", int(found[1])
    return stem, None


def read(paths: list[Location], present: list[int | None], files: Files) -> Contents:
    """`paths` are in order, and `present` are their ranks."""
    folder, first = paths[0].parent, detect.read_file(files.open(paths[0]), files)
    is_shared = any(name.endswith(("DTensor", "ShardedTensor")) for name in first.classes)
    if not is_shared and len(paths) > 1:
        raise TorchrelayError(
            f"{folder} holds several checkpoints: {listed(path.name for path in paths)}. Name one of them. (If they "
            "are parts of one model, they do not record how to join them.)"
        )
    if not is_shared:
        return first
    stated = _WORLD_SIZE.search(paths[0].name)
    for rank in range(int(stated[1]) if stated else len(present)):
        if rank >= len(present) or present[rank] != rank:
            raise missing(folder, f"of rank {rank}")
    trees = [first.tree, *(detect.read_file(file, files).tree for file in files.open_all(paths[1:]))]
    differing: list[str] = []
    with well_formed(folder, "a rank's file"):
        tree = _joined(folder, (), trees, differing, {})
    notes = [f"The ranks' copies of {listed(differing)} differ; the first rank's are used."] if differing else []
    return Contents(f"{first.format}, one file for each of {len(paths)} ranks", tree, first.classes, notes=notes)


def _joined(
    folder: Location, path: tuple[str, ...], values: list[Any], differing: list[str], done: dict[int, Any]
) -> Any:
    """Merge what the ranks hold at one place. `done` keeps shared containers shared."""
    first = values[0]
    if whole := [value for value in values if isinstance(value, LazyTensor)]:
        if len({(tensor.dtype, tensor.shape) for tensor in whole}) > 1:
            raise TorchrelayError(
                f"{folder}: the ranks hold {dotted(*path)!r} in different shapes, with no record of how to join them. "
                "Save it as a DTensor, or whole."
            )
        if len({tuple(storage.checksum for storage in tensor.storages) for tensor in whole}) > 1:
            differing.append(dotted(*path))
        return whole[0]
    if isinstance(first, Share):
        return join(f"tensor {dotted(*path)!r} in {folder}", values)
    if id(first) in done or len(path) > _DEPTH or not isinstance(first, Mapping | list):
        return done.get(id(first), first)
    tables = [value if isinstance(value, Mapping) else dict(enumerate(value)) for value in values]
    merged = done[id(first)] = type(first)() if isinstance(first, dict | list) else {}
    if hasattr(first, "_metadata"):
        vars(merged).update(vars(first))
    for key in dict.fromkeys(key for table in tables for key in table):
        held = [table[key] for table in tables if key in table]
        value = _joined(folder, (*path, key_text(key)), held, differing, done)
        if isinstance(merged, list):
            merged.append(value)
        else:
            merged[key] = value
    return merged
