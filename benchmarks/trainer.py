"""One contender of the training benchmarks, in processes of its own. They sleep while another one is timed."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass

from benchmarks.harness import Row, timed
from benchmarks.namespaces import ADDRESSES, LINK

ROUND_SECONDS = 0.3  # how long a contender trains for in one round
_WARM_UP_STEPS = 4
_CHECKED_STEP = 8  # Of 1,000 steps the engine checks the first, this one, and one more like it.
# What torchrelay tells glibc, so that the peers keep their freed memory too.
_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


@dataclass(frozen=True)
class Setup:
    kind: str  # "relay", "sharded", "ddp", "plain", or "limit": a share of the batch and of the optimizer's work
    replicas: int = 1
    sync_batch_norm: bool = True
    micro_batches: int | None = None  # for "ddp" and "plain", by a hand-written loop
    loss_inside: bool = False
    batch_factor: int = 1
    compiled: bool = False


def machine():
    """The kind of device to train on, and how many replicas it has room for."""
    import torch

    if torch.cuda.is_available():
        return "cuda", torch.cuda.device_count()
    return "cpu", min(16, len(os.sched_getaffinity(0)))


def launch(module, kind, replicas, *arguments, threads=None, machines=None, **options):
    """The processes of one contender: one for each replica, unless it starts its own. `machines` have a rank each."""
    ranks = replicas if kind in ("sharded", "ddp", "limit") else 1
    threads = threads or (1 if ranks > 1 else len(os.sched_getaffinity(0)))
    environment = {**_ALLOCATOR, **os.environ, "OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
    with socket.create_server(("127.0.0.1", 0)) as probe:  # What torchrun sets for a job on one machine.
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GROUP_WORLD_SIZE": "1"}
        job |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    if machines:
        job |= {"MASTER_ADDR": ADDRESSES[0], "GROUP_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": LINK}
    return [
        subprocess.Popen(
            [*(machines[rank] if machines else ()), sys.executable, "-m", module, *arguments],
            env=environment
            | ({"LOCAL_RANK": str(rank)} if ranks > 1 else {})
            | ({"GROUP_RANK": str(rank)} if machines else {})
            | (job | {"RANK": str(rank)} if ranks > 1 and kind != "limit" else {}),
            **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options},
        )
        for rank in range(ranks)
    ]


class Contender:
    """Each call trains for a round, and returns the seconds of a step in a run of 1,000.

    The engine checks three of those steps, but more than that share of our few. So they are timed apart.
    """

    def __init__(self, train, *, checks):
        self._train, self._checks = train, checks
        first = list(train(_CHECKED_STEP if checks else _WARM_UP_STEPS))
        self._first, self._checked, self._plain = first[0], first[-1], first[1:-1]
        self._steps = max(1, round(ROUND_SECONDS / statistics.median(self._plain)))

    def __call__(self):
        self._plain += (seconds := list(self._train(self._steps)))
        extra = 3 * max(0, self._checked - statistics.median(self._plain)) if self._checks else 0
        return statistics.median(seconds) + extra / 1000

    def cost_of_checks(self, name):
        """Rows for 1,000 steps, and for the first. That has the start-up too, unless another contender came before."""
        plain = statistics.median(self._plain)
        checked = self._first + 2 * self._checked + 997 * plain
        yield Row(f"1,000 steps with the check: {name}", [checked], "unchecked steps", [1000 * plain])
        yield Row(f"The first step: {name}", [self._first], "an unchecked step", [plain])


@contextlib.contextmanager
def trainer(kind, replicas=1, threads=None, module=__name__, machines=None):
    """Yields a function from a workload's name and `Setup`'s options to a `Contender`."""
    processes = launch(module, kind, replicas, threads=threads, machines=machines)

    def contender(name, **options):
        def train(steps):
            order = json.dumps([name, asdict(Setup(kind, replicas, **options)), steps])
            for process in processes:
                print(order, file=process.stdin, flush=True)
            return map(max, zip(*(json.loads(process.stdout.readline()) for process in processes), strict=True))

        return Contender(train, checks=kind in ("relay", "sharded"))

    try:
        yield contender
    finally:
        for process in processes:
            process.stdin.close()
        for process in processes:
            process.wait()


def build_step(name, setup):
    import torch
    from torch import distributed, nn

    import torchrelay as tr
    from benchmarks.workloads import TINY, WORKLOADS, WithLoss, cross_entropy

    device, rank = machine()[0], int(os.environ.get("LOCAL_RANK", "0"))
    if device == "cuda":
        torch.cuda.set_device(rank)
    torch.manual_seed(0)
    model, *batch = (WORKLOADS | TINY)[name]()
    factor = setup.batch_factor * max(1, setup.replicas // 2) * (8 if device == "cuda" else 1)
    x, y = (torch.cat([tensor] * factor).to(device) for tensor in batch)
    inside = setup.loss_inside or "loss inside" in name
    model = (WithLoss(model) if inside else model).to(device)
    size, stepped = setup.micro_batches and len(x) // setup.micro_batches, list(model.parameters())
    if setup.kind in ("relay", "sharded"):
        options = {
            "sync_batch_norm": setup.sync_batch_norm,
            "micro_batch_size": size,
            "combine": "mean" if inside else 0,
        }
        tr.parallelize(model, setup.replicas, sharded=setup.kind == "sharded", **options)
        ((x, y),) = tr.shard([(x, y)], model)
        size = None
    elif setup.kind != "plain":
        x, y = (tensor.tensor_split(setup.replicas)[rank] for tensor in (x, y))
    if setup.kind == "limit":  # A vector as long as this replica's share of the weights stands in for them.
        stepped = [nn.Parameter(torch.zeros(sum(map(torch.numel, stepped)) // setup.replicas, device=device))]
        stepped[0].grad = torch.ones_like(stepped[0])
    elif setup.kind == "ddp" and setup.replicas > 1:
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if device == "cuda" else "gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(stepped, lr=1e-4, fused=True)
    run, no_sync = torch.compile(model) if setup.compiled else model, getattr(model, "no_sync", contextlib.nullcontext)
    parts = list(zip(x.split(size), y.split(size), strict=True)) if size else [(x, y)]

    def step():
        model.zero_grad()
        for index, (x, y) in enumerate(parts, 1):
            with no_sync() if index < len(parts) else contextlib.nullcontext():
                loss = run(x, y) if inside else cross_entropy(run(x), tr.gather(y) if setup.kind == "sharded" else y)
                (loss / len(parts) if size else loss).backward()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return step


def serve(build):
    """Run the steps that `trainer` orders. `build` takes a name and a `Setup`, and returns a step."""
    built = {}
    for line in sys.stdin:
        name, options, steps = json.loads(line)
        if (key := (name, Setup(**options))) not in built:
            built = {other: step for other, step in built.items() if other[0] == name} | {key: build(*key)}
        print(json.dumps([timed(built[key])() for _ in range(steps)]), flush=True)


if __name__ == "__main__":
    serve(build_step)
