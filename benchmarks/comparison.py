"""Does the number of devices change the result? Runs every cell of the README's table: `make comparison`.

Each tool trains a small float64 network for two epochs, on 1 CPU rank and on 2, with the same seed, the same unshuffled
data and 8 rows a step. A cell is the largest difference between the two runs' parameters. Each tool is set up as its
manual shows, with no collective written by hand. The peers' SyncBatchNorm needs GPUs, so it is not used.
"""

import itertools
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchrelay as tr

BATCH, STEPS_AN_EPOCH, STEPS, STOP = 8, 4, 8, 2


@dataclass(frozen=True)
class Case:
    rows: int = BATCH * STEPS_AN_EPOCH
    layer: str = "Identity"
    contrastive: bool = False

    def build(self):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(self.rows, 6), torch.randn(self.rows, 3))
        middle = nn.Dropout(0.5) if self.layer == "Dropout" else getattr(nn, self.layer)(16)
        return data, nn.Sequential(nn.Linear(6, 16), middle, nn.Tanh(), nn.Linear(16, 3))

    def loss(self, output, y):
        return F.cross_entropy(output @ y.T, torch.arange(len(y))) if self.contrastive else F.mse_loss(output, y)


RESUMED = "Stopped in mid-epoch on 2, resumed on 1"
CASES = {
    "A mean loss, with even batches": Case(),
    "A last batch of 7 rows": Case(rows=BATCH * STEPS_AN_EPOCH - 1),
    "Batch norm": Case(layer="BatchNorm1d"),
    "An in-batch contrastive loss": Case(contrastive=True),
    "Dropout": Case(layer="Dropout"),
}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def epochs(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


# Each of these trains up to step `stop`, from the checkpoint in `folder` if there is one, and leaves one there.


def with_torchrelay(case, folder, stop):
    data, model = case.build()
    tr.parallelize(model, micro_batch_size=4, recompute=False)
    loader, optimizer, run = tr.DataLoader(data, batch_size=BATCH, seed=0), sgd(model), tr.Checkpoints(folder)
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
    loader = DataLoader(data, BATCH // dist.get_world_size(), sampler=DistributedSampler(data, shuffle=False))
    optimizer, start, path = sgd(model), 0, folder / "last.pt"
    if path.exists():
        state = torch.load(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        start = state["step"]
    wrapped = nn.parallel.DistributedDataParallel(model)
    for x, y in itertools.islice(epochs(loader), start, stop):
        optimizer.zero_grad()
        case.loss(wrapped(x), y).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": stop}, path)
    return model


def with_accelerate(case, folder, stop):
    from accelerate import Accelerator, DataLoaderConfiguration

    data, model = case.build()
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    wrapped, optimizer, loader = accelerator.prepare(model, sgd(model), DataLoader(data, BATCH))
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

        def training_step(self, batch):
            return case.loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self)

    ranks, path = dist.get_world_size(), folder / "last.ckpt"
    trainer = lightning.Trainer(
        accelerator="cpu", devices=ranks, strategy="ddp", precision="64-true", max_steps=stop, barebones=True
    )
    loader = DataLoader(data, BATCH // ranks, sampler=DistributedSampler(data, shuffle=False))
    trainer.fit(Task(), loader, ckpt_path=path if path.exists() else None)
    trainer.save_checkpoint(path)
    return model


TOOLS = {"torchrelay": with_torchrelay, "DDP": with_ddp, "Accelerate": with_accelerate, "Lightning": with_lightning}


def run_rank(root):
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo")
    ranks, results = dist.get_world_size(), {}
    for tool, train in TOOLS.items():
        runs = [(name, case, root / tool / f"{name} {ranks}", STEPS) for name, case in CASES.items()]
        runs.append((RESUMED, Case(), root / tool / RESUMED, STOP if ranks == 2 else STEPS))
        for name, case, folder, stop in runs:
            folder.mkdir(parents=True, exist_ok=True)
            results[tool, name] = nn.utils.parameters_to_vector(train(case, folder, stop).parameters()).detach()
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
    return "same bits" if torch.equal(found, expected) else f"{(found - expected).abs().max():.0e}"


def main():
    with tempfile.TemporaryDirectory() as root:
        two, one = run_job(2, Path(root)), run_job(1, Path(root))
    print(f"| | {' | '.join(TOOLS)} |\n|{' --- |' * (len(TOOLS) + 1)}")
    for name in CASES:
        print(f"| {name} | {' | '.join(cell(two[tool, name], one[tool, name]) for tool in TOOLS)} |")
    unbroken = next(iter(CASES))
    print(f"| {RESUMED} | {' | '.join(cell(one[tool, RESUMED], one[tool, unbroken]) for tool in TOOLS)} |")


if __name__ == "__main__":
    run_rank(Path(sys.argv[1])) if dist.is_torchelastic_launched() else main()
