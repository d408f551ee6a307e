"""Accounts for a source's bytes, part by part."""

import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import (
    Contents,
    Inert,
    Skipped,
    Unread,
    children,
    descendants,
    dotted,
    is_container,
    key_text,
)
from torchrelay.weights.select.choose import Weights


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

    def divide(self, entries: Iterable[tuple[str, Any]], depth: int) -> tuple[Part, ...]:
        """Parts for `entries`, and for what is inside them, to `depth` levels. Dotted names are levels too."""
        entries = list(entries)
        # What all the names share, such as a wrapper, is no level.
        shared = os.path.commonprefix([name for name, _ in entries]).rfind(".") + 1  # noqa: RUF071 (not paths)
        groups: dict[str, list[tuple[str, Any]]] = {}
        for name, node in entries:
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
        for key, child in children(node):
            if isinstance(node, Inert) and key in ("_parameters", "_buffers", "_modules"):
                yield from ((key_text(name), value) for name, value in children(child))
            else:
                yield key_text(key), child


def stored_size(tensor: LazyTensor) -> int:
    """A broadcast view has more elements than it stores."""
    return min(tensor.nbytes, sum(storage.size for storage in tensor.storages))


def left_out(contents: Contents, weights: Weights) -> list[Part]:
    """Everything in a source that is not among `weights`, the largest first."""
    ledger = Ledger(weights.tensors.values())
    kept = {tensor.identity for tensor in weights.tensors.values()}
    chosen = {part.key: part for part in weights.parts}
    above = {key[:end] for key in chosen for end in range(len(key)) if key[end] == "." or not end}
    parts, pending, seen = [], [("", contents.tree)], set()
    while pending:
        key, node = pending.pop()
        if key in chosen:
            part = chosen[key]
            unused = [(name, t) for name, t in part.state.items() if getattr(t, "identity", None) not in kept]
            inside = [*unused, *part.extras.items()]
        elif key in above and id(node) not in seen:
            inside = [(key_text(name), child) for name, child in children(node)]
        else:
            continue
        seen.add(id(node))
        for name, child in inside:
            path = dotted(key, name)
            if name and (path in chosen or path in above):
                pending.append((path, child))
            else:
                parts.append(ledger.measure(path, child))
    return sorted([*parts, *other_files(contents)], key=lambda part: -part.size)


def other_files(contents: Contents) -> list[Part]:
    """The files that lie in a checkpoint's folder and were not read."""
    return [Part(path.name + "/" * path.is_dir(), _size_on_disk(path)) for path in contents.others]


def source_size(contents: Contents) -> int:
    return sum(file.size for file in contents.files) + sum(part.size for part in other_files(contents))


def _size_on_disk(path: Path) -> int:
    try:
        return sum(each.stat().st_size for each in (path.iterdir() if path.is_dir() else [path]) if each.is_file())
    except OSError:
        return 0
