"""What a module with `sharded=True` knows of the batch that `shard` gave this rank last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchrelay._errors import MismatchError, UsageError
from torchrelay._torch import rng, trees
from torchrelay._torch.tensors import digests
from torchrelay.parallel.batch.plan import ShardPlan
from torchrelay.parallel.comm.lockstep import Link


@dataclass
class Feed:
    batch: Any = None
    plan: ShardPlan | None = None  # of the whole batch; None until there has been one
    rows: int = 0  # this rank's
    batch_hash: int | None = None  # identifies the whole batch; None once the script has drawn noise for it
    generators: rng.Seeds | None = None  # how they stood when the batch was given, until a module has taken it

    def give(self, batch: Any, plan: ShardPlan, rank: int, batch_hash: int) -> None:
        """`batch` has the rows `plan.rows_of(rank)`, end to end."""
        self.batch, self.plan, self.batch_hash, self.generators = batch, plan, batch_hash, rng.positions()
        self.rows = sum(map(len, plan.rows_of(rank)))

    def note_draws(self) -> None:
        """Note whether the script has drawn since `give`. `check` then refuses the call, on every rank at once."""
        if self.generators not in (None, rng.positions()):
            self.batch_hash = None
        self.generators = None

    def is_empty(self, tensors: Sequence[Tensor]) -> bool:
        return self.plan is not None and self.rows == 0 and any(tensor.numel() == 0 for tensor in tensors)

    def check(self, hashes: list[int | None]) -> None:
        """Make sure that the ranks were given the parts of one batch."""
        if None in hashes:
            raise UsageError(
                "Random numbers were drawn between shard(loader) and the module. Every rank has the same generators, "
                "so noise for one rank's rows would repeat on the others. Draw it in forward or in the dataset. Draw a "
                "choice for the whole batch from a generator of your own, seeded alike on every rank."
            )
        if len(set(hashes)) > 1:
            raise MismatchError(
                "The ranks' loaders gave different batches to shard, so samples would be repeated or dropped. Give "
                "every rank the same dataset and sampler (no DistributedSampler), and take the same batches from it."
            )


def refuse_same_rows(link: Link, batch: Any, arguments: list[Tensor]) -> None:
    """All ranks have passed the same `arguments`: a whole batch, unless their parts of `batch` happen to be alike."""
    ours = set(digests(tensor.cpu() for tensor in trees.extract(batch)[1]))
    from_shard = not ours.isdisjoint(digests(tensor.cpu() for tensor in arguments))
    if not all(link.share("a check of the shards", from_shard)):
        raise MismatchError(
            "Every rank passed the same rows to a module with sharded=True, so each would count once for every "
            "rank. Take the batch from torchrelay.shard(loader), or make this call inside "
            "`with torchrelay.local(module):`."
        )


feed = Feed()
