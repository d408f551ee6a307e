"""Converters that users add, and what they are given."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from torchrelay._errors import UsageError
from torchrelay.formats.t7.values import Array
from torchrelay.weights.lua_nn.layer import Layer


class LuaLayer:
    """A Torch7 layer that is being converted. Its fields are attributes, as on the `Object` that `load` gives."""

    def __init__(
        self, layer: Layer, module: Callable[[Layer], nn.Module], parameter: Callable[[Array], nn.Parameter]
    ) -> None:
        self._layer, self._module, self._parameter = layer, module, parameter
        self.class_name, self.class_version, self.fields = layer.class_name, layer.source.class_version, layer.fields

    def __getattr__(self, name: str) -> Any:
        return self._layer[name]

    def __getitem__(self, name: str) -> Any:
        return self._layer[name]

    def get(self, name: str, default: object = None) -> Any:
        """A field, or `default` if it is nil."""
        return self.fields.get(name, default)

    def parameter(self, name: str) -> nn.Parameter:
        """A tensor field as a parameter. Layers that share the tensor get the same parameter."""
        return self._parameter(self[name])

    def children(self) -> list[nn.Module]:
        """The layers inside this one, converted."""
        return list(map(self._module, self._layer.inside))


Converter = Callable[[LuaLayer], nn.Module]
_REGISTERED: dict[str, Converter] = {}
_C = TypeVar("_C", bound=Converter)


def is_registered(class_name: str) -> bool:
    return class_name in _REGISTERED


def converter_of(class_name: str) -> Converter:
    return _REGISTERED[class_name]


def register(class_name: str) -> Callable[[_C], _C]:
    """Decorate a function that makes a `torch.nn.Module` from a Lua layer, for a new class or in place of ours.

    The function's argument has the layer's fields as attributes, and three methods: `get(field, default)`,
    `parameter(field)`, which keeps shared weights shared, and `children()`, which converts the layers inside.

    Args:
        class_name: The Lua class, with its package.

    Example:
        @torch7.register("my.Shift")
        def shift(lua):
            return torch.nn.ZeroPad2d((lua.pixels, -lua.pixels, 0, 0))

        torch7.save("shift.t7", torch7.Object("my.Shift", {"pixels": 2}))
        print(torch7.load_module("shift.t7"))
    """
    if not isinstance(class_name, str):
        raise UsageError('register takes the name of a Lua class: write @torch7.register("nn.MyLayer").')

    def add(converter: _C) -> _C:
        _REGISTERED[class_name] = converter
        return converter

    return add
