"""`Spec`, which is all that we know of a Lua class, and `Layer`, the view of an instance that its functions get."""

import enum
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, TypeGuard, TypeVar

import numpy as np

from torchrelay.formats.t7.values import Array, Object, is_tensor, sequence
from torchrelay.weights.lua_nn.blueprint import Blueprint
from torchrelay.weights.lua_nn.sharing import Copies
from torchrelay.weights.lua_nn.structure import LayerError, is_layer, node_data

BUFFERS = frozenset({"running_mean", "running_var", "num_batches_tracked", "connections"})
Tensors = dict[str, Array]

_ACTIVATION = re.compile(r"(?i)input|output|vals|buffer")
_IDENTIFIER = re.compile(r"[A-Za-z]\w*", re.ASCII)
_D = TypeVar("_D")


class _Required:
    pass


_REQUIRED = _Required()


class MissingField(LayerError, AttributeError):
    pass


class Computed(np.ndarray[Any, np.dtype[Any]]):
    """Stands for a weight that the parent computes in each pass: it has a shape, and is not stored."""


class Child(NamedTuple):
    name: str  # in PyTorch, where positions count from 0
    key: str  # in Lua, where they count from 1
    value: object


class Flow(enum.Enum):
    """Which memory a layer's output lies in, for finding the in-place writes that another layer sees."""

    FRESH = enum.auto()  # its own
    JOIN = enum.auto()  # its own, made from its children's results on the input
    IN_PLACE = enum.auto()  # its input's, which it overwrites whatever its field `inplace` says
    SAME = enum.auto()  # it returns its input
    VIEW = enum.auto()  # any part of its input
    SELECT = enum.auto()  # the element `index` of its input
    CHAIN = enum.auto()  # its children run one after another
    BRANCH = enum.auto()  # a table of its children's results, each on the whole input
    ZIP = enum.auto()  # a table of its children's results, each on one element
    MAP = enum.auto()  # a table of its first child's results on every element
    GRAPH = enum.auto()


@dataclass(eq=False)
class Layer:
    """One Lua layer. Its accessors check every value, because values end up in the code that `convert` writes."""

    source: Object
    spec: "Spec"
    copies: Copies
    key: str = ""  # in Lua, of its first use
    tensors: Tensors = field(default_factory=dict)  # its own, under PyTorch's names and in its layouts
    children: dict[str, "Layer"] = field(default_factory=dict)  # by PyTorch's name
    linked: "Layer | None" = None  # the layer in the field `spec.link`
    is_linked: bool = False
    follows_linear: bool = False
    problem: str | None = None  # why it cannot be used

    def __post_init__(self) -> None:
        self.class_name, self.fields = self.source.class_name, self.source.fields
        self.read: set[str] = set()  # the names of the fields that its tensors came from

    @property
    def inside(self) -> list["Layer"]:
        return list(self.children.values())

    @property
    def child(self) -> "Layer":
        if not self.children:
            raise LayerError("it holds no layer")
        return next(iter(self.children.values()))

    @property
    def weights(self) -> Tensors:
        """What it adds to a `state_dict`."""
        return {name: array for name, array in self.tensors.items() if not isinstance(array, Computed)}

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise LayerError(f"it has no {name}")
        return self.tensors[name].shape

    def __getitem__(self, name: str) -> Any:
        if name not in self.fields:
            raise MissingField(f"it has no field {name!r}")
        return self.fields[name]

    def tensor(self, name: str) -> Array:
        value = self[name]
        if not is_filled(value):
            raise LayerError(f"its {name} is not a tensor with elements")
        self.read.add(name)
        return value

    def integer(self, name: str, default: _D | _Required = _REQUIRED) -> int | _D:
        return self._checked(name, default, (int,), "a whole number")

    def number(self, name: str, default: _D | _Required = _REQUIRED) -> float | _D:
        return self._checked(name, default, (int, float), "a number")

    def flag(self, name: str, default: bool = False) -> bool:
        """Lua's truth: only nil and false are false."""
        return self.fields.get(name, default) is not False

    def position(self, name: str, default: _D | _Required = _REQUIRED) -> int | _D:
        """A dimension or an index, counted from 0. A negative one counts from the end in both languages."""
        value = self.integer(name, default)
        if value == 0:
            raise LayerError(f"its {name} is 0, where positions count from 1")
        return value - 1 if isinstance(value, int) and value > 0 else value

    def window(self, prefix: str, axes: str, default: int | _Required = _REQUIRED) -> tuple[int, ...]:
        """Fields such as `kH` and `kW`, in PyTorch's order."""
        return tuple(self.integer(prefix + axis, default) for axis in axes)

    def sizes(self, name: str) -> tuple[int, ...]:
        """A LongStorage, or a table of numbers."""
        return sizes_of(self[name], name)

    def _checked(self, name: str, default: object, types: tuple[type, ...], kind: str) -> Any:
        if name not in self.fields and default is not _REQUIRED:
            return default
        if type(self[name]) not in types:
            raise LayerError(f"its {name} is not {kind}")
        return self[name]


def sizes_of(value: object, name: str) -> tuple[int, ...]:
    sizes = value.tolist() if isinstance(value, np.ndarray) else sequence(value)
    if not sizes or any(type(size) is not int for size in sizes):
        raise LayerError(f"its {name} is not a list of sizes")
    return tuple(sizes)


def is_filled(value: object) -> TypeGuard[Array]:
    return is_tensor(value) and value.size > 0


def gradient_name(name: str) -> str:
    return f"grad{name[:1].upper()}{name[1:]}"


def trained_fields(fields: dict[Any, Any]) -> list[str]:
    """The fields that have a gradient beside them, other than activations."""
    names = (name for name in fields if isinstance(name, str) and name.isidentifier())
    return sorted(name for name in names if gradient_name(name) in fields and not _ACTIVATION.search(name))


def stored_tensors(lua: Layer) -> Tensors:
    """`weight` and `bias`, any other trained tensor, and running statistics, as the file has them."""
    names = ["weight", "bias", *trained_fields(lua.fields), "running_mean", "running_var"]
    return {name: lua.tensor(name) for name in names if is_filled(lua.fields.get(name))}


def held_layers(lua: Layer) -> list[Child]:
    """A graph's layers, a container's `modules`, or else every field that is a layer."""
    if "forwardnodes" in lua.fields:
        nodes = [(number, data) for number, data in enumerate(node_data(lua.source), 1) if "module" in data]
        return [
            Child(str(index), f"forwardnodes.{number}.data.module", data["module"])
            for index, (number, data) in enumerate(nodes)
        ]
    if "modules" in lua.fields:
        return [Child(str(index), f"modules.{index + 1}", item) for index, item in enumerate(sequence(lua["modules"]))]
    names = sorted(name for name in lua.fields if isinstance(name, str) and _IDENTIFIER.fullmatch(name))
    return [Child(name, name, lua[name]) for name in names if is_layer(lua[name])]


def in_fields(*names: str) -> Callable[[Layer], list[Child]]:
    """For a class that needs only the layers in these fields."""
    return lambda lua: [Child(name, name, lua.fields.get(name)) for name in names]


@dataclass(frozen=True)
class Spec:
    """All that we know of one Lua class. The defaults suit a plain layer, and serve for an unknown class."""

    # In PyTorch.
    convert: Callable[[Layer], Blueprint] | None = None
    tensors: Callable[[Layer], Tensors] = stored_tensors  # parameters, then buffers, as in the `state_dict`
    children: Callable[[Layer], list[Child]] = held_layers
    read_as: Callable[[Object], Object] | None = None  # an equivalent layer, to be described and converted instead
    flow: Flow = Flow.FRESH
    body: str | None = None  # a field that runs rightly only through this layer, and so selects all of it
    link: str | None = None  # a field that points at another layer of the network
    refusal: Callable[[Object], str | None] | None = None  # why this instance would not give Torch7's results
    caveat: Callable[[Object], str | None] | None = None  # what no real file has confirmed

    # In a `.t7` release. Names are separated by spaces.
    scratch: str = ""  # fields that the layer fills again by itself, and that are emptied
    removed: str = ""  # fields that it makes again if they are nil
    constants: str = ""  # tensors that stay, and that PyTorch does not need
    finish: Callable[[Object], None] | None = None  # whatever else the release changes
    for_cpu: Callable[[Object, bool], Object] | None = None  # its replacement, given whether it follows a Linear

    only_with: str | None = None  # a field that tells it from another package's class of the same name


# Keys are class names; several that share an entry are separated by spaces. A tuple holds the variants of one name.
Table = dict[str, Spec | tuple[Spec, ...]]


def by_class(table: Table) -> Iterator[tuple[str, Spec]]:
    for names, entry in table.items():
        yield from product(names.split(), entry if isinstance(entry, tuple) else [entry])
