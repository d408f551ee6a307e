"""Small models for the parallel tests. Workers import this file, so it imports little."""

import re
import warnings
from contextlib import contextmanager

import torch
from torch import nn

import torchrelay as tr


class Lambda(nn.Module):
    """Runs `function(self, ...)` as its forward, with `parts` as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def refused(text):
    import pytest

    return pytest.raises(tr.TorchrelayError, match=re.escape(text))


@contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error", tr.TorchrelayWarning)
        yield


@contextmanager
def repaired(where=""):
    """The block says once that something gets the whole batch."""
    import pytest

    with pytest.warns(tr.TorchrelayWarning, match=f"{where}.* gets the whole batch") as caught:
        yield
    assert len([warning for warning in caught if "gets the whole batch" in str(warning.message)]) == 1


def mlp(inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def normed(inputs=4, outputs=3, **options):
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8, **options), nn.Tanh(), nn.Linear(8, outputs))


def observer():
    """Writes a buffer from the rows that it sees."""
    module = Lambda(lambda self, x: (self.peak.copy_(x.detach().max()), x)[1])
    module.register_buffer("peak", torch.zeros(()))
    return module


def convnet():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3),
        nn.BatchNorm2d(4),
        nn.Flatten(),
        nn.Linear(36, 3),
    )


def state(*modules):
    """All that training leaves in the modules."""
    return [
        {
            "gradients": {name: p.grad if p.grad is None else p.grad.clone() for name, p in module.named_parameters()},
            "state": {name: tensor.clone() for name, tensor in module.state_dict().items()},
        }
        for module in modules
    ]


def step(module, *args, **kwargs):
    """A forward and a backward pass, under a loss in which every sample meets every other."""
    module.zero_grad()
    output = module(*args, **kwargs)
    (output.sin().mean() + output.sum(0).square().mean()).backward()
    return output.detach(), state(module)


def triplet_loss(embeddings, labels):
    """Over all valid triplets of the batch."""
    distances = (embeddings[:, None] - embeddings[None]).square().sum(-1)
    same = labels[:, None] == labels[None]
    valid = (same & ~torch.eye(len(labels), dtype=torch.bool))[:, :, None] & ~same[:, None, :]
    return (distances[:, :, None] - distances[:, None, :] + 1).relu()[valid].mean()
