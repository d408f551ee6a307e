"""What the calling thread is doing on behalf of the engine."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

_P = ParamSpec("_P")
_T = TypeVar("_T")

logger = logging.getLogger("torchrelay")
pass_lock = threading.RLock()  # Replicas run one pass at a time, whichever thread asks.


class Gathered(NamedTuple):
    """What all shards brought to a collective, in the order of their rows."""

    stack: Tensor
    notes: list[Any]


@dataclass
class RunningShard:
    """The shard that a thread runs, as the layers inside the module see it."""

    index: int
    rows: int
    layer_names: dict[int, str]
    # Waits for all shards. The arguments are a name for the place, a small tensor, and a note that is not `None`.
    all_gather: Callable[[str, Tensor | None, Any], Gathered]
    collectives: int = 0  # how many it has entered in this pass
    in_backward: bool = False
    is_probe: bool = False  # It is the check's, whose shards do not make up the batch.
    padded_length: int | None = None  # what `pad_packed_sequence` last padded to
    findings: list[str] = field(default_factory=list)  # reasons why the result is not one device's


class _Current(threading.local):
    shard: RunningShard | None = None
    traces: list[Any] | None = None  # Set while `verify` runs.
    holds_still = False  # `verify` is holding random draws still.
    has_whole_batch = False  # It has gathered every rank's rows for a module with `sharded=True`.


current = _Current()


@contextmanager
def no_grad_no_inference() -> Iterator[None]:
    """For the engine's own copies: no graph, and no inference tensors, which later calls could not write to."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def uncompiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Keep `torch.compile` out of `function`. As a decorator, `disable` would import the compiler for everyone."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
