"""Data sets and samplers as people write them."""

import random

import numpy as np
import torch


class Augmented(torch.utils.data.Dataset):
    """A sample is its index and a draw from each global generator."""

    def __init__(self, length=22):
        self.length, self.reads = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(index)
        return torch.tensor([index, torch.rand(()), np.random.randn(), random.gauss(0, 1)], dtype=torch.float64)


class Drawn(torch.utils.data.Dataset):
    def __init__(self, draw, length=16):
        self.draw, self.length = draw, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.draw()


class Buckets:
    """Batches of several sizes, drawn lazily from all three generators."""

    def __init__(self, length=22):
        self.length = length

    def __iter__(self):
        keys = np.random.permutation(self.length).tolist()
        while keys:
            size = random.randint(1, 3) + int(torch.randint(2, ()))
            yield keys[:size]
            del keys[:size]


class ShuffledInPlace:
    def __init__(self):
        self.keys = list(range(22))

    def __iter__(self):
        random.shuffle(self.keys)
        return iter(self.keys)


class CountsItsEpochs:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(22))


class HoldsAGenerator:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return (int(self.rng.integers(22)) for _ in range(22))


class Endless:
    def __iter__(self):
        while True:
            yield random.randrange(22)


def noisy_collate(samples):
    return torch.stack(samples) + torch.rand(()) + random.random() + np.random.rand()


class Rows(torch.utils.data.IterableDataset):
    """A stream that knows nothing of workers. A row is its number and a draw from each of four generators."""

    reads = 0  # in this process, by all copies

    def __init__(self, length=45):
        self.length, self.rng = length, np.random.default_rng()

    def row(self, number):
        Rows.reads += 1
        draws = torch.rand(()).item(), np.random.randn(), random.gauss(0, 1), self.rng.random()
        return torch.tensor([number, *draws], dtype=torch.float64)

    def numbers(self):
        return range(self.length)

    def __iter__(self):
        return map(self.row, self.numbers())


class DividedRows(Rows):
    """Its parts differ in length."""

    num_shards = 3

    def numbers(self):
        info = torch.utils.data.get_worker_info()
        return range(*(self.length * (info.id + end) ** 2 // info.num_workers**2 for end in (0, 1)))


class ResumableRows(DividedRows):
    done = 0

    def __iter__(self):
        for number in self.numbers()[self.done :]:
            self.done += 1
            yield self.row(number)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]
