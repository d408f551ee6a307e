"""Redirects the few stock operations that look across a batch, while a replica runs.

The functions are replaced rather than the layers. So the user's layers keep their class, subclasses with a `forward` of
their own are covered, and no other operation pays anything. Other threads pass straight through.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from torchrelay._job import replica
from torchrelay.parallel.batch_norm import whole_batch_norm
from torchrelay.parallel.context import current, uncompiled
from torchrelay.parallel.link import Link

_stock: dict[str, Any] = {}


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return _stock["batch_norm"](input, running_mean, running_var, weight, bias, False, momentum, eps)
    return uncompiled(_training_batch_norm)(input, running_mean, running_var, weight, bias, momentum, eps)


def _training_batch_norm(
    x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, momentum: Any, eps: Any
) -> Tensor:
    if current.link is None:
        return _stock["batch_norm"](x, mean, variance, weight, bias, True, momentum, eps)
    return whole_batch_norm(f"the batch norm in {_calling_layer()}", x, mean, variance, weight, bias, momentum, eps)


def _calling_layer() -> str:
    frame: Any = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            name = current.layer_names.get(id(frame.f_locals.get("self")))
            if name is not None:
                return f"layer {name!r}" if name else "the module's own forward"
        frame = frame.f_back
    return "a function"


def _sync_batch_norm(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    # Its own forward refuses the CPU, and would talk to the default process group.
    return (_stock["forward"] if current.link is None else _BatchNorm.forward)(self, input)


def _embedding_renorm(weight: Tensor, input: Tensor, max_norm: float, norm_type: float) -> Any:
    """`max_norm` rescales the rows that the batch looks up, so every replica must know them all."""
    if current.link is not None:
        shares = current.link.share(f"the max_norm embedding in {_calling_layer()}", input.unique().tolist())
        input = torch.tensor([row for rows in shares for row in rows or ()], dtype=torch.long, device=input.device)
    return _stock["_no_grad_embedding_renorm_"](weight, input, max_norm, norm_type)


_REPLACEMENTS = (
    (functional, "batch_norm", _batch_norm),
    (functional, "_no_grad_embedding_renorm_", _embedding_renorm),
    (nn.SyncBatchNorm, "forward", _sync_batch_norm),
)


@contextmanager
def as_replica(link: Link, layer_names: dict[int, str], rows: int) -> Iterator[None]:
    """Make this thread a replica. Autograd stays on it too, where it would otherwise use a thread for each GPU."""
    for owner, name, replacement in _REPLACEMENTS:
        if (found := getattr(owner, name)) is not replacement:
            _stock[name] = found
    try:
        current.link, current.layer_names, replica.rows = link, layer_names, rows
        for owner, name, replacement in _REPLACEMENTS:
            setattr(owner, name, replacement)
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        current.link = replica.rows = None
        for owner, name, _ in _REPLACEMENTS:
            setattr(owner, name, _stock[name])
