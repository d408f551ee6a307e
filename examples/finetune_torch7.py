"""Fine-tune a Torch7 model in PyTorch on 2 replicas, and release its weights.

python examples/finetune_torch7.py [FOLDER]

No model is downloaded: the script first writes a small `.t7` file of its own, with cudnn layers and a
DataParallelTable around them, as a Lua script on two GPUs would have left it.
"""

import argparse
import tempfile
from pathlib import Path

import digits
import numpy as np
import torch
from torch.nn.functional import nll_loss
from torch.utils.data import DataLoader

import torchrelay as tr
from torchrelay import torch7


def write_lua_model(path):
    generator = np.random.default_rng(0)

    def weights(*shape):
        weight = generator.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        return {"weight": weight.astype(np.float32), "bias": np.zeros(shape[0], np.float32)}

    planes = {"nInputPlane": 1, "nOutputPlane": 16}
    layers = [
        torch7.Object(
            "cudnn.SpatialConvolution", {**planes, "kW": 3, "kH": 3, "dW": 1, "dH": 1, **weights(16, 1, 3, 3)}
        ),
        torch7.Object("cudnn.ReLU", {"inplace": True}),
        torch7.Object("cudnn.SpatialMaxPooling", {"kW": 2, "kH": 2, "dW": 2, "dH": 2}),
        torch7.Object("nn.View", {"size": np.array([144]).view(torch7.Storage), "numElements": 144, "numInputDims": 3}),
        torch7.Object("nn.Linear", weights(10, 144)),
        torch7.Object("nn.LogSoftMax"),
    ]
    replica = torch7.Object("nn.Sequential", {"modules": layers})
    torch7.save(path, torch7.Object("nn.DataParallelTable", {"modules": [replica]}, class_version=3, preamble=[1, 2]))


def finetune(folder):
    """Returns the held-out accuracy before training, and that of the released weights."""
    torch.manual_seed(0)
    source, checkpoint, released = (
        folder / "digits.t7",
        folder / "checkpoint.safetensors",
        folder / "digits.safetensors",
    )
    write_lua_model(source)
    training_set, held_out = digits.datasets()

    model = tr.parallelize(torch7.load_module(source), devices=2)
    print(model)
    before = digits.accuracy(model, held_out)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model.train()
    for _ in range(5):
        for images, labels in DataLoader(training_set, batch_size=64, shuffle=True):
            optimizer.zero_grad()
            nll_loss(model(images), labels).backward()
            optimizer.step()
    tr.save(checkpoint, model=model, optimizer=optimizer)
    tr.unparallelize(model)
    print(tr.release(checkpoint, released, force=True))

    fresh = torch7.load_module(source)
    tr.load(released, model=fresh)
    return before, digits.accuracy(fresh, held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", help="where to keep the files (by default they are deleted)")
    with tempfile.TemporaryDirectory() as scratch:
        before, after = finetune(Path(parser.parse_args().folder or scratch))
    print(f"Held-out accuracy: {before:.1%} before, {after:.1%} after")
