"""A `DataLoader` whose batches depend only on its seed, and that resumes in mid-epoch."""

from collections.abc import Generator, Iterator, Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset

from torchrelay._arguments import whole_number
from torchrelay._errors import MismatchError, UsageError
from torchrelay.data.fetching import Collator, Fetcher
from torchrelay.data.order import Progress, sampled_batches
from torchrelay.data.position import Batches, Position
from torchrelay.data.reader import Stream
from torchrelay.data.streams import StreamBatches
from torchrelay.data.workers import Workers

_Sample = TypeVar("_Sample")
_COUNTS = "seed", "epoch", "batch", "step"
_SAVED = *_COUNTS, "peeks", "left", "progress", "order", "version"
_MOST_READERS = 64  # by default
_MOST_PEEKS = 3  # in a row. A script that makes more takes its batches from `next(iter(loader))`, and needs new ones.
_NOTHING_LEFT = "The loader was resumed at its epoch's last batch, so this loop has none. Peek before the resume."


class DataLoader(torch.utils.data.DataLoader[_Sample]):
    """torch's `DataLoader`, made reproducible and resumable in mid-epoch.

    The order of an epoch depends only on the seed and the epoch. What a sample draws from torch's, NumPy's or Python's
    generator depends only on those and on its place in the epoch, and `collate_fn` has a stream for each batch. So the
    batches are the same for any `num_workers`, and the caller's generators never move. The workers outlive a SIGTERM
    or SIGUSR1 that is sent to the whole job, so that the script can save.

    An `IterableDataset`, or stream, is read in a fixed number of parts, so its batches too depend only on the seed and
    the epoch. It resumes from its own `state_dict` if that proves right, and is otherwise read again up to its place.

    Args:
        dataset: A data set or a stream. The arguments that follow it are torch's. A `sampler` or a `batch_sampler`
            runs on a seeded stream, after a call of its `set_epoch` if it has one.
        seed: `None` draws one from `generator`, or else from torch's global generator.
        shuffle_buffer: How many consecutive rows of a stream are shuffled together, rounded up to whole batches.
        readers: The number of parts in which a stream is read. It finds them in `get_worker_info`, whatever
            `num_workers` and the ranks are. By default it is the stream's `num_shards`, up to 64, or else 1.

    Example:
        loader = tr.DataLoader(range(10), batch_size=4, shuffle=True, seed=0)
        for step, batch in loader.steps(2):
            state = loader.state_dict()

        resumed = tr.DataLoader(range(10), batch_size=4, shuffle=True)
        resumed.load_state_dict(state)
        assert [step for step, batch in resumed.steps(5)] == [3, 4, 5]
    """

    def __init__(
        self,
        dataset: Dataset[_Sample],
        *args: Any,
        seed: int | None = None,
        shuffle_buffer: int = 0,
        readers: int | None = None,
        **kwargs: Any,
    ) -> None:
        name, is_stream = type(dataset).__name__, isinstance(dataset, IterableDataset)
        if not (is_stream or hasattr(dataset, "__getitem__")):
            raise UsageError(f"A {name} is not a data set. Yield its rows from a torch.utils.data.IterableDataset.")
        if is_stream and any(kwargs.get(key) not in (None, False) for key in ("shuffle", "sampler", "batch_sampler")):
            raise UsageError(f"{name} is a stream, with no indices to sample. To shuffle it, pass shuffle_buffer=.")
        if not is_stream and (shuffle_buffer or readers is not None):
            raise UsageError(f"shuffle_buffer and readers are for streams, and {name} has indices. Pass shuffle=True.")
        super().__init__(dataset, *args, **kwargs)
        self.shuffle_buffer = whole_number("shuffle_buffer", shuffle_buffer)
        shards = getattr(dataset, "num_shards", None) if is_stream and readers is None else None
        self._readers_are_unknown = is_stream and readers is None and not isinstance(shards, int)
        if is_stream and readers is None:
            readers = max(min(shards, _MOST_READERS), 1) if isinstance(shards, int) else 1
        self.readers = None if readers is None else whole_number("readers", readers, least=1)
        if not self.in_order:
            raise UsageError("With in_order=False the order depends on timing, and cannot be resumed. Leave it out.")
        self._seed_was_drawn = seed is None
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), generator=self.generator, device="cpu"))
        self._at = Position(whole_number("seed", seed))
        self._jumps = 0  # calls of `set_epoch` and `load_state_dict`, after which older loops move the position no more
        self._peek: tuple[Position, Position] | None = None  # before and after a loop that has had only one batch
        self._workers: Workers | None = None

    @property
    def seed(self) -> int:
        """The seed that was given, drawn or loaded."""
        return self._at.seed

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. It moves on when a `for` loop over the loader ends or is left."""
        return self._at.epoch + self._at.left

    @property
    def step(self) -> int:
        """The number of batches handed out, in all epochs."""
        return self._at.step

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. A loader that has just been resumed in that epoch keeps its place."""
        self._take_back_peek()
        at = self._at
        if whole_number("epoch", epoch) == at.epoch and (at.loaded or not at.batch):
            at.left = False
        elif epoch == self.epoch and at.left:
            self._jump(at.next_epoch())
        else:
            self._jump(Position(at.seed, int(epoch), step=at.step, version=at.version))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Yield one epoch, or after `load_state_dict` the rest of one.

        A loop that is left early ends its epoch. One that is left after its first batch is a peek, and moves nothing.
        """
        return self._iterate(self._own_batches())

    def steps(self, n: int) -> Iterator[tuple[int, Any]]:
        """Yield `(step, batch)` across epochs, from where the loader stands up to step `n`. Steps count from 1."""
        return self._steps(n, self._own_batches())

    def state_dict(self) -> dict[str, Any]:
        """Return the seed, the epoch and the counts of batches handed out, with what a resume is checked against."""
        state = {name: getattr(self._at, name) for name in _SAVED} | self._sizes()
        return state | {"peeks": 0} if self._peek else state  # A save shows that the open loop is no peek.

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Stand where the saved loader stood. Of a data set with indices, no sample before that place is read."""
        if missing := {*_COUNTS, "dataset_length", "batch_size", "order"} - state_dict.keys():
            raise MismatchError(f"This is not the state of a torchrelay.DataLoader: it has no {min(missing)!r}.")
        saved: Any = {"version": 1} | {name: state_dict[name] for name in _SAVED if name in state_dict}
        at = Position(**saved | {name: whole_number(name, saved[name]) for name in _COUNTS}).as_loaded()
        if at.order and len(at.order) == 2:  # Version 1 has the fingerprint's batch size beside it.
            at.order = [*at.order, state_dict["batch_size"]]
        changed = {name: size for name, size in self._sizes().items() if state_dict.get(name) != size}
        if self.batch_size and state_dict["batch_size"] and not (self.readers and at.batch):
            changed.pop("batch_size", None)
        if not at.batch:
            changed.pop("shuffle_buffer", None)
        has_grown = (changed.get("dataset_length") or 0) > (state_dict["dataset_length"] or 0)
        if has_grown and (at.left or not at.batch or Progress(*at.progress or ()).is_finished):
            del changed["dataset_length"]
            at.order = at.order and [at.order[0], "", at.order[2]]
            at.progress = list(Progress(is_finished=True)) if at.batch else None
        for name, size in changed.items():
            raise MismatchError(
                f"The loader cannot resume: its {name} is {size}, and was {state_dict.get(name)} when saved. Build it "
                "as it was, or leave it out of the resume and call loader.set_epoch to start a new epoch."
            )
        self._jump(at)

    def __getstate__(self) -> dict[str, Any]:
        """A copy stands where this loader does, as if resumed, and has no workers yet."""
        at = self._at.as_loaded() if self._at.batch or self._at.live else replace(self._at)
        return vars(self) | {"_at": at, "_peek": None, "_workers": None}

    def _sizes(self) -> dict[str, int | None]:
        length = len(self.dataset) if isinstance(self.dataset, Sized) and not self.readers else None
        sizes = {"readers": self.readers, "dataset_length": length, "batch_size": self.batch_size}
        return sizes | {"shuffle_buffer": self.shuffle_buffer if self.readers else None}

    def _own_batches(self) -> Batches:
        if self.readers:
            return StreamBatches(self, self._stream())
        if self._workers is None or not self.persistent_workers:
            fetcher = partial(Fetcher, self.dataset, self.collate_fn, self.batch_sampler is not None)
            self._workers = Workers(self, fetcher)
        return self._batches_from(self._workers)

    def _jump(self, at: Position) -> None:
        self._at, self._peek = at, None
        self._jumps += 1

    def _take_back_peek(self) -> bool:
        """Go back to before the last loop, if that has had only one batch. Return whether it was so."""
        peek, self._peek = self._peek, None
        if peek is None or peek[1] is not self._at:
            return False
        self._at = peek[0]
        self._at.peeks += 1
        return True

    # `shard` uses the rest, with batches that have only one rank's rows.

    def _stream(self) -> Stream:
        collate = Collator(self.collate_fn, batched=self.batch_size is not None)
        readers, size = self.readers or 1, self.batch_size or 1
        return Stream(self.dataset, readers, size, self.shuffle_buffer, self.worker_init_fn, collate)

    def _batches_from(self, workers: Workers) -> Batches:
        batched = self.batch_sampler is not None
        return partial(sampled_batches, self.batch_sampler if batched else self.sampler, batched, workers)

    def _replace_drawn_seed(self, seed: int) -> None:
        if self._seed_was_drawn and seed != self.seed:
            self._take_back_peek()
            self._jump(replace(self._at, seed=seed, order=None, live=None))

    def _iterate(self, batches: Batches) -> Iterator[Any]:
        outer = self._peek  # It is settled before the generator runs, where `zip(loader, loader)` would look like one.
        return self._loop(batches, outer if self._take_back_peek() else None)

    def _loop(self, batches: Batches, outer: tuple[Position, Position] | None) -> Generator[Any, None, str | None]:
        """`outer` is a loop that was taken for a peek, but may be the one that this loop peeks from."""
        before: Position | None = self._at
        jumps, at = self._jumps, self._at
        if at.left or (at.batch and not at.loaded):
            at = at.next_epoch()
        try:
            for batch, at in self._guarded(batches, at):  # noqa: B020
                if self._jumps == jumps:
                    at.peeks = before.peeks if before else 0
                    self._at, self._peek = at, (before, at) if before and before.peeks < _MOST_PEEKS else None
                before, outer = None, outer if before else None
                yield batch
        except GeneratorExit:
            if self._at is at and not self._take_back_peek():
                at.left = True
            elif outer and self._at is outer[0]:
                self._at, self._peek = outer[1], outer
            raise
        if self._jumps == jumps and (self._at.epoch <= at.epoch or self._at.batch):
            last = self._at if self._at.epoch > at.epoch else at  # Another loop may have begun a later epoch.
            self._at, self._peek = last.next_epoch(), None
            self._at.peeks = 0
        # A loop ignores this value, and a peek, which looks the same from here, shows it in its StopIteration.
        return _NOTHING_LEFT if before and at.batch else None

    def _steps(self, n: int, batches: Batches) -> Iterator[tuple[int, Any]]:
        n = whole_number("n", n)
        self._take_back_peek()
        while self.step < n:
            jumps, at = self._jumps, self._at
            for batch, at in self._guarded(batches, at):  # noqa: B020
                self._at, self._peek = at, None
                yield at.step, batch
                if self._jumps != jumps or at.step == n:
                    break
            else:
                if not at.batch:
                    raise UsageError(
                        f"The loader has no batch in an epoch, so it cannot reach step {n}. With drop_last=True, the "
                        "data set must fill at least one batch."
                    )
                self._at = at.next_epoch()

    def _guarded(self, batches: Batches, at: Position) -> Iterator[tuple[Any, Position]]:
        """A sampler or a stream that has raised would look finished, so the next loop starts it as a resume does."""
        try:
            for batch, at in batches(at):  # noqa: B020
                yield batch, at
        except (Exception, KeyboardInterrupt):
            if self._at is at or not at.batch:
                self._at = at.as_loaded()
            raise
