"""What several families of layers share."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor, nn


@dataclass(eq=False, repr=False)
class Layer(nn.Module):
    """A module whose settings are its dataclass fields."""

    def __post_init__(self) -> None:
        super().__init__()

    def extra_repr(self) -> str:
        settings = [(field, getattr(self, field.name)) for field in fields(self)]
        return ", ".join(f"{field.name}={value!r}" for field, value in settings if value != field.default)


def as_table(inputs: Any) -> Any:
    if isinstance(inputs, Tensor):  # its rows would pass for the elements
        raise TypeError("This layer takes a list of tensors, and got one tensor. Pass [first, second].")
    return inputs


def batch_dim(x: Tensor, dim: int, sample_rank: int | None) -> int:
    """`dim` of one sample as a dimension of `x`, which is a batch if it has one dimension more than a sample."""
    return dim + 1 if dim >= 0 and x.dim() - 1 == sample_rank else dim


def channel_dim(x: Tensor) -> int:
    """Torch7 takes a vector or an image for one sample, and anything else for a batch."""
    return 0 if x.dim() in (1, 3) else 1


def first_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else first_tensor(value[0])


def hooked(layer: nn.Module, before: Sequence[Any] = (), after: Sequence[Any] = ()) -> nn.Module:
    for hook in before:
        layer.register_forward_pre_hook(hook)
    for hook in after:
        layer.register_forward_hook(hook)
    return layer
