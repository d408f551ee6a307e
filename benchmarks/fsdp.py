"""The `checkpoint` benchmark's 1 GB under `fully_shard`, in a job of two ranks on gloo, with one thread each.

The peer is `torch.distributed.checkpoint` with `get_state_dict` and `set_state_dict`. It syncs its files too, and
verifies no checksum. A time lasts until both ranks have returned. Loads read files that are in the page cache, into an
optimizer that has not stepped yet, whose state the peer must first make by a dummy step.
Memory is rank 0's: its own shards, which are the limit, plus the most that it held beside them during the call.
"""

import dataclasses
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

import torchrelay as tr
from benchmarks.checkpoint import build, compare
from benchmarks.harness import Row
from tests.support import jobs

RANKS = 2
PEER = "torch.distributed.checkpoint"


def rows():
    with tempfile.TemporaryDirectory() as folder, jobs.agent(RANKS, "-m", "benchmarks.fsdp", folder) as job:
        output = job.communicate()[0]
        assert job.returncode == 0, output
        yield from (Row(**fields) for fields in json.loads(Path(folder, "rows.json").read_text()))


def build_sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))

    def sharded(model):
        for module in [*model, model]:
            fully_shard(module, mesh=mesh)
        return model

    return build(sharded)


def on_all(call):
    return lambda *arguments: (call(*arguments), dist.barrier())


def peer_calls(model, optimizer, place):
    """The peer's save and its load."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def peer_state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def peer_load():
        state = peer_state()
        dcp.load(state, checkpoint_id=place)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    return on_all(lambda: dcp.save(peer_state(), checkpoint_id=place)), on_all(peer_load)


def rows_of_this_rank(folder):
    model, optimizer = build_sharded()
    weights = sum(parameter.to_local().nbytes for parameter in model.parameters())
    peer_save, peer_load = peer_calls(model, optimizer, folder / "peer")

    def remove(name):
        if dist.get_rank() == 0:
            shutil.rmtree(folder / name, ignore_errors=True)
            os.sync()

    ours = folder / "ours" / "state.safetensors"
    savers = {"ours": on_all(lambda: tr.save(ours, model=model, optimizer=optimizer)), "peer": peer_save}
    yield from compare("save 1 GB from 2 ranks", PEER, savers, on_all(remove), 3 * weights, 3 * weights)

    loaders = {"ours": on_all(lambda: tr.load(ours, model=model, optimizer=optimizer)), "peer": peer_load}
    forget = on_all(lambda _: optimizer.state.clear())
    yield from compare("load 1 GB into 2 ranks", PEER, loaders, forget, 3 * weights, weights)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = [dataclasses.asdict(row) for row in rows_of_this_rank(Path(sys.argv[1]))]
    if dist.get_rank() == 0:
        Path(sys.argv[1], "rows.json").write_text(json.dumps(found))
    dist.destroy_process_group()
