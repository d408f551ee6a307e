"""The data and the network that the digits examples share."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def datasets():
    """scikit-learn's 8x8 handwritten digits: four fifths to train on, and every fifth image held out."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return TensorDataset(images[~held_out], labels[~held_out]), TensorDataset(images[held_out], labels[held_out])


def network(dropout=0.0):
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Sequential(nn.Flatten(), nn.Dropout(dropout)),
        nn.Linear(64 * 4 * 4, 10),
    )


@torch.no_grad()
def accuracy(model, dataset):
    images, labels = dataset.tensors
    device = next(model.parameters()).device
    return (model.eval()(images.to(device)).argmax(1).cpu() == labels).float().mean().item()


def distance(model, other):
    """The largest difference between two models' parameters and buffers."""
    pairs = zip(model.state_dict().values(), other.state_dict().values(), strict=True)
    return max((first - second).abs().max().item() for first, second in pairs)
