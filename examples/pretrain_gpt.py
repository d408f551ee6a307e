"""Pre-train a small GPT on a stream of JSONL shards, through pre-emptions, and end with an unbroken run's bits.

    python examples/pretrain_gpt.py

It needs `datasets`, and writes its own shards. It trains once without a break. Then it trains again as a job that is
sent SIGTERM three times, and that comes back with other numbers of devices and workers.

To run one such job yourself, also under torchrun: python examples/pretrain_gpt.py --folder FOLDER
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import torchrelay as tr

CONTEXT, WIDTH, STEPS = 32, 48, 60
WORDS = ["the cat", "a dog", "my aunt", "our robot"], ["eats", "paints", "hides"], ["a fish", "the moon", "two hats"]
# Devices, loader workers, and the step in which the signal comes. The first epoch ends between the first two stops.
LAUNCHES = [(2, 0, 11), (1, 2, 37), (3, 1, 50), (1, 0, None)]


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        block = {"dim_feedforward": 4 * WIDTH, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, dropout=0.1, **block) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def write_shards(folder):
    """Every rank may do this at once, so each file gets its name only when it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(4):
        choose, draft = random.Random(shard).choice, folder / f"{os.getpid()}.draft"
        texts = [" ".join(" ".join(map(choose, WORDS)) + "." for _ in range(1 + index % 4)) for index in range(70)]
        draft.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        draft.replace(folder / f"{shard}.jsonl")


def pack(documents):
    """Join the documents' bytes, with a 0 after each, and cut them into blocks."""
    tokens = [token for text in documents["text"] for token in (*text.encode(), 0)]
    return {"tokens": [tokens[at : at + CONTEXT + 1] for at in range(0, len(tokens) - CONTEXT, CONTEXT)]}


def train(folder, devices, workers, stop=None):
    import datasets  # Here, the processes that only run the model need not import it.

    write_shards(folder / "shards")
    files = sorted(map(str, (folder / "shards").glob("*.jsonl")))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    stream = stream.map(pack, batched=True, batch_size=35, remove_columns="text").with_format("torch")
    loader = tr.DataLoader(stream, batch_size=16, shuffle_buffer=48, seed=0, num_workers=workers)

    torch.manual_seed(0)
    model = tr.parallelize(GPT(), devices, micro_batch_size=4, sharded=True)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    items = {"model": model, "optimizer": optimizer, "loader": loader, "rng": tr.RandomState()}
    run = tr.Checkpoints(folder / "run", every=STEPS, preemption=True)
    run.resume(**items)
    for step, batch in tr.shard(loader, model).steps(STEPS):
        if step == stop:
            os.kill(os.getpid(), signal.SIGTERM)  # as a scheduler would
        tokens = batch["tokens"]
        loss = functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tr.gather(tokens[:, 1:]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if run.should_save(step):
            if tr.is_main_process():
                print(f"  step {step}, epoch {loader.epoch}: loss {loss.item():.4f}", flush=True)
            run.save(step, **items)


def launch(folder, devices, workers, stop=None):
    print(f"devices: {devices}, loader workers: {workers}", flush=True)
    options = [f"--folder={folder}", f"--devices={devices}", f"--workers={workers}", f"--stop={stop or 0}"]
    # The same bits need the same number of threads. Local files need nothing from the Hugging Face Hub.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    status = subprocess.run([sys.executable, __file__, *options], env=environment).returncode
    if status != (128 + signal.SIGTERM if stop else 0):
        sys.exit(f"The job ended with status {status}.")


def demonstrate(folder):
    print("An unbroken run")
    launch(folder / "unbroken", 1, 0)
    print("A run that is pre-empted")
    for devices, workers, stop in LAUNCHES:
        launch(folder / "pre-empted", devices, workers, stop)
    first, second = (tr.load(tr.Checkpoints(folder / name / "run").paths[-1]) for name in ("unbroken", "pre-empted"))
    same = sum(torch.equal(tensor, second["model"][name]) for name, tensor in first["model"].items())
    print(f"Equal bit for bit: {same} of {len(first['model'])} tensors")
    sys.exit(same != len(first["model"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="run one job, which resumes from this folder")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--stop", type=int, help="the step in which the job sends itself SIGTERM")
    arguments = parser.parse_args()
    if arguments.folder:
        train(arguments.folder, arguments.devices, arguments.workers, arguments.stop)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            demonstrate(Path(scratch))
