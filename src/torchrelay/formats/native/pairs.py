"""Walks two saved items side by side, for whoever wants to know where they differ."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torchrelay._errors import FormatError
from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Inert, Skipped, Unread, children
from torchrelay.formats.native.checksums import CheckedTensor
from torchrelay.formats.native.schema import Item
from torchrelay.formats.native.values import DEPTH, Compound, Keys, LazyArray, spelled

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()
Pair = tuple[Keys, Any, Any]

_SEQUENCES = (list, tuple, deque)
_PLAIN_DEPTH = 2


def item_pairs(name: str, a: Item | None, b: Item | None) -> Iterator[Pair]:
    """The places in an item's state and details, each with its value on both sides, which may be `ABSENT`."""
    yield from pairs((name,), a.state if a else ABSENT, b.state if b else ABSENT)
    if a and b:
        yield from pairs((name, "details"), a.details, b.details)


def pairs(keys: Keys, a: Any, b: Any, seen: set[tuple[int, int]] | None = None) -> Iterator[Pair]:
    """A sequence of plain values is one place, and so is whatever has no counterpart of its kind."""
    seen = set() if seen is None else seen
    if isinstance(a, Compound) and isinstance(b, Compound):
        a, b = a.parts, b.parts
    if isinstance(a, Inert) and isinstance(b, Inert):
        is_like = a.class_name == b.class_name
    else:
        is_like = any(isinstance(a, kind) and isinstance(b, kind) for kind in (dict, _SEQUENCES))
    if not is_like or (_is_plain(a, _PLAIN_DEPTH) and _is_plain(b, _PLAIN_DEPTH)):
        yield keys, a, b
    elif len(keys) > 2 * DEPTH:
        raise FormatError(f"{spelled(keys[:4])} is nested too deeply to be compared. Compare another key.")
    elif (id(a), id(b)) not in seen:  # A pickle may hold itself.
        seen.add((id(a), id(b)))
        left, right = (dict(enumerate(each) if isinstance(each, deque) else children(each)) for each in (a, b))
        for key in left | right:
            yield from pairs((*keys, key), left.get(key, ABSENT), right.get(key, ABSENT), seen)


def _is_plain(node: Any, depth: int) -> bool:
    if isinstance(node, _SEQUENCES):
        return depth > 0 and all(_is_plain(each, depth - 1) for each in node)
    return not isinstance(node, dict | Inert | LazyTensor | Unread | Skipped)


def is_same(a: Any, b: Any) -> bool | None:
    """Whether the values at one place are equal, or None for tensors of which only the data can tell."""
    if isinstance(a, LazyTensor) and isinstance(b, LazyTensor):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        left, right = _checksums(a), _checksums(b)
        return left == right if left and left.keys() == right.keys() else True if not a.numel else None
    if type(a) is not type(b) or isinstance(a, Inert):
        return False
    return bool(a == b) or repr(a) == repr(b)  # NaN equals NaN here.


def _checksums(tensor: LazyTensor) -> dict[Any, int]:
    """Of each box in which a tensor of ours is stored."""
    tiles = tensor.tiles if isinstance(tensor, TiledTensor) else [((0,) * len(tensor.shape), tensor)]
    return {
        (corner, tile.shape): tile.storage.checksum.expected
        for corner, tile in tiles
        if isinstance(tile, CheckedTensor | LazyArray) and tile.storage.checksum and tile.storage.size == tile.nbytes
    }
