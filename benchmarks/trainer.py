"""One contender of the training benchmarks, in processes of its own. They sleep while another one is timed."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

STEP_SECONDS = 0.5  # how long one measurement trains for
_WARM_UP_STEPS = 4


@contextmanager
def trainer(kind, *, ranks=1, threads=2):
    """Yields a function from a workload's name to a contender, which returns its seconds per step."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.trainer", kind],
            env=environment | (job | {"RANK": str(rank)} if ranks > 1 else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]

    def measure(name, steps):
        for process in processes:
            print(steps, name, file=process.stdin, flush=True)
        return max(float(process.stdout.readline()) for process in processes)

    def contender(name):
        measure(name, _WARM_UP_STEPS)
        steps = max(3, round(STEP_SECONDS / measure(name, 2)))
        return lambda: measure(name, steps)

    try:
        yield contender
    finally:
        for process in processes:
            process.communicate()


def build_step(kind, name):
    import torch
    from torch import distributed, nn

    import torchrelay as tr
    from benchmarks.workloads import WORKLOADS

    torch.manual_seed(0)
    model, x, y = WORKLOADS[name]()
    labels = y
    if kind == "ddp":
        if not distributed.is_initialized():
            distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        x, labels = (tensor.chunk(2)[distributed.get_rank()] for tensor in (x, y))
    elif kind == "half":
        x, labels = x.chunk(2)[0], y.chunk(2)[0]
    elif kind == "sharded":
        tr.parallelize(model, sharded=True)
        ((x, y),) = tr.shard(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=len(x)))
    elif kind != "plain":
        tr.parallelize(model, devices=int(kind))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), tr.gather(y) if kind == "sharded" else labels).backward()
        optimizer.step()

    return step


def _serve(kind):
    built = {}
    for line in sys.stdin:
        steps, name = line.strip().split(" ", 1)
        if name not in built:
            built = {name: build_step(kind, name)}
        built[name]()  # Wakes the cores and fills the caches again, after the other contenders.
        start = time.perf_counter()
        for _ in range(int(steps)):
            built[name]()
        print((time.perf_counter() - start) / int(steps), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
