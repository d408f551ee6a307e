"""What a converter is given."""

from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from torchrelay.formats.t7.values import Array, Object, sequence
from torchrelay.weights.lua_nn.structure import LayerError

if TYPE_CHECKING:
    from torchrelay.torch7._build import Builder

_M = TypeVar("_M", bound=nn.Module)
_REQUIRED: Any = object()


class MissingField(LayerError, AttributeError):
    pass


class LuaLayer:
    """A Torch7 layer that is being converted. Its fields are attributes, as on the `Object` that `load` gives."""

    def __init__(self, builder: "Builder", layer: Object) -> None:
        self._builder, self._layer = builder, layer
        self.class_name, self.class_version, self.fields = layer.class_name, layer.class_version, layer.fields

    def __getattr__(self, name: str) -> Any:
        return self.get(name, _REQUIRED)

    def __getitem__(self, name: str) -> Any:
        return self.get(name, _REQUIRED)

    def get(self, name: str, default: Any = None) -> Any:
        """A field, or `default` if it is nil."""
        value = self.fields.get(name, default)
        if value is _REQUIRED:
            raise MissingField(f"it has no field {name!r}")
        return value

    def parameter(self, name: str) -> nn.Parameter:
        """A tensor field as a parameter. Layers that share the tensor get the same parameter."""
        return self._builder.parameter(self[name])

    def children(self) -> list[nn.Module]:
        """The layers inside this one, converted."""
        return [self._builder.module(child.layer) for child in self._builder.network.children(self._layer)]


class Fields(LuaLayer):
    """The built-in converters' view, which checks every value: they end up in the code that `convert` writes."""

    def __init__(self, builder: "Builder", layer: Object) -> None:
        super().__init__(builder, layer)
        self.builder, self.layer = builder, layer

    def integer(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._checked(name, default, (int,), "a whole number")

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._checked(name, default, (int, float), "a number")

    def flag(self, name: str, default: Any = False) -> Any:
        """Lua's truth: only nil and false are false."""
        return self.fields[name] is not False if name in self.fields else default

    def position(self, name: str, default: Any = _REQUIRED) -> Any:
        """A dimension or an index, counted from 0. A negative one counts from the end in both languages."""
        value = self.integer(name, default)
        if value == 0:
            raise LayerError(f"its {name} is 0, where positions count from 1")
        return value - 1 if value and value > 0 else value

    def window(self, prefix: str, axes: str, default: Any = _REQUIRED) -> Any:
        """Fields such as `kH` and `kW`, in PyTorch's order."""
        return tuple(self.integer(prefix + axis, default) for axis in axes)

    def sizes(self, name: str) -> tuple[int, ...]:
        """A LongStorage."""
        value = self[name]
        sizes = value.tolist() if hasattr(value, "tolist") else sequence(value)
        if not sizes or any(type(size) is not int for size in sizes):
            raise LayerError(f"its {name} is not a list of sizes")
        return tuple(sizes)

    def has(self, tensor: str) -> bool:
        return tensor in self._tensors

    def shape(self, tensor: str) -> tuple[int, ...]:
        """The shape of a weight in PyTorch's layout."""
        if not self.has(tensor):
            raise LayerError(f"it has no {tensor}")
        return self._tensors[tensor].shape

    def filled(self, module: _M) -> _M:
        """`module`, with this layer's weights in place of its own."""
        parameters = dict(module.named_parameters(recurse=False))
        for name, own in (parameters | dict(module.named_buffers(recurse=False))).items():
            if self.shape(name) != own.shape:
                raise LayerError(f"its {name} has the size {list(self.shape(name))} where {list(own.shape)} is needed")
            make = self._builder.parameter if name in parameters else self._builder.buffer
            setattr(module, name, make(self._tensors[name]))
        return module

    def child(self) -> nn.Module:
        """The first layer inside this one, converted."""
        return self._builder.module(self.lua_child())

    def lua_child(self) -> Object:
        if not (inside := self._builder.network.children(self._layer)):
            raise LayerError("it holds no layer")
        return inside[0].layer

    @property
    def _tensors(self) -> dict[str, Array]:
        return self._builder.network.tensors(self._layer)

    def _checked(self, name: str, default: Any, types: tuple[type, ...], kind: str) -> Any:
        value = self.get(name, default)
        if name in self.fields and type(value) not in types:
            raise LayerError(f"its {name} is not {kind}")
        return value
