"""Describes a network's layers for people."""

from torchrelay._text import printable
from torchrelay.formats.t7.values import Object
from torchrelay.weights.lua_nn.layout import BUFFERS
from torchrelay.weights.lua_nn.network import Network

_WINDOWS = (("k", "kernel", None), ("d", "stride", 1), ("pad", "padding", 0), ("dilation", "dilation", 1))
_SETTINGS = ("groups", "dimension", "dim", "index", "p", "scale_factor", "hiddenSize", "numLayers")


def describe(network: Network) -> list[str]:
    """One line for each layer, under the name that it has in PyTorch."""
    lines, seen = [], set()
    skip_below = None
    for name, layer, depth in network.places():
        if skip_below is not None and depth > skip_below:
            continue
        repeated = id(layer) in seen
        skip_below = depth if repeated else None
        seen.add(id(layer))
        label = f"({name.rpartition('.')[2]}) " if name else ""
        details = ["used again"] if repeated else _details(network, layer)
        lines.append("  " * depth + printable(f"{label}{layer.class_name}  {', '.join(details)}".rstrip()))
    return lines


def _details(network: Network, layer: Object) -> list[str]:
    fields = layer.fields
    details = [f"{name} {list(array.shape)}" for name, array in network.tensors(layer).items() if name not in BUFFERS]
    for prefix, word, usual in _WINDOWS:
        sizes = [size for axis in "THW" if type(size := fields.get(prefix + axis)) is int]
        if any(size != usual for size in sizes):
            details.append(f"{word} {'x'.join(map(str, sizes))}")
    details += [f"{key} {fields[key]:g}" for key in _SETTINGS if type(fields.get(key)) in (int, float)]
    return [*details, *filter(None, [network.problems.get(id(layer))])]
