"""A fit that is resumed has the bits of the unbroken one, which are those of Lightning's own strategy."""

import os
import signal
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils import data

import torchrelay as tr

pytestmark = pytest.mark.slow

ROWS = [(row, index % 3) for index, row in enumerate(torch.randn(12, 4, generator=torch.Generator().manual_seed(0)))]


class Noisy(data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index][0] + torch.randn(4), ROWS[index][1]


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Counting(data.Sampler):
    """A sampler that counts its own epochs."""

    epoch = 0

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        self.epoch += 1
        return iter(torch.arange(len(ROWS)).roll(self.epoch).tolist())


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(ROWS, 4)


@pytest.fixture
def fit(tmp_path):
    """Trains 3 epochs of 3 batches. A run that is not resumed saves after every batch, validation and epoch."""
    import lightning

    from tests.integrations import lit

    class Saver(lightning.Callback):
        def save(self, trainer, when):
            batches = trainer.fit_loop.epoch_loop.batch_progress.total.processed
            trainer.save_checkpoint(tmp_path / f"{when}-{batches}")

        def on_train_batch_end(self, trainer, *_):
            self.save(trainer, "batch")

        def on_validation_end(self, trainer, _):
            self.save(trainer, "validation")

        def on_train_epoch_end(self, trainer, _):
            self.save(trainer, "epoch")

    def fit(loader, start=None, *, stock=False, validation=lit.loader, callbacks=(), **settings):
        torch.manual_seed(1 if start else 0)
        model, callbacks = lit.Scheduled(0.3), [*callbacks, *[Saver()] * (not start and not stock and not callbacks)]
        run = lit.trainer("auto" if stock else lit.RelayStrategy(1), max_epochs=3, callbacks=callbacks, **settings)
        run.fit(model, loader(), validation(), ckpt_path=start and tmp_path / start, weights_only=True)
        return model.state_dict(), run.optimizers[0].param_groups[0]["lr"], run.global_step

    return fit


def shuffled(rows=ROWS, **options):
    return lambda: data.DataLoader(rows, 4, shuffle=True, **options)


EVERYWHERE = "batch-1 batch-3 validation-3 epoch-3 batch-5 epoch-6"
CASES = {
    "draws in the caller": (shuffled(Noisy()), EVERYWHERE, {}),
    "a generator": (lambda: shuffled(generator=torch.Generator().manual_seed(3))(), "batch-4 epoch-6", {}),
    "max_steps": (shuffled(), "batch-3 epoch-3 batch-4", {"max_steps": 8}),
    "validation in mid-epoch": (shuffled(), "batch-5 validation-5", {"val_check_interval": 2}),
    "accumulation": (shuffled(), "batch-4", {"accumulate_grad_batches": 2}),
    "reloading": (shuffled(), "epoch-3 batch-4", {"reload_dataloaders_every_n_epochs": 1}),
    "short epochs": (shuffled(), "batch-3 epoch-4", {"limit_train_batches": 2}),
    "workers that draw": (shuffled(Noisy(), num_workers=1), "batch-8", {}),
    "persistent workers": (shuffled(num_workers=1, persistent_workers=True), "batch-2 batch-5 epoch-6", {}),
    "two loaders": (lambda: {"long": shuffled()(), "short": shuffled(ROWS[:8])()}, "batch-2 batch-3 batch-4", {}),
    "a stream": (lambda: data.DataLoader(Stream(ROWS), 4), "batch-1 batch-3 epoch-3 batch-5", {}),
    "a stateful loader": (stateful, "batch-2 batch-3 epoch-3", {}),
    "ours": (lambda: tr.DataLoader(Noisy(), 4, shuffle=True, seed=0), EVERYWHERE, {}),
    "ours on a stream": (lambda: tr.DataLoader(Stream(Noisy()), 4, seed=0), "batch-1 batch-3 epoch-3 batch-5", {}),
}


@pytest.mark.parametrize(("loader", "starts", "settings"), CASES.values(), ids=CASES)
def test_a_resume_is_exact(fit, loader, starts, settings):
    warnings.filterwarnings("ignore", ".*was read again")
    whole = fit(loader, **settings)
    torch.testing.assert_close(whole, fit(loader, stock=True, **settings), rtol=0, atol=0)
    for start in starts.split():
        torch.testing.assert_close(fit(loader, start, **settings), whole, rtol=0, atol=0, msg=start)


def test_persistent_workers_in_validation(fit):
    options = {"validation": lambda: data.DataLoader(ROWS, 12, num_workers=1, persistent_workers=True)}
    torch.testing.assert_close(fit(shuffled(), **options), fit(shuffled(), "epoch-3", **options), rtol=0, atol=0)


@pytest.mark.parametrize("how", ["signal", "should_stop"])
@pytest.mark.parametrize("step", [3, 5])
def test_a_run_that_is_stopped(fit, tmp_path, how, step):
    from lightning.pytorch import callbacks
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    def stop(trainer, *_):
        if trainer.global_step == step and how == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        trainer.should_stop |= trainer.global_step == step and how == "should_stop"

    savers = [callbacks.OnExceptionCheckpoint(tmp_path, "last"), callbacks.LambdaCallback(on_before_backward=stop)]
    if how == "signal":
        with pytest.raises(SIGTERMException):
            fit(shuffled(), callbacks=savers, enable_checkpointing=True, default_root_dir=tmp_path)
    else:
        fit(shuffled(), callbacks=[callbacks.ModelCheckpoint(tmp_path, "last"), savers[1]], enable_checkpointing=True)
    torch.testing.assert_close(fit(shuffled(), "last.ckpt"), fit(shuffled(), stock=True), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("loader", "start", "message"),
    [
        (
            shuffled(Noisy(), num_workers=1, persistent_workers=True),
            "epoch-3",
            "persistent_workers=True.*torchrelay.Data",
        ),
        (lambda: data.DataLoader(Stream(Noisy()), 4), "batch-5", "global generators.*torchrelay.DataLoader"),
        (lambda: data.DataLoader(ROWS, 4, sampler=Counting()), "epoch-6", "set_epoch"),
    ],
)
def test_a_loader_that_cannot_be_resumed_is_named(fit, loader, start, message):
    fit(loader)
    with pytest.raises(tr.MismatchError, match=message):
        fit(loader, start)


def test_slurms_signal_waits_for_the_batch_and_a_save_inside_one_is_refused(fit, tmp_path, monkeypatch):
    from lightning.pytorch import callbacks
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    def interrupt(trainer, *_):
        if trainer.global_step == 4:
            trainer.save_checkpoint(tmp_path / "inside")
            os.kill(os.getpid(), signal.SIGUSR1)

    commands = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", commands.append)
    settings = {"plugins": SLURMEnvironment(), "default_root_dir": tmp_path}
    whole = fit(shuffled(), callbacks=[callbacks.LambdaCallback(on_before_backward=interrupt)], **settings)
    assert commands == [["scontrol", "requeue", "7"]]
    torch.testing.assert_close(fit(shuffled(), "hpc_ckpt_1.ckpt"), whole, rtol=0, atol=0)
    with pytest.raises(tr.MismatchError, match="inside a step"):
        fit(shuffled(), "inside")


@pytest.mark.parametrize("kind", [data.DataLoader, tr.DataLoader])
def test_a_checkpoint_of_another_strategy_goes_on_at_its_place(tmp_path, kind):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.integrations import lit

    def weights(strategy, start=None, **settings):
        torch.manual_seed(0)
        loader = kind(ROWS, 4, shuffle=kind is tr.DataLoader)
        lit.trainer(strategy, **settings).fit(model := lit.Classifier(), loader, ckpt_path=start, weights_only=True)
        return model.state_dict()

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = weights("auto", callbacks=saving, enable_checkpointing=True)
    for step in 3, 4:
        torch.testing.assert_close(weights(lit.RelayStrategy(1), tmp_path / f"step={step}.ckpt"), whole)


def test_a_checkpoint_of_release_0_2(fit):
    from tests.integrations import lit

    models = []
    for strategy, start in ("auto", None), (lit.RelayStrategy(1), Path(__file__).with_name("lightning-0.2.0.ckpt")):
        torch.manual_seed(bool(start))
        models.append(lit.Classifier(0.3))
        lit.trainer(strategy).fit(
            models[-1], lit.loader(shuffle=True), lit.loader(), ckpt_path=start, weights_only=True
        )
    torch.testing.assert_close(*(model.state_dict() for model in models))
