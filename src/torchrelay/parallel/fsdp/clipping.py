"""Clips gradients by a norm whose bits do not depend on how they are sharded.

Each square is rounded to an integer, in a unit that the largest of all sets. Integers give one sum in any order.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchrelay._errors import UsageError
from torchrelay._torch import private
from torchrelay._torch.devices import widest_float
from torchrelay._torch.tensors import is_dtensor, is_first_replica, local
from torchrelay.parallel.torchrun.collectives import unguarded

dist: Any = torch.distributed
_UNITS = 2**26  # in the largest value, so that `_ROW` squares fit an int64
_ROW = 1024
_CPU_BLOCK, _GPU_BLOCK = 1 << 18, 1 << 22  # the most values at a time
_HALF = 31  # The sums of rows are added in two halves of their bits, which cannot overflow.


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients down to a total 2-norm of `max_norm`, as `torch.nn.utils.clip_grad_norm_` does.

    The norm has the same bits whether FSDP2 has sharded the gradients or not, and on any number of ranks or threads.
    If some are sharded, every rank must make the call.

    Returns:
        The norm before clipping, as a plain tensor.

    Example:
        model = torch.nn.Linear(8, 2)
        model(torch.randn(4, 8)).sum().backward()
        norm = tr.clip_grad_norm_(model.parameters(), 1.0)
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not (gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]):
        return torch.tensor(0.0)
    norm = _norm(gradients)
    factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
    for gradient in map(local, gradients):
        gradient.mul_(factor.to(gradient.device))
    return norm


def _norm(gradients: list[Tensor]) -> Tensor:
    sharded = [gradient for gradient in gradients if is_dtensor(gradient)]
    for each in sharded:
        if each.device_mesh.size() != dist.get_world_size() or any(p.is_partial() for p in each.placements):
            raise UsageError(
                "clip_grad_norm_ needs every DTensor to be sharded or replicated over all ranks, and one gradient has "
                f"the placements {each.placements} on {each.device_mesh}. Use torch.nn.utils.clip_grad_norm_."
            )
    device = torch.device(sharded[0].device_mesh.device_type) if sharded else gradients[0].device
    dtype = torch.float64 if any(g.dtype.to_real() == torch.float64 for g in gradients) else torch.float32
    counts_plain = not sharded or dist.get_rank() == 0
    own = [_values(g) for g in gradients if (is_first_replica(g) if is_dtensor(g) else counts_plain)]

    def of_all_ranks(tensor: Tensor) -> Tensor:
        if not sharded:
            return tensor[None]
        stack = tensor.new_empty(dist.get_world_size(), *tensor.shape)
        with unguarded():
            private.all_gather_into(dist.group.WORLD, stack.view(-1), tensor.view(-1))
        return stack

    largest = torch.zeros((), dtype=dtype, device=device)
    for block in _blocks(own, dtype, device):
        largest = torch.maximum(largest, block.abs_().amax())
    largest = of_all_ranks(largest).amax()
    unit = (largest / _UNITS).clamp(min=torch.finfo(dtype).tiny)
    halves = torch.zeros(2, dtype=torch.int64, device=device)
    for block in _blocks(own, dtype, device):
        rows = block.div_(unit).square_().long().view(-1, _ROW).sum(1)
        halves += torch.stack([rows >> _HALF, rows & (2**_HALF - 1)]).sum(1)
    high, low = of_all_ranks(halves).sum(0)
    high, low = high + (low >> _HALF), low & (2**_HALF - 1)  # Only now do they not depend on the rows.
    total = high.to(widest_float(device)) * 2**_HALF + low
    return (total.sqrt() * unit).to(dtype).where(largest.isfinite(), largest)


def _values(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else local(gradient)
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _blocks(tensors: list[Tensor], dtype: torch.dtype, device: torch.device) -> Iterator[Tensor]:
    """Copies of all values, filled up with zeros to whole rows. Small tensors share a block."""
    limit = min(_CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK, max(1 << 16, sum(map(torch.numel, tensors)) // 8))
    parts, size = list[Tensor](), 0

    def joined() -> Tensor:
        return torch.cat([*parts, torch.zeros(_ROW - size % _ROW, dtype=dtype, device=device)])

    for part in (part for tensor in tensors for part in tensor.reshape(-1).split(limit)):
        parts.append(part.to(device))
        if (size := size + len(part)) >= limit:
            yield joined()
            parts, size = [], 0
    if size:
        yield joined()
