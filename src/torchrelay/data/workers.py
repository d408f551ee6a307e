"""Runs a fetcher, here or in torch's loader workers, which outlive a signal to the whole job but not their caller."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import connection, resource_tracker, util
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from torchrelay._torch import private
from torchrelay.data.fetching import Fetcher, Task
from torchrelay.data.generators import Generators

_JOB_SIGNALS = {signal.SIGTERM, signal.SIGUSR1} if os.name == "posix" else set()
SHARED_SETTINGS = ("num_workers", "pin_memory", "timeout", "prefetch_factor", "persistent_workers")


class Workers:
    """Turns tasks into batches with `loader`'s settings, and keeps persistent workers from one epoch to the next."""

    def __init__(self, loader: DataLoader[Any], make_fetcher: Callable[[], Fetcher]) -> None:
        self._settings = {name: getattr(loader, name) for name in SHARED_SETTINGS}
        self._context = _context(loader) if loader.num_workers else None
        self._worker_init_fn = loader.worker_init_fn
        self._make_fetcher = make_fetcher
        self._idle: DataLoader[Any] | None = None

    def run(self, tasks: Iterator[Task], seed: int) -> Iterator[Any]:
        """Yield each task's batch. `seed` serves what a worker draws outside any sample, as in `worker_init_fn`."""
        inner, self._idle = self._inner_loader(seed) if self._idle is None else self._idle, None
        inner.sampler.tasks = tasks  # type: ignore[attr-defined]
        try:
            with _job_signals_held(self._context):
                batches = iter(inner)
            yield from batches
        except GeneratorExit:
            self._keep(inner)
            raise
        self._keep(inner)

    def _keep(self, inner: DataLoader[Any]) -> None:
        self._idle = inner if inner.persistent_workers else None

    def _inner_loader(self, seed: int) -> DataLoader[Any]:
        fetcher = self._make_fetcher()
        return DataLoader(
            fetcher if self._context else _InCaller(fetcher),
            batch_size=None,
            sampler=_TaskSampler(),
            collate_fn=unchanged,
            worker_init_fn=_WorkerSetup(self._worker_init_fn) if self._context else None,
            multiprocessing_context=self._context,
            generator=torch.Generator().manual_seed(seed % 2**63),
            **self._settings,
        )


def in_a_worker(loader: DataLoader[Any]) -> Callable[..., Iterator[Any]]:
    """Return a function that starts one worker with `loader`'s settings, and gives what a generator yields in it."""
    context, timeout, prefetch_factor = _context(loader), loader.timeout, loader.prefetch_factor
    is_stock = loader.collate_fn is default_collate

    def start(dataset: Any, generate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        inner = DataLoader(
            _Generated(dataset, generate, is_stock),
            batch_size=None,
            num_workers=1,
            collate_fn=unchanged,
            timeout=timeout,
            worker_init_fn=_WorkerSetup(None),
            multiprocessing_context=context,
            generator=torch.Generator(),
            prefetch_factor=prefetch_factor,
        )
        with _job_signals_held(context):
            return iter(inner)

    return start


@dataclass
class _Generated(torch.utils.data.IterableDataset[Any]):
    dataset: Any  # the user's, which `_WorkerSetup` shows to the worker
    generate: Callable[[], Iterator[Any]]
    hides_worker: bool  # from torch's default collation, which would put every batch in shared memory

    def __iter__(self) -> Iterator[Any]:
        with private.as_loader_worker(None if self.hides_worker else get_worker_info()):
            yield from self.generate()


class _TaskSampler:
    tasks: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class _InCaller(torch.utils.data.Dataset[Any]):
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher

    def __getitem__(self, task: Task) -> Any:
        with Generators.of_process().preserved():
            return self._fetcher[task]


def unchanged(batch: Any) -> Any:
    return batch


def _context(loader: DataLoader[Any]) -> Any:
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    context = loader.multiprocessing_context or multiprocessing.get_context(method)
    # A fork server would die of the job's signal, and torch's workers end when their parent does.
    return multiprocessing.get_context("spawn") if context.get_start_method() == "forkserver" else context


@contextmanager
def _job_signals_held(context: Any) -> Iterator[None]:
    """Block the job's signals. Workers inherit the mask, which protects them until they have their handlers."""
    if context is None or not _JOB_SIGNALS:
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    try:
        if context.get_start_method() == "spawn":
            resource_tracker.ensure_running()  # Starting it unblocks SIGTERM.
            signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _WorkerSetup:
    """The workers' `worker_init_fn`.

    torch ends a stuck worker with SIGTERM, and Python ends all of them so at exit. Ours ignore it, so they watch a
    pipe, which is written to at exit, or once torch's iterator has tried to stop them and has dropped this object.
    """

    def __init__(self, worker_init_fn: Callable[[int], None] | None) -> None:
        self._worker_init_fn = worker_init_fn
        self._caller = os.getpid()
        self._stop, writer = multiprocessing.Pipe(duplex=False)
        # Unlike atexit, this also runs in a caller that multiprocessing started, and in no forked child.
        util.Finalize(self, _send_stop, (writer, self._stop), exitpriority=0)

    def __call__(self, worker_id: int) -> None:
        threading.Thread(target=self._exit_when_told_or_orphaned, daemon=True).start()
        for number in _JOB_SIGNALS:
            signal.signal(number, lambda *_: None)  # Programs that the data set starts would inherit SIG_IGN.
            signal.siginterrupt(number, False)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # The user's own, in place of the fetcher.
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)

    def _exit_when_told_or_orphaned(self) -> None:
        while os.getppid() == self._caller and not self._stop.poll(0.5):
            pass
        os._exit(0)


def _send_stop(writer: connection.Connection, reader: connection.Connection) -> None:
    with writer, reader:  # With the reader still open, the write cannot fail.
        writer.send_bytes(b"")
