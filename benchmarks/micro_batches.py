"""`micro_batch_size` against an accumulation loop, under DDP's `no_sync` on two replicas. With the loss outside the
module ours recomputes, and the loop would be wrong for a loss that relates samples. Memory is the peak's growth, at 32
micro-batches. The last peer is sentence-transformers' cached loss.

On the CPU every replica has one thread, the loop's too. Memory is the resident size (on a GPU, the allocated size) of
the first process over two steps. The last row ranks 256 pairs of short sentences with all-MiniLM-L6-v2 in batches of
32, each side with all the cores.
"""

import copy
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import Row, in_turn, timed
from benchmarks.trainer import launch, machine, trainer

ROUNDS = 5
_ENCODER = "4-layer transformer encoder, batch 32 x 64"


def rows():
    device, most = machine()
    for row in (*_times(most), *_memory(most), _cached_ranking(device)):
        yield Row(**vars(row) | {"case": ("CUDA " if device == "cuda" else "") + row.case})


def _times(most):
    for replicas in range(1, min(2, most) + 1):
        with ExitStack() as stack:
            ours, loop = (stack.enter_context(trainer(kind, replicas, threads=1)) for kind in ("relay", "ddp"))
            for inside in (True, False):
                options = {"micro_batches": 4, "loss_inside": inside}
                costs = in_turn({"ours": ours(_ENCODER, **options), "loop": loop(_ENCODER, **options)}, ROUNDS)
                case = f"Transformer, 4 micro-batches on {replicas}, loss {'inside' if inside else 'outside'}"
                yield Row(case, costs["ours"], "accumulation loop", costs["loop"])


def _memory(most):
    def peak(model, replicas):
        (process,) = launch("benchmarks.micro_batches", "relay", replicas, model, str(replicas))
        return [float(number) for number in process.communicate()[0].split()]

    whole = peak("activations", 0)[:1]
    for replicas in range(1, min(2, most) + 1):
        yield Row(f"Activations, on {replicas}", peak("activations", replicas)[:1], "the whole batch", whole, unit="B")
        grown, gradients = peak("parameters", replicas)
        yield Row(
            f"A model that is mostly parameters, on {replicas}", [grown], "3 gradients", [3 * gradients], unit="B"
        )


def _print_peak(kind, replicas):
    import torch
    from torch import nn

    import torchrelay as tr

    def used(field):
        if device == "cuda":
            return torch.cuda.max_memory_allocated()
        return 1024 * int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])

    device = machine()[0]
    width, rows, length = (128, 256, 64) if kind == "activations" else (1024, 32, 1)
    layers = [layer for _ in range(16) for layer in (nn.Linear(width, width), nn.GELU())]
    model = nn.Sequential(nn.Linear(4, width), *layers, nn.Linear(width, 4)).to(device)
    x = torch.randn(rows, length, 4, device=device)
    nn.Linear(4, 4)(torch.ones(4)).backward(torch.ones(4))  # This imports much of torch.
    if replicas:
        tr.parallelize(model, replicas, micro_batch_size=rows // 32)
    before = used("VmRSS:")
    for _ in range(2):
        model.zero_grad()
        model(x).square().mean().backward()
    print(used("VmHWM:") - before, sum(parameter.nbytes for parameter in model.parameters()))


def _cached_ranking(device):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    import torchrelay as tr

    peer = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device).train()
    texts = [[f"{opening} number {index} of the day" for index in range(256)] for opening in ("Send parcel", "Order")]
    features = [
        {k: v.to(device) for k, v in peer.tokenizer(t, padding=True, return_tensors="pt").items()} for t in texts
    ]
    cached = CachedMultipleNegativesRankingLoss(peer, mini_batch_size=32)
    encoder = tr.parallelize(copy.deepcopy(peer[0].auto_model), micro_batch_size=32, combine={"pooler_output": None})

    def embed(batch):
        tokens = encoder(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return torch.nn.functional.normalize(tokens.sum(1), dim=1)

    def ours():
        scores = 20 * embed(features[0]) @ embed(features[1]).T
        torch.nn.functional.cross_entropy(scores, torch.arange(256, device=device)).backward()
        return scores.sum().item()

    def theirs():
        (loss := cached([dict(batch) for batch in features], None)).backward()
        return loss.item()

    costs = in_turn({"ours": timed(ours), "peer": timed(theirs)}, 3)
    return Row("In-batch ranking loss", costs["ours"], "cached loss", costs["peer"])


if __name__ == "__main__":
    if os.environ["MALLOC_MMAP_THRESHOLD_"] != "65536":  # So that a freed tensor leaves the resident size.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"})
    _print_peak(sys.argv[1], int(sys.argv[2]))
