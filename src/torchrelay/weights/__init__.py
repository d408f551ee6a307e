"""Choosing, casting, releasing, inspecting and comparing weights. Nothing here imports torch."""

from torchrelay.weights.comparing import diff
from torchrelay.weights.inspecting import inspect
from torchrelay.weights.releasing import release

__all__ = ["diff", "inspect", "release"]
