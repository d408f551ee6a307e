"""An epoch's batches of keys, from any position on, as a function of the seed and the epoch."""

import copy
import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, tee
from typing import Any, NamedTuple

import torch
import xxhash
from torch.utils.data import (
    BatchSampler,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from torchrelay._errors import MismatchError
from torchrelay.data.fetching import Task
from torchrelay.data.generators import Generators
from torchrelay.data.position import Position
from torchrelay.data.search import Search
from torchrelay.data.workers import Workers

_CHUNK = 64  # batches drawn for each exchange of the generators' states, and covered by a fingerprint
_READ_TWICE = 16  # samples at the start of a run
_STATELESS = (SequentialSampler, RandomSampler, WeightedRandomSampler)


class Fingerprint(NamedTuple):
    """Identifies the order of an epoch, by its first batches."""

    epoch: int
    digest: str  # empty if any order will do, because the data set has grown
    batch_size: int | None = None


class Progress(NamedTuple):
    samples: int | None = None  # handed out in this epoch; version 1 counted only batches
    keys: str = ""  # a digest of their keys, unless the fingerprint stands for them
    is_finished: bool = False


def sampled_batches(sampler: Any, batched: bool, workers: Workers, at: Position) -> Iterator[tuple[Any, Position]]:
    """Yield the rest of the epoch, each batch with the position after it."""
    if at.live is None:
        fingerprint, tasks = Order(sampler, batched, at).begin()
        at.order, at.live = list(fingerprint), tee(tasks, 1)[0]
    pending = copy.copy(at.live)  # The workers read ahead on a copy of their own.
    for batch in workers.run((task for task, _ in copy.copy(pending)), at.seed + at.epoch):
        task, keys = next(pending)
        progress = Progress(task.place + len(task.keys), keys, next(copy.copy(pending), None) is None)
        at = at.after_batch(list(progress), copy.copy(pending), at.order)
        yield batch, at


_Tasks = Iterator[tuple[Task, str]]  # each with the digest of all the epoch's keys up to its end


class _Epoch(NamedTuple):
    fingerprint: Fingerprint
    is_as_saved: bool
    tasks: _Tasks


@dataclass(frozen=True)
class Order:
    """Runs a sampler, on a random stream of its own, up to the position `at`."""

    sampler: Any  # of batches if `batched`, and otherwise of keys
    batched: bool
    at: Position

    def begin(self) -> tuple[Fingerprint, _Tasks]:
        """Return the epoch's fingerprint and the tasks that are left in it. A loaded position is checked first.

        A sampler that shuffles a list in place, or counts its own epochs, has to go through the earlier epochs again.
        """
        at, is_stateless = self.at, type(self._innermost) in _STATELESS
        saved = Fingerprint(*at.order) if at.loaded and at.order else None
        first = saved.epoch if saved else at.epoch
        if saved and first and not is_stateless and not (saved.digest and self._copy()._run(first, saved).is_as_saved):
            first = 0
        for epoch in range(first, at.epoch + 1):
            found = self._run(epoch, saved)
            if not found.is_as_saved:
                raise MismatchError(
                    f"The loader cannot resume: its {type(self._innermost).__name__} does not give the order that it "
                    f"gave in epoch {epoch} of the saved run. Build it as it was, and let it draw only from the global "
                    "generators or from one that it holds. To go on in another order, call "
                    f"loader.set_epoch({at.epoch + 1}) after loading."
                )
            if epoch < at.epoch or Progress(*at.progress or ()).is_finished:
                deque(islice(found.tasks, 0 if is_stateless else at.step + 1), maxlen=0)  # A sampler may have no end.
                found = found._replace(tasks=iter(()))
        return found.fingerprint, found.tasks

    def _run(self, epoch: int, saved: Fingerprint | None) -> _Epoch:
        at = self.at if epoch == self.at.epoch else Position(self.at.seed)
        progress, stream = Progress(*at.progress or ()), f"{at.seed} {epoch}"
        narrow = self.at.version == 1 or type(self._innermost) in _STATELESS
        generators = Generators.of_process() | Generators.held(Search(self.sampler, narrow=narrow))
        size = self.sampler.batch_size if type(self.sampler) is BatchSampler else 0
        saved = saved if saved and saved.epoch == epoch and saved.digest else None
        saved_size = size and ((saved and saved.batch_size) or size)
        with generators.preserved():
            generators.start_sampler(f"{stream} sampler")
            for sampler in self._nested_samplers():
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            keys = _KeyDigest(is_needed=not _can_be_sliced(self._innermost))
            if size:
                place = at.batch * saved_size if progress.samples is None else progress.samples
                head, rest = _split(self.sampler.sampler, _CHUNK * max(size, saved_size), place, keys)
                batches = iter(BatchSampler(rest, size, self.sampler.drop_last))
            else:
                every = map(list, self.sampler) if self.batched else ([key] for key in self.sampler)
                head = list(islice(every, _CHUNK))
                batches = chain(head, every)
                place = sum(len(keys.add(batch)) for batch in islice(batches, at.batch))
            states = generators.states()

        def head_digest(size: int) -> str:
            first = list(islice(BatchSampler(head, size, self.sampler.drop_last), _CHUNK)) if size else head
            return f"{digest_of(first):016x}"

        rank = self._innermost.rank if isinstance(self._innermost, DistributedSampler) else 0
        name = f"{stream} rank {rank}" if rank else stream  # The ranks' samples must not be augmented alike.
        read_twice = 0 if self.at.step else _READ_TWICE

        def tasks(place: int, states: dict[str, Any]) -> _Tasks:
            while True:
                with generators.preserved():
                    generators.set_states(states)
                    if not (chunk := list(islice(batches, _CHUNK))):
                        return
                    states = generators.states()
                for batch in chunk:
                    yield Task(name, place, keys.add(batch), place < read_twice), keys.value()
                    place += len(batch)

        is_as_saved = not saved or (head_digest(saved_size) == saved.digest and progress.keys in ("", keys.value()))
        return _Epoch(Fingerprint(epoch, head_digest(size), size), is_as_saved, tasks(place, states))

    def _nested_samplers(self) -> list[Any]:
        inner = getattr(self.sampler, "sampler", None)
        return [self.sampler] if inner is None else [self.sampler, inner]

    @property
    def _innermost(self) -> Any:
        return self.sampler.sampler if type(self.sampler) is BatchSampler else self.sampler

    def _copy(self) -> "Order":
        """Return an order whose sampler can be tried out, if it can be copied. The data sets in it are shared."""
        datasets = {id(each): each for each in Search(self.sampler, narrow=True).instances(Dataset).values()}
        with suppress(Exception):
            return replace(self, sampler=copy.deepcopy(self.sampler, datasets))
        return replace(self, sampler=())


class _KeyDigest:
    """A running digest of keys, which does not depend on how they are grouped in batches."""

    def __init__(self, *, is_needed: bool) -> None:
        self._hash = xxhash.xxh3_64() if is_needed else None

    def add(self, keys: list[Any]) -> list[Any]:
        if self._hash and keys:
            self._hash.update(_as_text(keys)[1:-1] + b", ")
        return keys

    def value(self) -> str:
        return self._hash.hexdigest() if self._hash else ""


def _can_be_sliced(sampler: Any) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def _split(sampler: Any, count: int, start: int, skipped: _KeyDigest) -> tuple[list[Any], Iterable[Any]]:
    """Return a sampler's first `count` keys, and those from `start` on."""
    if type(sampler) is SequentialSampler:
        return list(range(len(sampler))[:count]), range(start, len(sampler))
    if _can_be_sliced(sampler):
        order = torch.randperm(len(sampler), device="cpu")
        blocks = (order[at : at + count].tolist() for at in range(start, len(order), count))
        return order[:count].tolist(), chain.from_iterable(blocks)
    rest = iter(sampler)
    first = list(islice(rest, count))
    keys = chain(first, rest)
    for at in range(0, start, count):
        skipped.add(list(islice(keys, min(count, start - at))))
    return first, keys


def digest_of(keys: object) -> int:
    """Return a number that is the same in every process, for keys of plain data."""
    return xxhash.xxh3_64_intdigest(_as_text(keys))


def _as_text(keys: object) -> bytes:
    return json.dumps(keys, skipkeys=True, default=_plain_key).encode()


def _plain_key(key: Any) -> Any:
    return key.tolist() if hasattr(key, "tolist") else type(key).__name__
