"""The layouts that the engine cannot train, each refused by name."""

import inspect
import sys

import torch
from torch import Tensor, nn

from torchrelay._errors import MismatchError, UsageError
from torchrelay._job import rank_and_size
from torchrelay._torch import fsdp
from torchrelay._torch.tensors import is_dtensor, local

_PIPELINES = "torch.distributed.pipelining"
_WITHOUT = "Train it without parallelize."
WHOLE_BATCH = (
    "Under FSDP2 no layer can be given the whole batch. Return each sample's outputs and compute what mixes them "
    "outside the module, or sum over the batch with torchrelay.all_sum."
)


def other_layouts(module: nn.Module, units: list[fsdp.Unit]) -> None:
    """Every DTensor must be a weight that FSDP2 alone has sharded, over all ranks."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    for unit in units:
        unit.free()
    weights = {id(weight.sharded): weight for unit in units for weight in unit.weights}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not is_dtensor(tensor):
            continue
        if (weight := weights.get(id(tensor))) is None or weight.was_dtensor:
            raise UsageError(
                f"{name!r} is a DTensor that no fully_shard inside this module has made. If an outer module's has, "
                f"parallelize that one. Otherwise this is tensor parallelism, which is not supported. {_WITHOUT}"
            )
        if (size := tensor.device_mesh.size()) != rank_and_size()[1]:
            raise UsageError(
                f"{name!r} is sharded on a mesh of {size} of the job's {rank_and_size()[1]} ranks, as under pipeline "
                f"or tensor parallelism, which are not supported. {_WITHOUT}"
            )
        if (kind := type(local(tensor))) is not Tensor:
            raise UsageError(f"{name!r} is a sharded {kind.__name__}, and only plain tensors are supported. {_WITHOUT}")
    if any(len(fsdp.hook_places(layer)) != 2 for unit in units for layer in unit.modules):
        raise UsageError("A sharded part of this module is parallelized already. Call unparallelize on it first.")


def later_sharding(module: nn.Module, units: list[fsdp.Unit]) -> None:
    known = {id(layer) for unit in units for layer in unit.modules}
    if any(id(layer) not in known for layer in fsdp.sharded_layers(module)):
        raise UsageError("fully_shard was called on a module that was parallelized already. Call parallelize last.")


def pipeline_stage() -> None:
    """A stage is an ordinary module, so only its caller shows what it is."""
    frame = inspect.currentframe() if _PIPELINES in sys.modules else None
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_PIPELINES):
            raise UsageError(f"This module is a stage of pipeline parallelism, which is not supported. {_WITHOUT}")
        frame = frame.f_back


def missing_weights(module: nn.Module) -> None:
    if name := next((name for name, weight in module.named_parameters() if weight.is_meta), None):
        raise UsageError(f"{name!r} is still on the meta device. Fill the model first, as torchrelay.load does.")


def whole_batch(module: nn.Module, reason: Exception | None) -> MismatchError:
    return MismatchError(f"This call of {type(module).__name__} cannot be cut into shards. {reason} {WHOLE_BATCH}")


def second_derivative() -> None:
    """During a backward pass."""
    if torch.is_grad_enabled():
        raise UsageError(
            "create_graph=True does not work under FSDP2, which frees each layer's weights after its backward pass. "
            "Parallelize the module unsharded."
        )
