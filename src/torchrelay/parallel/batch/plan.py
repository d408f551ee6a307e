"""Which shards a batch has, and which replica runs each."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

RADIX = 4  # the children of each node in the tree that sums the shards' gradients. Another value gives other bits.


def shard_sizes(rows: int, count: int) -> list[int]:
    """As `torch.tensor_split` has them: the first shards take the remainder."""
    each, extra = divmod(rows, count)
    return [each + (index < extra) for index in range(count)]


class Round(NamedTuple):
    """Gives each replica in turn one subtree of the sum, which is a run of `size` shards."""

    start: int
    stop: int
    size: int

    def shards_of(self, replica: int, replicas: int = 1) -> range:
        """Those of a replica, or of several neighbours. The last round may leave some with fewer, or with none."""
        first = self.start + replica * self.size
        return range(min(first, self.stop), min(first + replicas * self.size, self.stop))


@lru_cache
def deal(shards: int, replicas: int, singly: bool = False) -> tuple[Round, ...]:
    """Each round costs an exchange of gradients, so it takes the largest subtrees that keep the replicas even."""
    if singly:
        return tuple(Round(start, min(shards, start + replicas), 1) for start in range(0, shards, replicas))
    if replicas == 1:
        return (Round(0, shards, RADIX ** (shards - 1).bit_length()),)
    rounds, start = [], 0
    while left := shards - start:
        size = 1
        while size * RADIX <= -(-left // replicas) and size * RADIX * (replicas - 1) < left:
            size *= RADIX
        rounds.append(Round(start, start := min(shards, start + size * replicas), size))
    return tuple(rounds)


def shards_of(replica: int, shards: int, replicas: int, singly: bool = False) -> list[int]:
    """The indices of a replica's shards. An idle replica has none."""
    return [index for round_ in deal(shards, replicas, singly) for index in round_.shards_of(replica)]


@dataclass(frozen=True)
class ShardPlan:
    """Without a `micro_batch_size` there is one shard for each replica, or for each row if those are fewer.

    With one, the shards depend on the rows alone. An empty batch is one shard of no rows.
    """

    rows: int
    replicas: int
    micro_batch_size: int | None = None
    singly: bool = False  # A round has one shard for each replica. Under FSDP2 none has room for a subtree's sum.

    @cached_property
    def sizes(self) -> list[int]:
        size = self.micro_batch_size
        count = -(-self.rows // size) if size else min(self.replicas, self.rows)
        return shard_sizes(self.rows, max(count, 1))

    @property
    def count(self) -> int:
        return len(self.sizes)

    @property
    def depth(self) -> int:
        """The most shards that any replica runs."""
        return len(self.shards_of(0))

    def shards_of(self, replica: int) -> list[int]:
        return shards_of(replica, self.count, self.replicas, self.singly)

    def rows_of(self, replica: int) -> list[range]:
        """The rows of each of a replica's shards."""
        starts = [0, *accumulate(self.sizes)]
        return [range(starts[index], starts[index + 1]) for index in self.shards_of(replica)]

    def batch_order(self) -> list[int]:
        """Where each of the batch's rows stands, once the replicas' rows have been laid end to end."""
        dealt = [row for replica in range(self.replicas) for rows in self.rows_of(replica) for row in rows]
        return sorted(range(self.rows), key=dealt.__getitem__)
