"""dpnn's layers. The last versions of nn took some of them over, under the same names."""

from torchrelay.weights.lua_nn.blueprint import Blueprint, nn, ours
from torchrelay.weights.lua_nn.layer import Flow, Layer, Spec, Table, in_fields
from torchrelay.weights.lua_nn.packages.nn_containers import DECORATOR
from torchrelay.weights.lua_nn.structure import LayerError


def _convert_axes(lua: Layer) -> Blueprint:
    """It builds its inner layer in its first pass, so a file need not have one."""
    source, target = str(lua["inputShape"]), str(lua["outputShape"])
    if source == target:
        return nn.Identity()
    if "b" not in source or not (sorted(source) == sorted(target) or target in ("bf", "bt", "b")):
        raise LayerError("its outputShape cannot be made from its inputShape")
    return ours.Rearrange(source, target)


LAYERS: Table = {
    "nn.Serial nn.FireModule nn.NaN nn.Profile": DECORATOR,
    "nn.DontCast": Spec(DECORATOR.convert, flow=Flow.CHAIN, removed="_input _gradOutput"),
    "nn.Inception": Spec(lambda lua: ours.Batched(lua.child), flow=Flow.CHAIN),
    "nn.Convert": Spec(
        _convert_axes,
        children=in_fields(),
        removed="_input _gradInput __input __output __gradInput __gradOutput",
    ),
    "nn.Collapse": Spec(lambda lua: ours.Collapse(lua.integer("nInputDim")), flow=Flow.VIEW, removed="_input"),
    "nn.ZipTable": Spec(lambda lua: ours.ZipTable(), flow=Flow.VIEW),
    "nn.ZipTableOneToMany": Spec(lambda lua: ours.ZipOneToMany(), flow=Flow.VIEW, scratch="gradInputEl"),
    "nn.ReverseTable": Spec(lambda lua: ours.ReverseTable(), flow=Flow.VIEW),
    "nn.OneHot": Spec(lambda lua: ours.OneHot(lua.integer("outputSize")), removed="_input _single"),
    "nn.Clip": Spec(lambda lua: nn.Hardtanh(lua.number("minval"), lua.number("maxval")), removed="_mask _byte"),
    "nn.ArgMax": Spec(
        lambda lua: ours.ArgMax(lua.position("dim"), lua.integer("nInputDim")), removed="_value _indices"
    ),
    "nn.Constant": Spec(
        lambda lua: ours.Constant(lua.shape("value"), lua.integer("nInputDim", None)),
        lambda lua: {"value": lua.tensor("value")},
    ),
    "nn.TotalDropout": Spec(lambda lua: ours.TotalDropout(lua.number("p"))),
}
