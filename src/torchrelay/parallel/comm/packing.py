"""Lays tensors out in one flat buffer of bytes, and finds them there again."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from torchrelay._torch import private
from torchrelay._torch.tensors import aligned


class TensorSpan(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_cpu: bool


class PackedTensors(NamedTuple):
    """Describes packed tensors. It goes ahead of them, in a message."""

    spans: list[TensorSpan]
    # For each tensor: None if there is none, () if it is dense (one span), or its shape if it is sparse (two spans).
    forms: list[tuple[int, ...] | None]
    start: int
    stop: int
    inline: bytes | None = None  # The bytes themselves, where they are too few to deserve a transfer.

    @property
    def size(self) -> int:
        return self.stop - self.start


def plan(tensors: Sequence[Tensor | None], start: int = 0) -> tuple[PackedTensors, list[Tensor]]:
    """Where the tensors will lie from `start` on, and the dense tensor that belongs in each span."""
    dense: list[Tensor] = []
    forms: list[tuple[int, ...] | None] = []
    for tensor in tensors:
        if tensor is None:
            forms.append(None)
        elif tensor.is_sparse:
            dense += private.sparse_parts(tensor)
            forms.append(tuple(tensor.shape))
        else:
            dense.append(tensor)
            forms.append(())
    spans, offset = [], start
    for tensor in dense:
        spans.append(TensorSpan(offset, tensor.dtype, tuple(tensor.shape), dense_strides(tensor), tensor.is_cpu))
        offset += aligned(tensor.nbytes)
    return PackedTensors(spans, forms, start, offset), dense


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Strides without gaps or overlaps, in the tensor's own order, so that channels-last stays channels-last."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()


def view_at(flat: Tensor, span: TensorSpan) -> Tensor:
    return flat[span.offset :].view(span.dtype).as_strided(span.shape, span.strides)


def unpack(
    packed: PackedTensors, view: Callable[[TensorSpan], Tensor], device: torch.device, *, copy: bool
) -> list[Tensor | None]:
    """The packed's tensors, on the CPU if they came from there and otherwise on `device`."""
    views = list(map(view, packed.spans))
    if copy or device.type != "cpu":
        views = [v.to("cpu" if span.on_cpu else device, copy=copy) for v, span in zip(views, packed.spans, strict=True)]
    dense = iter(views)
    tensors: list[Tensor | None] = []
    for form in packed.forms:
        if form:
            indices, values = next(dense).clone(), next(dense).clone()
            tensors.append(torch.sparse_coo_tensor(indices, values, form, device=values.device, check_invariants=False))
        else:
            tensors.append(None if form is None else next(dense))
    return tensors


def regrouped(tensors: Sequence[Tensor | None], sizes: Sequence[int]) -> list[list[Tensor | None]]:
    """Lists of these sizes, from the tensors of all of them in a row."""
    remaining = iter(tensors)
    return [list(islice(remaining, size)) for size in sizes]
