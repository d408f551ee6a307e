"""What a replica is told of a call, and what it keeps between the forward pass and the backward pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

from torchrelay._torch.rng import Seeds
from torchrelay.parallel.batch.plan import Round
from torchrelay.parallel.comm.sums import Key, SumLayout
from torchrelay.parallel.comm.transport import Tensors
from torchrelay.parallel.replica.modes import Modes
from torchrelay.parallel.state.isolation import Isolation, State
from torchrelay.parallel.state.watch import Slot

# "eager": every shard goes back from its loss at once. "recomputed": they cannot, and they do not meet.
Schedule = Literal["eager", "recomputed"]


class Call(NamedTuple):
    """What is the same for all replicas in one forward pass."""

    modes: Modes
    rng_seeds: Seeds
    rows: int  # of the whole batch
    shards: int  # how many it has
    rounds: tuple[Round, ...]
    threads: int | None = None
    ordered: bool = False  # There is a `micro_batch_size`, so the bits must not depend on the replicas.
    recompute: bool | None = False
    sync_batch_norm: bool = True
    may_communicate: bool = False  # The user's code may call `torch.distributed`.
    rules: Mapping[str, Any] = {}  # the `combine` rules that the check has inferred, by the output's path
    written: frozenset[Slot] = frozenset()  # what forward is known to write
    trial: bool = False  # It may write anything else too, so all is backed up.
    audit: bool = False  # Look for writes that leave no mark, and for parameters that belong to no module.
    hooked: bool = False  # Some parameter has a hook, which must not run if the parameter went unused.
    needs_scale: bool = False  # Backward must wait for the loss's gradient, such as the scale of a GradScaler.
    known_paths: frozenset[int] = frozenset()  # A shard that takes another describes its graph.
    muted: frozenset[str] = frozenset()  # the layers whose hooks only watch, and have seen this call already
    probe: int | None = None  # For the check: the shard whose random streams all shards get.
    expected: Schedule | None = None
    may_share_state: bool = False  # Sharing it has never gone wrong.

    @property
    def depth(self) -> int:
        """The most shards that any replica runs."""
        return sum(len(round_.shards_of(0)) for round_ in self.rounds)

    @property
    def keeps_first(self) -> bool:
        """A replica runs its first shard last and keeps its activations, which saves one recomputation."""
        return self.expected == "recomputed" and self.recompute is None and self.depth > 1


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
    # All shards run on the module's real state, and only the first moves batch norm's statistics. Swapping the state
    # at every layer where shards meet would take time in the square of the layers.
    shares_state: bool = False
    runner: Any = None  # the `Runner`, if some shard has to be recomputed
    frozen: list[Tensor] = field(default_factory=list)  # during forward, and so during a recomputation
    statistics: list[Tensor] = field(default_factory=list)  # running ones that are averaged over the shards

    def sum_layout(self, keys: list[Key], own: list[int], *, is_steady: bool) -> SumLayout:
        return SumLayout(self.dense(keys), self.call.rounds, own, self.call.ordered, is_steady)

    def dense(self, keys: list[Key]) -> dict[Key, Tensor]:
        """Computed attributes are left out, since an idle rank need not have them."""
        return {key: self.shared[key] for key in keys if isinstance(key, int) and key not in self.sparse}
