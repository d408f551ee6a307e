"""Under `torchrun`, joins the ranks' rows of labels and the like into the whole batch's."""

import pickle
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchrelay._errors import MismatchError, UsageError
from torchrelay._torch import trees
from torchrelay._torch.tensors import digests
from torchrelay.parallel.batch import combine as combining
from torchrelay.parallel.batch import split
from torchrelay.parallel.batch.combine import Join, Piece
from torchrelay.parallel.batch.plan import ShardPlan
from torchrelay.parallel.torchrun.feed import feed
from torchrelay.parallel.torchrun.group import current_job

_Value = TypeVar("_Value")

uncut: list[Tensor] = []  # the tensors of the last batch that `shard` gave whole to every rank


def gather(value: _Value, *, combine: Any = 0) -> _Value:
    """Under `torchrun`, the whole batch of which `value` is this rank's rows, in the batch's order.

    Args:
        value: A tensor, a list with one entry a sample, or a nest of those, from the batch that `shard` gave last.
        combine: How each part is joined, as for `parallelize`.

    Returns:
        The same on every rank, with no gradient. Outside a job, `value` itself.

    Example:
        for labels in tr.shard(tr.DataLoader(range(8), batch_size=8)):
            assert tr.gather(labels).tolist() == list(range(8))
    """
    combining.check_rules(combine)
    if (job := current_job()) is None:
        return value
    everything, tensors = trees.extract(value)
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    with job.linked(torch.device("cpu")) as link:

        def describe() -> Any:
            if feed.plan is None:
                raise UsageError("gather joins the rows that torchrelay.shard(loader) gave each rank: use that first.")
            if any(tensor.requires_grad for tensor in tensors):
                raise UsageError("gather is for labels, and carries no gradient. A module's output is whole already.")
            if feed.is_empty(tensors) or not everything.leaves:
                return None, link.transport.pack([])
            spec, pieces, values = combining.take_apart(value, combine, feed.rows, is_data=True)
            pieces = [piece.counted() for piece in pieces]
            template, parts = trees.extract(values)
            own.extend(parts)
            return link.dumps((spec, pieces, template)), link.transport.pack([part.cpu() for part in parts])

        own: list[Tensor | None] = []
        descriptions, packed = zip(*link.run("gather", describe), strict=True)
        everyones: list[Any] = link.transport.gather(list(packed))
    everyones[job.rank] = own
    ranks = [rank for rank, data in enumerate(descriptions) if data]
    if not ranks:
        return value
    specs, pieces, templates = zip(*(pickle.loads(descriptions[rank]) for rank in ranks), strict=True)
    values = [
        template.fill([part.to(device) for part in everyones[rank]])
        for rank, template in zip(ranks, templates, strict=True)
    ]
    if len({tuple(piece.path for piece in each) for each in pieces}) > 1:
        return combining.put_together(specs[0], list(pieces), values)  # which says how they differ
    assert feed.plan is not None
    columns = zip(zip(*pieces, strict=True), zip(*values, strict=True), strict=True)
    return trees.unflatten(specs[0], [_join(feed.plan, ranks, *column) for column in columns])


def _join(plan: ShardPlan, ranks: list[int], pieces: tuple[Piece, ...], values: tuple[Any, ...]) -> Any:
    """Join the values that one leaf has on `ranks`."""
    path, rule = pieces[0][:2]
    if not pieces[0].is_reduced and _is_whole_already(values, [sum(map(len, plan.rows_of(r))) for r in ranks]):
        return values[0]
    whole = combining.put_together(None, [[piece] for piece in pieces], [[value] for value in values])
    if plan.depth == 1 or pieces[0].is_reduced or not isinstance(whole, Tensor | PackedSequence | list | tuple):
        return whole
    leaf = trees.Leaf(path, whole, rule.dim if isinstance(rule, Join) else 0 if rule == "packed" else rule)
    if (batch := split.Batch(None, [leaf])).rows != plan.rows:
        raise MismatchError(
            f"gather got {batch.rows} rows in all for a batch of {plan.rows}. A rank holds several micro-batches that "
            "are not next to each other, so only a value with one row for each sample can be put in the batch's "
            "order. Pad it to that, or gather it before selecting from it."
        )
    return batch.take(plan.batch_order()).value()


def _is_whole_already(values: tuple[Any, ...], rows: list[int]) -> bool:
    """Whether these are copies of a tensor that `shard` did not cut, or of something made from one."""
    if not uncut or not all(isinstance(value, Tensor) and torch.equal(value, values[0]) for value in values):
        return False
    # The ranks' labels may happen to be the same, too.
    could_be_rows = all(count in value.shape for value, count in zip(values, rows, strict=True))
    return not could_be_rows or digests([values[0].cpu()])[0] in digests(uncut)
