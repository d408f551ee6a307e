"""Under `torchrun`, gives each rank its own rows of a loader's batches."""

import inspect
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import nn
from torch.utils.data import IterableDataset, default_collate

from torchrelay._errors import UsageError
from torchrelay._text import listed
from torchrelay._torch import attachment
from torchrelay.data import gathering
from torchrelay.data.cutting import Dealer
from torchrelay.data.loader import DataLoader
from torchrelay.data.packing import packed
from torchrelay.data.position import Batches
from torchrelay.data.rank_parts import Part, PartFetcher, PartLoader, PlainPartFetcher, StreamParts, part_of
from torchrelay.data.streams import StreamBatches
from torchrelay.data.workers import SHARED_SETTINGS, Workers, unchanged
from torchrelay.parallel.torchrun.feed import feed
from torchrelay.parallel.torchrun.group import Job, current_job, fetch

Collate = Literal["auto", "whole", "rank"]
_Loader = TypeVar("_Loader", bound=Iterable[Any])


def shard(loader: _Loader, model: nn.Module | None = None, *, collate: Collate = "auto") -> _Loader:
    """Under `torchrun`, this rank's rows of each of `loader`'s batches, for a module with `sharded=True`.

    The whole batches are those that one process would get.

    Args:
        loader: Our `DataLoader`, or torch's. Any other iterable is read in full, and cut on dimension 0. The ranks
            share the reading of a stream only with ours.
        model: The parallelized module. With a `micro_batch_size`, each rank gets the rows of its micro-batches.
        collate: "whole" has every rank collate the whole batch and keep its rows, which is right for a `collate_fn`
            that pads or mixes the samples. With "rank" it reads only its own. "auto" is "rank" for torch's default
            collation, and otherwise "whole".

    Returns:
        A wrapper with the loader's length, attributes, `steps` and `state_dict`. Outside a job, `loader` itself.

    Example:
        data = torch.utils.data.TensorDataset(torch.randn(20, 8), torch.randint(3, (20,)))
        model = tr.parallelize(torch.nn.Linear(8, 3), sharded=True)
        for x, y in tr.shard(tr.DataLoader(data, batch_size=8, shuffle=True, seed=0), model):
            torch.nn.functional.cross_entropy(model(x), tr.gather(y)).backward()
    """
    if collate not in get_args(Collate):
        raise UsageError(f"collate is {collate!r}. Give 'auto', 'whole' or 'rank'; a function goes to the loader.")
    if not isinstance(model, nn.Module | None):
        raise UsageError(f"shard got a {type(model).__name__} as its model. Pass the parallelized module.")
    sizes = {} if model is None else attachment.micro_batch_sizes(model)
    if len(set(sizes.values())) > 1:
        raise UsageError(
            f"{listed(sizes)} have different values of micro_batch_size, and shard can deal the rows for only one. "
            "Give them the same, or pass the module that has sharded=True."
        )
    if (job := current_job()) is None:
        return loader
    singly = model is not None and attachment.has_sharded_weights(model)
    dealer = Dealer(job.rank, job.size, next(iter(sizes.values()), None), singly)
    kind: Any = _ResumableShards if isinstance(loader, DataLoader) else _PlainShards
    return kind(loader, job, dealer, collate)


def _refuse_update_bn_of_a_plain_model() -> None:
    """`swa_utils.update_bn` is mostly given an averaged copy, which is not parallelized and would see one rank's rows.

    That copy never calls us, so only the caller's frame shows it. The batches never depend on what is found here.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.optim.swa_utils":
        frame = frame.f_back
    if isinstance(model := frame and frame.f_locals.get("model"), nn.Module) and not any(
        engine.options.sharded for layer in model.modules() if (engine := attachment.engine_of(layer))
    ):
        raise UsageError(
            "update_bn got shard(loader) and a module without sharded=True, whose statistics would be those of one "
            "rank's rows. Pass it the loader itself."
        )


class _Shards:
    """Wraps a loader, and has its length and its attributes."""

    def __init__(self, loader: Any, job: Job, dealer: Dealer) -> None:
        self._loader, self._job, self._dealer = loader, job, dealer

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def _part_loader(self, collate: Collate) -> PartLoader:
        function = self._loader.collate_fn
        mode = "rank" if collate == "auto" and function is default_collate else collate
        return PartLoader(self._dealer, mode, function)

    def _hand_out(self, part: Part) -> Any:
        feed.give(part.batch, self._dealer.plan(part.rows), self._job.rank, part.batch_hash)
        gathering.uncut[:] = part.uncut
        return part.batch

    def _share(self, what: str, value: Any) -> list[Any]:
        with self._job.linked(torch.device("cpu")) as link:
            return link.share(what, value)


class _PlainShards(_Shards):
    def __init__(self, loader: Any, job: Job, dealer: Dealer, collate: Collate) -> None:
        super().__init__(loader, job, dealer)
        self._parts: Iterable[Part] | None = None
        is_indexed = type(loader) is torch.utils.data.DataLoader and not isinstance(loader.dataset, IterableDataset)
        if is_indexed and loader.batch_sampler is not None:
            parts = self._part_loader(collate)
            fetcher = PlainPartFetcher(loader.dataset, parts, refuses_draws=parts.mode != collate)
            if fetcher.refuses_draws and not loader.num_workers:
                fetcher.any_rank = lambda drew: any(self._share("whether the dataset draws random numbers", drew))
            names = *SHARED_SETTINGS, "worker_init_fn", "multiprocessing_context", "generator"
            settings = {name: getattr(loader, name) for name in names}
            self._parts = torch.utils.data.DataLoader(
                fetcher, batch_size=None, sampler=loader.batch_sampler, collate_fn=unchanged, **settings
            )

    def __iter__(self) -> Iterator[Any]:
        self._job.adopt_generators(getattr(self._loader, "generator", None))
        _refuse_update_bn_of_a_plain_model()
        parts = (part_of(whole, self._dealer) for whole in self._loader) if self._parts is None else self._parts
        yield from map(self._hand_out, parts)


class _Ranks:
    """The job's ranks, as the processes that share the reading of a stream."""

    def __init__(self, job: Job) -> None:
        self._job, self.rank, self.size = job, job.rank, job.size

    def agree(self, work: Callable[[], Any]) -> list[Any]:
        outcome: Future[Any] = Future()
        try:
            outcome.set_result(work())  # The user's code must not run in the link's modes.
        except Exception as error:
            outcome.set_exception(error)
        with self._job.linked(torch.device("cpu")) as link:
            return link.run("the reading of a stream", outcome.result)

    def broadcast(self, value: Any, source: int) -> Any:
        is_source = self.rank == source
        sent = torch.frombuffer(bytearray(packed(value, may_share=False)), dtype=torch.uint8) if is_source else None
        with self._job.linked(torch.device("cpu")) as link:
            received: Any = fetch(link, "a window of a stream", [sent], source)[1][0]
        return value if is_source else pickle.loads(received.numpy().data)


class _ResumableShards(_Shards):
    """Wraps our `DataLoader` and moves its position, so that either of the two can be the item that is saved."""

    def __init__(self, loader: DataLoader[Any], job: Job, dealer: Dealer, collate: Collate) -> None:
        super().__init__(loader, job, dealer)
        self._parts: Batches | None = None
        if type(loader).__iter__ is not DataLoader.__iter__:
            return
        if loader.readers:
            stream = loader._stream()
            parts = StreamParts(stream.finish, PartLoader(dealer, collate, loader.collate_fn))  # type: ignore[arg-type]
            stream = replace(stream, finish=parts)
            self._parts = StreamBatches(loader, stream, _Ranks(job), parts.own_part, (dealer, collate))
        elif loader.batch_sampler is not None:
            fetcher = partial(PartFetcher, loader.dataset, loader.collate_fn, True, self._part_loader(collate))
            self._parts = loader._batches_from(Workers(loader, fetcher))

    def __iter__(self) -> Iterator[Any]:
        self._agree_on_seed()
        _refuse_update_bn_of_a_plain_model()
        yield from map(self._hand_out_any, self._loader._iterate(self._parts) if self._parts else self._loader)

    def steps(self, n: int) -> Iterator[tuple[int, Any]]:
        """Yield `(step, this rank's rows)` across epochs, up to step `n`."""
        self._agree_on_seed()
        for step, batch in self._loader._steps(n, self._parts) if self._parts else self._loader.steps(n):
            yield step, self._hand_out_any(batch)

    def _hand_out_any(self, batch: Any) -> Any:
        return self._hand_out(batch if self._parts else part_of(batch, self._dealer))

    def _agree_on_seed(self) -> None:
        """Replace a drawn seed by rank 0's, since ranks that were not seeded alike have each drawn their own."""
        self._loader._replace_drawn_seed(self._share("the loader's seed", self._loader.seed)[0])
