"""Run under torchrun by test_sharded.py. Each scenario asserts for itself, on every rank, and leaves a mark."""

import argparse
import contextlib
import errno
import os
import random
import shutil
import signal
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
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
from torchrelay.checkpoint import memory, ranks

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


def every_layout_saves_the_plain_state():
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
        assert_same(dict(tr.load(ROOT / "sharded")), dict(tr.load(ROOT / "plain")))
        assert tr.diff(ROOT / "sharded", ROOT / "plain", state=True).ok
        dist.barrier()
    apart = tensor_parallel(Language(seed=RANK // 2), mesh["tp"]).block
    with pytest.raises(tr.MismatchError, match="Ranks 0 and 2 have different values"):
        tr.save(ROOT / "sharded", model=apart)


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
            assert torch.equal(tr.load(ROOT / "sharded")["x"], values)
            target = distribute_tensor(torch.zeros(shape), mesh, placements[::-1] if Shard(2) in placements else None)
            tr.load(ROOT / "sharded", x=target)
            assert torch.equal(target.full_tensor(), values)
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
    assert bytes_read(ROOT / "wide", **fresh) < 1.5 * sum(path.stat().st_size for path in ROOT.glob("wide*")) / SIZE
    assert_same(whole(fresh.values()), whole(items.values()))
    with pytest.raises(KeyError, match="every rank would hold it whole"):
        tr.load(ROOT / "wide", model=fresh["model"])["optimizer"]


def column_shards_are_verified_in_even_parts():
    def build(seed):
        torch.manual_seed(seed)
        return parallelize_module(nn.Linear(3000, 1001, bias=False), line(), RowwiseParallel())

    saved, model, path = build(0), build(1), ROOT / "columns"
    tr.save(path, model={"weight": saved.weight.full_tensor()})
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
        tr.save(ROOT / "good", model={name: t.full_tensor() for name, t in build(0).state_dict().items()})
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
    on_rank_0(lambda: flip_bit(max((ROOT / "damaged").glob("*2.safetensors.*.part")), -1))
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
    for background in False, True:
        folder = ROOT / f"full-{background}"
        run = tr.Checkpoints(folder, keep=1, background=background)
        run.save(1, model=model)
        run.wait()
        before = sorted(os.listdir(folder))
        for rank, step in (1, 2), (0, 2), (1, 1):
            dist.barrier()
            patch = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left"))
            with (
                patch if rank == RANK else contextlib.nullcontext(),
                pytest.raises(tr.TorchrelayError, match="Make space"),
            ):
                run.save(step, model=model)
                run.wait()
            assert sorted(os.listdir(folder)) == before
    with pytest.raises(tr.MismatchError, match="shared file system"), contextlib.chdir(ROOT / f"full-{bool(RANK)}"):
        tr.save("local", model=model)


def parts_go_with_their_checkpoint_unless_it_was_copied():
    model, folder = fsdp(Language()), ROOT / "rotated"
    run = tr.Checkpoints(folder, keep=1)
    run.save(1, model=model)
    on_rank_0(lambda: shutil.copy(run.paths[0], folder / "best.safetensors"))
    on_rank_0((folder / f"step-00000007.safetensors.{'0' * 16}.rank-00005.part").touch)  # as a killed save leaves
    for step in 2, 3, 3:
        run.save(step, model=model)
    assert sorted(name[:13] for name in os.listdir(folder) if name.endswith(".part")) == [
        f"step-0000000{step}" for step in (1, 1, 3, 3)
    ]
    assert_same(dict(tr.load(folder / "best.safetensors")["model"]), dict(Language().state_dict()))


def a_background_save_has_its_own_copy():
    model, run, chunks = fsdp(Language()), tr.Checkpoints(ROOT / "background", background=True), memory.chunks
    with mock.patch.object(memory, "chunks", lambda tensor: time.sleep(0.02) or chunks(tensor)):
        run.save(1, model=model)
        train_language(model, torch.optim.SGD(model.parameters()), range(2))
        run.resume(model=model)
    assert_same(whole([model]), whole([Language()]))


def everyones(value):
    dist.all_gather_object(values := [None] * SIZE, value)
    return values


def with_dropout(folder, last):
    """Seeded alike. One batch is uneven, after which the ranks' generators are apart."""
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(4, 32), nn.Dropout(), nn.Linear(32, 2)), mesh=line())
    data, optimizer, run = torch.randn(8, 4), torch.optim.SGD(model.parameters(), 0.1), tr.Checkpoints(folder)
    items = {"model": model, "optimizer": optimizer, "rng": tr.RandomState()}
    for step in range((run.resume(**items) or {"step": 0})["step"], last):
        optimizer.zero_grad()
        model(data[: 8 if step else 5][RANK::SIZE]).square().mean().backward()
        optimizer.step()
    run.save(last, **items)
    return whole([model])


def dropout_resumes_with_the_same_bits():
    with_dropout(ROOT / "broken", 2)
    assert_same(with_dropout(ROOT / "broken", 4), with_dropout(ROOT / "unbroken", 4))


class Stream:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def drawing(seed):
    """torch's generators go by `seed`, and Python's is the same on every rank."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.generator, own = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
    torch.manual_seed(seed)
    random.seed(0)

    def draws():
        return torch.rand(1).item(), torch.rand(1, generator=model.generator).item(), own.random(), random.random()

    return {"model": model, "rng": tr.RandomState(own)}, draws


def each_rank_resumes_as_itself():
    def loader():
        return tr.DataLoader(range(100), 4, shuffle=True, seed=RANK)

    (saved, draws), first = drawing(RANK), loader()
    saved["model"](torch.randn(5, 2))
    list(first.steps(3))
    tr.Checkpoints(ROOT / "generators").save(1, **saved)
    assert os.listdir(ROOT / "generators") == ["step-00000001.safetensors"]
    large = torch.full((300_000,), RANK)
    run = tr.Checkpoints(ROOT / "own", background=True)
    run.save(1, **saved, loader=first, stream=Stream(file=RANK), tokens=100 + RANK, large=large, **{f"only{RANK}": 1})
    large += 5
    expected = draws()
    (targets, draws), second, stream = drawing(9), loader(), Stream()
    state = run.resume(**targets, loader=second, stream=stream)
    assert (draws(), stream.state, state["tokens"], state[f"only{RANK}"]) == (expected, {"file": RANK}, 100 + RANK, 1)
    assert torch.equal(state["large"], large - 5)
    assert_same(whole([targets["model"]]), whole([saved["model"]]))
    assert torch.equal(next(second.steps(4))[1], next(first.steps(4))[1])
    with pytest.raises(tr.UsageError, match="hook cannot be saved"):
        run.save(2, hook=print if RANK else None)
        run.wait()


def on_another_count_generators_part_and_the_rest_is_refused():
    saved = [drawing(rank)[1]() for rank in range(2)]
    targets, draws = drawing(9)
    tr.Checkpoints(ROOT / "generators").resume(**targets)
    found = everyones(draws())
    assert found[0][1:] == saved[0][1:]
    assert [len({each[kind] for each in found}) for kind in range(4)] == [3, 3, 3, 1]
    run, stream = tr.Checkpoints(ROOT / "own"), Stream()
    with pytest.raises(tr.MismatchError, match=r"(?s)stream differed between the 2 ranks.*'file'.*3 ranks.*tokens"):
        run.resume(stream=stream)
    assert stream.state == {}
    with pytest.warns(tr.TorchrelayWarning, match="differed between"):
        assert run.resume(stream=stream, strict=False)["tokens"] == 100
    tr.load(ROOT / "own", model=targets["model"])  # Weights alone are rank 0's.


def ranks_that_start_apart_stay_apart_after_a_save_by_rank_0():
    run = tr.Checkpoints(ROOT / "alone")
    with mock.patch.object(ranks, "_PATIENCE_SECONDS", 0):
        on_rank_0(lambda: run.save(1, **drawing(0)[0], stream=Stream(file=0), loader=tr.DataLoader(range(9), seed=0)))
    targets, draws = drawing(RANK)
    with pytest.raises(tr.MismatchError, match="generators of 'model' and 'rng' differ"):
        run.resume(**targets)
    with pytest.warns(tr.TorchrelayWarning, match="new streams"):
        run.resume(**targets, strict=False)
    assert [len({*kind}) for kind in zip(*everyones(draws()), strict=True)] == [2, 2, 2, 1]
    targets, draws = drawing(5)
    random.seed(RANK)  # as if unseeded, and the saved run never drew from it
    run.resume(**targets, stream=Stream())
    assert [len({*kind}) for kind in zip(*everyones(draws()), strict=True)] == [1, 1, 1, 2]
    with pytest.raises(tr.MismatchError, match="stream differs between these ranks"):
        run.resume(stream=Stream(file=RANK))
    tr.load(ROOT / "alone", rng=drawing(0)[0]["rng"], loader=tr.DataLoader(range(9), seed=0))
    with pytest.raises(tr.MismatchError, match="'rng' and 'loader'") if RANK else contextlib.nullcontext():
        tr.load(ROOT / "alone", rng=drawing(RANK)[0]["rng"], loader=tr.DataLoader(range(9), seed=RANK))


def a_save_that_a_rank_never_reached_is_refused():
    for resumes in False, True:
        run = tr.Checkpoints(ROOT / f"cut short {resumes}")
        run.save(1, tokens=RANK)
        dist.barrier()
        assert not resumes or run.resume()["tokens"] == RANK
        with mock.patch.object(ranks, "_PATIENCE_SECONDS", 0):
            on_rank_0(lambda run=run: run.save(2, tokens=10))
        with pytest.raises(tr.MismatchError, match="only rank 0's state"):
            run.resume()
    ranks.Call._last_open = None


def version_2_items():
    """What version-2.safetensors and version-2-one-file.safetensors hold."""
    model = fsdp(Language())
    model.register_buffer("mask", torch.arange(3.0), persistent=False)
    model.generator = torch.Generator().manual_seed(7)
    torch.manual_seed(RANK), random.seed(0), np.random.seed(0)
    own = {"rng": tr.RandomState(), "rank": RANK}
    data = {"args": argparse.Namespace(lr=0.5, layout=torch.sparse_coo), "sparse": torch.eye(3).to_sparse()}
    tr.save(
        ROOT / "version-2.safetensors",
        model=model,
        optimizers=[torch.optim.SGD(model.parameters(), 0.5)],
        **own,
        **data,
    )
    tr.save(ROOT / "version-2-one-file.safetensors", **own)


def in_a_bucket():
    url = os.environ["BUCKET_URL"]
    items, fresh, run = wide(0), wide(1), tr.Checkpoints(f"{url}/run", keep=1, background=True)
    assert run.resume(**items) is None
    for step in 1, 2:
        items["model"](torch.ones(1024)).sum().backward()
        items["optimizer"].step()
        run.save(step, **items, rank=RANK)
    run.wait()
    with mock.patch("torchrelay.checkpoint.transfer._HELD_BYTES", RANK << 30):  # Rank 0 alone streams its shards.
        assert tr.Checkpoints(f"{url}/run").resume(**fresh) == {"rank": RANK, "step": 2}
    assert_same(whole(fresh.values()), whole(items.values()))
    tr.save(ROOT / "wide", **items, rank=RANK, step=2)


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
