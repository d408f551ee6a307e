"""Fingerprints of tensors, by which replicas compare their state without sending it."""

from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor
from torch.utils.dlpack import from_dlpack

_COLUMNS = 1024


def digests(tensors: Iterable[Tensor]) -> list[int]:
    """Equal for equal bytes. A GPU's tensors are summed where they lie, and the host waits once for all of them."""
    values = [_digest(tensor) for tensor in tensors]
    pending = [value for value in values if isinstance(value, Tensor)]
    fetched = iter(torch.stack([value.to(pending[0].device) for value in pending]).tolist() if pending else ())
    return [next(fetched) if isinstance(value, Tensor) else value for value in values]


def _digest(tensor: Tensor) -> int | Tensor:
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.numel() == 0:
        return 0
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    if flat.is_cpu:
        # Through DLPack, because .numpy() would mark the storage as one that can never be moved or resized.
        return xxhash.xxh3_64_intdigest(from_dlpack(flat.view(torch.uint8)).numpy().data)
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    whole = len(words) // _COLUMNS * _COLUMNS
    table = words[:whole].view(-1, _COLUMNS)
    # Sums by row and by column, each with a weight of its own, so that moved values count as changed.
    sums = torch.cat([table.sum(0, dtype=words.dtype), table.sum(1, dtype=words.dtype), words[whole:]]).long()
    return (sums * (torch.arange(len(sums), device=flat.device) * 0x1E3779B97F4A7C16 + 1)).sum()
