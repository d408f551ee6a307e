"""Softmax kernels for dense float32 tensors on the CPU. Importing this package imports numba."""

from torchrelay.softmax.kernels.compiler import check_compiler
from torchrelay.softmax.kernels.launcher import backward, forward

__all__ = ["backward", "check_compiler", "forward"]
