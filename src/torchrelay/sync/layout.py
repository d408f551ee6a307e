"""Which tensors a model has, whether they match the master copy's, and where each lies in a flat buffer."""

import json
import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._names import bare_module_names

_ALIGNMENT = 64
_SHOWN = 5


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {self.shape}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def flat_size(specs: Iterable[Spec]) -> int:
    return sum(aligned(spec.size) for spec in specs) or _ALIGNMENT  # an empty file cannot be mapped


def views(memory: mmap.mmap, specs: Iterable[Spec], offset: int = 0) -> list[Tensor]:
    """Tensors that lie one after another in `memory`, and keep it mapped."""
    found = []
    with torch.inference_mode(False):  # or they could never be written outside that mode
        flat = torch.frombuffer(memory, dtype=torch.uint8)
        for spec in specs:
            found.append(flat[offset : offset + spec.size].view(spec.dtype).view(spec.shape))
            offset += aligned(spec.size)
    return found


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(tuple(targets), tuple(sources))


class Layout:
    """Names, dtypes, shapes and ties. Tied names have one owner, the first in the alphabet, which alone is stored."""

    def __init__(self, specs: dict[str, Spec], owners: dict[str, str]) -> None:
        self.specs, self.owners = specs, owners
        self.stored = {name: spec for name, spec in specs.items() if owners[name] == name}

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        tied: dict[object, list[str]] = {}
        for name, tensor in tensors.items():
            _refuse_unusual(name, tensor)
            place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            tied.setdefault(place if tensor.numel() else name, []).append(name)
        specs = {name: Spec(tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
        return cls(specs, {name: min(names) for names in tied.values() for name in names})

    @classmethod
    def decode(cls, content: bytes) -> "Layout":
        rows = json.loads(content)
        specs = {name: Spec(getattr(torch, dtype), tuple(shape)) for name, dtype, shape, _ in rows}
        return cls(specs, {name: owner for name, _, _, owner in rows})

    def encode(self) -> bytes:
        rows = [(name, dtype_name(spec.dtype), spec.shape, self.owners[name]) for name, spec in self.specs.items()]
        return json.dumps(rows).encode()

    def select(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return [tensors[name] for name in self.stored]

    def require(self, other: "Layout", what: str, store: str) -> None:
        """Refuse `other`, the layout of `what`, unless it is the same as this one."""
        faults = [f"{name!r} is missing" for name in self.specs if name not in other.specs]
        for name, spec in other.specs.items():
            if name not in self.specs:
                faults.append(f"{name!r} is not in the store")
            elif spec != self.specs[name]:
                faults.append(f"{name!r} is {spec}, but {self.specs[name]} in the store")
            elif other.owners[name] != self.owners[name]:
                faults.append(f"{name!r} is {other._tie(name)}, but {self._tie(name)} in the store")
        if faults:
            more = f"; and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
            raise TorchrelayError(
                f"{what} does not match the store {store!r}: {'; '.join(faults[:_SHOWN])}{more}. "
                "Build the model as the store's first worker did, or use a store of another name."
            )

    def _tie(self, name: str) -> str:
        others = [repr(other) for other, owner in self.owners.items() if owner == self.owners[name] and other != name]
        return f"tied to {', '.join(others)}" if others else "not tied"


def _refuse_unusual(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        fault = f"is a {type(tensor).__name__}. Give tensors only"
    elif nn.parameter.is_lazy(tensor):
        fault = "has no shape yet. Run the lazy module forward once first"
    elif tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        fault = "is sparse, nested or quantized. Make it a dense tensor, or a buffer with persistent=False"
    elif tensor.numel() and not tensor.data_ptr():
        fault = "has no memory of its own: it is on the meta device, or sharded. Put the whole model on a real device"
    else:
        return
    raise TorchrelayError(f"{name!r} cannot be shared, because it {fault}.")


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"A store takes a torch.nn.Module, and this is a {type(model).__name__}. Pass the model.")


def walk(model: nn.Module) -> tuple[list[str], list[Tensor]]:
    """The parameters and persistent buffers, as `state_dict` lists them but in a fraction of its time."""
    require_module(model)
    names: list[str] = []
    tensors: list[Tensor] = []
    _visit(model, "", names, tensors)
    return names, tensors


def _visit(module: nn.Module, prefix: str, names: list[str], tensors: list[Tensor]) -> None:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            names.append(prefix + name)
            tensors.append(parameter)
    if module._buffers:
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                names.append(prefix + name)
                tensors.append(buffer)
    if module._modules:
        for name, child in module._modules.items():
            if child is not None:
                _visit(child, f"{prefix}{name}.", names, tensors)


def bare_tensors(model: nn.Module) -> dict[str, Tensor]:
    names, tensors = walk(model)
    for name, module in model.named_modules():
        if any(type(value) is torch.ScriptObject for value in vars(module).values()):
            raise TorchrelayError(
                f"The layer {name!r} keeps packed weights that are neither parameters nor buffers, so they cannot be "
                "shared. Share the model as it was before quantization, and quantize a copy after each pull."
            )
    return dict(zip(bare_module_names(model, names).values(), tensors, strict=True))
