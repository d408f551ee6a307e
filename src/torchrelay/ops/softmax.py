"""The path that pickles from 0.1.0 record for these names."""

from torchrelay.softmax.spatial import SpatialSoftmax, spatial_softmax

__all__ = ["SpatialSoftmax", "spatial_softmax"]
