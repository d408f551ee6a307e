"""Finds the in-place layers whose effect on their input another part of the network can see.

Nearly always nothing can, and the layer becomes an ordinary one that leaves its input alone. But in a pre-activation
residual block, say, the shortcut carries the input as an in-place ReLU in the other branch left it. There the write
must really happen, and the layers around it must work on copies for autograd's sake.

This is an alias analysis: the network is run on symbols. Taking two tensors for the same memory when they are not only
costs copies. So where sharing would make the run long, it stops, and every write is taken to be seen.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from torchrelay.weights.lua_nn.layer import Flow, Layer
from torchrelay.weights.lua_nn.network import Network
from torchrelay.weights.lua_nn.structure import LayerError, graph_nodes

_STEPS, _STEPS_PER_LAYER = 100_000, 100


@dataclass
class Overwrites:
    """Layers that touch memory in which a write is seen."""

    writers: set[Layer] = field(default_factory=set)
    readers: set[Layer] = field(default_factory=set)
    producers: set[Layer] = field(default_factory=set)
    reaches_input: bool = False


@dataclass(eq=False)
class _Memory:
    producer: Layer | None  # None for the caller's input
    writers: list[Layer] = field(default_factory=list)
    readers: set[Layer] = field(default_factory=set)
    contested: bool = False  # something reads it, through a reference from before a write


class _Reference(NamedTuple):
    """A tensor, or a table of unknown length, as it was after so many writes."""

    memory: _Memory
    writes: int


_Value = frozenset[_Reference] | list["_Value"]  # any one of these references, or a table


class _TooLong(Exception):
    pass


def find_overwrites(network: Network) -> Overwrites:
    writers = set(filter(_is_in_place, network.layers))
    if not writers or any(layer.problem for layer in network.layers if layer.spec.flow is Flow.GRAPH):
        return Overwrites()
    run = _Run(_STEPS + _STEPS_PER_LAYER * len(network.layers))
    try:
        run.read(run.apply(network.root, run.new(None)), None)
    except LayerError:  # the layer's converter will report it
        return Overwrites()
    except (_TooLong, RecursionError):
        others = {layer for layer in network.layers if layer.spec.flow in (Flow.FRESH, Flow.JOIN)} - writers
        readers = {layer for layer in others if layer.spec.flow is Flow.FRESH}
        return Overwrites(writers, readers, others, reaches_input=True)
    return _spread(run.memories)


def _spread(memories: list[_Memory]) -> Overwrites:
    """A layer that must write in one place writes wherever else it is used."""
    written: defaultdict[Layer, list[_Memory]] = defaultdict(list)
    for memory in memories:
        for writer in memory.writers:
            written[writer].append(memory)
    found, pending, seen = Overwrites(), [memory for memory in memories if memory.contested], set()
    while pending:
        if (memory := pending.pop()) not in seen:
            seen.add(memory)
            pending += [other for writer in memory.writers for other in written.pop(writer, [])]
            found.writers.update(memory.writers)
            found.readers.update(memory.readers)
            if memory.producer is None:
                found.reaches_input = True
            else:
                found.producers.add(memory.producer)
    return found


def _is_in_place(layer: Layer) -> bool:
    flagged = layer.flag("inplace") and layer.spec.flow is Flow.FRESH and not layer.tensors
    return flagged or layer.spec.flow is Flow.IN_PLACE


class _Run:
    def __init__(self, steps: int) -> None:
        self.memories: list[_Memory] = []
        self._steps_left = steps

    def new(self, producer: Layer | None) -> _Value:
        self.memories.append(_Memory(producer))
        return frozenset({_Reference(self.memories[-1], 0)})

    def read(self, value: _Value, reader: Layer | None) -> None:
        for memory, writes in self._flat(value):
            memory.contested |= writes < len(memory.writers)
            if reader is not None:
                memory.readers.add(reader)

    def apply(self, layer: Layer, value: _Value) -> _Value:
        self._spend(1)
        inside, index = layer.inside, layer.fields.get("index")
        if _is_in_place(layer):
            self.read(value, None)
            targets = {memory for memory, _ in self._flat(_element(value, 0))}
            for memory in targets:
                memory.writers.append(layer)
            return frozenset(_Reference(memory, len(memory.writers)) for memory in targets)
        match layer.spec.flow:
            case Flow.SAME | Flow.CHAIN:
                for child in inside:
                    value = self.apply(child, value)
                return value
            case Flow.SELECT if type(index) is int:
                return _element(value, index - 1 if index > 0 else index)
            case Flow.VIEW | Flow.SELECT:
                return self._flat(value)
            case Flow.GRAPH:
                return self._graph(layer, value)
            case Flow.BRANCH:
                return [self.apply(child, value) for child in inside]
            case Flow.ZIP:
                return [self.apply(child, _element(value, at)) for at, child in enumerate(inside)]
            case Flow.MAP if inside:
                # Twice, in case a table of unknown length has one tensor in two places.
                items = value if isinstance(value, list) else [value, value]
                results = [self.apply(inside[at if at < len(inside) else 0], x) for at, x in enumerate(items)]
                return results if isinstance(value, list) else self._flat(results)
            case Flow.JOIN:
                self.read([self.apply(child, value) for child in inside], None)
            case _:
                self.read(value, layer)
        return self.new(layer)

    def _graph(self, layer: Layer, value: _Value) -> _Value:
        inside = layer.inside
        results: list[_Value] = []
        for node in graph_nodes(layer.source):
            self._spend(1)
            inputs = [results[source] for source in node.inputs] or [value]
            result = inputs[0] if len(inputs) == 1 else inputs
            if node.select is not None:
                result = _element(result, node.select)
            elif node.child is not None:
                result = self.apply(inside[node.child], result)
            results.append(result)
        return results[-1]

    def _flat(self, value: _Value) -> frozenset[_Reference]:
        found: set[_Reference] = set()
        pending, seen = [value], set()
        while pending:
            if id(item := pending.pop()) not in seen:
                seen.add(id(item))
                self._spend(len(item))
                if isinstance(item, list):
                    pending += item
                else:
                    found |= item
        return frozenset(found)

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise _TooLong


def _element(value: _Value, index: int) -> _Value:
    return value[index] if isinstance(value, list) and -len(value) <= index < len(value) else value
