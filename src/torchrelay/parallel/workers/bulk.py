"""Keeps a large global or a growing log out of a module's pickle, if none of the module's code can read it.

It would otherwise be compared at every call, and sent again after every change.
"""

import sys
from collections import deque
from collections.abc import Iterator
from types import MethodType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay._torch import private
from torchrelay.parallel import origins
from torchrelay.parallel.state.watch import Inventory
from torchrelay.parallel.workers.dependencies import CodeDependencies

_MOST_ITEMS, _MOST_BYTES = 256, 1 << 20


class Withheld:
    """Takes the value's place in a worker. Should the code reach it after all, that is an error and no wrong number."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TorchrelayError(
            "forward has reached a large attribute or global that was not sent to the other replicas, because none of "
            "the module's code names it. Refer to it by its name in forward."
        )

    __getitem__ = __iter__ = __len__ = __contains__ = __array__ = __eq__ = __bool__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()


def is_bulky(value: Any) -> bool:
    if type(value) in (list, dict, set, deque):
        return len(value) > _MOST_ITEMS
    if type(value) is Tensor:
        return not value.requires_grad and value.numel() * value.itemsize > _MOST_BYTES
    return type(value) is np.ndarray and value.nbytes > _MOST_BYTES


def tensors_of_layers(module: nn.Module) -> Iterator[Tensor]:
    for layer in module.modules():
        values = *private.parameter_table(layer).values(), *private.buffer_table(layer).values(), *vars(layer).values()
        yield from (value for value in values if isinstance(value, Tensor))


def needed(inventory: Inventory, code: CodeDependencies, by_value: list[type]) -> set[int]:
    """Which of the withheld values have to be sent: all but those known only by names that the code never reads."""
    held_methods = {item.__name__ for item in inventory.objects if isinstance(item, MethodType)}
    if (names := code.names_read({"forward", *held_methods}, by_value)) is None:
        return set(inventory.withheld)
    bound = [(name, namespace.get(name)) for namespace, name in inventory.variables]
    for owner in filter(_has_followed_code, inventory.objects):
        bound += vars(owner).items()
    unread = {id(value) for name, value in bound if name not in names}
    return inventory.withheld.keys() - (unread - {id(value) for name, value in bound if name in names})


def _has_followed_code(owner: Any) -> bool:
    """Whether all methods that could read this object's attributes have been looked at."""
    if isinstance(owner, nn.Module | SimpleNamespace):
        return True
    homes = (sys.modules.get(cls.__module__) for cls in type(owner).__mro__[:-1])
    is_own = all(not origins.is_library(home) and getattr(home, "__name__", "") != "builtins" for home in homes)
    return is_own and type(getattr(owner, "__dict__", None)) is dict
