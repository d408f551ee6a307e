"""A reader's tree, with its lazy tensors and stand-ins, as the values that were saved."""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrelay.checkpoint import memory
from torchrelay.formats.core import limits
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Inert
from torchrelay.formats.native.values import DEPTH, Device, LazyArray, Size

_COLLECTIONS = (list, tuple, set, frozenset, deque)
_Leaf = int | float | complex | str | bytes | bytearray | range | Path | np.generic | LazyTensor | DType | None


def is_plain(tree: Any) -> bool:
    """Whether `rebuild` can take a tree: it needs none of its author's classes, and it comes to an end."""
    endless = (math.inf, math.inf)
    known: dict[int, tuple[float, float]] = {}

    def measure(node: Any, depth: int) -> tuple[float, float]:
        """Its entries, a shared container's counting each time that it occurs, and its height."""
        node = _counts(node) or node
        if isinstance(node, _Leaf) or (isinstance(node, (dict, *_COLLECTIONS)) and not node):
            return 1, 0
        if not isinstance(node, (dict, *_COLLECTIONS)) or depth > DEPTH:
            return endless
        if id(node) not in known:
            known[id(node)] = endless  # which is what a container inside itself finds
            inside = (*node, *node.values()) if isinstance(node, dict) else node
            counts, heights = zip(*[measure(child, depth + 1) for child in inside], strict=True)
            known[id(node)] = 1 + sum(counts), 1 + max(heights)
        return known[id(node)]

    count, height = measure(tree, 0)
    return count <= limits.HEADER_BYTES and height <= DEPTH + 1


def rebuild(saved: Any, like: Any, new_tensor: Callable[[LazyTensor, torch.device | None], Tensor]) -> Any:
    """A tensor is made for the device of the one at its place in `like`, if there is one."""
    if isinstance(saved, LazyArray):
        return saved.array()
    if isinstance(saved, LazyTensor):
        return new_tensor(saved, like.device if isinstance(like, Tensor) else None)
    if isinstance(saved, Size):
        return torch.Size(saved)
    if isinstance(saved, Device):
        return torch.device(saved)
    if isinstance(saved, DType):
        return memory.torch_dtype(saved)
    if counts := _counts(saved):
        return Counter(rebuild(counts, None, new_tensor))
    if isinstance(saved, dict):
        others = like if isinstance(like, Mapping) else {}
        pairs = {rebuild(k, None, new_tensor): rebuild(v, others.get(k), new_tensor) for k, v in saved.items()}
        if isinstance(saved, defaultdict):
            return defaultdict(saved.default_factory, pairs)
        # Any other kind of dict is a reader's stand-in for an OrderedDict.
        return type(saved)(pairs) if type(saved) in (dict, Counter) else OrderedDict(pairs)
    if isinstance(saved, _COLLECTIONS):
        others = dict(enumerate(like)) if isinstance(like, list | tuple | deque) else {}
        items = [rebuild(item, others.get(index), new_tensor) for index, item in enumerate(saved)]
        return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
    return saved


def _counts(node: Any) -> dict[Any, Any] | None:
    """The contents of a pickled Counter, which is how MultiStepLR keeps its milestones."""
    match node:
        case Inert(class_name="collections.Counter", args=[dict(counts)]):
            return counts
    return None
