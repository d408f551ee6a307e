"""Describes a network for people: its layers, and the tensors that are not among its weights."""

from collections import deque

from torchrelay._text import printable, shortened
from torchrelay.formats.core.tree import dotted, key_text
from torchrelay.formats.t7.values import Object, entries
from torchrelay.weights.lua_nn.layer import BUFFERS, Layer, Tensors, gradient_name, is_filled, trained_fields
from torchrelay.weights.lua_nn.network import Network
from torchrelay.weights.lua_nn.packages import scratch_fields, spec_of
from torchrelay.weights.lua_nn.sharing import identity
from torchrelay.weights.lua_nn.structure import is_layer, is_wrapper

_WINDOWS = (("k", "kernel", None), ("d", "stride", 1), ("pad", "padding", 0), ("dilation", "dilation", 1))
_SETTINGS = ("groups", "dimension", "dim", "index", "p", "scale_factor", "hiddenSize", "numLayers")


def describe(network: Network) -> list[str]:
    """One line for each layer, under the name that it has in PyTorch."""
    lines, seen = [], set()
    for name, layer, depth in network.uses(repeats=False):
        label = f"({name.rpartition('.')[2]}) " if name else ""
        details = ["used again"] if layer in seen else _details(layer)
        seen.add(layer)
        lines.append(
            "  " * depth + printable(shortened(f"{label}{layer.class_name}  {', '.join(details)}", 1000)).rstrip()
        )
    return lines


def _details(layer: Layer) -> list[str]:
    fields = layer.fields
    details = [f"{name} {list(array.shape)}" for name, array in layer.weights.items() if name not in BUFFERS]
    for prefix, word, usual in _WINDOWS:
        sizes = [size for axis in "THW" if type(size := fields.get(prefix + axis)) is int]
        if any(size != usual for size in sizes):
            details.append(f"{word} {'x'.join(map(str, sizes))}")
    details += [f"{key} {fields[key]:g}" for key in _SETTINGS if type(fields.get(key)) in (int, float)]
    return [*details, layer.problem] if layer.problem else details


def other_tensors(network: Network) -> Tensors:
    """Every filled tensor that is neither a weight nor known to be needless, by layer name and then Lua key."""
    known = {identity(layer.fields[name]) for layer in network.layers for name in layer.read}
    found: Tensors = {}
    seen = {id(layer.source) for layer in network.layers}
    pending: deque[tuple[str, object]] = deque()
    for name, layer, _ in network.uses(repeats=False):
        pending.append((name, layer.source))
    while pending:
        name, value = pending.popleft()
        needless = _needless(value) if is_layer(value) else set()
        for key, item in entries(value):
            if key in needless or id(item) in seen or network.find(item):
                continue
            if is_filled(item) and identity(item) not in known:
                known.add(identity(item))
                found[dotted(name, key_text(key))] = item
            elif isinstance(item, dict | list | Object):
                seen.add(id(item))
                pending.append((shortened(dotted(name, key_text(key)), 1000), item))
    return found


def _needless(layer: Object) -> set[object]:
    spec = spec_of(layer)
    names = {*scratch_fields(spec), *spec.removed.split(), *spec.constants.split()}
    names.update(map(gradient_name, trained_fields(layer.fields)))
    return set(layer.fields) if is_wrapper(layer) else set(names)
