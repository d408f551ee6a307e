"""Which tensors a model has, whether they match the master copy's, and where each lies in a flat buffer."""

import json
import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._errors import MismatchError, UsageError
from torchrelay._names import bare_module_names
from torchrelay._text import listed
from torchrelay._torch import private
from torchrelay._torch.module_state import persistent_tensors
from torchrelay._torch.tensors import ALIGNMENT, aligned, dtype_name, tie_identity, why_opaque


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {self.shape}"


def flat_size(specs: Iterable[Spec]) -> int:
    return sum(aligned(spec.size) for spec in specs) or ALIGNMENT  # an empty file cannot be mapped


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
    with torch.no_grad():
        private.copy_each(targets, sources)


class Layout:
    """Names, dtypes, shapes and ties. Tied names have one owner, the first in the alphabet, which alone is stored."""

    def __init__(self, specs: dict[str, Spec], owners: dict[str, str]) -> None:
        self.specs, self.owners = specs, owners
        self.stored = {name: spec for name, spec in specs.items() if owners[name] == name}

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        tied: dict[object, list[str]] = {}
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                raise UsageError(f"{name!r} cannot be shared: it is a {type(tensor).__name__}. Give tensors only.")
            if opaque := why_opaque(tensor):
                raise UsageError(f"{name!r} cannot be shared: it is {opaque.kind}. {opaque.remedy}.")
            tied.setdefault(tie_identity(tensor) if tensor.numel() else name, []).append(name)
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
            raise MismatchError(
                f"{what} does not match the store {store!r}: {listed(faults, 5, show=str)}. "
                "Build the model as the store's first worker did, or use a store of another name."
            )

    def _tie(self, name: str) -> str:
        others = [repr(other) for other, owner in self.owners.items() if owner == self.owners[name] and other != name]
        return f"tied to {', '.join(others)}" if others else "not tied"


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"A store takes a torch.nn.Module, and this is a {type(model).__name__}. Pass the model.")


def bare_tensors(model: nn.Module) -> dict[str, Tensor]:
    require_module(model)
    tensors = dict(persistent_tensors(model))
    for name, module in model.named_modules():
        if any(type(value) is torch.ScriptObject for value in vars(module).values()):
            raise UsageError(
                f"The layer {name!r} keeps packed weights that are neither parameters nor buffers, so they cannot be "
                "shared. Share the model as it was before quantization, and quantize a copy after each pull."
            )
    return {bare: tensors[name] for name, bare in bare_module_names(model, tensors).items()}
