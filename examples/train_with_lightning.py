"""Train with Lightning on 2 devices, resume on 3, and compare the weights with a run that stayed on 1.

pip install '.[lightning]'
python examples/train_with_lightning.py
"""

import tempfile
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from torchrelay.integrations.lightning import RelayStrategy


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))

    def forward(self, points):  # runs on every device
        return self.net(points)

    def training_step(self, batch):  # sees the whole batch
        points, labels = batch
        return functional.cross_entropy(self(points), labels)

    def validation_step(self, batch):
        points, labels = batch
        self.log("accuracy", (self(points).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def quadrants(count, seed):
    """Points of the plane, labelled by whether their coordinates have the same sign."""
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (points.prod(1) > 0).long())


def train(folder, devices, epochs, resume=None):
    lightning.seed_everything(0, verbose=False)
    model = Classifier()
    trainer = lightning.Trainer(
        strategy=RelayStrategy(devices, micro_batch_size=32),
        accelerator="cuda" if torch.cuda.device_count() >= 3 else "cpu",
        max_epochs=epochs,
        callbacks=ModelCheckpoint(folder, save_last=True),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    training, validation = DataLoader(quadrants(960, 0), 96, shuffle=True), DataLoader(quadrants(200, 1), 100)
    trainer.fit(model, training, validation, ckpt_path=resume)
    print(f"Epoch {epochs} with devices={devices}: accuracy {trainer.callback_metrics['accuracy']:.3f}", flush=True)
    return model.state_dict()


def main(folder):
    train(folder / "relay", devices=2, epochs=2)
    relayed = train(folder / "relay", devices=3, epochs=4, resume=folder / "relay/last.ckpt")
    alone = train(folder / "alone", devices=1, epochs=4)
    print("The same bits as on one device:", all(torch.equal(relayed[name], alone[name]) for name in alone))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
