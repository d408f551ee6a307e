"""A step of AdamW with `parallelize` over FSDP2, against plain FSDP2 with the same micro-batches, on two ranks of gloo.
The model is a GPT of 3.7M parameters with its loss inside, and each block is a unit.

Each rank has one thread. Both sides reduce the gradients after every micro-batch, so that no rank holds them whole.
"""

import copy
import dataclasses
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import torchrelay as tr
from benchmarks.harness import Row, in_turn, timed
from benchmarks.workloads import Decoder, gpt
from tests.support import jobs

RANKS, ROUNDS = 2, 6  # The round that is thrown away has the first check, and the second would be the eighth call.


class DecoderWithLoss(Decoder):
    def forward(self, tokens, labels):
        return cross_entropy(super().forward(tokens).flatten(0, 1), labels.flatten())


def rows():
    with tempfile.TemporaryDirectory() as folder, jobs.agent(RANKS, "-m", "benchmarks.fsdp_step", folder) as job:
        jobs.finish(job)
        yield from (Row(**fields) for fields in json.loads(Path(folder, "rows.json").read_text()))


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for unit in [*model.layers.layers, model]:
        fully_shard(unit, mesh=mesh)
    return model


def step(model, optimizer, batches):
    optimizer.zero_grad()
    for batch in batches:
        (model(*batch) / len(batches)).backward()
    optimizer.step()
    dist.barrier()


def rows_of_this_rank():
    torch.manual_seed(0)
    _, tokens, labels = gpt()
    for count in (1, 4):
        size, plain = len(tokens) // (RANKS * count), DecoderWithLoss()
        ours, peer = tr.parallelize(sharded(copy.deepcopy(plain)), micro_batch_size=size), sharded(plain)
        own = list(zip(tokens.split(size), labels.split(size), strict=True))[dist.get_rank() :: RANKS]
        steps = {
            name: timed(partial(step, model, torch.optim.AdamW(model.parameters()), batches))
            for name, model, batches in (("ours", ours, [(tokens, labels)]), ("peer", peer, own))
        }
        costs = in_turn(steps, ROUNDS)
        yield Row(f"{count} micro-batch{'es' * (count > 1)} a rank", costs["ours"], "FSDP2", costs["peer"])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = [dataclasses.asdict(row) for row in rows_of_this_rank()]
    if dist.get_rank() == 0:
        Path(sys.argv[1], "rows.json").write_text(json.dumps(found))
    dist.destroy_process_group()
