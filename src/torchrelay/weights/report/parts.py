"""Accounts for a source's bytes, part by part."""

import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import (
    Contents,
    Skipped,
    Unread,
    children,
    descendants,
    dotted,
    entries,
    is_container,
    key_text,
    named_leaves,
)
from torchrelay.weights.select.readiness import unknown_tensors
from torchrelay.weights.select.weights import Weights


@dataclass(frozen=True)
class Part:
    """A named part of a source. What two parts share counts in the first."""

    name: str
    size: int  # bytes
    tensors: int = 0
    parts: tuple["Part", ...] = ()  # the largest first


class Ledger:
    """Measures nodes of one tree, and counts each tensor and each container once."""

    def __init__(self, counted: Iterable[LazyTensor] = ()) -> None:
        self._tensors: set[Hashable] = {tensor.identity for tensor in counted}
        self._containers: set[int] = set()

    def measure(self, name: str, node: Any) -> Part:
        size = count = 0
        for leaf in descendants(node, self._containers):
            if isinstance(leaf, LazyTensor) and (identity := leaf.identity) not in self._tensors:
                self._tensors.add(identity)
                size, count = size + stored_size(leaf), count + 1
            elif isinstance(leaf, Skipped | Unread) and leaf not in self._tensors:
                self._tensors.add(leaf)
                size, count = size + leaf.size, count + isinstance(leaf, Unread)
            elif isinstance(leaf, str | bytes):
                size += len(leaf)
        return Part(name, size, count)

    def divide(self, named: Iterable[tuple[str, Any]], depth: int) -> tuple[Part, ...]:
        """Parts for `named`, and for what is inside them, to `depth` levels. Dotted names are levels too."""
        named = list(named)
        # What all the names share, such as a wrapper, is no level.
        shared = os.path.commonprefix([name for name, _ in named]).rfind(".") + 1  # noqa: RUF071 (not paths)
        groups: dict[str, list[tuple[str, Any]]] = {}
        for name, node in named:
            first, _, rest = name[shared:].partition(".")
            groups.setdefault(name[:shared] + first, []).append((rest, node))
        parts = []
        for name, group in groups.items():
            if len(group) == 1 and (group[0][0] or not is_container(group[0][1])):
                parts.append(self.measure(dotted(name, group[0][0]), group[0][1]))
                continue
            if depth == 1:
                inside = tuple(self.measure(name, node) for _, node in group)
            else:
                inside = self.divide(self.entries(group[0][1]) if len(group) == 1 else group, depth - 1)
            size, count = sum(part.size for part in inside), sum(part.tensors for part in inside)
            parts.append(Part(name, size, count, () if depth == 1 else inside))
        return tuple(sorted(parts, key=lambda part: -part.size))

    def entries(self, node: Any) -> Iterator[tuple[str, Any]]:
        """What is directly inside `node`, unless it has been counted. A pickled module shows as its state_dict does."""
        if id(node) in self._containers:
            return
        self._containers.add(id(node))
        yield from entries(node)


def stored_size(tensor: LazyTensor) -> int:
    """A broadcast view has more elements than it stores."""
    return min(tensor.nbytes, sum(storage.size for storage in tensor.storages))


def left_out(contents: Contents, weights: Weights) -> dict[str, int]:
    """The sizes of everything in a source's tree that is not among `weights`, by dotted key."""
    ledger = Ledger(weights.tensors.values())
    kept = {tensor.identity for tensor in weights.tensors.values()}
    chosen = {part.key: part for part in weights.parts}
    above = {key[:end] for key in chosen for end in range(len(key)) if key[end] == "." or not end}
    sizes: dict[str, int] = {}
    pending, seen = [("", contents.tree)], set()
    while pending:
        key, node = pending.pop()
        if key in above and id(node) not in seen:
            inside = [(key_text(name), child) for name, child in children(node)]
        elif key in chosen:
            part = chosen[key]
            # A pickled module also holds tensors that are in no state_dict, such as buffers that are not persistent.
            inside = [*part.state.items(), *part.extras.items(), *named_leaves([("", part.module)])]
        else:
            continue
        seen.add(id(node))
        for name, child in inside:
            path = dotted(key, name)
            if name and is_container(child) and (path in chosen or path in above):
                pending.append((path, child))
            elif getattr(child, "identity", None) not in kept:
                sizes[path] = sizes.get(path, 0) + ledger.measure(path, child).size
    if contents.is_torch7:
        sizes |= {name: ledger.measure(name, tensor).size for name, tensor in unknown_tensors(weights).items()}
        from torchrelay.weights import lua_nn

        for name, node in lua_nn.data(contents).items():
            if size := ledger.measure(name, node).size:
                sizes[name] = size
        if rest := sum(ledger.measure(name, leaf).size for name, leaf in named_leaves([("", contents.tree)])):
            sizes["(gradients and scratch)"] = rest
    return sizes
