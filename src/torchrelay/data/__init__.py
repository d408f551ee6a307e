"""Getting batches to the replicas."""

from torchrelay.data.sharding import gather, shard

__all__ = ["gather", "shard"]
