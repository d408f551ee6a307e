import inspect
import os
import signal
import sys
import time

import torch
from torch import nn

PATIENCE = 120  # seconds before a wait that must end counts as a hang


def serve(pipe, function, arguments):
    torch.set_num_threads(1)
    result = function(*arguments)
    if not inspect.isgenerator(result):
        pipe.send(result)
        return
    for value in result:
        pipe.send(value)
        pipe.recv()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def uniform(value=0.0, size=4):
    """A model whose numbers are all the same, so that a mix of two versions shows."""
    return fill(nn.ParameterList(torch.empty(size) for _ in range(3)), value)


@torch.no_grad()
def fill(model, value):
    for parameter in model.parameters():
        parameter.fill_(value)
    return model


def value_of(model):
    low, high = torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).aminmax()
    assert low == high, f"a mix of {low} and {high}"
    return low.item()


def pulled(store, size=4):
    model = uniform(-1, size)
    store.pull(model)
    return value_of(model)


class Mixed(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(7, 3)
        self.head = nn.Linear(3, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.conv = nn.Conv2d(3, 5, 3).bfloat16()
        self.norm = nn.BatchNorm2d(5).double()
        self.norm(torch.randn(2, 5, 2, 2).double())
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("phase", torch.randn(3, dtype=torch.complex128))
        self.register_buffer("count", torch.tensor(2**60 + seed))
        self.register_buffer("empty", torch.empty(0, 3))
        self.register_buffer("cache", torch.full((seed + 1,), seed), persistent=False)


def network(seed=0, *, norm=False):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(5) if norm else nn.Tanh()
    return nn.Sequential(nn.Linear(3, 5, bias=False), middle, nn.Linear(5, 2, bias=False)).double()


def batch(seed, rows=6):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(rows, width, generator=generator, dtype=torch.float64) for width in (3, 2)]


def backward(model, optimizer, data):
    x, y = (tensor.to(next(model.parameters()).device) for tensor in data)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    return loss


def train(model, optimizer, seeds):
    for seed in seeds:
        backward(model, optimizer, batch(seed))
        optimizer.step()


def assert_same(actual, expected, tolerance=0.0):
    actual, expected = (item.state_dict() if hasattr(item, "state_dict") else item for item in (actual, expected))
    torch.testing.assert_close(dict(actual), dict(expected), rtol=tolerance, atol=tolerance, check_device=False)


def die_at(point, *functions):
    """kill -9 this process before the `point`th line run in the named functions, or in the middle of a copy."""

    def copy_one_by_one(targets, sources):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def count(frame, event, argument):
        nonlocal point
        if event == "line" and (point := point - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return count

    watched = {*functions, copy_one_by_one.__qualname__}
    torch._foreach_copy_ = copy_one_by_one
    sys.settrace(lambda frame, event, argument: count if frame.f_code.co_qualname in watched else None)
