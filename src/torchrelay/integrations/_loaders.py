"""Lets the loader of another library's loop say where it stands, and go back there in a resumed run.

The order stays the stock trainer's: the sampler runs on the generators that it would run on without us.
"""

import copy
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import torchrelay as tr
from torchrelay.data.fetching import Fetcher, Task
from torchrelay.data.generators import Generators, Held
from torchrelay.data.order import digest_of
from torchrelay.data.workers import Workers
from torchrelay.integrations._shared import plain

Position = dict[str, Any]  # plain data, which `torch.load` takes
_USE_OURS = "For a run that resumes anywhere, change torch.utils.data.DataLoader(...) to torchrelay.DataLoader(...)."


def resumable(loader: Any) -> "Resumable":
    if isinstance(loader, Resumable):
        loader = loader.loader
    if isinstance(loader, tr.DataLoader):
        return Seeded(loader)
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return _Stateful(loader)
    is_stock = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return Sampled(loader) if is_stock and not isinstance(loader.dataset, IterableDataset) else Resumable(loader)


class Resumable:
    """Stands in for a loader. This class serves any iterable, which a resume reads again from the start of the pass."""

    def __init__(self, loader: Any) -> None:
        vars(self)["loader"] = loader
        parts = "dataset", "collate_fn", "generator", "sampler", "batch_sampler"
        self._held = Held([getattr(loader, name, None) for name in parts] if isinstance(loader, DataLoader) else loader)
        self._notes: dict[str, Any] = {}  # where the generators stood at the start of the pass, and before a fetch
        self._passes = self._fetches = 0  # The fetch that finds the end counts too.
        self._is_exhausted = self._is_held = False
        self._resumed: Iterator[Any] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.loader if isinstance(self.loader, DataLoader) else self)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") and name != "_iterator":  # Lightning ends persistent workers through that one.
            vars(self)[name] = value
        else:
            setattr(self.loader, name, value)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        resumed, self._resumed = self._resumed, None
        return iter(()) if self._is_held else resumed or self._counted(self._begin())

    def hold(self, is_held: bool) -> None:
        """A loader that is held gives nothing, so a pass that is begun before the resume moves nothing."""
        self._is_held = is_held

    def end_pass(self) -> None:
        """A loop that resumes after an epoch's last batch may never ask for the rest of that epoch."""
        self._resumed = None

    @property
    def is_exhausted(self) -> bool:
        return self._is_exhausted

    def position(self, *, reads_ahead: bool, is_finished: bool) -> Position:
        """Where the loop stands. If it `reads_ahead`, it has not used the last fetch yet."""
        is_ahead = reads_ahead and not is_finished and self._fetches > 0
        counts = {"passes": self._passes, "fetches": self._fetches - is_ahead, "is_ahead": is_ahead}
        notes = plain(self._notes | {"now": self._note(), "state": None})
        return notes | counts | {"kind": self._kind(), "is_finished": is_finished}

    def resume(self, at: Position) -> None:
        """Have the next `iter` go on from `at`. The caller then puts the global generators back."""
        if at.get("kind", self._kind()) != self._kind():
            if not at["is_finished"]:
                raise tr.MismatchError(
                    "The run was saved in mid-epoch with another kind of loader, so rows would be repeated or dropped. "
                    "Finish the epoch with that loader, or resume from the end of an epoch."
                )
            self._passes = at["passes"]
        elif at["passes"]:
            self._passes, self._notes = at["passes"] - 1, {}
            batches = self._counted(self._catch_up(at))
            self._fetches = at["fetches"]
            if not at["is_finished"]:
                self._resumed = chain(list(islice(batches, at["is_ahead"])), batches)
            self._put_back_finally(at)

    def _kind(self) -> str:
        return "stream"

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        end = object()
        while not self._is_exhausted:
            self._notes["before"] = self._note()
            self._before_fetch()
            batch = next(batches, end)
            self._fetches, self._is_exhausted = self._fetches + 1, batch is end
            if batch is not end:
                yield batch

    def _before_fetch(self) -> None:
        self._notes.setdefault("first", self._notes["before"])

    def _begin(self) -> Iterator[Any]:
        self._passes, self._fetches, self._is_exhausted = self._passes + 1, 0, False
        self._notes = {"start": self._note()}
        return self._open()

    def _open(self) -> Iterator[Any]:
        return iter(self.loader)

    def _generators(self) -> Generators:
        self._held.update()
        return Generators.of_process() | self._held.generators

    def _note(self) -> Any:
        return self._generators().states()

    def _put_back(self, states: dict[str, Any] | None) -> None:
        generators = self._generators()
        generators.set_states({name: state for name, state in (states or {}).items() if name in generators})

    def _put_back_finally(self, at: Position) -> None:
        self._put_back(at.get("now"))

    def _catch_up(self, at: Position) -> Iterator[Any]:
        """Begin the saved pass again, and return its batches from the saved place on."""
        self._start_lasting_workers(at)
        if at["is_finished"]:
            self._passes += 1
            return iter(())
        self._put_back(at.get("start"))
        batches = self._begin()
        self._put_back(at.get("first"))
        self._notes["first"] = self._note()
        count, before = sum(1 for _ in islice(batches, min(at["fetches"], 1))), _digest(Generators.of_process())
        if count + sum(1 for _ in islice(batches, at["fetches"] - count)) < at["fetches"]:
            raise _other_order(self.loader)
        if "start" in at and before != _digest(Generators.of_process()):
            raise tr.MismatchError(
                f"{_name(self.loader)} draws from the global generators between the steps, so it cannot be read again "
                f"up to the saved batch. Resume from the end of an epoch. {_USE_OURS}"
            )
        self._put_back(at["before"] if at["is_ahead"] else at.get("now"))
        return batches

    def _start_lasting_workers(self, at: Position) -> None:
        """Persistent workers are seeded once, so the unbroken run's later passes draw no seed for them."""
        if not getattr(self.loader, "persistent_workers", False) or at["passes"] + at["is_finished"] == 1:
            return
        if "start" in at and _workers_draw(self.loader):
            raise tr.MismatchError(
                f"The persistent workers of {_name(self.loader)} draw random numbers, and no checkpoint has their "
                f"generators. To go on with other draws, leave persistent_workers=True out. {_USE_OURS}"
            )
        self._open()


class Sampled(Resumable):
    """torch's loader of a data set with indices. A resume runs the sampler again, and reads no sample twice.

    That is unless its workers draw random numbers, since their generators have to get where they were.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._keys = _Keys(getattr(loader, self._slot), self._before_first_key)
        self._first: Any = None

    def position(self, *, reads_ahead: bool, is_finished: bool) -> Position:
        at = super().position(reads_ahead=reads_ahead, is_finished=is_finished)
        return at | {"keys": self._keys.digest(at["fetches"]), "length": self._length()}

    def _kind(self) -> str:
        return "sampled"

    def _length(self) -> int | None:
        with suppress(TypeError):
            return len(self.loader)
        return None

    def _before_first_key(self) -> None:
        self._put_back(self._first)
        self._notes["first"], self._first = self._note(), None

    def _before_fetch(self) -> None:
        pass  # With workers, the sampler has run by then.

    def _open(self) -> Iterator[Any]:
        vars(self.loader)[self._slot] = self._keys
        try:
            return iter(self.loader)
        finally:
            vars(self.loader)[self._slot] = self._keys.sampler

    def _catch_up(self, at: Position) -> Iterator[Any]:
        count, keys = at["fetches"], self._keys
        keys.is_muted = True
        self._start_lasting_workers(at)
        keys.is_muted = False
        is_read_again = not at["is_finished"] and self._must_be_read_again()
        keys.skipped = count if self.loader.num_workers and not is_read_again else 0
        self._put_back(at.get("start"))
        self._first = at.get("first")
        batches = self._begin()
        if is_read_again:
            deque(islice(batches, count), maxlen=0)
        elif not self.loader.num_workers:
            deque(islice(keys.rest, count), maxlen=0)
        # Between epochs the loader may have been changed on purpose.
        is_new = at["is_finished"] and (at.get("length") != self._length() or at.get("is_replaced"))
        if not is_new and at.get("keys") not in (None, keys.digest(count)):
            raise _other_order(self.loader)
        if not self.loader.num_workers:
            if keys.last is not None and at.get("now", {}).keys() - self._generators().keys() - {"cuda"}:
                # The data set or the collator makes its generator on first use.
                is_batch = self._slot == "batch_sampler"
                Fetcher(self.dataset, self.collate_fn, is_batch)[Task("", 0, keys.last if is_batch else [keys.last])]
            self._put_back(at.get("before") if at["is_ahead"] else None)
        return batches

    def _put_back_finally(self, at: Position) -> None:
        if at["is_finished"] or not self.loader.num_workers:  # Workers have had the sampler run ahead by itself.
            super()._put_back_finally(at)

    def _must_be_read_again(self) -> bool:
        return bool(self.loader.num_workers) and _workers_draw(self.loader)


class SampledBySeed(Sampled):
    """The same with `torchrelay.DataLoader`'s workers, whose draws depend only on the seed and the sample's place."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        super().__init__(loader)
        self._seed, self._is_batched = seed, self._slot == "batch_sampler"
        self._workers = Workers(loader, partial(Fetcher, loader.dataset, loader.collate_fn, self._is_batched))

    def _open(self) -> Iterator[Any]:
        if self._passes == 1 or not self.loader.persistent_workers:
            # torch's loader draws its workers' seed here, and the sampler's order depends on that.
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        keys, stream = iter(self._keys), f"{self._seed} {self._passes}"
        tasks = (
            Task(stream, self._keys.rows - len(batch), batch)
            for batch in (list(each) if self._is_batched else [each] for each in keys)
        )
        first = list(islice(tasks, 1))  # Now, as torch's workers would ask for it.
        return self._workers.run(chain(first, tasks), self._seed)

    def _start_lasting_workers(self, at: Position) -> None:
        pass

    def _must_be_read_again(self) -> bool:
        return False


class _Keys:
    """Passes a sampler's keys on, other than the first `skipped` batches, and keeps a running digest of them."""

    def __init__(self, sampler: Any, before_first: Any) -> None:
        self.sampler, self._before_first = sampler, before_first
        self.skipped, self.is_muted = 0, False
        self.rest: Iterator[Any] = iter(())
        self.rows = 0  # so far in this pass
        self.last: Any = None
        self._digests = array("Q", [0])

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.rest = iter(()) if self.is_muted else self._run(iter(self.sampler))
        return self.rest

    def digest(self, batches: int) -> str:
        return f"{self._digests[min(batches, len(self._digests) - 1)]:016x}"

    def _run(self, batches: Iterator[Any]) -> Iterator[Any]:
        skipped, self.skipped, self.rows, self._digests = self.skipped, 0, 0, array("Q", [0])
        self._before_first()
        for index, self.last in enumerate(batches):
            self._digests.append(digest_of([self._digests[-1], self.last]))
            self.rows += len(self.last) if hasattr(self.last, "__len__") else 1
            if index >= skipped:
                yield self.last


class _Stateful(Resumable):
    """A loader that saves its own place."""

    def _kind(self) -> str:
        return type(self.loader).__name__

    def _note(self) -> Any:
        return None

    def position(self, *, reads_ahead: bool, is_finished: bool) -> Position:
        at = super().position(reads_ahead=reads_ahead, is_finished=is_finished)
        return at | {"state": self._notes.get("state") if at["is_ahead"] else self._state()}

    def _state(self) -> Any:
        return self.loader.state_dict()

    def _before_fetch(self) -> None:
        try:
            len(self.loader)
        except TypeError:  # Lightning reads one batch ahead of such a loader.
            self._notes["state"] = copy.deepcopy(self.loader.state_dict())

    def _catch_up(self, at: Position) -> Iterator[Any]:
        if at["state"] is None:
            raise tr.MismatchError(f"{_name(self.loader)} was saved a batch too late to be resumed. {_USE_OURS}")
        self.loader.load_state_dict(at["state"])
        batches = self._begin()
        if at["is_finished"]:
            next(batches, None)  # It has not seen the end of its epoch yet, and would begin the next with none left.
        return batches


class Seeded(_Stateful):
    """A `torchrelay.DataLoader`. Each pass is one of its epochs, however the loop has left the last."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._epoch: int | None = None  # of the pass in progress
        self._last = loader.state_dict()  # after the last batch

    def _kind(self) -> str:
        return "seeded"

    def _before_fetch(self) -> None:
        self._notes["state"] = self._last

    def _state(self) -> Any:
        return self._last  # The loader's own changes when its loop is left.

    def _open(self) -> Iterator[Any]:
        self._last = self.loader.state_dict()
        return map(self._passed, self.loader)

    def _passed(self, batch: Any) -> Any:
        self._last = self.loader.state_dict()
        return batch

    def position(self, *, reads_ahead: bool, is_finished: bool) -> Position:
        return super().position(reads_ahead=reads_ahead, is_finished=is_finished) | {"epoch": self._epoch}

    def _begin(self) -> Iterator[Any]:
        is_unused = self._epoch is None or not self._fetches  # Lightning may start a pass twice.
        self._epoch = (self.loader.epoch if self._epoch is None else self._epoch) + (not is_unused)
        self.loader.set_epoch(self._epoch)
        return super()._begin()

    def _catch_up(self, at: Position) -> Iterator[Any]:
        if at["state"] is None:  # Another strategy has saved the run, with a loader that has no state.
            raise _other_order(self.loader)
        self.loader.load_state_dict(at["state"] | {"left": at["is_finished"] and bool(at["state"]["batch"])})
        self._epoch, self._fetches = at.get("epoch", at["state"]["epoch"] - (not at["state"]["batch"])), 0
        self._last = at["state"]
        return iter(()) if at["is_finished"] else self._begin()


def _workers_draw(loader: DataLoader[Any]) -> bool:
    """Whether a worker draws random numbers for a batch. A worker is asked, since a data set may not run elsewhere."""
    trial, watch = copy.copy(loader), _DrawWatch(loader.worker_init_fn, loader.collate_fn)
    vars(trial).update(worker_init_fn=watch.start, collate_fn=watch.has_drawn, generator=torch.Generator())
    vars(trial).update(persistent_workers=False, pin_memory=False, num_workers=1)
    if not isinstance(loader.dataset, IterableDataset):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        with suppress(Exception):  # The real one must not move, but not every sampler can be copied.
            vars(trial)[name] = copy.deepcopy(getattr(loader, name), {id(loader.dataset): loader.dataset})
    return any(islice(trial, 4))


class _DrawWatch:
    def __init__(self, worker_init_fn: Any, collate: Any) -> None:
        self._worker_init_fn, self._collate = worker_init_fn, collate

    def start(self, worker: int) -> None:
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)
        self._held = Held([get_worker_info().dataset, self._collate])  # type: ignore[union-attr]
        self._before = _digest(Generators.of_process() | self._held.generators)

    def has_drawn(self, samples: Any) -> bool:
        self._collate(samples)
        self._held.update()
        return self._before != _digest(Generators.of_process() | self._held.generators)


def _digest(generators: Generators) -> int:
    return digest_of(generators.states())


def _name(loader: Any) -> str:
    return f"the loader of {type(loader.dataset).__name__}" if hasattr(loader, "dataset") else type(loader).__name__


def _other_order(loader: Any) -> tr.MismatchError:
    return tr.MismatchError(
        f"The run cannot resume: {_name(loader)} does not give the batches that it gave in the saved epoch. Give it "
        "the same data and batch size, and a sampler whose order depends only on its generators and on set_epoch."
    )
