"""Fully fine-tune a language model under FSDP2. Stop it on 2 ranks, finish on 3, and get an unbroken run's bits.

pip install '.[transformers]'
torchrun --nproc-per-node 2 examples/finetune_fsdp.py run    # After a step or two, send it SIGTERM.
torchrun --nproc-per-node 3 examples/finetune_fsdp.py run
python examples/finetune_fsdp.py unbroken                    # one process, and nothing sharded
torchrelay diff run-released unbroken-released
"""

import argparse
import os

import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import cached_file

import torchrelay as tr

SENTENCES = [
    "The relay hands the baton to the next runner.",
    "Train on two devices.",
    "Resume on three, and nothing changes but the speed.",
    "No rank holds the whole model.",
    "A checkpoint should open anywhere.",
    "The relay hands the baton on, and the race goes on.",
    "Release to any machine.",
]
DEVICE = "cuda" if torch.cuda.device_count() >= 3 else "cpu"


def sharded_model(name):
    """Each rank reads only its own shards of the pretrained weights."""
    with init_empty_weights():  # Buffers, such as rotary frequencies, do get their values.
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
    model.tie_weights()
    mesh = dist.init_device_mesh(DEVICE, (int(os.environ["WORLD_SIZE"]),))
    for block in [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    loaded = tr.load(cached_file(name, "model.safetensors"), model=model, strict=False)  # GPT-2's has masks to spare.
    if loaded.missing:
        raise SystemExit(f"{name} has no weights for {loaded.missing}.")
    return model


def main(name, folder, steps):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    if "RANK" in os.environ:
        model = sharded_model(name)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tr.parallelize(model.train(), devices=1, micro_batch_size=2)  # Under torchrun, the ranks are the devices.
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = tr.DataLoader(list(map(tokenizer, SENTENCES)), batch_size=5, shuffle=True, seed=0, collate_fn=collate)

    items = {"model": model, "optimizer": optimizer, "loader": loader, "rng": tr.RandomState()}
    run = tr.Checkpoints(folder, every=steps, preemption=True)
    run.resume(**items)
    for step, batch in loader.steps(steps):  # Every rank gets the whole batch, and runs its own micro-batches.
        optimizer.zero_grad()
        loss = model(**batch.to(DEVICE), use_cache=False).loss
        loss.backward()
        tr.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if tr.is_main_process():
            print(f"step {step}: loss {loss.item():.6f}", flush=True)
        if run.should_save(step):
            run.save(step, **items)

    if tr.is_main_process():
        tr.release(folder, f"{folder}-released", config_from=name, force=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="for the checkpoints. The model goes to FOLDER-released.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    main(arguments.model, arguments.folder, arguments.steps)
    if dist.is_initialized():
        dist.destroy_process_group()
