"""Training runs that must have the same bits on any number of replicas, given a `micro_batch_size`."""

import random
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import torchrelay as tr
from tests.parallel.models import Lambda


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 + 0.1 * torch.randn_like(gradient) + 0.1 * random.random())


class Encoder(nn.Module):
    """Draws in every way there is."""

    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3, batch_first=True)
        self.rnn = nn.GRU(16, 16, 2, batch_first=True, dropout=0.3)
        self.sometimes, self.head = nn.Linear(16, 16), nn.utils.parametrizations.spectral_norm(nn.Linear(16, 4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        x = self.rnn(NoisyGradient.apply(self.attention(x)))[0].mean(1)
        x = x + self.sometimes(x) * torch.rand(len(x), 1).lt(0.7) * torch.tensor([[random.random()] for _ in x])
        return self.head(x + torch.from_numpy(np.random.randn(*x.shape)).to(x) / self.calls)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv1d(6, 8, 3, padding=1), nn.Linear(8, 4)
        self.block = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Conv1d(8, 8, 3, padding=1))
        self.norm = nn.InstanceNorm1d(8, track_running_stats=True)

    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = x + self.block(x)
        return self.head(self.norm(x).amax(2))


def with_loss(net):
    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y, ignore_index=0)

    return Lambda(forward, net=net)


def mixing():
    """Drops a layer once a batch, and centres the rows, so only the layers around that are cut."""

    def forward(self, x):
        x = self.encoder(x)
        if random.random() < 0.5:
            x = x + self.sometimes(F.dropout(x, 0.2))
        return self.head(x - x.mean(0))

    return Lambda(forward, encoder=Encoder(), sometimes=nn.Linear(4, 4), head=nn.Linear(4, 4))


def reentrant():
    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = checkpoint(self.block, x, use_reentrant=True)
        return (x - tr.all_sum(x.sum(0)) / tr.all_sum(len(x))).mean(1)

    return Lambda(forward, stem=nn.Linear(16, 4), block=nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2)))


def sparse():
    return Lambda(lambda self, x: self.words(x.argmax(2)).mean(1), words=nn.Embedding(16, 4, sparse=True))


LABELLED = tr.Mean(weight=lambda x, y: (y != 0).sum())


@dataclass
class Run:
    make: object
    options: dict = field(default_factory=dict)
    autocast: bool = False
    dtype: torch.dtype = torch.float32

    @property
    def has_loss(self):
        return "combine" in self.options


RUNS = {
    "encoder": Run(Encoder),
    "encoder_kept": Run(Encoder, {"recompute": False}),
    "encoder_autocast": Run(Encoder, autocast=True),
    "loss_inside": Run(lambda: with_loss(Encoder()), {"combine": LABELLED}),
    "loss_inside_autocast": Run(lambda: with_loss(Residual()), {"combine": LABELLED, "sync_batch_norm": False}, True),
    "batch_norm": Run(Residual),
    "batch_norm_autocast": Run(Residual, autocast=True),
    "own_statistics": Run(Residual, {"sync_batch_norm": False}),
    "bfloat16": Run(Residual, {"sync_batch_norm": False}, dtype=torch.bfloat16),
    "reentrant_and_all_sum": Run(reentrant),
    "sparse": Run(sparse),
    "repaired": Run(mixing),
}
SIZES = [20, 14, 2, 5]  # 7 uneven micro-batches; 5; and fewer than there are replicas
STEPS = range(len(SIZES))


def train(name, devices, *, sharded=False, steps=STEPS, file=None):
    """Returns all that the steps leave. With `file`, they go on from it if it exists, and end by saving to it."""
    run = RUNS[name]
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = run.make().to(run.dtype)
    batches = [(torch.randn(rows, 6, 16).to(run.dtype), torch.randint(1, 4, (rows,))) for rows in SIZES]
    batches[0][1][:4] = 0
    tr.parallelize(model, devices, micro_batch_size=3, sharded=sharded, **run.options)
    optimizer = (torch.optim.SparseAdam if name == "sparse" else torch.optim.AdamW)(model.parameters(), lr=0.01)
    items = {"model": model, "optimizer": optimizer, "rng": tr.RandomState()}
    if file is not None and file.exists():
        calls = tr.load(file, **items)["calls"]
        for layer in model.modules():
            layer.calls = calls
    for x, y in (batches[step] for step in steps):
        labels = y
        if sharded:
            loader = DataLoader(TensorDataset(x, y), batch_size=len(x), generator=torch.Generator())
            ((x, y),) = tr.shard(loader, model)
            labels = tr.gather(y)
        optimizer.zero_grad()
        with warnings.catch_warnings(), torch.autocast("cpu") if run.autocast else nullcontext():
            warnings.simplefilter("error", tr.TorchrelayWarning)
            warnings.filterwarnings("ignore", "micro_batch_size saves no memory|.*does all its work on one")
            warnings.filterwarnings("ignore" if name == "repaired" else "error", ".*gets the whole batch")
            output = model(x, y) if run.has_loss else model(x).float()
        if not run.has_loss:
            output = F.cross_entropy(output, labels) + (output @ output.T).logsumexp(1).mean()
        (output / 3).backward()
        if name != "sparse":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    if file is not None:
        tr.save(file, calls=steps.stop, **items)
    return model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
