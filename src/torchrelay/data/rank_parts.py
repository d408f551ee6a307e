"""Loads one rank's part of a batch, in a loader's worker or in the caller."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import Dataset

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._torch import rng, trees
from torchrelay.data.cutting import Dealer, Layout, RowFinder
from torchrelay.data.fetching import Collator, Fetcher, Task
from torchrelay.data.generators import Generators, Held
from torchrelay.data.order import digest_of
from torchrelay.data.position import Position
from torchrelay.parallel.batch import split
from torchrelay.parallel.torchrun.agreement import fingerprint


class Part(NamedTuple):
    batch: Any  # this rank's rows
    rows: int  # of the whole batch
    batch_hash: int  # identifies the whole batch
    uncut: Sequence[Tensor] = ()  # the tensors in `batch` that every rank has whole


def part_of(whole: Any, dealer: Dealer) -> Part:
    """Cut a batch whose samples are not known, on dimension 0."""
    batch = split.collated(whole)
    template, tensors = trees.extract(whole)
    return Part(dealer.cut(batch), batch.rows, hash(fingerprint(tensors, template.objects())))


@dataclass
class PartLoader:
    """Loads this rank's part in the way that `mode` names, which is `shard`'s `collate`.

    Here "auto" is "whole", but refuses a value that would go uncut to every rank although it grows with the batch.
    """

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
        if self.mode == "rank":
            return self.own_part(count, batch_hash, some)
        return self.cut(self.layout(*whole()), batch_hash)

    def own_part(self, count: int, batch_hash: int, some: Callable[[Sequence[int]], Any]) -> Part:
        own = self.dealer.own_rows(count)
        # A batch of no rows takes its shapes from a sample.
        return Part(some(own) if own else split.emptied(some([0])), count, batch_hash)

    def layout(self, batch: Any, samples: Any) -> Layout:
        try:
            layout = self._finder.layout(batch, samples)
        except TorchrelayError as error:
            raise UsageError(
                f"shard cannot find the rows in what collate_fn returns ({str(error).partition('. ')[0]}). Return "
                "tensors in lists, dicts or dataclasses. If collate_fn neither pads nor mixes, pass collate='rank'."
            ) from error
        if layout.flat and self.mode == "auto":
            raise UsageError(
                f"{layout.flat[0]} has not one row for each sample, so shard cannot cut it. If only a loss outside the "
                "module uses it, pass collate='whole', and every rank gets all of it. If the module does, pad it to a "
                "row for each sample."
            )
        return layout

    def cut(self, layout: Layout, batch_hash: int) -> Part:
        return Part(self.dealer.cut(layout.batch), layout.batch.rows, batch_hash, layout.uncut)


@dataclass(eq=False)
class PartFetcher(Fetcher):
    """Fetches parts for our `DataLoader`, whose samples have the same values whichever rank reads them."""

    parts: PartLoader

    def __getitem__(self, task: Task) -> Part:
        def whole() -> tuple[Any, Any]:
            samples = self.read(task, range(len(task.keys)))
            return self.collated(task, samples), samples

        return self.parts.load(len(task.keys), digest_of(task), whole, lambda rows: self.fetch(task, rows))


@dataclass(eq=False)
class StreamParts:
    """Makes a stream's batch in the one process that has read it, in a form from which every rank takes its part."""

    collate: Collator
    parts: PartLoader

    def __call__(self, rows: list[Any], stream: str, place: int, twice: bool) -> Layout | list[Part]:
        def some(own: Sequence[int]) -> Any:
            return self.collate([rows[row] for row in own], stream, place)

        if self.parts.mode != "rank" or not self.collate.batched:
            return self.parts.layout(self.collate(rows, stream, place, twice), rows if self.collate.batched else None)
        dealers = (self.parts.dealer._replace(rank=rank) for rank in range(self.parts.dealer.ranks))
        return [replace(self.parts, dealer=dealer).own_part(len(rows), 0, some) for dealer in dealers]

    def own_part(self, batch: Layout | list[Part], at: Position) -> Part:
        batch_hash = hash((at.seed, at.epoch, at.batch))
        if isinstance(batch, Layout):
            return self.parts.cut(batch, batch_hash)
        return batch[self.parts.dealer.rank]._replace(batch_hash=batch_hash)


@dataclass(eq=False)
class PlainPartFetcher(Dataset[Any]):
    """Fetches parts for torch's `DataLoader`, where a sample's random numbers depend on all the samples before it.

    Only a rank that reads them all gets the numbers of one process. A loader without workers goes over to that if its
    first batch draws on any rank, which `any_rank` tells. Other draws are refused, if `refuses_draws`.
    """

    dataset: Any
    parts: PartLoader
    refuses_draws: bool
    any_rank: Callable[[bool], bool] | None = None
    _batches: int = 0

    @cached_property
    def _generators(self) -> Generators:
        return Generators.of_process() | Held([self.dataset, self.parts.collate]).generators

    def __getitem__(self, keys: Sequence[Any]) -> Part:
        keys, drawn = list(keys), set[str]()
        self._batches += 1

        def whole() -> tuple[Any, Any]:
            samples = self._read(keys)
            return self.parts.collate(samples), samples

        def some(rows: Sequence[int]) -> Any:
            # All ranks have the same generators, and must keep them so, yet not augment their samples alike.
            with self._generators.preserved():
                drawn_from = self._generators.watch(f"{rng.current_seeds()} {self.parts.dealer.rank}", self._batches)
                batch = self.parts.collate(self._read([keys[row] for row in rows]))
                drawn.update(drawn_from())
            return batch

        part = self.parts.load(len(keys), digest_of(keys), whole, some)
        if self.any_rank is not None and self._batches == 1 and self.any_rank(bool(drawn)):
            self.parts.mode = "whole"
            return self[keys]
        if drawn and self.refuses_draws:
            raise UsageError(
                "The dataset draws random numbers, which under torch's DataLoader would change with the number of "
                "ranks. Use torchrelay.DataLoader, which takes the same arguments."
            )
        return part

    def _read(self, keys: list[Any]) -> Any:
        read_many = getattr(self.dataset, "__getitems__", None)
        return read_many(keys) if read_many else [self.dataset[key] for key in keys]

    def __getattr__(self, name: str) -> Any:
        """Pass attributes on, since a `worker_init_fn` finds this object in place of the data set."""
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)
