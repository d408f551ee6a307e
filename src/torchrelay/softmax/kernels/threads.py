"""Runs a compiled kernel on several threads at once.

After each operation PyTorch's OpenMP threads spin for a while, and any other thread has to fight them for a core. So
on Linux those same threads run the kernel. Elsewhere, and after a fork, which OpenMP does not survive, a pool does.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torchrelay import _os


def run(function: Any, job: int, shares: int) -> None:
    """Call `function(job)` on up to `torch.get_num_threads()` threads, without the GIL, until no share is left."""
    if shares == 1:
        function.ctypes(job)
    elif _openmp_parallel is not None:
        # Ask for the whole team, as PyTorch does: the runtime would end the threads that a smaller team leaves out.
        _openmp_parallel(function.address, job, torch.get_num_threads(), 0)
    else:
        _run_on_pool(function.ctypes, job, shares)


def _run_on_pool(function: Any, job: int, shares: int) -> None:
    helpers = []
    try:
        for _ in range(shares - 1):
            helpers.append(_pool.submit(function, job))
    except RuntimeError:
        pass  # The interpreter is exiting, or may start no more threads. The caller takes the shares that are left.
    finally:
        function(job)
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchrelay-softmax")


def _forget_parent_threads() -> None:
    global _openmp_parallel, _pool
    _openmp_parallel, _pool = None, _new_pool()


_openmp_parallel = _os.openmp_parallel() if torch.backends.openmp.is_available() else None
_pool = _new_pool()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent_threads)
