"""nn's layers that take or give a table."""

from torchrelay.weights.lua_nn.blueprint import Blueprint, ours
from torchrelay.weights.lua_nn.layer import Flow, Layer, Spec, Table

_EXTREME = "mask maskByteTensor maxIdx minIdx maxVals minVals gradMaxVals gradMinVals"


def _select(lua: Layer) -> Blueprint:
    return ours.SelectTable(lua["index"] if isinstance(lua["index"], str) else lua.position("index"))


LAYERS: Table = {
    "nn.JoinTable": Spec(lambda lua: ours.JoinTable(lua.position("dimension"), lua.integer("nInputDims", None))),
    "nn.SplitTable": Spec(
        lambda lua: ours.SplitTable(lua.position("dimension"), lua.integer("nInputDims", None)), flow=Flow.VIEW
    ),
    "nn.SelectTable": Spec(_select, flow=Flow.SELECT),
    "nn.NarrowTable": Spec(
        lambda lua: ours.NarrowTable(lua.position("offset"), lua.integer("length", 1)), flow=Flow.VIEW
    ),
    "nn.FlattenTable": Spec(lambda lua: ours.FlattenTable(), flow=Flow.VIEW, scratch="input_map"),
    "nn.CAddTable": Spec(lambda lua: ours.Combine("add")),
    "nn.CSubTable": Spec(lambda lua: ours.Combine("sub")),
    "nn.CMulTable": Spec(lambda lua: ours.Combine("mul"), scratch="tout"),
    "nn.CDivTable": Spec(lambda lua: ours.Combine("div")),
    "nn.CMaxTable": Spec(lambda lua: ours.Combine("max"), scratch=_EXTREME),
    "nn.CMinTable": Spec(lambda lua: ours.Combine("min"), scratch=_EXTREME),
    "nn.MM": Spec(lambda lua: ours.MatMul(lua.flag("transA"), lua.flag("transB"))),
    "nn.DotProduct": Spec(lambda lua: ours.DotProduct(), scratch="buffer"),
    "nn.CosineDistance": Spec(lambda lua: ours.CosineSimilarity(), scratch="buffer w1 w22 w w32 ones _input1 _input2"),
    "nn.PairwiseDistance": Spec(
        lambda lua: ours.PairwiseDistance(lua.number("norm", 2)), scratch="diff outExpand grad ones"
    ),
    "nn.MixtureTable": Spec(scratch="_gaterView _expert _expertView _sum _expert2 _expertView2"),
}
