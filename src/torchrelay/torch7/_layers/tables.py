"""Layers that take or give a list, where Torch7 has a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay.torch7._layers.base import Layer, as_table, batch_dim


@dataclass(eq=False, repr=False)
class JoinTable(Layer):
    dim: int
    sample_rank: int | None = None

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(as_table(inputs)), batch_dim(inputs[0], self.dim, self.sample_rank))


@dataclass(eq=False, repr=False)
class JoinReplicateTable(Layer):
    """Expands inputs of size 1 along `expand_dim` to match the others, and concatenates along `dim`."""

    expand_dim: int
    dim: int
    sample_rank: int | None = None

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        along = batch_dim(as_table(inputs)[0], self.expand_dim, self.sample_rank)
        sizes = [-1] * inputs[0].dim()
        sizes[along] = max(x.shape[along] for x in inputs)
        return torch.cat([x.expand(sizes) for x in inputs], batch_dim(inputs[0], self.dim, self.sample_rank))


@dataclass(eq=False, repr=False)
class SplitTable(Layer):
    dim: int
    sample_rank: int | None = None

    def forward(self, x: Tensor) -> list[Tensor]:
        dim = batch_dim(x, self.dim, self.sample_rank)
        return [x.select(dim, index) for index in range(x.shape[dim])]


@dataclass(eq=False, repr=False)
class SelectTable(Layer):
    """An element of a list, or an entry of a dict."""

    index: int | str

    def forward(self, inputs: Any) -> Any:
        return as_table(inputs)[self.index]


@dataclass(eq=False, repr=False)
class NarrowTable(Layer):
    start: int
    length: int

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        return list(as_table(inputs)[self.start : self.start + self.length])


class FlattenTable(nn.Module):
    def forward(self, inputs: Any) -> list[Any]:
        if not isinstance(inputs, list | tuple):
            return [inputs]
        return [leaf for item in inputs for leaf in self.forward(item)]


@dataclass(eq=False, repr=False)
class Combine(Layer):
    """Folds a list with "add", "sub", "mul", "div", "max" or "min". All take the first one's shape: none broadcasts."""

    operation: str

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        result, *others = as_table(inputs)
        for other in others[:1] if self.operation in ("sub", "div") else others:
            other = other.reshape(result.shape)
            if self.operation in ("max", "min"):
                # Where two are equal, the first gets all of the gradient.
                result = torch.where(other > result if self.operation == "max" else other < result, other, result)
            else:
                result = getattr(torch, self.operation)(result, other)
        return result


@dataclass(eq=False, repr=False)
class MatMul(Layer):
    transpose_first: bool = False
    transpose_second: bool = False

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        first, second = as_table(inputs)
        first = first.transpose(-1, -2) if self.transpose_first else first
        return first @ (second.transpose(-1, -2) if self.transpose_second else second)


def _rows(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    first, second = as_table(inputs)
    first = first[None] if first.dim() == 1 else first
    return first, second.reshape(first.shape)


class DotProduct(nn.Module):
    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        first, second = _rows(inputs)
        return (first * second).sum(1)


class CosineSimilarity(nn.Module):
    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        first, second = _rows(inputs)
        return (
            (first * second).sum(1) * (first.square().sum(1) + 1e-12).rsqrt() * (second.square().sum(1) + 1e-12).rsqrt()
        )


@dataclass(eq=False, repr=False)
class PairwiseDistance(Layer):
    p: float

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        first, second = _rows(inputs)
        return torch.linalg.vector_norm(first - second, self.p, dim=1)


class ZipTable(nn.Module):
    def forward(self, inputs: Sequence[Sequence[Any]]) -> list[list[Any]]:
        lists = [as_table(each) for each in as_table(inputs)]
        return [[each[at] for each in lists if at < len(each)] for at in range(max(map(len, lists)))]


class ZipOneToMany(nn.Module):
    """Pairs its first input with each element of its second."""

    def forward(self, inputs: Sequence[Any]) -> list[list[Any]]:
        one, many = as_table(inputs)
        return [[one, each] for each in as_table(many)]


class ReverseTable(nn.Module):
    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        return list(reversed(as_table(inputs)))


class ExpandAs(nn.Module):
    """Broadcasts the second of two tensors to the shape of the first, and returns both."""

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        first, second = as_table(inputs)
        return [first, second.expand_as(first)]


@dataclass(eq=False, repr=False)
class AuxiliaryOutputs(Layer):
    """All of a list in training, and one element in eval mode."""

    index: int

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        return list(as_table(inputs)) if self.training else as_table(inputs)[self.index]
