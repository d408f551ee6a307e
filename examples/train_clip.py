"""A small CLIP that matches digits to captions, with its contrastive loss inside `forward`. Needs scikit-learn.

The loss relates every image of the batch to every caption. The check finds that, and says once that `forward` gets the
whole batch. The two towers still run in micro-batches on every core, and the run equals one device's.
"""

import digits
import torch
from torch import nn
from torch.nn import functional as F

import torchrelay as tr

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
CAPTIONS = torch.tensor([list(f"a {name}".ljust(7).encode()) for name in NAMES])


class Clip(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.image_tower = nn.Sequential(nn.Conv2d(1, 16, 3), nn.GELU(), nn.Flatten(), nn.Linear(16 * 6 * 6, width))
        attention = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        self.text_tower = nn.Sequential(nn.Embedding(128, width), attention, nn.Flatten(), nn.Linear(7 * width, width))
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def scores(self, images, captions):
        return F.normalize(self.image_tower(images)) @ F.normalize(self.text_tower(captions)).T * self.log_scale.exp()

    def forward(self, images, captions):
        scores, pairs = self.scores(images, captions), torch.arange(len(images))
        return (F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)) / 2


def train(training_set, *, parallel):
    torch.manual_seed(0)
    model = Clip().double()  # so that rounding hides nothing
    if parallel:
        tr.parallelize(model, micro_batch_size=16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _, (images, labels) in tr.DataLoader(training_set, batch_size=64, shuffle=True, seed=0).steps(60):
        optimizer.zero_grad()
        model(images.double(), CAPTIONS[labels]).backward()
        optimizer.step()
    return tr.unparallelize(model)


if __name__ == "__main__":
    training_set, held_out = digits.datasets()
    model, plain = (train(training_set, parallel=parallel) for parallel in (True, False))
    images, labels = held_out.tensors
    found = model.scores(images.double(), CAPTIONS).argmax(1)
    print(f"Held-out images that find their caption: {(found == labels).double().mean():.1%}")
    print(f"Largest difference from one device's weights: {digits.distance(model, plain):.1e}")
