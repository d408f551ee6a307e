"""`tune`: tries back-end choices on a model, and keeps those that make it faster."""

from torchrelay.ops.tuning.search import tune

__all__ = ["tune"]
