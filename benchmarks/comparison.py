"""Does the number of devices change the result? Runs every cell of the README's table: `make comparison`.

Each tool trains a small float64 network for 8 steps of 8 rows, on 1 CPU rank and on 2, with the same seed. A cell is
the largest difference between the two runs' parameters. Each tool is set up as its manual shows, with no collective
written by hand. The peers' SyncBatchNorm needs GPUs, so it is not used. Only the stream is shuffled: it is one of
`datasets`, which the peers shuffle with its own `shuffle`. In the last row, FSDP2 and `torch.distributed.checkpoint`
take the place of DDP and `torch.save`.
"""

import itertools
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import datasets
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

import torchrelay as tr

BATCH, STEPS_AN_EPOCH, STEPS, STOP, BUFFER = 8, 4, 8, 2, 16


class Centre(nn.Identity):
    def forward(self, x):
        return x - x.mean(0)


@dataclass(frozen=True)
class Case:
    rows: int = BATCH * STEPS_AN_EPOCH
    layer: Callable[[int], nn.Module] = nn.Identity
    contrastive: bool = False
    stream: bool = False
    fsdp: bool = False
    resumed: bool = False  # stopped on 2 ranks, and finished on 1

    def build(self):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(self.rows, 6), torch.randn(self.rows, 3))
        if self.stream:
            data = datasets.Dataset.from_dict({"row": torch.cat(data.tensors, 1).tolist()}).to_iterable_dataset(4)
        return data, nn.Sequential(nn.Linear(6, 16), self.layer(16), nn.Tanh(), nn.Linear(16, 3))

    def collate(self, rows):
        return list(torch.tensor([row["row"] for row in rows]).split(6, 1)) if self.stream else default_collate(rows)

    def peers_loader(self, data, *, whole=False):
        """This rank's part of the data, or the `whole` of it for a tool that divides it."""
        rank, ranks = (0, 1) if whole else (dist.get_rank(), dist.get_world_size())
        if self.stream:
            own = split_dataset_by_node(data.shuffle(seed=0, buffer_size=BUFFER), rank, ranks)
            return DataLoader(own, BATCH // ranks, collate_fn=self.collate)
        return DataLoader(data, BATCH // ranks, sampler=None if whole else DistributedSampler(data, shuffle=False))

    def loss(self, output, y):
        return F.cross_entropy(output @ y.T, torch.arange(len(y))) if self.contrastive else F.mse_loss(output, y)


CASES = {
    "A mean loss, with even batches": Case(),
    "A last batch of 7 rows": Case(rows=BATCH * STEPS_AN_EPOCH - 1),
    "Batch norm": Case(layer=nn.BatchNorm1d),
    "Another layer that mixes samples": Case(layer=Centre),
    "An in-batch contrastive loss": Case(contrastive=True),
    "Dropout": Case(layer=lambda _: nn.Dropout(0.5)),
    "Stopped in mid-epoch on 2, resumed on 1": Case(resumed=True),
    "Likewise, on a shuffled stream": Case(rows=BATCH * STEPS, stream=True, resumed=True),
    "Likewise, sharded by FSDP2": Case(fsdp=True, resumed=True),
}


def shard_weights(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def sharded_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def epochs(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


# Each of these trains up to step `stop`, from the checkpoint in `folder` if there is one, and leaves one there.


def with_torchrelay(case, folder, stop):
    data, model = case.build()
    tr.parallelize(shard_weights(model) if case.fsdp else model, micro_batch_size=4, recompute=False)
    loader = tr.DataLoader(data, BATCH, collate_fn=case.collate, seed=0, shuffle_buffer=BUFFER * case.stream)
    optimizer, run = sgd(model), tr.Checkpoints(folder)
    items = {"model": model, "optimizer": optimizer, "loader": loader, "rng": tr.RandomState()}
    run.resume(**items)
    for _, (x, y) in loader.steps(stop):
        optimizer.zero_grad()
        case.loss(model(x), y).backward()
        optimizer.step()
    run.save(stop, **items)
    return model


def with_ddp(case, folder, stop):
    """DDP has no checkpoints of its own, so this uses `torch.save`, and skips the batches that were done."""
    data, model = case.build()
    loader, path = case.peers_loader(data), folder / "last"
    wrapped = shard_weights(model) if case.fsdp else nn.parallel.DistributedDataParallel(model)
    optimizer, start = sgd(model), STOP if path.exists() else 0
    if start and case.fsdp:
        dcp.load(state := sharded_state(model, optimizer), checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    elif start:
        state = torch.load(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    for x, y in itertools.islice(epochs(loader), start, stop):
        optimizer.zero_grad()
        case.loss(wrapped(x), y).backward()
        optimizer.step()
    if case.fsdp:
        dcp.save(sharded_state(model, optimizer), checkpoint_id=path)
    elif dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return model


def with_accelerate(case, folder, stop):
    from accelerate import Accelerator, DataLoaderConfiguration, FullyShardedDataParallelPlugin

    data, model = case.build()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, sync_module_states=False) if case.fsdp else None
    accelerator = Accelerator(
        cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True), fsdp_plugin=plugin
    )
    if case.fsdp and accelerator.distributed_type != "FSDP":  # It passes over the plugin on CPUs.
        return None
    wrapped, optimizer, loader = accelerator.prepare(model, sgd(model), case.peers_loader(data, whole=True))
    start = STOP if (folder / "state").exists() else 0
    if start:
        accelerator.load_state(str(folder / "state"))
    batches = itertools.chain(accelerator.skip_first_batches(loader, start), epochs(loader))
    for x, y in itertools.islice(batches, stop - start):
        optimizer.zero_grad()
        accelerator.backward(case.loss(wrapped(x), y))
        optimizer.step()
    accelerator.save_state(str(folder / "state"))
    return model


def with_lightning(case, folder, stop):
    import lightning

    data, model = case.build()

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def configure_model(self):
            if case.fsdp:
                fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return case.loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self)

    ranks, path = dist.get_world_size(), folder / "last.ckpt"
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(ranks, 1) if case.fsdp else "ddp"
    precision = "32-true" if case.fsdp else "64-true"  # That strategy refuses the second, and the first casts nothing.
    trainer = lightning.Trainer(
        accelerator="cpu", devices=ranks, strategy=strategy, precision=precision, max_steps=stop, barebones=True
    )
    loader = case.peers_loader(data)
    trainer.fit(Task(), loader, ckpt_path=path if path.exists() else None)
    trainer.save_checkpoint(path)
    return model


TOOLS = {"torchrelay": with_torchrelay, "DDP": with_ddp, "Accelerate": with_accelerate, "Lightning": with_lightning}


def weights_of(model):
    if model is None:
        return None
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
    return nn.utils.parameters_to_vector(whole).detach()


def run_rank(root):
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo")
    ranks, results = dist.get_world_size(), {}
    for (tool, train), (name, case) in itertools.product(TOOLS.items(), CASES.items()):
        runs = {"two": STOP if case.resumed else STEPS} if ranks == 2 else {"one": STEPS}
        if ranks == 1 and case.resumed:
            runs["two"] = STEPS
        for run, stop in runs.items():
            (folder := root / tool / name / run).mkdir(parents=True, exist_ok=True)
            results[tool, name, run] = weights_of(train(case, folder, stop))
    if dist.get_rank() == 0:
        torch.save(results, root / f"{ranks}.pt")
    dist.barrier()


def run_job(ranks, root):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*launcher, f"--nproc-per-node={ranks}", "-m", __spec__.name, root], env=environment, check=True)
    return torch.load(root / f"{ranks}.pt")


def cell(found, expected):
    if found is None:
        return "needs GPUs"
    return "same bits" if torch.equal(found, expected) else f"{float(f'{(found - expected).abs().max():.0e}'):g}"


def main():
    with tempfile.TemporaryDirectory() as root:
        results = run_job(2, Path(root)) | run_job(1, Path(root))  # A resumed run's end replaces its start.
    print(f"| | {' | '.join(TOOLS)} |\n|{' --- |' * (len(TOOLS) + 1)}")
    for name in CASES:
        cells = [cell(results[tool, name, "two"], results[tool, name, "one"]) for tool in TOOLS]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    run_rank(Path(sys.argv[1])) if dist.is_torchelastic_launched() else main()
