"""This process's place in the current `torch.distributed` job, and this thread's in a parallelized call."""

import os
import sys
import threading

WORKER_VARIABLE = "TORCHRELAY_WORKER"  # Set in the worker processes that `parallelize` starts.


class _Replica(threading.local):
    rows: int | None = None  # of the shard, while this thread runs a replica


replica = _Replica()


def rank_and_size() -> tuple[int, int]:
    """The rank and the world size: the process group's, else those that `torchrun` announced, else (0, 1)."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def is_main_process() -> bool:
    """Whether this process should log and write: rank 0 under `torchrun`, and the script itself without a launcher.

    Example:
        if tr.is_main_process():
            print("saved")
    """
    return rank_and_size()[0] == 0 and WORKER_VARIABLE not in os.environ
