"""The file itself: what other readers see, what damage does, and that every version opens for ever."""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import xxhash
from safetensors import safe_open
from torch import nn

import torchrelay as tr
from tests.checkpoint.helpers import Language, Net, Tied, assert_same, flip_bit, states, trained
from torchrelay import _job

VERSION_1 = Path(__file__).with_name("version-1.safetensors")  # never write this file again
VERSION_2 = VERSION_1.with_stem("version-2")  # nor this one, its parts or version-2-one-file
VERSION_1_DATA = {
    "plain": [None, True, -3, 0.1, -0.0, "é", 2**70, float("nan"), float("-inf"), 1 - 2j, b"\0\xff", bytearray(b"a")],
    "containers": [(1,), {2}, frozenset({3}), OrderedDict(a=1), Counter([4, 4]), defaultdict(list, a=[1])],
    (5, "key"): [deque([6], 2), range(1, 7, 2), Path("a/b")],
    "numpy": [np.float32(0.5), np.arange(4, dtype="<i2").reshape(2, 2), np.array(["ab", "c"])],
    "torch": [torch.Size([2]), torch.float16, torch.tensor([1.5]).bfloat16(), torch.tensor([1 + 2j]).cdouble()],
    "device": torch.device("cuda:1"),
}


def version_1_objects():
    model = Tied()
    model.norm = nn.BatchNorm1d(2)
    optimizer = torch.optim.Adam([*model.parameters(), nn.Parameter(torch.zeros(1))], lr=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": tr.RandomState()}


def test_version_1_still_loads():
    """It was saved with the embedding counting from 0, after one step on gradients of 2, and with seeds of 0."""
    objects = version_1_objects()
    assert_same(dict(tr.load(VERSION_1, **objects)), {"data": VERSION_1_DATA})
    assert torch.equal(objects["model"].out.weight, torch.arange(15.0).view(5, 3))
    optimizer = objects["optimizer"]
    for parameter in optimizer.param_groups[0]["params"]:
        torch.testing.assert_close(optimizer.state[parameter]["exp_avg"], torch.full_like(parameter, 0.2))
    assert objects["scheduler"].get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.25]
    assert (random.random(), np.random.rand()) == (random.Random(0).random(), np.random.RandomState(0).rand())
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))


def test_data_is_still_written_as_version_1_was(path):
    tr.save(path, data=VERSION_1_DATA)
    now, then = (json.loads(metadata(file)["torchrelay.checkpoint.manifest"]) for file in (path, VERSION_1))
    assert now["items"]["data"] == then["items"]["data"]
    assert now["tensors"].items() <= then["tensors"].items()


def test_version_2_still_loads():
    """Two ranks saved it: `version_2_items` in sharded_job.py. Its .part files are beside it."""
    model = Language(seed=1)
    model.register_buffer("mask", torch.zeros(3), persistent=False)
    model.generator = torch.Generator()
    optimizers = [torch.optim.SGD(model.parameters(), lr=1)]
    loaded = tr.load(VERSION_2, model=model, optimizers=optimizers, rng=tr.RandomState())
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))
    assert_same(states(model), states(Language()))
    assert (model.mask.tolist(), model.generator.initial_seed()) == ([0, 1, 2], 7)
    assert optimizers[0].param_groups[0]["lr"] == 0.5
    assert loaded["args"] == {"lr": 0.5, "layout": torch.sparse_coo}
    assert torch.equal(loaded["sparse"].to_dense(), torch.eye(3))
    with pytest.raises(KeyError, match="rank differed between the 2 ranks"):
        loaded["rank"]
    assert tr.load(VERSION_2, strict=False)["rank"] == 0


@pytest.mark.parametrize(("name", "rank"), [("version-2", 0), ("version-2", 1), ("version-2-one-file", 1)])
def test_version_2_gives_each_rank_its_own(monkeypatch, name, rank):
    monkeypatch.setattr(_job, "rank_and_size", lambda: (rank, 2))
    assert tr.load(VERSION_2.with_stem(name), rng=tr.RandomState())["rank"] == rank
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(rank))


def test_parts_follow_the_specification():
    manifest = json.loads(metadata(VERSION_2)["torchrelay.checkpoint.manifest"])
    job, name = manifest["job"], "model.block.0.weight"
    weight = torch.zeros(manifest["sharded"][name]["shape"], dtype=torch.float64)
    for rank in job["parts"]:
        part = VERSION_2.with_name(f"{job['name']}.{job['token']}.rank-{rank:05d}.part")
        row, _ = json.loads(metadata(part)["torchrelay.checkpoint.manifest"])["corners"][name]
        box = safetensors.torch.load_file(part)[name]
        weight[row : row + len(box)] = box
    assert torch.equal(weight, Language().block[0].weight)


def test_a_part_alone_or_a_checkpoint_without_its_parts_is_refused(tmp_path):
    first, second = (shutil.copy(part, tmp_path) for part in sorted(VERSION_2.parent.glob("version-2.*.part")))
    main = shutil.copy(VERSION_2, tmp_path / "renamed")
    assert tr.diff(main, VERSION_2, state=True).ok
    with pytest.raises(tr.FormatError, match="one rank's part"):
        tr.load(first)
    os.replace(first, second)
    with pytest.raises(tr.DamagedFileError, match=r"incomplete.*rank-00000\.part"):
        tr.load(main)
    shutil.copy(second, first)
    with pytest.raises(tr.DamagedFileError, match="not rank 1's part"):
        tr.load(main)


def metadata(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def rewrite(path, *, version="2", edit=lambda manifest: manifest):
    """Through the safetensors library, following the specification alone."""
    manifest = edit(metadata(path)["torchrelay.checkpoint.manifest"])
    entries = {
        "torchrelay.checkpoint": version,
        "torchrelay.checkpoint.manifest": manifest,
        "torchrelay.checkpoint.checksum": xxhash.xxh3_64_hexdigest(manifest.encode()),
    }
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()), entries))


def test_the_safetensors_library_reads_it(path):
    model, optimizer = trained()
    tr.save(path, model=model, optimizer=optimizer, z=torch.tensor([1j]).cdouble())
    tensors = safetensors.torch.load_file(path)
    for name, tensor in model.state_dict().items():
        assert_same(tensors[f"model.{name}"], tensor)
    assert_same(tensors["optimizer.state.model.head.bias.exp_avg"], optimizer.state[model.head.bias]["exp_avg"])
    assert tensors["z"].clone().view(torch.complex128).item() == 1j  # the copy is aligned to 16 bytes
    table = json.loads(metadata(path)["torchrelay.checkpoint.manifest"])["tensors"]
    checksums = {name: xxhash.xxh3_64_hexdigest(tensor.numpy().tobytes()) for name, tensor in tensors.items()}
    assert {name: entry["checksum"] for name, entry in table.items()} == checksums
    rewrite(path)
    assert tr.load(path)["z"].item() == 1j


def test_a_newer_version_is_refused(path):
    tr.save(path, epoch=1)
    rewrite(path, version="3")
    with pytest.raises(tr.TorchrelayError, match=r"version 3, which is newer.*Upgrade torchrelay"):
        tr.load(path)


@pytest.mark.slow
def test_no_flipped_bit_or_truncation_gives_a_wrong_value(path):
    items = {"weight": torch.tensor([[1.0, 2.0]]), "count": torch.tensor([3, 4], dtype=torch.int32), "epoch": 5}
    tr.save(path, **items)
    good, harmless = path.read_bytes(), 0
    for position in range(len(good)):
        flip_bit(path, position)
        with contextlib.suppress(tr.TorchrelayError):
            assert_same(dict(tr.load(path)), items)
            harmless += 1
        flip_bit(path, position)
    assert harmless <= len("formatpt")
    for length in reversed(range(len(good))):
        os.truncate(path, length)
        with pytest.raises(tr.TorchrelayError):
            tr.load(path)


@pytest.mark.parametrize(
    "node",
    [
        '{"eval":"1"}',
        '{"tensor":"absent"}',
        '{"numpy.ndarray":["x","|O",[1]]}',
        '{"numpy.ndarray":["x","<i8",[9]]}',
        '{"set":[[]]}',
        '{"defaultdict":[[],"exit"]}',
        "{}",
        '{"torch.constant":"load"}',
        '{"compound":["pickled",{"dict":[]}]}',
        "[" * 500 + "]" * 500,
    ],
    ids=lambda node: node[:30],
)
def test_a_manifest_that_breaks_the_rules_is_refused(path, node):
    tr.save(path, x=torch.tensor([1]), value="here")
    rewrite(path, edit=lambda manifest: manifest.replace('"here"', node))
    with pytest.raises(tr.TorchrelayError, match="manifest is not valid"):
        tr.load(path)


@pytest.mark.slow
def test_release_and_inspect_take_the_folder_without_torch(tmp_path):
    run, output = tr.Checkpoints(tmp_path / "run"), tmp_path / "model.safetensors"
    for step in (9, 10):
        model, optimizer = trained(step)
        run.save(step, model=model, optimizer=optimizer, rng=tr.RandomState(), data=VERSION_1_DATA)
    code = (
        "import sys; sys.modules['torch'] = None; import torchrelay as tr; "
        "print(tr.inspect(sys.argv[1], check=True)); tr.release(*sys.argv[1:])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "run", output], text=True)
    assert "torchrelay checkpoint" in printed
    released = Net()
    safetensors.torch.load_model(released, output)
    assert_same(states(released), states(model))
    assert not any(key.startswith("torchrelay.checkpoint") for key in metadata(output))


def test_block_checksums_follow_the_specification(path):
    values = torch.rand(200_000)
    tr.save(path, values=values, small=values[:10])
    tensors = json.loads(metadata(path)["torchrelay.checkpoint.manifest"])["tensors"]
    data, size = values.numpy().tobytes(), tensors["values"]["block_bytes"]
    blocks = [xxhash.xxh3_64_hexdigest(data[start : start + size]) for start in range(0, len(data), size)]
    assert len(blocks) > 1
    assert tensors["values"]["block_checksums"] == "".join(blocks)
    assert tensors["values"]["checksum"] == xxhash.xxh3_64_hexdigest(data)
    assert "block_bytes" not in tensors["small"]
