"""Live tensors as raw memory, a block at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchrelay._torch.tensors import bytes_of
from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.tensor import Shape, blocks

_CPU_BLOCK_BYTES = 1 << 20  # stays in the processor's cache from one use to the next
_DEVICE_BLOCK_BYTES = 16 << 20  # a transfer costs a round trip, so there are fewer


class Block(NamedTuple):
    corner: Shape
    view: Tensor  # of the live tensor
    scratch: Tensor  # flat CPU memory of the same shape, which the next block reuses


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def is_flat(tensor: Tensor) -> bool:
    """Whether `bytes_of` may be used."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def chunks(tensor: Tensor) -> Iterator[memoryview]:
    """A copy of the bytes in row-major order, in one buffer that each step overwrites.

    Even flat tensors are copied. Another thread or process may be updating them, and a checksum must be that of the
    bytes written.
    """
    if not is_flat(tensor):
        for block in staged(tensor, tensor.dtype):
            yield bytes_of(block.scratch.copy_(block.view))
        return
    data = bytes_of(tensor)
    scratch = memoryview(bytearray(min(len(data), _CPU_BLOCK_BYTES)))
    for start in range(0, len(data), _CPU_BLOCK_BYTES):
        chunk = scratch[: len(data) - start]
        chunk[:] = data[start : start + _CPU_BLOCK_BYTES]
        yield chunk


def staged(tensor: Tensor, dtype: torch.dtype) -> Iterator[Block]:
    """Cut `tensor` up in row-major order, with scratch memory of type `dtype`."""
    if not tensor.numel():
        return
    limit = (_CPU_BLOCK_BYTES if tensor.is_cpu else _DEVICE_BLOCK_BYTES) // dtype.itemsize
    scratch = torch.empty(min(limit, tensor.numel()), dtype=dtype, device="cpu")
    for corner, shape in blocks(tuple(tensor.shape), limit):
        view = tensor[tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))]
        yield Block(corner, view, scratch[: view.numel()].view(shape))
