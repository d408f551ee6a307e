"""Non-persistent buffers. No `state_dict` has them, so after the meta device they may be uninitialised memory.

A checkpoint keeps their values, and a rough fingerprint by which a load tells whether the target's own are the same.
"""

import math
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchrelay._names import bare_module_names
from torchrelay._text import listed
from torchrelay._torch import private
from torchrelay._torch.tensors import digests, dtype_name, finite_norm, is_dense, widened
from torchrelay.checkpoint import dtensor
from torchrelay.checkpoint.plan import Change, Plan, misfit
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.tensor import LazyTensor

_SAMPLED = 1021  # elements; a prime, so that the sample does not follow one column
_TOLERANCE = 0.02  # allows for other kernels, and for a cast to 16 bits
_SHARED_BYTES = 64 << 10  # from this size on, equal buffers are stored once


class _Fingerprint(NamedTuple):
    shape: list[int]
    norm: float
    infinite: int
    is_constant: bool  # Nothing has written to it in place, as forward does to scratch memory.


def _places(module: nn.Module) -> dict[str, tuple[dict[str, Tensor | None], str]]:
    """The table that each non-persistent buffer is in, and its key there."""
    found = {
        f"{prefix}.{key}".removeprefix("."): (private.buffer_table(layer), key)
        for prefix, layer in module.named_modules()
        for key in sorted(private.non_persistent_buffers(layer))
        if key in private.buffer_table(layer)
    }
    return {bare: found[name] for name, bare in bare_module_names(module, found).items()}


def non_persistent(module: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, (table, key) in _places(module).items() if (buffer := table[key]) is not None}


def describe(module: nn.Module) -> dict[str, Any]:
    buffers = {
        n: each for n, each in non_persistent(module).items() if is_dense(each) and dtype_name(each.dtype) in DTYPES
    }
    large = {name: buffer for name, buffer in buffers.items() if buffer.nbytes >= _SHARED_BYTES}
    first: dict[Hashable, Tensor] = {}  # Every layer may have its own copy of one causal mask.
    for (name, buffer), digest in zip(large.items(), digests(large.values()), strict=True):
        large[name] = first.setdefault((digest, buffer.dtype, buffer.shape), buffer)
    fingerprints = {name: [*_fingerprint(buffer)] for name, buffer in buffers.items()}
    return {"buffers": fingerprints, "non_persistent": buffers | large}


def plan_load(plan: Plan, item: str, module: nn.Module, details: Mapping[str, Any], *, was_meta: list[str]) -> None:
    """Call this before the weights are overwritten. `was_meta` names the buffers that were just given memory."""
    places, suspects = _places(module), []
    # Initialising a parameter writes to it in place, and `to_empty` does not.
    is_blank = bool(places) and not any(private.versions([p for p in module.parameters() if not is_lazy(p)]))
    for name, (table, key) in places.items():
        buffer, saved = table[key], details.get("non_persistent", {}).get(name)
        if buffer is not None and not is_dense(buffer):
            suspects += [name] * (name in was_meta)
        elif plan.continues and isinstance(saved, LazyTensor) and (buffer is None or buffer.numel() < saved.numel):
            # The saved run had made it, or made it grow, as with a cache or a queue.
            like = dtensor.local(next(module.parameters(), torch.empty(0))) if buffer is None else buffer
            apply, undo = (partial(table.__setitem__, key, each) for each in (plan.transfer.new(saved, like), buffer))
            plan.changes.append(Change(f"{item}.{name}", apply, undo))
        elif buffer is not None:
            # A constant such as the least number of a type is not the same in another.
            is_cast = isinstance(saved, LazyTensor) and saved.dtype.name != dtype_name(buffer.dtype)
            recorded = (
                None
                if is_cast and not (is_blank or _looks_uninitialised(buffer))
                else details.get("buffers", {}).get(name)
            )
            is_suspect = name in was_meta or _is_suspect(buffer, recorded, is_blank)
            # For weights alone, a buffer that the constructor has computed otherwise may be meant so.
            is_unset = name in was_meta or is_blank or (is_suspect and _looks_uninitialised(buffer))
            if (plan.continues or is_unset) and not misfit(saved, buffer):
                plan.fill(f"{item}.{name}", saved, buffer)
            elif is_suspect:
                suspects.append(name)
    if suspects:
        plan.departures.append(
            f"The non-persistent buffers {listed(f'{item}.{name}' for name in suspects)} do not have the values of "
            "the saved model. If the model was built on the meta device, compute them again before loading."
        )


def _is_suspect(buffer: Tensor, recorded: object, is_blank: bool) -> bool:
    match recorded:
        case [list(shape), float(norm), int(infinite), bool(is_constant)] if shape == [*buffer.shape]:
            now = _fingerprint(buffer)
            is_same = now.infinite == infinite and math.isclose(now.norm, norm, rel_tol=_TOLERANCE)
            return not is_same and (is_constant or is_blank)
    return is_blank and _looks_uninitialised(buffer)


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
