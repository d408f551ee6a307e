"""Layers that keep the shape of their input."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrelay.torch7._layers.base import Layer, channel_dim


class Abs(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x >= 0, x, -x)  # Torch7's slope at 0 is 1


class Exp(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.exp()


class Log(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.log()


class Sqrt(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # Torch7's slope at 0 is 0. An infinite one would fill the gradients of L2 pooling with NaN.
        zero = x == 0
        return x.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


@dataclass(eq=False, repr=False)
class Power(Layer):
    exponent: float

    def forward(self, x: Tensor) -> Tensor:
        return x.pow(self.exponent)


@dataclass(eq=False, repr=False)
class AddConstant(Layer):
    value: float | tuple[float, ...]

    def forward(self, x: Tensor) -> Tensor:
        return x + (x.new_tensor(self.value) if isinstance(self.value, tuple) else self.value)


@dataclass(eq=False, repr=False)
class MulConstant(Layer):
    value: float

    def forward(self, x: Tensor) -> Tensor:
        return x * self.value


@dataclass(eq=False, repr=False)
class Softmax(Layer):
    """Over the channels, which the input's rank locates, or with `whole_sample` over all of each sample."""

    log: bool = False
    negate: bool = False
    whole_sample: bool = False

    def forward(self, x: Tensor) -> Tensor:
        function = F.log_softmax if self.log else F.softmax
        dim = channel_dim(x)
        if self.whole_sample:
            return function(x.flatten(dim), dim).reshape(x.shape)
        return function(-x if self.negate else x, dim)


@dataclass(eq=False, repr=False)
class Dropout(Layer):
    """Dropout that, unless `rescale`, leaves survivors alone and multiplies by 1 - p in eval mode instead.

    One draw covers the last `shared_dims` dimensions. With `always`, it drops in eval mode too.
    """

    p: float
    shared_dims: int = 0
    rescale: bool = False
    always: bool = False

    def forward(self, x: Tensor) -> Tensor:
        keep = 1 - self.p
        if not (self.training or self.always):
            return x if self.rescale else x * keep
        mask = x.new_empty(*x.shape[: x.dim() - self.shared_dims], *[1] * self.shared_dims).bernoulli_(keep)
        return x * (mask / keep if self.rescale else mask)


@dataclass(eq=False, repr=False)
class GradientReversal(Layer):
    """The identity, with its gradient multiplied by `-factor`."""

    factor: float

    def forward(self, x: Tensor) -> Tensor:
        return x.detach() - self.factor * (x - x.detach())


@dataclass(eq=False, repr=False)
class TotalVariation(Layer):
    """The identity, which adds to its gradient that of a penalty on differences between neighbouring pixels."""

    strength: float

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return x
        image = x.detach()
        across = self.strength * (image[..., :-1, :-1] - image[..., :-1, 1:])
        down = self.strength * (image[..., :-1, :-1] - image[..., 1:, :-1])
        penalty = F.pad(across + down, (0, 1, 0, 1)) - F.pad(across, (1, 0, 0, 1)) - F.pad(down, (0, 1, 1, 0))
        inner = x.view_as(x)
        inner.register_hook(lambda gradient: gradient + penalty)
        return inner.clone()


class Detach(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.detach()


@dataclass(eq=False, repr=False)
class TotalDropout(Layer):
    """In training, zeroes the whole input with the probability `p`."""

    p: float

    def forward(self, x: Tensor) -> Tensor:
        return x * x.new_empty(()).bernoulli_(1 - self.p) if self.training else x


@dataclass(eq=False, repr=False)
class WhiteNoise(Layer):
    """Adds normal noise in training, and its mean in eval mode."""

    mean: float
    std: float

    def forward(self, x: Tensor) -> Tensor:
        return x + (torch.empty_like(x).normal_(self.mean, self.std) if self.training else self.mean)
