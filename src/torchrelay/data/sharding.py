"""Under `torchrun`, loads only this rank's rows of each batch, and fetches the other ranks' rows on request."""

import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import xxhash
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchrelay._errors import TorchrelayError
from torchrelay._torch import trees
from torchrelay.parallel import combine as combining
from torchrelay.parallel import randomness, split
from torchrelay.parallel.agreement import fingerprint
from torchrelay.parallel.digests import digests
from torchrelay.parallel.job import Job, current_job
from torchrelay.parallel.link import Link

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


@dataclass
class _Feed:
    """The batch that `shard` gave this rank last."""

    batch: Any = None
    rows: int = 0
    order: int | None = None  # identifies the whole batch; None until there has been one
    generators: Any = None  # how they stood when the batch was given, until a sharded module has taken it

    def warn_of_shared_noise(self) -> None:
        if self.generators not in (None, _generator_marks()):
            warnings.warn(
                "Random numbers were drawn between shard(loader) and the module. Every rank has the same generators, "
                "so noise drawn there for its rows repeats on the other ranks. Draw it in forward or in the dataset.",
                stacklevel=1,
            )
        self.generators = None

    def is_empty(self, tensors: Sequence[Tensor]) -> bool:
        return self.order is not None and self.rows == 0 and any(tensor.numel() == 0 for tensor in tensors)

    def check(self, link: Link, orders: list[int | None], arguments: list[Tensor], *, all_same: bool) -> None:
        """Make sure that the ranks' `arguments` are the parts of one batch."""
        if len(set(orders)) > 1:
            raise TorchrelayError(
                "The ranks' loaders gave different batches to shard, so samples would be repeated or dropped. Give "
                "every rank the same dataset and sampler (no DistributedSampler), and take the same batches from it."
            )
        if all_same:  # Either a whole batch was passed on every rank, or the shards happen to be alike.
            ours = set(digests(tensor.cpu() for tensor in trees.extract(self.batch)[1]))
            from_shard = not ours.isdisjoint(digests(tensor.cpu() for tensor in arguments))
            if not all(link.share("a check of the shards", from_shard)):
                raise TorchrelayError(
                    "Every rank passed the same rows to a module with sharded=True, so each would count once for every "
                    "rank. Take the batch from torchrelay.shard(loader), or make this call inside "
                    "`with torchrelay.local(module):`."
                )


feed = _Feed()


def shard(loader: Iterable[_Batch]) -> Iterable[_Batch]:
    """Under `torchrun`, this rank's rows of each of `loader`'s batches, for a module with `sharded=True`.

    The whole batches are those that one process would get. A plain `DataLoader` loads only this rank's rows; any other
    iterable is read in full and cut on dimension 0. Outside a job this returns `loader` itself.

    Example:
        model = tr.parallelize(Net(), sharded=True)
        for x, y in tr.shard(loader):
            criterion(model(x), tr.gather(y)).backward()
    """
    job = current_job()
    return loader if job is None else _Shards(loader, job)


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
            if feed.order is None:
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
    return combining.put_together(found[0][0], [pieces for _, pieces, _, _ in found], values)


class _Shards(Generic[_Batch]):
    """Stands in for the loader: its length and its attributes are the loader's."""

    def __init__(self, loader: Any, job: Job) -> None:
        self._loader = loader
        self._job = job
        self._rows: DataLoader[Any] | None = None
        if type(loader) is DataLoader and loader.batch_sampler and not isinstance(loader.dataset, IterableDataset):
            rows = _Rows(loader.dataset, loader.collate_fn, job.rank, job.size)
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
        for batch, rows, order in map(self._cut, self._loader) if self._rows is None else self._rows:
            feed.batch, feed.rows, feed.order, feed.generators = batch, rows, order, _generator_marks()
            yield batch

    def _cut(self, whole: Any) -> tuple[Any, int, int]:
        batch = split.collated(whole)
        start, stop = split.row_range(batch.rows, self._job.rank, self._job.size)
        template, tensors = trees.extract(whole)
        return batch.cut(start, stop), stop - start, hash(fingerprint(tensors, template.objects()))


@dataclass
class _Rows(Dataset[Any]):
    """Maps the indices of a whole batch to this rank's part of it, collated."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    rank: int
    size: int

    def __getitem__(self, indices: Sequence[Any]) -> tuple[Any, int, int]:
        indices = list(indices)
        start, stop = split.row_range(len(indices), self.rank, self.size)
        own = indices[start:stop] or indices[:1]  # A batch of no rows takes its shapes from a real sample.
        # All ranks have the same generators, and must keep them so, yet not augment their samples alike.
        with randomness.own_streams(randomness.current_seeds(), self.rank, torch.device("cpu")) as drawn:
            fetch_many = getattr(self.dataset, "__getitems__", None)
            batch = self.collate(fetch_many(own) if fetch_many else [self.dataset[index] for index in own])
        randomness.advance(drawn)
        order = xxhash.xxh3_64_intdigest(repr(indices).encode())
        return batch if stop > start else split.emptied(batch), stop - start, order

    def __getattr__(self, name: str) -> Any:
        """For a `worker_init_fn`, which finds this in place of the dataset."""
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)


def _generator_marks() -> list[int]:
    on_gpu = (
        [torch.cuda.default_generators[torch.cuda.current_device()].get_offset()] if torch.cuda.is_initialized() else []
    )
    return randomness.current_seeds() + on_gpu


def _same(value: Any) -> Any:
    return value
