"""A shuffled epoch of 10,240 images of 32x32 pixels, with the workers' start.

The batches have 128 RGB images. "Plain" converts an image to floats. "Augmented" also pads, crops, flips and normalises
it, with numbers from torch's generator, or from torch's, NumPy's and Python's, which makes us seed all three for each
sample.
"""

import random

import numpy as np
import torch
from torch.nn import functional

import torchrelay as tr
from benchmarks.harness import Row, in_turn, timed

ROUNDS = 9


class Plain(torch.utils.data.Dataset):
    def __init__(self):
        self.images = torch.randint(256, (10_240, 3, 32, 32), dtype=torch.uint8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index].float().div(255), index % 10


class Augmented(Plain):
    mean, deviation = torch.tensor([[0.49, 0.48, 0.45], [0.25, 0.24, 0.26]])[..., None, None]

    def draw(self):
        return torch.randint(9, ()).item(), torch.randint(9, ()).item(), torch.rand(()).item()

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        top, left, coin = self.draw()
        image = functional.pad(image, (4, 4, 4, 4))[:, top : top + 32, left : left + 32]
        return ((image.flip(2) if coin < 0.5 else image) - self.mean) / self.deviation, label


class ThreeGenerators(Augmented):
    def draw(self):
        return torch.randint(9, ()).item(), np.random.randint(9), random.random()


DATASETS = {"plain": Plain, "augmented": Augmented, "augmented from three generators": ThreeGenerators}


def epoch(loader):
    return timed(lambda: sum(1 for _ in loader))


def rows():
    for name, build in DATASETS.items():
        for workers in (0, 2):
            options = {"dataset": build(), "batch_size": 128, "shuffle": True, "num_workers": workers}
            loaders = {"ours": tr.DataLoader(**options), "peer": torch.utils.data.DataLoader(**options)}
            costs = in_turn({side: epoch(loader) for side, loader in loaders.items()}, ROUNDS)
            yield Row(f"{name}, {workers} workers", costs["ours"], "torch's DataLoader", costs["peer"])
