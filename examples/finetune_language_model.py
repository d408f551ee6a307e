"""Fine-tune distilgpt2 on 2 replicas, resume on 3, release in bfloat16, and load the result with transformers.

pip install transformers
python examples/finetune_language_model.py
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchrelay as tr

SENTENCES = [
    "The relay hands the baton to the next runner.",
    "Train on two devices.",
    "Resume on three, and nothing changes but the speed.",
    "A checkpoint should open anywhere.",
    "The relay hands the baton on, and the race goes on.",
]


def predicted_tokens(labels, **_):
    """The model's loss is a mean over these. Nothing predicts a row's first token."""
    return (labels[:, 1:] != -100).sum()


def train(name, batch, folder, devices, until):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.device_count() >= devices else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name).to(device).train()
    tr.parallelize(model, devices, combine={"loss": tr.Mean(weight=predicted_tokens), "logits": None})
    items = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-4), "rng": tr.RandomState()}
    run = tr.Checkpoints(folder, keep=1)
    state = run.resume(**items)
    for step in range(state["step"] if state else 0, until):
        items["optimizer"].zero_grad()
        loss = model(**batch.to(device), use_cache=False).loss
        loss.backward()
        items["optimizer"].step()
        print(f"step {step + 1} on {devices} devices: loss {loss.item():.3f}", flush=True)
    run.save(until, **items)
    return model.config


def main(name, folder):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"] == 1, -100)

    train(name, batch, folder / "run", devices=2, until=4)
    config = train(name, batch, folder / "run", devices=3, until=8)

    config.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    # torchrelay release run -o released --dtype bfloat16 --config-from base
    print(tr.release(folder / "run", folder / "released", dtype="bfloat16", config_from=folder / "base"))

    released = AutoModelForCausalLM.from_pretrained(folder / "released")
    prompt = AutoTokenizer.from_pretrained(folder / "released")("The relay hands", return_tensors="pt")
    tokens = released.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    print(f"Loaded in {released.dtype}: {tokenizer.decode(tokens[0])!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().model, Path(scratch))
