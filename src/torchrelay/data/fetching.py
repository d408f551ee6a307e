"""Reads a batch's samples, each on the random streams of its place in the epoch, and collates them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch.utils.data import Dataset, Subset, default_collate

from torchrelay.data.generators import Generators

_WATCHED_SAMPLES = 16


class Task(NamedTuple):
    """All that a worker needs to make one batch."""

    stream: str  # names the seed and the epoch
    place: int  # of the batch's first sample in the epoch
    keys: list[Any]


@dataclass(eq=False)
class Fetcher(Dataset[Any]):
    """Maps a task to its batch.

    Seeding every generator takes as long as reading a small sample, so only those are seeded that the data set has
    drawn from. A batch that draws from another is read again, so the result is that of seeding them all.
    """

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool  # False for `batch_size=None`, where a task has one key

    def __post_init__(self) -> None:
        self._used = Generators()  # those that have been drawn from
        self._reads_many = self.batched and _has_own_getitems(self.dataset)
        self._left_to_watch = 0 if self._reads_many else _WATCHED_SAMPLES

    @cached_property
    def generators(self) -> Generators:
        """The generators are looked up on first use, which in a worker is after `worker_init_fn`."""
        return Generators.of([self.dataset, self.collate])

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
            self.generators.starter(f"{task.stream} collate")(task.place)
        return self.collate(samples if self.batched else samples[0])

    def _read_and_watch(self, task: Task, rows: Sequence[int]) -> Any:
        while True:
            unused = Generators({name: each for name, each in self.generators.items() if name not in self._used})
            drawn_from = unused.watch(task.stream, task.place + rows[0])
            samples = self._read_on_streams(task, rows)
            if not (isinstance(samples, list) and len(samples) == len(rows)):
                return samples  # `__getitems__` has made one object of them, so the batch has one stream.
            self._used.update(new := {name: unused[name] for name in drawn_from()})
            if not new or len(rows) == 1:  # For a single row, `watch` has seeded the others.
                return samples

    def _read_on_streams(self, task: Task, rows: Sequence[int]) -> Any:
        dataset, keys = self.dataset, [task.keys[row] for row in rows]
        if not self._used:
            return dataset.__getitems__(keys) if self._reads_many else [dataset[key] for key in keys]
        start, samples = self._used.starter(task.stream), []
        for row, key in zip(rows, keys, strict=True):
            start(task.place + row)
            samples.append(dataset.__getitems__([key])[0] if self._reads_many else dataset[key])
        return samples


def _has_own_getitems(dataset: Any) -> bool:
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:  # which only passes the call on
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
