"""Layers that reshape or reduce one tensor. `sample_rank`, if known, tells a batch from a single sample."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrelay.torch7._layers.base import Layer, batch_dim


@dataclass(eq=False, repr=False)
class View(Layer):
    """Reshapes each sample. What is left over becomes a batch dimension."""

    shape: tuple[int, ...]
    sample_rank: int | None = None

    def forward(self, x: Tensor) -> Tensor:
        leading = x.shape[: max(0, x.dim() - (self.sample_rank or x.dim()))]
        if -1 in self.shape:
            return x.reshape(math.prod(leading), *self.shape) if leading else x.reshape(self.shape)
        y = x.reshape(-1, *self.shape)
        return y if leading or y.shape[0] != 1 else y[0]


@dataclass(eq=False, repr=False)
class Reshape(Layer):
    """Reshapes one sample or a batch. Unless `batched` says which it is, the input's size does."""

    shape: tuple[int, ...]
    batched: bool | None = None

    def forward(self, x: Tensor) -> Tensor:
        batched = self.batched
        if batched is None:
            size = math.prod(self.shape)
            batched = math.prod(x.shape[1:]) == size or x.numel() != size
        return x.reshape(x.shape[0], *self.shape) if batched else x.reshape(self.shape)


@dataclass(eq=False, repr=False)
class Reduce(Layer):
    """The "sum", "mean", "max" or "min" along a dimension. A vector gives a vector of one element."""

    operation: str
    dim: int
    sample_rank: int | None = None
    keepdim: bool = False

    def forward(self, x: Tensor) -> Tensor:
        y = getattr(x, self.operation)(batch_dim(x, self.dim, self.sample_rank), keepdim=self.keepdim or x.dim() == 1)
        return y if isinstance(y, Tensor) else y.values


@dataclass(eq=False, repr=False)
class Narrow(Layer):
    """A range of one dimension. A `length` of -1 reaches the end, and -2 stops one short of it."""

    dim: int
    start: int
    length: int

    def forward(self, x: Tensor) -> Tensor:
        length = self.length if self.length >= 0 else x.shape[self.dim] - self.start + self.length + 1
        return x.narrow(self.dim, self.start, length)


@dataclass(eq=False, repr=False)
class Select(Layer):
    dim: int
    index: int

    def forward(self, x: Tensor) -> Tensor:
        return x.select(self.dim, self.index)


@dataclass(eq=False, repr=False)
class Transpose(Layer):
    """Swaps pairs of a sample's dimensions, one pair after another."""

    pairs: tuple[tuple[int, ...], ...]
    sample_rank: int | None = None

    def forward(self, x: Tensor) -> Tensor:
        extra = x.dim() - (self.sample_rank or x.dim())
        for first, second in self.pairs:
            x = x.transpose(first + extra, second + extra)
        return x


@dataclass(eq=False, repr=False)
class Squeeze(Layer):
    """Drops one of a sample's dimensions if its size is 1, or all such. Torch7 has no scalars, so one remains."""

    dim: int | None = None
    sample_rank: int | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.dim is not None:
            return x.squeeze(batch_dim(x, self.dim, self.sample_rank)) if x.dim() > 1 else x
        first = batch_dim(x, 0, self.sample_rank)
        kept = [size for size in x.shape[first:] if size != 1]
        if not kept and first and x.shape[0] == 1:
            return x.reshape(1, 1)
        return x.reshape([*x.shape[:first], *kept] or [1])


@dataclass(eq=False, repr=False)
class Unsqueeze(Layer):
    dim: int
    sample_rank: int | None = None

    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(self.dim + x.dim() - (self.sample_rank or x.dim()))


@dataclass(eq=False, repr=False)
class Replicate(Layer):
    """Repeats a sample along a new dimension."""

    count: int
    dim: int = 0
    sample_rank: int | None = None

    def forward(self, x: Tensor) -> Tensor:
        dim = self.dim + (x.dim() > (self.sample_rank or x.dim()))
        return x.unsqueeze(dim).expand(*x.shape[:dim], self.count, *x.shape[dim:])


@dataclass(eq=False, repr=False)
class Padding(Layer):
    """Inserts `abs(count)` entries, `inset` entries from the front if `count` is negative, or else from the back."""

    dim: int
    count: int
    sample_rank: int | None = None
    value: float = 0
    inset: int = 0

    def forward(self, x: Tensor) -> Tensor:
        dim = self.dim + (x.dim() != (self.sample_rank or x.dim()))
        size = x.shape[dim]
        at = size - self.inset if self.count > 0 else self.inset
        filler = x.new_full((*x.shape[:dim], abs(self.count), *x.shape[dim + 1 :]), self.value)
        return torch.cat([x.narrow(dim, 0, at), filler, x.narrow(dim, at, size - at)], dim)


@dataclass(eq=False, repr=False)
class Collapse(Layer):
    """Makes each sample a vector."""

    sample_rank: int

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(int(x.dim() > self.sample_rank))


@dataclass(eq=False, repr=False)
class Flip(Layer):
    dim: int

    def forward(self, x: Tensor) -> Tensor:
        return x.flip(self.dim)


@dataclass(eq=False, repr=False)
class CReLU(Layer):
    """The positive parts of the input and of its negative, as twice as many channels."""

    sample_rank: int

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, -x], batch_dim(x, 0, self.sample_rank)).relu()


@dataclass(eq=False, repr=False)
class ArgMax(Layer):
    """The positions of the maxima, counted from 1."""

    dim: int
    sample_rank: int

    def forward(self, x: Tensor) -> Tensor:
        return x.argmax(self.dim + (x.dim() > self.sample_rank), keepdim=x.dim() == 1) + 1


@dataclass(eq=False, repr=False)
class OneHot(Layer):
    """Takes indices that count from 1, of any type."""

    classes: int

    def __post_init__(self) -> None:
        super().__post_init__()
        # It follows the module's type, which the indices do not give.
        self.one = nn.Buffer(torch.ones((), device="cpu"), persistent=False)

    def forward(self, indices: Tensor) -> Tensor:
        return F.one_hot(indices.long() - 1, self.classes) * self.one


@dataclass(eq=False, repr=False)
class Rearrange(Layer):
    """From one order of lettered axes to another, or to "bf", "bt" or "b". The batch is "b", and may be absent."""

    source: str
    target: str

    def forward(self, x: Tensor) -> Tensor:
        batch = self.source.index("b")
        if x.dim() < len(self.source):
            return self.forward(x.unsqueeze(batch)).squeeze(self.target.index("b"))
        if sorted(self.source) == sorted(self.target):
            return x.permute([self.source.index(axis) for axis in self.target])
        rows = x.transpose(0, batch).reshape(x.shape[batch], -1)
        return rows[:, 0] if self.target == "b" else rows
