"""What the integrations have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import device, distributed, nn

import torchrelay as tr
from torchrelay.parallel.torchrun.group import current_job

Devices = int | str | Sequence[int | str | device]
_ABSENT = object()


def in_job() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def on_any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether some rank has it set. Every rank must ask."""
    if (job := current_job()) is None:
        return list(flags)
    with job.linked(device("cpu")) as link:
        return list(map(any, zip(*link.share("the end of a step", flags), strict=True)))


def generator_states() -> dict[str, Any]:
    """A state for `RandomState` that `torch.load` takes."""
    return plain(tr.RandomState().state_dict())


def plain(states: Any) -> Any:
    """Generators' states, with lists for the NumPy arrays that `torch.load` would refuse."""
    if isinstance(states, dict):
        return {name: plain(value) for name, value in states.items()}
    return states.tolist() if isinstance(states, np.ndarray) else states


@contextmanager
def changed(owner: object, **values: object) -> Iterator[None]:
    """Give an object other attributes within the block."""
    attributes = vars(owner)
    before = {name: attributes.get(name, _ABSENT) for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        attributes.update(before)
        for name in (name for name, value in before.items() if value is _ABSENT):
            del attributes[name]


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
