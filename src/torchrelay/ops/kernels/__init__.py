"""Softmax kernels for dense float32 tensors on the CPU. Importing this package imports numba."""

from torchrelay.ops.kernels.launcher import backward, forward

__all__ = ["backward", "forward"]
