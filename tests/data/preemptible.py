"""The manual's pre-emptible job. At the step `--stop`, it says so and waits for the scheduler's signal."""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torchrelay as tr

STEPS = 24


class Images(torch.utils.data.Dataset):
    def __init__(self):
        self.images = torch.randn(54, 1, 6, 6, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index] + 0.1 * torch.randn(1, 6, 6)
        image = image.roll(np.random.randint(-1, 2), 1)
        return image.flip(2) if random.random() < 0.5 else image, index % 3


def network():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.Flatten(), nn.Linear(64, 3)
    return nn.Sequential(*layers)


def wait_for_signal(folder):
    """In the middle of a step, with the loader reading ahead."""
    if tr.is_main_process():
        Path(folder, "waiting").touch()
    while not Path(folder, "signalled").exists():
        time.sleep(0.01)


def train(folder, devices, workers, sharded, stop=None):
    torch.manual_seed(0)
    model = tr.parallelize(network(), devices, micro_batch_size=4, sharded=sharded, recompute=False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    loader = tr.DataLoader(Images(), batch_size=16, shuffle=True, seed=0, num_workers=workers)
    items = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader, "rng": tr.RandomState()}
    run = tr.Checkpoints(Path(folder, "run"), every=STEPS // 2, preemption=True)
    run.resume(**items)
    for step, (x, y) in (tr.shard(loader, model) if sharded else loader).steps(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), tr.gather(y) if sharded else y)
        if step == stop:
            wait_for_signal(folder)
        loss.backward()
        optimizer.step()
        schedule.step()
        if run.should_save(step):
            run.save(step, **items)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    for name, default in {"devices": 1, "workers": 0, "sharded": 0, "stop": None}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    train(arguments.folder, arguments.devices, arguments.workers, bool(arguments.sharded), arguments.stop)
