"""Layers that must know when their input is only one replica's share of a batch.

Torch7 can take a batch of one for a single sample, but a shard of one row is still part of a batch. `convert` writes
the plain layers of the same names, which need nothing of torchrelay.
"""

from torch import Tensor

from torchrelay._job import replica
from torchrelay.torch7._layers import shapes


def _is_lone_row(x: Tensor) -> bool:
    return replica.rows == 1 and x.dim() > 1 and x.shape[0] == 1


class View(shapes.View):
    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y[None] if y.dim() == len(self.shape) and -1 not in self.shape and _is_lone_row(x) else y


class Squeeze(shapes.Squeeze):
    def forward(self, x: Tensor) -> Tensor:
        if self.dim is None and _is_lone_row(x):
            return x.reshape(1, *(size for size in x.shape[1:] if size != 1))
        return super().forward(x)
