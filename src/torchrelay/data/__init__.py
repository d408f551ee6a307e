"""Getting batches to the replicas."""

import torchrelay.parallel  # noqa: F401  # It imports sharding, which must not be under way by then.
from torchrelay.data.loader import DataLoader
from torchrelay.data.sharding import gather, shard

__all__ = ["DataLoader", "gather", "shard"]
