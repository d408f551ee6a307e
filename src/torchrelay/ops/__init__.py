"""The spatial softmax, and `tune`."""

from torchrelay.ops.softmax import SpatialSoftmax, spatial_softmax
from torchrelay.ops.tuning import tune

__all__ = ["SpatialSoftmax", "spatial_softmax", "tune"]
