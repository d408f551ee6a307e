"""What replaces a few of torch's functions while a shard runs: those that look across a batch, or must be watched.

The functions are replaced rather than the layers. So the user's layers keep their class, subclasses with a `forward` of
their own are covered, and no other operation pays anything. Other threads pass straight through.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchrelay._torch import private
from torchrelay.parallel.batch import losses
from torchrelay.parallel.context import CannotCut, RunningShard, current, uncompiled
from torchrelay.parallel.patching import Patch, StandIn, stock
from torchrelay.parallel.replica.batch_norm import whole_batch_norm
from torchrelay.parallel.replica.collectives import all_gather, layer_of
from torchrelay.parallel.state import writes


def _batch_norm_layer(self: Any, input: Tensor) -> Tensor:
    forward = stock(private.BatchNorm, "forward")
    if current.shard is None or not (self.training or self.running_mean is None):
        return forward(self, input)
    return uncompiled(_noting_layer)(current.shard, self, input)


def _noting_layer(shard: RunningShard, layer: Any, x: Tensor) -> Tensor:
    shard.batch_norm = layer
    try:
        if not shard.moves_statistics:
            return _in_training(x, None, None, layer.weight, layer.bias, 0.0, layer.eps)
        return stock(private.BatchNorm, "forward")(layer, x)
    finally:
        shard.batch_norm = None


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
        return stock(functional, "batch_norm")(input, running_mean, running_var, weight, bias, False, momentum, eps)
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
    return stock(torch, "batch_norm")(
        input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled
    )


def _in_training(x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, momentum: Any, eps: Any) -> Tensor:
    if (shard := current.shard) is None:
        return stock(functional, "batch_norm")(x, mean, variance, weight, bias, True, momentum, eps)
    if private.is_fake(x):
        # If `torch.compile` first looks at torch's functions while ours stand in, it takes them for graph operations.
        raise NotImplementedError("Shards cannot meet inside a compiled graph.")  # It breaks the graph here.
    place = f"the batch norm in {layer_of(shard.batch_norm, mean, weight)}"
    is_layer = shard.batch_norm is not None or id(mean) in shard.layer_names or isinstance(weight, nn.Parameter)
    if is_layer or x.dim() == 2 or _spans_the_batch(shard, place, x):
        mean, variance = (mean, variance) if shard.moves_statistics else (None, None)
        return whole_batch_norm(shard, place, x, mean, variance, weight, bias, momentum, eps)
    return stock(torch, "batch_norm")(
        x, weight, bias, mean, variance, True, momentum, eps, torch.backends.cudnn.enabled
    )


def _spans_the_batch(shard: RunningShard, place: str, x: Tensor) -> bool:
    """Instance norm is often written as a batch norm of `x.view(1, rows * channels, ...)`, where no samples meet."""
    lengths, rows = zip(*all_gather(place, None, (len(x), shard.rows)).notes, strict=True)
    if len(rows) > 1 and set(lengths) == set(rows) == {1}:
        raise CannotCut(
            f"With one row in each shard, {place} could be meant for the batch or for each sample. Use "
            "nn.BatchNorm or F.instance_norm, which say which, or give some shard more than one row."
        )
    return len(rows) == 1 or set(lengths) != {1}


def _sync_batch_norm(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Its own `forward` would talk to the default process group, whose ranks need not hold one shard each."""
    return private.BatchNorm.forward(self, input)


def _embedding_renorm(weight: Tensor, input: Tensor, max_norm: float, norm_type: float) -> Any:
    """`max_norm` rescales the rows that the batch looks up, so every shard must know them all."""
    if current.shard is not None:
        looked_up = all_gather(f"the max_norm embedding in {layer_of(weight)}", None, input.unique().tolist()).notes
        input = torch.tensor([row for rows in looked_up for row in rows], dtype=torch.long, device=input.device)
    return stock(*private.EMBEDDING_RENORM)(weight, input, max_norm, norm_type)


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, blank: int = 0, *rest: Any, **kw: Any
) -> Any:
    if targets.dim() == 1 and current.shard is not None and not private.is_fake(targets):
        letters = [letter for letter in range(min(3, log_probs.shape[-1])) if letter != blank]
        targets = uncompiled(_own_targets)(current.shard, targets, target_lengths, letters)
    return stock(torch, "ctc_loss")(log_probs, targets, input_lengths, target_lengths, blank, *rest, **kw)


def _own_targets(shard: RunningShard, flat: Tensor, lengths: Any, letters: list[int]) -> Tensor:
    """If every shard has the whole batch's transcripts end to end, its own start where the earlier shards' stop."""
    lengths = torch.as_tensor(lengths).view(-1).tolist()
    if shard.is_probe:  # Its rows are out of their order, so each gets a transcript made of two of the `letters`.
        return flat.new_tensor([letters[index % len(letters)] for length in lengths for index in range(length)])
    if (count := sum(lengths)) >= len(flat):
        return flat
    notes = all_gather("the flat CTC targets", None, (shard.index, count)).notes
    start, total = sum(size for index, size in notes if index < shard.index), sum(size for _, size in notes)
    return flat[start : start + count] if total == len(flat) else flat  # torch says what is wrong.


def _pad_packed_sequence(data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: int) -> Any:
    if current.shard is not None:
        current.shard.padded_length = length
    return stock(*private.PAD_PACKED_SEQUENCE)(data, batch_sizes, batch_first, value, length)


def _backward(*args: Any, **kwargs: Any) -> None:
    if current.shard is not None and not current.shard.in_backward:
        raise CannotCut(
            "forward calls backward(), whose gradients would stay on the replica that computed them. Return the loss, "
            "and go back from it outside."
        )
    stock(torch.autograd, "backward")(*args, **kwargs)


# After a graph break, `torch.compile` looks a method up again by its name.
_batch_norm_layer.__name__ = _sync_batch_norm.__name__ = "forward"
SYNC_BATCH_NORM = StandIn(nn.SyncBatchNorm, "forward", _sync_batch_norm)
_ALWAYS = [
    SYNC_BATCH_NORM,
    StandIn(*private.EMBEDDING_RENORM, _embedding_renorm),
    StandIn(torch, "ctc_loss", _ctc_loss),
    StandIn(torch.autograd, "backward", _backward),
    *losses.STAND_INS,
    *writes.STAND_INS,
]
_WHOLE_BATCH_NORM = [
    StandIn(private.BatchNorm, "forward", _batch_norm_layer),
    StandIn(functional, "batch_norm", _functional_batch_norm),
    StandIn(torch, "batch_norm", _torch_batch_norm),
    *(StandIn(*place, _torch_batch_norm) for place in private.ATEN_BATCH_NORM),
    StandIn(*private.PAD_PACKED_SEQUENCE, _pad_packed_sequence),
]


def for_a_pass(*, sync_batch_norm: bool) -> Patch:
    return Patch(_ALWAYS + _WHOLE_BATCH_NORM if sync_batch_norm else _ALWAYS)
