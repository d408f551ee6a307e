"""Moving a tensor's values to another order in memory."""

import torch

CHANNELS_LAST_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last_strides(weight: torch.Tensor) -> tuple[int, ...]:
    return torch.empty(weight.shape, device="meta", memory_format=CHANNELS_LAST_BY_RANK[weight.dim()]).stride()


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    with torch.inference_mode(tensor.is_inference()):
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())


def is_in_shared_memory(tensor: torch.Tensor) -> bool:
    """After `share_memory()`, other processes would not follow a tensor to new memory."""
    return tensor.is_cpu and tensor.is_shared()
