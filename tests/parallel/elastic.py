"""A training script for an elastic job. `python -m ... FOLDER`. On two nodes it waits after step 3, to be cut down."""

import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import torchrelay as tr
from torchrelay._job import rank_and_size


def train(folder):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    data = TensorDataset(torch.randn(40, 4), torch.randint(3, (40,)))
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    model = tr.parallelize(net, 1, micro_batch_size=3, recompute=False)
    loader, optimizer = tr.DataLoader(data, batch_size=16, shuffle=True, seed=0), torch.optim.AdamW(model.parameters())
    items = {"model": model, "optimizer": optimizer, "loader": loader, "rng": tr.RandomState()}
    run = tr.Checkpoints(folder)
    run.resume(**items)
    print(f"{rank_and_size()[1]} ranks from step {loader.step}", flush=True)
    for step, (x, y) in loader.steps(8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        run.save(step, **items)
        while step == 3 and rank_and_size()[1] == 2:
            with torch.no_grad():
                model.eval()(x)  # This fails once the other node is gone.
            (folder / "waiting").touch()
            time.sleep(0.1)


if __name__ == "__main__":
    train(Path(sys.argv[1]))
