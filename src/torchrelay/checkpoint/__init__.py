"""Saving and restoring a training run: `save`, `load`, `Checkpoints` and `RandomState`."""

from torchrelay.checkpoint.items.rng import RandomState
from torchrelay.checkpoint.loading import Loaded, load
from torchrelay.checkpoint.manager import Checkpoints
from torchrelay.checkpoint.saving import save

__all__ = ["Checkpoints", "Loaded", "RandomState", "load", "save"]
