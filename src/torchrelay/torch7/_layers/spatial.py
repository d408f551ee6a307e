"""Pooling, resizing and normalising."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrelay.torch7._layers.base import Layer, as_table
from torchrelay.torch7._layers.containers import Container


class ScaledPool(Container):
    """Multiplies the result of its child, which turns a mean into a sum."""

    def __init__(self, *layers: nn.Module, factor: int) -> None:
        super().__init__(*layers)
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return self[0](x) * self.factor


class KeepLastWindow(Container):
    """Torch7's ceil mode without padding: a last window that starts past the input is kept, and holds nothing."""

    def forward(self, x: Tensor) -> Tensor:
        pool: Any = self[0]
        y, margins, dilation = pool(x), [], getattr(pool, "dilation", 1)
        for dim in range(-1, -len(pool.stride) - 1, -1):
            span = (pool.kernel_size[dim] - 1) * (dilation if isinstance(dilation, int) else dilation[dim]) + 1
            margins += [0, (x.shape[dim] - span + pool.stride[dim] - 1) // pool.stride[dim] + 1 - y.shape[dim]]
        return F.pad(y, margins, value=0 if isinstance(pool, nn.AvgPool2d) else torch.finfo(x.dtype).min)


class RecordingMaxPool(nn.MaxPool2d):
    """Remembers its maxima for a MaxUnpool."""

    # Their indices, and the input's size. They belong to one pass, so copies and replicas of a layer must not see them.
    maxima: ClassVar[WeakKeyDictionary[nn.Module, tuple[Tensor, tuple[int, ...]]]] = WeakKeyDictionary()

    def __init__(
        self, kernel_size: tuple[int, int], stride: tuple[int, int], padding: tuple[int, int], ceil_mode: bool = False
    ) -> None:
        super().__init__(kernel_size, stride, padding, return_indices=True, ceil_mode=ceil_mode)

    def forward(self, x: Tensor) -> Tensor:
        y, indices = super().forward(x)
        RecordingMaxPool.maxima[self] = indices, tuple(x.shape[-2:])
        return y


class MaxUnpool(nn.Module):
    """Puts values back where `pooling` took its maxima from, earlier in the same pass."""

    def __init__(self, pooling: RecordingMaxPool) -> None:
        super().__init__()
        if not isinstance(pooling, RecordingMaxPool):
            raise TypeError("the layer that it undoes is no spatial max pooling")
        self.pooling = pooling

    def forward(self, x: Tensor) -> Tensor:
        indices, size = RecordingMaxPool.maxima[self.pooling]
        planes = x.new_zeros(*x.shape[:-2], math.prod(size))
        return planes.scatter(-1, indices.flatten(-2), x.flatten(-2)).unflatten(-1, size)


class TemporalMaxPool(nn.MaxPool1d):
    """Pools over time in (batch x) time x features."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(-1, -2)).transpose(-1, -2)


class Upsample(nn.Upsample):
    """Takes 3 dimensions for one image."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[None])[0] if x.dim() == 3 else super().forward(x)


class LocalResponseNorm(nn.LocalResponseNorm):
    """Takes 3 dimensions for one image."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[None])[0] if x.dim() == 3 else super().forward(x)


@dataclass(eq=False, repr=False)
class Normalize(Layer):
    """Scales the last dimension to unit p-norm. Unlike PyTorch, Torch7 adds `eps` before it takes the root."""

    p: float
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        if self.p == math.inf:
            return x / (x.abs().max(-1, keepdim=True).values + self.eps)
        return x / (x.abs().pow(self.p).sum(-1, keepdim=True) + self.eps).pow(1 / self.p)


def _local_average(estimator: nn.Module, coverage: nn.Module, x: Tensor) -> Tensor:
    """An estimate over each neighbourhood, corrected for how much of it lies inside the image."""
    ones = x.new_ones(x.shape[-3:])
    return estimator(x).reshape(x.shape) / coverage(ones).reshape(ones.shape)


class SubtractiveNormalization(nn.Module):
    """Subtracts the local mean. Its kernels are not trained."""

    def __init__(self, meanestimator: nn.Module) -> None:
        super().__init__()
        self.meanestimator = meanestimator.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return x - _local_average(self.meanestimator, self.meanestimator, x)


class DivisiveNormalization(nn.Module):
    """Divides by the local standard deviation. Its kernels are not trained."""

    def __init__(self, meanestimator: nn.Module, stdestimator: nn.Module, thresholder: nn.Module) -> None:
        super().__init__()
        self.meanestimator = meanestimator.requires_grad_(False)
        self.stdestimator = stdestimator.requires_grad_(False)
        self.thresholder = thresholder

    def forward(self, x: Tensor) -> Tensor:
        return x / self.thresholder(_local_average(self.stdestimator, self.meanestimator, x))


class ContrastiveNormalization(nn.Module):
    """Subtracts the local mean, then divides by the local standard deviation."""

    def __init__(self, normalizer: nn.Module) -> None:
        super().__init__()
        self.normalizer = normalizer

    def forward(self, x: Tensor) -> Tensor:
        return self.normalizer(x)


@dataclass(eq=False, repr=False)
class SymmetricPadding(Layer):
    """Mirrors the image at its edges, the edge's own pixels included. The order is left, right, top, bottom."""

    padding: tuple[int, ...]

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, [min(size, 0) for size in self.padding])
        left, right, top, bottom = (max(size, 0) for size in self.padding)
        for dim, before, after in ((-1, left, right), (-2, top, bottom)):
            first, last = x.narrow(dim, 0, before), x.narrow(dim, x.shape[dim] - after, after)
            x = torch.cat([first.flip(dim), x, last.flip(dim)], dim)
        return x


@dataclass(eq=False, repr=False)
class AdaptiveInstanceNorm(Layer):
    """Takes `[content, style]`, and gives each channel of the content the mean and the deviation of the style's."""

    eps: float

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        content, style = as_table(inputs)
        variance, mean = torch.var_mean(content, (-2, -1), correction=0, keepdim=True)
        deviation, target = torch.std_mean(style, (-2, -1), correction=0, keepdim=True)
        return (content - mean) * (variance + self.eps).rsqrt() * deviation + target
