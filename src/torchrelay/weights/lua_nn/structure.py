"""Which objects are layers, and how wrappers and graphs hold them."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple, TypeGuard

from torchrelay.formats.t7.values import Function, Object, is_data_parallel, sequence

_LAYER_FIELDS = frozenset({"_type", "gradInput", "gradWeight", "modules", "forwardnodes"})
# What code raises that takes a layer's fields on trust.
MALFORMED = ArithmeticError, AttributeError, LookupError, TypeError, ValueError


class LayerError(Exception):
    """A layer's fields do not describe a layer of its class. Whoever catches it knows the file and the path."""


class GraphNode(NamedTuple):
    """One node of an nngraph graph."""

    inputs: tuple[int, ...]  # earlier nodes; none for the node that gets the graph's own input
    child: int | None  # the layer to apply
    select: int | None  # or the element to take, from 0


def family(class_name: str) -> str:
    """The class name, with `cudnn.X` counted as `nn.X`."""
    return class_name.removeprefix("cud") if class_name.startswith("cudnn.") else class_name


def is_layer(value: object) -> TypeGuard[Object]:
    if not isinstance(value, Object):
        return False
    is_nn = family(value.class_name).startswith("nn.") and not value.class_name.startswith("nn.DataParallelTable.")
    return is_nn or not _LAYER_FIELDS.isdisjoint(value.fields)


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


def descendants(layer: Object) -> list[Object]:
    """`layer` and all that its `modules` hold, in order, each once."""
    found: dict[int, Object] = {}
    pending = [layer]
    while pending:
        if id(each := pending.pop()) not in found and isinstance(each, Object):
            found[id(each)] = each
            pending += reversed(sequence(each.fields.get("modules")))
    return list(found.values())


def after_linear(containers: Iterable[tuple[str, list[Any]]]) -> set[int]:
    """Given class names and their children, the ids of those that always follow a Linear and so get no images."""
    always: dict[int, bool] = {}
    for class_name, inside in containers:
        for before, layer in pairwise([None, *inside]):
            follows = class_name == "nn.Sequential" and getattr(before, "class_name", None) == "nn.Linear"
            always[id(layer)] = follows and always.get(id(layer), True)
    return {layer for layer, holds in always.items() if holds}


def graph_nodes(graph: Object) -> list[GraphNode]:
    """The nodes of an `nn.gModule` in running order, up to the one that gives its output."""
    first, last = (getattr(graph.fields.get(end), "data", None) for end in ("innode", "outnode"))
    # The forward and the backward graph have a node each, and the two share one `data` table.
    positions: dict[int, int] = {}
    nodes: list[GraphNode] = []
    layers = 0
    for data in node_data(graph):
        sources = [] if data is first else sequence(data.get("mapindex"))
        if any(id(source) not in positions for source in sources):
            raise LayerError("one of its nodes comes before its inputs")
        if not sources and data is not first:
            raise LayerError("one of its nodes has no input")
        select = data.get("selectindex")
        if select is not None and (type(select) is not int or select < 1):
            raise LayerError("one of its nodes selects an impossible element")
        child = layers if "module" in data else None
        layers += "module" in data
        positions[id(data)] = len(nodes)
        nodes.append(GraphNode(tuple(positions[id(source)] for source in sources), child, select and select - 1))
        if data is last:
            return nodes
    raise LayerError("its output node is not among its nodes")


def node_data(graph: Object) -> list[dict[Any, Any]]:
    if "forwardnodes" not in graph.fields:
        raise LayerError("it has no field 'forwardnodes'")
    found: list[Any] = [getattr(node, "data", None) for node in sequence(graph.forwardnodes)]
    if not all(isinstance(data, dict) for data in found):
        raise LayerError("one of its nodes has no data")
    return found
