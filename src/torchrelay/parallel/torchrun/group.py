"""Joins the `torch.distributed` job that launched this process, whose ranks are then the replicas."""

import atexit
import json
import os
import pickle
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import groupby
from typing import Any

import cloudpickle
import torch
from torch import distributed

from torchrelay._errors import WorkerError, warn
from torchrelay._job import attempt_store, rank_and_size
from torchrelay._torch import aborts, devices, private, rng
from torchrelay.parallel.comm.distributed import Distributed
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.context import OWN_GROUP, no_grad_no_inference
from torchrelay.parallel.torchrun.messages import open_messages
from torchrelay.parallel.turns import pass_lock

dist: Any = distributed  # Its stubs lack most of what is used here.


class Job:
    """Connections of our own: one set for messages, and a group of the device's back end for tensors."""

    def __init__(self, *, own_gpu: torch.device | None) -> None:
        self.world = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.own_gpu = own_gpu
        self._timeout = private.group_timeout(self.world)
        self._messages = open_messages(self._timeout)
        self._groups: dict[str, Any] = {}
        self._broken: str | None = None
        self._warned_of_gloo = self._is_warm = False
        self._machine_size = self._ranks_on_each_machine()
        self._progress = aborts.Progress()
        self.adopt_generators()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        for group in () if self._broken else (self._messages, *self._groups.values()):
            group.set_timeout(timeout)

    @contextmanager
    def linked(self, device: torch.device) -> Iterator[Link]:
        """For one pass, or one other piece of business that all ranks take part in."""
        if self._broken:
            raise WorkerError(f"Rank {self.rank} has left the job, after {self._broken}. Restart the job.")
        with pass_lock, no_grad_no_inference():
            transport = Distributed(
                self._group_for(device), device, all_are_callers=True, machine_size=self._machine_size
            )
            link = Link(transport, self._exchange, _dumps)
            try:
                yield link
                self._progress.note_pass(device)
            except Exception as error:
                is_lost = isinstance(error, RuntimeError) and link.verdict is None and _is_lost_peer(error)
                if link.broken is not None:
                    self.leave(f"a {type(error).__name__} in the middle of a collective")
                if not is_lost:
                    raise
                raise WorkerError(
                    f"Rank {self.rank} lost touch with another rank, which has ended, or has not come within "
                    f"{self._timeout.total_seconds():.0f} s, the job's timeout. See that rank's output."
                ) from error

    def warm_up(self, link: Link) -> None:
        """Before the first pass that sums in a fixed order, which takes all-to-alls."""
        if not self._is_warm and link.transport.device.type == "cuda":
            assert isinstance(link.transport, Distributed)
            link.share("the first call with a micro_batch_size", None)
            with link.committed():
                link.transport.warm_up()
            self._is_warm = True

    def leave(self, reason: str) -> None:
        """Close our connections, so that the ranks that wait for this one fail at once."""
        self.close_messages(reason)
        self._progress.before_abort(f"Rank {self.rank} left the job")
        while self._groups:
            backend, group = self._groups.popitem()
            dist.destroy_process_group(group) if backend == "gloo" else group.abort()

    def close_messages(self, reason: str) -> None:
        if self._broken is None:
            self._broken = reason
            self._messages.close()

    def adopt_generators(self, extra: torch.Generator | None = None) -> None:
        """Give every rank the generators of rank 0, so that all shuffle alike."""
        with self.linked(torch.device("cpu")) as link:
            own = (rng.get_states(), extra and extra.get_state()) if self.rank == 0 else None
            states, extra_state = link.share("the adoption of rank 0's generators", own)[0]
        rng.set_states(states | {"cuda": {key: state for key, state in states["cuda"].items() if key == 0}})
        if extra is not None and extra_state is not None:
            extra.set_state(extra_state)

    def _ranks_on_each_machine(self) -> int:
        """1 if the machines have different counts, so that each rank is taken for a machine of its own."""
        everyones = self._messages.exchange(f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}".encode())
        counts = {len(list(ranks)) for _, ranks in groupby(everyones)}
        return counts.pop() if len(counts) == 1 else 1

    def _group_for(self, device: torch.device) -> Any:
        backend = "nccl" if device.type == "cuda" and "nccl" in dist.get_backend_config() else "gloo"
        if device.type == "cuda" and backend == "gloo" and not self._warned_of_gloo:
            self._warned_of_gloo = True
            warn(
                "The job's gradients go through gloo and host memory, which is slow, because its process group has no "
                "NCCL. NCCL needs a GPU of its own for every rank: start no more ranks on a node than it has GPUs."
            )
        if backend not in self._groups:
            self._groups[backend] = dist.new_group(backend=backend, timeout=self._timeout, group_desc=OWN_GROUP)
        return self._groups[backend]

    def _exchange(self, own: bytes, listening: bool) -> list[bytes]:
        return self._messages.exchange(own)


_job: Job | None = None


def in_job() -> bool:
    """Under `torchrun` even a lone rank counts, so that a restart on one machine does not suddenly start workers."""
    return rank_and_size()[1] > 1 or "TORCHELASTIC_RUN_ID" in os.environ


def current_job(timeout: float | None = None) -> Job | None:
    """The job of several ranks that this process belongs to, joined if it has not been yet."""
    global _job
    if rank_and_size()[1] == 1:
        return None
    if _job is None or _job.world is not dist.group.WORLD:
        _job = Job(own_gpu=None if dist.is_initialized() else _form_process_group())
    if timeout is not None:
        _job.set_timeout(timedelta(seconds=timeout))
    return _job


def fetch(link: Link, what: str, tensors: Tensors, source: int = 0, note: Any = None) -> tuple[Any, Tensors]:
    """The `note` and the `tensors` of rank `source`, on every rank."""
    transport = link.transport
    assert isinstance(transport, Distributed)
    note, packed = link.share(what, (note, transport.pack(tensors)) if link.rank == source else None)[source]
    with link.committed():
        received = transport.broadcast(packed, source)
    return note, tensors if link.rank == source else received


def _form_process_group() -> torch.device | None:
    """Returns this rank's GPU, which it has selected before anything else could make a context on another."""
    rank, size = rank_and_size()
    store = attempt_store("call parallelize", "Every rank must call it")
    own_gpu, distinct = _choose_gpu(store, rank, size)
    if own_gpu is not None:
        devices.select(own_gpu)
    backend = "cpu:gloo,cuda:nccl" if distinct and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_leave, os.getpid())
    return own_gpu


def _choose_gpu(store: Any, rank: int, size: int) -> tuple[torch.device | None, bool]:
    """This rank's GPU, and whether every rank has one of its own. Ranks that see the same GPUs share them out."""
    visible = [devices.identity(gpu) for gpu in devices.visible() if gpu.type == "cuda"]
    store.set(f"GPUs/{rank}", json.dumps([visible, os.environ.get("LOCAL_RANK")]))
    everyones = [json.loads(store.get(f"GPUs/{other}")) for other in range(size)]
    indices = [
        int(local_rank or sum(earlier == theirs for earlier, _ in everyones[:other])) % max(1, len(theirs))
        for other, (theirs, local_rank) in enumerate(everyones)
    ]
    chosen = {theirs[index] for (theirs, _), index in zip(everyones, indices, strict=True) if theirs}
    return torch.device("cuda", indices[rank]) if visible else None, len(chosen) == size


def _leave(process: int) -> None:
    """Destroying an NCCL group waits for the other ranks, which must therefore not be waiting for this one."""
    if os.getpid() != process or not dist.is_initialized():
        return
    if hasattr(sys, "last_value"):  # The script has ended with an exception.
        dist.group.WORLD.abort()
        return
    if _job is not None:
        _job.close_messages("the end of its script")
    dist.destroy_process_group()


def _dumps(value: Any) -> bytes:
    """By reference if possible: every rank runs the same script, and must get its own classes."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(value)


def _is_lost_peer(error: RuntimeError) -> bool:
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()
