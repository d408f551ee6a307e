"""A step of transformers' Trainer: a Llama of 4 layers and width 256, with AdamW, on 32 rows of 64 tokens.

The peer is the stock Trainer in a `torchrun` job of two ranks, on gloo over loopback with one thread each, and with
`ddp_find_unused_parameters=False`. It holds 16 rows a device, or 4 with gradient accumulation. Ours has
`global_batch_size=32` and as many rows at a time, in the same job, and then with `devices=2` and no launcher. The
figures are steps 9 to 14 of one run. They leave out the self-checks at steps 1, 2, 4, 8, 16 and so on, each of which
costs about one step more.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import Row

GLOBAL, MICRO_BATCHES, LENGTH = 32, (16, 4), 64
WARM_UP, STEPS = 8, 14


def step_seconds(micro, *, relayed):
    import torch
    import transformers

    from torchrelay.integrations.transformers import Trainer

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            times.append(time.perf_counter())

    times = []
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(2048, (GLOBAL * STEPS, LENGTH))]
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=micro,
            gradient_accumulation_steps=1 if relayed else GLOBAL // micro // 2,
            max_steps=STEPS,
            ddp_find_unused_parameters=False,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        kind, options = (
            (Trainer, {"global_batch_size": GLOBAL, "devices": 2}) if relayed else (transformers.Trainer, {})
        )
        trainer = kind(model, args, train_dataset=data, callbacks=[Clock], **options)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [end - start for start, end in pairwise(times[WARM_UP - 1 :])]


def rows():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "costs.json")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*torchrun, "-m", "benchmarks.integrations", results], env=environment, check=True)
        costs = json.loads(results.read_text())
    for micro, (ours, stock) in zip(MICRO_BATCHES, costs, strict=True):
        yield Row(f"Trainer under torchrun, {micro} rows at a time", ours, "stock Trainer", stock)
    alone = step_seconds(MICRO_BATCHES[0], relayed=True)
    yield Row(f"Trainer without a launcher, {MICRO_BATCHES[0]} rows at a time", alone, "stock Trainer", costs[0][1])


if __name__ == "__main__":
    found = [[step_seconds(micro, relayed=relayed) for relayed in (True, False)] for micro in MICRO_BATCHES]
    if os.environ["RANK"] == "0":
        Path(sys.argv[1]).write_text(json.dumps(found))
