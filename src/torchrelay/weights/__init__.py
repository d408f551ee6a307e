"""Choosing, casting, releasing, inspecting and comparing weights. Nothing here imports torch."""

from torchrelay.weights.comparing import DiffReport, diff
from torchrelay.weights.inspecting import InspectReport, inspect
from torchrelay.weights.releasing import ReleaseReport, release

__all__ = ["DiffReport", "InspectReport", "ReleaseReport", "diff", "inspect", "release"]
