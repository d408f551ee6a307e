"""Stands in for the few stock functions that look across a batch, while a shard runs.

The functions are replaced rather than the layers. So the user's layers keep their class, subclasses with a `forward` of
their own are covered, and no other operation pays anything. Other threads pass straight through.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private
from torchrelay.parallel.context import RunningShard, current, uncompiled
from torchrelay.parallel.replica.batch_norm import whole_batch_norm
from torchrelay.parallel.replica.collectives import all_gather, calling_layer


class StandIn(NamedTuple):
    owner: Any
    name: str
    replacement: Callable[..., Any]


_stock: dict[tuple[int, str], Any] = {}
_installed: list[StandIn] = []


def _original(owner: Any, name: str) -> Any:
    return _stock[id(owner), name]


def _functional_batch_norm(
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
        return _original(functional, "batch_norm")(input, running_mean, running_var, weight, bias, False, momentum, eps)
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
    """Also reached by a `batch_norm` that was imported from `functional` by name, and by an exported graph's."""
    if training and current.shard is not None and not private.is_fake(input):
        return _in_training(input, running_mean, running_var, weight, bias, momentum, eps)
    stock = _original(torch, "batch_norm")
    return stock(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)


def _in_training(x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, momentum: Any, eps: Any) -> Tensor:
    if (shard := current.shard) is None:
        return _original(functional, "batch_norm")(x, mean, variance, weight, bias, True, momentum, eps)
    if private.is_fake(x):
        # If `torch.compile` first looks at torch's functions while ours stand in, it takes them for graph operations.
        raise NotImplementedError("Shards cannot meet inside a compiled graph.")  # It breaks the graph here.
    caller = calling_layer()
    place = f"the batch norm in {caller.name}"
    is_layer = caller.is_stock_batch_norm or (isinstance(caller.layer, private.BatchNorm) and mean is not None)
    if is_layer or isinstance(weight, nn.Parameter) or x.dim() == 2 or _spans_the_batch(shard, place, x):
        return whole_batch_norm(shard, place, x, mean, variance, weight, bias, momentum, eps)
    stock = _original(torch, "batch_norm")
    return stock(x, weight, bias, mean, variance, True, momentum, eps, torch.backends.cudnn.enabled)


def _spans_the_batch(shard: RunningShard, place: str, x: Tensor) -> bool:
    """Instance norm is often written as a batch norm of `x.view(1, rows * channels, ...)`, where no samples meet."""
    lengths, rows = zip(*all_gather(place, None, (len(x), shard.rows)).notes, strict=True)
    if len(rows) > 1 and set(lengths) == set(rows) == {1}:
        raise TorchrelayError(
            f"With one row in each shard, {place} could be meant for the batch or for each sample. Use "
            "nn.BatchNorm or F.instance_norm, which say which, or give some shard more than one row."
        )
    return len(rows) == 1 or set(lengths) != {1}


def _sync_batch_norm(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    # Its own forward refuses the CPU, and would talk to the default process group.
    forward = _original(nn.SyncBatchNorm, "forward") if current.shard is None else private.BatchNorm.forward
    return forward(self, input)


def _embedding_renorm(weight: Tensor, input: Tensor, max_norm: float, norm_type: float) -> Any:
    """`max_norm` rescales the rows that the batch looks up, so every shard must know them all."""
    if current.shard is not None:
        looked_up = all_gather(f"the max_norm embedding in {calling_layer().name}", None, input.unique().tolist()).notes
        input = torch.tensor([row for rows in looked_up for row in rows], dtype=torch.long, device=input.device)
    return _original(*private.EMBEDDING_RENORM)(weight, input, max_norm, norm_type)


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, *rest: Any, **kw: Any
) -> Any:
    if targets.dim() == 1 and current.shard is not None and not private.is_fake(targets):
        targets = uncompiled(_own_targets)(current.shard, targets, target_lengths)
    return _original(torch, "ctc_loss")(log_probs, targets, input_lengths, target_lengths, *rest, **kw)


def _own_targets(shard: RunningShard, flat: Tensor, lengths: Any) -> Tensor:
    """If every shard has the whole batch's transcripts end to end, its own start where the earlier shards' stop."""
    if (count := int(torch.as_tensor(lengths).sum())) >= len(flat):
        return flat
    notes = all_gather(f"the flat CTC targets in {calling_layer().name}", None, (shard.index, count)).notes
    start, total = sum(size for index, size in notes if index < shard.index), sum(size for _, size in notes)
    return flat[start : start + count] if total == len(flat) or shard.is_probe else flat  # torch says what is wrong.


def _pad_packed_sequence(data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: int) -> Any:
    if current.shard is not None:
        current.shard.padded_length = length
    return _original(*private.PAD_PACKED_SEQUENCE)(data, batch_sizes, batch_first, value, length)


def _refused_collective(name: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        if current.shard is None:
            return _original(torch.distributed.ProcessGroup, name)(*args, **kwargs)
        raise TorchrelayError(
            f"{calling_layer().name.capitalize()} calls a torch.distributed collective ({name}), but in this call the "
            "ranks do not run one shard each, so it would hang or miss rows. Use torchrelay.all_sum in its place, "
            "which sums over the shards wherever they run."
        )

    return refuse


_ALWAYS = [
    StandIn(nn.SyncBatchNorm, "forward", _sync_batch_norm),
    StandIn(*private.EMBEDDING_RENORM, _embedding_renorm),
    StandIn(torch, "ctc_loss", _ctc_loss),
]
_WHOLE_BATCH_NORM = [
    StandIn(functional, "batch_norm", _functional_batch_norm),
    StandIn(torch, "batch_norm", _torch_batch_norm),
    *(StandIn(*place, _torch_batch_norm) for place in private.ATEN_BATCH_NORM),
    StandIn(*private.PAD_PACKED_SEQUENCE, _pad_packed_sequence),
]
_NO_COLLECTIVES = [
    StandIn(torch.distributed.ProcessGroup, name, _refused_collective(name))
    for name in (private.collective_methods() if torch.distributed.is_available() else ())
]


def stand_ins(*, sync_batch_norm: bool, refuse_collectives: bool) -> list[StandIn]:
    return [*_ALWAYS, *(_WHOLE_BATCH_NORM if sync_batch_norm else ()), *(_NO_COLLECTIVES if refuse_collectives else ())]


@contextmanager
def standing_in(wanted: list[StandIn]) -> Iterator[None]:
    """Have exactly these in force, and afterwards those that were before."""
    before = list(_installed)
    try:
        _install(wanted)
        yield
    finally:
        _install(before)


def _install(wanted: list[StandIn]) -> None:
    while _installed:
        owner, name, _ = _installed.pop()
        setattr(owner, name, _original(owner, name))
    for stand_in in wanted:
        owner, name, replacement = stand_in
        if (found := vars(owner).get(name) or getattr(owner, name)) is not replacement:
            _stock[id(owner), name] = found
        _installed.append(stand_in)
        setattr(owner, name, replacement)
