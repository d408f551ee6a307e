"""Moves stored values into live tensors, in two stages, so that a damaged file changes nothing.

`read` fills new tensors and verifies the data that is meant for live ones. Only `overwrite` touches those. On a disk
their data is read twice, the second time usually from the page cache, which costs less than holding a copy. From a
store it is fetched once: a little of it waits in CPU memory, and more goes straight to the live tensors, in `stream`.
"""

import functools
import math
import operator
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrelay._errors import FormatError
from torchrelay._fs import ranges
from torchrelay._text import listed
from torchrelay._torch.devices import synchronize
from torchrelay._torch.optimizers import empty_state
from torchrelay._torch.tensors import bytes_of
from torchrelay.checkpoint import casts, dtensor, memory, verification
from torchrelay.checkpoint.dtensor import Box
from torchrelay.checkpoint.ranks import Call
from torchrelay.checkpoint.rebuilding import Rebuilder, is_plain
from torchrelay.checkpoint.verification import Job
from torchrelay.formats.core.assembled import TiledTensor
from torchrelay.formats.core.tensor import LazyTensor, Shape, StridedTensor, is_run, row_major
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.native.checksums import CheckedTensor
from torchrelay.formats.native.values import Keys, spelled
from torchrelay.weights.progress import progress_bar

_MOST_THREADS = 8
_HELD_BYTES = 64 << 20  # the most that waits in CPU memory on its way from a store to live tensors


class _Copy(NamedTuple):
    """A stored tensor, and the live one that gets all of it or, if it is a DTensor, this rank's box.

    With a `corner`, the target is a plain tensor for the box that starts there.
    """

    saved: LazyTensor
    target: Tensor
    name: str = ""
    corner: Shape | None = None
    fetched: Tensor | None = None  # the box, in CPU memory

    @property
    def box(self) -> Box:
        if self.corner is not None:
            return Box(self.corner, tuple(self.target.shape))
        if dtensor.is_dtensor(self.target):
            return dtensor.box_of(self.target)
        return Box((0,) * len(self.saved.shape), self.saved.shape)

    @property
    def size(self) -> int:
        return math.prod(self.box.shape) * self.saved.dtype.size

    def by_tiles(self) -> Iterator["_Copy"]:
        """One copy for each rank's box that this one touches, since those have checksums of their own."""
        saved, (corner, shape) = self.saved, self.box
        is_ours = isinstance(saved, TiledTensor) and all(isinstance(tile, CheckedTensor) for _, tile in saved.tiles)
        if not (is_ours and isinstance(saved, TiledTensor)) or torch.nn.parameter.is_lazy(self.target):
            yield self
            return
        local = dtensor.local(self.target).detach()
        for origin, tile in saved.tiles if 0 not in shape else ():
            lows = tuple(map(max, corner, origin))
            highs = tuple(map(min, map(operator.add, corner, shape), map(operator.add, origin, tile.shape)))
            if all(map(operator.lt, lows, highs)):
                region = tuple(slice(low - at, high - at) for low, high, at in zip(lows, highs, corner, strict=True))
                yield _Copy(tile, local[region], self.name, tuple(map(operator.sub, lows, origin)))


class Transfer:
    """The tensors of one `load`."""

    def __init__(self, contents: Contents, call: Call, departures: list[str]) -> None:
        self._contents, self._call, self._departures = contents, call, departures
        self._new: dict[Hashable, Tensor] = {}
        self._unread: list[_Copy] = []
        self._live: dict[Hashable, _Copy] = {}
        self._streamed: set[Hashable] = set()  # the keys in `_live` that `stream` fills

    def new(self, saved: LazyTensor, like: Tensor | None = None, *, as_state: bool = False) -> Tensor:
        """A tensor that `read` will fill, on the device or the mesh of `like`, or on the CPU. Ties stay tied.

        `as_state` says that `like` is a parameter, whose strides a tensor of its shape must have.
        """
        device, dtype = torch.device("cpu") if like is None else like.device, memory.torch_dtype(saved.dtype)
        fits = like is not None and not torch.nn.parameter.is_lazy(like) and like.shape == saved.shape
        template = like if like is not None and fits and (as_state or dtensor.is_dtensor(like)) else None
        strides = None if template is None or template.is_contiguous() else template.stride()
        key = saved.identity, device, strides, dtensor.placement_of(like)
        if key not in self._new:
            if template is not None:
                filled = tensor = empty_state(template, dtype)
            else:
                filled = torch.empty(saved.shape, dtype=dtype, device=device)
                tensor = dtensor.replicated(filled, like) if dtensor.is_dtensor(like) else filled
            self._new[key] = tensor
            self._unread.append(_Copy(saved, filled))
        return self._new[key]

    def into(self, name: str, saved: LazyTensor, live: Tensor) -> None:
        """Have `overwrite` fill `live`."""
        self._live[dtensor.tie_identity(live)] = _Copy(saved, live, name)

    def value(self, saved: Any, keys: Keys, like: Any = None, owner: object = None) -> Any:
        """A stored tree as live values for `owner`. Each tensor is `new`, like the one at its place in `like`."""
        if not is_plain(saved):
            raise FormatError(
                f"{self._contents.path}: {spelled(keys)} holds objects that only unpickling could rebuild. "
                "Leave that target out, or use torch.load if you trust the file."
            )
        absent: list[str] = []
        value = Rebuilder(self.new, owner, absent).rebuild(saved, like)
        if absent:
            self._departures.append(
                f"{spelled(keys)} held objects of {listed(dict.fromkeys(absent))}, which cannot be made again and "
                "would become plain data. Give the target such an object at that place before loading."
            )
        return value

    def read(self, also_verify: Iterable[LazyTensor] = ()) -> None:
        """Fill the new tensors, and verify the data that `overwrite` will use. Every rank of the call takes part."""
        unread, self._unread = self._unread, []
        used = {copy.saved.identity for copy in (*unread, *self._live.values())}
        shared = [tile for tensor in also_verify if tensor.identity not in used for tile in _tiles(tensor)]
        copies = [(True, copy) for copy in unread]
        remote = {key: copy for key, copy in self._live.items() if _is_remote(copy)}
        if sum(copy.size for copy in remote.values()) > _HELD_BYTES:
            self._streamed = {key for key, copy in remote.items() if not torch.nn.parameter.is_lazy(copy.target)}
        for key, copy in self._live.items():
            if key not in remote:
                copies.append((False, copy))
            elif key not in self._streamed:
                fetched = torch.empty(copy.box.shape, dtype=memory.torch_dtype(copy.saved.dtype), device="cpu")
                self._live[key] = copy._replace(fetched=fetched)
                copies.append((True, _Copy(copy.saved, fetched, corner=copy.box.corner)))
        self._read(copies, shared)

    def stream(self) -> None:
        """Fill the live tensors that were too large to wait in memory. Every rank of the call takes part."""
        copies = [self._live.pop(key) for key in list(self._live) if key in self._streamed]
        torch.autograd.graph.increment_version([copy.target for copy in copies])
        self._read([(True, copy) for copy in copies], [])

    @property
    def streams(self) -> bool:
        return bool(self._streamed)

    def _read(self, copies: list[tuple[bool, _Copy]], shared: list[LazyTensor]) -> None:
        """Verify `shared` and each copy's data, and make the copies that are paired with True."""
        tiles = [(keeps, tile) for keeps, each in copies for tile in each.by_tiles()]
        # Data that cannot go straight to its target would be fetched twice, to verify and to copy it.
        staged = {id(copy): copy.size for keeps, copy in tiles if keeps and _is_remote(copy) and not _is_direct(copy)}
        scratch = torch.empty(max(staged.values(), default=0), dtype=torch.uint8, device="cpu")
        jobs, whole = [], {}
        for keeps, tile in tiles:
            saved, box, copy = tile.saved, tile.box, tile
            if staged.get(id(tile)):
                fetched = scratch[: tile.size].view(memory.torch_dtype(saved.dtype)).view(box.shape)
                copy, tile = _Copy(saved, fetched, corner=box.corner), tile._replace(fetched=fetched)
            job = _by_blocks(copy, keeps=keeps) if box.shape != saved.shape else None
            if job is None:
                if box.shape != saved.shape:
                    shared += verification.parts_under(saved, box)
                elif not keeps:
                    whole[tuple(saved.storages)] = saved
                job = Job(copy.size, functools.partial(_copy, copy), _spans(copy)) if keeps else None
            if job:
                jobs.append(job if copy is tile else job._replace(run=functools.partial(_then_copy, job, tile)))
        jobs += [Job(tensor.nbytes, tensor.verify) for tensor in whole.values()]
        jobs += verification.own_share(self._call, self._contents.files, shared)
        if any(file.is_remote for file in self._contents.files):
            _fetch(jobs, shows_progress=self._call.rank == 0 and bool(jobs))
        else:
            _run(jobs, [copy for keeps, copy in copies if keeps], interruptible=True)

    def losses(self, *, exact: bool) -> dict[str, str]:
        """The live tensors whose type would harm the saved values, and how."""
        found = {}
        for copy in self._live.values():
            if casts.may_lose(memory.torch_dtype(copy.saved.dtype), copy.target.dtype):
                harms = (casts.loss(block.scratch, copy.target.dtype, exact=exact) for block in _blocks(copy))
                if harm := next(filter(None, harms), None):
                    found[copy.name] = harm
        return found

    def overwrite(self) -> None:
        """Fill the live tensors. Once begun, this goes on to the end even after Ctrl-C."""
        copies = list(self._live.values())
        for saved, live, *_ in copies:
            if isinstance(live, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
                live.materialize(saved.shape)
        # Autograd must notice, or a backward pass begun earlier would use the new values.
        torch.autograd.graph.increment_version([copy.target for copy in copies])
        _run([Job(copy.size, functools.partial(_copy, copy)) for copy in copies], copies, interruptible=False)


def _is_remote(copy: _Copy) -> bool:
    return any(storage.is_remote for storage in copy.saved.storages)


def _is_direct(copy: _Copy) -> bool:
    """Whether the stored bytes can be read straight into the target."""
    local = dtensor.local(copy.target)
    return local.dtype == memory.torch_dtype(copy.saved.dtype) and memory.is_flat(local) and copy.fetched is None


def _then_copy(job: Job, copy: _Copy) -> None:
    job.run()
    _copy(copy)


def _by_blocks(copy: _Copy, *, keeps: bool) -> Job | None:
    """A job that verifies a shard by its own blocks, and fills the target if it `keeps`; or None if it cannot."""
    saved, box, local = copy.saved, copy.box, dtensor.local(copy.target)
    if not (isinstance(saved, CheckedTensor) and 0 < saved.block_bytes <= copy.size and is_run(box.shape, saved.shape)):
        return None
    start, is_direct = _start(copy), keeps and _is_direct(copy)

    def run() -> None:
        saved.verify_run(start, copy.size, bytes_of(local) if is_direct else None)
        if keeps and not is_direct:
            _copy(copy)

    return Job(copy.size, run, saved.spans_under(start, copy.size))


def _tiles(tensor: LazyTensor) -> list[LazyTensor]:
    return [tile for _, tile in tensor.tiles] if isinstance(tensor, TiledTensor) else [tensor]


def _spans(copy: _Copy) -> list[ranges.Span]:
    """What `_copy` reads from a store. A box that is no run, such as some columns, asks for itself."""
    saved, box = copy.saved, copy.box
    if box.shape == saved.shape:
        return verification.spans_of(saved)
    if isinstance(saved, StridedTensor) and saved.is_plain and copy.size and is_run(box.shape, saved.shape):
        return saved.storage.spans(saved.offset * saved.dtype.size + _start(copy), copy.size)
    return []


def _start(copy: _Copy) -> int:
    """The place of the box's first byte in the whole tensor."""
    return sum(map(operator.mul, copy.box.corner, row_major(copy.saved.shape))) * copy.saved.dtype.size


def _copy(copy: _Copy) -> None:
    """A whole tensor is verified on the way. A shard is the caller's to verify."""
    saved, box, local = copy.saved, copy.box, dtensor.local(copy.target)
    is_direct = _is_direct(copy)
    if box.shape == saved.shape and copy.fetched is None:
        if is_direct:
            return saved.read_into(bytes_of(local))
        saved.verify()
    if is_direct and local.numel():
        return saved.fill(box.corner, _as_array(local, saved))
    with torch.inference_mode():  # in which tensors of every kind may be written
        for _, view, scratch in _blocks(copy):
            # An expanded buffer has one element of memory for many.
            distinct = tuple(slice(None if stride else 1) for stride in view.stride())
            view[distinct].copy_(scratch[distinct])


def _blocks(copy: _Copy) -> Iterator[memory.Block]:
    """The target's blocks, each with its saved values in its scratch memory."""
    saved, corner, local = copy.saved, copy.box.corner, dtensor.local(copy.target)
    local = torch.empty(saved.shape, device="meta") if torch.nn.parameter.is_lazy(local) else local.detach()
    for block in memory.staged(local, memory.torch_dtype(saved.dtype)):
        if copy.fetched is None:
            saved.fill(tuple(map(operator.add, corner, block.corner)), _as_array(block.scratch, saved))
            yield block
        else:
            region = tuple(slice(at, at + size) for at, size in zip(block.corner, block.view.shape, strict=True))
            yield block._replace(scratch=copy.fetched[region])


def _as_array(flat: Tensor, saved: LazyTensor) -> np.ndarray:
    return np.frombuffer(bytes_of(flat), saved.dtype.bits).reshape(flat.shape)


def _fetch(jobs: list[Job], *, shows_progress: bool) -> None:
    """Run the jobs in the order of their data in the store, which is asked ahead, for many ranges at once."""
    files = {file: index for index, file in enumerate(dict.fromkeys(span.file for job in jobs for span in job.spans))}
    jobs = sorted(jobs, key=lambda job: [(files[span.file], span.start) for span in job.spans[:1]])
    ranges.expect(span for job in jobs for span in job.spans)
    with progress_bar("Loading", sum(job.size for job in jobs), wanted=shows_progress) as advance:
        for job in jobs:
            job.run()
            advance(job.size)


def _run(jobs: list[Job], copies: list[_Copy], *, interruptible: bool) -> None:
    """Share the jobs among threads, the largest first so that the threads finish together."""
    devices = {copy.target.device for copy in copies}
    for device in devices:
        synchronize(device)  # Our threads use the default stream, so the caller's must be done with this memory.
    queue = deque(job.run for job in sorted(jobs, key=lambda job: -job.size))

    def work() -> None:
        while True:
            try:
                job = queue.popleft()
            except IndexError:
                return
            job()

    threads = thread_count(devices)
    with ThreadPoolExecutor(threads, "torchrelay-load") as pool:
        try:
            for worker in [pool.submit(work) for _ in range(min(threads, len(jobs)))]:
                worker.result()
        finally:
            if interruptible:
                queue.clear()


def thread_count(devices: Iterable[torch.device]) -> int:
    """Other back ends, such as Apple's MPS, crash when several threads copy to them at once."""
    if any(device.type not in ("cpu", "cuda") for device in devices):
        return 1
    return min(_MOST_THREADS, max(2, torch.get_num_threads()))
