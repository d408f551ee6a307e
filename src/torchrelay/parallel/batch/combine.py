"""Makes one output of the shards' outputs, by the `combine` rules."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._torch import trees
from torchrelay._torch.tensors import is_plain
from torchrelay._torch.trees import Leaf, TreeSpec


@dataclass(frozen=True)
class Join:
    """A `combine` rule: join along `dim`, whatever length each shard's output has there.

    With `pad`, the other dimensions are first filled at their ends to the largest shard's size.

    Example:
        class Positives(torch.nn.Module):
            def forward(self, x):
                return x[x > 0]

        model = tr.parallelize(Positives(), devices=2, combine=tr.Join(0))
        assert model(torch.tensor([1, -2, 3, 4])).tolist() == [1, 3, 4]
    """

    dim: int = 0
    _: KW_ONLY
    pad: float | None = None


@dataclass(frozen=True)
class Mean:
    """A `combine` rule: the mean over shards, weighted by `weight(*args, **kwargs)` of each one's arguments.

    A shard of weight zero counts for nothing, even if its own value is NaN.

    Example:
        labelled = tr.Mean(weight=lambda scores, labels: (labels != -100).sum())
        criterion = tr.parallelize(torch.nn.CrossEntropyLoss(), devices=2, combine=labelled)
        loss = criterion(torch.randn(4, 3), torch.tensor([0, 2, 1, -100]))
    """

    weight: Callable[..., Any]


class Piece(NamedTuple):
    """How one leaf of one replica's output joins the others."""

    path: str
    rule: Any  # A Mean has become "mean" by now.
    weight: float

    @property
    def is_reduced(self) -> bool:
        return self.rule in ("sum", "mean")


class _Void(torch.autograd.Function):
    """Zeros, whose backward pass still visits the graph (batch norm waits there) but sends it no number.

    A zero gradient would not do: it turns into NaN on its way through the 0/0 of a fully masked mean.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        return None


void = _Void.apply


def check_rules(rule: Any, *, top: bool = True) -> None:
    if isinstance(rule, Mapping | tuple | list):
        for inner in rule.values() if isinstance(rule, Mapping) else rule:
            check_rules(inner, top=False)
        return
    named = isinstance(rule, str) and rule in ("sum", "mean", "items")
    if not (named or rule is None or type(rule) is int or isinstance(rule, Join | Mean) or (top and callable(rule))):
        raise UsageError(
            f"{rule!r} is not a combine rule. Use a dimension, 'sum', 'mean', 'items', Join(...), Mean(...) or None."
        )


def without_dropped(output: Any, rules: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What a lone replica returns: its output, less the parts that several replicas would leave behind."""
    spec, leaves = _flatten(output, rules_for(output, rules, args, kwargs))
    if all(leaf.rule is not None for leaf in leaves):
        return output
    return trees.unflatten(spec, (None if leaf.rule is None else leaf.value for leaf in leaves))


def take_apart(
    output: Any,
    rules: Any,
    rows: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    is_data: bool = False,
) -> tuple[TreeSpec | None, list[Piece], list[Any]]:
    """The output of a shard of `rows`, as pieces and their values.

    If it `is_data` from a loader, its lengths are free, and a list of plain values has one entry a sample.
    """
    spec, leaves = _flatten(output, rules_for(output, rules, args, kwargs or {}), is_data)
    pieces, values = [], []
    for path, value, rule in leaves:
        weight = float(rows)
        if rule is None:
            value = None
        elif isinstance(value, PackedSequence):
            value, rule = (*pad_packed_sequence(value), value.sorted_indices is None), "packed"
        elif value is not None:
            _check_leaf(path, value, rule, None if is_data else rows)
        if isinstance(rule, Mean):
            weight, rule = _weight(path, rule, args, kwargs or {}) if value is not None else 0.0, "mean"
        if rule == "mean" and weight == 0 and value is not None:
            value = void(value) if isinstance(value, Tensor) else 0.0
        pieces.append(Piece(path, rule, weight))
        values.append(value)
    return spec, pieces, values


def put_together(spec: TreeSpec | None, pieces: list[list[Piece]], values: list[list[Any]]) -> Any:
    """The whole batch's output, from what `take_apart` gave on each replica that had rows."""
    layouts = [[(piece.path, piece.rule) for piece in replica] for replica in pieces]
    for other in layouts:
        if other != layouts[0]:
            first, second = ([path for path, _ in layout] for layout in (layouts[0], other))
            raise TorchrelayError(
                f"The replicas' outputs are not built alike: one has {first}, and another {second}. "
                "For a list with one entry a sample, use the combine rule 'items'."
            )
    columns = zip(zip(*pieces, strict=True), zip(*values, strict=True), strict=True)
    return trees.unflatten(spec, [_merge(*column) for column in columns])


def rules_for(output: Any, rules: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A function that can take more than the output gets the call's arguments after it."""
    if not callable(rules):
        return rules
    _, *others = inspect.signature(rules).parameters.values()
    found = rules(output, *args, **kwargs) if any(p.default is p.empty for p in others) else rules(output)
    check_rules(found, top=False)
    return found


def _flatten(output: Any, rules: Any, loose_lists: bool = False) -> tuple[TreeSpec | None, list[Leaf]]:
    def stop(node: Any, rule: Any) -> bool:
        return rule is None or (rule == "items" and isinstance(node, list | tuple)) or is_items(node)

    def is_items(node: Any) -> bool:
        return loose_lists and trees.is_loose_list(node)

    leaves: list[Leaf] = []
    spec = trees.flatten(output, rules, "output", leaves, default=0, stop=stop)
    return spec, [leaf._replace(rule="items") if is_items(leaf.value) else leaf for leaf in leaves]


def _weight(path: str, rule: Mean, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float:
    with torch.no_grad():
        weight = float(rule.weight(*args, **kwargs))
    if not 0 <= weight < float("inf"):
        raise TorchrelayError(f"The weight of {path} is {weight}. Mean's function must return a count of 0 or more.")
    return weight


def _check_leaf(path: str, value: Any, rule: Any, rows: int | None) -> None:
    tensor = is_plain(value)
    number = isinstance(value, numbers.Number) and not isinstance(value, bool)
    if rule == "items" and isinstance(value, list | tuple):
        return
    if not (tensor or number or isinstance(value, bool | str | bytes)):
        raise TorchrelayError(
            f"{path} is a {type(value).__name__}, which cannot be combined. Leave it behind with "
            f"{_line(path, 'None')}. If it is a transformers cache, pass use_cache=False."
        )
    if rule in ("sum", "mean") or isinstance(rule, Mean) or not (tensor or number):
        return
    if number or value.dim() == 0:
        raise TorchrelayError(
            f"{path} is a scalar, and only you know how the replicas' values make the whole batch's. Pass "
            f"{_line(path, repr('mean'))} for a mean over rows, 'sum' in its place for a sum, or "
            "Mean(weight=fn) for a mean over anything else, such as tokens. No rule is exact for a value that relates "
            "samples to each other, as a triplet or contrastive loss does: compute that outside the module. For a "
            "count or a statistic of the whole batch, use torchrelay.all_sum inside forward."
        )
    dim = _dim(rule)
    if not -value.dim() <= dim < value.dim():
        raise TorchrelayError(f"{path} has shape {tuple(value.shape)}, so it cannot be joined on dimension {dim}.")
    if not isinstance(rule, Join) and rows is not None and value.shape[dim] != rows:
        raise TorchrelayError(
            f"{path} has shape {tuple(value.shape)} for a shard of {rows} rows, so dimension {dim} is not its batch. "
            f"Name the right dimension in `combine`, or join it anyway with {_line(path, f'Join({dim})')}."
        )


def _line(path: str, rule: str) -> str:
    """The argument that gives `rule` to the output at `path`. A dict also addresses a tuple, by position."""
    keys = path.removeprefix("output")[1:-1].split("][") if path != "output" else []
    for key in reversed(keys):
        rule = f"{{{key}: {rule}}}"
    return f"combine={rule}"


def _dim(rule: Any) -> int:
    return rule.dim if isinstance(rule, Join) else 0 if rule == "items" else rule


def _merge(pieces: Sequence[Piece], values: Sequence[Any]) -> Any:
    path, rule, _ = pieces[0]
    if rule == "items" and all(isinstance(value, list | tuple) for value in values):
        items = [item for value in values for item in value]
        return tuple(items) if isinstance(values[0], tuple) else items
    if any(isinstance(value, type(None) | bool | str | bytes) for value in values):
        if any(isinstance(value, Tensor) or value != values[0] for value in values):
            raise TorchrelayError(
                f"{path} differs between replicas, and is not a tensor on all of them. Leave it behind with "
                f"{_line(path, 'None')}, or use the rule 'items' for a list with one entry a sample."
            )
        return values[0]
    if rule == "packed":
        padded, lengths, ordered = zip(*values, strict=True)
        return pack_padded_sequence(_join(path, padded, 1, 0), torch.cat(lengths), enforce_sorted=all(ordered))
    if rule not in ("sum", "mean"):
        return _join(path, values, _dim(rule), rule.pad if isinstance(rule, Join) else None)
    if len({getattr(value, "shape", ()) for value in values}) > 1:
        raise TorchrelayError(f"{path} has another shape on each replica, so it has no {rule}. Use Join instead.")
    if (
        rule == "mean"
        and isinstance(values[0], Tensor)
        and not (values[0].is_floating_point() or values[0].is_complex())
    ):
        if all(torch.equal(value, values[0]) for value in values):
            return values[0]
        raise TorchrelayError(
            f"{path} holds integers that differ between shards, such as labels, and a mean would make floats of them. "
            "Use 'sum' for a count, and a dimension or 'items' for each sample's results. If the output differs "
            "between training and evaluation, pass a function from the output to the rules as `combine`."
        )
    if rule == "mean":
        total = sum(piece.weight for piece in pieces)
        values = [v * (p.weight / total if total else float("nan")) for v, p in zip(values, pieces, strict=True)]
    return sum(values)


def _join(path: str, values: Sequence[Tensor], dim: int, pad: float | None) -> Tensor:
    shapes = [tuple(value.shape) for value in values]
    dim %= len(shapes[0])
    if len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) == 1:
        return torch.cat(list(values), dim)
    if pad is None or len({len(shape) for shape in shapes}) > 1:
        raise TorchrelayError(
            f"{path} has the shapes {shapes} on the replicas, which do not join on dimension {dim}. Each has padded "
            "to its own longest sample. Pad to the input's length instead, as with pad_packed_sequence(..., "
            "total_length=...). Only if no layer looks at the padding, as batch norm does, you may pass "
            f"{_line(path, f'Join({dim}, pad=0)')} with the value that the output has there."
        )
    largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    padded = []
    for value, shape in zip(values, shapes, strict=True):
        missing = [0 if axis == dim else largest[axis] - size for axis, size in enumerate(shape)]
        padded.append(functional.pad(value, [side for count in reversed(missing) for side in (0, count)], value=pad))
    return torch.cat(padded, dim)
