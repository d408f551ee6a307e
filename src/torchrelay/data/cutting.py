"""Finds the rows in a collated batch, whatever its `collate_fn` has done, and keeps one rank's."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchrelay._errors import TorchrelayError
from torchrelay._torch import rng, trees
from torchrelay.parallel.batch import split
from torchrelay.parallel.batch.plan import ShardPlan


class Dealer(NamedTuple):
    """Says which rows of a batch are this rank's."""

    rank: int
    ranks: int
    micro_batch_size: int | None
    singly: bool = False

    def plan(self, rows: int) -> ShardPlan:
        return ShardPlan(rows, self.ranks, self.micro_batch_size, self.singly)

    def own_rows(self, rows: int) -> list[int]:
        return [row for shard in self.plan(rows).rows_of(self.rank) for row in shard]

    def cut(self, batch: split.Batch) -> Any:
        if (plan := self.plan(batch.rows)).depth > 1:
            return batch.take(self.own_rows(batch.rows)).value()
        return batch.cut(plan.sizes + [0] * (self.ranks - plan.count))[self.rank]


class Layout(NamedTuple):
    batch: split.Batch
    uncut: list[Tensor]  # the tensors that have no rows, and go whole to every rank
    flat: list[str]  # the paths of those parts that grow with the batch, as a list of all its boxes does


class RowFinder:
    """Finds each value's batch dimension. If it is not plainly 0, collating each sample twice shows what doubles."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate
        self._rules: Any = 0
        self._flat: list[str] = []
        self._doubling_helps = True

    def layout(self, whole: Any, samples: Any) -> Layout:
        """Find the rows in `whole`, the collated `samples`. Raise a `TorchrelayError` if it cannot be cut."""
        rows = len(samples) if isinstance(samples, list) else None
        with suppress(TorchrelayError):
            found = self._by_rules(whole)
            is_in_doubt = self._rules == 0 and any(rows in tensor.shape[1:] for tensor in trees.tensors_in(whole))
            if rows is None or not self._doubling_helps or (found.batch.rows == rows and not is_in_doubt):
                return found
        # A collate_fn may refuse the doubled samples, or drop some, so that the batch has a row count of its own.
        with suppress(Exception):
            with rng.preserved():
                doubled = self._collate([copy.deepcopy(sample) for sample in samples + samples])
            self._flat = []
            self._rules = self._infer(whole, doubled, len(samples), "batch")
            return self._by_rules(whole)
        self._rules, self._flat, self._doubling_helps = 0, [], False
        return self._by_rules(whole)

    def _by_rules(self, whole: Any) -> Layout:
        if self._rules == 0:
            return Layout(split.collated(whole), [], [])
        leaves: list[trees.Leaf] = []
        spec = trees.flatten(whole, self._rules, "batch", leaves, default=0, stop=lambda _, rule: rule != 0)
        uncut = trees.tensors_in([leaf.value for leaf in leaves if leaf.rule is None])
        return Layout(split.Batch(spec, leaves), uncut, self._flat)

    def _infer(self, value: Any, doubled: Any, rows: int, path: str) -> Any:
        """Return rules of the kind that `parallelize` takes as `split`, nested like `value`."""
        if is_dataclass(value):
            value, doubled = vars(value), vars(doubled)
        if isinstance(value, Mapping):
            return {key: self._infer(value[key], doubled[key], rows, f"{path}[{key!r}]") for key in value}
        if isinstance(value, Tensor | np.ndarray):
            sizes = list(zip(value.shape, doubled.shape, strict=True))
            if (rows, 2 * rows) in sizes:
                return sizes.index((rows, 2 * rows))
            is_flat = value.shape != doubled.shape
        elif isinstance(value, list | tuple) and not isinstance(value, PackedSequence):
            if (len(value), len(doubled)) == (rows, 2 * rows):
                return "items"
            if not (is_flat := len(value) != len(doubled)):
                pairs = enumerate(zip(value, doubled, strict=True))
                return [self._infer(one, other, rows, f"{path}[{index}]") for index, (one, other) in pairs]
        else:
            return 0
        if is_flat:
            self._flat.append(path)
        return None
