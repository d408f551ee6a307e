"""Describes live objects as a checkpoint's items, changing nothing and copying no tensor."""

import argparse
import base64
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchrelay._errors import UsageError
from torchrelay.checkpoint import memory
from torchrelay.checkpoint.items import module as modules
from torchrelay.checkpoint.items import optimizer as optimizers
from torchrelay.checkpoint.items import stateful as objects
from torchrelay.checkpoint.items.rng import Generator, RandomState
from torchrelay.formats.core.collector import collector_paused
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.native import values, writer
from torchrelay.formats.native.schema import Item
from torchrelay.formats.native.values import Encoder, Keys, unstorable

RESERVED = ("select", "strict")


class Snapshot:
    """Items that are ready to write. Making one refuses whatever cannot be stored."""

    @collector_paused()
    def __init__(self, items: Mapping[str, Any], extra: Mapping[str, Mapping[str, Any]]) -> None:
        for name in RESERVED:
            if name in items:
                raise UsageError(f"An item cannot be called {name!r}, which is an argument of load. Rename it.")
        encoder = Encoder(_encode_other)
        names = optimizers.parameter_names(items)
        self._items: dict[str, Any] = dict.fromkeys(items)
        # Generators go last, because a data loader may draw from them to give its own state.
        for name in sorted(items, key=lambda name: isinstance(items[name], RandomState)):
            kind, state, details = _describe(name, items[name], names)
            self._items[name] = {
                "kind": kind,
                "state": encoder.encode(state, (name,)),
                "details": encoder.encode({**details, **extra.get(name, {})}, (name, "details")),
            }
        self._tensors = encoder.tensors

    def detach(self) -> None:
        """Copy the tensors, so that training can go on while they are written."""
        self._tensors = {name: tensor.copy() for name, tensor in self._tensors.items()}

    def write(self, path: Path) -> None:
        writer.write(path, self._items, self._tensors)


class _Live:
    """A tensor on any device and with any strides, as the writer wants it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.dtype, self.shape = DTYPES[memory.dtype_name(tensor.dtype)], tuple(tensor.shape)

    def chunks(self) -> Iterator[memoryview]:
        # Even flat tensors pass through scratch memory. Another thread or process may be updating them, and the
        # checksum must be that of the bytes written.
        if memory.is_flat(self._tensor):
            yield from memory.copied(self._tensor)
            return
        for _, part, scratch in memory.staged(self._tensor, self._tensor.dtype):
            yield memory.bytes_of(scratch.copy_(part))

    def copy(self) -> "_Live":
        return _Live(torch.empty(self.shape, dtype=self._tensor.dtype, device="cpu").copy_(self._tensor))


def _describe(name: str, value: Any, names: optimizers.Names) -> Item:
    if isinstance(value, nn.Module):
        return modules.describe(name, value)
    if not objects.is_stateful(value):
        return Item("data", value, {})
    state = value.state_dict()
    if optimizers.is_optimizer(value) and optimizers.is_optimizer_state(state):
        return optimizers.describe(name, value, state, names)
    return Item("object", state, {"class": objects.class_name(value)})


def _encode_other(encoder: Encoder[_Live], value: Any, keys: Keys) -> Any:
    if isinstance(value, Tensor):
        if nn.parameter.is_lazy(value):
            raise unstorable(keys, "not initialised yet", "Run the lazy module once before saving")
        if problem := memory.why_opaque(value):
            raise unstorable(keys, *problem)
        if memory.dtype_name(value.dtype) not in DTYPES:
            raise unstorable(keys, f"a tensor of type {value.dtype}", "View it as torch.uint8")
        return {"tensor": encoder.add(_Live(value.detach()), memory.identity(value), keys)}
    if type(value) is torch.Size:
        return {"torch.Size": list(value)}
    if isinstance(value, torch.device):
        return {"torch.device": str(value)}
    if isinstance(value, torch.dtype) and memory.dtype_name(value) in DTYPES:
        return {"torch.dtype": memory.dtype_name(value)}
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return _encode_numpy(encoder, value, keys)
    raise unstorable(keys, f"a {objects.class_name(value)}, which only pickle could store", _remedy(value))


def _encode_numpy(encoder: Encoder[_Live], value: Any, keys: Keys) -> Any:
    array = np.asarray(value)
    if not values.is_storable(array.dtype):
        raise unstorable(keys, f"a NumPy value of type {array.dtype}", "Convert it with tolist(), or to a plain type")
    if isinstance(value, np.generic):
        return {"numpy.generic": [base64.b64encode(array.tobytes()).decode(), array.dtype.str]}
    flat = np.require(array, requirements=["C", "A", "W"]).reshape(-1).view(np.uint8)
    dtype = values.array_storage_type(array.dtype)
    tensor = torch.from_numpy(flat)
    if dtype and array.size:
        tensor = tensor.view(getattr(torch, dtype.name)).view(array.shape)
    return {"numpy.ndarray": [encoder.add(_Live(tensor), object(), keys), array.dtype.str, list(array.shape)]}


def _remedy(value: Any) -> str:
    if isinstance(value, type):
        return "Pass an instance of it, or its name"
    if isinstance(value, Generator):
        return "Save it as rng=RandomState(generator)"
    if objects.is_stateful(value):
        return "Pass it as an item of its own, not inside a container"
    if isinstance(value, argparse.Namespace):
        return "Save vars() of it"
    if dataclasses.is_dataclass(value):
        return "Save dataclasses.asdict() of it"
    for plain in (dict, list, tuple, str, int, float):
        if isinstance(value, plain):
            return f"Convert it with {plain.__name__}()"
    return "Convert it to plain data, or give it state_dict() and load_state_dict()"
