"""Guesses `split` rules from the shapes of a call's arguments. A guess counts only once the check agrees with it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchrelay._torch import trees
from torchrelay._torch.trees import Leaf
from torchrelay.parallel.batch.split import Batch, Splitter
from torchrelay.parallel.context import CannotCut

_MOST_GUESSES = 4  # for each batch dimension
_SEQUENCE_LAYERS = (
    *(nn.RNNBase, nn.MultiheadAttention, nn.Transformer),
    *(nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.TransformerDecoder, nn.TransformerDecoderLayer),
)


def data_in(arguments: Any) -> list[Tensor]:
    """The tensors among a call's arguments that could hold a batch."""
    return [tensor for tensor in trees.tensors_in(arguments) if tensor.dim() and not isinstance(tensor, nn.Parameter)]


def likely_rows(arguments: Any) -> int | None:
    """The length that most of the tensors have."""
    return next((rows for rows, _ in Counter(map(len, data_in(arguments))).most_common(1)), None)


def ways_to_cut(
    module: nn.Module, split: Splitter, args: tuple[Any, ...], kwargs: dict[str, Any], outer_rows: int | None
) -> Iterator[Batch | None]:
    """Guesses, the likeliest first, with `None` where the rules as they were given belong among them.

    `outer_rows` are those of the module that this one is a layer of, if it is.
    """
    is_time_major = _is_likely_time_major(module, (args, kwargs), outer_rows)
    if is_time_major:
        yield from _guesses(split, args, kwargs, 1)
    yield None
    yield from _guesses(split, args, kwargs, 0)
    if not is_time_major and _holds_time_major_layer(module):
        yield from _guesses(split, args, kwargs, 1)


def _is_likely_time_major(module: nn.Module, arguments: Any, outer_rows: int | None) -> bool:
    if outer_rows and any(
        len(first) != outer_rows and outer_rows in first.shape[1:2] for first in data_in(arguments)[:1]
    ):
        return True
    return isinstance(module, _SEQUENCE_LAYERS) and _holds_time_major_layer(module)


def _holds_time_major_layer(module: nn.Module) -> bool:
    return any(vars(layer).get("batch_first") is False for layer in module.modules())


def _guesses(split: Splitter, args: tuple[Any, ...], kwargs: dict[str, Any], dim: int) -> Iterator[Batch]:
    """The ways to cut a call whose first tensor has its batch on `dim`. Arguments that have a rule keep it."""
    data = data_in((args, kwargs))
    if not data or data[0].dim() <= dim:
        return
    lead = next(
        leaf for leaf in split.flatten(args, kwargs)[1] if any(t is data[0] for t in trees.tensors_in(leaf.value))
    )
    if isinstance(lead.value, PackedSequence):
        rows = int(lead.value.batch_sizes[0])
    elif lead.rule == 0:
        rows = data[0].shape[dim]
    elif type(lead.rule) is int and -data[0].dim() <= lead.rule < data[0].dim():
        rows = data[0].shape[lead.rule]
    else:
        return
    spec, leaves = split.flatten(args, kwargs, rows)
    choices = [[leaf.rule or dim] if leaf.value is data[0] else _choices(leaf, rows, dim) for leaf in leaves]
    for rules in islice(product(*choices), _MOST_GUESSES):
        with suppress(CannotCut):
            yield Batch(spec, [leaf._replace(rule=rule) for leaf, rule in zip(leaves, rules, strict=True)])


def _choices(leaf: Leaf, rows: int, dim: int) -> list[Any]:
    _, value, rule = leaf
    if rule == 0 and trees.is_loose_list(value):
        return ["items", None] if len(value) == rows else [None]
    if rule != 0 or not isinstance(value, Tensor) or value.is_nested or not value.dim():
        return [rule]
    fitting = [other for other in (dim, 1 - dim) if value.shape[other : other + 1] == (rows,)]
    if value.shape == (rows, rows):  # It may be a mask over positions, whose length happens to be the batch's.
        return [dim, None] if dim == 0 else [None, 0, dim]  # A time-major layer's padding mask has its rows first.
    return [*fitting] or [None]
