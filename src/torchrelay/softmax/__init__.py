"""The spatial softmax."""

from torchrelay.softmax.spatial import SpatialSoftmax, spatial_softmax

__all__ = ["SpatialSoftmax", "spatial_softmax"]
