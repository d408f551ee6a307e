"""Tunes a process for being one of several replicas on a machine's CPU."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_OMP_PAUSE_SOFT = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 1 << 30
_LARGEST_REUSED_BLOCK = 32 << 20  # the most that glibc allows


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def limited_threads(count: int | None) -> Iterator[None]:
    """Leave the other cores to the other replicas for a pass, and take them back for the optimizer."""
    before = torch.get_num_threads()
    if count is None or count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def rest_threads() -> None:
    """OpenMP's threads spin for milliseconds after their last task, on cores that another process now needs."""
    if pause := c_function("omp_pause_resource_all"):
        pause(_OMP_PAUSE_SOFT)


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors' pages. It would return them after each step, and fault them in on the next."""
    chosen_by_user = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if not chosen_by_user and (mallopt := c_function("mallopt")):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BLOCK)


@functools.cache
def c_function(name: str) -> Any:
    """From the libraries that torch itself is linked with, or `None`."""
    return getattr(ctypes.CDLL(torch._C.__file__, use_errno=True), name, None)
