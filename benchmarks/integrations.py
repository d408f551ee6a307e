"""A step of transformers' Trainer: a Llama of 4 layers and width 256, with AdamW, on 32 rows of 64 tokens.

The peer is the stock Trainer in a `torchrun` job of two ranks, on gloo over loopback with one thread each, with 4 rows
a device and 4 steps of gradient accumulation. Ours has `global_batch_size=32` and the same 4 rows at a time, in the
same job, and then with `devices=2` and no launcher. Each figure is a run's mean over steps 3 to 6, and so includes one
of our self-checks. In the job the contenders take turns.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row, in_turn

ROUNDS = 3
GLOBAL, MICRO, LENGTH = 32, 4, 64
WARM_UP, STEPS = 2, 6


def seconds_per_step(*, relayed):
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
            per_device_train_batch_size=MICRO,
            gradient_accumulation_steps=1 if relayed else GLOBAL // MICRO // 2,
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
    return (times[-1] - times[WARM_UP - 1]) / (STEPS - WARM_UP)


def rows():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "costs.json")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*torchrun, "-m", "benchmarks.integrations", results], env=environment, check=True)
        costs = json.loads(results.read_text())
    yield Row("Trainer under torchrun, 2 ranks", costs["ours"], "stock Trainer", costs["stock"])
    alone = [seconds_per_step(relayed=True) for _ in range(ROUNDS)]
    yield Row("Trainer with devices=2, no launcher", alone, "stock Trainer under torchrun", costs["stock"])


if __name__ == "__main__":
    contenders = {"ours": lambda: seconds_per_step(relayed=True), "stock": lambda: seconds_per_step(relayed=False)}
    found = in_turn(contenders, ROUNDS)
    if os.environ["RANK"] == "0":
        Path(sys.argv[1]).write_text(json.dumps(found))
