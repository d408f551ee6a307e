"""Train on 2 devices, resume on 3 in a new process, and release the weights for any machine.

python examples/train_digits.py                                     # the whole story
python examples/train_digits.py train --devices 2 --epochs 4        # one stage; run it again to go on
torchrun --nproc-per-node 2 examples/train_digits.py train          # the same code, with ranks as the replicas
"""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import digits
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import torchrelay as tr

EPOCHS = 12


def say(text):
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def train(folder, devices, epochs):
    """An ordinary one-device loop. Only the lines that mention `tr` or `run` are new."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.device_count() >= devices else "cpu"
    training_set, held_out = digits.datasets()
    loader = DataLoader(training_set, batch_size=64, shuffle=True)
    model = tr.parallelize(digits.network().to(device), devices=devices)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    run = tr.Checkpoints(folder)
    items = {"model": model, "optimizer": optimizer, "schedule": schedule, "rng": tr.RandomState()}
    state = run.resume(**items)
    for epoch in range(state["step"] if state else 0, epochs):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            loss = cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        schedule.step()
        say(f"  epoch {epoch + 1:2}: loss {loss.item():.4f}, held-out accuracy {digits.accuracy(model, held_out):.1%}")
        run.save(epoch + 1, **items)


def gradient_distance(model, images, labels):
    """How far the gradient on 3 replicas is from one device's, relative to its size, in float64."""
    gradients = []
    for each in (copy.deepcopy(model), tr.parallelize(copy.deepcopy(model), devices=3)):
        cross_entropy(each.double().train()(images.double()), labels).backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in each.parameters()]))
    return ((gradients[1] - gradients[0]).norm() / gradients[0].norm()).item()


def whole_story(folder):
    run, released = folder / "run", folder / "digits.safetensors"
    for title, devices, epochs in (("Training", 2, EPOCHS // 2), ("Resuming in a new process", 3, EPOCHS)):
        say(f"{title} on {devices} devices")
        stage = ["train", f"--folder={run}", f"--devices={devices}", f"--epochs={epochs}"]
        subprocess.run([sys.executable, __file__, *stage], check=True)

    say("Releasing")
    subprocess.run([sys.executable, "-m", "torchrelay", "release", run, "-o", released], check=True)
    model = digits.network()
    model.load_state_dict(load_file(released))  # Nothing of torchrelay is needed from here on.

    _, held_out = digits.datasets()
    checkpoint = max(run.glob("*.safetensors"))
    say(f"Held-out accuracy: {digits.accuracy(model, held_out):.1%}")
    say(f"Size: {checkpoint.stat().st_size:,} bytes as a checkpoint, {released.stat().st_size:,} bytes released")
    say(f"Gradient's distance from one device's: {gradient_distance(model, *held_out[:100]):.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", nargs="?", choices=["train"], help="train only (the default under torchrun)")
    parser.add_argument("--folder", default="digits_run", help="where `train` keeps its checkpoints")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    options = parser.parse_args()
    if options.stage == "train" or "RANK" in os.environ:
        train(options.folder, options.devices, options.epochs)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            whole_story(Path(scratch))
