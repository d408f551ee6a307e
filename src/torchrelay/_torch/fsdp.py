"""The private names of FSDP2. tests/torch_/test_fsdp.py holds them to their contracts."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._torch import private


class Weight:
    """A parameter that FSDP2 manages."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.dim: int = inner.fsdp_placement.dim  # that is sharded
        self.local_shape: torch.Size = inner.sharded_size
        self.was_dtensor: bool = inner.is_dtensor  # before `fully_shard`, as under tensor parallelism

    @property
    def sharded(self) -> Any:
        """The DTensor that the optimizer steps."""
        return self._inner.sharded_param

    @property
    def gathered(self) -> Tensor:
        """What `forward` sees. It is one leaf from the first gather on, and has memory only while it is gathered."""
        return self._inner.unsharded_param

    def as_sharded(self, local: Tensor) -> Tensor:
        """A DTensor that is laid out as the parameter is."""
        return self._inner.to_sharded_dtensor(local)


class Unit:
    """What one call of `fully_shard` manages. Its weights are gathered together."""

    def __init__(self, state: Any) -> None:
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        self._state, self._groups = state, list(filter(None, groups))
        self.modules: tuple[nn.Module, ...] = state._modules
        self.device: torch.device = state._device
        self.policy = state._mp_policy
        self.weights = [Weight(inner) for group in self._groups for inner in group.fsdp_params]

    def initialize(self) -> None:
        """Do what FSDP2 leaves until the first forward pass. The outer units must come first."""
        self._state._lazy_init()

    @property
    def reshards_after_forward(self) -> bool:
        return any(group.post_forward_mesh_info is not None for group in self._groups)

    def gather(self) -> None:
        """Run the all-gather, even if the weights are here already, and put them in the layers."""
        self.free()
        for group in self._groups:
            # In this state FSDP2 gathers on a stream of its own, and keeps no buffer afterwards.
            with group.use_training_state(type(group._training_state).PRE_BACKWARD):
                setting, group.unshard_in_backward = group.unshard_in_backward, True
                try:
                    group.unshard()
                finally:
                    group.unshard_in_backward = setting
                group.wait_for_unshard()

    def free(self) -> None:
        """Put the shards back in the layers."""
        for group in self._groups:
            group._to_sharded()


def units_in(module: nn.Module) -> list[Unit]:
    """Outer ones come before those inside them."""
    states = (layer._get_fsdp_state() for layer in sharded_layers(module))
    return [Unit(state) for state in {id(state): state for state in states}.values()]


def sharded_layers(module: nn.Module) -> list[Any]:
    """Those that `fully_shard` was called on. This does not import it, which takes seconds."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [layer for layer in module.modules() if isinstance(layer, kind)] if kind else []


def follow_current_stream(units: Iterable[Unit]) -> None:
    """Have later gathers wait for what has been queued so far, such as the optimizer's step."""
    for context in {id(unit._state._comm_ctx): unit._state._comm_ctx for unit in units}.values():
        for stream in (context.all_gather_copy_in_stream, context.all_gather_stream):
            stream.wait_stream(context.device_handle.current_stream())


def hook_places(layer: nn.Module) -> list[tuple[private.HookTable, Any]]:
    """The table and the key of FSDP2's hook before the layer's `forward`, and of the one after it."""
    tables = private.forward_pre_hooks(layer), private.forward_hooks(layer)
    return [(table, key) for table in tables for key, hook in table.items() if private.is_fsdp_hook(hook)]


def always_called(layer: nn.Module) -> dict[Any, bool]:
    """Has the keys of the layer's forward hooks that also run after an exception."""
    return layer._forward_hooks_always_called


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Look into the containers that FSDP2's own casts look into."""
    return sys.modules["torch.distributed.utils"]._apply_to_tensors(function, value)


def rows_of_chunks(tensors: list[Tensor], out: Tensor) -> None:
    """Fill row `i` of `out` with chunk `i` of each tensor's first dimension, padded to the size of its first chunk."""
    torch._chunk_cat(tensors, 0, len(out), out=out)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def number_of(node: Any) -> int:
    """What `private.node_count` was when the node was made."""
    return node._sequence_nr()


def backward_id() -> int:
    """Tells apart the backward passes of this process, reentrant ones too."""
    return torch._C._current_graph_task_id()
