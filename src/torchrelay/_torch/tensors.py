"""What kind of tensor this is, which others it is tied to, and a digest of its values."""

import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
import xxhash
from torch import Tensor

from torchrelay import _os
from torchrelay._torch.devices import Readback, widest_float

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

ALIGNMENT = 64  # bytes, as torch's allocator has it
SKETCH_SIZE, _SKETCH_ROWS = 251, 4096
_DIGEST_COLUMNS, _DIGEST_ROWS = 8192, 2048  # of words that a device multiplies at a time


class Opaque(NamedTuple):
    """Why a tensor's values are not simply in its memory."""

    kind: str
    remedy: str


def why_opaque(tensor: Tensor, *, sparse_ok: bool = False) -> Opaque | None:
    """`None` if a storage, a shape and strides describe the tensor. With `sparse_ok`, COO tensors pass too."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return Opaque(f"a {type(tensor).__name__}", "Use plain tensors")
    if torch.nn.parameter.is_lazy(tensor):
        return Opaque("a lazy tensor, which has no shape yet", "Run the module's forward once first")
    if tensor.is_meta:
        return Opaque("a tensor on the meta device, which has no values", "Give it memory with to_empty(device=...)")
    if sparse_ok and tensor.layout is torch.sparse_coo:
        return None
    if tensor.is_nested or tensor.layout is not torch.strided:
        return Opaque("a sparse or nested tensor", "Keep it in dense tensors, or in a buffer with persistent=False")
    if tensor.is_quantized:
        return Opaque("a quantised tensor", "Use the model as it was before quantising")
    if _outruns_its_storage(tensor):
        return Opaque("a tensor whose storage has been freed", "Bring its values back first, if they are offloaded")
    return None


def is_plain(value: object) -> bool:
    """Whether `value` is a dense or COO tensor that its numbers describe fully, unlike a DTensor or a quantised one."""
    return isinstance(value, Tensor) and why_opaque(value, sparse_ok=True) is None


def is_dense(value: object) -> bool:
    """Whether `value` is a tensor whose storage holds its very values, with no pending conjugation or negation."""
    return isinstance(value, Tensor) and why_opaque(value) is None and not (value.is_conj() or value.is_neg())


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Without importing the class, which takes seconds."""
    if type(value) is Tensor or type(value) is torch.nn.Parameter:
        return False
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    """The plain tensor that this rank holds."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def is_first_replica(tensor: "DTensor") -> bool:
    """Whether this rank is the first in the mesh of those that hold its box."""
    coordinate = tensor.device_mesh.get_coordinate()
    return coordinate is not None and not any(
        index for index, placement in zip(coordinate, tensor.placements, strict=True) if placement.is_replicate()
    )


def _outruns_its_storage(tensor: Tensor) -> bool:
    if not (count := tensor.numel()):
        return False
    if not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    try:
        return (tensor.storage_offset() + count) * tensor.itemsize > tensor.untyped_storage().nbytes()
    except NotImplementedError:  # The tensors inside a `torch.func` transform show no storage.
        return False


def tie_identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors, for as long as both are alive."""
    if why_opaque(tensor) or not tensor.numel():
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def bytes_of(tensor: Tensor) -> memoryview:
    """A contiguous CPU tensor's memory, which the caller keeps alive. `numpy()` would forbid resizing it ever after."""
    return _os.memory_at(tensor.data_ptr(), tensor.nbytes)


def relative_distances(found: Tensor, expected: Tensor, floor: float = 0.0) -> list[float]:
    """For each row: the norm of the difference over that of `expected`, or over `floor`. Equal NaNs agree."""
    same = (found == expected) | (found.isnan() & expected.isnan())
    distances = (widened(found) - widened(expected)).masked_fill(same, 0).norm(dim=1).nan_to_num(torch.inf, torch.inf)
    norms = widened(expected).abs().nan_to_num(0, 0, 0).norm(dim=1)
    return Readback(distances / norms.clamp(min=max(floor, torch.finfo(norms.dtype).tiny))).get().tolist()


def finite_norm(tensor: Tensor) -> float:
    return widened(tensor.detach().to_dense()).abs().nan_to_num(0, 0, 0).norm().item()


def sketch(tensor: Tensor) -> Tensor:
    """A linear map of all of a tensor's values to `SKETCH_SIZE` numbers, which keeps relative distances roughly.

    Values that are not finite, or are as large as a mask's, count as zero.
    """
    tensor = tensor.detach().to_dense()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    total = torch.zeros(SKETCH_SIZE, dtype=widest_float(flat.device), device=flat.device)
    dtype = torch.float32 if flat.is_floating_point() and flat.dtype != torch.float64 else total.dtype
    for block in flat.split(SKETCH_SIZE * _SKETCH_ROWS):
        table = torch.nn.functional.pad(block.to(dtype), (0, -len(block) % SKETCH_SIZE)).view(-1, SKETCH_SIZE)
        signs = irregular(len(table), flat.device).sign()[:, None]
        total = table.where(table.abs() < 1e30, 0).mul_(signs).sum(0) - total
    return total


def irregular(count: int, device: torch.device) -> Tensor:
    """Numbers between -1 and 1 that look random, made without drawing any."""
    period = _irregular_period(device)
    return period[:count] if count <= len(period) else period.repeat(-(-count // len(period)))[:count]


@functools.cache
def _irregular_period(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Its length is a prime, so that no two rows are likely to get the same values.
        return torch.tensor([math.sin(step**2) for step in range(1, 4100)], dtype=torch.float32, device=device)


def widened(tensor: Tensor) -> Tensor:
    dtype = widest_float(tensor.device)
    return tensor.to(dtype.to_complex() if tensor.is_complex() else dtype)


def digests(tensors: Iterable[Tensor]) -> list[int]:
    """Equal for equal bytes. A GPU's tensors are hashed where they lie, and the host waits once for all of them."""
    return start_digests(tensors)()


def start_digests(tensors: Iterable[Tensor]) -> Callable[[], list[int]]:
    """`digests` of the values as they are now. The host waits for a GPU only when the result is called."""
    found = [_digest(tensor) for tensor in tensors]
    if not (parts := [part for each in found if isinstance(each, list) for part in each]):
        return lambda: found  # type: ignore[return-value]
    readback = Readback(torch.cat([part.to(parts[0].device) for part in parts]))
    sizes = [sum(map(len, each)) if isinstance(each, list) else 0 for each in found]
    found = [0 if size else each for each, size in zip(found, sizes, strict=True)]

    def finish() -> list[Any]:
        pairs = zip(found, readback.get().split(sizes), strict=True)
        return [xxhash.xxh3_64_intdigest(bytes_of(sums)) if len(sums) else each for each, sums in pairs]

    return finish


def _digest(tensor: Tensor) -> int | list[Tensor]:
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.numel() == 0:
        return 0
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return xxhash.xxh3_64_intdigest(bytes_of(flat)) if flat.is_cpu else device_digest(flat)


def device_digest(flat: Tensor) -> list[Tensor]:
    """A multilinear hash of each row of 32-bit words: their sum, each times a random 64-bit weight for its column.

    The words are narrower than the sum, so that changes to their sign bits cannot cancel.
    """
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    if words.nbytes % 4 == 0 and words.storage_offset() * words.itemsize % 4 == 0:
        words = words.view(torch.int32)
    whole, weights = len(words) // _DIGEST_COLUMNS * _DIGEST_COLUMNS, _digest_weights(flat.device)
    blocks = [*words[:whole].view(-1, _DIGEST_COLUMNS).split(_DIGEST_ROWS), words[None, whole:]]
    return [(block * weights[: block.shape[1]]).sum(1) for block in blocks if block.numel()]


@functools.cache
def _digest_weights(device: torch.device) -> Tensor:
    odd = [(xxhash.xxh3_64_intdigest(b"", index) | 1) - 2**63 for index in range(_DIGEST_COLUMNS)]
    return torch.tensor(odd, dtype=torch.int64, device=device)
