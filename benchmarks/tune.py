"""A U-Net that ends in a log-softmax, and a ResNet-18 of half the width, in float32, against untuned copies.

Each runs on the input that it was tuned with. A training step is a forward pass, a cross-entropy loss and a backward
pass; inference is a forward pass without gradients. The U-Net has two levels and 21 classes, on 128x128 images. The
ResNet takes 64x64 images. The batch is 4 and 16 on the CPU, and 32 times that on a GPU, where each copy runs on its own
thread, because PyTorch keeps cuDNN's choice of algorithms for each thread.
"""

import copy
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.nn import functional

import torchrelay as tr
from benchmarks.harness import Row, in_turn
from benchmarks.softmax import finished

ROUNDS = 11


def convolution(inputs, outputs, size=3, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def stage(inputs, outputs):
    return nn.Sequential(convolution(inputs, outputs), nn.ReLU(), convolution(outputs, outputs), nn.ReLU())


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse, self.merge = stage(3, 16), stage(16, 32), stage(48, 16)
        self.head = nn.Sequential(nn.Conv2d(16, 21, 1), nn.LogSoftmax(dim=1))

    def forward(self, x):
        fine = self.fine(x)
        coarse = functional.interpolate(self.coarse(functional.max_pool2d(fine, 2)), scale_factor=2)
        return self.head(self.merge(torch.cat([fine, coarse], 1)))


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs))
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def residual_network():
    layers = [convolution(3, 32, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), Block(32, 32, 1), Block(32, 32, 1)]
    for width in (64, 128, 256):
        layers += [Block(width // 2, width, 2), Block(width, width, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 100), nn.LogSoftmax(dim=1))


NETWORKS = [("segmentation network", Segmenter, 4, 128), ("residual network", residual_network, 16, 64)]


def rows():
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        for name, build, batch, side in NETWORKS:
            for training in (True, False):
                torch.manual_seed(0)
                x = torch.randn(batch * (32 if device == "cuda" else 1), 3, side, side, device=device)
                costs = compare(build().to(device).train(training), x)
                case = f"{device.upper()} {name}, {'training step' if training else 'inference'}"
                yield Row(case, costs["tuned"], "untuned", costs["untuned"])


def compare(untuned, x):
    tuned, default = copy.deepcopy(untuned), torch.backends.cudnn.benchmark
    report = tr.tune(tuned, x)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        contenders = {
            "tuned": contender(tuned, x, torch.backends.cudnn.benchmark, first),
            "untuned": contender(untuned, x, default, second),
        }
        costs = in_turn(contenders, ROUNDS)
    report.undo()
    torch.backends.cudnn.benchmark = default
    return costs


def contender(model, x, autotuning, thread):
    labels = torch.zeros_like(x[:, 0] if isinstance(model, Segmenter) else x[:, 0, 0, 0], dtype=torch.int64)

    def step():
        torch.backends.cudnn.benchmark = autotuning
        with torch.set_grad_enabled(model.training), torch.autograd.set_multithreading_enabled(False):
            output = model(x)
            if model.training:
                model.zero_grad()
                functional.nll_loss(output, labels).backward()

    measure = finished(step, 3, x.device.type)
    return (lambda: thread.submit(measure).result()) if x.is_cuda else measure
