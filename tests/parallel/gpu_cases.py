"""Programs for GPUs, which run with workers and under torchrun."""

import copy
import os
import warnings
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import torchrelay as tr
from tests import simcuda
from tests.parallel import cases
from tests.parallel.models import Lambda

# Simulated GPUs are slow, so they run only a part of the exactness suite, each program in one way, unless this is set.
IS_THINNED = simcuda.IS_ACTIVE and "EVERY_CASE" not in os.environ
PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


def dealt(ways, names=cases.CASES):
    """Pairs of a program's name and a way to run it. A way of `None` is a turn at which one is left out."""
    names = [name for name in names if not (simcuda.IS_ACTIVE and name.startswith("sparse"))]
    if not IS_THINNED:
        return [(name, way) for way in dict.fromkeys(filter(None, ways)) for name in names]
    names = [name for name in names if not name.startswith("transformers")]  # Its import takes seconds in each process.
    return [(name, way) for turn, way in enumerate(ways) if way for name in names[turn :: len(ways)]]


@contextmanager
def deterministic():
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")


@contextmanager
def strict():
    """Nothing is repaired, and no bits differ."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", tr.TorchrelayWarning)
        warnings.filterwarnings("ignore", "micro_batch_size saves no memory")
        yield


# The same bits on any number of GPUs


class Recurrent(nn.Module):
    """cuDNN's RNNs keep a state of their own for dropout, and there is one on each side of the batch norm."""

    def __init__(self):
        super().__init__()
        self.before, self.after = (nn.GRU(8, 8, 2, batch_first=True, dropout=0.3) for _ in range(2))
        self.norm, self.head = nn.BatchNorm1d(2), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.after(self.norm(self.before(x)[0]))[0][:, -1])


def with_loss(net):
    return Lambda(lambda self, x, y: F.cross_entropy(self.net(x), y, ignore_index=0), net=net)


def attending():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.3, batch_first=True)
    return with_loss(nn.Sequential(layer, nn.Flatten(), nn.Linear(16, 4)))


MODELS = {"batch norm": Recurrent, "loss inside": attending}
SAME_BITS = [(name, precision) for name in MODELS for precision in PRECISIONS]


def train(name, precision, devices, home="cuda"):
    """Returns all that three steps leave, on the CPU."""
    torch.manual_seed(0)
    model, dtype = MODELS[name]().float(), PRECISIONS[precision]
    batches = [(torch.randn(rows, 2, 8).float(), torch.randint(1, 4, (rows,))) for rows in (11, 9, 14)]
    batches[1][1][:4] = 0
    tr.parallelize(model, devices, micro_batch_size=3).to(home)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(init_scale=1024, enabled=dtype == torch.float16)
    with deterministic(), strict():
        for x, y in ([tensor.to(home) for tensor in batch] for batch in batches):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = model(x, y) if name == "loss inside" else F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert all(state["step"] == 3 for state in optimizer.state.values()) and optimizer.state
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}, loss.item()


# What a step asks of the GPU


class Costs(NamedTuple):
    waits: int
    kernels: float  # as a multiple of those of a plain loop over this replica's micro-batches


def encoder():
    layers = (nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 4))


def convolutions():
    blocks = (layer for _ in range(6) for layer in (nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU()))
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16, 4))


def masked_mean(self, x, y):
    return (self.net(x).square().sum(1) * (y > 0)).sum() / (y > 0).sum()


LABELLED = tr.Mean(weight=lambda x, y: (y > 0).sum())
COSTED = {
    "loss outside": (encoder, {}),
    "loss inside": (lambda: with_loss(encoder()), {}),
    "loss inside, with a Mean": (lambda: with_loss(encoder()), {"combine": LABELLED}),
    "masked mean": (lambda: Lambda(masked_mean, net=encoder()), {"combine": LABELLED}),
    "batch norm": (convolutions, {}),
}


def costs(name, devices, replicas, *, rounds=4, size=2):
    """Of a step that is not checked. With one round there is no `micro_batch_size`."""
    torch.manual_seed(0)
    make, options = COSTED[name]
    plain, rows = make().float().cuda(), replicas * rounds * size
    model = tr.parallelize(copy.deepcopy(plain), devices, micro_batch_size=size if rounds > 1 else None, **options)
    x, y = torch.randn(rows, 2, 8).float().cuda(), (torch.arange(rows) % 4).cuda()

    def count(module, x, y, size):
        module.zero_grad()
        before = simcuda.counts()
        for part, labels in zip(x.split(size), y.split(size), strict=True):
            (module(part, labels) if isinstance(module, Lambda) else F.cross_entropy(module(part), labels)).backward()
        after = simcuda.counts()
        return after.waits - before.waits, after.kernels - before.kernels

    with strict():
        waits, kernels = [count(model, x, y, rows) for _ in range(3)][-1]
    return Costs(waits, kernels / count(plain, x[: rounds * size], y[: rounds * size], size)[1])
