"""DTensor and ShardedTensor: what one rank's file holds of them, and how the ranks' shares join."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.storage import damaged
from torchrelay.formats.core.tensor import LazyTensor, Shape
from torchrelay.formats.core.tree import Inert, Unread

_NAME_THE_FOLDER = "Name the folder that holds every rank's file"


@dataclass(eq=False)
class Share(Unread):
    """One rank's part of a tensor, which cannot be read until the others are found."""

    dtype: DType
    shape: Shape
    tiles: list[tuple[Shape, LazyTensor]]  # by their corner in the tensor, or else by their place in the mesh
    # For a DTensor, the mesh's axes from the first cut to the last, each with the dimension that it cuts, if any.
    cuts: list[tuple[int, int | None]] | None = None
    split_factors: dict[int, int] | None = None

    def __post_init__(self) -> None:
        self.size = sum(tile.nbytes for _, tile in self.tiles)


def wrapped_tensor(class_name: str, dtype: DType, shape: Shape, state: Any) -> LazyTensor | Unread:
    """A tensor subclass that keeps its data in attributes."""
    kind = class_name.rpartition(".")[2]
    if kind == "DTensor":
        return _dtensor(dtype, tuple(shape), Inert(kind, state))
    if kind == "ShardedTensor":
        shards = [shard.attributes for shard in state[0]]
        tiles = [(tuple(shard["metadata"].attributes["shard_offsets"]), _local(shard["tensor"])) for shard in shards]
        return Share("ShardedTensor with one rank's share only", _NAME_THE_FOLDER, dtype, tuple(shape), tiles)
    return Unread(f"tensor subclass ({class_name})", "Convert it to an ordinary tensor before saving")


def join(subject: str, shares: Sequence[Share]) -> LazyTensor:
    """The whole tensor, from its shares in rank order."""
    first = shares[0]
    if any((share.dtype, share.shape, share.cuts) != (first.dtype, first.shape, first.cuts) for share in shares):
        raise damaged(subject, "the ranks disagree about its type, shape or placement")
    tiles: dict[Shape, LazyTensor] = {}
    for rank, share in enumerate(shares):
        for place, tile in share.tiles:
            if first.cuts is not None or tile.numel:
                tiles.setdefault(place or (rank,), tile)  # a repeated place holds a replica
    if first.cuts is None:
        return TiledTensor(subject, first.dtype, first.shape, list(tiles.items()))
    axes = [axis for axis, _ in first.cuts]
    for axis, factor in (first.split_factors or {}).items():
        outer = [other for other, dimension in first.cuts[: axes.index(axis)] if dimension == dict(first.cuts)[axis]]
        if len({tuple(place[other] for other in outer if other > axis) for place in tiles}) != factor:
            raise damaged(subject, "a rank's file is missing, or its shards interleave in a way that we do not read")
    return TiledTensor(subject, first.dtype, first.shape, _placed(tiles, first.cuts, (0,) * len(first.shape)))


def _placed(
    tiles: dict[Shape, LazyTensor], cuts: Sequence[tuple[int, int | None]], corner: Shape
) -> list[tuple[Shape, LazyTensor]]:
    """Give the tiles their corners by laying them side by side, which needs no rule for uneven cuts."""
    if not cuts:
        return [(corner, tile) for tile in tiles.values() if tile.numel]
    (axis, dimension), rest = cuts[0], cuts[1:]
    groups: dict[int, dict[Shape, LazyTensor]] = {}
    for place in sorted(tiles):
        groups.setdefault(place[axis], {})[place] = tiles[place]
    if dimension is None:
        return _placed(groups[min(groups)], rest, corner)
    placed: list[tuple[Shape, LazyTensor]] = []
    for _, group in sorted(groups.items()):
        placed += (added := _placed(group, rest, corner))
        end = max((at[dimension] + tile.shape[dimension] for at, tile in added), default=corner[dimension])
        corner = (*corner[:dimension], end, *corner[dimension + 1 :])
    return placed


def _dtensor(dtype: DType, shape: Shape, tensor: Inert) -> LazyTensor | Unread:
    local, spec = tensor.attributes["_local_tensor"], tensor.attributes["_spec"].attributes
    if isinstance(local, Unread):
        return local
    cuts: list[tuple[int, int | None]] = []
    factors = {}
    for axis, placement in enumerate(spec["placements"]):
        kind, numbers = _placement(placement)
        if kind not in ("Shard", "_StridedShard", "Replicate"):
            return Unread(f"DTensor with a {kind} placement", "Call full_tensor() on it before saving")
        cuts.append((axis, None if kind == "Replicate" else range(len(shape))[numbers[0]]))
        if kind == "_StridedShard":
            factors[axis] = numbers[1]
    if _local(local).shape == shape:
        return local
    place = tuple(spec["mesh"].attributes.get("_coordinate_on_dim") or ())
    if len(place) != len(cuts) and len(cuts) > 1:
        return Unread("DTensor whose place in its mesh is not recorded", "Call full_tensor() on it before saving")
    # A strided shard cuts what the axes after it have already cut, as FSDP does under tensor parallelism.
    cuts.sort(key=lambda cut: (cut[0] in factors, -cut[0] if cut[0] in factors else cut[0]))
    return Share("DTensor with one rank's share only", _NAME_THE_FOLDER, dtype, shape, [(place, local)], cuts, factors)


def _placement(placement: Inert) -> tuple[str, Sequence[int]]:
    """A placement's class, and its dimension and split factor. Newer versions pickle these as a tuple."""
    named = placement.attributes
    numbers = [named[key] for key in ("dim", "split_factor") if key in named] if named else placement.state
    return placement.class_name.rpartition(".")[2], [numbers] if isinstance(numbers, int) else numbers or ()


def _local(tensor: Any) -> LazyTensor:
    if not isinstance(tensor, LazyTensor):
        raise TypeError("a shard is not a tensor")
    return tensor
