"""One small job for each extra, which check_package.sh runs in a clean environment: `python try_extra.py EXTRA`."""

import copy
import subprocess
import sys
import warnings

import torch
from torch import nn

import torchrelay as tr


def try_torch():
    """This reaches the extra's other packages, cloudpickle and safetensors, and the softmax's way without numba."""
    model, x = tr.parallelize(nn.Linear(4, 3), devices=2), torch.randn(2, 5, 128, 128)
    tr.load("pytorch.pt", model=model)
    assert tr.verify(model, torch.randn(5, 4)).ok
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.testing.assert_close(tr.spatial_softmax(x), x.softmax(1))
    assert "pip install numba" in str(caught[0].message)
    print(tr.torch7.convert("lua.t7", "converted/", input_shape=(2, 4)))


def try_softmax():
    x = torch.randn(2, 5, 128, 128)
    torch.testing.assert_close(tr.spatial_softmax(x), x.softmax(1))
    assert "numba" in sys.modules


def try_onnx():
    print(tr.torch7.convert("lua.t7", "lua.onnx", input_shape=(2, 4)))


def try_transformers():
    import transformers

    from torchrelay.integrations.transformers import Trainer

    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    args = transformers.TrainingArguments("trainer", per_device_train_batch_size=2, max_steps=2, use_cpu=True)
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    model = transformers.GPT2LMHeadModel(config)
    assert_trains(model, Trainer(model, args, train_dataset=rows, global_batch_size=4, devices=2).train)


def try_lightning():
    import lightning

    from torchrelay.integrations.lightning import RelayStrategy

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def forward(self, x):
            return self.layer(x)

        def training_step(self, x):
            return self(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(strategy=RelayStrategy(devices=2), accelerator="cpu", max_steps=2, logger=False)
    task = Task()
    assert_trains(task, lambda: trainer.fit(task, torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4)))


def try_examples():
    subprocess.run([sys.executable, "train_digits.py", "train", "--steps=30"], check=True)
    print(tr.release("digits_run"))


def assert_trains(model, train):
    before = copy.deepcopy(next(model.parameters()))
    train()
    assert not torch.equal(before, next(model.parameters()))


if __name__ == "__main__":
    warnings.simplefilter("error", tr.TorchrelayWarning)
    globals()[f"try_{sys.argv[1]}"]()
