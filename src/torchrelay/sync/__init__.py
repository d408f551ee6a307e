"""A master copy of a model's weights in shared memory, and asynchronous training on it."""

from torchrelay.sync.async_optimizer import AsyncOptimizer
from torchrelay.sync.local_sgd import LocalSGD
from torchrelay.sync.store import ModelSync

__all__ = ["AsyncOptimizer", "LocalSGD", "ModelSync"]
