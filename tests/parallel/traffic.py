"""One machine of four ranks, in a network namespace. It counts the bytes on its link. `python -m ... NODE FOLDER`."""

import copy
import json
import multiprocessing
import os
import sys
from pathlib import Path

import psutil
import torch
from torch import distributed as dist
from torch import nn

import torchrelay as tr
from benchmarks.namespaces import LINK
from tests.parallel.models import Lambda


def sent_during(function):
    dist.barrier()
    before = psutil.net_io_counters(pernic=True)[LINK].bytes_sent
    dist.barrier()
    function()
    dist.barrier()
    return psutil.net_io_counters(pernic=True)[LINK].bytes_sent - before


def rank_main(node, local_rank, folder):
    job = {"RANK": 4 * node + local_rank, "WORLD_SIZE": 8, "GROUP_RANK": node, "MASTER_PORT": 29400}
    os.environ.update({name: str(value) for name, value in job.items()})
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    peer = nn.parallel.DistributedDataParallel(copy.deepcopy(net))
    model = Lambda(lambda self, x: self.net(x).square().mean(), net=net)
    tr.parallelize(model, combine="mean", micro_batch_size=1, check=False)

    def step(count):
        model.zero_grad()
        model(torch.ones(8 * count, 512)).backward()

    step(1)
    found = {"ours": {count: sent_during(lambda count=count: step(count)) for count in (1, 2, 4)}}
    found["ddp"] = sent_during(lambda: peer(torch.ones(1, 512)).sum().backward())
    if local_rank == 0:
        Path(folder, f"{node}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # which DistributedDataParallel would import in every rank

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank_main, args=(int(sys.argv[1]), local, sys.argv[2])) for local in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
