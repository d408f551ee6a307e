"""Reads a batch's samples, each on the random streams of its place in the epoch, and collates them."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Dataset, Subset, default_collate, default_convert

from torchrelay._errors import UsageError
from torchrelay.data.digests import digest
from torchrelay.data.generators import Generators, Held

_WATCHED_SAMPLES = 16


class Task(NamedTuple):
    """All that a worker needs to make one batch."""

    stream: str  # names the seed and the epoch
    place: int  # of the batch's first sample in the epoch
    keys: list[Any]
    twice: bool = False  # whether to make sure that a second reading gives the same


class Collator:
    """Calls a `collate_fn` on a random stream for each batch."""

    def __init__(self, function: Callable[[Any], Any], batched: bool) -> None:
        self._function, self.batched = function, batched
        self._held: Held | None = None  # looked up on first use, which in a worker is after `worker_init_fn`

    def __call__(self, samples: Any, stream: str, place: int, twice: bool = False) -> Any:
        samples = samples if self.batched else samples[0]
        if self._function in (default_collate, default_convert):
            return self._function(samples)
        spare = None
        with suppress(Exception):  # The function may change its samples, and not all can be copied.
            spare = copy.deepcopy(samples) if twice else None
        batch = self._collate(samples, stream, place)
        if spare is not None and not digest(batch).is_close(digest(self._collate(spare, stream, place))):
            raise _not_repeatable("collate_fn gave two different batches for the same samples")
        return batch

    def _collate(self, samples: Any, stream: str, place: int) -> Any:
        held = self._held = self._held or Held(self._function)
        while True:
            with held.generators.preserved():
                (Generators.of_process() | held.generators).starter(f"{stream} collate")(place)
                batch = self._function(samples)
            if not held.update():
                return batch


@dataclass(eq=False)
class Fetcher(Dataset[Any]):
    """Maps a task to its batch.

    Seeding the global generators takes as long as reading a small sample, so only those are seeded that the data set
    has drawn from. A batch that draws from another, or makes a generator, is read again. The result is that of seeding
    them all.
    """

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool  # False for `batch_size=None`, where a task has one key

    def __post_init__(self) -> None:
        self._collator = Collator(self.collate, self.batched)
        self._used = Generators()  # the global generators that have been drawn from
        self._held: dict[int, Held] = {}  # by the id of the data set, or of each member of a `ConcatDataset`
        inner = self.dataset
        while _is_stock(inner, Subset):  # which only passes the call on
            inner = inner.dataset
        self._is_concatenated = _is_stock(inner, ConcatDataset)
        self._reads_many = self.batched and bool(getattr(inner, "__getitems__", None))
        self._left_to_watch = 0 if self._reads_many else _WATCHED_SAMPLES

    def __getitem__(self, task: Task) -> Any:
        return self.fetch(task, range(len(task.keys)))

    def fetch(self, task: Task, rows: Sequence[int]) -> Any:
        return self.collated(task, self.read(task, rows))

    def read(self, task: Task, rows: Sequence[int]) -> Any:
        """Read the samples at these positions in the batch. A sample's values do not depend on the others read."""
        watched = min(self._left_to_watch, len(rows))
        self._left_to_watch -= watched
        first = [sample for row in rows[:watched] for sample in self._read_and_watch(task, [row])]
        rest = self._read_and_watch(task, rows[watched:]) if rows[watched:] else []
        samples = first + rest if first else rest
        if task.twice:
            some = rows[:_WATCHED_SAMPLES] if _is_list_of(samples, rows) else rows
            before = digest(samples if some is rows else samples[: len(some)])
            if not before.is_close(digest(self._read_and_watch(task, some))):
                raise _not_repeatable(f"{type(self.dataset).__name__} gave two different samples for the same index")
        return samples

    def collated(self, task: Task, samples: Any) -> Any:
        return self._collator(samples, task.stream, task.place, task.twice)

    def _read_and_watch(self, task: Task, rows: Sequence[int]) -> Any:
        keys, places = [task.keys[row] for row in rows], [task.place + row for row in rows]
        owners = [self._held_for(key) for key in keys] if self._is_concatenated else [self._held_for(None)] * len(keys)
        distinct = list(dict.fromkeys(owners))
        while True:
            unused = Generators({name: x for name, x in Generators.of_process().items() if name not in self._used})
            drawn_from = unused.watch(task.stream, places[0])
            with ExitStack() as stack:  # The script may draw from these generators too.
                for held in distinct:
                    stack.enter_context(held.generators.preserved())
                seeded = {held: self._used | held.generators for held in distinct}
                if any(seeded.values()):
                    starters = {held: generators.starter(task.stream) for held, generators in seeded.items()}
                    samples = self._read_each(keys, places, [starters[held] for held in owners])
                else:
                    samples = self.dataset.__getitems__(keys) if self._reads_many else [self.dataset[k] for k in keys]
            if not _is_list_of(samples, rows):
                return samples
            self._used.update(new := {name: unused[name] for name in drawn_from()})
            has_made_one = sum(held.update() for held in distinct)
            if not has_made_one and (not new or len(rows) == 1):  # For a single row, `watch` has seeded the others.
                return samples

    def _read_each(self, keys: list[Any], places: list[int], starters: list[Callable[[int], None]]) -> Any:
        samples = []
        for key, place, start in zip(keys, places, starters, strict=True):
            start(place)
            if not self._reads_many:
                samples.append(self.dataset[key])
            elif _is_list_of(one := self.dataset.__getitems__([key]), [key]):
                samples += one
            else:  # `__getitems__` makes one object of its samples, so the batch has one stream.
                starters[0](places[0])
                return self.dataset.__getitems__(keys)
        return samples

    def _held_for(self, key: Any) -> Held:
        """Only the member that has the sample is seeded, so a sample's cost does not grow with their number."""
        dataset: Any = self.dataset
        while self._is_concatenated and (_is_stock(dataset, Subset) or _is_stock(dataset, ConcatDataset)):
            if _is_stock(dataset, Subset):
                dataset, key = dataset.dataset, dataset.indices[key]
            else:
                key, ends = key % len(dataset), dataset.cumulative_sizes
                member = bisect_right(ends, key)
                dataset, key = dataset.datasets[member], key - (ends[member - 1] if member else 0)
        if id(dataset) not in self._held:
            self._held[id(dataset)] = Held(dataset)
        return self._held[id(dataset)]


def _is_stock(dataset: Any, kind: Any) -> bool:
    """Whether `dataset` reads its samples as the class `kind` does."""
    names = "__getitem__", "__getitems__"
    return all(getattr(type(dataset), name, None) is getattr(kind, name, None) for name in names)


def _is_list_of(samples: Any, rows: Sequence[Any]) -> bool:
    return isinstance(samples, list) and len(samples) == len(rows)


def _not_repeatable(what: str) -> UsageError:
    return UsageError(
        f"{what}, so the run could not be repeated or resumed. It draws from a generator that the loader cannot seed, "
        "such as a new np.random.default_rng(), or depends on its earlier calls. Draw from a global generator, or "
        "one that is kept as an attribute."
    )
