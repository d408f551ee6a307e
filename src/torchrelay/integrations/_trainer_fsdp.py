"""Carries out the `fsdp` setting of transformers' `Trainer`, whose own code sees one device and no such setting."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from transformers.training_args import OptimizerNames

import torchrelay as tr
from torchrelay._torch import fsdp, trees
from torchrelay._torch.tensors import is_dtensor
from torchrelay.integrations._shared import changed, in_job
from torchrelay.parallel.torchrun.group import current_job

_REFUSED = {
    "fsdp_version": (1, "version=1. Use FSDP2, which is the default"),
    "cpu_ram_efficient_loading": (True, "cpu_ram_efficient_loading, which leaves some ranks without weights"),
    "state_dict_type": ("SHARDED_STATE_DICT", "SHARDED_STATE_DICT. Its checkpoints are those of one device"),
    "auto_wrap_policy": ("SIZE_BASED_WRAP", "SIZE_BASED_WRAP. Name the layers in transformer_layer_cls_to_wrap"),
}


def settings_of(args: Any) -> dict[str, Any] | None:
    """What transformers has made of `fsdp` and `fsdp_config`, or `None` if the setting is off."""
    if not args.fsdp:
        return None
    if not (settings := args.fsdp_plugin_args):
        raise tr.UsageError("torchrelay's Trainer takes FSDP only as TrainingArguments(fsdp=True), and not on XLA.")
    for name, (value, what) in _REFUSED.items():
        if settings.get(name) == value:
            raise tr.UsageError(f"torchrelay's Trainer cannot be used with this entry of fsdp_config: {what}.")
    return dict(settings)


def stock_arguments(args: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The values that the stock code is to see in `args`."""
    values: dict[str, Any] = {"fsdp": None, "fsdp_plugin_args": None, "place_model_on_device": False}
    if settings.get("activation_checkpointing"):
        args.activation_checkpointing = True  # `train` reads this before it comes to any code of ours.
    if args.device.type == "cpu" and args.optim == OptimizerNames.ADAMW_TORCH_FUSED:  # It rounds by a shard's length.
        values["optim"] = OptimizerNames.ADAMW_TORCH
    return values


def is_sharded(model: nn.Module) -> bool:
    return bool(fsdp.sharded_layers(model))


def shard(trainer: Any, settings: dict[str, Any], parallelized: list[nn.Module]) -> None:
    """Shard the trainer's model for good. A process without a launcher keeps it whole, and has the same bits."""
    model, device = trainer.model, trainer.args.device
    if parallelized != [model]:
        raise tr.UsageError(f"{type(trainer).__name__} calls parts of its model directly, so it cannot take fsdp=True.")
    if is_sharded(model):
        return
    if current_job() is None and not in_job():
        model.to(device)
        return
    if trainer.optimizer is not None:
        raise tr.UsageError(
            "With fsdp=True the optimizer must be made after the model has been sharded. Leave optimizers= out, and "
            "pass optimizer_cls_and_kwargs."
        )
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    blocks = _blocks(model, settings)
    tr.unparallelize(tr.parallelize(model))  # Every rank now has rank 0's weights, a new head's too.
    options: dict[str, Any] = {"mesh": init_device_mesh(device.type, (distributed.get_world_size(),))}
    if settings.get("cpu_offload"):
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    for block in reversed(blocks):
        fully_shard(block, reshard_after_forward=bool(settings["reshard_after_forward"]), **options)
    fully_shard(model, **options)


def _blocks(model: nn.Module, settings: dict[str, Any]) -> list[nn.Module]:
    if settings["auto_wrap_policy"] == "NO_WRAP":
        return []
    given = set(filter(None, settings.get("transformer_cls_names_to_wrap", "").split(",")))
    names = given or {name for layer in model.modules() for name in getattr(layer, "_no_split_modules", None) or ()}
    blocks = [layer for layer in model.modules() if type(layer).__name__ in names and layer is not model]
    if missing := sorted(given - {type(block).__name__ for block in blocks}):
        raise tr.UsageError(f"transformer_layer_cls_to_wrap names {missing[0]}, but the model has no such layer.")
    if not blocks:
        raise tr.UsageError("The model names no layers to shard. Give fsdp_config a transformer_layer_cls_to_wrap.")
    return blocks


def clip(accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
    """Stands in for `Accelerator.clip_grad_norm_`."""
    if norm_type != 2:
        raise tr.UsageError(f"With fsdp=True gradients are clipped by their 2-norm, and not norm_type={norm_type}.")
    accelerator.unscale_gradients()
    return tr.clip_grad_norm_(parameters, max_norm)


# Checkpoints are those of one device.


@contextmanager
def gathered_state(owner: Any, *, keeps: bool) -> Iterator[None]:
    """Within the block, `owner.state_dict()` is whole and in host memory on a rank that `keeps` it. All must enter."""
    wholes: dict[Any, Tensor | None] = {}

    def whole(value: Any) -> Any:
        if not is_dtensor(value):
            return value
        if id(value) not in wholes:  # Tied weights stay one tensor.
            moved: Any = value.detach().to(value.device_mesh.device_type)
            tensor = moved.full_tensor()
            wholes[id(value)] = tensor.cpu() if keeps else None
        return wholes[id(value)]

    given = owner.state_dict(keep_vars=True) if isinstance(owner, nn.Module) else owner.state_dict()
    template, tensors = trees.extract(given)
    state = template._replace(leaves=list(map(whole, template.leaves))).fill([tensor.detach() for tensor in tensors])
    with changed(owner, state_dict=lambda *_, **__: state.copy()):
        yield


def taking_whole_tensors(model: nn.Module) -> AbstractContextManager[Any]:
    """Within the block, a sharded model's `load_state_dict` takes this rank's shard of each tensor."""
    return model.register_load_state_dict_pre_hook(_shard_state) if is_sharded(model) else nullcontext()


def _shard_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, target in model.state_dict(prefix=prefix).items():
        if is_dtensor(target) and name in state and not is_dtensor(state[name]):
            layout = target.device_mesh, target.placements
            state[name] = torch.distributed.tensor.distribute_tensor(state[name], *layout, src_data_rank=None)


def load_optimizer(trainer: Any, checkpoint: str) -> None:
    """Each rank reads only its own shards, where the stock code would read the whole state."""
    if Path(checkpoint, "optimizer.pt").exists():
        tr.load(checkpoint, optimizer=trainer.optimizer.optimizer, scheduler=trainer.lr_scheduler)
