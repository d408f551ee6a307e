"""Layers with weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrelay.torch7._layers.base import Layer, as_table, channel_dim
from torchrelay.torch7._layers.containers import Container
from torchrelay.torch7._layers.recurrent import States


class Bilinear(nn.Bilinear):
    """Takes its two inputs as a list."""

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        return super().forward(*as_table(inputs))


class TemporalConvolution(nn.Conv1d):
    """A convolution over (batch x) time x features."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(-1, -2)).transpose(-1, -2)


class LookupTable(nn.Embedding):
    """An embedding whose indices count from 1 and may have any type."""

    def forward(self, indices: Tensor) -> Tensor:
        indices = indices.long() - 1
        if self.max_norm is None or not torch.compiler.is_exporting():
            return super().forward(indices)
        # An exported graph cannot rescale its own weights.
        rows = F.embedding(indices, self.weight)
        norms = rows.abs().pow(self.norm_type).sum(-1, keepdim=True).pow(1 / self.norm_type)
        return torch.where(norms > self.max_norm, rows * self.max_norm / (norms + 1e-7), rows)


class LookupTableMaskZero(LookupTable):
    """The index 0 gives zeros, and has the first row."""

    def forward(self, indices: Tensor) -> Tensor:
        return super().forward(indices + 1).masked_fill(indices.eq(0)[..., None], 0)


def add_batch(norm: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    """A hook for batch norm, to which one sample in eval mode is a batch of one. As in Torch7, so is the result."""
    # TorchScript cannot compile the test of the class.
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        rank = 5 if isinstance(norm, nn.BatchNorm3d) else 4 if isinstance(norm, nn.BatchNorm2d) else 2
        if inputs[0].dim() == rank - 1 and not norm.training:
            return (inputs[0][None],)
    return inputs


class PReLU(nn.PReLU):
    """Also takes a vector or an image that is not in a batch."""

    def forward(self, x: Tensor) -> Tensor:
        if channel_dim(x) == 0 and x.shape[0] == self.num_parameters:
            return super().forward(x[None])[0]
        return super().forward(x)


def _elementwise(operation: Any, x: Tensor, values: Tensor) -> Tensor:
    if values.dim() == x.dim() and all(size in (1, full) for size, full in zip(values.shape, x.shape, strict=True)):
        return operation(x, values)
    if values.numel() == x.shape[1:].numel():
        return operation(x, values.reshape(x.shape[1:]))
    return operation(x, values.reshape(() if values.numel() == 1 else x.shape))


@dataclass(eq=False, repr=False)
class Scale(Layer):
    """Multiplies by learned weights: one for each element of the input or of a sample, or broadcast."""

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = nn.Parameter(torch.ones(self.shape))

    def forward(self, x: Tensor) -> Tensor:
        return _elementwise(torch.mul, x, self.weight)


@dataclass(eq=False, repr=False)
class Shift(Layer):
    """Adds learned biases: one for each element of the input or of a sample, or broadcast."""

    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bias = nn.Parameter(torch.zeros(self.shape))

    def forward(self, x: Tensor) -> Tensor:
        return _elementwise(torch.add, x, self.bias)


@dataclass(eq=False, repr=False)
class ConstAffine(Layer):
    """Scales each channel of a batch by `a` and adds `b`. Neither is trained."""

    channels: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.a, self.b = nn.Buffer(torch.ones(self.channels)), nn.Buffer(torch.zeros(self.channels))

    def forward(self, x: Tensor) -> Tensor:
        shape = [-1, 1, 1] if x.dim() > 2 else [-1]
        return x * self.a.reshape(shape) + self.b.reshape(shape)


@dataclass(eq=False, repr=False)
class Constant(Layer):
    """Gives `value`, once for each sample if the input has more than `sample_rank` dimensions."""

    shape: tuple[int, ...]
    sample_rank: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.value = nn.Buffer(torch.zeros(self.shape))

    def forward(self, x: Tensor) -> Tensor:
        is_batch = self.sample_rank is not None and x.dim() > self.sample_rank
        return (self.value.expand(x.shape[0], *self.shape) if is_batch else self.value).clone()


@dataclass(eq=False, repr=False)
class SubSampling(Layer):
    """The sum of each window, times a weight for its channel, plus a bias."""

    channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = nn.Parameter(torch.ones(self.channels))
        self.bias = nn.Parameter(torch.zeros(self.channels))

    def forward(self, x: Tensor) -> Tensor:
        kernels = self.weight.reshape(-1, 1, 1, 1).expand(-1, 1, *self.kernel_size)
        return F.conv2d(x, kernels, self.bias, self.stride, groups=self.channels)


@dataclass(eq=False, repr=False)
class ConvolutionMap(Layer):
    """A convolution in which kernel k joins the input channel `connections[k, 0]` to the output `connections[k, 1]`."""

    in_channels: int
    out_channels: int
    kernels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = nn.Parameter(torch.zeros(self.kernels, *self.kernel_size))
        self.bias = nn.Parameter(torch.zeros(self.out_channels))
        self.connections = nn.Buffer(torch.zeros(self.kernels, 2, dtype=torch.long))

    def forward(self, x: Tensor) -> Tensor:
        slots = (self.connections[:, 1] * self.in_channels + self.connections[:, 0]).reshape(-1, 1, 1)
        dense = self.weight.new_zeros(self.out_channels * self.in_channels, *self.kernel_size)
        dense = dense.scatter_add(0, slots.expand_as(self.weight), self.weight)
        return F.conv2d(x, dense.unflatten(0, (self.out_channels, self.in_channels)), self.bias, self.stride)


def outputs_of(layer: nn.RNNBase, forward: Any, x: Tensor) -> Tensor:
    states = States.table(States.of_sequences)
    y, states[layer] = forward(x, states.get(layer))
    return y


class LSTM(nn.LSTM):
    """Returns only the sequence."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return outputs_of(self, super().forward, x)


class GRU(nn.GRU):
    """Returns only the sequence."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return outputs_of(self, super().forward, x)


class RNN(nn.RNN):
    """Returns only the sequence."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return outputs_of(self, super().forward, x)


class Arrangement(NamedTuple):
    """Where the elements of one tensor lie among those of another, taken in row-major order."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def of(self, source: Tensor) -> Tensor:
        return source.contiguous().view(-1)[self.offset :].as_strided(self.shape, self.strides)


class Tied(nn.Module):
    """Runs a layer whose weights are other parameters rearranged, so that training keeps the two equal.

    `sources` gives the shape of each such parameter, and `arrangements` makes the layer's weight from it.
    """

    def __init__(
        self, layer: nn.Module, sources: dict[str, tuple[int, ...]], arrangements: dict[str, Arrangement]
    ) -> None:
        super().__init__()
        self.layer, self.sources, self.arrangements = layer, sources, arrangements
        for name, shape in sources.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
            layer.register_parameter(name, None)

    def forward(self, x: Any) -> Any:
        weights = {name: arrangement.of(getattr(self, name)) for name, arrangement in self.arrangements.items()}
        return torch.func.functional_call(self.layer, weights, (x,))


class WeightNorm(Container):
    """Runs its child with the rows of `v` scaled to the lengths `g` as a weight."""

    def __init__(self, *layers: nn.Module, shape: tuple[int, ...], dim: int, arrangement: Arrangement) -> None:
        super().__init__(*layers)
        self.shape, self.dim, self.arrangement = shape, dim, arrangement
        self.g = nn.Parameter(torch.ones(shape[dim]))
        self.v = nn.Parameter(torch.ones(shape).movedim(dim, 0).reshape(shape[dim], -1))
        self[0].register_parameter("weight", None)

    def forward(self, x: Any) -> Any:
        rows = self.v * (self.g / (self.v.square().sum(1) + 1e-4).sqrt())[:, None]
        weight = rows.reshape(-1, *self.shape[: self.dim], *self.shape[self.dim + 1 :]).movedim(0, self.dim)
        return torch.func.functional_call(self[0], {"weight": self.arrangement.of(weight)}, (x,))
