"""The same training steps in a job of two ranks on gloo over loopback, with one thread each.

Ours uses `sharded=True`, `shard` and `gather(labels)`, with the loss outside the module. The peer is
DistributedDataParallel, whose batch norm sees half the batch and exchanges nothing; ours exchanges statistics twice in
each layer. The contenders are timed in turn for half a second each.
"""

from benchmarks.harness import Row, in_turn
from benchmarks.trainer import trainer
from benchmarks.training import ROUNDS
from benchmarks.workloads import WORKLOADS


def rows():
    with trainer("sharded", ranks=2, threads=1) as ours, trainer("ddp", ranks=2, threads=1) as ddp:
        for name in WORKLOADS:
            costs = in_turn({"ours": ours(name), "DDP": ddp(name)}, ROUNDS)
            group = "" if "batch norm" in name else "sharded, without batch norm"
            yield Row(name, costs["ours"], "DDP", costs["DDP"], group=group)
