"""The Trainer, Lightning and the demo on GPUs. tests/parallel/gpu_job.py has Lightning under torchrun."""

import importlib
import os
import signal

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchrelay as tr
from tests.integrations import runs

pytestmark = pytest.mark.cuda


@pytest.fixture
def count():
    return min(2, torch.cuda.device_count())


def trained(folder, devices, dropout=0.0, **settings):
    made = runs.trainer(folder, devices, runs.Tagger(dropout), **{"use_cpu": False} | settings)
    made.train()
    return made.model.weight, made.evaluate()["eval_loss"]


def test_the_trainer_equals_the_stock_one(tmp_path, count):
    found, expected = trained(tmp_path, count), trained(tmp_path, None, use_cpu=True)
    assert found[0].is_cuda
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_device=False)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_trainer_has_the_same_bits_on_any_count(tmp_path, count, precision):
    results = (trained(tmp_path, devices, 0.2, num_train_epochs=1, **{precision: True}) for devices in (1, count))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_lightning_equals_the_stock_strategy(count):
    from tests.integrations import lit

    def fitted(strategy, **settings):
        torch.manual_seed(0)
        run, model = lit.trainer(strategy, max_epochs=1, accelerator="cuda", **settings), lit.Classifier()
        run.fit(model, lit.loader(), lit.loader())
        return model.state_dict(), dict(run.callback_metrics)

    torch.testing.assert_close(fitted(lit.RelayStrategy(micro_batch_size=2), devices=count), fitted("auto", devices=1))


def test_the_demo_is_pre_empted_and_resumes_on_more_gpus(root, tmp_path, monkeypatch):
    if torch.cuda.device_count() < 3:
        pytest.skip("the demo takes three GPUs or none")
    monkeypatch.syspath_prepend(root / "examples")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)  # The demo sets it.
    demo = importlib.import_module("train_digits")
    demo.train(tmp_path / "unbroken", 1, 3)
    with register_optimizer_step_post_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(SystemExit):
        demo.train(tmp_path / "resumed", 2, 3)
    assert tr.Checkpoints(tmp_path / "resumed").resume()["step"] == 1
    demo.train(tmp_path / "resumed", 3, 3)
    found, expected = (tr.Checkpoints(tmp_path / name).resume() for name in ("resumed", "unbroken"))
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)


def test_a_pinned_loader_resumes():
    def loader():
        return tr.DataLoader(torch.arange(12), batch_size=2, shuffle=True, seed=0, pin_memory=True, num_workers=1)

    torch.zeros(1, device="cuda")  # The loader's workers are forked from a process that has started CUDA.
    expected, stopped, resumed = list(loader()), loader(), loader()
    found = [batch for _, batch in stopped.steps(2)]
    resumed.load_state_dict(stopped.state_dict())
    found += resumed
    assert all(batch.is_pinned() for batch in found)
    torch.testing.assert_close(found, expected)
