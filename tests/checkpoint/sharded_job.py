"""Run under torchrun by test_sharded.py. Each scenario asserts for itself, on every rank, and leaves a mark."""

import contextlib
import errno
import os
import shutil
import signal
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchrelay as tr
from tests.checkpoint.helpers import Language, assert_same, flip_bit, language_run, train_language

ROOT, RANK, SIZE = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def line():
    return init_device_mesh("cpu", (SIZE,))


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def fsdp(model, mesh=None):
    mesh = mesh or line()
    fully_shard(model.block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    parallelize_module(model.block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def whole(objects):
    """Gathered by torch itself."""
    tensors = [t for each in objects for t in torch.utils._pytree.tree_leaves(each.state_dict())]
    return [t.full_tensor() if isinstance(t, DTensor) else t.clone() for t in tensors if isinstance(t, torch.Tensor)]


def on_rank_0(action):
    dist.barrier()
    if RANK == 0:
        action()
    dist.barrier()


def start_on_2():
    language_run(ROOT / "run", fsdp(Language()), 2, background=True)


def go_on_with_3():
    with torch.device("meta"):
        model = Language()
    language_run(ROOT / "run", fsdp(model).to_empty(device="cpu"), 4)


def finish_on_a_grid():
    mesh = grid()
    language_run(ROOT / "run", fsdp(tensor_parallel(Language(seed=3), mesh["tp"]), mesh["dp"]), 8)


def every_layout_writes_the_plain_file():
    plain = Language()
    optimizer = torch.optim.AdamW(plain.parameters())
    train_language(plain, optimizer, range(2))
    tr.save(ROOT / "plain", model=plain, optimizer=optimizer)
    mesh = grid()
    layouts = [
        fsdp,
        lambda model: fsdp(model, mesh),  # HSDP
        lambda model: tensor_parallel(model, mesh["tp"]),  # Each pair of ranks has a whole copy.
        lambda model: fsdp(tensor_parallel(model, mesh["tp"]), mesh["dp"]),
    ]
    for layout in layouts:
        model = layout(Language(seed=1))
        other = torch.optim.AdamW(model.parameters())
        for _ in range(2):  # into fresh state, and then into the tensors that it has
            tr.load(ROOT / "plain", model=model, optimizer=other)
            assert_same(whole([model, other]), whole([plain, optimizer]))
            with torch.no_grad():
                model(torch.zeros(1, dtype=torch.int64))  # leaves the root's parameters gathered
        tr.save(ROOT / "sharded", model=model, optimizer=other)
        assert (ROOT / "sharded").read_bytes() == (ROOT / "plain").read_bytes()
        dist.barrier()


def tensors_of_any_placement():
    mesh = grid()
    for shape in [(5, 3, 7), (1, 1, 2), (701, 3, 257)]:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        tr.save(ROOT / "plain", x=values)
        for placements in [(Shard(0), Shard(2)), (Shard(1), Shard(1)), (Replicate(), Shard(0)), (Shard(0), Shard(0))]:
            target = distribute_tensor(torch.zeros(shape, dtype=torch.float64), mesh, placements)
            tr.load(ROOT / "plain", x=target)
            assert torch.equal(target.full_tensor(), values.double())
            tr.save(ROOT / "sharded", x=target.float())
            assert (ROOT / "sharded").read_bytes() == (ROOT / "plain").read_bytes()
            dist.barrier()
    with pytest.raises(tr.UsageError, match="Partial"):
        tr.save(ROOT / "partial", x=DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()]))


def a_meta_model_needs_no_to_empty():
    tr.save(ROOT / "plain", model=Language())
    with torch.device("meta"):
        model = Language()
    optimizer = torch.optim.AdamW(fsdp(model).parameters())
    tr.load(ROOT / "plain", model=model)
    plain = Language()
    train_language(plain, torch.optim.AdamW(plain.parameters()), range(1))
    train_language(model, optimizer, range(1))
    torch.testing.assert_close(whole([model]), whole([plain]), rtol=0, atol=1e-12)


class Scaled(nn.Linear):
    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


def loading_code_gets_shards():
    def build(scale):
        torch.manual_seed(scale)
        model = nn.Sequential(Scaled(3, 5))
        model[0].scale = scale
        return fully_shard(model, mesh=line())

    saved, model = build(1), build(2)
    tr.save(ROOT / "custom", model=saved, average={"weight": saved[0].weight.detach()})
    state = tr.load(ROOT / "custom", model=model)
    assert_same(whole([model]), whole([saved]))
    assert model[0].scale == 1
    assert torch.equal(state["average"]["weight"], saved[0].weight.full_tensor())


def state_of_another_shape_is_replicated():
    plain, model = Language(), fsdp(Language())
    optimizer, resumed = (torch.optim.SGD(each.parameters()) for each in (plain, model))
    optimizer.state[plain.embed.weight] = {"columns": torch.arange(4.0).double()}
    tr.save(ROOT / "factored", model=plain, optimizer=optimizer)
    tr.load(ROOT / "factored", model=model, optimizer=resumed)
    scaled = model.embed.weight * resumed.state[model.embed.weight]["columns"]
    assert torch.equal(scaled.full_tensor(), plain.embed.weight * torch.arange(4.0))


def wide(seed):
    torch.manual_seed(seed)
    model = fully_shard(nn.Linear(1024, 3000, bias=False), mesh=line())
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def bytes_read(path, **targets):
    counts, preadv = [], os.preadv
    with mock.patch("os.preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1]):
        tr.load(path, **targets)
    return sum(counts)


def a_rank_reads_its_share():
    items, fresh = wide(0), wide(1)
    items["model"](torch.ones(1024)).sum().backward()
    items["optimizer"].step()
    tr.save(ROOT / "wide", **items)
    # Weights are read twice, to verify and to fill, and the two moments once.
    assert bytes_read(ROOT / "wide", **fresh) < 1.5 * (ROOT / "wide").stat().st_size / SIZE
    assert_same(whole(fresh.values()), whole(items.values()))
    with pytest.raises(KeyError, match="every rank would hold it whole"):
        tr.load(ROOT / "wide", model=fresh["model"])["optimizer"]


def column_shards_are_verified_in_even_parts():
    def build(seed):
        torch.manual_seed(seed)
        return parallelize_module(nn.Linear(3000, 1001, bias=False), line(), RowwiseParallel())

    saved, model, path = build(0), build(1), ROOT / "columns"
    tr.save(path, model=saved)
    size = path.stat().st_size
    assert bytes_read(path, model=model) < 2.1 * size / SIZE  # once to verify, and once to fill
    assert_same(whole([model]), whole([saved]))
    before = whole([model := build(2)])
    for position in (*range(size // 20, size, size // 10), size - 1):
        on_rank_0(lambda position=position: flip_bit(path, position))
        with pytest.raises(tr.DamagedFileError, match="checksum"):
            tr.load(path, model=model)
        on_rank_0(lambda position=position: flip_bit(path, position))
    assert_same(whole([model]), before)


def damage_on_one_rank_changes_none():
    """The file's last byte belongs to one rank, which verifies it by its block or with the whole tensor."""
    for build, reader in (lambda seed: wide(seed)["model"], SIZE - 1), (lambda seed: fsdp(Language(seed=seed)), 0):
        tr.save(ROOT / "good", model=build(0))
        model, copy = build(1), ROOT / f"copy-{RANK}"
        before = whole([model])
        shutil.copy(ROOT / "good", copy)
        if reader == RANK:
            flip_bit(copy, -1)
        on_rank_0(lambda: flip_bit(ROOT / "good", -1))
        for path in ROOT / "good", copy:
            with pytest.raises(tr.DamagedFileError, match="checksum"):
                tr.load(path, model=model)
            assert_same(whole([model]), before)

    run = tr.Checkpoints(ROOT / "damaged")
    for step in 1, 2:
        run.save(step, **wide(step))
    on_rank_0(lambda: flip_bit(run.paths[-1], -1))
    with pytest.warns(tr.TorchrelayWarning, match="step 2"):
        assert run.resume(**wide(0))["step"] == 1


def a_mismatch_on_one_rank_changes_none():
    tr.save(ROOT / "good", model=fsdp(Language()), count=torch.zeros(2))
    model = fsdp(Language(seed=1))
    before = whole([model])
    with pytest.raises(tr.MismatchError, match=r"(?s)^Rank 1 could not load.*'count' \(\[2\] in the file"):
        tr.load(ROOT / "good", model=model, count=torch.zeros(2 + RANK))
    assert_same(whole([model]), before)
    with pytest.raises(tr.MismatchError, match="differ in the sharded tensors"):
        tr.save(ROOT / "stages", **{f"stage{RANK}": model})
    with pytest.raises(tr.UsageError, match="hook cannot be saved"):
        tr.save(ROOT / "stages", model=model, hook=print if RANK else None)


def a_failed_write_on_one_rank_leaves_the_last_checkpoint():
    model = fsdp(Language())
    faults = {"Make space": OSError(errno.ENOSPC, "No space left"), "lost data": lambda _, data, __: len(data)}
    for background in False, True:
        run = tr.Checkpoints(ROOT / f"full-{background}", keep=1, background=background)
        run.save(1, model=model)
        run.wait()
        for words, fault in faults.items():
            patch = mock.patch("os.pwrite", side_effect=fault) if RANK == 1 else contextlib.nullcontext()
            with patch, pytest.raises(tr.TorchrelayError, match=words):
                run.save(2, model=model)
                run.wait()
            dist.barrier()
            assert os.listdir(ROOT / f"full-{background}") == ["step-00000001.safetensors"]
            dist.barrier()
    with pytest.raises(tr.MismatchError, match="shared file system"), contextlib.chdir(ROOT / f"full-{bool(RANK)}"):
        tr.save("local", model=model)


def a_background_save_has_its_own_copy():
    model, run, pwrite = fsdp(Language()), tr.Checkpoints(ROOT / "background", background=True), os.pwrite
    with mock.patch("os.pwrite", lambda *arguments: time.sleep(0.02) or pwrite(*arguments)):
        run.save(1, model=model)
        train_language(model, torch.optim.SGD(model.parameters()), range(2))
        run.resume(model=model)
    assert_same(whole([model]), whole([Language()]))


def write_dcp():
    model = fsdp(Language())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train_language(model, optimizer, range(2))
    dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=ROOT / "dcp")


def read_dcp():
    model, plain = fsdp(Language(seed=1)), Language()
    optimizer = torch.optim.AdamW(model.parameters())
    tr.load(ROOT / "dcp", model=model, optimizer=optimizer)
    train_language(model, optimizer, range(2, 4))
    train_language(plain, torch.optim.AdamW(plain.parameters(), lr=0.01), range(4))
    torch.testing.assert_close(whole([model]), whole([plain]), rtol=0, atol=1e-10)


def zero_redundancy():
    for way in "unconsolidated", "every rank", "rank 0":
        model = Language()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        run = tr.Checkpoints(ROOT / f"zero {way}")
        first = (run.resume(model=model, optimizer=optimizer) or {"step": 0})["step"]
        for step in range(first, first + 2):
            train_language(model, optimizer, [step])
            if way != "unconsolidated":
                optimizer.consolidate_state_dict()
            if way != "rank 0" or RANK == 0:
                run.save(step + 1, model=model, optimizer=optimizer)


def one_ranks_signal_stops_all():
    for model in Language(), fsdp(Language()):
        run = tr.Checkpoints(ROOT / type(model).__name__, every=2, preemption=True, background=True)
        with pytest.raises(tr.Preempted) as stop:
            for step in range(1, 100):
                if (step, RANK) == (5, 1):
                    signal.raise_signal(signal.SIGUSR1)
                if run.should_save(step):
                    run.save(step, model=model)
        assert (step, stop.value.code) == (5, 128 + signal.SIGUSR1)
        assert tr.load(run.paths[-1])["step"] == 5
    if RANK == 1:
        signal.raise_signal(signal.SIGTERM)
    with pytest.raises(tr.Preempted, match="143"):
        run.save(6, model=model)  # with no should_save before it
    run = tr.Checkpoints(ROOT / "timed", every=timedelta(hours=1) if RANK else timedelta(microseconds=1))
    assert run.should_save(1)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    warnings.simplefilter("error", tr.TorchrelayWarning)
    for name in sys.argv[2:]:
        globals()[name]()
        dist.barrier()
        (ROOT / f"{name} on {SIZE}").touch()
    dist.destroy_process_group()
