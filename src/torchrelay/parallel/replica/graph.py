"""What a replica is told of a call, and what it keeps between the forward pass and the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchrelay._torch.rng import Seeds
from torchrelay.parallel.comm.sums import Key
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.replica.modes import Modes
from torchrelay.parallel.replica.scheduler import Scheduler, ShardJob
from torchrelay.parallel.state.isolation import Isolation, State
from torchrelay.parallel.state.watch import Slot


class Call(NamedTuple):
    """What is the same for all replicas in one call."""

    modes: Modes
    rng_seeds: Seeds
    rows: int  # of the whole batch
    threads: int | None = None
    rounds: int = 1
    ordered: bool = False  # There is a `micro_batch_size`, so the bits must not depend on the replicas.
    recompute: bool | None = False
    sync_batch_norm: bool = True
    refuse_collectives: bool = False  # The user's own, through torch.distributed.
    trial: bool = False  # Nobody knows yet what forward writes in this mode.
    audit: bool = False  # Look for writes in place, and for parameters that belong to no module.
    observes_hooks: bool = False  # Find out which of the layers' hooks the check has to run.
    hooked: bool = False  # Some parameter has a hook, which must not run if the parameter went unused.
    written: frozenset[Slot] = frozenset()
    row_state: frozenset[Slot] = frozenset()  # attributes that hold the first shard's rows, which no other may read
    traced: bool = False  # Summarise each layer's inputs and outputs.
    held_still: bool = False
    dry: bool = False  # Leave no trace on the module, and give all shards the same random streams.


@dataclass
class ShardGraph:
    """One shard's part of an autograd graph."""

    index: int
    rows: int
    inputs: Tensors = field(default_factory=list)  # leaves; None for those that need no gradient
    # After a backward pass, only their places in the graph. None: the graph has to be recomputed.
    outputs: list[Tensor | GradientEdge | None] | None = None
    state: State | None = None  # of the module, unless it ran on the real one


@dataclass
class ReplicaGraph:
    call: Call
    shared: dict[Key, Tensor] = field(default_factory=dict)
    sparse: set[Key] = field(default_factory=set)  # the keys whose gradients are expected to be sparse
    shards: list[ShardGraph] = field(default_factory=list)
    layer_names: dict[int, str] = field(default_factory=dict)
    has_collectives: bool = False  # Forward ran collectives (batch norm), so backward will too.
    isolation: Isolation | None = None
    recompute: Callable[[Scheduler, ShardJob], ShardGraph] | None = None
    frozen: list[Tensor] = field(default_factory=list)  # during forward, and so during a recomputation
    statistics: list[Tensor] = field(default_factory=list)  # running ones that are averaged over the shards

    def dense(self, keys: list[Key]) -> dict[Key, Tensor]:
        """Computed attributes are left out, since an idle rank need not have them."""
        return {key: self.shared[key] for key in keys if isinstance(key, int) and key not in self.sparse}
