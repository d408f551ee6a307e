"""A step of a Llama of 4 layers and width 256, on 32 rows of 64 tokens and 2 devices.

The peer is the stock Trainer in a job of two ranks, on gloo over loopback with one thread each, and with
`ddp_find_unused_parameters=False`. It holds 16 rows a device, or 4 with gradient accumulation. Ours has
`global_batch_size=32` and as many rows at a time, in such a job, and with `devices=2` and no launcher. Steps are timed
as in the training benchmark, checks included.
"""

import os
import tempfile
import threading
from contextlib import ExitStack
from queue import SimpleQueue

from benchmarks.harness import Row, in_turn
from benchmarks.trainer import serve, trainer

GLOBAL, MICRO_BATCHES, LENGTH = 32, (2, 8), 64
ROUNDS = 15


def rows():
    for count in MICRO_BATCHES:
        with ExitStack() as stack:
            starts = {
                kind: stack.enter_context(trainer(kind, 2, module=__name__)) for kind in ("sharded", "relay", "ddp")
            }
            costs = in_turn({kind: start("Llama", micro_batches=count) for kind, start in starts.items()}, ROUNDS)
        for kind, where in (("sharded", "under torchrun"), ("relay", "without a launcher")):
            yield Row(f"Trainer {where}, {GLOBAL // count} rows at a time", costs[kind], "stock Trainer", costs["ddp"])


def build_trainer(setup, callback):
    import torch
    import transformers

    from torchrelay.integrations.transformers import Trainer

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(2048, (GLOBAL * 1000, LENGTH))]
    is_stock = setup.kind == "ddp"
    args = transformers.TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=GLOBAL // setup.micro_batches,
        gradient_accumulation_steps=setup.micro_batches // 2 if is_stock else 1,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    kind, options = (transformers.Trainer, {}) if is_stock else (Trainer, {"global_batch_size": GLOBAL, "devices": 2})
    built = kind(model, args, train_dataset=data, callbacks=[callback], **options)
    built.remove_callback(transformers.PrinterCallback)
    return built


def build_step(name, setup):
    """A Trainer owns its loop, so it runs on a thread that waits after every step."""
    import transformers

    orders, steps = SimpleQueue(), SimpleQueue()

    class Pause(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            steps.put(True)
            orders.get()

    def train():
        orders.get()
        try:
            build_trainer(setup, Pause).train()
        finally:
            steps.put(False)

    def step():
        orders.put(None)
        assert steps.get(), "The Trainer has stopped."

    threading.Thread(target=train, daemon=True).start()
    return step


if __name__ == "__main__":
    serve(build_step)
    os._exit(0)  # The Trainer's thread is still waiting.
