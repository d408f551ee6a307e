"""This process's place in the current `torch.distributed` job, if there is one."""

import os
import sys


def rank_and_size() -> tuple[int, int]:
    """The rank and the world size: the process group's, else those that `torchrun` announced, else (0, 1)."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
