"""The rows that one rank passes to a module with `sharded=True`, and gathering those of all ranks again."""

import pickle
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from torchrelay._errors import MismatchError, TorchrelayError, UsageError
from torchrelay._torch import trees
from torchrelay.parallel.batch.plan import ShardPlan, shard_sizes
from torchrelay.parallel.batch.split import Batch, ShardInput, Splitter
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.context import CannotCut
from torchrelay.parallel.torchrun.agreement import fingerprint
from torchrelay.parallel.torchrun.feed import feed, refuse_same_rows


def plan() -> ShardPlan:
    if feed.plan is None:
        raise UsageError(
            "This module has sharded=True, so each rank must pass only its own rows, but no batch has come from "
            "torchrelay.shard(loader). Loop over shard(loader), or leave sharded=True out."
        )
    return feed.plan


def batch(split: Splitter, args: tuple[Any, ...], kwargs: dict[str, Any], micro_batch_size: int | None) -> Batch | None:
    """This rank's arguments, or `None` if it has no rows."""
    tensors = trees.tensors_in((args, kwargs))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise UsageError(
            "An argument of a module with sharded=True needs a gradient, and would get it for this rank's rows "
            "only. Move the trainable layers that feed the module inside it, or leave sharded=True out."
        )
    if plan().micro_batch_size != micro_batch_size:
        raise UsageError(
            f"This module has micro_batch_size={micro_batch_size}, but shard has dealt the rows out for "
            f"micro_batch_size={plan().micro_batch_size}. Tell it of the module: shard(loader, model)."
        )
    try:
        own = None if feed.is_empty(tensors) else split(args, kwargs).without_subclasses()
    except CannotCut as error:  # No rank has the whole batch to fall back on.
        raise MismatchError(f"With sharded=True every argument needs a rule that fits. {error}") from None
    if own and own.rows and micro_batch_size is not None and own.rows != feed.rows:
        raise MismatchError(
            f"shard gave this rank {feed.rows} rows, but the module was passed {own.rows}. With "
            "micro_batch_size, change the number of rows in the dataset or in forward, or leave sharded=True out."
        )
    return own if own and own.rows else None


def shards(own: Batch, rank: int) -> list[ShardInput]:
    sizes = _sizes(own, rank)
    return own.shards(list(sizes.values()), list(sizes))


def gathered(link: Link, own_batch: Callable[[], Batch | None], wanted: range | None) -> tuple[Batch, list[int]]:
    """On every rank, the rows of the `wanted` shards as one batch, and the shards' sizes. `None` wants them all.

    For the check, the halves of one shard will do if the ranks have padded theirs to different lengths.
    """
    tensors: list[Any] = []

    def describe() -> Any:
        own, sizes, arguments = own_batch(), {}, None
        if own is not None:
            starts = dict(zip(sizes := _sizes(own, link.rank), accumulate(sizes.values(), initial=0), strict=False))
            sizes = {position: size for position, size in sizes.items() if wanted is None or position in wanted}
        if own is not None and sizes:
            packed = own.take(
                [starts[position] + row for position, size in sizes.items() for row in range(size)]
            ).packed()
            arguments, tensors[:] = link.dumps(packed.arguments), packed.tensors
        return sizes, arguments, link.transport.pack(tensors), feed.batch_hash, fingerprint(tensors)

    everyones_sizes, arguments, packed, hashes, marks = zip(*link.run("a gathering of the rows", describe), strict=True)
    with link.committed():
        received: list[Any] = link.transport.gather(list(packed))
    received[link.rank] = tensors
    if wanted is None:
        feed.check(list(hashes))
        if len(set(marks)) == 1:
            refuse_same_rows(link, feed.batch, tensors)
    parts = [
        Batch.unpacked(ShardInput(0, sum(sizes.values()), pickle.loads(data), theirs))
        for sizes, data, theirs in zip(everyones_sizes, arguments, received, strict=True)
        if sizes
    ]
    if not parts:
        raise TorchrelayError("No rank was given any rows. Skip empty batches.")
    positions = [position for sizes in everyones_sizes for position, size in sizes.items() for _ in range(size)]
    sizes = [size for _, size in sorted(pair for each in everyones_sizes for pair in each.items())]
    try:
        return parts[0].extended(parts[1:], sorted(range(len(positions)), key=positions.__getitem__)), sizes
    except CannotCut as error:
        if wanted is None or parts[0].rows < 2:
            raise MismatchError(str(error)) from None
        return parts[0], shard_sizes(parts[0].rows, 2)


def _sizes(own: Batch, rank: int) -> dict[int, int]:
    """Of this rank's shards, by their positions."""
    if plan().micro_batch_size is None:
        return {rank: own.rows}
    return dict(zip(plan().shards_of(rank), map(len, plan().rows_of(rank)), strict=True))
