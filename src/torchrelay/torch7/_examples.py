"""Inputs on which a converted network is checked, and the check itself."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._advice import option
from torchrelay._errors import MismatchError
from torchrelay.torch7._layers.shapes import OneHot
from torchrelay.torch7._layers.weighted import LookupTable, LookupTableMaskZero

Shapes = Sequence[Sequence[int]]


class FlatSignature(nn.Module):
    """Takes one argument for each input tensor, and returns a flat tuple of tensors."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(_leaves(self.network(inputs[0] if len(inputs) == 1 else list(inputs))))


def _leaves(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [leaf for item in value for leaf in _leaves(item)]


def run(network: nn.Module, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The outputs, with the same random draws every time. A LookupTable with maxNorm changes its own weights."""
    rescales = any(getattr(layer, "max_norm", None) is not None for layer in network.modules())
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return FlatSignature(copy.deepcopy(network) if rescales else network)(*inputs)


def example_inputs(network: nn.Module, shapes: Shapes) -> list[Tensor]:
    """Random inputs that the network takes: of any sign if they give finite results, else positive, else indices."""
    generator = torch.Generator().manual_seed(0)
    rows = min(filter(None, map(_largest_index, network.modules())), default=2)
    kinds: list[Callable[[Sequence[int]], Tensor]] = [
        lambda shape: torch.randn(shape, generator=generator),
        lambda shape: torch.rand(shape, generator=generator) + 0.1,
        lambda shape: torch.randint(1, rows + 1, tuple(shape), generator=generator).float(),
    ]
    usable, failure = None, ""
    for kind in kinds:
        inputs = [kind(shape) for shape in shapes]
        try:
            if all(output.isfinite().all() for output in run(network, inputs)):
                return inputs
            usable = inputs
        except RecursionError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError) as error:
            failure = str(error).partition("\n")[0]
    if usable is None:
        given = " and ".join("x".join(map(str, shape)) for shape in shapes)
        raise MismatchError(
            f"The network does not take input of shape {given} ({failure}). Correct {option('input_shape')}: "
            "include the batch dimension, and give a shape for each tensor if the network takes a table."
        )
    return usable


def _largest_index(layer: nn.Module) -> int | None:
    if isinstance(layer, LookupTable):
        return layer.num_embeddings - isinstance(layer, LookupTableMaskZero)
    return layer.classes if isinstance(layer, OneHot) else None


def largest_error(expected: Sequence[Tensor], found: Sequence[Tensor]) -> float | None:
    """The largest difference, or None if it is more than rounding explains."""
    if [each.shape for each in expected] != [each.shape for each in found]:
        return None
    largest = 0.0
    for want, got in zip(expected, found, strict=True):
        # Rounding errors in a sum follow the size of its terms, for which the largest output stands in.
        typical = want.masked_fill(~(want.abs() < 1e30), 0).abs().max().item()
        if not torch.allclose(got, want, rtol=1e-3, atol=1e-4 * typical + 1e-7, equal_nan=True):
            return None
        largest = max(largest, (got - want).nan_to_num(0).abs().max().item())
    return largest
