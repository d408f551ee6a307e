"""LightningModules for the tests."""

import lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional

from torchrelay.integrations.lightning import RelayStrategy


class Classifier(lightning.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 3))
        self.counts = torchmetrics.classification.MulticlassStatScores(3, average="micro")

    def forward(self, x):
        return self.net(x) * (1 + self.global_step / 4 + self.current_epoch)

    def training_step(self, batch):
        loss = functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        scores = self.forward(batch[0])
        self.counts.update(scores, batch[1])
        self.log("held_out", functional.cross_entropy(scores, batch[1]))

    def on_validation_epoch_end(self):
        self.log("samples", self.counts.compute()[-1].float())
        self.counts.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch):
        noise = torch.randn(len(batch[0]), 2)
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(sign * (self.critic(batch[0]) - self.critic(self.generator(noise))).mean())
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.generator, self.critic)]


def loader(shuffle=False):
    generator = torch.Generator().manual_seed(0)
    data = torch.randn(17, 4, generator=generator), torch.randint(3, (17,), generator=generator)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), 6, shuffle=shuffle)


def trainer(strategy, **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(strategy=strategy, accelerator="cpu", **{"max_epochs": 2} | quiet | settings)


def with_dropout(folder, devices, resume=None):
    torch.manual_seed(1 if resume else 0)
    model, saving = Classifier(0.3), lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    run = trainer(RelayStrategy(devices, micro_batch_size=2), max_epochs=3, enable_checkpointing=True, callbacks=saving)
    run.fit(model, loader(shuffle=True), loader(), ckpt_path=resume, weights_only=True)
    return model.state_dict(), run.validate(model, loader(), verbose=False)
