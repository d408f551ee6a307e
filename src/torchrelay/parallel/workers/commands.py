"""What the caller tells its workers."""

import os
import sys
from typing import Any, NamedTuple

import torch

from torchrelay.parallel import origins
from torchrelay.parallel.check import compare
from torchrelay.parallel.comm.packing import PackedTensors
from torchrelay.parallel.replica.backward import BackwardOptions
from torchrelay.parallel.replica.graph import Call
from torchrelay.parallel.workers.mirror import Update


class Invitation(NamedTuple):
    """To become a replica in a team."""

    team: int
    rank: int
    size: int
    device: torch.device
    backend: str | None
    port: int | None


class Forget(NamedTuple):
    keys: list[int]  # of copies and graphs


class ProcessState(NamedTuple):
    """What the caller's files saw when they were imported, and what its code may read now."""

    path: list[str]
    folder: str
    argv: list[str]
    environment: dict[str, str]

    @classmethod
    def current(cls) -> "ProcessState":
        return cls(origins.import_path(), os.getcwd(), list(sys.argv), dict(os.environ))

    def adopt(self, own_variables: tuple[str, ...]) -> None:
        sys.path[:], sys.argv[:] = self.path, self.argv
        os.chdir(self.folder)
        for name in os.environ.keys() - self.environment.keys() - set(own_variables):
            del os.environ[name]
        os.environ.update({name: value for name, value in self.environment.items() if name not in own_variables})


class Forward(NamedTuple):
    copy: int
    graph: int
    update: Update
    process: ProcessState | None  # with each new pickle of the module, or a new environment
    call: Call
    compiler: bytes | None
    saved_tensor_hooks: bytes | None
    check: compare.Task | None  # The order's one shard is then the packed rows to check.


class Backward(NamedTuple):
    copy: int
    graph: int
    derivative: int
    changed: list[int]
    options: BackwardOptions


class ShardArguments(NamedTuple):
    """A `ShardInput` without its tensors."""

    position: int
    rows: int
    pickled: bytes
    needs_gradient: list[bool]


class Common(NamedTuple):
    """The part of an order that all workers get."""

    command: Forward | Backward
    forget: Forget
    switches: list[Any]
    storages: PackedTensors | None
    scattered: list[PackedTensors]


class Order(NamedTuple):
    team: int
    common: bytes
    own: Any  # Forward: a list of `ShardArguments`. Backward: for each shard, which gradients need a gradient.
