"""Writes per-rank files and distributed checkpoints with PyTorch's own code, playing each rank in turn.

It runs as a script, so that its stand-in process group stays out of the tests' process.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore


def whole():
    torch.manual_seed(0)
    return {"a.weight": torch.randn(23, 6), "b.weight": torch.randn(2, 5).bfloat16(), "c.weight": torch.randn(1, 1)}


def placed(*placements):
    def shares(mesh):
        state = {name: distribute_tensor(t, mesh, placements, src_data_rank=None) for name, t in whole().items()}
        return {**state, "tied.weight": state["a.weight"]}

    return shares


def fsdp_over_tensor_parallel(mesh):
    """Each tensor is cut by rows twice, which gives FSDP's strided placement."""
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("a", "b", "c", "tied")})
    for name, share in placed(Shard(0))(mesh["tp"]).items():
        model[name.partition(".")[0]].weight = nn.Parameter(share)
    for child in model.values():
        fully_shard(child, mesh=mesh["dp"])
    # PyTorch's caches would hand every rank the first rank's mesh here.
    return {
        name: DTensor.from_local(p.to_local(), mesh, p.placements, shape=p.shape, stride=p.stride())
        for name, p in model.state_dict().items()
    }


def partial(mesh):
    return {"a.weight": DTensor.from_local(torch.ones(2, 2), mesh, [Partial()])}


CASES = {
    "rows_3": ((3,), placed(Shard(0))),
    "rows_11": ((11,), placed(Shard(0))),
    "columns_3": ((3,), placed(Shard(1))),
    "replicated_2": ((2,), placed(Replicate())),
    "hybrid_2x3": ((2, 3), placed(Replicate(), Shard(0))),
    "grid_3x2": ((3, 2), placed(Shard(0), Shard(1))),
    "rows_twice_2x2": ((2, 2), placed(Shard(0), Shard(0))),
    "strided_3x2": ((3, 2), fsdp_over_tensor_parallel),
    "partial_2": ((2,), partial),
}


def write_without_an_index(folder, state, rank):
    """The two layouts in which each rank writes its pieces by itself."""
    dcp.save(state, checkpoint_id=folder / "no_collectives", use_collectives=False)
    planner, writer = (
        DefaultSavePlanner(),
        dcp.HuggingFaceStorageWriter(str(folder / "hugging_face"), save_distributed=True),
    )
    a = state["a.weight"]  # safetensors refuses shared memory
    untied = DTensor.from_local(a.to_local().clone(), a.device_mesh, a.placements, shape=a.shape, stride=a.stride())
    planner.set_up_planner({**state, "tied.weight": untied}, is_coordinator=rank == 0)
    writer.set_up_storage_writer(rank == 0)
    plan = writer.prepare_global_plan([writer.prepare_local_plan(planner.create_local_plan())] * (rank + 1))[rank]
    writer.write_data(planner.finish_plan(plan), planner).wait()


def write(folder, shape, shares):
    size, ranks = torch.Size(shape).numel(), []
    (folder / "ranks").mkdir(parents=True)
    for rank in range(size):
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        state = shares(init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)]))
        state["steps"] = torch.tensor(7)
        torch.save(state, folder / "ranks" / f"model_rank_{rank}.pt")
        # PyTorch caches the offsets of strided shards, which would go stale from one rank to the next here.
        if shares not in (partial, fsdp_over_tensor_parallel):
            planner, writer = DefaultSavePlanner(), FileSystemWriter(folder / "dcp", sync_files=False)
            planner.set_up_planner({"app": {"model": state, "epoch": 4}}, is_coordinator=rank == 0)
            writer.set_up_storage_writer(rank == 0)
            ranks.append((planner, writer, writer.prepare_local_plan(planner.create_local_plan())))
        if folder.name == "grid_3x2":
            write_without_an_index(folder, state, rank)
        dist.destroy_process_group()
    if ranks:
        planner, writer, _ = ranks[0]
        plans, metadata = planner.create_global_plan([plan for *_, plan in ranks])
        plans = zip(ranks, writer.prepare_global_plan(plans), strict=True)
        writer.finish(metadata, [w.write_data(p.finish_plan(plan), p).wait() for (p, w, _), plan in plans])


def write_sharded_tensors(folder):
    from torch.distributed._shard import sharded_tensor as sharded

    folder.mkdir(parents=True)
    rows = whole()["a.weight"].split(8)
    places = [sharded.ShardMetadata([8 * rank, 0], list(t.shape), f"rank:{rank}/cpu") for rank, t in enumerate(rows)]
    metadata = sharded.ShardedTensorMetadata(places, torch.Size((23, 6)), sharded.TensorProperties(torch.float32))
    for rank, local in enumerate(rows):
        dist.init_process_group("fake", rank=rank, world_size=len(rows), store=FakeStore())
        shards = [sharded.Shard(local.clone(), places[rank])]
        tensor = sharded.ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata)
        torch.save({"model": {"a.weight": tensor}, "step": 1, "rates": [0.1, [0.2]]}, folder / f"shard{rank}.pt")
        dist.destroy_process_group()


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, case in CASES.items():
        write(root / name, *case)
    write_sharded_tensors(root / "sharded_tensor" / "ranks")
    save_file({**whole(), "tied.weight": whole()["a.weight"], "steps": torch.tensor(7)}, root / "whole.safetensors")
