"""Reads a batch's samples, each on the random streams of its place in the epoch, and collates them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch.utils.data import Dataset, Subset, default_collate

from torchrelay.data.generators import Use
from torchrelay.data.streams import Generators

_WATCHED_SAMPLES = 16


class Task(NamedTuple):
    """All that a worker needs to make one batch."""

    stream: str  # names the seed and the epoch
    place: int  # of the batch's first sample in the epoch
    keys: list[Any]


@dataclass(eq=False)
class Fetcher(Dataset[Any]):
    """Maps a task to its batch.

    Seeding every generator takes as long as reading a small sample, so each is seeded only as far as the data set uses
    it, which the first samples show. If a later batch has used more, it is read again. The result is that of seeding
    them all.
    """

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool  # False for `batch_size=None`, where a task has one key

    def __post_init__(self) -> None:
        self._uses: dict[str, Use] = {}  # of the generators that have been drawn from
        self._reads_many = self.batched and _has_own_getitems(self.dataset)
        self._left_to_watch = 0 if self._reads_many else _WATCHED_SAMPLES

    @cached_property
    def generators(self) -> Generators:
        """Looked up on first use: in a worker, that is after `worker_init_fn`."""
        return Generators([self.dataset, self.collate])

    def __getitem__(self, task: Task) -> Any:
        return self.fetch(task, range(len(task.keys)))

    def fetch(self, task: Task, rows: Sequence[int]) -> Any:
        return self.collated(task, self.read(task, rows))

    def read(self, task: Task, rows: Sequence[int]) -> Any:
        """The samples at these ascending positions in the batch. A sample's values do not depend on the others read."""
        watched = min(self._left_to_watch, len(rows))
        self._left_to_watch -= watched
        first = [sample for row in rows[:watched] for sample in self._read_and_watch(task, [row])]
        rest = self._read_and_watch(task, rows[watched:]) if rows[watched:] else []
        return first + rest if first else rest

    def collated(self, task: Task, samples: Any) -> Any:
        if self.collate is not default_collate:
            self.generators.start(f"{task.stream} collate", task.place)
        return self.collate(samples if self.batched else samples[0])

    def _read_and_watch(self, task: Task, rows: Sequence[int]) -> Any:
        generators, uses = self.generators.by_name, self._uses
        while True:
            if len(rows) == 1 or (self._reads_many and not uses):
                self.generators.start(task.stream, task.place + rows[0])
            marks = {name: each.mark() for name, each in generators.items() if uses.get(name) is not Use.ALL}
            samples = self._read_on_streams(task, rows)
            found = {name: generators[name].use_since(mark) for name, mark in marks.items()}
            grown = {name: use for name, use in found.items() if use > uses.get(name, Use.NONE)}
            if not (isinstance(samples, list) and len(samples) == len(rows)):
                return samples  # `__getitems__` has made one object of them, so the batch has one stream.
            uses.update(grown)
            if not grown or len(rows) == 1:  # A single row's streams were started in full.
                return samples

    def _read_on_streams(self, task: Task, rows: Sequence[int]) -> Any:
        dataset, keys = self.dataset, [task.keys[row] for row in rows]
        if not self._uses or len(rows) == 1:
            return dataset.__getitems__(keys) if self._reads_many else [dataset[key] for key in keys]
        places, starts = [task.place + row for row in rows], []
        for name, use in self._uses.items():
            starts += self.generators.by_name[name].starts(f"{task.stream} {name}", places, use)
        started = zip(keys, zip(*starts, strict=False), strict=False)
        if self._reads_many:
            return [dataset.__getitems__([key])[0] for key, _ in started]
        return [dataset[key] for key, _ in started]


def _has_own_getitems(dataset: Any) -> bool:
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:  # which only passes the call on
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
