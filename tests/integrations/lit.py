"""LightningModules for the tests."""

import os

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


class Scheduled(Classifier):
    """Its rate halves after every validation but the first."""

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return sum(map(super().training_step, batch.values() if isinstance(batch, dict) else [batch]))

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # This starts the loader.
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "held_out"}}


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
    return lightning.Trainer(strategy=strategy, **{"accelerator": "cpu", "max_epochs": 2} | quiet | settings)


def with_dropout(folder, devices, resume=None):
    torch.manual_seed(1 if resume else 0)
    model, saving = Classifier(0.3), lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    run = trainer(RelayStrategy(devices, micro_batch_size=2), max_epochs=3, enable_checkpointing=True, callbacks=saving)
    run.fit(model, loader(shuffle=True), loader(), ckpt_path=resume, weights_only=True)
    return model.state_dict(), run.validate(model, loader(), verbose=False)


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.randn(4), index % 3


class Contrastive(Classifier):
    """It gathers its negatives, as for DistributedDataParallel, and makes a metric in a hook."""

    def training_step(self, batch):
        queries, keys = self(batch[0]), self.all_gather(self(batch[0].flip(1)), sync_grads=True).reshape(-1, 3)
        return functional.cross_entropy(queries @ keys.T, torch.arange(len(keys)) + self.global_rank * len(keys))

    def on_fit_start(self):
        self.made = [torchmetrics.SumMetric()]

    def on_validation_batch_end(self, _, batch, *__):
        self.made[0].update(len(batch[0]))


def with_habits_of_ddp(strategy):
    """The weights, and the rows that metrics have counted: in a hook, in a callback, and when asked after the fit."""
    lightning.seed_everything(0, workers=True, verbose=False)
    model, own, counts = Contrastive(), torchmetrics.SumMetric(), []
    callback = lightning.pytorch.callbacks.LambdaCallback(
        on_validation_batch_end=lambda _, __, ___, batch, *____: own.update(len(batch[0])),
        on_train_end=lambda *_: counts.extend([int(model.made[0].compute()), int(own.compute())]),
    )
    noise = torch.utils.data.DataLoader(Noise(), 6, num_workers=1)
    trainer(strategy, callbacks=callback, num_sanity_val_steps=0).fit(model, noise, loader())
    del os.environ["PL_SEED_WORKERS"], os.environ["PL_GLOBAL_SEED"]
    own.update(0)
    return model.state_dict(), [*counts, int(own.compute())]
