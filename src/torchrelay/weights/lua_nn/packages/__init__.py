"""The table of layers: one `Spec` for each Lua class, in a file for each package or family."""

from collections import defaultdict

from torchrelay.formats.t7.values import Object
from torchrelay.weights.lua_nn.layer import Spec, Table, by_class
from torchrelay.weights.lua_nn.packages import (
    cudnn,
    cudnn_recurrent,
    dpnn,
    nn_containers,
    nn_pointwise,
    nn_shapes,
    nn_spatial,
    nn_tables,
    nn_weighted,
    onmt,
    projects,
    rnn,
    rnn_sequence,
    torch_rnn,
)
from torchrelay.weights.lua_nn.structure import family

PACKAGES: dict[str, Table] = {
    "nn: containers": nn_containers.LAYERS,
    "nn: layers with weights": nn_weighted.LAYERS,
    "nn: pooling, resizing and normalising": nn_spatial.LAYERS,
    "nn: pointwise": nn_pointwise.LAYERS,
    "nn: shapes": nn_shapes.LAYERS,
    "nn: tables": nn_tables.LAYERS,
    "cudnn": cudnn.LAYERS | cudnn_recurrent.LAYERS,
    "rnn": rnn.LAYERS | rnn_sequence.LAYERS,
    "dpnn": dpnn.LAYERS,
    "torch-rnn and char-rnn": torch_rnn.LAYERS,
    "OpenNMT": onmt.LAYERS,
    "Other projects": projects.LAYERS,
}
UNKNOWN = Spec()
_BY_CLASS: defaultdict[str, list[Spec]] = defaultdict(list)
for _table in PACKAGES.values():
    for _name, _spec in by_class(_table):
        _BY_CLASS[_name].append(_spec)


def spec_of(layer: Object) -> Spec:
    """The first entry for the layer's class whose `only_with` it has. `cudnn.X` falls back on `nn.X`."""
    specs = _BY_CLASS.get(layer.class_name) or _BY_CLASS.get(family(layer.class_name), [])
    return next((spec for spec in specs if spec.only_with is None or spec.only_with in layer.fields), UNKNOWN)


def scratch_fields(spec: Spec) -> list[str]:
    names = ["output", "gradInput", "gradWeight", "gradBias", "_gradOutput", *spec.scratch.split()]
    return [name for name in names if name not in spec.constants.split()]
