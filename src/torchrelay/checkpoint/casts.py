"""Whether saved values survive the type of the tensor that they go into."""

import torch
from torch import Tensor

from torchrelay._torch.tensors import dtype_name, widened


def may_lose(source: torch.dtype, target: torch.dtype) -> bool:
    if source == target:
        return False
    return not (source.is_floating_point and target.is_floating_point and target.itemsize > source.itemsize)


def loss(values: Tensor, dtype: torch.dtype, *, exact: bool) -> str | None:
    """What a cast would do to `values`, in words, if it harms them. Rounding counts only if they must be `exact`."""
    if not may_lose(values.dtype, dtype) or not values.numel():
        return None
    cast = f"from {dtype_name(values.dtype)} to {dtype_name(dtype)}"
    if not (values.is_floating_point() or values.is_complex()):
        # Either comparison alone would miss some: float64 rounds large integers, and a wrap can be undone.
        result = values.to(dtype)
        survives = torch.equal(widened(result), widened(values).to(widened(result).dtype))
        return None if survives and torch.equal(result.to(values.dtype), values) else f"changed {cast}"
    wide = values if values.itemsize >= 4 else values.float()
    peak = wide.abs().nan_to_num_(0, 0).max()
    if peak > torch.finfo(dtype).max:
        return f"overflows {cast}"
    if peak and not widened(peak.to(dtype)):
        return f"underflows to zero {cast}"
    if exact and (widened(wide.to(dtype)) != wide).logical_and_(wide == wide).any():
        return f"rounded {cast}"
    return None
