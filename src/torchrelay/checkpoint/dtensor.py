"""DTensors, each seen as a plain tensor that holds one box of a larger one. A plain tensor is its own box."""

import math
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from torchrelay._torch import fsdp, private, tensors
from torchrelay._torch.optimizers import is_optimizer, parameters_of
from torchrelay._torch.tensors import Opaque
from torchrelay._torch.tensors import is_dtensor as is_dtensor
from torchrelay._torch.tensors import is_first_replica as is_first_replica
from torchrelay._torch.tensors import local as local
from torchrelay.formats.core.tensor import Shape
from torchrelay.formats.native.values import DEPTH

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Box(NamedTuple):
    corner: Shape  # the index of its first element in the whole tensor
    shape: Shape


def any_among(values: Iterable[object], depth: int = 0) -> bool:
    """Whether there is a DTensor in some modules, optimizers, tensors and containers."""
    if "torch.distributed.tensor" not in sys.modules or depth > DEPTH:
        return False
    return any(
        is_dtensor(value) if isinstance(value, Tensor) else any_among(_contents(value), depth + 1) for value in values
    )


def _contents(value: object) -> Iterable[object]:
    if isinstance(value, nn.Module):
        reshard(value)
        return [*value.parameters(), *value.buffers()]
    if is_optimizer(value):
        return parameters_of(value)
    inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return (each for each in inside if isinstance(each, Tensor | Mapping))


def box_of(tensor: Tensor) -> Box:
    """Which part of the whole `local` is."""
    corner, shape = [0] * tensor.ndim, list(tensor.shape)
    if not is_dtensor(tensor):
        return Box(tuple(corner), tuple(shape))
    if (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return Box(tuple(corner), (0,) * tensor.ndim or (0,))
    cuts = [(axis, each) for axis, each in enumerate(tensor.placements) if hasattr(each, "dim")]
    # FSDP2 marks a cut as strided if tensor parallelism has cut that dimension first. Each cut is `torch.chunk`'s.
    for axis, placement in sorted(cuts, key=lambda cut: getattr(cut[1], "split_factor", 1)):
        size = shape[placement.dim]
        step = -(-size // tensor.device_mesh.size(axis))
        first = min(coordinate[axis] * step, size)
        corner[placement.dim] += first
        shape[placement.dim] = min(step, size - first)
    return Box(tuple(corner), tuple(shape))


def first_rank(tensor: "DTensor") -> int:
    """Tells apart the meshes of several groups of ranks that each hold a whole copy."""
    return int(tensor.device_mesh.mesh.min())


def why_opaque(tensor: Tensor) -> Opaque | None:
    """Why this rank's values are not simply in its memory, as one box."""
    if problem := tensors.why_opaque(local(tensor)):
        return problem
    if is_dtensor(tensor) and not _is_box(tensor):
        return Opaque(
            f"a DTensor with placements {tensor.placements} whose local part is not one box of the whole",
            "Redistribute it to Shard and Replicate placements",
        )
    return None


def _is_box(tensor: "DTensor") -> bool:
    placements, mesh = tensor.placements, tensor.device_mesh
    for axis, placement in enumerate(placements):
        dim = getattr(placement, "dim", None)
        later = [other for other in range(axis + 1, mesh.ndim) if getattr(placements[other], "dim", None) == dim]
        if placement.is_partial() or getattr(placement, "split_factor", 1) not in (1, math.prod(map(mesh.size, later))):
            return False
    shape, held = box_of(tensor).shape, local(tensor)
    return shape == held.shape or math.prod(shape) == held.numel() == 0


def tie_identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors. For DTensors every rank finds the same ties, even where its shard is empty."""
    if not is_dtensor(tensor) or tensors.why_opaque(held := local(tensor)):
        return tensors.tie_identity(tensor)
    place = private.storage_id(held.untyped_storage()), held.storage_offset(), held.stride()
    return place, tensor.dtype, tensor.shape, placement_of(tensor)


def placement_of(tensor: Tensor | None) -> Hashable:
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def replicated(plain: Tensor, like: "DTensor") -> Tensor:
    """A DTensor on `like`'s mesh that shares `plain`'s memory."""
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(plain, like.device_mesh, [Replicate()] * like.device_mesh.ndim, run_check=False)


def reshard(module: nn.Module) -> None:
    """Have FSDP2 put the shards back. After a forward with no backward, some modules hold gathered copies."""
    for layer in fsdp.sharded_layers(module):
        layer.reshard()


def materialize(module: nn.Module) -> None:
    """Give memory to the meta tensors of a sharded module, on its mesh's kind of device."""
    meta = next((each for each in module.parameters() if is_dtensor(each) and each.is_meta), None)
    if meta is not None:
        device = meta.device_mesh.device_type
        # Not to_empty, which would also wipe the buffers that do have values.
        private.apply_to_tensors(
            module, lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor
        )
