"""Reads, writes and runs the files of Lua Torch7, with no Lua and no GPU.

`load`, `save` and the value types need no PyTorch. Names load on first use.
"""

import importlib as _importlib
import typing as _typing

from torchrelay._optional import needs_extra as _needs_extra

if _typing.TYPE_CHECKING:
    from torchrelay.formats.t7.reader import load
    from torchrelay.formats.t7.values import Function, Key, Object, Several, Storage, TdsCounter, TdsHash, TdsVec
    from torchrelay.formats.t7.writer import save
    from torchrelay.torch7._converters import register
    from torchrelay.torch7._export import ConvertReport, convert
    from torchrelay.torch7._layers.recurrent import keep_state
    from torchrelay.torch7._load import load_module
    from torchrelay.torch7._opennmt.load import load_opennmt
    from torchrelay.torch7._opennmt.translator import Translator

__all__ = [
    "ConvertReport",
    "Function",
    "Key",
    "Object",
    "Several",
    "Storage",
    "TdsCounter",
    "TdsHash",
    "TdsVec",
    "Translator",
    "convert",
    "keep_state",
    "load",
    "load_module",
    "load_opennmt",
    "register",
    "save",
]

_HOMES = {
    "load": "formats.t7.reader",
    "save": "formats.t7.writer",
    "load_module": "torch7._load",
    "keep_state": "torch7._layers.recurrent",
    "load_opennmt": "torch7._opennmt.load",
    "Translator": "torch7._opennmt.translator",
    "register": "torch7._converters",
    "convert": "torch7._export",
    "ConvertReport": "torch7._export",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in __all__:
        raise AttributeError(f"module 'torchrelay.torch7' has no attribute {name!r}")
    with _needs_extra(f"torchrelay.torch7.{name}"):
        home = _importlib.import_module(f"torchrelay.{_HOMES.get(name, 'formats.t7.values')}")
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return __all__
