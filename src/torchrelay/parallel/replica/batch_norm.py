"""Batch norm over the whole batch, of which this shard holds some rows."""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrelay._torch import private
from torchrelay.parallel.context import RunningShard
from torchrelay.parallel.replica.collectives import all_gather, sum_over_shards

_SMALLEST_FAST_PLANE = 32
_SCRATCH_BYTES = 4 << 20
_native_backward = torch.ops.aten.native_batch_norm_backward.default


class _Extent(NamedTuple):
    """How much of the batch a shard brings to the layer."""

    values: int  # for each channel
    rows: int
    padded: tuple[int, ...]  # the sizes that look like the extent of one padded sample


def whole_batch_norm(
    shard: RunningShard,
    place: str,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """`torch.nn.functional.batch_norm` in training mode. `place` names the layer to the other shards."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    with torch.no_grad():
        mean, variance, count = _statistics(shard, place, x, dtype)
        if count == 1 and not shard.is_probe:  # The check has only some of the batch's rows.
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
        if count > 1 and running_mean is not None and running_var is not None:
            # Through .data, because torch's own kernel leaves the version counters alone too.
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_((variance * (count / (count - 1))).to(running_var.dtype), momentum)
    scale = torch.ones_like(mean) if weight is None else weight.to(dtype)
    shift = torch.zeros_like(mean) if bias is None else bias.to(dtype)
    return _Normalize.apply(
        x, scale, shift, mean, variance, max(count, 1), eps, f"{place} (exchange {shard.collectives})"
    )


def _padded_extent(shard: RunningShard, x: Tensor, values: int) -> tuple[int, ...]:
    if x.dim() > 2 and len(x) == shard.rows:
        return tuple(x.shape[2:])
    length = shard.padded_length  # Time and rows have been flattened into one dimension.
    return (length,) if length and shard.rows and values % (length * shard.rows) == 0 else ()


def _statistics(shard: RunningShard, place: str, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, int]:
    """Each channel's mean and biased variance over all shards, and the number of values behind them."""
    values = x.numel() // x.shape[1]
    extent = values, shard.rows, _padded_extent(shard, x, values)
    gathered, notes = all_gather(place, _own_statistics(x, dtype), extent)
    extents = [_Extent(*note) for note in notes]
    paddings = {extent.padded for extent in extents}
    if len(paddings) > 1 and all(paddings) and (x.dim() > 2 or any(extent.rows > 1 for extent in extents)):
        shard.findings.append(
            f"The shards reach {place} padded to different lengths, so it counts less padding than one device would. "
            "Pad to the whole batch's length, as with pad_packed_sequence(..., total_length=<the input's length>)."
        )
    counts = [extent.values for extent in extents]
    count = sum(counts)
    # Spread within shards plus spread between them. Sums of squares would cancel where the mean is large.
    if min(counts) == max(counts):
        mean, within = gathered.mean(0).unbind()
        return mean, within.add_(gathered.select(1, 0).var(0, correction=0)), count
    shares = torch.tensor([[n / count] for n in counts], dtype=dtype, device="cpu").to(x.device, non_blocking=True)
    means, variances = gathered.unbind(1)
    mean = (means * shares).sum(0)
    return mean, ((means - mean).square_().add_(variances) * shares).sum(0), count


def _own_statistics(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The mean and the biased variance of this shard's rows, stacked."""
    if x.is_cpu and x.dim() > 2 and x.dtype == dtype and x.is_contiguous() and x.numel():
        planes = x.flatten(2)
        if planes.shape[2] >= _SMALLEST_FAST_PLANE:  # torch's own kernel is not vectorised for this layout.
            mean = planes.mean((0, 2), keepdim=True)
            pieces = planes.split(max(1, _SCRATCH_BYTES * len(x) // x.nbytes))
            squares = reduce(Tensor.add_, [(piece - mean).square_().sum((0, 2)) for piece in pieces])
            return torch.stack([mean.view(-1), squares.div_(len(x) * planes.shape[2])])
    scratch = torch.zeros(2, x.shape[1], dtype=dtype, device=x.device)
    # Given running statistics to update, the kernel answers in float32 for a 16-bit input.
    return torch.stack(torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0)) if x.numel() else scratch


class _Normalize(torch.autograd.Function):
    """Built on torch's evaluation-mode kernels, which take given statistics and make one pass over the data."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, *constants: Any
    ) -> Tensor:
        ctx.save_for_backward(x, scale, mean, variance)
        ctx.count, ctx.eps, ctx.place = constants
        with private.subclasses_ignored():  # A subclass would return a view, which no layer could change in place.
            return _affine(x, scale, shift, mean, variance, ctx.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, mean, variance = ctx.saved_tensors
        place = f"the backward pass of {ctx.place}"
        if torch.is_grad_enabled():
            return *_differentiable_backward(place, gradient, x, scale, ctx.count, ctx.eps), *[None] * 5
        inverse = (variance + ctx.eps).rsqrt_()
        if x.numel():
            wanted = [False, True, True]
            sums = _native_backward(gradient, x, scale, mean, variance, mean, inverse, False, ctx.eps, wanted)[1:]
        else:
            sums = torch.zeros_like(mean), torch.zeros_like(mean)
        x_gradient = None
        if ctx.needs_input_grad[0]:
            factor = scale * inverse
            slope, offset = all_gather(place, torch.stack(sums)).stack.sum(0).mul_(factor).div_(-ctx.count)
            x_gradient = _affine(x, slope, offset, mean, variance, ctx.eps)
            x_gradient.addcmul_(gradient, _by_channel(factor, x))
        return x_gradient, *sums, *[None] * 5


def _affine(x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    if not x.numel():
        return torch.empty_like(x)
    return torch.native_batch_norm(x, scale, shift, mean, variance, False, 0.0, eps)[0]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def _differentiable_backward(
    place: str, gradient: Tensor, x: Tensor, scale: Tensor, count: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The same gradients from ordinary operations, with the statistics recomputed as functions of `x`."""
    dims = [0, *range(2, x.dim())]

    def batch_mean(name: str, own_sum: Tensor) -> Tensor:
        return _by_channel(sum_over_shards(own_sum, f"the {name} in {place}") / count, x)

    values, gradient = x.to(scale.dtype), gradient.to(scale.dtype)
    centred = values - batch_mean("mean", values.sum(dims))
    inverse = (batch_mean("variance", centred.square().sum(dims)) + eps).rsqrt()
    normal = centred * inverse
    scale_gradient, shift_gradient = (gradient * normal).sum(dims), gradient.sum(dims)
    projected = gradient - batch_mean("offset", shift_gradient) - normal * batch_mean("slope", scale_gradient)
    return (projected * inverse * _by_channel(scale, x)).to(x.dtype), scale_gradient, shift_gradient
