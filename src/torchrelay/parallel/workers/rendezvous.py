"""Forms a private process group of the caller and its workers, on loopback. The default group stays the user's."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from torchrelay._torch import private
from torchrelay._torch.devices import selected
from torchrelay.parallel.comm.distributed import Distributed

dist: Any = distributed  # Its stubs lack most of what is used here.

_LOOPBACK = "127.0.0.1"
_JOIN_TIMEOUT = timedelta(minutes=2)
_PASS_TIMEOUT = timedelta(days=1)  # A dead peer is noticed by other means, and a debugger may hold a live one.
_NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # The default ends the caller's process when a worker dies.
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}


def choose_backend(devices: tuple[torch.device, ...]) -> str | None:
    """`None` is shared memory, which also serves replicas on one GPU, since NCCL refuses those."""
    distinct_gpus = devices[0].type == "cuda" and len(set(devices)) == len(devices)
    return "nccl" if distinct_gpus and dist.is_available() and dist.is_nccl_available() else None


def serve() -> Any:
    """A store for one rendezvous. Left to itself, TCPStore would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        timeout=_JOIN_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def visit(port: int | None) -> Any:
    return dist.TCPStore(_LOOPBACK, port, is_master=False, timeout=_JOIN_TIMEOUT)


def connect(backend: str, store: Any, rank: int, size: int, device: torch.device) -> Distributed:
    with _environment(_NCCL_SETTINGS), selected(device):
        group = private.connect_backend(backend, store, rank, size, _LOOPBACK, _PASS_TIMEOUT)
        # NCCL connects, and reads its settings, on first use.
        group.allreduce([torch.zeros(1, dtype=torch.float32, device=device)]).wait()
        transport = Distributed(group, device, all_are_callers=False)
        if backend == "nccl":
            transport.warm_up()
    return transport


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
