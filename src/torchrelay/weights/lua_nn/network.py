"""Describes a network as PyTorch will hold it: the one source of every weight's name."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchrelay._errors import FormatError
from torchrelay._text import quoted
from torchrelay.formats.core import limits
from torchrelay.formats.core.tree import dotted
from torchrelay.formats.t7.reader import Document
from torchrelay.formats.t7.values import Object
from torchrelay.weights.lua_nn.keys import follow
from torchrelay.weights.lua_nn.layer import BUFFERS, Child, Layer, Spec, Tensors, held_layers
from torchrelay.weights.lua_nn.packages import spec_of
from torchrelay.weights.lua_nn.sharing import Alias, Copies, find_aliases, identity
from torchrelay.weights.lua_nn.structure import MALFORMED, LayerError, after_linear, is_layer, unwrapped

ALIASED_LAYER = "layer"  # the name of a layer inside the module that derives its aliased weights


class Use(NamedTuple):
    """One place in which a layer stands."""

    name: str
    layer: Layer
    depth: int


class Network:
    """A layer and all that it contains. Each layer records its own problem, so that all can be told together.

    `is_custom` names the classes that the user converts, which are described as the file has them.
    """

    def __init__(
        self, document: Document, key: str, root: Object, is_custom: Callable[[str], bool] = lambda name: False
    ) -> None:
        self.file_name, self._is_custom = document.name, is_custom
        self.copies = Copies(document.name, document.size)
        self.layers: list[Layer] = []  # parents first
        self.bottom_up: list[Layer] = []
        self._by_object: dict[int, tuple[Object, Layer]] = {}
        try:
            root, rest = unwrapped(root)
        except LayerError as error:
            raise FormatError(f"{self.file_name} cannot be used: {error}. Save the model again.") from None
        self.root = self._layer(root)
        self._explore((key + rest).lstrip("."))
        after = after_linear((layer.class_name, layer.inside) for layer in self.layers)
        for layer in self.layers:
            layer.follows_linear = id(layer) in after
            if layer.spec.link and (linked := self.find(layer.fields.get(layer.spec.link))):
                layer.linked, linked.is_linked = linked, True
        self._aliases = find_aliases(array for layer in self.layers for array in _parameters(layer).values())

    def find(self, value: object) -> Layer | None:
        """The layer that stands for an object of the file."""
        return self._by_object[id(value)][1] if id(value) in self._by_object else None

    def aliases(self, layer: Layer) -> dict[str, Alias]:
        """Those of a layer's weights that are another weight rearranged."""
        keys = {name: identity(array) for name, array in _parameters(layer).items()}
        return {name: self._aliases[key] for name, key in keys.items() if key in self._aliases}

    def uses(self, *, repeats: bool = True) -> Iterator[Use]:
        """Every use of every layer, parents first. Without `repeats`, a shared layer is entered only once."""
        if repeats:
            self.check_size()
        pending, entered = [Use("", self.root, 0)], set()
        while pending:
            name, layer, depth = use = pending.pop()
            yield use
            if repeats or layer not in entered:
                entered.add(layer)
                prefix = dotted(name, ALIASED_LAYER) if self.aliases(layer) else name
                pending += [Use(dotted(prefix, at), child, depth + 1) for at, child in reversed(layer.children.items())]

    def check_size(self) -> None:
        """Refuse sharing that multiplies the names past the limit, without listing them."""
        counts: dict[Layer, int] = {}
        for layer in self.bottom_up:
            counts[layer] = 1 + sum(counts[child] for child in layer.inside)
            if counts[layer] > limits.NAMES:
                raise FormatError(
                    f"{self.file_name} uses its layers in more than {limits.NAMES:,} places. "
                    "Select a part of the network."
                )

    def state_dict(self) -> Tensors:
        """The weights, as the `state_dict` of the loaded module has them."""
        self.refuse_problems("has layers whose weights cannot be read", "Copy the file again, or select another part.")
        state: Tensors = {}
        for use in self.uses():
            aliases = self.aliases(use.layer)
            state |= {dotted(use.name, name): alias.source for name, alias in aliases.items()}
            prefix = dotted(use.name, ALIASED_LAYER) if aliases else use.name
            state |= {dotted(prefix, name): array for name, array in use.layer.weights.items() if name not in aliases}
        return state

    def refuse_problems(self, what: str, remedy: str) -> None:
        if lines := [problem_line(each.class_name, each.key, each.problem) for each in self.layers if each.problem]:
            raise FormatError(f"{self.file_name} {what}:\n" + ";\n".join(lines) + f".\n{remedy}")

    def _layer(self, value: Object) -> Layer:
        if id(value) not in self._by_object:
            layer = Layer(value, spec_of(value), self.copies)
            if self._is_custom(value.class_name):
                layer.spec = _for_user(layer.spec)
            elif layer.spec.read_as:
                try:
                    equivalent = layer.spec.read_as(value)
                    layer = Layer(equivalent, spec_of(equivalent), self.copies)
                except MALFORMED:
                    layer.problem = "its fields do not describe such a layer"
            self._by_object[id(value)] = value, layer
        return self._by_object[id(value)][1]

    def _explore(self, key: str) -> None:
        ancestors: set[Layer] = set()
        seen: set[Layer] = set()
        pending: list[tuple[Layer, str | None]] = [(self.root, key)]  # None marks the way back out of a layer
        while pending:
            layer, found_at = pending.pop()
            if found_at is None:
                ancestors.remove(layer)
                self.bottom_up.append(layer)
            elif layer not in seen:
                seen.add(layer)
                ancestors.add(layer)
                self.layers.append(layer)
                layer.key = found_at
                pending.append((layer, None))
                try:
                    pending += [] if layer.problem else reversed(self._describe(layer, ancestors))
                except LayerError as error:
                    layer.problem = str(error)

    def _describe(self, layer: Layer, ancestors: set[Layer]) -> list[tuple[Layer, str]]:
        """Fill in its tensors and children. Returns the children with their keys."""
        if len(ancestors) > limits.NESTING:
            raise LayerError(f"it is nested more than {limits.NESTING} containers deep")
        try:
            layer.tensors = layer.spec.tensors(layer)
            held = list(map(_unwrapped, layer.spec.children(layer)))
        except LayerError:
            raise
        except MALFORMED:
            raise LayerError("its weights do not have the sizes that its fields give") from None
        inside = {name: (self._layer(value), dotted(layer.key, key)) for name, key, value in held}
        # A field may well point back at a parent, but a container cannot run itself.
        if any(child in ancestors and name.isdigit() for name, (child, _) in inside.items()):
            raise LayerError("it contains itself")
        layer.children = {name: child for name, (child, _) in inside.items() if child not in ancestors}
        return [inside[name] for name in layer.children]


def locate(document: Document, key: str) -> tuple[str, object]:
    """The Lua key and the value at `key`, or None. Inside a network, `key` may go on with a layer's PyTorch name."""
    found = follow(document.value, key)
    if not found.rest:
        outer = follow(document.value, key.rpartition(".")[0])
        if is_layer(outer.value) and spec_of(outer.value).body == key.rpartition(".")[2]:
            return outer.key, outer.value
        return key, found.value
    if is_layer(found.value):
        layer: Layer | None = Network(document, found.key, found.value).root
        for name in found.rest.split("."):
            layer = layer and layer.children.get(name)
        if layer and layer.weights.keys() == layer.tensors.keys():  # its parent computes none of them
            return layer.key, layer.source
    return key, None


def problem_line(class_name: str, key: str, problem: str) -> str:
    return f"  {quoted(class_name)} at {quoted(key or 'the top level')}: {problem}"


def _for_user(spec: Spec) -> Spec:
    """A user's converter may be for another class of the same name, and may want children that ours does without."""
    return Spec(children=lambda lua: spec.children(lua) or held_layers(lua), flow=spec.flow, link=spec.link)


def _unwrapped(child: Child) -> tuple[str, str, Object]:
    if not isinstance(child.value, Object):
        raise LayerError(f"its {child.key} is not a layer")
    replica, rest = unwrapped(child.value)
    return child.name, child.key + rest, replica


def _parameters(layer: Layer) -> Tensors:
    return {name: array for name, array in layer.weights.items() if name not in BUFFERS}
