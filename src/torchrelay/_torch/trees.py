"""Takes nested arguments and outputs apart, and puts them together again. The only user of torch's pytree."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from torchrelay._errors import TorchrelayError

SCALARS = (type(None), bool, int, float, complex, str, bytes)
_LEAVES = (*SCALARS, Tensor, torch.Size)

Builder = Callable[[list[Any]], Any]


class Skeleton(NamedTuple):
    """A container without its leaves. `None` in place of a skeleton stands for a leaf."""

    build: Builder
    children: list["Skeleton | None"]


class Leaf(NamedTuple):
    path: str
    value: Any
    rule: Any


class _Slot(NamedTuple):
    position: int


class Hollow(NamedTuple):
    """A value with its tensors taken out."""

    skeleton: Skeleton | None
    leaves: list[Any]

    def fill(self, tensors: Sequence[Any]) -> Any:
        return unflatten(self.skeleton, (tensors[x.position] if type(x) is _Slot else x for x in self.leaves))

    def objects(self) -> list[Any]:
        """The leaves that are not tensors."""
        return [leaf for leaf in self.leaves if type(leaf) is not _Slot]


def is_plain_tensor(value: Any) -> bool:
    """Whether `value` is a tensor that its numbers describe fully, unlike a DTensor or a quantised one."""
    return (
        isinstance(value, Tensor)
        and (value.layout is torch.strided or value.layout is torch.sparse_coo)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (value.is_nested or value.is_quantized or value.is_meta)
    )


def extract(value: Any) -> tuple[Hollow, list[Tensor]]:
    """Take the tensors out of `value`. One that occurs twice is listed once, so `query is key` stays true."""
    leaves: list[Any] = []
    skeleton = _strip(value, leaves)
    tensors = {id(leaf): leaf for leaf in leaves if is_plain_tensor(leaf)}
    slots = {key: _Slot(position) for position, key in enumerate(tensors)}
    return Hollow(skeleton, [slots.get(id(leaf), leaf) for leaf in leaves]), list(tensors.values())


def is_loose_list(node: Any) -> bool:
    """A list of words, lengths or boxes: nothing in it says whether it has one entry a sample."""
    if type(node) not in (list, tuple) or not node:
        return False
    hollow, tensors = extract(node)
    arrays: list[Any] = [*tensors, *(leaf for leaf in hollow.objects() if isinstance(leaf, np.ndarray))]
    return all(array.ndim == 0 for array in arrays) and any(leaf is not None for leaf in hollow.leaves)


def _strip(node: Any, leaves: list[Any]) -> Skeleton | None:
    if (opened := _open(node)) is None:
        leaves.append(node)
        return None
    return Skeleton(opened[2], [_strip(child, leaves) for child in opened[1]])


def flatten(
    value: Any, rule: Any, path: str, leaves: list[Leaf], *, default: Any, stop: Callable[[Any, Any], bool]
) -> Skeleton | None:
    """Append the leaves of `value` to `leaves`, each with its rule. `stop(node, rule)` makes a container a leaf.

    A rule that is a dict, tuple or list is nested like the value; any other covers all that lies under it.
    """
    nested = isinstance(rule, Mapping | tuple | list)
    opened = None if isinstance(value, PackedSequence) or (not nested and stop(value, rule)) else _open(value)
    if opened is None:
        if nested and value is not None:
            raise TorchrelayError(
                f"{path} is a single {type(value).__name__}, but its rule is nested: {rule!r}. Give it one rule. "
                "For an output that differs between training and evaluation, pass a function as `combine`."
            )
        leaves.append(Leaf(path, value, default if nested else rule))
        return None
    keys, values, build = opened
    if isinstance(rule, Mapping):
        rules = [rule.get(key, default) for key in keys]
    elif not nested:
        rules = [rule] * len(values)
    elif len(rule) == len(values):
        rules = list(rule)
    else:
        raise TorchrelayError(f"{path} has {len(values)} entries, but its rule has {len(rule)}: {rule!r}.")
    children = [
        flatten(child, child_rule, f"{path}[{key!r}]", leaves, default=default, stop=stop)
        for key, child, child_rule in zip(keys, values, rules, strict=True)
    ]
    return Skeleton(build, children)


def unflatten(skeleton: Skeleton | None, leaves: Iterable[Any]) -> Any:
    return _assemble(skeleton, iter(leaves))


def _assemble(skeleton: Skeleton | None, leaves: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(leaves)
    return skeleton.build([_assemble(child, leaves) for child in skeleton.children])


def _open(node: Any) -> tuple[Sequence[Any], Sequence[Any], Builder] | None:
    """The keys and values of a container, and a picklable function that makes its like. `None` for a leaf."""
    kind = type(node)
    if kind is tuple or kind is list:
        return range(len(node)), node, kind
    if isinstance(node, _LEAVES):
        return None
    if kind is not dict and kind in pytree.SUPPORTED_NODES:
        values, context = pytree.SUPPORTED_NODES[kind].flatten_fn(node)
        keyed = isinstance(node, Mapping) and len(node) == len(values)
        return list(node) if keyed else range(len(values)), values, partial(_registered, kind, context)
    if isinstance(node, Mapping):
        keys = list(node)
        template: Any = kind
        if isinstance(node, UserDict):  # A tokenizer's output has attributes beside its items.
            template = copy.copy(node)
            template.data = {}
        return keys, [node[key] for key in keys], partial(_mapping, template, keys)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return node._fields, node, partial(_named_tuple, kind)
    if dataclasses.is_dataclass(kind) or kind is SimpleNamespace:
        keys = list(vars(node)) if hasattr(node, "__dict__") else [field.name for field in dataclasses.fields(node)]
        return keys, [getattr(node, key) for key in keys], partial(_record, kind, keys)
    return None


def _registered(kind: type, context: Any, values: list[Any]) -> Any:
    return pytree.SUPPORTED_NODES[kind].unflatten_fn(values, context)


def _mapping(template: Any, keys: list[Any], values: list[Any]) -> Any:
    items = dict(zip(keys, values, strict=True))
    if isinstance(template, UserDict):
        mapping = copy.copy(template)
        mapping.data = items
        return mapping
    try:
        return template(items)
    except TypeError:
        return items


def _named_tuple(kind: Any, values: list[Any]) -> Any:
    return kind._make(values)


def _record(kind: Any, keys: list[str], values: list[Any]) -> Any:
    record = kind.__new__(kind)  # Not __init__: what __post_init__ derived is among the values already.
    for key, value in zip(keys, values, strict=True):
        object.__setattr__(record, key, value)
    return record
