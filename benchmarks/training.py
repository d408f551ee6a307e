"""A float32 step with fused AdamW, the check included, against DistributedDataParallel (DDP) on the same global batch.
Our batch norm sees the whole batch and DDP's does not; the means that are "like for like" use `sync_batch_norm=False`.

Ours is `parallelize(model, devices=N)`, and then `sharded=True` in a job of N ranks on loopback. N is the number of
GPUs, or else of cores up to 16; the batches are as named for 2 CPU replicas, and grow with N. The peers have the same
optimizer and allocator settings. DDP has one thread a rank, and one process has all the cores. The limit is N
independent processes of one thread, each with its share of the batch and of the optimizer's work, at the same time. A
round's cost is the median of its steps. The engine checks three steps in 1,000, so the checked steps are timed apart
and added in that proportion.
"""

from contextlib import ExitStack

from benchmarks.harness import Row, in_turn
from benchmarks.trainer import machine, trainer
from benchmarks.workloads import WORKLOADS

ROUNDS = 7


def rows():
    device, most = machine()
    prefix = "CUDA " if device == "cuda" else ""
    for replicas in sorted({min(2, most), most}):
        for row in _several(replicas) if replicas > 1 else _one():
            yield Row(**vars(row) | {"case": prefix + row.case})


def _one():
    with trainer("relay") as ours, trainer("plain") as plain:
        for name in WORKLOADS:
            costs = in_turn({"ours": ours(name), "plain": plain(name)}, ROUNDS)
            yield Row(name, costs["ours"], "plain module", costs["plain"], group="one replica")


def _several(replicas):
    costs = {}
    with ExitStack() as stack:
        kinds = {
            kind: stack.enter_context(trainer(kind, replicas)) for kind in ("relay", "sharded", "ddp", "plain", "limit")
        }
        for name in WORKLOADS:
            contenders = {kind: start(name) for kind, start in kinds.items()}
            if "batch norm" in name:
                contenders |= {
                    f"{kind}, no sync": kinds[kind](name, sync_batch_norm=False) for kind in ("relay", "sharded")
                }
            costs[name] = in_turn(contenders, ROUNDS)
    for kind, title in (("relay", f"{replicas} replicas"), ("sharded", f"{replicas} ranks")):
        for name, cost in costs.items():
            if "batch norm" in name:
                yield Row(f"{title}: {name}, synchronised", cost[kind], "DDP", cost["ddp"], limit=cost["limit"])
            ours, suffix = (
                (cost[f"{kind}, no sync"], ", not synchronised") if "batch norm" in name else (cost[kind], "")
            )
            group = f"{title} against DDP, like for like"
            yield Row(f"{title}: {name}{suffix}", ours, "DDP", cost["ddp"], limit=cost["limit"], group=group)
    for name, cost in costs.items():
        group = f"{replicas} replicas against one process"
        yield Row(f"{replicas} replicas: {name}", cost["relay"], "one process", cost["plain"], group=group)
