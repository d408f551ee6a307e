"""What DCP's Hugging Face writer leaves with `save_distributed=True`: each rank's pieces, in safetensors files."""

import re
from collections.abc import Sequence

from torchrelay._errors import FormatError
from torchrelay._fs import Location
from torchrelay.formats import bundles, safetensors
from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.jsonfile import parse_json
from torchrelay.formats.core.storage import Files, well_formed
from torchrelay.formats.core.tensor import LazyTensor, Shape, checked_shape
from torchrelay.formats.core.tree import Contents

RANK_FILE = re.compile(r"shard-([0-9]{1,6})-model-[0-9]+-of-[0-9]+\.safetensors", re.IGNORECASE)
_Box = tuple[Shape, Shape]  # a corner and a shape
_OFFSETS = "DCP_SHARDING_INFO"


def read(folder: Location, paths: Sequence[Location], files: Files) -> Contents:
    """The files give each piece's corner and no whole shape, so a tensor ends where its last piece does."""
    ranks = {int(found[1]) for path in paths if (found := RANK_FILE.fullmatch(path.name))}
    if absent := sorted(set(range(1, max(ranks))) - ranks):
        raise bundles.missing(folder, f"shard-{absent[0]:05d}-*")
    if len(ranks) == 1:
        raise FormatError(
            f"{folder} holds the pieces of one rank, and the format does not record whether there were more. Copy the "
            "other ranks' files in; if the job had one rank, remove 'shard-00001-' from the names."
        )
    pieces: dict[str, dict[_Box, LazyTensor]] = {}
    with well_formed(folder, "its table of pieces"):
        for file in files.open_all(paths):
            shard = safetensors.read(file)
            for name, corner in _corners(shard).items():
                piece = shard.tree[name]
                pieces.setdefault(name, {}).setdefault((corner, piece.shape), piece)  # a repeated box is a replica
        tree = {name: _whole(f"tensor {name!r:.200} in {folder}", tiles) for name, tiles in pieces.items()}
    note = f"Joined from {len(ranks)} ranks. The format records no count of them, so check that the job had no more."
    return Contents("torch.distributed.checkpoint, as safetensors", tree, notes=[note])


def refuse_piece(contents: Contents, path: Location) -> None:
    """One rank's file, taken alone, would pass for a model with smaller tensors."""
    if _OFFSETS in contents.metadata:
        with well_formed(path, "its table of pieces"):
            if RANK_FILE.fullmatch(path.name) or any(map(any, _corners(contents).values())):
                raise FormatError(f"{path} holds one rank's pieces of the tensors. Name the folder with every rank's.")


def _corners(shard: Contents) -> dict[str, Shape]:
    offsets = parse_json(_OFFSETS, shard.metadata[_OFFSETS])
    return {name: checked_shape(_OFFSETS, offsets[name]["saved_offsets"]) for name in shard.tree}


def _whole(subject: str, tiles: dict[_Box, LazyTensor]) -> TiledTensor:
    ends = [[first + size for first, size in zip(corner, sizes, strict=True)] for corner, sizes in tiles]
    shape = [max(axis) for axis in zip(*ends, strict=True)]
    return TiledTensor(
        subject, next(iter(tiles.values())).dtype, shape, [(corner, t) for (corner, _), t in tiles.items()]
    )
