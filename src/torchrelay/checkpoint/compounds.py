"""Tensors that are made of other tensors: sparse ones, quantised ones, and subclasses such as torchao's."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torchrelay._torch import private
from torchrelay._torch.tensors import dtype_name
from torchrelay.checkpoint import dtensor, objects

_COMPRESSED_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
_QUANTIZED = ("qint8", "quint8", "qint32")


def taken_apart(tensor: Any) -> tuple[str, dict[str, Any]] | None:
    """The form of a compound tensor, and the plain data that it is made of. Any other tensor gives None."""
    if dtensor.is_dtensor(tensor) or tensor.is_meta or tensor.is_nested:
        return None
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        outer = {"shape": [*tensor.shape], "strides": [*tensor.stride()]}
        return "subclass", {"class": objects.class_name(tensor), "tensors": inner, "context": context, **outer}
    if tensor.is_quantized and dtype_name(tensor.dtype) in _QUANTIZED:
        parts = {"dtype": tensor.dtype, "values": tensor.int_repr()}
        if tensor.qscheme() == torch.per_tensor_affine:
            return "quantized", parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
        scales = {"scale": tensor.q_per_channel_scales(), "zero_point": tensor.q_per_channel_zero_points()}
        return "quantized", parts | scales | {"axis": tensor.q_per_channel_axis()}
    if tensor.is_sparse:  # Coalescing it would change how later sums round.
        indices, values = private.sparse_parts(tensor.detach())
        parts = {"indices": [indices], "values": values, "coalesced": tensor.is_coalesced()}
    elif tensor.layout in _COMPRESSED_ROWS:
        parts = {"indices": [tensor.crow_indices(), tensor.col_indices()], "values": tensor.values()}
    elif tensor.layout in _COMPRESSED_COLUMNS:
        parts = {"indices": [tensor.ccol_indices(), tensor.row_indices()], "values": tensor.values()}
    else:
        return None
    return "sparse", {"layout": tensor.layout, "shape": [*tensor.shape], **parts}


def is_compound(tensor: Tensor) -> bool:
    is_subclass = hasattr(tensor, "__tensor_flatten__") and not dtensor.is_dtensor(tensor)
    return is_subclass or tensor.is_quantized or tensor.layout is not torch.strided


def put_together(form: str, parts: dict[str, Any], like: object, owner: object) -> Any:
    """The inverse of `taken_apart`. A subclass needs an `owner` of its package, or a live tensor `like` it."""
    if form == "subclass":
        if owner is None:
            return parts
        is_like = objects.class_name(like) == parts["class"]
        kind: Any = type(like) if is_like else objects.imported_class(parts["class"])
        if not (kind and issubclass(kind, Tensor) and (is_like or objects.is_kin(kind, owner))):
            raise LookupError(parts["class"])
        shape, strides = torch.Size(parts["shape"]), tuple(parts["strides"])
        return kind.__tensor_unflatten__(parts["tensors"], parts["context"], shape, strides)
    with warnings.catch_warnings(action="ignore"):  # that a layout is in beta, which whoever saved it knows
        if form == "quantized":
            tensor = private.quantized(parts["values"], parts["scale"], parts["zero_point"], parts.get("axis"))
        elif parts["layout"] is torch.sparse_coo:
            options = {"is_coalesced": parts["coalesced"], "check_invariants": True}
            tensor = torch.sparse_coo_tensor(parts["indices"][0], parts["values"], parts["shape"], **options)
        else:
            arguments = *parts["indices"], parts["values"], parts["shape"]
            tensor = torch.sparse_compressed_tensor(*arguments, layout=parts["layout"], check_invariants=True)
    return tensor


def assign(live: Tensor, value: Tensor) -> None:
    """Give a compound tensor other values, in place."""
    with torch.no_grad():
        if live.layout in (*_COMPRESSED_ROWS, *_COMPRESSED_COLUMNS):
            live.resize_as_sparse_(value)
        live.copy_(value)
