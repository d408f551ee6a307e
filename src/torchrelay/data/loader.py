"""A `DataLoader` whose batches depend only on its seed, and that resumes in mid-epoch."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sized
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset

from torchrelay._arguments import whole_number
from torchrelay._errors import MismatchError, UsageError
from torchrelay.data.fetching import Fetcher, Task
from torchrelay.data.order import Fingerprint, Order
from torchrelay.data.workers import Workers

_Sample = TypeVar("_Sample")


@dataclass
class _Position:
    seed: int
    epoch: int = 0
    batch: int = 0  # batches handed out in this epoch
    step: int = 0  # batches handed out in all epochs


class DataLoader(torch.utils.data.DataLoader[_Sample]):
    """torch's `DataLoader` for map-style data sets, made reproducible and resumable in mid-epoch.

    The order of an epoch depends only on the seed and the epoch. What a sample draws from torch's, NumPy's or Python's
    generator depends only on those and on its place in the epoch, and `collate_fn` has a stream for each batch. So the
    batches are the same for any `num_workers`, and the caller's generators never move. The workers outlive a SIGTERM
    or SIGUSR1 that is sent to the whole job, so that the script can save.

    Args:
        dataset: A map-style data set. The arguments that follow it are torch's. A `sampler` or a `batch_sampler` runs
            on a seeded stream, after a call of its `set_epoch` if it has one.
        seed: `None` draws one from `generator`, or else from torch's global generator.

    Example:
        loader = tr.DataLoader(range(10), batch_size=4, shuffle=True, seed=0)
        for step, batch in loader.steps(2):
            state = loader.state_dict()

        resumed = tr.DataLoader(range(10), batch_size=4, shuffle=True)
        resumed.load_state_dict(state)
        assert [step for step, batch in resumed.steps(5)] == [3, 4, 5]
    """

    def __init__(self, dataset: Dataset[_Sample], *args: Any, seed: int | None = None, **kwargs: Any) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise UsageError(
                f"{type(dataset).__name__} is an iterable data set, which cannot be resumed without reading it again. "
                "Give it __getitem__ and __len__, or use torch.utils.data.DataLoader."
            )
        super().__init__(dataset, *args, **kwargs)
        if not self.in_order:
            raise UsageError("in_order=False makes the order depend on the workers' timing, so it cannot be resumed.")
        self._seed_was_drawn = seed is None
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), generator=self.generator, device="cpu"))
        self._position = _Position(whole_number("seed", seed))
        self._fingerprint: Fingerprint | None = None  # of the last epoch begun
        self._unverified = False  # whether that came from a saved state, and the sampler has yet to match it
        self._tasks: Iterator[Task] | None = None  # those left in the epoch, once it has begun in this process
        self._workers: Workers | None = None

    @property
    def seed(self) -> int:
        """The seed that was given, drawn or loaded."""
        return self._position.seed

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. It moves on when a loop over the loader ends."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """The number of batches handed out, in all epochs."""
        return self._position.step

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A loader that has just been resumed in that epoch keeps its place."""
        if whole_number("epoch", epoch) != self.epoch or self._tasks is not None:
            self._position.epoch, self._position.batch, self._tasks = int(epoch), 0, None
            self._fingerprint, self._unverified = None, False

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """One epoch, or after `load_state_dict` the rest of one. A loop that was left early ends its epoch."""
        return self._iterate(self._own_workers())

    def steps(self, n: int) -> Iterator[tuple[int, Any]]:
        """Yield `(step, batch)` across epochs, from where the loader stands up to step `n`. Steps count from 1."""
        return self._steps(n, self._own_workers())

    def state_dict(self) -> dict[str, Any]:
        """The seed, the epoch and the counts of batches handed out, with what a resume is checked against."""
        order = self._fingerprint and list(self._fingerprint)
        return asdict(self._position) | self._sizes() | {"order": order}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue after the last batch that the saved loader handed out. No sample before it is read."""
        if missing := self.state_dict().keys() - state_dict.keys():
            raise MismatchError(f"This is not the state of a torchrelay.DataLoader: it has no {min(missing)!r}.")
        for name, size in self._sizes().items():
            if state_dict[name] != size:
                raise MismatchError(
                    f"The loader cannot resume: its {name} is {size}, and was {state_dict[name]} when saved. Build it "
                    "as it was, or leave it out of the resume and call loader.set_epoch to start a new epoch."
                )
        self._position = _Position(*(whole_number(field.name, state_dict[field.name]) for field in fields(_Position)))
        self._fingerprint = state_dict["order"] and Fingerprint(*state_dict["order"])
        self._unverified, self._tasks = True, None

    def __getstate__(self) -> dict[str, Any]:
        """A copy stands where this loader does, as if resumed, and has no workers yet."""
        unverified = self._unverified or self._tasks is not None
        fresh = {"_position": copy.copy(self._position), "_unverified": unverified, "_tasks": None, "_workers": None}
        return vars(self) | fresh

    def _sizes(self) -> dict[str, int | None]:
        length = len(self.dataset) if isinstance(self.dataset, Sized) else None
        return {"dataset_length": length, "batch_size": self.batch_size}

    def _own_workers(self) -> Workers:
        if self._workers is None or not self.persistent_workers:
            fetcher = partial(Fetcher, self.dataset, self.collate_fn, self.batch_sampler is not None)
            self._workers = Workers(self, fetcher)
        return self._workers

    # `shard` uses these three, with workers that read only one rank's rows.

    def _replace_drawn_seed(self, seed: int) -> None:
        if self._seed_was_drawn and seed != self.seed:
            self._position.seed, self._fingerprint, self._tasks = seed, None, None

    def _iterate(self, workers: Workers) -> Iterator[Any]:
        if self._tasks is not None and self._position.batch:
            self._end_epoch()
        yield from self._rest_of_epoch(workers)

    def _steps(self, n: int, workers: Workers) -> Iterator[tuple[int, Any]]:
        n = whole_number("n", n)
        while self.step < n:
            from_start, before = self._position.batch == 0, self.step
            for batch in itertools.islice(self._rest_of_epoch(workers), n - self.step):
                yield self.step, batch
            if from_start and self.step == before:
                raise UsageError(
                    f"The loader has no batch in an epoch, so it cannot reach step {n}. With drop_last=True, the data "
                    "set must fill at least one batch."
                )

    def _rest_of_epoch(self, workers: Workers) -> Iterator[Any]:
        # The workers read ahead on a copy of the tee, so `tasks` stands at the first batch not yet handed out.
        tasks = self._tasks = copy.copy(self._tasks or itertools.tee(self._begin(), 1)[0])
        try:
            for batch in workers.run(copy.copy(tasks), self.seed + self.epoch):
                next(tasks)
                if self._tasks is tasks:  # Otherwise a newer loop, or a loaded state, has taken over the position.
                    self._position.batch += 1
                    self._position.step += 1
                yield batch
        except (Exception, KeyboardInterrupt):
            if self._tasks is tasks:  # If the sampler raised, its iterator would now look like the end of the epoch.
                self._tasks, self._unverified = None, True
            raise
        if self._tasks is tasks:
            self._end_epoch()

    def _begin(self) -> Iterator[Task]:
        batched = self.batch_sampler is not None
        order = Order(self.batch_sampler if batched else self.sampler, batched, self.seed)
        if self._unverified and self._fingerprint:
            self._fingerprint, tasks = order.resume(self.epoch, self._position.batch, self._fingerprint, self.step)
        else:
            self._fingerprint, tasks = order.tasks(self.epoch, self._position.batch)
        self._unverified = False
        return tasks

    def _end_epoch(self) -> None:
        self._position.epoch, self._position.batch, self._tasks = self.epoch + 1, 0, None
