"""Getting batches to the replicas."""

from torchrelay.data.gathering import gather
from torchrelay.data.loader import DataLoader
from torchrelay.data.sharding import shard

__all__ = ["DataLoader", "gather", "shard"]
