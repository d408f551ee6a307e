"""Turns a kernel into a C function that any number of threads can call with one job."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
from numba import types

from torchrelay.softmax.compile_lock import lock
from torchrelay.softmax.kernels import simd, vector
from torchrelay.softmax.kernels.vector import Work

Kernel = Callable[[Work], None]

_SIGNATURE = types.void(types.int64)
_kernel: Any = None  # set for each copy of `_take_shares`
_compiled: dict[Kernel, Any] = {}


def compiled(kernel: Kernel) -> Any:
    """The numba `CFunc` for `kernel`, built or loaded on first use.

    Its argument is the address of some 64-bit integers: a counter that starts at 0, the positions in a share and in
    all, the floats of scratch for a share, the four addresses of `Work`, and its fields from `channels` on.
    """
    if kernel not in _compiled:
        with lock:
            if kernel not in _compiled:
                _compiled[kernel] = _compile(kernel)
    return _compiled[kernel]


def check_compiler() -> None:
    """Raise whatever keeps numba from compiling here."""
    compiled(_no_work)


@vector.inlined
def _no_work(work: Work) -> None:
    pass


def _take_shares(address: int) -> None:
    job = simd.integers_at(address)
    share_size, positions, scratch_size = job[1], job[2], job[3]
    source, grad, out = simd.floats_at(job[4]), simd.floats_at(job[5]), simd.floats_at(job[6])
    while True:
        share = simd.take_ticket(job, 0)
        start, stop = share * share_size, min((share + 1) * share_size, positions)
        if start >= positions:
            return
        scratch = simd.offset(simd.floats_at(job[7]), share * scratch_size)
        _kernel(Work(source, grad, out, scratch, start, stop, job[8], job[9], job[10], job[11] != 0, job[12] != 0))


def _compile(kernel: Kernel) -> Any:
    # numba's cache checks only this file for changes, and cannot recognise a closure from another process. So the
    # kernel goes in as a global, and the entry's name says which kernel it is, down to its source.
    take_shares = FunctionType(_take_shares.__code__, globals() | {"_kernel": kernel})
    take_shares.__qualname__ = f"{kernel.__name__}_{_source_digest(kernel)}"
    build = functools.partial(numba.cfunc, _SIGNATURE, **vector.OPTIONS)
    try:
        return build(cache=True)(take_shares)
    except Exception:
        # No folder is writable, the disk is full or an entry is damaged. Any other fault will come up again.
        return build(cache=False)(take_shares)


def _source_digest(kernel: Kernel) -> str:
    digest = hashlib.sha256()
    for part in (kernel, vector, simd):
        with open(inspect.getfile(part), "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()[:16]
