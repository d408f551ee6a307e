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


class _Layer(NamedTuple):
    """What backward needs to know of a batch norm."""

    place: str
    values: int  # for each channel, in all shards
    eps: float
    is_fused: bool  # It uses the kernels of `SyncBatchNorm`, which only CUDA has.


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
    x = _as_kernels_want(x) if x.is_cuda else x
    with torch.no_grad():
        gathered, counts = _gather(shard, place, x, _own_statistics(x, dtype, eps))
        if (count := sum(counts)) == 1 and not shard.is_probe:  # The check has only some of the rows.
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
        is_fused, running = x.is_cuda and count > 0, []
        if count > 1 and running_mean is not None and running_var is not None:
            running = [running_mean.data, running_var.data]  # torch's own kernel leaves their version counters alone.
        if is_fused:
            mean, spread = _merge_fused(gathered, counts, running, momentum, eps)
        else:
            mean, spread = _merge(gathered, counts)
            if running:
                running[0].lerp_(mean.to(running[0].dtype), momentum)
                running[1].lerp_((spread * (count / (count - 1))).to(running[1].dtype), momentum)
    scale = torch.ones_like(mean) if weight is None else weight.to(dtype)
    shift = torch.zeros_like(mean) if bias is None else bias.to(dtype)
    place = f"the backward pass of {place} (exchange {shard.collectives})"
    return _Normalize.apply(x, scale, shift, mean, spread, _Layer(place, max(count, 1), eps, is_fused))


def _padded_extent(shard: RunningShard, x: Tensor, values: int) -> tuple[int, ...]:
    if x.dim() > 2 and len(x) == shard.rows:
        return tuple(x.shape[2:])
    length = shard.padded_length  # Time and rows have been flattened into one dimension.
    return (length,) if length and shard.rows and values % (length * shard.rows) == 0 else ()


def _gather(shard: RunningShard, place: str, x: Tensor, own: Tensor) -> tuple[Tensor, list[int]]:
    """Every shard's statistics, and the number of values behind each."""
    values = x.numel() // x.shape[1]
    extent = values, shard.rows, _padded_extent(shard, x, values)
    gathered, notes = all_gather(place, own, extent)
    extents = [_Extent(*note) for note in notes]
    paddings = {extent.padded for extent in extents}
    if len(paddings) > 1 and all(paddings) and (x.dim() > 2 or any(extent.rows > 1 for extent in extents)):
        shard.findings.append(
            f"The shards reach {place} padded to different lengths, so it counts less padding than one device would. "
            "Pad to the whole batch's length, as with pad_packed_sequence(..., total_length=<the input's length>)."
        )
    return gathered, [extent.values for extent in extents]


def _merge(gathered: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance over all shards."""
    # Spread within shards plus spread between them. Sums of squares would cancel where the mean is large.
    if min(counts) == max(counts):
        mean, within = gathered.mean(0).unbind()
        return mean, within.add_(gathered.select(1, 0).var(0, correction=0))
    shares = _on_device([count / sum(counts) for count in counts], gathered)[:, None]
    means, variances = gathered.unbind(1)
    mean = (means * shares).sum(0)
    return mean, ((means - mean).square_().add_(variances) * shares).sum(0)


def _merge_fused(
    gathered: Tensor, counts: list[int], running: list[Tensor], momentum: float, eps: float
) -> tuple[Tensor, Tensor]:
    """Each channel's mean and inverse deviation over all shards. It moves the `running` statistics too."""
    if 0 in counts:
        gathered = torch.stack([own for own, count in zip(gathered, counts, strict=True) if count])
    # The kernel takes its counts in the type of the running statistics, and 16 bits cannot hold them.
    wide: list[Any] = [statistic.to(gathered.dtype) for statistic in running] or [None, None]
    sizes = _on_device(list(filter(None, counts)), gathered)
    means, inverses = gathered.unbind(1)
    merged = torch.batch_norm_gather_stats_with_counts(means, means, inverses, wide[0], wide[1], momentum, eps, sizes)
    for statistic, value in zip(running, wide, strict=False):
        torch.autograd.graph.increment_version(statistic) if value is statistic else statistic.copy_(value)
    return merged


def _on_device(numbers: list[Any], like: Tensor) -> Tensor:
    """Made without a wait for the device."""
    if len(set(numbers)) == 1:
        return like.new_full([len(numbers)], numbers[0])
    return torch.tensor(numbers, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)


def _as_kernels_want(x: Tensor) -> Tensor:
    layouts = torch.channels_last, torch.channels_last_3d
    return x if any(x.is_contiguous(memory_format=layout) for layout in layouts) else x.contiguous()


def _own_statistics(x: Tensor, dtype: torch.dtype, eps: float) -> Tensor:
    """The mean and the biased variance of this shard's rows, stacked. CUDA has the inverse deviation for the latter."""
    if x.is_cuda and x.numel():
        return torch.stack(torch.batch_norm_stats(x, eps))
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
    """Normalises by given statistics. The `spread` is the variance, or for the fused kernels the inverse deviation."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, spread: Tensor, layer: _Layer
    ) -> Tensor:
        ctx.save_for_backward(x, scale, mean, spread)
        ctx.layer = layer
        with private.subclasses_ignored():  # A subclass would return a view, which no layer could change in place.
            kernel = torch.batch_norm_elemt if layer.is_fused and x.numel() else _affine
            return kernel(x, scale, shift, mean, spread, layer.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, (x, scale, *statistics) = ctx.layer, ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiable_backward(layer, gradient, x, scale), None, None, None
        kernel: Any = _fused_backward if layer.is_fused else _backward
        return *kernel(layer, ctx.needs_input_grad[:3], gradient, x, scale, *statistics), None, None, None


def _backward(
    layer: _Layer, wanted: tuple[bool, ...], gradient: Tensor, x: Tensor, scale: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor | None, ...]:
    """Built on torch's evaluation-mode kernels, which take given statistics and make one pass over the data."""
    inverse = (variance + layer.eps).rsqrt_()
    if x.numel():
        mask = [False, True, True]
        sums = _native_backward(gradient, x, scale, mean, variance, mean, inverse, False, layer.eps, mask)[1:]
    else:
        sums = torch.zeros_like(mean), torch.zeros_like(mean)
    if not wanted[0]:
        return None, *sums
    factor = scale * inverse
    slope, offset = all_gather(layer.place, torch.stack(sums)).stack.sum(0).mul_(factor).div_(-layer.values)
    return _affine(x, slope, offset, mean, variance, layer.eps).addcmul_(gradient, _by_channel(factor, x)), *sums


def _fused_backward(
    layer: _Layer, wanted: tuple[bool, ...], gradient: Tensor, x: Tensor, scale: Tensor, mean: Tensor, inverse: Tensor
) -> tuple[Tensor | None, ...]:
    shared = _as_kernels_want(gradient), x, mean, inverse, scale
    sums = torch.batch_norm_backward_reduce(*shared, *wanted) if x.numel() else list(map(torch.zeros_like, [mean] * 4))
    if not wanted[0]:
        return None, *sums[2:]
    plain, centred = all_gather(layer.place, torch.stack(sums[:2])).stack.sum(0).contiguous()
    count = x.new_full([1], layer.values, dtype=torch.int32)
    return torch.batch_norm_backward_elemt(*shared, plain, centred, count) if x.numel() else gradient, *sums[2:]


def _affine(x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    if not x.numel():
        return torch.empty_like(x)
    return torch.native_batch_norm(x, scale, shift, mean, variance, False, 0.0, eps)[0]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def _differentiable_backward(layer: _Layer, gradient: Tensor, x: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    """The same gradients from ordinary operations, with the statistics recomputed as functions of `x`."""
    dims = [0, *range(2, x.dim())]

    def batch_mean(name: str, own_sum: Tensor) -> Tensor:
        return _by_channel(sum_over_shards(own_sum, f"the {name} in {layer.place}") / layer.values, x)

    values, gradient = x.to(scale.dtype), gradient.to(scale.dtype)
    centred = values - batch_mean("mean", values.sum(dims))
    inverse = (batch_mean("variance", centred.square().sum(dims)) + layer.eps).rsqrt()
    normal = centred * inverse
    scale_gradient, shift_gradient = (gradient * normal).sum(dims), gradient.sum(dims)
    projected = gradient - batch_mean("offset", shift_gradient) - normal * batch_mean("slope", scale_gradient)
    return (projected * inverse * _by_channel(scale, x)).to(x.dtype), scale_gradient, shift_gradient
