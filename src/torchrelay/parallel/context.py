"""What the calling thread is doing on behalf of the engine."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch

if TYPE_CHECKING:
    from torchrelay.parallel.link import Link

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Current(threading.local):
    link: "Link | None" = None  # Set while this thread runs a replica.
    layer_names: dict[int, str]
    traces: list[Any] | None = None  # Set while `verify` runs.


current = _Current()
turn = threading.RLock()  # Replicas run one pass at a time, whichever thread asks.


@contextmanager
def plumbing() -> Iterator[None]:
    """For the engine's own copies: no graph, and no inference tensors, which later calls could not write to."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def uncompiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Keep `torch.compile` out of `function`. As a decorator, `disable` would import the compiler for everyone."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
