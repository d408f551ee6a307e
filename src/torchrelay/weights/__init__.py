"""Releasing, averaging, inspecting and comparing weights. Nothing here imports torch.

`pipeline.py` has the steps of a release: `select/` finds the weights, `edits/` changes them, `output/` writes them, and
`report/` accounts for the rest.
"""

from torchrelay.weights.comparing import DiffReport, diff
from torchrelay.weights.inspecting import InspectReport, inspect
from torchrelay.weights.releasing import average, release
from torchrelay.weights.report.release import ReleaseReport

__all__ = ["DiffReport", "InspectReport", "ReleaseReport", "average", "diff", "inspect", "release"]
