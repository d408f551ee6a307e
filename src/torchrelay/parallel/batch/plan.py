"""Which shards a batch has, and which replica runs each."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate


def shard_sizes(rows: int, count: int) -> list[int]:
    """As `torch.tensor_split` has them: the first shards take the remainder."""
    each, extra = divmod(rows, count)
    return [each + (index < extra) for index in range(count)]


@dataclass(frozen=True)
class ShardPlan:
    """Shards are dealt round robin: shard `i` is run by replica `i % replicas`, in round `i // replicas`.

    Without a `micro_batch_size` there is one shard for each replica, or for each row if those are fewer. With one, the
    shards depend on the rows alone. An empty batch is one shard of no rows.
    """

    rows: int
    replicas: int
    micro_batch_size: int | None = None

    @cached_property
    def sizes(self) -> list[int]:
        size = self.micro_batch_size
        count = -(-self.rows // size) if size else min(self.replicas, self.rows)
        return shard_sizes(self.rows, max(count, 1))

    @property
    def count(self) -> int:
        return len(self.sizes)

    @property
    def rounds(self) -> int:
        return -(-self.count // self.replicas)

    def shards_of(self, replica: int) -> range:
        """The indices of a replica's shards. An idle replica has none."""
        return range(replica, self.count, self.replicas)

    def rows_of(self, replica: int) -> list[range]:
        """The rows of each of a replica's shards."""
        starts = [0, *accumulate(self.sizes)]
        return [range(starts[index], starts[index + 1]) for index in self.shards_of(replica)]

    def batch_order(self) -> list[int]:
        """Where each of the batch's rows stands, once the replicas' rows have been laid end to end."""
        dealt = [row for replica in range(self.replicas) for rows in self.rows_of(replica) for row in rows]
        return sorted(range(self.rows), key=dealt.__getitem__)
