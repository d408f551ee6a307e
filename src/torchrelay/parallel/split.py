"""Cuts a call's arguments into one shard for each replica, by the `split` rules."""

import gc
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._torch import trees
from torchrelay._torch.tensors import is_plain
from torchrelay._torch.trees import Leaf, Template, TreeSpec

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Shard(NamedTuple):
    """One replica's `(args, kwargs)`."""

    rows: int
    arguments: Template
    tensors: list[Tensor]


def row_range(rows: int, rank: int, size: int) -> tuple[int, int]:
    """Where a replica's rows start and stop. The first replicas take the remainder, so any idle ones come last."""
    each, extra = divmod(rows, size)
    start = rank * each + min(rank, extra)
    return start, start + each + (rank < extra)


class Batch:
    """A nested value, taken apart into leaves that each know how they are cut."""

    def __init__(self, spec: TreeSpec | None, leaves: list[Leaf]) -> None:
        self._spec = spec
        self._leaves = leaves
        self._sizes = [_size(leaf) for leaf in leaves]
        self.rows = self._agreed_rows()
        for leaf, size in zip(leaves, self._sizes, strict=True):
            if size is None:
                _check_whole(leaf, self.rows)
            elif isinstance(leaf.value, list | tuple):
                _check_whole(leaf._replace(rule=None), self.rows)

    def cut(self, start: int, stop: int) -> Any:
        pieces: dict[tuple[int, Any], Any] = {}
        for leaf, size in zip(self._leaves, self._sizes, strict=True):
            if (id(leaf.value), leaf.rule) not in pieces:
                whole = size is None or (start, stop) == (0, size)
                pieces[id(leaf.value), leaf.rule] = leaf.value if whole else _cut(leaf, start, stop)
        return trees.unflatten(self._spec, (pieces[id(leaf.value), leaf.rule] for leaf in self._leaves))

    def shards(self, count: int) -> list[Shard | None]:
        """`None` marks a replica with no rows, which does not run `forward`. The first one always runs."""
        ranges = [row_range(self.rows, rank, count) for rank in range(count)]
        return [
            Shard(stop - start, *trees.extract(self.cut(start, stop))) if stop > start or rank == 0 else None
            for rank, (start, stop) in enumerate(ranges)
        ]

    def _agreed_rows(self) -> int:
        sized = [(leaf, size) for leaf, size in zip(self._leaves, self._sizes, strict=True) if size is not None]
        if not sized:
            raise TorchrelayError(
                "No argument has a batch dimension to split. Pass a tensor, declare a list with one entry a sample "
                "as split={'name': 'items'}, or make this call inside `with torchrelay.local(module):`."
            )
        first, rows = sized[0]
        for leaf, size in sized:
            if size != rows:
                raise TorchrelayError(
                    f"{first.path} has {rows} rows, but {leaf.path} has {size}. Name the batch dimension of each in "
                    f"`split`, or send one whole: split={{{_argument(leaf)!r}: None}}."
                )
        return rows


class Splitter:
    """The `split` rules of one `forward`."""

    def __init__(self, forward: Callable[..., Any], rules: Any) -> None:
        _check_rules(rules)
        self._rules = rules
        parameters = inspect.signature(forward).parameters
        self._positional = [name for name, p in parameters.items() if p.kind in _POSITIONAL]
        self._rest = next((name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL), "args")
        if isinstance(rules, tuple | list):
            raise UsageError(f"split={rules!r} is a sequence. Use a dict by the names of forward's arguments.")
        if isinstance(rules, Mapping) and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            for name in rules:
                if name not in parameters:
                    raise UsageError(f"split names {name!r}, but forward's arguments are {', '.join(parameters)}.")

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        leaves: list[Leaf] = []

        def argument(name: str, value: Any, *, starred: bool = False) -> TreeSpec | None:
            rule = self._rules.get(name, 0) if isinstance(self._rules, Mapping) else self._rules
            if starred and not isinstance(rule, Mapping | tuple | list):
                rule = [rule] * len(value)
            return trees.flatten(value, rule, name, leaves, default=0, stop=_stop)

        positional = [argument(name, value) for name, value in zip(self._positional, args, strict=False)]
        if len(args) > len(positional):
            rest = argument(self._rest, args[len(positional) :], starred=True)
            positional += rest.children if rest else []
        keywords = [argument(name, value) for name, value in kwargs.items()]
        by_name = TreeSpec(lambda values: dict(zip(kwargs, values, strict=True)), keywords)
        return Batch(TreeSpec(tuple, [TreeSpec(tuple, positional), by_name]), leaves)


def collated(value: Any) -> Batch:
    """A data loader's batch, in which a sequence of plain values has one entry a sample."""
    leaves: list[Leaf] = []
    spec = trees.flatten(value, 0, "batch", leaves, default=0, stop=_stop)
    return Batch(spec, [leaf._replace(rule="items") if trees.is_loose_list(leaf.value) else leaf for leaf in leaves])


def emptied(value: Any) -> Any:
    """A data loader's batch without any of its rows."""
    leaves: list[Leaf] = []
    spec = trees.flatten(value, 0, "batch", leaves, default=0, stop=_stop)
    has_rows = [trees.is_loose_list(leaf.value) or getattr(leaf.value, "ndim", 0) > 0 for leaf in leaves]
    return trees.unflatten(spec, (x.value[:0] if cut else x.value for x, cut in zip(leaves, has_rows, strict=True)))


def _check_rules(rule: Any) -> None:
    if isinstance(rule, Mapping | tuple | list):
        for inner in rule.values() if isinstance(rule, Mapping) else rule:
            _check_rules(inner)
    elif not (rule is None or type(rule) is int or (isinstance(rule, str) and rule == "items")):
        raise UsageError(f"{rule!r} is not a split rule. Use a dimension, None, 'items', or a dict of those.")


def _stop(node: Any, rule: Any) -> bool:
    return (rule == "items" and isinstance(node, list | tuple)) or trees.is_loose_list(node)


def _size(leaf: Leaf) -> int | None:
    """How many rows the leaf has, or `None` if it goes whole to every replica."""
    path, value, rule = leaf
    if rule is None:
        return None
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if rule == "items" and isinstance(value, list | tuple):
        return len(value)
    if not (is_plain(value) or isinstance(value, np.ndarray)) or value.ndim == 0:
        return None
    dim = 0 if rule == "items" else rule
    if not -value.ndim <= dim < value.ndim:
        raise TorchrelayError(
            f"{path} has shape {tuple(value.shape)}, so it cannot be split on dimension {dim}. "
            f"Give it a rule of its own, such as split={{{_argument(leaf)!r}: 0}}."
        )
    return value.shape[dim]


def _cut(leaf: Leaf, start: int, stop: int) -> Any:
    _, value, rule = leaf
    if isinstance(value, PackedSequence):
        if start == stop:
            return value.data[:0]
        padded, lengths = pad_packed_sequence(value)
        ordered = value.sorted_indices is None
        return pack_padded_sequence(padded[:, start:stop], lengths[start:stop], enforce_sorted=ordered)
    if isinstance(value, list | tuple):
        return value[start:stop]
    dim = 0 if rule == "items" else rule % value.ndim
    if isinstance(value, Tensor) and value.is_sparse:
        return value.index_select(dim, torch.arange(start, stop, device=value.device))
    return value[(slice(None),) * dim + (slice(start, stop),)]


def _check_whole(leaf: Leaf, rows: int) -> None:
    """Refuse what would go whole to every replica although it may hold the batch, or would lose its gradient."""
    path, value, rule = leaf
    if isinstance(value, (*trees.SCALARS, numbers.Number)) or is_plain(value):
        return
    name = _argument(leaf)
    if isinstance(value, PackedSequence):
        return
    if type(value) in (list, tuple):
        if rule is not None and rows > 1 and _has_length(value, rows):
            raise TorchrelayError(
                f"{path} is or holds a list as long as the batch ({rows}), so it may or may not have one for each "
                f"sample. Say which: split={{{name!r}: 'items'}} cuts it, and split={{{name!r}: None}} sends it whole."
            )
        for inner in trees.extract(value)[0].objects():
            _check_whole(Leaf(path, inner, rule), rows)
        return
    for tensor in _tensors_inside(value):
        if rule is not None:
            raise TorchrelayError(
                f"{path} is a {type(value).__name__} that holds tensors, and cannot be taken apart. Pass the tensors "
                f"themselves, send it whole with split={{{name!r}: None}}, or make this call (text generation, say) "
                "inside `with torchrelay.local(module):`."
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise TorchrelayError(
                f"{path} is a {type(value).__name__} that holds a tensor needing a gradient, which the replicas could "
                "not return. Pass the tensor as an argument, or make the object a child of the module."
            )


def _has_length(value: Any, length: int) -> bool:
    """Also inside it: `default_collate` turns each sample's pair of words into a pair of lists."""
    return type(value) in (list, tuple) and (len(value) == length or any(_has_length(item, length) for item in value))


def _tensors_inside(value: Any) -> Iterator[Tensor]:
    seen, pending = {id(value)}, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            yield item
        elif not isinstance(item, type | ModuleType):
            inner = item.__closure__ or () if isinstance(item, FunctionType) else gc.get_referents(item)
            fresh = {id(child): child for child in inner if id(child) not in seen}
            seen.update(fresh)
            pending += fresh.values()


def _argument(leaf: Leaf) -> str:
    return leaf.path.partition("[")[0]
