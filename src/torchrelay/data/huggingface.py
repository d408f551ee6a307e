"""What a reader has to know of the streams of the `datasets` library."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torchrelay.data.search import Search


def is_theirs(value: object) -> bool:
    return type(value).__module__.startswith("datasets.")


def has_shuffle_buffer(search: Search) -> bool:
    """Whether `shuffle` was called. The stream's state then leaves out rows that it has read and not yet given."""
    return any(type(value).__name__ == "BufferShuffledExamplesIterable" for value in search.objects.values())


@contextmanager
def without_threads() -> Iterator[None]:
    """Have `interleave_datasets` and `shuffle` read their sources on this thread.

    On their own threads, the sources' `map` functions would race each other, and the script, for the random
    generators. With no threads there is also no need for the seconds that the library sleeps after them.
    """
    module = sys.modules.get("datasets.iterable_dataset")
    if module is None or not hasattr(module, "concurrent"):
        yield
        return
    before = module.concurrent, getattr(module.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)
    futures = SimpleNamespace(**vars(module.concurrent.futures) | {"ThreadPoolExecutor": _AtOnce})
    vars(module)["concurrent"], module.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = SimpleNamespace(futures=futures), 0
    try:
        yield
    finally:
        vars(module)["concurrent"], module.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = before


class _AtOnce(Executor):
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args, **kwargs))
        return future
