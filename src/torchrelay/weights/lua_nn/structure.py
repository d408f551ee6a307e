"""Which objects are layers, and what their children are called in PyTorch."""

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from torchrelay.formats.t7.reader import is_data_parallel
from torchrelay.formats.t7.values import Function, Object, sequence

# Layers that keep layers in fields other than `modules`: the ones that they need in order to run.
_CHILD_FIELDS = {
    "nn.InstanceNormalization": (),
    "nn.SpatialContrastiveNormalization": ("normalizer",),
    "nn.SpatialDivisiveNormalization": ("meanestimator", "stdestimator", "thresholder"),
    "nn.SpatialMaxUnpooling": (),
    "nn.SpatialSubtractiveNormalization": ("meanestimator",),
    "nn.VolumetricSoftMax": (),
}
_LAYER_FIELDS = frozenset({"_type", "gradInput", "gradWeight", "modules", "forwardnodes"})
_IDENTIFIER = re.compile(r"[A-Za-z]\w*", re.ASCII)


class LayerError(Exception):
    """A layer's fields do not describe a layer of its class. Whoever catches it knows the file and the path."""


class Child(NamedTuple):
    name: str  # in PyTorch, where positions count from 0
    key: str  # in Lua, where they count from 1
    layer: Object


class Step(NamedTuple):
    """One node of an nngraph graph."""

    inputs: tuple[int, ...]  # earlier steps; none for the step that gets the graph's own input
    child: int | None  # the layer to apply
    select: int | None  # or the element to take, from 0


def family(layer: Object) -> str:
    """The class name, with `cudnn.X` counted as `nn.X`."""
    return layer.class_name.removeprefix("cud") if layer.class_name.startswith("cudnn.") else layer.class_name


def is_layer(value: Any) -> bool:
    if not isinstance(value, Object):
        return False
    return not _LAYER_FIELDS.isdisjoint(value.fields) or (family(value).startswith("nn.") and not _is_helper(value))


def _is_helper(value: Object) -> bool:
    return value.class_name.startswith("nn.DataParallelTable.")


def has_own_forward(layer: Object) -> bool:
    """Whether a function in a field takes the place of the class's forward pass. nn.Copy's is known."""
    methods = (layer.fields.get(name) for name in ("updateOutput", "forward"))
    return layer.class_name != "nn.Copy" and any(isinstance(method, Function) for method in methods)


def is_wrapper(layer: Object) -> bool:
    """Whether a layer only places its first child on GPUs."""
    name = layer.class_name
    return name == "nn.GPU" or is_data_parallel(name) or "gpuAssignments" in layer.fields


def unwrapped(layer: Object) -> tuple[Object, str]:
    """The replica inside any wrappers, and the rest of its Lua key."""
    key, seen = "", set()
    while is_wrapper(layer):
        inside = sequence(layer.fields.get("modules"))
        if not inside or not isinstance(inside[0], Object) or id(layer) in seen:
            raise LayerError(f"a {layer.class_name} holds no replica")
        seen.add(id(layer))
        layer, key = inside[0], f"{key}.modules.1"
    return layer, key


def children(layer: Object) -> list[Child]:
    """The layers directly inside `layer`, with data-parallel wrappers left out."""
    fields = layer.fields
    found: list[tuple[str, str, Any]]
    if "forwardnodes" in fields:
        nodes = [(number, data) for number, data in enumerate(_node_data(layer), 1) if "module" in data]
        found = [
            (str(index), f"forwardnodes.{number}.data.module", data["module"])
            for index, (number, data) in enumerate(nodes)
        ]
    elif family(layer) in _CHILD_FIELDS:
        found = [(name, name, fields.get(name)) for name in _CHILD_FIELDS[family(layer)]]
    elif layer.class_name == "nn.MapTable" and "module" in fields and fields.get("shared") is not False:
        found = [("0", "module", fields["module"])]  # the rest are clones, as many as the last input was long
    elif "modules" in fields:
        found = [(str(index), f"modules.{index + 1}", item) for index, item in enumerate(sequence(fields["modules"]))]
    else:
        names = sorted(name for name in fields if isinstance(name, str) and _IDENTIFIER.fullmatch(name))
        found = [(name, name, fields[name]) for name in names if is_layer(fields[name])]
    result = []
    for name, key, item in found:
        if not isinstance(item, Object):
            raise LayerError(f"its {key} is not a layer")
        inner, rest = unwrapped(item)
        result.append(Child(name, key + rest, inner))
    return result


def matrix_takers(parents: Iterable[tuple[Object, list[Any]]]) -> set[int]:
    """The ids of the children that always follow a Linear, and so get only vectors and matrices."""
    always: dict[int, bool] = {}
    for parent, inside in parents:
        for before, layer in pairwise([None, *inside]):
            follows = parent.class_name == "nn.Sequential" and getattr(before, "class_name", None) == "nn.Linear"
            always[id(layer)] = follows and always.get(id(layer), True)
    return {layer for layer, holds in always.items() if holds}


def graph_steps(graph: Object) -> list[Step]:
    """The steps of an `nn.gModule` in running order, up to the one that gives its output."""
    ends = [getattr(graph.fields.get(end), "data", None) for end in ("innode", "outnode")]
    # A step has a forward and a backward node, which share one `data` table.
    positions: dict[int, int] = {}
    steps: list[Step] = []
    layers = 0
    for data in _node_data(graph):
        sources = [] if data is ends[0] else sequence(data.get("mapindex"))
        if any(id(source) not in positions for source in sources):
            raise LayerError("one of its nodes comes before its inputs")
        if not sources and data is not ends[0]:
            raise LayerError("one of its nodes has no input")
        select = data.get("selectindex")
        if select is not None and (type(select) is not int or select < 1):
            raise LayerError("one of its nodes selects an impossible element")
        child = layers if "module" in data else None
        layers += "module" in data
        positions[id(data)] = len(steps)
        steps.append(Step(tuple(positions[id(source)] for source in sources), child, select and select - 1))
        if data is ends[1]:
            return steps
    raise LayerError("its output node is not among its nodes")


def _node_data(graph: Object) -> list[dict[Any, Any]]:
    found = [getattr(node, "data", None) for node in sequence(graph.fields["forwardnodes"])]
    if not all(isinstance(data, dict) for data in found):
        raise LayerError("one of its nodes has no data")
    return [data for data in found if isinstance(data, dict)]
