"""Softmax kernels for dense float32 tensors on the CPU. Importing this package imports numba."""

from torchrelay.softmax.kernels.launcher import backward, forward

__all__ = ["backward", "forward"]
