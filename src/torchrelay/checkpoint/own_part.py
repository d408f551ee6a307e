"""What a rank writes itself: its boxes of the sharded tensors, and whatever it has that differs from rank 0's."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from torchrelay._errors import MismatchError
from torchrelay._text import listed
from torchrelay._torch.tensors import digests
from torchrelay.checkpoint.capture import LiveTensor, Snapshot
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.tensor import Shape
from torchrelay.formats.native.writer import Outline


class Summary(NamedTuple):
    """What rank 0 tells the others of its state, so that they can leave out what they have in common."""

    items: dict[str, str]  # a digest of each
    tensors: list[str]  # a digest of each one's name and values
    sharded: dict[str, list[Any]]  # the type and the shape, and the first rank of the mesh that writes it


class _Box(NamedTuple):
    """One rank's box of a sharded tensor, as a tensor to write."""

    dtype: DType
    shape: Shape
    tensor: LiveTensor

    def chunks(self) -> Iterator[memoryview]:
        return self.tensor.chunks()


def summary_of(snapshot: Snapshot) -> Summary:
    whole = {name: tensor for name, tensor in snapshot.tensors.items() if tensor.mesh is None}
    values = zip(whole.items(), digests(tensor.local for tensor in whole.values()), strict=True)
    tensors = {name: _digest([name, tensor.dtype.name, tensor.shape, value]) for (name, tensor), value in values}
    items = {
        name: _digest([entry, [tensors.get(used) for used in snapshot.uses[name]]])
        for name, entry in snapshot.items.items()
    }
    sharded = {n: [each.dtype.name, [*each.shape], each.mesh] for n, each in snapshot.tensors.items() if n not in whole}
    return Summary(items, list(tensors.values()), sharded)


class OwnPart:
    """One rank's part of a checkpoint. `first` is rank 0's summary."""

    def __init__(self, rank: int, snapshot: Snapshot, first: Summary) -> None:
        self._rank = rank
        own = summary_of(snapshot) if rank else first
        ours, theirs = ({name: entry[:2] for name, entry in each.sharded.items()} for each in (own, first))
        if different := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            raise MismatchError(
                f"Rank {rank} and rank 0 differ in the sharded tensors {listed(different)}. Every rank must save the "
                "same items, with the same names, types and shapes."
            )
        self._items = {n: entry for n, entry in snapshot.items.items() if own.items[n] != first.items.get(n)}
        common = set(first.tensors)
        whole = [name for name in snapshot.tensors if name not in own.sharded]
        self.tensors = {
            n: snapshot.tensors[n] for n, digest in zip(whole, own.tensors, strict=True) if digest not in common
        }
        self._boxes = {
            name: tensor
            for name, (*_, mesh) in first.sharded.items()
            if (tensor := snapshot.tensors[name]).mesh == mesh and tensor.is_first_replica and 0 not in tensor.box.shape
        }
        self.tensors |= self._boxes
        self._copies = {n: each for n, each in snapshot.tensors.items() if each.mesh is not None and each.has_copies}
        self.report = {"elements": sum(math.prod(box.box.shape) for box in self._boxes.values()), **self._of_copies()}

    @property
    def is_empty(self) -> bool:
        return not (self._items or self.tensors)

    def outline(self, token: str) -> Outline:
        manifest = {
            "part": {"token": token, "rank": self._rank},
            "items": self._items,
            "corners": {name: tensor.box.corner for name, tensor in self._boxes.items()},
        }
        return Outline(manifest, {n: _Box(each.dtype, each.box.shape, each) for n, each in self.tensors.items()})

    def _of_copies(self) -> dict[str, str]:
        """Digests of the tensors that several meshes each hold whole. Only one mesh writes those."""
        boxes = [[name, tensor.box] for name, tensor in self._copies.items()]
        return {"boxes": _digest(boxes), "values": _digest(digests(each.local for each in self._copies.values()))}


def check_shards(first: Summary, reports: Sequence[Mapping[str, Any]]) -> None:
    """On rank 0, with every rank's `report`: refuse boxes that are not the whole of the sharded tensors."""
    if sum(report["elements"] for report in reports) != sum(math.prod(shape) for _, shape, _ in first.sharded.values()):
        raise MismatchError("The ranks' shards do not make up whole tensors. Shard them in the same way on every rank.")
    holders: dict[str, int] = {}
    for rank, report in enumerate(reports):
        if reports[other := holders.setdefault(report["boxes"], rank)]["values"] != report["values"]:
            raise MismatchError(
                f"Ranks {other} and {rank} have different values in sharded tensors of the same names, on separate "
                "meshes. Put those tensors on one mesh, or keep their copies in step."
            )


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
