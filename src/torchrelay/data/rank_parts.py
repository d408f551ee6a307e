"""Loads one rank's part of a batch, in a loader's worker or in the caller."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._torch import rng, trees
from torchrelay.data.cutting import Dealer, RowFinder
from torchrelay.data.fetching import Fetcher, Task
from torchrelay.data.order import digest_of
from torchrelay.parallel.batch import split
from torchrelay.parallel.torchrun.agreement import fingerprint


class Part(NamedTuple):
    batch: Any  # this rank's rows
    rows: int  # of the whole batch
    batch_hash: int  # identifies the whole batch
    uncut: Sequence[Tensor] = ()  # the tensors in `batch` that every rank has whole
    warning: str = ""  # for the caller to give, since a worker's would be lost


def part_of(whole: Any, dealer: Dealer) -> Part:
    """Of a batch whose samples are not known, by dimension 0."""
    batch = split.collated(whole)
    template, tensors = trees.extract(whole)
    return Part(dealer.cut(batch), batch.rows, hash(fingerprint(tensors, template.objects())))


@dataclass
class PartLoader:
    """`mode` is `shard`'s `collate`. Here "auto" stands for "whole" if the batch can be cut, and else for "rank"."""

    dealer: Dealer
    mode: str
    collate: Callable[[Any], Any]
    _finder: RowFinder = field(init=False)

    def __post_init__(self) -> None:
        self._finder = RowFinder(self.collate)

    def load(
        self,
        count: int,
        batch_hash: int,
        whole: Callable[[], tuple[Any, Any]],
        some: Callable[[Sequence[int]], Any],
    ) -> Part:
        """`whole()` gives a batch of `count` samples and those samples; `some(rows)` a batch of some of them."""
        warning = ""
        if self.mode != "rank":
            batch, samples = whole()
            try:
                layout = self._finder.layout(batch, samples)
            except TorchrelayError as error:
                cause = f"shard cannot find the rows in what collate_fn returns ({str(error).partition('. ')[0]})"
                if self.mode == "whole":
                    raise UsageError(f"{cause}. Return tensors in lists or dicts, or pass collate='rank'.") from error
                self.mode = "rank"
                warning = (
                    f"{cause}, so each rank collates only its own samples. If collate_fn pads or mixes them, that is "
                    "not the batch of one process. Return tensors in lists or dicts, or accept it with collate='rank'."
                )
            else:
                if layout.flat and self.mode == "auto":
                    warning = (
                        f"{layout.flat[0]} has not one row for each sample, so shard gives all of it to every rank. "
                        "That is right for a loss outside the module: say so with collate='whole'. To pass it to the "
                        "module, pad it to a row for each sample, or have each rank collate its own: collate='rank'."
                    )
                return Part(self.dealer.cut(layout.batch), layout.batch.rows, batch_hash, layout.uncut, warning)
        own = self.dealer.own_rows(count)
        batch = some(own) if own else split.emptied(some([0]))  # A batch of no rows takes its shapes from a sample.
        return Part(batch, count, batch_hash, (), warning)


@dataclass(eq=False)
class PartFetcher(Fetcher):
    """For our `DataLoader`, whose samples have the same values whichever rank reads them."""

    parts: PartLoader

    def __getitem__(self, task: Task) -> Part:
        def whole() -> tuple[Any, Any]:
            samples = self.read(task, range(len(task.keys)))
            return self.collated(task, samples), samples

        return self.parts.load(len(task.keys), digest_of(task), whole, lambda rows: self.fetch(task, rows))


@dataclass(eq=False)
class PlainPartFetcher(Dataset[Any]):
    """For torch's `DataLoader`, where a sample's random numbers depend on all the samples read before it.

    So only a rank that reads them all gets those of one process. `any_rank`, which tells whether its argument is true
    on any rank, lets a loader without workers go over to that if its first batch draws.
    """

    dataset: Any
    parts: PartLoader
    warns_of_draws: bool
    any_rank: Callable[[bool], bool] | None = None
    _batches: int = 0

    def __getitem__(self, keys: Sequence[Any]) -> Part:
        keys, drawn = list(keys), set[str]()
        self._batches += 1

        def whole() -> tuple[Any, Any]:
            samples = self._read(keys)
            return self.parts.collate(samples), samples

        def some(rows: Sequence[int]) -> Any:
            # All ranks have the same generators, and must keep them so, yet not augment their samples alike.
            stream = self.parts.dealer.rank
            with rng.preserved(), rng.own_streams(rng.current_seeds(), stream, torch.device("cpu")) as names:
                batch = self.parts.collate(self._read([keys[row] for row in rows]))
            drawn.update(names)
            return batch

        part = self.parts.load(len(keys), digest_of(keys), whole, some)
        if self.any_rank is not None and self._batches == 1 and self.any_rank(bool(drawn)):
            self.parts.mode = "whole"
            return self[keys]
        rng.advance(drawn)
        if drawn and self.warns_of_draws:
            return part._replace(
                warning="The dataset draws random numbers, which under torch's DataLoader are not those of one "
                "process, and change with the number of ranks. Use torchrelay.DataLoader, or pass collate='whole' to "
                "have every rank read the whole batch, or accept it with collate='rank'."
            )
        return part

    def _read(self, keys: list[Any]) -> Any:
        read_many = getattr(self.dataset, "__getitems__", None)
        return read_many(keys) if read_many else [self.dataset[key] for key in keys]

    def __getattr__(self, name: str) -> Any:
        """For a `worker_init_fn`, which finds this in place of the dataset."""
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)
