"""Train twice, unbroken on 1 device and then on 2 resumed on 3, and release the same weights bit for bit.

python examples/train_digits.py                                     # the whole story
python examples/train_digits.py train --devices 2 --steps 100       # one stage; run it again to go on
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

import torchrelay as tr

STEPS = 240


def say(text):
    if tr.is_main_process():
        print(text, flush=True)


def train(folder, devices, steps):
    """An ordinary one-device loop. Only the lines that mention `tr` or `run` are new."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.device_count() >= 3 else "cpu"
    torch.backends.cudnn.deterministic = True
    training_set, held_out = digits.datasets()
    loader = tr.DataLoader(training_set, batch_size=72, shuffle=True, seed=0)
    # Batch norm makes the micro-batches wait for each other, so there is nothing to gain by recomputing.
    model = tr.parallelize(digits.network(dropout=0.25), devices=devices, micro_batch_size=24, recompute=False)
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    run = tr.Checkpoints(folder, every=30, preemption=True)
    items = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader, "rng": tr.RandomState()}
    run.resume(**items)
    for step, (images, labels) in loader.steps(steps):
        optimizer.zero_grad()
        loss = cross_entropy(model.train()(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        schedule.step()
        if run.should_save(step) or step == steps:
            run.save(step, **items)
            say(f"  step {step:3}: loss {loss.item():.6f}, held-out accuracy {digits.accuracy(model, held_out):.1%}")


def gradient_distance(model, images, labels):
    """How far the gradient on 3 replicas is from one device's, relative to its size, in float64."""
    gradients = []
    for each in (copy.deepcopy(model), tr.parallelize(copy.deepcopy(model), devices=3)):
        cross_entropy(each.double().train()(images.double()), labels).backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in each.parameters()]))
    return ((gradients[1] - gradients[0]).norm() / gradients[0].norm()).item()


def python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True)


def whole_story(folder):
    for title, name, devices, steps in (
        ("Training unbroken on 1 device", "unbroken", 1, STEPS),
        ("Training on 2 devices, and stopping in mid-epoch", "resumed", 2, 90),
        ("Resuming in a new process on 3 devices", "resumed", 3, STEPS),
    ):
        say(title)
        python(__file__, "train", f"--folder={folder / name}", f"--devices={devices}", f"--steps={steps}")

    released = [folder / "unbroken.safetensors", folder / "resumed.safetensors"]
    for path in released:
        python("-m", "torchrelay", "release", path.with_suffix(""), "-o", path)
    first, second = map(load_file, released)  # Nothing of torchrelay is needed to load these.
    same = sum(torch.equal(tensor, second[name]) for name, tensor in first.items())
    say(f"The same in both releases, bit for bit: {same} of {len(first)} tensors")

    model, (_, held_out) = digits.network(), digits.datasets()
    model.load_state_dict(second)
    say(f"Held-out accuracy: {digits.accuracy(model, held_out):.1%}")
    say(f"Gradient's distance from one device's: {gradient_distance(model, *held_out[:100]):.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", nargs="?", choices=["train"], help="train only (the default under torchrun)")
    parser.add_argument("--folder", default="digits_run", help="where `train` keeps its checkpoints")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=STEPS)
    options = parser.parse_args()
    if options.stage == "train" or "RANK" in os.environ:
        train(options.folder, options.devices, options.steps)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            whole_story(Path(scratch))
