"""Under `torchrun`, loads only this rank's rows of each batch, and fetches the other ranks' rows on request."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import xxhash
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchrelay._errors import TorchrelayError
from torchrelay._torch import attachment, rng, trees
from torchrelay.parallel.batch import combine as combining
from torchrelay.parallel.batch import split
from torchrelay.parallel.batch.plan import ShardPlan
from torchrelay.parallel.torchrun.agreement import fingerprint
from torchrelay.parallel.torchrun.feed import feed
from torchrelay.parallel.torchrun.group import Job, current_job

_Batch = TypeVar("_Batch")
_LOADER_SETTINGS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


def shard(loader: Iterable[_Batch], model: nn.Module | None = None) -> Iterable[_Batch]:
    """Under `torchrun`, this rank's rows of each of `loader`'s batches, for a module with `sharded=True`.

    The whole batches are those that one process would get. A plain `DataLoader` loads only this rank's rows; any other
    iterable is read in full and cut on dimension 0. Outside a job this returns `loader` itself.

    Example:
        model = tr.parallelize(Net(), sharded=True)
        for x, y in tr.shard(loader):
            criterion(model(x), tr.gather(y)).backward()
    """
    job = current_job()
    sizes = attachment.micro_batch_sizes(model).values() if model is not None else ()
    return loader if job is None else _Shards(loader, job, next(iter(sizes), None))


def gather(value: _Batch, *, combine: Any = 0) -> _Batch:
    """Under `torchrun`, the whole batch of which `value` is this rank's rows. Outside a job, `value` itself.

    `value` is a tensor, a list with one entry a sample, or a nest of those. `combine` is as for `parallelize`.
    The result has no gradient.

    Example:
        loss = criterion(model(x), tr.gather(y))
    """
    combining.check_rules(combine)
    if (job := current_job()) is None:
        return value
    everything, tensors = trees.extract(value)
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    with job.linked(torch.device("cpu")) as link:

        def describe() -> Any:
            if feed.plan is None:
                raise TorchrelayError(
                    "gather joins the rows that torchrelay.shard(loader) gave each rank: use that first."
                )
            if any(tensor.requires_grad for tensor in tensors):
                raise TorchrelayError(
                    "gather is for labels, and carries no gradient. A module's output is whole already."
                )
            if feed.is_empty(tensors) or not everything.leaves:
                return None, link.transport.pack([])
            spec, pieces, values = combining.take_apart(value, combine, None, loose_lists=True)
            template, parts = trees.extract(values)
            own.extend(parts)
            return link.dumps((spec, pieces, template)), link.transport.pack([part.cpu() for part in parts])

        own: list[Tensor | None] = []
        descriptions, parcels = zip(*link.run("gather", describe), strict=True)
        everyones = link.transport.gather(list(parcels))
    everyones[job.rank] = own
    found: list[Any] = [
        (*pickle.loads(data), parts) for data, parts in zip(descriptions, everyones, strict=True) if data
    ]
    values = [template.fill([part.to(device) for part in parts]) for _, _, template, parts in found]
    whole = combining.put_together(found[0][0], [pieces for _, pieces, _, _ in found], values)
    assert feed.plan is not None
    if feed.plan.rounds == 1:
        return whole
    dealt = [row for rank in range(job.size) for rows in feed.plan.rows_of(rank) for row in rows]
    batch = split.collated(whole)
    return batch.joined([batch], sorted(range(len(dealt)), key=dealt.__getitem__))


class _Shards(Generic[_Batch]):
    """Stands in for the loader: its length and its attributes are the loader's."""

    def __init__(self, loader: Any, job: Job, micro_batch_size: int | None) -> None:
        self._micro_batch_size = micro_batch_size
        self._loader = loader
        self._job = job
        self._rows: DataLoader[Any] | None = None
        if type(loader) is DataLoader and loader.batch_sampler and not isinstance(loader.dataset, IterableDataset):
            rows = _Rows(loader.dataset, loader.collate_fn, job.rank, job.size, micro_batch_size)
            settings = {name: getattr(loader, name) for name in _LOADER_SETTINGS}
            self._rows = DataLoader(rows, batch_size=None, sampler=loader.batch_sampler, collate_fn=_same, **settings)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[_Batch]:
        self._job.adopt_generators(getattr(self._loader, "generator", None))
        for batch, plan, batch_hash in map(self._cut, self._loader) if self._rows is None else self._rows:
            feed.give(batch, plan, self._job.rank, batch_hash)
            yield batch

    def _cut(self, whole: Any) -> tuple[Any, ShardPlan, int]:
        batch = split.collated(whole)
        plan = ShardPlan(batch.rows, self._job.size, self._micro_batch_size)
        own = [row for rows in plan.rows_of(self._job.rank) for row in rows]
        template, tensors = trees.extract(whole)
        return batch.joined([batch], own), plan, hash(fingerprint(tensors, template.objects()))


@dataclass
class _Rows(Dataset[Any]):
    """Maps the indices of a whole batch to this rank's part of it, collated."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    rank: int
    size: int
    micro_batch_size: int | None

    def __getitem__(self, indices: Sequence[Any]) -> tuple[Any, ShardPlan, int]:
        indices = list(indices)
        plan = ShardPlan(len(indices), self.size, self.micro_batch_size)
        own = [indices[row] for rows in plan.rows_of(self.rank) for row in rows]
        loaded = own or indices[:1]  # A batch of no rows takes its shapes from a real sample.
        # All ranks have the same generators, and must keep them so, yet not augment their samples alike.
        with rng.preserved(), rng.own_streams(rng.current_seeds(), self.rank, torch.device("cpu")) as drawn:
            fetch_many = getattr(self.dataset, "__getitems__", None)
            batch = self.collate(fetch_many(loaded) if fetch_many else [self.dataset[index] for index in loaded])
        rng.advance(drawn)
        return batch if own else split.emptied(batch), plan, xxhash.xxh3_64_intdigest(repr(indices).encode())

    def __getattr__(self, name: str) -> Any:
        """For a `worker_init_fn`, which finds this in place of the dataset."""
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)


def _same(value: Any) -> Any:
    return value
