"""How the shards' gradients become one: each replica sums its own subtrees, and its transport adds the others'."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchrelay.parallel.batch.plan import Round
from torchrelay.parallel.comm.tree import Tree, plus

# Names a tensor that all shards share: an integer for a trainable one, and anything else for a computed attribute.
Key = Hashable
# A key's gradients are summed apart if they are sparse, or come again in one shard, as under reentrant checkpointing.
Term = tuple[Key, int]
PLAIN, _SPARSE, _REPEATED = 0, 1, 2
Trees = defaultdict[Term, Tree]


class SumLayout(NamedTuple):
    """What a replica knows of a sum before it begins. All but `own` is the same on every replica."""

    dense: dict[Key, Tensor]  # the trainable tensors whose gradients are expected to be dense
    rounds: Sequence[Round]
    own: list[int]  # this replica's shards
    ordered: bool  # The bits must not depend on the replicas.
    is_steady: bool  # Every shard is expected to take part, and the replicas to meet only at the ends of the rounds.


class GradientSum:
    """One replica's part in adding up the gradients of a backward pass. This class serves a lone replica."""

    streaming = True  # Whether `add` wants each gradient as soon as it exists.

    def __init__(self, layout: SumLayout) -> None:
        self._layout = layout
        self._trees = [Trees(Tree) for _ in layout.rounds]
        starts = [round_.start for round_ in layout.rounds]
        self._turns = {shard: turn for turn, shard in enumerate(layout.own)}
        self._round_of = [bisect_right(starts, shard) - 1 for shard in layout.own]
        # For each round, how many of this replica's shards have ended when it has.
        self._round_ends = [bisect_right(self._round_of, index) for index in range(len(starts))]
        self._ended = 0
        self._next_turn: dict[Term, int] = {}
        self._waiting: list[dict[Term, Tensor]] = [{} for _ in layout.own]  # until their shard ends

    def add(self, key: Key, gradient: Tensor, shard: int) -> None:
        """Shards that meet, as in batch norm, run side by side, so a gradient may come before an earlier shard's."""
        turn, term = self._turns[shard], (key, _SPARSE if gradient.is_sparse else PLAIN)
        waiting, expected = self._waiting[turn], self._next_turn.get(term, 0)
        if expected > turn or term in waiting:
            term = key, term[1] + _REPEATED
            waiting[term] = plus(waiting[term], gradient) if term in waiting else gradient
        elif turn in (expected, self._ended):
            self._push(term, turn, gradient)
        else:
            waiting[term] = gradient

    def end_shard(self) -> None:
        """The next of this replica's shards has no more gradients."""
        waiting = self._waiting[self._ended]
        while waiting:
            term, gradient = waiting.popitem()
            self._push(term, self._ended, gradient)
        self._ended += 1

    def offer(self) -> Any:
        """Before each meeting of the replicas, even after a failure: what this one says of its gradients."""
        return None

    def exchange(self, offers: list[Any]) -> None:
        """After each meeting at which all went well: move what the offers announce."""

    def totals(self) -> dict[Key, Tensor]:
        """After the last meeting: on a caller, the sum for each key that had a gradient on some shard."""
        return merged({}, self._trees[0])

    def _push(self, term: Term, turn: int, gradient: Tensor) -> None:
        self._next_turn[term] = turn + 1
        self._trees[self._round_of[turn]][term].add(self._layout.own[turn], 1, gradient)


def merged(totals: dict[Key, Tensor], trees: Mapping[Term, Tree]) -> dict[Key, Tensor]:
    """Add each key's terms to `totals`, in one order, with the dense ones first."""
    for wanted in PLAIN, _REPEATED, _SPARSE, _SPARSE + _REPEATED:
        for (key, kind), tree in trees.items():
            if kind == wanted:
                totals[key] = plus(totals[key], tree.total()) if key in totals else tree.total()
    return totals
