"""Non-persistent buffers. No checkpoint holds them, so after the meta device they may be uninitialised memory.

A checkpoint keeps a rough fingerprint of each, by which a load can tell.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchrelay._names import bare_module_names
from torchrelay._text import listed
from torchrelay._torch import private
from torchrelay._torch.tensors import finite_norm, is_dense, widened
from torchrelay.checkpoint.plan import Plan

_SAMPLED = 1021  # elements; a prime, so that the sample does not follow one column
_TOLERANCE = 0.02  # allows for other kernels, and for a cast to 16 bits


class _Fingerprint(NamedTuple):
    shape: list[int]
    norm: float
    infinite: int
    is_constant: bool  # Nothing has written to it in place, as forward does to scratch memory.


def non_persistent(module: nn.Module) -> dict[str, Tensor]:
    found = {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, layer in module.named_modules()
        for name in sorted(private.non_persistent_buffers(layer))
        if (buffer := private.buffer_table(layer).get(name)) is not None
    }
    return {bare: found[name] for name, bare in bare_module_names(module, found).items()}


def fingerprints(module: nn.Module) -> dict[str, list[Any]]:
    return {name: [*_fingerprint(buffer)] for name, buffer in non_persistent(module).items() if is_dense(buffer)}


def check(plan: Plan, item: str, module: nn.Module, recorded: Mapping[str, Any], *, was_meta: list[str]) -> None:
    """Call this before the weights are overwritten. `was_meta` names the buffers that were just given memory."""
    buffers = non_persistent(module)
    # Initialising a parameter writes to it in place, and `to_empty` does not.
    is_blank = bool(buffers) and not any(private.versions([p for p in module.parameters() if not is_lazy(p)]))

    def is_suspect(name: str, buffer: Tensor) -> bool:
        if name in was_meta or not is_dense(buffer):
            return name in was_meta
        match recorded.get(name):
            case [list(shape), float(norm), int(infinite), bool(is_constant)]:
                now = _fingerprint(buffer)
                is_same = now.infinite == infinite and math.isclose(now.norm, norm, rel_tol=_TOLERANCE)
                return now.shape == shape and not is_same and (is_constant or is_blank)
        return is_blank and _looks_uninitialised(buffer)

    if suspects := [f"{item}.{name}" for name, buffer in buffers.items() if is_suspect(name, buffer)]:
        plan.warnings.append(
            f"The non-persistent buffers {listed(suspects)} do not seem to have the values of the saved model, and no "
            "checkpoint holds those. If the model was built on the meta device, compute them again before using it."
        )


def _sample(buffer: Tensor) -> Tensor:
    flat = buffer.detach().reshape(-1)
    return widened(flat[:: len(flat) // _SAMPLED + 1].cpu())


def _fingerprint(buffer: Tensor) -> _Fingerprint:
    sample = _sample(buffer)
    norm, infinite = float(f"{finite_norm(sample):.4g}"), int((~sample.isfinite()).sum())
    return _Fingerprint([*buffer.shape], norm, infinite, not private.versions([buffer])[0])


def _looks_uninitialised(buffer: Tensor) -> bool:
    """Fresh pages are zeros, and the pointers in reused ones read as NaN or as denormal numbers."""
    if not buffer.is_floating_point() or buffer.numel() < 2:
        return False
    sizes = _sample(buffer).abs()
    is_denormal = (sizes > 0) & (sizes < torch.finfo(torch.float32).tiny)
    return bool(not sizes.any() or sizes.isnan().any() or is_denormal.any())
