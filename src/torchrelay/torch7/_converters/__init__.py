"""The table of converters, by Lua class name. `cudnn.X` uses the converter of `nn.X` unless it has its own."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from torchrelay._errors import UsageError
from torchrelay.torch7._converters import containers, pointwise, recurrent, shapes, spatial, tables, weighted

Converter = Callable[[Any], nn.Module]
_C = TypeVar("_C", bound=Converter)

FAMILIES: dict[str, dict[str, Converter]] = {
    "Containers": containers.CONVERTERS,
    "Layers with weights": weighted.CONVERTERS,
    "Pooling, resizing and normalising": spatial.CONVERTERS,
    "Pointwise": pointwise.CONVERTERS,
    "Shapes": shapes.CONVERTERS,
    "Tables": tables.CONVERTERS,
    "Recurrent (not checked against a real file)": recurrent.CONVERTERS,
}
_BUILT_IN = {name: converter for table in FAMILIES.values() for name, converter in table.items()}
_REGISTERED: dict[str, Converter] = {}


def register(class_name: str) -> Callable[[_C], _C]:
    """Decorate a function that makes a `torch.nn.Module` from a Lua layer, for a new class or in place of ours.

    The function's argument has the layer's fields as attributes, and three methods: `get(field, default)`,
    `parameter(field)`, which keeps shared weights shared, and `children()`, which converts the layers inside.

    Example:
        @torch7.register("nn.SpatialCircularPadding")
        def circular_padding(lua):
            return torch.nn.CircularPad2d((lua.pad_l, lua.pad_r, lua.pad_t, lua.pad_b))
    """
    if not isinstance(class_name, str):
        raise UsageError('register takes the name of a Lua class: write @torch7.register("nn.MyLayer").')

    def add(converter: _C) -> _C:
        _REGISTERED[class_name] = converter
        return converter

    return add


def is_registered(class_name: str) -> bool:
    return class_name in _REGISTERED


def find_converter(class_name: str) -> Converter | None:
    own = _REGISTERED.get(class_name) or _BUILT_IN.get(class_name)
    return own or (_BUILT_IN.get(class_name.removeprefix("cud")) if class_name.startswith("cudnn.") else None)
