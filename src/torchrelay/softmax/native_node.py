"""Gives a softmax that was computed elsewhere PyTorch's own backward pass, which then runs with no Python in it."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def softmax_with_result(x: torch.Tensor, dim: int, y: torch.Tensor) -> torch.Tensor:
    """`torch.softmax(x, dim)` as far as autograd can tell. The new tensor `y` holds its values already."""
    # Not a `with` block, which also sets flags for the whole process that other threads would see.
    torch._C._push_on_torch_dispatch_stack(_Answer(y))
    try:
        return torch.softmax(x, dim)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class _Answer(TorchDispatchMode):
    """Sits below autograd, and answers the first softmax in place of PyTorch's kernel."""

    def __init__(self, y: torch.Tensor) -> None:
        self._unused = [y]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._softmax.default and self._unused:
            return self._unused.pop()
        return function(*args, **(kwargs or {}))
