"""Modules that route data between their children."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrelay.torch7._layers.base import as_table


class Container(nn.ModuleList):
    """Children that can be indexed like those of a Sequential."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(layers)

    __repr__ = nn.Module.__repr__


class ConcatTable(Container):
    """Gives the input to every child, and returns the list of their results."""

    def forward(self, x: Any) -> list[Any]:
        return [layer(x) for layer in self]


class Concat(Container):
    """Gives the input to every child, and concatenates their results."""

    def __init__(self, *layers: nn.Module, dim: int) -> None:
        super().__init__(*layers)
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}"

    def forward(self, x: Any) -> Tensor:
        return torch.cat([layer(x) for layer in self], self.dim)


class DepthConcat(Concat):
    """A Concat that centres smaller results among zeros."""

    def forward(self, x: Any) -> Tensor:
        results = [layer(x) for layer in self]
        largest = [max(sizes) for sizes in zip(*(result.shape for result in results), strict=True)]
        padded = []
        for result in results:
            margins = []
            for dim in reversed(range(result.dim())):
                missing = 0 if dim == self.dim % result.dim() else largest[dim] - result.shape[dim]
                margins += [missing // 2, missing - missing // 2]
            padded.append(F.pad(result, margins))
        return torch.cat(padded, self.dim)


class ParallelTable(Container):
    """Gives each child its own element of a list."""

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        return [layer(as_table(inputs)[index]) for index, layer in enumerate(self)]


class MapTable(Container):
    """Gives every element of a list to the first child, unless the element has a child of its own."""

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        return [self[index if index < len(self) else 0](x) for index, x in enumerate(as_table(inputs))]


class Parallel(Container):
    """Gives each child its own slice of a tensor, and concatenates their results."""

    def __init__(self, *layers: nn.Module, input_dim: int, output_dim: int) -> None:
        super().__init__(*layers)
        self.input_dim, self.output_dim = input_dim, output_dim

    def extra_repr(self) -> str:
        return f"input_dim={self.input_dim}, output_dim={self.output_dim}"

    def forward(self, x: Tensor) -> Tensor:
        slices = range(x.shape[self.input_dim])
        return torch.cat([self[index](x.select(self.input_dim, index)) for index in slices], self.output_dim)


class Bottle(Container):
    """Merges leading dimensions until its child can take the input, and parts them again afterwards."""

    def __init__(self, *layers: nn.Module, input_rank: int) -> None:
        super().__init__(*layers)
        self.input_rank = input_rank

    def extra_repr(self) -> str:
        return f"input_rank={self.input_rank}"

    def forward(self, x: Tensor) -> Tensor:
        extra = x.dim() - self.input_rank
        if extra < 1:
            return self[0](x)
        y = self[0](x.flatten(0, extra))
        return y.reshape(*x.shape[:extra], y.shape[0] // math.prod(x.shape[:extra]), *y.shape[1:])


class OnFirst(Container):
    """Runs its child on a tensor, or on the first element of a list."""

    def forward(self, x: Any) -> Any:
        return self[0](x if isinstance(x, Tensor) else x[0])


class Batched(Container):
    """Gives its child a single image as a batch of one."""

    def forward(self, x: Tensor) -> Tensor:
        return self[0](x[None])[0] if x.dim() == 3 else self[0](x)


class Node(NamedTuple):
    """A step of a Graph. It takes the results of earlier steps, then applies a child or selects an element."""

    inputs: tuple[int, ...] = ()
    child: int | None = None
    select: int | None = None


class Graph(Container):
    """Runs its nodes in order. One with no inputs gets the graph's input, and the last gives the output."""

    def __init__(self, *layers: nn.Module, nodes: Sequence[Node]) -> None:
        super().__init__(*layers)
        self.nodes = list(nodes)

    def forward(self, x: Any) -> Any:
        last_reader = {source: index for index, node in enumerate(self.nodes) for source in node.inputs}
        results: dict[int, Any] = {}
        for index, node in enumerate(self.nodes):
            inputs = [results[source] for source in node.inputs] or [x]
            value = inputs[0] if len(inputs) == 1 else inputs
            if node.select is not None:
                value = as_table(value)[node.select]
            elif node.child is not None:
                value = self[node.child](value)
            results[index] = value
            for source in node.inputs:
                if last_reader[source] == index:
                    results.pop(source, None)
        return results[len(self.nodes) - 1]


class Overwrite(Container):
    """Puts its child's result in the memory of the input, where another branch will see it."""

    def forward(self, x: Any) -> Tensor:
        target = x if isinstance(x, Tensor) else x[0]
        return target.copy_(self[0](copied(x)))


def copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone(memory_format=torch.contiguous_format)
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if isinstance(value, list | tuple) else value


def copy_input(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook that keeps a later Overwrite from spoiling what the caller or autograd holds."""
    return tuple(copied(inputs))


def copy_output(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    """A hook that keeps a later Overwrite from spoiling a result that autograd holds."""
    return copied(output)
