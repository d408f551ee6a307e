"""Finds the in-place layers whose effect on their input another part of the network can see.

Nearly always nothing can, and the layer becomes an ordinary one that leaves its input alone. But in a pre-activation
residual block, say, the shortcut carries the input as an in-place ReLU in the other branch left it. There the write
must really happen, and the layers around it must work on copies for autograd's sake.

The network is run on symbols. Taking two tensors for the same memory when they are not only costs copies.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchrelay.formats.core import limits
from torchrelay.formats.t7.values import Object
from torchrelay.weights.lua_nn.network import Network
from torchrelay.weights.lua_nn.structure import LayerError, family, graph_steps

# In Torch7 and here, these return the memory that they were given.
_VIEWS = frozenset(
    {
        *("nn.Identity", "nn.Contiguous", "nn.View", "nn.Reshape", "nn.Squeeze", "nn.Unsqueeze", "nn.Replicate"),
        *("nn.SplitTable", "nn.SelectTable", "nn.NarrowTable", "nn.FlattenTable"),
    }
)
_CHAINS = frozenset({"nn.Sequential", "nn.SpatialLPPooling", "nn.Bottle", "nn.Decorator"})


@dataclass
class Overwrites:
    """Layers, by id, that touch memory in which a write is seen."""

    writers: set[int] = field(default_factory=set)
    readers: set[int] = field(default_factory=set)
    producers: set[int] = field(default_factory=set)
    reaches_input: bool = False


@dataclass(eq=False)
class _Memory:
    producer: int | None
    writers: list[int] = field(default_factory=list)
    readers: set[int] = field(default_factory=set)
    contested: bool = False


class _Handle(NamedTuple):
    """A tensor, or a list of unknown length, as it was after so many writes."""

    memory: _Memory
    writes: int


def find_overwrites(network: Network) -> Overwrites:
    found = Overwrites()
    if not any(map(_is_in_place, network.layers)):
        return found
    run = _Run(network)
    try:
        run.read(run.apply(network.root, run.new(None)), None)
    except LayerError:  # the layer's converter will report it
        return found
    # A layer that must write in one place writes wherever else it is used.
    rest = run.memories
    while chosen := [each for each in rest if each.contested or not found.writers.isdisjoint(each.writers)]:
        rest = list(set(rest).difference(chosen))
        for memory in chosen:
            found.writers.update(memory.writers)
            found.readers.update(memory.readers)
            if memory.producer is None:
                found.reaches_input = True
            else:
                found.producers.add(memory.producer)
    return found


def _is_in_place(layer: Object) -> bool:
    return layer.fields.get("inplace", False) is not False


def _handles(value: Any) -> list[_Handle]:
    found, pending, seen = [], [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, _Handle):
            found.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            pending += item
    return found


class _Run:
    """A value is a handle, a list of values, or a tuple of handles when it could be any of them."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.memories: list[_Memory] = []
        self._steps = 0

    def new(self, producer: Object | None) -> _Handle:
        self.memories.append(_Memory(None if producer is None else id(producer)))
        return _Handle(self.memories[-1], 0)

    def read(self, value: Any, reader: Object | None) -> None:
        for memory, writes in _handles(value):
            memory.contested |= writes < len(memory.writers)
            if reader is not None:
                memory.readers.add(id(reader))

    def apply(self, layer: Object, value: Any) -> Any:
        self._steps += 1
        if self._steps > limits.NAMES:
            raise LayerError
        name, inside = family(layer), [child.layer for child in self.network.children(layer)]
        if name in _CHAINS or (name.startswith("onmt.") and inside):
            for child in inside:
                value = self.apply(child, value)
            return value
        # A Copy between equal types replaces its method by one that copies nothing.
        if name in _VIEWS or (name == "nn.Copy" and "updateOutput" in layer.fields):
            return self._viewed(layer, value)
        if name == "nn.gModule":
            return self._graph(layer, inside, value)
        if name == "nn.ConcatTable":
            return [self.apply(child, value) for child in inside]
        if name == "nn.ParallelTable":
            return [self.apply(child, _element(value, index)) for index, child in enumerate(inside)]
        if name == "nn.MapTable" and inside:
            # Twice, in case a list of unknown length has one tensor in two places.
            items = value if isinstance(value, list) else [value, value]
            results = [self.apply(inside[index if index < len(inside) else 0], x) for index, x in enumerate(items)]
            return results if isinstance(value, list) else tuple(_handles(results))
        if name in ("nn.Concat", "nn.DepthConcat", "nn.Parallel"):
            self.read([self.apply(child, value) for child in inside], None)
            return self.new(layer)
        if _is_in_place(layer) and not self.network.tensors(layer):
            self.read(value, None)
            targets = _handles(_element(value, 0))
            for memory, _ in targets:
                memory.writers.append(id(layer))
            return tuple(_Handle(memory, len(memory.writers)) for memory, _ in targets)
        self.read(value, layer)
        return self.new(layer)

    def _viewed(self, layer: Object, value: Any) -> Any:
        index = layer.fields.get("index")
        if layer.class_name == "nn.SelectTable" and type(index) is int:
            return _element(value, index - 1 if index > 0 else index)
        return value if layer.class_name == "nn.Identity" else tuple(_handles(value))

    def _graph(self, layer: Object, inside: list[Object], value: Any) -> Any:
        if id(layer) in self.network.problems:
            raise LayerError
        results: list[Any] = []
        for step in graph_steps(layer):
            inputs = [results[source] for source in step.inputs] or [value]
            result = inputs[0] if len(inputs) == 1 else inputs
            if step.select is not None:
                result = _element(result, step.select)
            elif step.child is not None:
                result = self.apply(inside[step.child], result)
            results.append(result)
        return results[-1]


def _element(value: Any, index: int) -> Any:
    return value[index] if isinstance(value, list) and -len(value) <= index < len(value) else value
