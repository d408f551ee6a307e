"""A training script for shard and gather that loses its last rank once. `python -m ... FOLDER [STEP TO DIE AT]`."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import torchrelay as tr
from tests.parallel.models import normed


def train(folder, fatal_epoch=None):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(23, 4).double(), torch.randint(3, (23,)))
    model = tr.parallelize(normed().double(), sharded=True)
    items = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, 0.9), "rng": tr.RandomState()}
    run, died = tr.Checkpoints(folder / "run"), folder / "died"
    state = run.resume(**items)
    start = state["step"] if state else 0
    print(f"from epoch {start}", flush=True)
    for epoch in range(start, 6):
        for x, y in tr.shard(DataLoader(data, batch_size=7, shuffle=True)):
            items["optimizer"].zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), tr.gather(y))
            if (
                epoch == fatal_epoch
                and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
                and not died.exists()
            ):
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            items["optimizer"].step()
        run.save(epoch + 1, **items)


if __name__ == "__main__":
    train(Path(sys.argv[1]), *map(int, sys.argv[2:]))
