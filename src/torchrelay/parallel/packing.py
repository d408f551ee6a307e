"""Lays tensors out in one flat buffer of bytes, and finds them there again."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 64


class Spot(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_cpu: bool


class Parcel(NamedTuple):
    """Describes packed tensors. It goes ahead of them, in a message."""

    spots: list[Spot]
    # For each tensor: None if there is none, () if it is dense (one spot), or its shape if it is sparse (two spots).
    forms: list[tuple[int, ...] | None]
    start: int
    stop: int
    inline: bytes | None = None  # The bytes themselves, where they are too few to deserve a transfer.

    @property
    def size(self) -> int:
        return self.stop - self.start


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def plan(tensors: Sequence[Tensor | None], start: int = 0) -> tuple[Parcel, list[Tensor]]:
    """Where the tensors will lie from `start` on, and the dense tensor that belongs in each spot."""
    dense: list[Tensor] = []
    forms: list[tuple[int, ...] | None] = []
    for tensor in tensors:
        if tensor is None:
            forms.append(None)
        elif tensor.is_sparse:
            dense += [tensor._indices(), tensor._values()]
            forms.append(tuple(tensor.shape))
        else:
            dense.append(tensor)
            forms.append(())
    spots, offset = [], start
    for tensor in dense:
        spots.append(Spot(offset, tensor.dtype, tuple(tensor.shape), dense_strides(tensor), tensor.is_cpu))
        offset += aligned(tensor.nbytes)
    return Parcel(spots, forms, start, offset), dense


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Strides without gaps or overlaps, in the tensor's own order, so that channels-last stays channels-last."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()


def view_at(flat: Tensor, spot: Spot) -> Tensor:
    return flat[spot.offset :].view(spot.dtype).as_strided(spot.shape, spot.strides)


def unpack(parcel: Parcel, view: Callable[[Spot], Tensor], device: torch.device, *, copy: bool) -> list[Tensor | None]:
    """The parcel's tensors, on the CPU if they came from there and otherwise on `device`."""
    dense = iter([view(spot).to("cpu" if spot.on_cpu else device, copy=copy) for spot in parcel.spots])
    tensors: list[Tensor | None] = []
    for form in parcel.forms:
        if form:
            indices, values = next(dense).clone(), next(dense).clone()
            tensors.append(torch.sparse_coo_tensor(indices, values, form, device=values.device, check_invariants=False))
        else:
            tensors.append(None if form is None else next(dense))
    return tensors
