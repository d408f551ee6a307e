import copy

import numpy as np
import torch
from torch import nn

import torchrelay as tr


class Net(nn.Module):
    def __init__(self, *, seed=0, classes=3, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(16, classes)

    def forward(self, x):
        return self.head(self.drop(self.body(x)))


class Tied(nn.Module):
    def __init__(self, *, seed=0, tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.out = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        if tied:
            self.out.weight = self.embed.weight


def data_parallel(module):
    """The wrapper alone: its constructor would move `module` to a machine's only GPU."""
    wrapper = nn.DataParallel(nn.Identity())
    wrapper.module = module
    return wrapper


def train(model, optimizer, steps, scheduler=None):
    """Batches depend on the step alone, so that any run can take any step."""
    like = next(model.parameters())
    for step in steps:
        x = torch.randn(7, 2, 4, 4, generator=torch.Generator().manual_seed(step)).to(like)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def trained(seed=0, steps=2, **options):
    model = Net(seed=seed, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))
    train(model, optimizer, range(steps))
    return model, optimizer


def states(*objects):
    return copy.deepcopy([each.state_dict() for each in objects])


def raw(tensor):
    return bytes(tensor.detach().cpu().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8).tolist())


def assert_same(actual, expected):
    """Equal in type and to the last bit, all the way down."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape, raw(actual)) == (expected.dtype, expected.shape, raw(expected))
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, set | frozenset):
        assert _spelled(actual) == _spelled(expected)
    else:
        assert repr(actual) == repr(expected)


def _spelled(value):
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_spelled, value)))
    return repr(tuple(map(_spelled, value))) if isinstance(value, tuple) else repr(value)


def flip_bit(path, position):
    flipped = path.read_bytes()[position] ^ 1
    with open(path, "r+b") as file:
        file.seek(position % path.stat().st_size)
        file.write(bytes([flipped]))


class Language(nn.Module):
    """Tied weights, and sizes that leave uneven shards and empty ones."""

    def __init__(self, *, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 4, dtype=torch.float64)
        self.block = nn.Sequential(nn.Linear(4, 10), nn.Tanh(), nn.Linear(10, 4)).double()
        self.gate = nn.Linear(4, 1, dtype=torch.float64)
        self.out = nn.Linear(4, 7, bias=False, dtype=torch.float64)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.block(self.embed(tokens))
        return self.out(hidden * self.gate(hidden).sigmoid())


def train_language(model, optimizer, steps):
    """Every rank sees the whole batch, so that any way of sharding has the same gradients."""
    for step in steps:
        tokens = torch.randint(7, (6,), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()
        optimizer.step()


def language_run(folder, model, until, **options):
    optimizer, run = torch.optim.AdamW(model.parameters(), lr=0.01), tr.Checkpoints(folder, **options)
    state = run.resume(model=model, optimizer=optimizer)
    train_language(model, optimizer, range(state["step"] if state else 0, until))
    run.save(until, model=model, optimizer=optimizer)
    run.wait()
