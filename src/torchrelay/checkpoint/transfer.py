"""Moves stored values into live tensors, in two stages, so that a damaged file changes nothing.

`read` fills new tensors and verifies the data that is meant for live ones. Only `overwrite` touches those. Their data
is read twice, the second time usually from the page cache, which costs less than holding a copy.
"""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrelay._errors import TorchrelayError
from torchrelay.checkpoint import memory
from torchrelay.checkpoint.rebuilding import is_plain, rebuild
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.native.values import Keys, spelled

_MOST_THREADS = 8

Job = tuple[int, Callable[[], object]]  # bytes to move, and how


class Transfer:
    """The tensors of one `load`."""

    def __init__(self, subject: object) -> None:
        self._subject = subject
        self._new: dict[Hashable, Tensor] = {}
        self._unread: list[tuple[LazyTensor, Tensor]] = []
        self._live: dict[Hashable, tuple[LazyTensor, Tensor]] = {}

    def new(self, saved: LazyTensor, device: torch.device | None = None, layout: Tensor | None = None) -> Tensor:
        """A tensor that `read` will fill, with the strides of `layout` if that has its shape. Ties stay tied."""
        device = device or torch.device("cpu")
        key = saved.identity, device
        if key not in self._new:
            dtype = memory.torch_dtype(saved.dtype)
            if layout is not None and layout.shape == saved.shape and not layout.is_contiguous():
                tensor = torch.empty_like(layout, dtype=dtype, device=device)
            else:
                tensor = torch.empty(saved.shape, dtype=dtype, device=device)
            self._new[key] = tensor
            self._unread.append((saved, tensor))
        return self._new[key]

    def into(self, saved: LazyTensor, live: Tensor) -> None:
        """Have `overwrite` fill `live`."""
        self._live[memory.identity(live)] = saved, live

    def value(self, saved: Any, keys: Keys, like: Any = None) -> Any:
        """A stored tree as live values. A tensor goes to the device of the one at its place in `like`, or the CPU."""
        if not is_plain(saved):
            raise TorchrelayError(
                f"{self._subject}: {spelled(keys)} holds objects that only unpickling could rebuild. "
                "Leave that target out, or use torch.load if you trust the file."
            )
        return rebuild(saved, like, self.new)

    def read(self) -> None:
        """Fill the new tensors, and verify the data that `overwrite` will use."""
        unread, self._unread = self._unread, []
        storages = {storage for saved, _ in self._live.values() for storage in saved.storages}
        jobs = [(storage.size, storage.verify) for storage in storages if storage.checksum and not storage.verified]
        _run([*jobs, *_copies(unread)], interruptible=True)

    def overwrite(self) -> None:
        """Fill the live tensors. Once begun, this goes on to the end even after Ctrl-C."""
        for saved, live in self._live.values():
            if isinstance(live, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
                live.materialize(saved.shape)
        # Autograd must notice, or a backward pass begun earlier would use the new values.
        torch.autograd.graph.increment_version([live for _, live in self._live.values()])
        _run(_copies(self._live.values()), interruptible=False)


def _copies(pairs: Iterable[tuple[LazyTensor, Tensor]]) -> list[Job]:
    pairs = list(pairs)
    # Our threads use the default stream, so the caller's streams must be done with this memory.
    for device in {tensor.device for _, tensor in pairs if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    return [(saved.nbytes, functools.partial(_copy, saved, tensor)) for saved, tensor in pairs]


def _copy(saved: LazyTensor, tensor: Tensor) -> None:
    dtype = memory.torch_dtype(saved.dtype)
    if tensor.dtype == dtype and memory.is_flat(tensor):
        return saved.read_into(memory.bytes_of(tensor))
    saved.verify()
    with torch.inference_mode():  # in which tensors of every kind may be written
        for corner, part, scratch in memory.staged(tensor.detach(), dtype):
            saved.fill(corner, np.frombuffer(memory.bytes_of(scratch), saved.dtype.bits).reshape(scratch.shape))
            # An expanded buffer has one element of memory for many.
            distinct = tuple(slice(None if stride else 1) for stride in part.stride())
            part[distinct].copy_(scratch[distinct])


def _run(jobs: list[Job], *, interruptible: bool) -> None:
    """Share the jobs among threads, the largest first so that the threads finish together."""
    queue = deque(job for _, job in sorted(jobs, key=lambda job: -job[0]))

    def work() -> None:
        while True:
            try:
                job = queue.popleft()
            except IndexError:
                return
            job()

    threads = min(_MOST_THREADS, max(2, torch.get_num_threads()))
    with ThreadPoolExecutor(threads, "torchrelay-load") as pool:
        try:
            for worker in [pool.submit(work) for _ in range(min(threads, len(jobs)))]:
                worker.result()
        finally:
            if interruptible:
                queue.clear()
