"""Cuts a call's arguments into shards, by the `split` rules."""

import copy
import gc
import inspect
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_packed_sequence, unpack_sequence

from torchrelay._errors import UsageError
from torchrelay._torch import trees
from torchrelay._torch.tensors import is_plain
from torchrelay._torch.trees import Leaf, Template, TreeSpec
from torchrelay.parallel.context import CannotCut

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class ShardInput(NamedTuple):
    """One shard's `(args, kwargs)`, with the tensors taken out."""

    position: int  # among the shards
    rows: int
    arguments: Template
    tensors: list[Tensor]


class Batch:
    """A nested value, taken apart into leaves that each know how they are cut."""

    def __init__(self, spec: TreeSpec | None, leaves: list[Leaf]) -> None:
        self._spec = spec
        self.leaves = leaves
        self._sizes = [_size(leaf) for leaf in leaves]
        for leaf in leaves:
            if isinstance(leaf.value, Tensor):
                _check_whole(leaf, 0)
        self.rows = self._agreed_rows()
        for leaf, size in zip(leaves, self._sizes, strict=True):
            if size is None:
                _check_whole(leaf, self.rows)
            elif isinstance(leaf.value, list | tuple):
                _check_whole(leaf._replace(rule=None), self.rows)

    def cut(self, sizes: Sequence[int]) -> list[Any]:
        """The value for each of several runs of rows, which follow each other and add up to the batch."""
        pieces: dict[tuple[int, Any], Sequence[Any]] = {}
        for leaf, size in zip(self.leaves, self._sizes, strict=True):
            if (key := (id(leaf.value), leaf.rule)) not in pieces:
                pieces[key] = [leaf.value] * len(sizes) if size is None or len(sizes) == 1 else _cut(leaf, sizes)
        columns = [pieces[id(leaf.value), leaf.rule] for leaf in self.leaves]
        return [trees.unflatten(self._spec, (column[i] for column in columns)) for i in range(len(sizes))]

    def shards(self, sizes: Sequence[int], positions: Sequence[int] | None = None) -> list[ShardInput]:
        parts = zip(positions or range(len(sizes)), sizes, self.cut(sizes), strict=True)
        return [ShardInput(position, rows, *trees.extract(value)) for position, rows, value in parts]

    def value(self) -> Any:
        return trees.unflatten(self._spec, (leaf.value for leaf in self.leaves))

    def take(self, rows: Sequence[int]) -> "Batch":
        """A batch of some of the rows."""
        return self.extended([], rows)

    def extended(self, others: Sequence["Batch"], order: Sequence[int]) -> "Batch":
        """A batch of these rows and those of `others`, which were cut by the same rules, taken in `order`."""
        values: dict[tuple[int, Any], Any] = {}
        for size, leaf, *theirs in zip(self._sizes, self.leaves, *(other.leaves for other in others), strict=True):
            if (key := (id(leaf.value), leaf.rule)) not in values:
                parts = [each.value for each in (leaf, *theirs)]
                values[key] = leaf.value if size is None else _join(leaf, parts, order)
        return self._holding([values[id(leaf.value), leaf.rule] for leaf in self.leaves], len(order))

    def packed(self) -> ShardInput:
        """The batch with its rules, in the form in which a shard travels."""
        empty = self._holding([None] * len(self.leaves), self.rows)
        return ShardInput(0, self.rows, *trees.extract((empty, [leaf.value for leaf in self.leaves])))

    @staticmethod
    def unpacked(packed: ShardInput) -> "Batch":
        empty, values = packed.arguments.fill(packed.tensors)
        return empty._holding(values, packed.rows)

    def without_subclasses(self) -> "Batch":
        """The batch with plain tensors. One that has attributes is refused, since they cannot be cut."""
        for path, value, _ in self.leaves:
            if is_plain(value) and any(_is_subclassed(value) or not name.startswith("_") for name in vars(value)):
                raise CannotCut(
                    f"{path} is a {type(value).__name__}, whose attributes cannot be cut into shards. Pass a plain "
                    "tensor, and what forward needs of the attributes as arguments."
                )
        odd = {id(leaf.value): leaf for leaf in self.leaves if _is_subclassed(leaf.value)}
        plain = {key: leaf.value.as_subclass(Tensor) for key, leaf in odd.items()}
        return self._holding([plain.get(id(x.value), x.value) for x in self.leaves], self.rows) if odd else self

    def _holding(self, values: Sequence[Any], rows: int) -> "Batch":
        other = copy.copy(self)
        other.leaves = [leaf._replace(value=value) for leaf, value in zip(self.leaves, values, strict=True)]
        other.rows = rows
        return other

    def _agreed_rows(self) -> int:
        sized = [(leaf, size) for leaf, size in zip(self.leaves, self._sizes, strict=True) if size is not None]
        if not sized:
            raise CannotCut(
                "No argument has a batch dimension to split. Pass a tensor, or a list with one entry a sample (a "
                "graph, say) with split={'name': 'items'}."
            )
        first, rows = sized[0]
        for leaf, size in sized:
            if size != rows:
                raise CannotCut(f"{first.path} has {rows} rows, but {leaf.path} has {size}. {_remedy(leaf, rows)}")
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
        return Batch(*self.flatten(args, kwargs))

    def flatten(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], samples: int | None = None
    ) -> tuple[TreeSpec, list[Leaf]]:
        """A list with no rule is taken to have one entry a sample if its length is `samples`."""
        leaves: list[Leaf] = []

        def argument(name: str, value: Any, *, starred: bool = False) -> TreeSpec | None:
            rule = self._rules.get(name, 0) if isinstance(self._rules, Mapping) else self._rules
            if rule == 0 and type(value) is list and len(value) == samples:
                rule = "items"
            if starred and not isinstance(rule, Mapping | tuple | list):
                rule = [rule] * len(value)
            return trees.flatten(value, rule, name, leaves, default=0, stop=_stop)

        positional = [argument(name, value) for name, value in zip(self._positional, args, strict=False)]
        if len(args) > len(positional):
            rest = argument(self._rest, args[len(positional) :], starred=True)
            positional += rest.children if rest else []
        keywords = [argument(name, value) for name, value in kwargs.items()]
        by_name = TreeSpec(partial(_keywords, tuple(kwargs)), keywords)
        return TreeSpec(tuple, [TreeSpec(tuple, positional), by_name]), leaves

    def annotate(self, error: Exception) -> None:
        """An error in `forward` that speaks of sizes makes no sense without the rules that gave it those."""
        if not re.search("size|shape", str(error), re.IGNORECASE):
            return
        note = (
            f"torchrelay gave forward one shard of the batch, cut by split={self._rules!r}. Give a rule to an argument "
            "whose batch is not on dimension 0, and None to one that is the same for all samples, such as a mask."
        )
        if isinstance(self._rules, Mapping) and (whole := [name for name, rule in self._rules.items() if rule is None]):
            note += (
                f" forward got all of {', '.join(whole)}. If that holds the samples' values end to end, pad it to a "
                "row a sample, and take its rule out."
            )
        error.add_note(note)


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


def _keywords(names: tuple[str, ...], values: list[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _is_subclassed(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) not in (Tensor, Parameter) and is_plain(value)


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
        raise CannotCut(
            f"{path} has shape {tuple(value.shape)}, so it cannot be split on dimension {dim}. "
            f"Give it a rule of its own, such as split={{{_argument(leaf)!r}: 0}}."
        )
    return value.shape[dim]


def _dim(leaf: Leaf) -> int:
    return 0 if leaf.rule == "items" else leaf.rule % leaf.value.ndim


def _cut(leaf: Leaf, sizes: Sequence[int]) -> Sequence[Any]:
    value, bounds = leaf.value, list(pairwise([0, *accumulate(sizes)]))
    if isinstance(value, PackedSequence):
        padded, lengths = pad_packed_sequence(value)
        ordered = value.sorted_indices is None
        return [
            pack_padded_sequence(padded[:, a:b], lengths[a:b], enforce_sorted=ordered) if a < b else value.data[:0]
            for a, b in bounds
        ]
    if isinstance(value, list | tuple):
        return [value[a:b] for a, b in bounds]
    dim = _dim(leaf)
    if isinstance(value, Tensor) and value.is_sparse:
        return [value.index_select(dim, torch.arange(a, b, device=value.device)) for a, b in bounds]
    if isinstance(value, Tensor) and value.requires_grad:
        return value.split(list(sizes), dim)  # The gradient of each slice would be as large as the whole.
    return [value[(slice(None),) * dim + (slice(a, b),)] for a, b in bounds]


def _join(leaf: Leaf, values: list[Any], order: Sequence[int]) -> Any:
    if isinstance(leaf.value, PackedSequence):
        sequences = [sequence for value in values for sequence in unpack_sequence(value)]
        with torch.device("cpu"):  # It puts the lengths on the default device, and then refuses them there.
            return pack_sequence([sequences[row] for row in order], enforce_sorted=False)
    if isinstance(leaf.value, list | tuple):
        items = [item for value in values for item in value]
        return type(leaf.value)(items[row] for row in order)
    dim = _dim(leaf)
    if len({value.shape[:dim] + value.shape[dim + 1 :] for value in values}) > 1:
        raise CannotCut(
            f"{leaf.path} has the shapes {[tuple(value.shape) for value in values]} on the ranks, so they are not "
            "parts of one batch. Have every rank pad the whole batch: shard(loader, collate='whole')."
        )
    concatenate: Any = torch.cat if isinstance(leaf.value, Tensor) else np.concatenate
    whole = concatenate(values, dim) if len(values) > 1 else values[0]
    if isinstance(whole, Tensor) and whole.is_sparse:
        return whole.index_select(dim, torch.tensor(order, device=whole.device))
    return whole[(slice(None),) * dim + (list(order),)]


def _check_whole(leaf: Leaf, rows: int) -> None:
    """Refuse what would go whole to every replica although it may hold the batch, or would lose its gradient."""
    path, value, rule = leaf
    if isinstance(value, (*trees.SCALARS, numbers.Number)) or is_plain(value):
        return
    name = _argument(leaf)
    if isinstance(value, PackedSequence):
        return
    if isinstance(value, Tensor) and rule is not None:
        remedy = "list(tensor.unbind())" if value.is_nested else "a list with one entry a sample"
        raise CannotCut(
            f"{path} is {'a nested tensor' if value.is_nested else f'a {type(value).__name__}'}, which cannot be cut "
            f"into rows. Pass {remedy} with split={{{name!r}: 'items'}}, and build it again in forward."
        )
    if type(value) in (list, tuple):
        if rule is not None and rows > 1 and _has_length(value, rows):
            raise CannotCut(
                f"{path} is or holds a list as long as the batch ({rows}), so it may or may not have one for each "
                f"sample. Say which: split={{{name!r}: 'items'}} cuts it, and split={{{name!r}: None}} sends it whole."
            )
        for inner in trees.extract(value)[0].objects():
            _check_whole(Leaf(path, inner, rule), rows)
        return
    for tensor in _tensors_inside(value):
        if rule is not None:
            raise CannotCut(
                f"{path} is a {type(value).__name__} that holds tensors, and cannot be taken apart. If it is a batch, "
                f"of graphs say, pass a list of the samples with split={{{name!r}: 'items'}}, and collate them in "
                f"forward. If it is the same for all samples and forward only reads it, send it whole with "
                f"split={{{name!r}: None}}."
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise CannotCut(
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


def _remedy(leaf: Leaf, rows: int) -> str:
    """What to do about an argument that has not the batch's `rows`."""
    name, shape = _argument(leaf), list(getattr(leaf.value, "shape", ()))
    if rows in shape:
        return f"If dimension {shape.index(rows)} is its batch, pass split={{{name!r}: {shape.index(rows)}}}."
    return f"If it is the same for all samples, or is ctc_loss's flat targets, send it whole: split={{{name!r}: None}}."


def _argument(leaf: Leaf) -> str:
    return leaf.path.partition("[")[0]
