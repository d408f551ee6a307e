"""nn's and nngraph's containers. Data-parallel wrappers need no entry: `structure.unwrapped` removes them first."""

from torchrelay.formats.t7.values import Object, sequence
from torchrelay.weights.lua_nn.blueprint import Blueprint, nn, ours
from torchrelay.weights.lua_nn.layer import Child, Flow, Layer, Spec, Table, held_layers
from torchrelay.weights.lua_nn.stands_for import restored
from torchrelay.weights.lua_nn.structure import graph_nodes

CHAIN = Spec(lambda lua: nn.Sequential(*lua.inside), flow=Flow.CHAIN)
DECORATOR = Spec(lambda lua: nn.Sequential(lua.child), flow=Flow.CHAIN)


def _parallel(lua: Layer) -> Blueprint:
    input_dim, output_dim = lua.position("inputDimension"), lua.position("outputDimension")
    return ours.Parallel(*lua.inside, input_dim=input_dim, output_dim=output_dim)


def _mapped(lua: Layer) -> list[Child]:
    """The rest of `modules` are clones, as many as the last input was long. Unshared ones have their own weights."""
    if "module" in lua.fields and lua.flag("shared", True):
        return [Child("0", "module", lua["module"])]
    return held_layers(lua)


def _drop_clones(layer: Object) -> None:
    if layer.fields.get("shared") is not False:
        layer.modules = sequence(layer.fields.get("modules"))[:1]


def _graph(lua: Layer) -> Blueprint:
    return ours.Graph(*lua.inside, nodes=[ours.Node(*node) for node in graph_nodes(lua.source)])


LAYERS: Table = {
    "nn.Sequential": Spec(CHAIN.convert, flow=Flow.CHAIN, read_as=restored),
    "nn.SpatialLPPooling nn.Maxout nn.LayerNormalization": CHAIN,
    "nn.Decorator": DECORATOR,
    "nn.Concat": Spec(lambda lua: ours.Concat(*lua.inside, dim=lua.position("dimension")), flow=Flow.JOIN),
    "nn.DepthConcat": Spec(lambda lua: ours.DepthConcat(*lua.inside, dim=lua.position("dimension")), flow=Flow.JOIN),
    "nn.Parallel": Spec(_parallel, flow=Flow.JOIN),
    "nn.ConcatTable": Spec(lambda lua: ours.ConcatTable(*lua.inside), flow=Flow.BRANCH),
    "nn.ParallelTable": Spec(lambda lua: ours.ParallelTable(*lua.inside), flow=Flow.ZIP),
    "nn.MapTable": Spec(
        lambda lua: ours.MapTable(lua.child, *lua.inside[1:]),
        children=_mapped,
        flow=Flow.MAP,
        finish=_drop_clones,
        constants="modules",
    ),
    "nn.Bottle": Spec(
        lambda lua: ours.Bottle(lua.child, input_rank=lua.integer("nInputDim", 2)),
        flow=Flow.CHAIN,
        constants="inShape outShape",
    ),
    "nn.gModule": Spec(_graph, flow=Flow.GRAPH, constants="forwardnodes backwardnodes fg bg innode outnode"),
}
