"""The path that pickles from 0.1.0 record for these names."""

from torchrelay.parallel.batch.combine import Join, Mean

__all__ = ["Join", "Mean"]
