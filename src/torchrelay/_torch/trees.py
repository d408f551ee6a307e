"""Takes nested arguments and outputs apart, and puts them together again."""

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

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private
from torchrelay._torch.tensors import is_plain

SCALARS = (type(None), bool, int, float, complex, str, bytes)
_LEAVES = (*SCALARS, Tensor, torch.Size)

Builder = Callable[[list[Any]], Any]


class TreeSpec(NamedTuple):
    """A container without its leaves. `None` in place of a spec stands for a leaf."""

    build: Builder
    children: list["TreeSpec | None"]


class Leaf(NamedTuple):
    path: str
    value: Any
    rule: Any


class _Placeholder(NamedTuple):
    position: int


class Template(NamedTuple):
    """A value with its tensors taken out."""

    spec: TreeSpec | None
    leaves: list[Any]

    def fill(self, tensors: Sequence[Any]) -> Any:
        return unflatten(self.spec, (tensors[x.position] if type(x) is _Placeholder else x for x in self.leaves))

    def objects(self) -> list[Any]:
        """The leaves that are not tensors."""
        return [leaf for leaf in self.leaves if type(leaf) is not _Placeholder]


def extract(value: Any) -> tuple[Template, list[Tensor]]:
    """Take the tensors out of `value`. One that occurs twice is listed once, so `query is key` stays true."""
    leaves: list[Any] = []
    spec = _strip(value, leaves)
    tensors = {id(leaf): leaf for leaf in leaves if is_plain(leaf)}
    placeholders = {key: _Placeholder(position) for position, key in enumerate(tensors)}
    return Template(spec, [placeholders.get(id(leaf), leaf) for leaf in leaves]), list(tensors.values())


def tensors_in(value: Any) -> list[Tensor]:
    try:
        return extract(value)[1]
    except RecursionError:  # a container that holds itself
        return []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of `value`'s containers, with `function(tensor)` for each tensor."""
    template, tensors = extract(value)
    return template.fill([function(tensor) for tensor in tensors])


def is_loose_list(node: Any) -> bool:
    """A list of words, lengths or boxes: nothing in it says whether it has one entry a sample."""
    if type(node) not in (list, tuple) or not node:
        return False
    template, tensors = extract(node)
    arrays: list[Any] = [*tensors, *(leaf for leaf in template.objects() if isinstance(leaf, np.ndarray))]
    return all(array.ndim == 0 for array in arrays) and any(leaf is not None for leaf in template.leaves)


def _strip(node: Any, leaves: list[Any]) -> TreeSpec | None:
    if (opened := _open(node)) is None:
        leaves.append(node)
        return None
    return TreeSpec(opened[2], [_strip(child, leaves) for child in opened[1]])


def flatten(
    value: Any, rule: Any, path: str, leaves: list[Leaf], *, default: Any, stop: Callable[[Any, Any], bool]
) -> TreeSpec | None:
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
    return TreeSpec(build, children)


def unflatten(spec: TreeSpec | None, leaves: Iterable[Any]) -> Any:
    return _assemble(spec, iter(leaves))


def _assemble(spec: TreeSpec | None, leaves: Iterator[Any]) -> Any:
    if spec is None:
        return next(leaves)
    return spec.build([_assemble(child, leaves) for child in spec.children])


def _open(node: Any) -> tuple[Sequence[Any], Sequence[Any], Builder] | None:
    """The keys and values of a container, and a picklable function that makes its like. `None` for a leaf."""
    kind = type(node)
    if kind is tuple or kind is list:
        return range(len(node)), node, kind
    if isinstance(node, _LEAVES):
        return None
    if kind is not dict and (registered := private.open_pytree_node(node)):
        values, context = registered
        keyed = isinstance(node, Mapping) and len(node) == len(values)
        return list(node) if keyed else range(len(values)), values, partial(private.build_pytree_node, kind, context)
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
