"""A small model for `tune` to work on."""

import torch
from torch import nn

import torchrelay as tr

LAYOUT, SOFTMAX, CUDNN = "channels-last weights", "torchrelay's softmax", "cuDNN autotuning"


def network(*extra):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), *extra, nn.Conv2d(8, 10, 3), nn.Softmax(1))


def images(device="cpu"):
    return torch.randn(4, 3, 12, 12, generator=torch.Generator().manual_seed(1)).to(device)


def switched_on(model):
    layout = any(p.dim() > 3 and not p.is_contiguous() for p in model.parameters())
    softmax = any(isinstance(layer, tr.SpatialSoftmax) for layer in model.modules())
    return {name for name, on in [(LAYOUT, layout), (SOFTMAX, softmax), (CUDNN, torch.backends.cudnn.benchmark)] if on}
