"""A reader's tree, with its lazy tensors and stand-ins, as the values that were saved."""

import contextlib
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrelay._torch.tensors import bytes_of
from torchrelay.checkpoint import compounds, memory, objects
from torchrelay.formats.core import limits
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Inert
from torchrelay.formats.native.values import DEPTH, Compound, Constant, Device, Instance, LazyArray, Size

_COLLECTIONS = (list, tuple, set, frozenset, deque)
_FACTORIES: dict[str, Any] = {
    f"{module}.{kind.__name__}": kind
    for module in ("builtins", "__builtin__")
    for kind in (int, float, list, set, dict)
} | {"__builtin__.long": int}
_Leaf = int | float | complex | str | bytes | bytearray | range | Path | np.generic | LazyTensor | DType | None


def is_plain(tree: Any) -> bool:
    """Whether a `Rebuilder` can take a tree: it needs none of its author's classes, and it comes to an end."""
    endless = (math.inf, math.inf)
    known: dict[int, tuple[float, float]] = {}

    def measure(node: Any, depth: int) -> tuple[float, float]:
        """Its entries, a shared container's counting each time that it occurs, and its height."""
        key = id(node)
        node = _builtin(node)
        if isinstance(node, Instance | Compound):  # Only our own files have these, and their reader bounds the depth.
            return 1, 0
        if isinstance(node, _Leaf) or (isinstance(node, (dict, *_COLLECTIONS)) and not node):
            return 1, 0
        if not isinstance(node, (dict, *_COLLECTIONS)) or depth > DEPTH:
            return endless
        if key not in known:
            known[key] = endless  # which is what a container inside itself finds
            inside = (*node, *node.values()) if isinstance(node, dict) else node
            counts, heights = zip(*[measure(child, depth + 1) for child in inside], strict=True)
            known[key] = 1 + sum(counts), 1 + max(heights)
        return known[key]

    count, height = measure(tree, 0)
    return count <= limits.HEADER_BYTES and height <= DEPTH + 1


class Rebuilder(NamedTuple):
    """Makes the live values for one target, the `owner`. With none, the user's objects become plain data."""

    new_tensor: Callable[[LazyTensor, Tensor | None], Tensor]  # is also given the live tensor at that place
    owner: object
    absent: list[str]  # gets the classes that the owner's state had, and that are not at hand

    def rebuild(self, saved: Any, like: Any) -> Any:
        """`like` is the owner's present value at the place of `saved`, if it has one."""
        saved = _builtin(saved)
        if isinstance(saved, LazyArray):
            return saved.array()
        if isinstance(saved, LazyTensor):
            return self.new_tensor(saved, like if isinstance(like, Tensor) else None)
        if isinstance(saved, Instance | Compound):
            return self._object(saved, like)
        if isinstance(saved, Size):
            return torch.Size(saved)
        if isinstance(saved, Device):
            return torch.device(saved)
        if isinstance(saved, Constant):
            return getattr(torch, saved)
        if isinstance(saved, DType):
            return memory.torch_dtype(saved)
        if isinstance(saved, dict):
            others = like if isinstance(like, Mapping) else {}
            keys = [self.rebuild(key, next(iter(others), None) if isinstance(key, Instance) else None) for key in saved]
            pairs = {key: self.rebuild(value, others.get(key)) for key, value in zip(keys, saved.values(), strict=True)}
            if isinstance(saved, defaultdict):
                return defaultdict(saved.default_factory, pairs)
            # Any other kind of dict is a reader's stand-in for an OrderedDict.
            return type(saved)(pairs) if type(saved) in (dict, Counter) else OrderedDict(pairs)
        if isinstance(saved, _COLLECTIONS):
            others = dict(enumerate(like)) if isinstance(like, list | tuple | deque) else {}
            items = [self.rebuild(item, others.get(index)) for index, item in enumerate(saved)]
            return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
        return saved

    def _object(self, saved: Instance | Compound, like: Any) -> Any:
        if isinstance(saved, Instance):
            plain = self.rebuild(saved.state, objects.plain_form(like))
        else:  # Its parts are read now, since making it looks at their values.
            device = like.device if isinstance(like, Tensor) else torch.device("cpu")
            plain = self._replace(new_tensor=lambda part, _: _read(part).to(device)).rebuild(saved.parts, None)
        try:
            if isinstance(saved, Compound):
                return compounds.put_together(saved.form, plain, like, self.owner)
            return plain if self.owner is None else objects.revived(saved.class_name, plain, like, self.owner)
        except (LookupError, TypeError, ValueError, RuntimeError, AttributeError):
            self.absent.append(saved.class_name if isinstance(saved, Instance) else plain.get("class", saved.kind))
            return plain


def _read(saved: LazyTensor) -> Tensor:
    tensor = torch.empty(saved.shape, dtype=memory.torch_dtype(saved.dtype), device="cpu")
    saved.read_into(bytes_of(tensor))
    return tensor


def _builtin(node: Any) -> Any:
    """The value that a pickle's stand-in stands for, if our own files can hold its type. Its contents stay lazy."""
    if not isinstance(node, Inert) or isinstance(node, Instance):
        return node
    module, _, name = node.class_name.replace("__builtin__", "builtins").rpartition(".")
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Wrong arguments leave it a stand-in.
        match module.partition(".")[0], name, node.args:
            case "collections", "Counter", [dict(counts)]:
                return Counter(counts)
            case "collections", "defaultdict", []:
                return defaultdict(None, node.entries)
            case "collections", "defaultdict", [factory] if getattr(factory, "name", None) in _FACTORIES:
                return defaultdict(_FACTORIES[factory.name], node.entries)
            case "collections", "deque", [] | [[]] | [[], int()]:
                return deque(node.entries.values(), *node.args[1:])
            case "pathlib", "PosixPath" | "WindowsPath" | "Path", parts:
                return Path((PureWindowsPath if name == "WindowsPath" else Path)(*parts).as_posix())
            case "torch", "device", [str(), *_]:
                return Device(torch.device(*node.args))
            case "builtins", "complex", [float(real), float(imaginary)]:
                return complex(real, imaginary)
            case "builtins", "range" | "xrange", [int(start), int(stop), int(step)]:
                return range(start, stop, step)
            case "builtins", "bytearray", [] | [bytes()]:
                return bytearray(*node.args)
    return node
