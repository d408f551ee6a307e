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
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from torchrelay._errors import TorchrelayError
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
        return _stock["functional"](input, running_mean, running_var, weight, bias, False, momentum, eps)
    return uncompiled(_in_training)(input, running_mean, running_var, weight, bias, momentum, eps)


def _torch_batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Also reached by a `batch_norm` that was imported from `functional` by name."""
    if training and current.link is not None:
        return _in_training(input, running_mean, running_var, weight, bias, momentum, eps)
    return _stock["torch"](input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)


def _in_training(x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, momentum: Any, eps: Any) -> Tensor:
    if current.link is None:
        return _stock["functional"](x, mean, variance, weight, bias, True, momentum, eps)
    _stay_out_of_graphs(x)
    layer, name = _calling_layer()
    place = f"the batch norm in {name}"
    is_layer = isinstance(layer, _BatchNorm) or isinstance(weight, nn.Parameter) or x.dim() == 2
    if is_layer or _spans_the_batch(current.link, place, x):
        return whole_batch_norm(place, x, mean, variance, weight, bias, momentum, eps)
    return _stock["torch"](x, weight, bias, mean, variance, True, momentum, eps, torch.backends.cudnn.enabled)


def _stay_out_of_graphs(x: Tensor) -> None:
    """If `torch.compile` first looks at torch's functions while ours stand in, it takes them for graph operations."""
    if is_fake(x):
        raise NotImplementedError("Replicas cannot meet inside a compiled graph.")  # It breaks the graph here.


def _spans_the_batch(link: Link, place: str, x: Tensor) -> bool:
    """Instance norm is often written as a batch norm of `x.view(1, rows * channels, ...)`, where no samples meet."""
    lengths, rows = zip(*filter(None, link.share(place, (len(x), replica.rows))), strict=True)
    if len(rows) > 1 and set(lengths) == set(rows) == {1}:
        raise TorchrelayError(
            f"With one row on each replica, {place} could be meant for the batch or for each sample. Use "
            "nn.BatchNorm or F.instance_norm, which say which, or pass more rows than there are replicas."
        )
    return len(rows) == 1 or set(lengths) != {1}


def _calling_layer() -> tuple[Any, str]:
    frame: Any = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            layer = frame.f_locals.get("self")
            if (name := current.layer_names.get(id(layer))) is not None:
                return layer, f"layer {name!r}" if name else "the module's own forward"
        frame = frame.f_back
    return None, "a function"


def _sync_batch_norm(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    # Its own forward refuses the CPU, and would talk to the default process group.
    return (_stock["sync"] if current.link is None else _BatchNorm.forward)(self, input)


def _embedding_renorm(weight: Tensor, input: Tensor, max_norm: float, norm_type: float) -> Any:
    """`max_norm` rescales the rows that the batch looks up, so every replica must know them all."""
    if current.link is not None:
        shares = current.link.share(f"the max_norm embedding in {_calling_layer()[1]}", input.unique().tolist())
        input = torch.tensor([row for rows in shares for row in rows or ()], dtype=torch.long, device=input.device)
    return _stock["renorm"](weight, input, max_norm, norm_type)


_REPLACEMENTS = {
    "functional": (functional, "batch_norm", _batch_norm),
    "torch": (torch, "batch_norm", _torch_batch_norm),
    "sync": (nn.SyncBatchNorm, "forward", _sync_batch_norm),
    "renorm": (functional, "_no_grad_embedding_renorm_", _embedding_renorm),
}


@contextmanager
def as_replica(link: Link, layer_names: dict[int, str], rows: int) -> Iterator[None]:
    """Make this thread a replica. Autograd stays on it too, where it would otherwise use a thread for each GPU."""
    for key, (owner, name, replacement) in _REPLACEMENTS.items():
        if (found := getattr(owner, name)) is not replacement:
            _stock[key] = found
    try:
        current.link, current.layer_names, replica.rows = link, layer_names, rows
        for owner, name, replacement in _REPLACEMENTS.values():
            setattr(owner, name, replacement)
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        current.link = replica.rows = None
        for key, (owner, name, _) in _REPLACEMENTS.items():
            setattr(owner, name, _stock[key])
