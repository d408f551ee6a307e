"""Nested tensors and numbers, such as an optimizer's state, in a file of shared memory.

The file holds the length of an outline, the outline as JSON, and then the leaves. Numbers are leaves too, so that the
outline stays the same from step to step and a number can change in place.
"""

import json
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrelay._errors import UsageError
from torchrelay._torch.tensors import aligned, dtype_name
from torchrelay.sync.folder import Folder
from torchrelay.sync.layout import Spec, copy, flat_size, views

Tree = dict[str, Any]

_LENGTH_BYTES = 8
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class Number:
    """What a Python number is read back as: the place where it lies."""

    cell: Tensor


class TreeFile:
    """One such file. The caller's locks keep readers away while it is written."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        self._mapped: _Mapped | None = None

    def write(self, tree: Tree) -> None:
        leaves: list[Tensor] = []
        outline = json.dumps(_outline(tree, leaves, "state")).encode()
        head = len(outline).to_bytes(_LENGTH_BYTES) + outline
        mapped = self._mapped
        if mapped is None or mapped.head != head:
            size = aligned(len(head)) + flat_size(Spec(leaf.dtype, leaf.shape) for leaf in leaves)
            mapped = self._mapped = _Mapped(self._folder.map(self._name, size), head)
        mapped.memory[: len(head)] = head
        copy(mapped.leaves, leaves)

    def read(self) -> Tree:
        """The tree, with its tensors in shared memory. Change those if need be, but never its containers."""
        mapped = self._mapped
        if mapped is None or mapped.memory[: len(mapped.head)] != mapped.head:
            memory = self._folder.map(self._name)
            mapped = self._mapped = _Mapped(memory, memory[: _LENGTH_BYTES + int.from_bytes(memory[:_LENGTH_BYTES])])
        return mapped.tree


class _Mapped:
    """Views of a file, valid whenever it begins with `head`. Files never shrink."""

    def __init__(self, memory: mmap.mmap, head: bytes) -> None:
        outline = json.loads(head[_LENGTH_BYTES:])
        self.memory, self.head = memory, head
        self.leaves = views(memory, _specs(outline), aligned(len(head)))
        self.tree: Tree = _build(outline, iter(self.leaves))


def _outline(value: Any, leaves: list[Tensor], where: str) -> list[Any]:
    if isinstance(value, Tensor):
        leaves.append(value.to_dense() if value.is_sparse else value)
        return ["tensor", dtype_name(value.dtype), value.shape]
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return ["dict", [_outline(item, leaves, f"{where}[{key!r}]") for key, item in value.items()], list(value)]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_outline(item, leaves, where) for item in value]]
    if value is None or isinstance(value, str):
        return ["constant", value]
    for kind, dtype in _NUMBERS.items():
        if isinstance(value, kind):
            leaves.append(torch.tensor(value, dtype=dtype, device="cpu"))
            return ["number", dtype_name(dtype), ()]
    raise UsageError(
        f"The optimizer's {where} is a {type(value).__name__}, which cannot be shared. Use an optimizer whose state is "
        "tensors, numbers, strings, lists and dicts, or use LocalSGD, which shares no state."
    )


def _specs(outline: list[Any]) -> Iterator[Spec]:
    if outline[0] in ("tensor", "number"):
        yield Spec(getattr(torch, outline[1]), tuple(outline[2]))
    elif outline[0] != "constant":
        for item in outline[1]:
            yield from _specs(item)


def _build(outline: list[Any], leaves: Iterator[Tensor]) -> Any:
    match outline:
        case ["tensor", *_]:
            return next(leaves)
        case ["number", *_]:
            return Number(next(leaves))
        case ["dict", items, keys]:
            return {key: _build(item, leaves) for key, item in zip(keys, items, strict=True)}
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(_build(item, leaves) for item in items)
    return outline[1]


def private_copy(value: Any, device: torch.device) -> Any:
    """A part of a tree that was read, out of shared memory and with its numbers as numbers again."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, Number):
        return value.cell.item()
    if isinstance(value, dict):
        return {key: private_copy(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(private_copy(item, device) for item in value)
    return value
