"""Two ways to sum one bucket over the replicas of a process group. Neither waits for its last collective."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchrelay.parallel.batch.plan import Round, shard_sizes
from torchrelay.parallel.comm.packing import PackedTensors
from torchrelay.parallel.comm.tree import Tree, partial_sums


class Collectives(Protocol):
    """What the sums need of the transport on `torch.distributed`."""

    rank: int
    size: int
    machine_size: int  # Each machine has this many neighbouring ranks.
    device: torch.device
    is_caller: bool
    all_are_callers: bool

    def pack(self, tensors: Sequence[Tensor | None]) -> PackedTensors: ...
    def gather(self, everyones: list[PackedTensors]) -> list[list[Tensor | None]]: ...
    def start_all_to_all(self, sent: Tensor, incoming: list[int], outgoing: list[int]) -> tuple[Tensor, Any]: ...
    def start_sum(self, tensor: Tensor) -> Any: ...


class Reduction:
    def __init__(self, transport: Collectives) -> None:
        self._transport = transport
        self._flat: Tensor | None = None
        self._pending: list[Callable[[], Any]] = []

    def stages(self, flat: Tensor, round_: int) -> Iterator[None]:
        """Take this replica's sum of one round. Each step of the iterator starts one collective."""
        raise NotImplementedError

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0)()

    def result(self) -> Tensor:
        """After the last round's stages: on a caller, the sum."""
        self.wait()
        flat, self._flat = self._flat, None
        assert flat is not None
        return flat


class AllReduce(Reduction):
    """The back end's own sum, whose order depends on the number of replicas. There is only one round."""

    def stages(self, flat: Tensor, round_: int) -> Iterator[None]:
        self._flat, self._pending = flat, [self._transport.start_sum(flat).wait]
        yield from ()


class _Level(NamedTuple):
    """One all-to-all, among the ranks of a machine, or among those that have the same place on each machine."""

    peers: range
    places: list[list[tuple[int, int]]]  # for each peer, the start and the size of each partial sum that it sends
    merges: list[int]  # for each partial sum that goes on to the next level, how many of those that came it adds up


class TreeReduce(Reduction):
    """Sums in the order of the tree. Each replica adds up one slice of the bucket, and at the end they gather those.

    The ranks of a machine first add their own subtrees, so the network carries about one bucket for each machine.
    """

    def __init__(self, transport: Collectives, rounds: Sequence[Round]) -> None:
        super().__init__(transport)
        self._rounds, self._tree = rounds, Tree()

    def stages(self, flat: Tensor, round_: int) -> Iterator[None]:
        transport, is_last = self._transport, round_ == len(self._rounds) - 1
        levels = _levels(self._rounds[round_], transport.rank, transport.size, transport.machine_size)
        sums, length, slicings = [flat] * bool(self._rounds[round_].shards_of(transport.rank)), len(flat), []
        nothing = flat.new_empty(0)
        del flat
        for level in levels:
            slicings.append(sizes := shard_sizes(length, len(level.peers)))
            length = sizes[level.peers.index(transport.rank)]
            if len(sums) > 1:
                sums = [
                    torch.cat([part for parts in zip(*(s.split(sizes) for s in sums), strict=True) for part in parts])
                ]
            count = len(level.places[level.peers.index(transport.rank)])
            incoming = [length * len(places) for places in level.places]
            arrival = self._start(sums.pop() if sums else nothing, level.peers, incoming, [n * count for n in sizes])
            if level is levels[-1]:
                self.wait()
                self._pending.append(partial(_add, arrival, length, level, [self._tree], [sum(map(len, level.places))]))
            else:
                yield
                trees = [Tree() for _ in level.merges]
                _add(arrival, length, level, trees, level.merges)
                sums = [tree.total() for tree in trees]
            del arrival
        for level, sizes in reversed(list(zip(levels, slicings, strict=True))) if is_last else ():
            yield
            self.wait()
            own = self._tree.total() if level is levels[-1] else self._flat
            assert own is not None
            if transport.all_are_callers:
                self._flat, work = self._start(own.repeat(len(sizes)), level.peers, sizes, [len(own)] * len(sizes))
            else:
                incoming = sizes if transport.is_caller else [0] * len(sizes)
                self._flat, work = self._start(own, level.peers, incoming, [len(own), *[0] * (len(sizes) - 1)])
            self._pending.append(work.wait)
            del own

    def _start(self, sent: Tensor, peers: range, incoming: list[int], outgoing: list[int]) -> tuple[Tensor, Any]:
        counts = [0] * self._transport.size, [0] * self._transport.size
        for everyones, theirs in zip(counts, (incoming, outgoing), strict=True):
            everyones[peers.start : peers.stop : peers.step] = theirs
        return self._transport.start_all_to_all(sent, *counts)


def _add(arrival: tuple[Tensor, Any], length: int, level: _Level, trees: list[Tree], counts: list[int]) -> None:
    """Wait for the slices of a level's partial sums, and give each tree its count of them."""
    received, work = arrival
    work.wait()
    places = [place for places in level.places for place in places]
    takers = [tree for tree, count in zip(trees, counts, strict=True) for _ in range(count)]
    for tree, place, part in zip(takers, places, received.view(len(places), length), strict=True):
        tree.add(*place, part)


@lru_cache
def _levels(round_: Round, rank: int, size: int, machine_size: int) -> list[_Level]:
    def sums(first: int, count: int) -> list[tuple[range, int]]:
        shards = round_.shards_of(first, count)
        return list(partial_sums(shards, round_.size)) if shards else []

    first = rank - rank % machine_size
    groups = [range(first, first + machine_size), range(rank - first, size, machine_size)]
    levels = []
    for peers in (group for group in groups if len(group) > 1):
        blocks = [sums(peer - peer % peers.step, peers.step) for peer in peers]
        places = [[(shards.start, child) for shards, child in block] for block in blocks]
        merges = [len(shards) // round_.size for shards, _ in sums(first, machine_size)]
        levels.append(_Level(peers, places, merges))
    return levels
