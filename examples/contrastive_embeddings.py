"""Fine-tune a sentence encoder on 1,024 pairs a step, each with all the others as its negatives, in little memory.

The loss needs every embedding at once, so ordinary gradient accumulation would give wrong gradients.

python examples/contrastive_embeddings.py    # needs transformers, and downloads the model
"""

import argparse
import itertools
import random
import resource
import sys

import torch
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

import torchrelay as tr

# Made-up pairs: an order, and its entry in a ledger. The codes mean nothing to the model until it has been trained.
COLOURS = ["red", "green", "blue", "black", "white", "yellow", "brown", "grey"]
GOODS = ["chairs", "lamps", "kettles", "rugs", "clocks", "mirrors", "towels", "vases"]
TOWNS = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Hanoi", "Turin", "Accra"]
COUNTS = ["two", "three", "four", "five"]
PAIRS = [
    (f"Send {count} {colour} {goods} to {town}.", f"{town}, {goods}, shade {COLOURS.index(colour)}, {count}")
    for count, colour, goods, town in itertools.product(COUNTS, COLOURS, GOODS, TOWNS)
]


class Encoder(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.body = AutoModel.from_pretrained(name)

    def forward(self, input_ids, attention_mask):
        tokens = self.body(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return functional.normalize((tokens * attention_mask[..., None]).sum(1), dim=1)


def main(name, pairs, steps, micro_batch_size, devices):
    torch.manual_seed(0), random.seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoder = tr.parallelize(Encoder(name), devices or "auto", micro_batch_size=micro_batch_size).to(device).train()
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=1e-4)

    def embed(texts):
        batch = tokenizer(list(texts), padding=True, return_tensors="pt").to(device)
        return encoder(batch["input_ids"], batch["attention_mask"])

    for step in range(1, steps + 1):
        orders, entries = map(embed, zip(*random.sample(PAIRS, pairs), strict=True))
        scores, matches = 20 * orders @ entries.T, torch.arange(pairs, device=device)
        loss = functional.cross_entropy(scores, matches)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}, {(scores.argmax(1) == matches).float().mean():.0%} matched")

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else resident
    print(f"Peak memory of this process on {device}, for {pairs:,} pairs a step: {peak / 2**20:,.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--pairs", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--micro-batch-size", type=int, default=32)
    parser.add_argument("--devices", type=int, help="by default every GPU, or every core")
    main(*vars(parser.parse_args()).values())
