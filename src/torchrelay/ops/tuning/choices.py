"""The path that pickles from 0.1.0 record for these names."""

from torchrelay.tuning.choices import _make_outputs_contiguous, _SoftmaxAlong, _stock_softmax

__all__ = ["_SoftmaxAlong", "_make_outputs_contiguous", "_stock_softmax"]
