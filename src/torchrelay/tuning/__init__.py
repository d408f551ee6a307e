"""`tune`: tries back-end choices on a model, and keeps those that make it faster.

The package is not called `tune`, because importing it would then replace the function `torchrelay.tune`.
"""

from torchrelay.tuning.report import TuneReport
from torchrelay.tuning.search import tune

__all__ = ["TuneReport", "tune"]
