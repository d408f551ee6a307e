"""Describes a PyTorch module as plain data, so that the table of layers needs no PyTorch.

`nn.Conv2d(3, 8, 5)` here only records the call. `torchrelay.torch7` makes it, on the meta device, and then gives the
module the layer's weights by name. Among the arguments, a `Layer` stands for its converted module, and an array for a
parameter.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Blueprint:
    namespace: str
    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object]


@dataclass(frozen=True)
class Reference:
    """One of our definitions itself, such as a hook, where a `Blueprint` would call it."""

    name: str


Constructor = Callable[..., Blueprint]


@dataclass(frozen=True)
class _Namespace:
    label: str

    def __getattr__(self, name: str) -> Constructor:
        return lambda *args, **kwargs: Blueprint(self.label, name, args, kwargs)


nn = _Namespace("nn")  # torch.nn
ours = _Namespace("ours")  # the definitions in torch7/_layers/
