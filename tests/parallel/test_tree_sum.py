"""The sum of the shards' gradients: its bits, its bytes and its memory. The ranks here are threads, on real gloo."""

import json
import os
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
from torch import distributed as dist
from torch import nn

import torchrelay as tr
from benchmarks.namespaces import ADDRESSES, LINK
from tests.parallel.models import Lambda, step
from tests.support.jobs import ROOT
from torchrelay._torch import private
from torchrelay.parallel.batch.plan import deal, shards_of
from torchrelay.parallel.comm import buckets, reductions
from torchrelay.parallel.comm.distributed import Distributed
from torchrelay.parallel.comm.lockstep import Link
from torchrelay.parallel.comm.sums import SumLayout
from torchrelay.parallel.comm.transport import Local
from torchrelay.parallel.state.isolation import Isolation

CPU = torch.device("cpu")
LEAVES = dict(enumerate([torch.empty(3000).float(), torch.empty(7, 3).float(), torch.empty(2).bfloat16()]))


def tree_sum(gradients):
    """The definition: add each four neighbours from left to right, until one is left."""
    while len(gradients) > 1:
        groups = [[g for g in gradients[start : start + 4] if g is not None] for start in range(0, len(gradients), 4)]
        gradients = [sum(group[1:], group[0]) if group else None for group in groups]
    return gradients[0]


def random_gradients(count, *, missing=0.0):
    """By key and shard. Their sizes differ so much that any other order gives other bits."""
    chances = random.Random(count)
    return {
        key: [
            None if chances.random() < missing else torch.randn_like(leaf) * 10 ** (3 * torch.rand_like(leaf))
            for _ in range(count)
        ]
        for key, leaf in (LEAVES | {"computed": torch.empty(5)}).items()
    }


class Ranks:
    def __init__(self, size):
        store, self.size = dist.HashStore(), size
        self._barrier, self._posts = threading.Barrier(size, timeout=60), [b""] * size
        self.groups = self.run(
            lambda rank: private.connect_backend("gloo", store, rank, size, "127.0.0.1", timedelta(seconds=60))
        )

    def run(self, function):
        with ThreadPoolExecutor(self.size) as threads:
            return list(threads.map(function, range(self.size)))

    def link(self, rank, machine_size=1):
        def exchange(message, listening):
            self._posts[rank] = message
            self._barrier.wait()
            posts = list(self._posts)
            self._barrier.wait()
            return posts

        return Link(Distributed(self.groups[rank], CPU, all_are_callers=True, machine_size=machine_size), exchange)


@pytest.fixture(scope="module")
def ranks():
    known = {}
    return lambda size: known.get(size) or known.setdefault(size, Ranks(size))


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "_CPU_BUCKET_BYTES", 4096)


def summed(link, gradients, *, mode="steady", failing=None):
    """Drives a sum as a backward pass does. Shards that run side by side each give one key, and then all meet."""
    count, size = len(gradients[0]), link.transport.size
    rounds, own = deal(count, size), shards_of(link.rank, count, size)
    dense = {key: leaf for key, leaf in LEAVES.items() if key in gradients}
    layout = SumLayout(dense, rounds, own, True, mode in ("steady", "meets after all"))
    total = link.gradients = link.transport.gradient_sum(layout)
    link.idle, side_by_side = not own, mode in ("side by side", "meets after all")

    def add(key, shard):
        if shard == failing:
            raise KeyError("poison")
        if gradients[key][shard] is not None:
            total.add(key, gradients[key][shard].clone(), shard)

    def work():
        for key in gradients if side_by_side and own else ():
            for shard in own:
                add(key, shard)
            link.share(f"layer {key}", True)
        for index, round_ in enumerate(rounds if own else ()):
            if index:
                link.end_round()
            for shard in round_.shards_of(link.rank):
                for key in () if side_by_side else reversed(gradients):
                    add(key, shard)
                total.end_shard()

    link.run("the end", work)
    return total.totals()


@pytest.mark.parametrize(("size", "machine_size"), [(1, 1), (2, 1), (3, 1), (4, 2), (5, 5), (6, 3), (8, 4), (12, 6)])
@pytest.mark.slow
def test_the_bits_are_the_trees_on_any_count(size, machine_size, ranks):
    def link(rank):
        return Link(Local(CPU)) if size == 1 else ranks(size).link(rank, machine_size)

    counts = [1, 2, 5, 7, 16, 22, 61, 130]
    for count, mode in zip(counts, random.Random(size).sample(["steady", "wary", "side by side"] * 3, 8), strict=True):
        gradients = random_gradients(count, missing=0.3 * (count % 2))
        expected = {key: total for key, each in gradients.items() if (total := tree_sum(each)) is not None}
        for found in ranks(size).run(lambda rank: summed(link(rank), gradients, mode=mode)):  # noqa: B023
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_shards_that_meet_only_in_backward_keep_the_bits(ranks):
    gradients = random_gradients(11)
    for found in ranks(2).run(lambda rank: summed(ranks(2).link(rank), gradients, mode="meets after all")):
        torch.testing.assert_close(found, {key: tree_sum(each) for key, each in gradients.items()}, rtol=0, atol=0)


@pytest.mark.parametrize("failing", [0, 7, 17, 21])
def test_a_failure_in_any_round_reaches_every_rank_and_leaves_them_in_step(failing, ranks):
    def run(rank):
        with pytest.raises((KeyError, tr.WorkerError), match="poison"):
            summed(ranks(4).link(rank, 2), gradients, failing=failing)
        return summed(ranks(4).link(rank, 2), gradients)[0]

    gradients = random_gradients(22)
    assert all(torch.equal(found, tree_sum(gradients[0])) for found in ranks(4).run(run))


def test_every_replica_gets_its_share_and_no_more():
    for replicas in (*range(1, 10), 16, 64):
        for count in range(1, 200):
            dealt = [shards_of(replica, count, replicas) for replica in range(replicas)]
            assert sorted(shard for own in dealt for shard in own) == list(range(count))
            assert max(map(len, dealt)) == len(dealt[0]) == -(-count // replicas)
            assert sum(map(bool, dealt)) == min(count, replicas)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("size", "machine_size"), [(2, 1), (3, 1), (8, 4)])
def test_bytes_against_a_ring_all_reduce(size, machine_size, dtype, ranks, monkeypatch):
    def counting(self, tensor, incoming, outgoing):
        for peer, count in enumerate(outgoing):
            sent[self.rank][peer] += count * tensor.itemsize * (peer != self.rank)
        return start(self, tensor, incoming, outgoing)

    start, gradient = Distributed.start_all_to_all, torch.ones(3000, dtype=dtype)
    monkeypatch.setattr(Distributed, "start_all_to_all", counting)
    monkeypatch.setitem(LEAVES, 0, gradient)
    ring = 2 * gradient.nbytes * (size - 1) / size  # what each rank sends to the next under DistributedDataParallel
    for each in (1, 2, 4, 8, 16, 32, 64):
        sent, most = [[0] * size for _ in range(size)], 1 if each in (1, 4, 16, 64) else 1.5
        ranks(size).run(lambda rank: summed(ranks(size).link(rank, machine_size), {0: [gradient] * each * size}))  # noqa: B023
        assert 0 < max(map(sum, sent)) <= most * ring
        if machine_size > 1:
            assert sum(sum(row[machine_size:]) for row in sent[:machine_size]) < ring


@pytest.mark.parametrize(
    ("size", "each", "most"), [(1, 4, 1), (1, 64, 3), (2, 1, 2), (2, 2, 3), (2, 32, 4), (2, 64, 4)]
)
def test_copies_of_the_gradients_that_a_replica_holds(size, each, most, ranks, monkeypatch):
    """Counts every storage that the sum makes or is given, for as long as it lives. One bucket may be in between."""

    class Storages(private.DispatchMode):
        alive, peak = weakref.WeakKeyDictionary(), 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.alive[result.untyped_storage()] = result.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self.alive.values()))
            return result

    def run(rank):
        with Storages() if rank == 0 else nullcontext() as storages:
            summed(ranks(size).link(rank) if size > 1 else Link(Local(CPU)), gradients)
        return storages and storages.peak

    leaves = {key: torch.empty(1024) for key in range(16)}
    monkeypatch.setattr(sys.modules[__name__], "LEAVES", leaves)
    gradients = {key: [torch.ones(1024)] * each * size for key in leaves}
    assert 1 <= ranks(size).run(run)[0] / (16 * leaves[0].nbytes) <= most + 2 / 16


def test_an_exchange_is_planned_once(ranks):
    gradients = random_gradients(22)
    for _ in range(2):
        before = deal.cache_info().misses, reductions._levels.cache_info().misses
        ranks(4).run(lambda rank: summed(ranks(4).link(rank, 2), gradients))
    assert (deal.cache_info().misses, reductions._levels.cache_info().misses) == before


def test_a_step_with_batch_norm_neither_swaps_state_nor_meets_for_each_micro_batch(monkeypatch):
    def counted(owner, name):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(name) or stock(*a, **k))

    model = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))))
    tr.parallelize(model, 1, micro_batch_size=2, recompute=False)
    step(model, x := torch.randn(16, 4))
    calls = []
    counted(Isolation, "swap"), counted(Link, "_meet")
    step(model, x)
    assert calls == ["_meet"] * 2 * (5 + 1)


WRITES = {
    "a number": lambda self: setattr(self, "count", self.count + 1),
    "a list": lambda self: self.log.append(1),
    "the statistics": lambda self: self.norm.running_mean.mul_(0.5),
}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", WRITES)
@pytest.mark.slow
def test_a_first_write_beside_batch_norm_happens_once(name, devices):
    def forward(self, x):
        if x.mean() > 5:
            WRITES[name](self)
        return self.norm(x) * self.count * (1 + len(self.log))

    def run(wrap):
        torch.manual_seed(0)
        model = wrap(Lambda(forward, norm=nn.BatchNorm1d(4), count=1, log=[]))
        return [step(model, torch.randn(8, 4) + shift) for shift in (0, 0, 10, 10)], model.count, model.log

    found = run(lambda model: tr.parallelize(model, devices, micro_batch_size=2, recompute=False, check=False))
    torch.testing.assert_close(found, run(lambda model: model))


@pytest.mark.slow
def test_what_crosses_between_two_machines_of_four_ranks(machines, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "MASTER_ADDR": ADDRESSES[0], "OMP_NUM_THREADS": "1"}
    nodes = [
        subprocess.Popen(
            [*machine, sys.executable, "-m", "tests.parallel.traffic", str(node), tmp_path], cwd=ROOT, env=environment
        )
        for node, machine in enumerate(machines)
    ]
    assert [node.wait(280) for node in nodes] == [0, 0]
    for node in range(2):
        found = json.loads((tmp_path / f"{node}.json").read_text())
        for count, sent in found["ours"].items():
            assert sent <= (1.05 if count != "2" else 1.5) * found["ddp"]
