"""Layers that must know when their input is only one replica's share of a batch.

`convert` writes the plain layers of the same names, which need nothing of torchrelay.
"""

import sys

from torch import Tensor

from torchrelay.torch7._layers import shapes


def _is_replica() -> bool:
    # The engine is loaded only if something has been parallelized.
    context = sys.modules.get("torchrelay.parallel.context")
    return context is not None and context.current.link is not None


class View(shapes.View):
    """Torch7 takes a batch of one for a single sample, but a shard of one row is still part of a batch."""

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        lost_its_row = y.dim() == len(self.shape) and -1 not in self.shape and x.dim() > 1 and x.shape[0] == 1
        return y[None] if lost_its_row and _is_replica() else y
