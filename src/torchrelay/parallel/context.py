"""What the calling thread is doing on behalf of the engine."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from torchrelay._errors import MismatchError

_P = ParamSpec("_P")
_T = TypeVar("_T")

logger = logging.getLogger("torchrelay")
OWN_GROUP = "torchrelay"  # describes the process groups in which the engine itself talks to the other ranks


class CannotCut(MismatchError):
    """A call cannot be cut into shards in the way that was tried. By default the engine then tries another way."""


class Gathered(NamedTuple):
    """What all shards brought to a collective, in the order of their rows."""

    stack: Tensor
    notes: list[Any]


@dataclass
class RunningShard:
    """The shard that a thread runs, as the layers inside the module see it."""

    index: int
    rows: int
    layer_names: dict[int, str]  # by the id of a layer, or of one of its tensors
    # Waits for all shards. The arguments are a name for the place, a small tensor, and a note that is not `None`.
    all_gather: Callable[[str, Tensor | None, Any], Gathered]
    is_probe: bool  # It is the check's, whose shards do not make up the batch.
    may_communicate: bool  # Each rank runs one shard, so a `torch.distributed` collective covers every row once.
    collectives: int = 0  # how many it has entered in this pass
    in_backward: bool = False
    moves_statistics: bool = True  # Otherwise another shard moves batch norm's running statistics for it.
    batch_norm: Any = None  # the stock batch-norm layer that is running
    padded_length: int | None = None  # what `pad_packed_sequence` last padded to
    losses: list[Any] = field(default_factory=list)  # a `Term` for each call of one of torch's loss functions
    findings: list[str] = field(default_factory=list)  # reasons why the result is not one device's


class _Current(threading.local):
    shard: RunningShard | None = None
    verdicts: list[Any] | None = None  # While `verify` runs, each parallelized module adds itself and its verdict.
    is_unguarded = False  # The collectives that it starts are the engine's own, in whatever group.
    is_interruptible = True  # Ctrl-C may raise here.


current = _Current()


@contextmanager
def no_grad_no_inference() -> Iterator[None]:
    """For the engine's own copies: no graph, and no inference tensors, which later calls could not write to."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def uncompiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Keep `torch.compile` out of `function`. As a decorator, `disable` would import the compiler for everyone."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
