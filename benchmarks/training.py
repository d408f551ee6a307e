"""A training step (forward, cross-entropy, backward, Adam) with `parallelize(model, devices=2)` on the CPU, in float32.

The peers have the same global batch and optimizer: DistributedDataParallel on gloo with two ranks of one thread, and
one process that uses both cores. DDP is used as it comes, so its batch norm sees half the batch and exchanges nothing.
The limit is one thread that trains on half the batch while the other core is idle. The contenders are separate
processes, timed in turn for half a second each. Ours includes keeping freed memory in the process, which the peers
and the limit do not do. The rows for one replica alternate single steps of two copies of the model in one process.
Their noise is far larger than what one replica costs, which the last row shows alone.
"""

from functools import partial

import torch

import torchrelay as tr
from benchmarks.harness import Row, in_turn, timed
from benchmarks.trainer import build_step, trainer
from benchmarks.workloads import WORKLOADS

ROUNDS = 9


def rows():
    costs = {}
    with (
        trainer("2") as ours,
        trainer("ddp", ranks=2, threads=1) as ddp,
        trainer("plain") as one,
        trainer("half", threads=1) as limit,
    ):
        for name in WORKLOADS:
            contenders = {"ours": ours(name), "DDP": ddp(name), "one process": one(name), "limit": limit(name)}
            costs[name] = in_turn(contenders, ROUNDS)
    for peer in ("DDP", "one process"):
        for name, cost in costs.items():
            yield Row(name, cost["ours"], peer, cost[peer], limit=cost["limit"], group=f"2 replicas against {peer}")
    for name in WORKLOADS:
        cost = in_turn({kind: timed(build_step(kind, name)) for kind in ("1", "plain")}, 3 * ROUNDS)
        yield Row(f"One replica: {name}", cost["1"], "plain module", cost["plain"], group="one replica")
    x, modules = torch.zeros(1), {"1": tr.parallelize(torch.nn.Identity(), 1), "plain": torch.nn.Identity()}
    cost = in_turn({kind: timed(partial(module, x), 10_000) for kind, module in modules.items()}, ROUNDS)
    yield Row("One replica: a call that does nothing", cost["1"], "plain module", cost["plain"])
