"""The models that the training benchmarks time. Each builder returns a model, and a batch of inputs and labels."""

from itertools import pairwise

import torch
from torch import nn


def mlp():
    sizes = (1024, 2048, 2048)
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(2048, 10)), torch.randn(256, 1024), torch.randint(10, (256,))


def convnet():
    layers = []
    for inputs, outputs, stride in ((3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return model, torch.randn(64, 3, 32, 32), torch.randint(10, (64,))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 256)
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(256, 10)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)).mean(1))


def transformer():
    return Encoder(), torch.randint(1000, (32, 64)), torch.randint(10, (32,))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(64, 256)
        self.head = nn.Linear(256, 10)

    def forward(self, x):
        hidden = None
        for frame in x.unbind(1):
            hidden = self.cell(frame, hidden)
        return self.head(hidden)


def gru():
    return Recurrent(), torch.randn(64, 100, 64), torch.randint(10, (64,))


WORKLOADS = {
    "MLP, 6M parameters, batch 256": mlp,
    "5 convolutions with batch norm, batch 64": convnet,
    "4-layer transformer encoder, batch 32 x 64": transformer,
    "GRUCell loop of 100 steps, batch 64": gru,
}
