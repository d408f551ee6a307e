"""Finds the `combine` rule of a loss, from the calls of torch's loss functions that it was made of.

Nothing outside a model says whether it shifts its labels, which ones it ignores, or whether it adds a penalty. The call
of `cross_entropy`, and the graph from there to the output, say all of that.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchrelay._torch import private
from torchrelay._torch.devices import Readback, widest_float
from torchrelay.parallel.context import current
from torchrelay.parallel.patching import StandIn, stock

_LINEAR_NODES = ("Add", "Sub", "Mul", "Div", "Neg", "ToCopy", "Clone", "Stack", "Sum", "Mean", "View", "Unsqueeze")


@dataclass(frozen=True, eq=False)
class Count:
    """A number that a GPU has yet to compute. `float` waits for it, so that is put off until all shards have run."""

    tensor: Tensor
    readback: Readback
    divisor: int = 1

    def __float__(self) -> float:
        return float(self.readback.get()) / self.divisor

    def __truediv__(self, divisor: int) -> "Count":
        return replace(self, divisor=self.divisor * divisor)


def number(value: Any) -> float | Count:
    if isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1:
        return Count(value := value.detach().reshape(()), Readback(value))
    return value if isinstance(value, Count) else float(value)


def filled_like(tensor: Tensor, value: float | Count) -> Tensor:
    if isinstance(value, Count):
        return value.tensor.to(widest_float(tensor.device)).div(value.divisor).to(tensor)
    return torch.full_like(tensor, value)


class Term(NamedTuple):
    """One call of a loss function."""

    value: Tensor | None  # a copy, since the loss may be changed in place; None if it was not reduced
    is_mean: bool
    weight: Any  # what a mean divides by, or any number in proportion to it
    size: int  # the same, had no target been ignored
    original: Tensor | None = None  # what `value` is a copy of


class Reduction(NamedTuple):
    """How a scalar output of one shard relates to the whole batch's."""

    is_sum: bool
    weights: tuple[float | Count, ...]  # of the means in it
    is_pure: bool | None  # It is a linear function of its terms and of nothing else. None: there is no graph to ask.

    @property
    def tolerates_no_targets(self) -> bool:
        """Whether a zero gradient for it gives zeros, even where it is 0/0, since torch passes over what it ignores."""
        return bool(self.is_pure) and all(
            not w.tensor.is_floating_point() if isinstance(w, Count) else w for w in self.weights
        )


def reduction_of(output: Tensor, terms: Sequence[Term]) -> Reduction | None:
    """`None` if the shard has computed no loss of torch's."""
    if not (terms := [term for term in terms if term.value is not None]):
        return None
    parts, is_pure = _terms_in_graph(output, terms)
    if is_pure is None and (same := _equal_term(output, terms)):
        parts, is_pure = [same], True
    weights = tuple(number(term.weight) for term in parts if term.is_mean)
    return Reduction(not weights, weights, is_pure if len(weights) in (0, len(parts)) else False)


def note_counts(terms: list[Term]) -> list[tuple[float | Count, int]]:
    """After `forward`, which may be compiled: start to fetch the terms' weights. Returns them, each with its size."""
    terms[:] = [term._replace(weight=number(term.weight)) for term in terms]
    return [(term.weight, term.size) for term in terms]


def ignores_targets(counts: Sequence[tuple[float | Count, int]]) -> bool:
    return any(float(weight) != size for weight, size in counts)


def _equal_term(output: Tensor, terms: Sequence[Any]) -> Term | None:
    """The last that has the output's value. Comparing values waits for a GPU, so first look for the very tensor."""
    is_untouched = not output.is_inference() and private.versions([output]) == [0]
    if is_untouched and (same := next((term for term in terms if term.original is output), None)):
        return same
    alike = (term for term in reversed(terms) if term.value.dtype == output.dtype)
    return next((term for term in alike if torch.allclose(output, term.value, rtol=0, atol=0, equal_nan=True)), None)


def _terms_in_graph(output: Tensor, terms: Sequence[Term]) -> tuple[Sequence[Term], bool | None]:
    copies = ((getattr(term.value, "grad_fn", None), term) for term in terms)
    by_node = {copy.next_functions[0][0]: term for copy, term in copies if copy is not None}
    found, pending, seen = [], list[Any]([output.grad_fn]), set()
    while pending:
        if (node := pending.pop()) is None or private.is_compiled_node(node):
            return terms, None
        if node in by_node:
            found.append(by_node[node])
        elif node not in seen:
            seen.add(node)
            kind, inputs = node.name().partition("Backward")[0], [edge[0] for edge in node.next_functions]
            is_product = (kind == "Mul" and len(inputs) > 1 and all(inputs)) or (kind == "Div" and any(inputs[1:]))
            if is_product or kind not in _LINEAR_NODES:
                return terms, False
            pending += filter(None, inputs)
    return found, True


def _term(value: Tensor, arguments: Mapping[str, Any]) -> Term:
    target: Any = arguments.get("target")
    weight, reduction = arguments.get("weight"), arguments["reduction"]
    if "ignore_index" in arguments and not target.is_floating_point():
        kept = target != (-100 if arguments["ignore_index"] is None else arguments["ignore_index"])
        count, size = (kept if weight is None else weight[target * kept] * kept).sum(), kept.numel()
    elif reduction == "batchmean" or "input_lengths" in arguments:
        count = size = torch.as_tensor(arguments.get("input_lengths", target)).shape[:1].numel()
    else:
        size = next(iter(arguments.values())).numel()
        count = weight.sum() if weight is not None and arguments["divides_by_weight"] else size
    is_mean = reduction in ("mean", "batchmean", 1) and arguments.get("size_average") is not False
    return Term(None, is_mean, count, size) if value.dim() else Term(value.clone(), is_mean, count, size, value)


def _stand_in(owner: Any, name: str, defaults: dict[str, Any]) -> StandIn:
    names = tuple(defaults)
    defaults = defaults | {"divides_by_weight": name in ("mse_loss", "l1_loss")}

    def watched(*args: Any, **kwargs: Any) -> Tensor:
        if (shard := current.shard) is None:
            return stock(owner, name)(*args, **kwargs)
        earlier, value = len(shard.losses), stock(owner, name)(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and private.is_fake(value):
            if private.operation_being_traced() is watched:  # The compiler has taken it for one of torch's.
                raise NotImplementedError("A loss cannot be watched inside a compiled graph.")  # It breaks the graph.
            return value  # A graph that has recorded the term already calls torch's function by its name.
        while len(shard.losses) > earlier:  # This loss was computed by way of others.
            shard.losses.pop()
        shard.losses.append(_term(value, {**defaults, **dict(zip(names, args, strict=False)), **kwargs}))
        return value

    return StandIn(owner, name, watched)


def _stand_ins() -> list[StandIn]:
    found = []
    for name, function in vars(functional).items():
        if inspect.isfunction(function) and "reduction" in (parameters := inspect.signature(function).parameters):
            found.append(_stand_in(functional, name, {key: each.default for key, each in parameters.items()}))
    # These are reached by a loss that was imported by name too.
    defaults = {"input": None, "target": None, "weight": None, "reduction": 1, "ignore_index": -100}
    return found + [_stand_in(*place, defaults) for place in private.CLASS_LOSSES]


STAND_INS = _stand_ins()
