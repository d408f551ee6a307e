"""The models that the training benchmarks time. Each builder returns a model, and a batch of inputs and labels."""

from functools import partial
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


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential(*projection) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet18():
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    blocks = [Block(a, b, b // a) for a, b in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))]
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    return model, torch.randn(16, 3, 128, 128), torch.randint(1000, (16,))


class Decoder(nn.Module):
    def __init__(self, words=2000, width=256, length=128):
        super().__init__()
        self.embed, self.positions = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 4, nn.LayerNorm(width), enable_nested_tensor=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens):
        hidden = self.layers(self.embed(tokens) + self.positions, self.mask, is_causal=True)
        return hidden @ self.embed.weight.T


def gpt():
    return Decoder(), torch.randint(2000, (16, 128)), torch.randint(2000, (16, 128))


def cross_entropy(scores, labels):
    return nn.functional.cross_entropy(scores.flatten(0, -2), labels.flatten())


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, labels):
        return cross_entropy(self.model(x), labels)


WORKLOADS = {
    "MLP, 6M parameters, batch 256": mlp,
    "5 convolutions with batch norm, batch 64": convnet,
    "4-layer transformer encoder, batch 32 x 64": transformer,
    "GRUCell loop of 100 steps, batch 64": gru,
    "ResNet-18 with batch norm, batch 16 x 128 x 128": resnet18,
    "4-layer GPT, batch 16 x 128, loss inside": gpt,
}


def _tiny(layers, normed):
    blocks = [[nn.Linear(8, 8), *([nn.BatchNorm1d(8)] if normed else []), nn.Tanh()] for _ in range(layers)]
    return nn.Sequential(*(layer for block in blocks for layer in block)), torch.randn(16, 8), torch.randint(8, (16,))


# Their kernels take next to no time, so that a step shows the cost of the Python around them.
TINY = {
    "100 tiny tensors": partial(_tiny, 50, normed=False),
    "7 tiny batch norms": partial(_tiny, 7, normed=True),
    "56 tiny batch norms": partial(_tiny, 56, normed=True),
}
