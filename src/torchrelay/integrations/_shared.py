"""What the integrations have in common."""

from collections.abc import Sequence
from typing import Any

from torch import device, distributed, nn

import torchrelay as tr

Devices = int | str | Sequence[int | str | device]


def in_job() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def generator_states() -> dict[str, Any]:
    """A state for `RandomState`, without the NumPy array that `torch.load` would refuse."""
    states = tr.RandomState().state_dict()
    numpy = states["numpy"]["state"]
    numpy.update({name: value.tolist() for name, value in numpy.items() if hasattr(value, "tolist")})
    return states


def chosen(module: nn.Module, names: str | Sequence[str] | None) -> list[nn.Module]:
    """The descendants that a `modules` argument names, or without any the module itself."""
    found = []
    for name in [names] if isinstance(names, str) else names or [""]:
        try:
            found.append(module.get_submodule(name))
        except AttributeError:
            children = ", ".join(child for child, _ in module.named_children())
            message = f"modules names {name!r}, but {type(module).__name__}'s children are {children}."
            raise tr.UsageError(message) from None
    return found
