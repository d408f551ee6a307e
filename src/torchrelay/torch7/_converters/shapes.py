"""Converters of layers that reshape or reduce one tensor."""

from collections.abc import Callable

from torch import nn

from torchrelay.formats.t7.values import sequence
from torchrelay.torch7._layers import shapes as layers
from torchrelay.torch7._lua_layer import Fields
from torchrelay.torch7._sharded import Squeeze, View
from torchrelay.weights.lua_nn.structure import LayerError


def _reduce(operation: str, lua: Fields) -> nn.Module:
    return layers.Reduce(
        operation, lua.position("dimension", 1), lua.integer("nInputDims", None), not lua.flag("squeeze", True)
    )


def _narrow(lua: Fields) -> nn.Module:
    index, length = lua.integer("index"), lua.integer("length", 1)
    if index > 0:
        return layers.Narrow(lua.position("dimension"), index - 1, length)
    # Torch7 starts at the front for any negative index, and takes as many as `length` would have left out.
    return layers.Narrow(lua.position("dimension"), 0, -length - 1 if length >= 0 else index - length - 2)


def _transpose(lua: Fields) -> nn.Module:
    pairs = [sequence(pair)[:2] for pair in sequence(lua.permutations)]
    if any([type(dim) for dim in pair] != [int, int] or min(pair) < 1 for pair in pairs):
        raise LayerError("its permutations are not pairs of dimensions")
    return layers.Transpose(tuple((a - 1, b - 1) for a, b in pairs), lua.integer("numInputDims", None))


def _replicate(lua: Fields) -> nn.Module:
    return layers.Replicate(lua.integer("nfeatures"), lua.position("dim", 1), lua.integer("ndim", None))


def _padding(lua: Fields) -> nn.Module:
    rank, value = lua.integer("nInputDim", None), lua.number("value", 0)
    return layers.Padding(lua.position("dim"), lua.integer("pad"), rank, value, lua.position("index", 1))


CONVERTERS: dict[str, Callable[[Fields], nn.Module]] = {
    "nn.View": lambda lua: View(lua.sizes("size"), lua.integer("numInputDims", None)),
    "nn.Reshape": lambda lua: layers.Reshape(lua.sizes("size"), lua.flag("batchMode", None)),
    "nn.Sum": lambda lua: _reduce("mean" if lua.flag("sizeAverage") else "sum", lua),
    "nn.Mean": lambda lua: _reduce("mean" if lua.flag("sizeAverage", True) else "sum", lua),
    "nn.Max": lambda lua: _reduce("max", lua),
    "nn.Min": lambda lua: _reduce("min", lua),
    "nn.Narrow": _narrow,
    "nn.Select": lambda lua: layers.Select(lua.position("dimension"), lua.position("index")),
    "nn.Transpose": _transpose,
    "nn.Squeeze": lambda lua: Squeeze(lua.position("dim", None), lua.integer("numInputDims", None)),
    "nn.Unsqueeze": lambda lua: layers.Unsqueeze(lua.position("pos"), lua.integer("numInputDims", None)),
    "nn.Replicate": _replicate,
    "nn.Padding": _padding,
}
