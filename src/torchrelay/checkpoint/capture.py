"""Describes live objects as a checkpoint's items, changing nothing and copying no tensor."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchrelay import _job
from torchrelay._errors import UsageError
from torchrelay._torch.optimizers import Names
from torchrelay._torch.rng import Generator
from torchrelay._torch.tensors import dtype_name
from torchrelay.checkpoint import compounds, dtensor, memory, objects
from torchrelay.checkpoint.items import module, optimizer, stateful
from torchrelay.checkpoint.items.rng import RandomState
from torchrelay.formats.core.collector import collector_paused
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.native import values
from torchrelay.formats.native.schema import Item
from torchrelay.formats.native.values import Encoder, Keys, unstorable

RESERVED = ("select", "strict")


class LiveTensor:
    """A tensor on any device and with any strides, as the writer wants it. Of a DTensor, it has this rank's box."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.shape = DTYPES[dtype_name(tensor.dtype)], tuple(tensor.shape)
        self.box, self.is_first_replica = dtensor.Box((0,) * len(self.shape), self.shape), True
        self.mesh: int | None = None  # a DTensor's `first_rank`
        self.has_copies = False  # whether ranks outside its mesh hold it too
        self._empty = None if tensor.numel() else tensor  # Its identity is its id, which must not be reused.
        if dtensor.is_dtensor(tensor):
            self.box, self.is_first_replica = dtensor.box_of(tensor), dtensor.is_first_replica(tensor)
            self.has_copies = tensor.device_mesh.size() < _job.rank_and_size()[1]
            self.mesh, tensor = dtensor.first_rank(tensor), dtensor.local(tensor)
        self.local = tensor.detach()

    def chunks(self) -> Iterator[memoryview]:
        return memory.chunks(self.local)

    def copy_to_cpu(self) -> None:
        """Stop following the live tensor."""
        self.local = torch.empty(self.local.shape, dtype=self.local.dtype, device="cpu").copy_(self.local)


class Snapshot:
    """Items that are ready to write. Making one refuses whatever cannot be stored.

    `details` adds to what is recorded beside an item's state. A trial passes over tensors that have no values yet.
    """

    def __init__(
        self, items: Mapping[str, Any], details: Mapping[str, Mapping[str, Any]], *, is_trial: bool = False
    ) -> None:
        for name in RESERVED:
            if name in items:
                raise UsageError(f"An item cannot be called {name!r}, which is an argument of load. Rename it.")
        encoder = Encoder(_try_other if is_trial else _encode_other)
        names = optimizer.names_among(items)
        self.items: dict[str, Any] = dict.fromkeys(items)  # as the manifest has them
        self.uses: dict[str, list[str]] = {}  # the names of each item's tensors
        # Generators go last, because a data loader may draw from them to give its own state.
        for name in sorted(items, key=lambda name: isinstance(items[name], RandomState)):
            item = _describe(name, items[name], names)
            encoder.used = self.uses[name] = []
            with collector_paused():  # but not around a state_dict, which may fork a loader's workers
                self.items[name] = {
                    "kind": item.kind,
                    "state": encoder.encode(item.state, (name,)),
                    "details": encoder.encode({**item.details, **details.get(name, {})}, (name, "details")),
                }
        self.tensors = encoder.tensors


def _describe(name: str, value: Any, names: Names) -> Item:
    if isinstance(value, nn.Module):
        return module.describe(name, value)
    if not stateful.is_stateful(value):
        return Item("data", value, {})
    if optimizer.takes_steps(value):
        return optimizer.describe(name, value, names)
    return stateful.describe(value, value.state_dict())


def _try_other(encoder: Encoder[LiveTensor], value: Any, keys: Keys) -> Any:
    is_unborn = isinstance(value, Tensor) and (nn.parameter.is_lazy(value) or value.is_meta)
    return None if is_unborn else _encode_other(encoder, value, keys)


def _encode_other(encoder: Encoder[LiveTensor], value: Any, keys: Keys) -> Any:
    if isinstance(value, Tensor):
        if nn.parameter.is_lazy(value):
            raise unstorable(keys, "not initialised yet", "Run the lazy module once before saving")
        if compound := compounds.taken_apart(value):
            return {"compound": [compound[0], encoder.encode(compound[1], keys)]}
        if problem := dtensor.why_opaque(value):
            raise unstorable(keys, *problem)
        if dtype_name(value.dtype) not in DTYPES:
            raise unstorable(keys, f"a tensor of type {value.dtype}", "View it as torch.uint8")
        return {"tensor": encoder.add(LiveTensor(value), dtensor.tie_identity(value), keys)}
    if type(value) is torch.Size:
        return {"torch.Size": list(value)}
    if isinstance(value, torch.device):
        return {"torch.device": str(value)}
    if isinstance(value, torch.dtype) and dtype_name(value) in DTYPES:
        return {"torch.dtype": dtype_name(value)}
    if (
        isinstance(value, torch.dtype | torch.layout | torch.qscheme)
        and str(value).removeprefix("torch.") in values.CONSTANTS
    ):
        return {"torch.constant": str(value).removeprefix("torch.")}
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return _encode_numpy(encoder, value, keys)
    if not (stateful.is_stateful(value) or (plain := objects.plain_form(value)) is NotImplemented):
        return {"object": [objects.class_name(value), encoder.encode(plain, keys)]}
    raise unstorable(keys, f"a {objects.class_name(value)}, which only pickle could store", _remedy(value))


def _encode_numpy(encoder: Encoder[LiveTensor], value: np.ndarray | np.generic, keys: Keys) -> Any:
    array = np.asarray(value)
    if not values.is_storable(array.dtype):
        raise unstorable(keys, f"a NumPy value of type {array.dtype}", "Convert it with tolist(), or to a plain type")
    if isinstance(value, np.generic):
        return {"numpy.generic": [base64.b64encode(array.tobytes()).decode(), array.dtype.str]}
    flat = np.require(array, requirements=["C", "A", "W"]).reshape(-1).view(np.uint8)
    dtype = values.array_storage_type(array.dtype)
    tensor = torch.from_numpy(flat)
    if dtype and array.size:
        tensor = tensor.view(memory.torch_dtype(dtype)).view(array.shape)
    return {"numpy.ndarray": [encoder.add(LiveTensor(tensor), object(), keys), array.dtype.str, list(array.shape)]}


def _remedy(value: object) -> str:
    if isinstance(value, type):
        return "Pass an instance of it, or its name"
    if isinstance(value, Generator):
        return "Save it as rng=RandomState(generator)"
    if stateful.is_stateful(value):
        return "Pass it as an item of its own"
    for plain in (list, tuple, str, int, float):
        if isinstance(value, plain):
            return f"Convert it with {plain.__name__}()"
    return "Convert it to plain data, or give it state_dict() and load_state_dict()"
