"""A VQ-VAE on digits, whose codebook is a moving average over each batch. Needs scikit-learn.

The check finds that the codebook's state depends on the rows, and says once that this layer gets the whole batch. The
encoder and the decoder still run in micro-batches on every core, and the run equals one device's.
"""

import digits
import torch
from torch import nn
from torch.nn import functional as F

import torchrelay as tr


class Codebook(nn.Module):
    def __init__(self, codes, width):
        super().__init__()
        self.register_buffer("sums", 0.1 * torch.randn(codes, width))
        self.register_buffer("counts", torch.ones(codes, 1))

    def forward(self, latents):
        vectors, codes = latents.detach().movedim(1, -1), self.sums / self.counts
        flat = vectors.flatten(0, -2)
        chosen = F.one_hot(torch.cdist(flat, codes).argmin(1), len(codes)).to(flat.dtype)
        if self.training:
            self.sums.lerp_(chosen.T @ flat, 0.05)
            self.counts.lerp_(chosen.sum(0)[:, None], 0.05)
        return (chosen @ codes).view_as(vectors).movedim(-1, 1)


class VqVae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 16, 4, 2, 1), nn.GELU(), nn.Conv2d(16, 4, 1))
        self.codebook = Codebook(32, 4)
        self.decoder = nn.Sequential(nn.Conv2d(4, 16, 1), nn.GELU(), nn.ConvTranspose2d(16, 1, 4, 2, 1))

    def forward(self, images):
        latents = self.encoder(images)
        codes = self.codebook(latents)
        return self.decoder(latents + (codes - latents).detach()), F.mse_loss(latents, codes)


def train(training_set, *, parallel):
    torch.manual_seed(0)
    model, errors = VqVae().double(), []  # in float64, so that rounding hides nothing
    if parallel:
        tr.parallelize(model, micro_batch_size=16)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _, (images, _) in tr.DataLoader(training_set, batch_size=64, shuffle=True, seed=0).steps(60):
        optimizer.zero_grad()
        reconstruction, commitment = model(images.double())
        error = F.mse_loss(reconstruction, images.double())
        (error + 0.25 * commitment).backward()
        optimizer.step()
        errors.append(error.item())
    return model, errors


if __name__ == "__main__":
    training_set, _ = digits.datasets()
    (model, errors), (plain, _) = (train(training_set, parallel=parallel) for parallel in (True, False))
    print(f"Reconstruction error: {errors[0]:.3f} at first, and {errors[-1]:.3f} after {len(errors)} steps")
    print(f"Largest difference from one device's weights: {digits.distance(model, plain):.1e}")
