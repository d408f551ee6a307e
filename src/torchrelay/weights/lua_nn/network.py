"""Finds the networks in a file, and describes each as PyTorch will hold it: the one source of every weight's name."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchrelay._errors import TorchrelayError
from torchrelay.formats.core import limits
from torchrelay.formats.core.tree import dotted
from torchrelay.formats.t7.values import Array, Object, entries
from torchrelay.weights.lua_nn.cudnn import restored
from torchrelay.weights.lua_nn.layout import BUFFERS, own_tensors
from torchrelay.weights.lua_nn.sharing import Alias, find_aliases, identity
from torchrelay.weights.lua_nn.structure import Child, LayerError, children, is_layer, unwrapped

ALIASED_LAYER = "layer"  # the name of a layer inside the module that derives its aliased weights


class Place(NamedTuple):
    """One use of a layer."""

    name: str
    layer: Object
    depth: int


def find_networks(value: Any, key: str = "") -> dict[str, Object]:
    """The outermost layers in `value`, other than criteria, by dotted key. List positions count from 1."""
    found, seen = {}, set()
    pending = deque([(key, value)])
    while pending:
        key, value = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not is_layer(value):
            pending += [
                (dotted(key, str(name)), item)
                for name, item in entries(value)
                if isinstance(item, dict | list | Object) and isinstance(name, str | int) and len(key) < 1000
            ]
        elif not value.class_name.endswith("Criterion"):
            found[key] = value
    return dict(sorted(found.items()))


class Network:
    """A layer and all that it contains. Faults are collected in `problems`, so that they can be told together."""

    def __init__(self, file_name: str, key: str, root: Object) -> None:
        self.file_name = file_name
        self.keys: dict[int, str] = {}  # the Lua key of each layer's first use
        self.layers: list[Object] = []
        self.problems: dict[int, str] = {}
        self._children: dict[int, list[Child]] = {}
        self._tensors: dict[int, dict[str, Array]] = {}
        self._restored: dict[int, Object] = {}
        try:
            root, rest = unwrapped(root)
        except LayerError as error:
            raise TorchrelayError(f"{file_name} cannot be used: {error}. Save the model again.") from None
        self.root = self._restore(root)
        self._explore((key + rest).lstrip("."))
        self._aliases = find_aliases(
            array for tensors in self._tensors.values() for name, array in tensors.items() if name not in BUFFERS
        )

    def children(self, layer: Object) -> list[Child]:
        return self._children.get(id(layer), [])

    def tensors(self, layer: Object) -> dict[str, Array]:
        return self._tensors[id(layer)] if id(layer) in self._tensors else own_tensors(layer)

    def aliases(self, layer: Object) -> dict[str, Alias]:
        """Those of a layer's weights that are another weight rearranged."""
        keys = {name: identity(array) for name, array in self.tensors(layer).items() if name not in BUFFERS}
        return {name: self._aliases[key] for name, key in keys.items() if key in self._aliases}

    def places(self) -> Iterator[Place]:
        """Every use of every layer, parents first."""
        pending = [Place("", self.root, 0)]
        for _ in range(limits.NAMES):
            if not pending:
                return
            place = pending.pop()
            yield place
            name = dotted(place.name, ALIASED_LAYER) if self.aliases(place.layer) else place.name
            inside = self.children(place.layer)
            pending += [Place(dotted(name, child.name), child.layer, place.depth + 1) for child in reversed(inside)]
        raise TorchrelayError(
            f"{self.file_name} uses its layers in more than {limits.NAMES:,} places. Select a part of the network."
        )

    def state_dict(self) -> dict[str, Array]:
        """The weights, as the `state_dict` of the loaded module has them."""
        self.refuse_problems("has layers whose weights cannot be read", "Copy the file again, or select another part.")
        state: dict[str, Array] = {}
        for place in self.places():
            aliases = self.aliases(place.layer)
            state |= {dotted(place.name, name): alias.source for name, alias in aliases.items()}
            prefix = dotted(place.name, ALIASED_LAYER) if aliases else place.name
            state |= {
                dotted(prefix, name): array for name, array in self.tensors(place.layer).items() if name not in aliases
            }
        return state

    def refuse_problems(self, what: str, remedy: str) -> None:
        lines = [
            f"  {layer.class_name!r} at {self.keys[id(layer)] or 'the top level'!r}: {self.problems[id(layer)]};"
            for layer in self.layers
            if id(layer) in self.problems
        ]
        if lines:
            raise TorchrelayError("\n".join([f"{self.file_name} {what}:", *lines])[:-1] + f".\n{remedy}")

    def _restore(self, layer: Object) -> Object:
        if id(layer) not in self._restored:
            self._restored[id(layer)] = restored(layer)
        return self._restored[id(layer)]

    def _explore(self, key: str) -> None:
        ancestors: set[int] = set()
        pending: list[tuple[Object, str | None]] = [(self.root, key)]
        while pending:
            layer, found_at = pending.pop()
            if found_at is None:
                ancestors.remove(id(layer))
            elif id(layer) not in self.keys:
                if len(ancestors) >= limits.NESTING:
                    self.problems[id(layer)] = f"it is nested more than {limits.NESTING} containers deep"
                self.keys[id(layer)] = found_at
                self.layers.append(layer)
                ancestors.add(id(layer))
                self._describe(layer, ancestors)
                pending.append((layer, None))
                pending += [(child.layer, dotted(found_at, child.key)) for child in reversed(self.children(layer))]
        for layer in self.layers:
            if layer.class_name == "nn.WeightNorm":
                for child in self.children(layer):
                    self._tensors[id(child.layer)].pop("weight", None)  # only old files have it, and it is derived

    def _describe(self, layer: Object, ancestors: set[int]) -> None:
        self._tensors[id(layer)] = {}
        if id(layer) in self.problems:
            return
        try:
            self._tensors[id(layer)] = own_tensors(layer)
            inside = [child._replace(layer=self._restore(child.layer)) for child in children(layer)]
            # A field may well point back at a parent, but a container cannot run itself.
            if any(id(child.layer) in ancestors and child.name.isdigit() for child in inside):
                raise LayerError("it contains itself")
            self._children[id(layer)] = [child for child in inside if id(child.layer) not in ancestors]
        except LayerError as error:
            self.problems[id(layer)] = str(error)
