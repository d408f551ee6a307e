"""Live tensors as raw memory."""

import ctypes
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from torchrelay.formats.core.dtypes import DType
from torchrelay.formats.core.tensor import Shape, blocks

_CPU_BLOCK_BYTES = 1 << 20  # stays in the processor's cache from one use to the next
_DEVICE_BLOCK_BYTES = 16 << 20  # a transfer costs a round trip, so there are fewer


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors, for as long as both are alive."""
    if torch.nn.parameter.is_lazy(tensor) or why_opaque(tensor) or not tensor.numel():
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view


def why_opaque(tensor: Tensor) -> tuple[str, str] | None:
    """What a tensor is and what to do about it, if its values are not simply in its memory."""
    if tensor.is_meta:
        return "a tensor on the meta device, which has no values", "Give it memory first, with to_empty(device=...)"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "a sparse or nested tensor", "Keep it in dense tensors, or in a buffer with persistent=False"
    if tensor.is_quantized:
        return "a quantised tensor", "Use the model as it was before quantising"
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}", "Use plain tensors; torch.distributed.checkpoint stores sharded ones"
    return None


def is_flat(tensor: Tensor) -> bool:
    """Whether `bytes_of` may be used."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def bytes_of(tensor: Tensor) -> memoryview:
    """A flat tensor's memory, which the caller keeps alive. `numpy()` would forbid resizing it ever after."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def copied(tensor: Tensor) -> Iterator[memoryview]:
    """A flat tensor's bytes, in one buffer that each step overwrites."""
    data = bytes_of(tensor)
    scratch = memoryview(bytearray(min(len(data), _CPU_BLOCK_BYTES)))
    for start in range(0, len(data), _CPU_BLOCK_BYTES):
        chunk = scratch[: len(data) - start]
        chunk[:] = data[start : start + _CPU_BLOCK_BYTES]
        yield chunk


def staged(tensor: Tensor, dtype: torch.dtype) -> Iterator[tuple[Shape, Tensor, Tensor]]:
    """Cut `tensor` up in row-major order: each part's corner, a view of it, and flat scratch memory of its shape."""
    if not tensor.numel():
        return
    limit = (_CPU_BLOCK_BYTES if tensor.is_cpu else _DEVICE_BLOCK_BYTES) // dtype.itemsize
    scratch = torch.empty(min(limit, tensor.numel()), dtype=dtype, device="cpu")
    for corner, shape in blocks(tuple(tensor.shape), limit):
        part = tensor[tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))]
        yield corner, part, scratch[: part.numel()].view(shape)
