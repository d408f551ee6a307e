"""Converters of layers that take or give a table."""

from collections.abc import Callable

from torch import nn

from torchrelay.torch7._layers import tables as layers
from torchrelay.torch7._lua_layer import Fields


def _join_replicate(lua: Fields) -> nn.Module:
    dims = lua.position("dimensionReplicate"), lua.position("dimensionJoin")
    return layers.JoinReplicateTable(*dims, lua.integer("nInputDims", None))


def _select(lua: Fields) -> nn.Module:
    return layers.SelectTable(lua.index if isinstance(lua.index, str) else lua.position("index"))


CONVERTERS: dict[str, Callable[[Fields], nn.Module]] = {
    "nn.JoinTable": lambda lua: layers.JoinTable(lua.position("dimension"), lua.integer("nInputDims", None)),
    "onmt.JoinReplicateTable": _join_replicate,
    "nn.SplitTable": lambda lua: layers.SplitTable(lua.position("dimension"), lua.integer("nInputDims", None)),
    "nn.SelectTable": _select,
    "nn.NarrowTable": lambda lua: layers.NarrowTable(lua.position("offset"), lua.integer("length", 1)),
    "nn.FlattenTable": lambda lua: layers.FlattenTable(),
    "nn.CAddTable": lambda lua: layers.Combine("add"),
    "nn.CSubTable": lambda lua: layers.Combine("sub"),
    "nn.CMulTable": lambda lua: layers.Combine("mul"),
    "nn.CDivTable": lambda lua: layers.Combine("div"),
    "nn.CMaxTable": lambda lua: layers.Combine("max"),
    "nn.CMinTable": lambda lua: layers.Combine("min"),
    "nn.MM": lambda lua: layers.MatMul(lua.flag("transA"), lua.flag("transB")),
    "nn.DotProduct": lambda lua: layers.DotProduct(),
    "nn.CosineDistance": lambda lua: layers.CosineSimilarity(),
    "nn.PairwiseDistance": lambda lua: layers.PairwiseDistance(lua.number("norm", 2)),
}
