"""Makes one output of the shards' outputs, by the `combine` rules."""

import inspect
import math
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
from torchrelay.parallel.batch import losses
from torchrelay.parallel.context import CannotCut

SAME = "same"  # the rule of an output that does not depend on the rows, or that one shard has computed from all of them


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
    weight: Any  # a float, or until `counted` perhaps a `Count`
    loss_weights: tuple[Any, ...] = ()  # A mean of means is right only if these are in proportion to `weight`.

    def counted(self) -> "Piece":
        """With its weights read from the device."""
        if not 0 <= (weight := float(self.weight)) < math.inf:
            raise TorchrelayError(
                f"The weight of {self.path} is {weight}. Mean's function must return a count of 0 or more."
            )
        return self._replace(weight=weight, loss_weights=tuple(map(float, self.loss_weights)))

    @property
    def is_reduced(self) -> bool:
        return self.rule in ("sum", "mean")


class _Void(torch.autograd.Function):
    """Zeros, whose backward pass still visits the graph (batch norm waits there) but sends it no number.

    A zero gradient would not do: it turns into NaN on its way through the 0/0 of a fully masked mean. So zeros go
    straight to the `parameters` in the graph, which one device would give zeros too.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(torch.zeros_like, ctx.parameters)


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
    inferred: Mapping[str, Any] | None = None,
    terms: Sequence[losses.Term] = (),
    is_whole: bool = False,
    is_data: bool = False,
    parameters_in: Callable[[Tensor], list[Tensor]] = lambda value: [],
    fetch: Callable[[str, Mean | None, losses.Count], float] = lambda path, rule, count: float(count),
) -> tuple[TreeSpec | None, list[Piece], list[Any]]:
    """The output of a shard of `rows`, as pieces and their values.

    Args:
        inferred: The rules that the check has found for outputs that have none, by path.
        terms: The shard's calls of loss functions.
        is_whole: The shard is the whole batch, so an output needs no rule that fits.
        is_data: It comes from a loader, so its lengths are free, and a list of plain values has one entry a sample.
        parameters_in: Finds the parameters with dense gradients that a value depends on.
        fetch: Gives the value of a weight that is on a GPU, where it must be known at once whether that is zero.
    """
    spec, leaves = _flatten(output, rules_for(output, rules, args, kwargs or {}), is_data)
    pieces, values = [], []
    for path, value, rule in leaves:
        piece, reduction = Piece(path, (inferred or {}).get(path, 0) if rule == 0 else rule, float(rows)), None
        if rule is None:
            value = None
        elif isinstance(value, PackedSequence):
            value, piece = (*pad_packed_sequence(value), value.sorted_indices is None), piece._replace(rule="packed")
        elif value is not None:
            _check_type(path, value, piece.rule)
            if piece.rule in (0, "mean") and isinstance(value, Tensor) and not value.dim():
                piece = _as_loss(piece, reduction := losses.reduction_of(value, terms))
            elif isinstance(rule, Mean) and getattr(value, "grad_fn", None) and not (value.dim() or value.is_cpu):
                reduction = losses.reduction_of(value, terms)
            if misfit := _misfit(path, value, piece.rule, None if is_data else rows):
                if not is_whole:
                    raise CannotCut(misfit)
                piece = piece._replace(rule=SAME)
        if isinstance(rule, Mean):
            piece = Piece(path, "mean", weight_of(rule, args, kwargs or {}) if value is not None else 0.0)
        if isinstance(count := piece.weight, losses.Count):
            is_here = isinstance(value, Tensor) and value.device == count.tensor.device
            if is_here and (not value.requires_grad or (reduction and reduction.tolerates_no_targets)):
                value = value.where(count.tensor != 0, 0)
            else:
                piece = piece._replace(weight=fetch(path, rule if isinstance(rule, Mean) else None, count))
        if piece.rule == "mean" and piece.weight == 0 and value is not None:
            value = void(value, *parameters_in(value)) if isinstance(value, Tensor) else 0.0
        pieces.append(piece)
        values.append(value)
    return spec, pieces, values


def _as_loss(piece: Piece, reduction: losses.Reduction | None) -> Piece:
    """A scalar with no rule gets one if it consists of torch's losses, and a "mean" gets what those divide by."""
    if reduction is None or (piece.rule == 0 and reduction.is_pure is False):
        return piece
    if reduction.is_sum:
        return piece._replace(rule=piece.rule or "sum")
    return Piece(piece.path, "mean", reduction.weights[0] if reduction.is_pure else piece.weight, reduction.weights)


def put_together(spec: TreeSpec | None, pieces: list[list[Piece]], values: list[list[Any]]) -> Any:
    """The whole batch's output, from what `take_apart` gave on each replica that had rows."""
    layouts = [[(piece.path, piece.rule) for piece in replica] for replica in pieces]
    for other in layouts:
        if other != layouts[0]:
            first, second = ([path for path, _ in layout] for layout in (layouts[0], other))
            raise CannotCut(
                f"The replicas' outputs are not built alike: one has {first}, and another {second}. "
                "For a list with one entry a sample, use the combine rule 'items'."
            )
    columns = zip(zip(*pieces, strict=True), zip(*values, strict=True), strict=True)
    merged: dict[Any, Any] = {}  # A tensor that is returned twice stays one.
    keys = []
    for own_pieces, own_values in columns:
        keys.append(key := (*map(id, own_values), *((piece.rule, piece.weight) for piece in own_pieces)))
        if key not in merged:
            merged[key] = _merge(own_pieces, own_values)
    return trees.unflatten(spec, map(merged.get, keys))


def infer(part: Any, rows: int, whole: Any, all_rows: int) -> Any:
    """The rule of an output that has none, from its value for a shard of `rows` and for a batch of `all_rows`."""
    part, whole = torch.as_tensor(part), torch.as_tensor(whole)
    if part.dim() != whole.dim():
        return 0
    dims = [dim for dim in range(part.dim()) if part.shape[dim] != whole.shape[dim]]
    if not dims:  # Zeros may be a count that has yet to start.
        return SAME if torch.equal(part, whole) and part.any() else 0
    if len(dims) > 1 or part.shape[dims[0]] * all_rows != whole.shape[dims[0]] * rows:
        return 0
    return dims[0] if part.shape[dims[0]] == rows else Join(dims[0])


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


def weight_of(rule: Mean, args: Sequence[Any], kwargs: Mapping[str, Any]) -> float | losses.Count:
    with torch.no_grad():
        return losses.number(rule.weight(*args, **kwargs))


def _check_type(path: str, value: Any, rule: Any) -> None:
    is_list = rule == "items" and isinstance(value, list | tuple)
    if not (is_list or is_plain(value) or isinstance(value, numbers.Number | str | bytes)):
        raise CannotCut(
            f"{path} is a {type(value).__name__}, which cannot be combined. Leave it behind with {_line(path, 'None')}."
        )


def _misfit(path: str, value: Any, rule: Any, rows: int | None) -> str | None:
    """Why `rule` cannot join the shards' values, if it cannot."""
    if rule in ("sum", "mean", SAME) or isinstance(rule, Mean) or isinstance(value, list | tuple | bool | str | bytes):
        return None
    if not isinstance(value, Tensor) or value.dim() == 0:
        return (
            f"{path} is a scalar that is not one of torch's losses, so it is not known how the shards' values make "
            f"the whole batch's. If it is a mean over rows, pass {_line(path, repr('mean'))}; otherwise 'sum' or "
            "Mean(weight=fn) in its place."
        )
    dim = _dim(rule)
    if not -value.dim() <= dim < value.dim():
        return f"{path} has shape {tuple(value.shape)}, so it cannot be joined on dimension {dim}."
    if not isinstance(rule, Join) and rows is not None and value.shape[dim] != rows:
        return (
            f"{path} has shape {tuple(value.shape)} for a shard of {rows} rows, so dimension {dim} is not its batch. "
            f"Name the right dimension in `combine`, or join it anyway with {_line(path, f'Join({dim})')}."
        )
    return None


def _line(path: str, rule: str) -> str:
    """The argument that gives `rule` to the output at `path`. A dict also addresses a tuple, by position."""
    keys = path.removeprefix("output")[1:-1].split("][") if path != "output" else []
    for key in reversed(keys):
        rule = f"{{{key}: {rule}}}"
    return f"combine={rule}"


def _dim(rule: Any) -> int:
    return rule.dim if isinstance(rule, Join) else 0 if rule == "items" else rule


def _merge(pieces: Sequence[Piece], values: Sequence[Any]) -> Any:
    path, rule = pieces[0][:2]
    if rule == "items" and all(isinstance(value, list | tuple) for value in values):
        items = [item for value in values for item in value]
        return tuple(items) if isinstance(values[0], tuple) else items
    if any(isinstance(value, type(None) | bool | str | bytes) for value in values):
        if any(isinstance(value, Tensor) or value != values[0] for value in values):
            raise CannotCut(
                f"{path} differs between replicas, and is not a tensor on all of them. Leave it behind with "
                f"{_line(path, 'None')}, or use the rule 'items' for a list with one entry a sample."
            )
        return values[0]
    if rule == SAME:
        if not all(torch.equal(torch.as_tensor(value), torch.as_tensor(values[0])) for value in values[1:]):
            raise CannotCut(f"{path} differs between shards, and has no batch dimension to be joined on.")
        return values[0]
    if rule == "packed":
        padded, lengths, ordered = zip(*values, strict=True)
        return pack_padded_sequence(_join(path, padded, 1, 0), torch.cat(lengths), enforce_sorted=all(ordered))
    if rule not in ("sum", "mean"):
        return _join(path, values, _dim(rule), rule.pad if isinstance(rule, Join) else None)
    if len({getattr(value, "shape", ()) for value in values}) > 1:
        raise CannotCut(f"{path} has another shape on each replica, so it has no {rule}. Use Join instead.")
    if (
        rule == "mean"
        and isinstance(values[0], Tensor)
        and not (values[0].is_floating_point() or values[0].is_complex())
    ):
        if all(torch.equal(value, values[0]) for value in values):
            return values[0]
        raise CannotCut(
            f"{path} holds integers that differ between shards, such as labels, and a mean would make floats of them. "
            + ("Use 'sum' for a count." if values[0].ndim == 0 else "Join each sample's results with a dimension.")
        )
    if rule == "mean":
        total = sum(piece.weight for piece in pieces)
        if not _has_one_weight(pieces, total):
            raise CannotCut(
                f"{path} adds up means over different numbers of targets or rows, so no one weight for each shard "
                "gives the whole batch's. Return its terms apart, and add them outside the module."
            )
        values = [v * (p.weight / total if total else float("nan")) for v, p in zip(values, pieces, strict=True)]
    return sum(values)


def _has_one_weight(pieces: Sequence[Piece], total: float) -> bool:
    if len({len(piece.loss_weights) for piece in pieces}) > 1:
        return False
    totals = [sum(weights) for weights in zip(*(piece.loss_weights for piece in pieces), strict=True)]
    return all(
        math.isclose(weight * total, piece.weight * whole, rel_tol=1e-6)
        for piece in pieces
        for weight, whole in zip(piece.loss_weights, totals, strict=True)
    )


def _join(path: str, values: Sequence[Tensor], dim: int, pad: float | None) -> Tensor:
    shapes = [tuple(value.shape) for value in values]
    dim %= len(shapes[0])
    if len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) == 1:
        return torch.cat(list(values), dim)
    if pad is None or len({len(shape) for shape in shapes}) > 1:
        raise CannotCut(
            f"{path} has the shapes {shapes} on the replicas, which do not join on dimension {dim}. Each has padded "
            "to its own longest sample. Pad to the input's length instead, as with pad_packed_sequence(..., "
            "total_length=...)."
        )
    largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    padded = []
    for value, shape in zip(values, shapes, strict=True):
        missing = [0 if axis == dim else largest[axis] - size for axis, size in enumerate(shape)]
        padded.append(functional.pad(value, [side for count in reversed(missing) for side in (0, count)], value=pad))
    return torch.cat(padded, dim)
