"""Converters of containers. Data-parallel wrappers need none: they are gone before conversion starts."""

from collections.abc import Callable

from torch import nn

from torchrelay.torch7._layers import containers as layers
from torchrelay.torch7._lua_layer import Fields
from torchrelay.weights.lua_nn.structure import LayerError, graph_steps


def _sequential(lua: Fields) -> nn.Module:
    return nn.Sequential(*lua.children())


def _wrapped(lua: Fields) -> nn.Module:
    return nn.Sequential(lua.child())


def _map(lua: Fields) -> nn.Module:
    return layers.MapTable(lua.child(), *lua.children()[1:])


def _parallel(lua: Fields) -> nn.Module:
    return layers.Parallel(
        *lua.children(), input_dim=lua.position("inputDimension"), output_dim=lua.position("outputDimension")
    )


def _graph(lua: Fields) -> nn.Module:
    if "forwardnodes" not in lua.fields:
        raise LayerError("it has no field 'forwardnodes'")
    return layers.Graph(*lua.children(), nodes=[layers.Node(*step) for step in graph_steps(lua.layer)])


_OPENNMT = "LSTM GRU GlobalAttention NoAttention MaskedSoftmax WordEmbedding FeaturesEmbedding Bridge Network"

CONVERTERS: dict[str, Callable[[Fields], nn.Module]] = {
    "nn.Sequential": _sequential,
    "nn.SpatialLPPooling": _sequential,
    "nn.Concat": lambda lua: layers.Concat(*lua.children(), dim=lua.position("dimension")),
    "nn.DepthConcat": lambda lua: layers.DepthConcat(*lua.children(), dim=lua.position("dimension")),
    "nn.ConcatTable": lambda lua: layers.ConcatTable(*lua.children()),
    "nn.ParallelTable": lambda lua: layers.ParallelTable(*lua.children()),
    "nn.MapTable": _map,
    "nn.Parallel": _parallel,
    "nn.Bottle": lambda lua: layers.Bottle(lua.child(), input_rank=lua.integer("nInputDim", 2)),
    "nn.Decorator": _wrapped,
    "nn.gModule": _graph,
    **{f"onmt.{name}": _wrapped for name in _OPENNMT.split()},
    "onmt.Generator": lambda lua: layers.OnFirst(lua.child()),
    "onmt.FeaturesGenerator": lambda lua: layers.OnFirst(lua.child()),
}
