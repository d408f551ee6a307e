"""Checkpoints that are spread over several files."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import torchrelay as tr
from tests.formats.support import adam_state, assert_refused, assert_same, network, released, saved
from torchrelay.formats.core import storage, tensor

MESHES = ["rows_3", "rows_11", "columns_3", "replicated_2", "hybrid_2x3", "grid_3x2", "rows_twice_2x2"]
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def distributed(tmp_path_factory):
    root = tmp_path_factory.mktemp("distributed")
    subprocess.run([sys.executable, "-W", "ignore", Path(__file__).with_name("make_distributed.py"), root], check=True)
    return root


@pytest.mark.parametrize(("mesh", "form"), [*itertools.product(MESHES, ["ranks", "dcp"]), ("strided_3x2", "ranks")])
@pytest.mark.slow
def test_meshes(distributed, mesh, form, monkeypatch):
    monkeypatch.setattr(tensor, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(storage, "_KEPT_OPEN", 2)
    assert_same(released(distributed / mesh / form), load_file(distributed / "whole.safetensors"))
    assert tr.inspect(distributed / mesh / form, check=True).ok


@pytest.mark.slow
def test_facts_survive_joining(distributed):
    assert tr.inspect(distributed / "grid_3x2" / "ranks").tied == [["a.weight", "tied.weight"]]
    assert tr.inspect(distributed / "rows_3" / "ranks" / "model_rank_0.pt").parts[0].size == 8 * 6 * 4
    assert tr.inspect(distributed / "grid_3x2" / "dcp" / ".metadata").scalars["app.epoch"] == 4


@pytest.mark.slow
def test_sharded_tensors(distributed):
    expected = load_file(distributed / "whole.safetensors")["a.weight"]
    assert_same(released(distributed / "sharded_tensor" / "ranks"), {"a.weight": expected})


@pytest.mark.slow
def test_shares_that_cannot_be_joined(distributed):
    assert_refused(distributed / "partial_2" / "ranks", "Partial placement")
    assert_refused(distributed / "rows_3" / "ranks" / "model_rank_0.pt", "one rank's share.*Name the folder")
    assert_refused(distributed / "sharded_tensor" / "ranks" / "shard1.pt", "one rank's share")


@pytest.mark.parametrize(
    ("folder", "absent", "cause"),
    [
        ("rows_11/ranks", "model_rank_4.pt", "shard of rank 4 is missing"),
        ("rows_3/ranks", "model_rank_2.pt", "one is missing"),
        ("strided_3x2/ranks", "model_rank_5.pt", "missing"),
        ("sharded_tensor/ranks", "shard2.pt", "one is missing"),
        ("rows_3/dcp", "__2_0.distcp", "'__2_0.distcp' is missing"),
        ("rows_3/dcp", ".metadata", "hidden file .metadata is missing"),
    ],
)
@pytest.mark.slow
def test_missing_rank(distributed, tmp_path, folder, absent, cause):
    copy = shutil.copytree(distributed / folder, tmp_path / "copy")
    (copy / absent).unlink()
    assert_refused(copy, cause)


@pytest.mark.slow
def test_damaged_distributed_checkpoint(distributed, tmp_path):
    copy = shutil.copytree(distributed / "rows_3" / "dcp", tmp_path / "copy")
    shard, row = copy / "__1_0.distcp", load_file(distributed / "whole.safetensors")["a.weight"][8].numpy().tobytes()
    data = shard.read_bytes()
    shard.write_bytes(data.replace(row, row[::-1]))
    assert_refused(copy, "checksum mismatch in tensor 'app.model.a.weight'")
    shard.write_bytes(data[:-10])
    assert_refused(copy, "__1_0.distcp is truncated")
    (copy / ".metadata").write_bytes((copy / ".metadata").read_bytes().replace(b"__0_0.distcp", b"../__0.distc"))
    assert_refused(copy, "leaves its folder")


def write_zero(folder, stage, ranks):
    """Lay a model out as DeepSpeed does: two groups, a frozen parameter, a tie, and float32 masters of bfloat16."""
    master = network().state_dict()
    groups, frozen, buffers = [["0.weight", "2.weight"], ["0.bias", "1.weight", "1.bias"]], "2.bias", list(master)[4:7]

    def cut(flat):
        return torch.nn.functional.pad(flat.flatten(), (0, -flat.numel() % ranks)).view(ranks, -1)

    step = folder / "global_step5"
    step.mkdir(parents=True)
    (folder / "latest").write_text("global_step5\r\n")
    live = {name: t if name in buffers else t.bfloat16() for name, t in {**master, "tied": master["0.weight"]}.items()}
    state = {"module": live, "buffer_names": buffers, "shared_params": {"tied": "0.weight"}, "ds_version": "0.20"}
    state["param_shapes"] = [{name: master[name].shape for name in group} for group in groups]
    state["frozen_param_shapes"] = {frozen: master[frozen].shape}
    for rank in range(ranks):
        optimizer = {"zero_stage": stage, "partition_count": ranks if stage == 3 else [ranks, ranks]}
        if stage == 3:
            flat = torch.cat([cut(master[name])[rank] for group in groups for name in group])
            optimizer["fp32_flat_groups"] = [part.clone() for part in flat.split(5)]
            state["module"] = {name: t if name in buffers else torch.empty(0) for name, t in live.items()}
            state["frozen_param_fragments"] = {frozen: cut(live[frozen])[rank]}
            torch.save(state, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        else:
            flats = [torch.cat([master[name].flatten() for name in group]) for group in groups]
            optimizer["single_partition_of_fp32_groups"] = [cut(flat)[rank] for flat in flats]
            torch.save(state, step / "mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return step, live, {**master, frozen: live[frozen], "tied": master["0.weight"]}


@pytest.mark.parametrize("ranks", [1, 3, 11])
def test_zero3(tmp_path, ranks):
    step, _, master = write_zero(tmp_path / "run", 3, ranks)
    assert_same(released(tmp_path / "run"), master)
    assert tr.release(step).tied == [["0.weight", "tied"]]
    assert_refused(step / "zero_pp_rank_0_mp_rank_00_model_states.pt", "placeholder.*Name the folder")
    (step / f"bf16_zero_pp_rank_{ranks - 1}_mp_rank_00_optim_states.pt").unlink()
    assert_refused(step, f"rank {ranks - 1} .* is missing")


@pytest.mark.parametrize("ranks", [1, 3, 11])
def test_zero2(tmp_path, ranks):
    step, live, master = write_zero(tmp_path / "run", 2, ranks)
    assert_same(released(tmp_path / "run", select="master"), master)
    (step / f"bf16_zero_pp_rank_{ranks - 1}_mp_rank_00_optim_states.pt").unlink()
    assert_same(released(tmp_path / "run"), live)
    assert_same(released(step / "mp_rank_00_model_states.pt"), live)
    (step / "mp_rank_01_model_states.pt").touch()
    assert_refused(step, "split by tensor, pipeline or expert parallelism")


@pytest.fixture
def sharded(tmp_path):
    folder, state = tmp_path / "mon modèle", network().state_dict()
    folder.mkdir()
    places = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(state)}
    for shard in set(places.values()):
        save_file({name: state[name] for name in state if places[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_index_as_windows_saves_it(sharded, encoding):
    text = (sharded / INDEX).read_text()
    (sharded / INDEX).unlink()
    (sharded / INDEX.upper()).write_text(text, encoding, newline="\r\n")
    assert_same(released(sharded), network().state_dict())
    assert_same(released(sharded / INDEX.upper()), network().state_dict())


def test_index_order_and_odd_metadata_change_nothing(sharded):
    before = tr.release(sharded).output.read_bytes()
    places = json.loads((sharded / INDEX).read_text())["weight_map"]
    index = {"metadata": {"loss": float("nan")}, "weight_map": dict(reversed(places.items()))}
    (sharded / INDEX).write_text(json.dumps(index))
    assert tr.release(sharded, force=True).output.read_bytes() == before
    (sharded / INDEX).write_text("// a comment\n" + json.dumps(index))
    assert_refused(sharded, "JSON is not valid .*line 1")


def test_hub_cache_of_links(sharded, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(list(sharded.iterdir())):
        path.rename(sharded / f"blob{number}")
        (snapshot / path.name).symlink_to(f"../../{sharded.name}/blob{number}")
    assert_same(released(snapshot), network().state_dict())


@pytest.mark.parametrize("path", ["../x", "/x", "a/../../x", "..\\\\x", "C:x", "", "x\\u0000"])
def test_index_path_that_leaves_the_folder(sharded, path):
    (sharded / INDEX).write_text(f'{{"weight_map": {{"w": "{path}"}}}}')
    assert_refused(sharded, "leaves its folder")


def test_faulty_shards(sharded):
    first, second = sorted(sharded.glob("*.safetensors"))
    assert "one shard of several" in str(tr.inspect(first))
    shutil.copy(first, second)
    assert_refused(sharded, "places '0.bias' in .* which has no such tensor")
    second.write_text("version https://git-lfs.github.com/spec/v1\nsize 5000000000\n")
    assert_refused(sharded, f"{second.name} is a Git LFS pointer, not the 5.0 GB")
    second.unlink()
    assert_refused(sharded, f"shard '{second.name}' is missing")
    (sharded / INDEX).unlink()
    assert_refused(sharded, "shard number 2 of 2 is missing")


def test_shards_without_their_index(sharded):
    (sharded / INDEX).unlink()
    assert_same(released(sharded), network().state_dict())


def test_accelerate_folder_with_two_models(tmp_path):
    folder = tmp_path / "state"
    folder.mkdir()
    torch.save(adam_state(network()), folder / "optimizer.bin")
    assert_refused(folder, "no model weights, only 'optimizer.bin'")
    save_file(network(0).state_dict(), folder / "model.safetensors")
    assert_same(released(folder), network(0).state_dict())
    save_file(network(1).state_dict(), folder / "model_1.safetensors")
    assert_refused(folder, "'model' and 'model_1'.*select=")
    assert_same(released(folder, select="model_1"), network(1).state_dict())


@pytest.mark.slow
def test_trainer_folder_with_a_distributed_checkpoint(distributed, tmp_path):
    for name in ("pytorch_model_fsdp_0", "optimizer_0"):
        shutil.copytree(distributed / "rows_3" / "dcp", tmp_path / "run" / "checkpoint-9" / name)
    assert_same(released(tmp_path / "run"), load_file(distributed / "whole.safetensors"))


@pytest.mark.parametrize("names", [("epoch_0.pt", "epoch_1.pt"), ("best.pt", "last.pt"), ("model.pt", "model_1000.pt")])
def test_folder_of_separate_checkpoints(tmp_path, names):
    (tmp_path / "run").mkdir()
    for seed, name in enumerate(names):
        saved(network(seed).state_dict(), tmp_path / "run" / name)
    assert_refused(tmp_path / "run", f"several checkpoints: '{names[0]}' and '{names[1]}'")


def test_checkpoints_folder_gives_its_newest_good_file(tmp_path):
    run = tr.Checkpoints(tmp_path / "run")
    for step in (9, 10):
        run.save(step, model=torch.nn.DataParallel(network(step)), best=torch.ones(4, 4))
    assert_same(released(tmp_path / "run"), network(10).state_dict())
    newest, weight = max((tmp_path / "run").iterdir()), network(10)[0].weight.detach().numpy().tobytes()
    newest.write_bytes(newest.read_bytes().replace(weight, weight[::-1]))
    with pytest.warns(UserWarning, match="older checkpoint.*checksum mismatch"):
        assert_same(released(tmp_path / "run"), network(9).state_dict())
    assert list(tr.inspect(tmp_path / "run", check=True).check.damaged) == ["model.0.weight"]


@pytest.mark.slow
def test_other_entries_load_as_they_were_saved_or_not_at_all(distributed):
    assert tr.load(distributed / "sharded_tensor" / "ranks")["rates"] == [0.1, [0.2]]
    with pytest.raises(tr.TorchrelayError, match="does not keep the keys and lists"):
        tr.load(distributed / "rows_3" / "dcp", app=torch.optim.SGD(network().parameters()))


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_layouts_that_are_not_plain(tmp_path, stage):
    step, _, _ = write_zero(tmp_path / "run", stage, 2)
    path = next(step.glob("*rank_0_mp_rank_00_model_states.pt" if stage == 3 else "mp_rank_00_model_states.pt"))
    state = torch.load(path)
    torch.save({**state, "ds_autoep_layers": [{"ep_size": 2}]}, path)
    assert_refused(step, "expert parallelism")
    del state["param_shapes"][0]["2.weight"]
    torch.save(state, path)
    assert_refused(step, "elements left over")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_distributed_checkpoint_of_safetensors(tmp_path):
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    writer = dcp.FileSystemWriter(tmp_path / "dcp", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"model": network().state_dict(), "epoch": 3}, storage_writer=writer, no_dist=True)
    assert_same(released(tmp_path / "dcp"), network().state_dict())


@pytest.mark.parametrize("form", ["hugging_face", "no_collectives"])
@pytest.mark.slow
def test_distributed_checkpoints_with_no_common_index(distributed, tmp_path, form):
    copy = shutil.copytree(distributed / "grid_3x2" / form, tmp_path / "copy")
    assert_same(released(copy), load_file(distributed / "whole.safetensors"))
    assert_refused(min(copy.glob("shard-*" if form == "hugging_face" else "*.metadata")), "one rank's|one is missing")
    next(copy.glob("shard-00002-*" if form == "hugging_face" else "__1.metadata")).unlink()
    assert_refused(copy, "missing")
