"""Keeps a back end's event loop working while the interpreter shuts down, as it does during a last background save.

The loop looks up host names in a thread pool, and Python closes every pool before it waits for other threads.
"""

import functools
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class _Pool(ThreadPoolExecutor):
    """Once it has been closed, it does the work in the thread that asks."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        try:
            return super().submit(function, *arguments, **keywords)
        except RuntimeError:
            future: Future[Any] = Future()
        try:
            future.set_result(function(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


@functools.cache
def outlast_shutdown(loop: AbstractEventLoop) -> None:
    loop.set_default_executor(_Pool(thread_name_prefix="asyncio"))
