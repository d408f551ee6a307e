"""Joins the `torch.distributed` job that launched this process, whose ranks are then the replicas."""

import atexit
import os
import pickle
import struct
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
import torch
from torch import distributed

from torchrelay._errors import TorchrelayError, WaitTimeoutError
from torchrelay._job import rank_and_size
from torchrelay.parallel import randomness
from torchrelay.parallel.collective import Collective
from torchrelay.parallel.context import plumbing, turn
from torchrelay.parallel.link import Link
from torchrelay.parallel.transport import Tensors

dist: Any = distributed  # Its stubs lack most of what is used here.

_LENGTH = struct.Struct("<Q")
_WIDEST_ROUND = 32 << 10


class Job:
    """Two groups of our own: gloo for messages, and the device's back end for tensors."""

    def __init__(self, *, own_gpu: torch.device | None) -> None:
        self.world = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.own_gpu = own_gpu
        self._messages = dist.new_group(backend="gloo")
        self._groups: dict[str, Any] = {}
        self._widths = deque([1024], maxlen=16)
        self.adopt_generators()

    @contextmanager
    def linked(self, device: torch.device) -> Iterator[Link]:
        """For one pass, or one other piece of business that all ranks take part in."""
        with turn, plumbing():
            transport = Collective(self._group_for(device), device, all_are_callers=True)
            link = Link(transport, self._exchange, _dumps)
            try:
                yield link
            except RuntimeError as error:
                if link.verdict is not None or not _is_lost_peer(error):
                    raise
                raise TorchrelayError(
                    f"Rank {self.rank} lost touch with another rank, which has ended or failed: see its output. If "
                    "only some ranks make this call, put it inside `with torchrelay.local(module):`."
                ) from error

    def adopt_generators(self, extra: torch.Generator | None = None) -> None:
        """Give every rank the generators of rank 0, so that all shuffle alike."""
        with self.linked(torch.device("cpu")) as link:
            own = (randomness.get_states(), extra and extra.get_state()) if self.rank == 0 else None
            states, extra_state = link.share("the adoption of rank 0's generators", own)[0]
        randomness.set_states(states)
        if extra is not None and extra_state is not None:
            extra.set_state(extra_state)

    def _group_for(self, device: torch.device) -> Any:
        backend = "nccl" if device.type == "cuda" and "nccl" in dist.get_backend_config() else "gloo"
        if backend not in self._groups:
            self._groups[backend] = dist.new_group(backend=backend)
        return self._groups[backend]

    def _exchange(self, own: bytes, listening: bool) -> list[bytes]:
        framed = _LENGTH.pack(len(own)) + own
        width = max(self._widths)  # Wide enough for recent messages, so that one collective usually does.
        frames = self._all_gather(framed[:width], width)
        ends = [_LENGTH.size + _LENGTH.unpack_from(frame)[0] for frame in frames]
        self._widths.append(min(max(ends) + 64, _WIDEST_ROUND))
        if max(ends) > width:
            rests = self._all_gather(framed[width:], max(ends) - width)
            frames = [frame + rest for frame, rest in zip(frames, rests, strict=True)]
        return [frame[_LENGTH.size : end] for frame, end in zip(frames, ends, strict=True)]

    def _all_gather(self, data: bytes, width: int) -> list[bytes]:
        received = bytearray(self.size * width)
        sent = torch.frombuffer(bytearray(data.ljust(width, b"\0") * self.size), dtype=torch.uint8)
        # Directly from each rank to each: gloo's all-gather goes round a ring, which takes a hop for every rank.
        self._messages.alltoall_base(torch.frombuffer(received, dtype=torch.uint8), sent, [], []).wait()
        return [bytes(received[start : start + width]) for start in range(0, len(received), width)]


_job: Job | None = None


def in_job() -> bool:
    """Under `torchrun` even a lone rank counts, so that a restart on one machine does not suddenly start workers."""
    return rank_and_size()[1] > 1 or "TORCHELASTIC_RUN_ID" in os.environ


def current_job() -> Job | None:
    """The job of several ranks that this process belongs to, joined if it has not been yet."""
    global _job
    if rank_and_size()[1] == 1:
        return None
    if _job is None or _job.world is not dist.group.WORLD:
        _job = Job(own_gpu=None if dist.is_initialized() else _form_process_group())
    return _job


def fetch(link: Link, what: str, tensors: Tensors, source: int = 0, note: Any = None) -> tuple[Any, Tensors]:
    """The `note` and the `tensors` of rank `source`, on every rank."""
    own = (note, link.transport.pack(tensors)) if link.rank == source else None
    note, parcel = link.share(what, own)[source]
    received = link.transport.broadcast(parcel, source)
    return note, tensors if link.rank == source else received


def _form_process_group() -> torch.device | None:
    """Returns the GPU of this rank, if each rank on this machine can have one of its own."""
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    gpu = None
    if torch.cuda.is_available() and local_size <= torch.cuda.device_count():
        gpu = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        torch.cuda.set_device(gpu)
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(_name_of_this_attempt(store, rank, size), store)
    store.set(f"has a GPU/{rank}", str(gpu is not None and dist.is_nccl_available()))
    nccl = all(store.get(f"has a GPU/{other}") == b"True" for other in range(size))
    dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", store=store, rank=rank, world_size=size)
    atexit.register(_leave, os.getpid())
    return gpu


def _name_of_this_attempt(store: Any, rank: int, size: int) -> str:
    """`torchrun`'s store outlives a restart, with the dead ranks' addresses in it, so each attempt needs its own keys.

    Rank 0 makes a name up. The others take a ticket, and trust only a name that was posted after they took it.
    """
    tickets, answer = "torchrelay/tickets", "torchrelay/attempt"
    ticket, name = store.add(tickets, 1), uuid.uuid4().hex
    deadline = time.monotonic() + dist.constants.default_pg_timeout.total_seconds()
    while time.monotonic() < deadline:
        if rank == 0:
            store.set(answer, f"{name} {store.add(tickets, 0)}")
            if store.add(f"{name}/arrived", 0) == size - 1:
                return name
        elif store.check([answer]):
            name, answered = store.get(answer).decode().split()
            if int(answered) >= ticket:
                store.add(f"{name}/arrived", 1)
                return name
        time.sleep(0.01)
    raise WaitTimeoutError(f"Rank {rank} gave up waiting for the others. Every rank must call parallelize.")


def _leave(process: int) -> None:
    if os.getpid() == process and dist.is_initialized():
        dist.destroy_process_group()


def _dumps(value: Any) -> bytes:
    """By reference if possible: every rank runs the same script, and must get its own classes."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(value)


def _is_lost_peer(error: RuntimeError) -> bool:
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()
