"""The seam between `weights/` and `lua_nn/`, which alone knows what a Torch7 layer holds.

Nothing else here imports `lua_nn`, and `lua_nn` imports nothing from here: its package matches `Networks` by shape.
"""

from collections.abc import Callable, Mapping
from typing import Protocol

from torchrelay._fs import Location
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents


class Written(Protocol):
    """What a `.t7` release holds, and what it lost."""

    @property
    def weights(self) -> Mapping[str, LazyTensor]: ...

    @property
    def dropped(self) -> Mapping[str, int]:
        """Bytes, by dotted key or by a short description."""

    @property
    def notes(self) -> list[str]: ...


class Networks(Protocol):
    def weight_sets(self, contents: Contents) -> Mapping[str, Mapping[str, LazyTensor]]:
        """The state_dict of each model in the file, by its dotted key."""

    def select_key(self, contents: Contents, select: str) -> str:
        """A key of a set, followed by a submodule's PyTorch name, for a `select` that may follow Lua's keys instead.

        `net.modules.1` gives `net.0`. Any other text comes back unchanged.
        """

    def left_out(self, contents: Contents) -> Mapping[str, LazyTensor]:
        """The filled tensors of layers that are neither in a set nor known to be scratch, by set key and name.

        A release lists those under its `select` in `dropped`, and says in a note that they may be weights.
        """

    def data(self, contents: Contents) -> Mapping[str, object]:
        """The parts of the tree that lie beside the networks, by dotted key."""

    def layers(self, contents: Contents) -> list[str]:
        """The lines with which `inspect` lists the layers."""

    def write_release(
        self,
        contents: Contents,
        output: Location,
        *,
        force: bool,
        advance: Callable[[int], object],
        dtype: str,
        keep_gradients: bool,
    ) -> Written:
        """Write the whole file for a CPU, with floating tensors of "float32" or "float64"."""


def lua_nn() -> Networks:
    """Imported on first use, since it needs NumPy and a plain release does not."""
    from torchrelay.weights import lua_nn

    return lua_nn
