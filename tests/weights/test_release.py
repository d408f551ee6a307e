"""The forms of a release, its casts, and its safety."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file

import torchrelay as tr
from tests.formats.support import assert_refused, assert_same, metadata_of, network, released, saved, tied_network
from torchrelay import _os
from torchrelay.formats.core.storage import DiskFile

OUTPUTS = ["out.safetensors", "out.pt", "out"]


@pytest.fixture
def source(tmp_path):
    return saved({"model": network().state_dict(), "epoch": 1}, tmp_path / "last.pt")


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("best.pth.tar", "best"), ("MODÈLE 1.PT", "MODÈLE 1"), ("v1.5.ckpt", "v1.5"), ("net.weights", "net"), ("a", "a")],
)
def test_default_name(source, name, expected):
    assert tr.release(source.rename(source.with_name(name))).output == source.with_name(
        f"{expected}_release.safetensors"
    )


def test_form_follows_the_suffix(source, tmp_path):
    assert load_file(tr.release(source, tmp_path / "A.SAFETENSORS").output)
    assert torch.load(tr.release(source, tmp_path / "new" / "A.PTH").output, weights_only=True)
    assert tr.release(source, tmp_path / "llama-3.1-8b").output.is_dir()
    assert tr.release(source, f"{tmp_path}/v1.final/").output.is_dir()
    for output, cause in (("m.onnx", "not a form"), ("m.t7", "only a Torch7 file")):
        with pytest.raises(tr.TorchrelayError, match=cause):
            tr.release(source, tmp_path / output)
    assert_refused(source, "need a folder", max_shard_size="1GB")


def test_ties(tmp_path):
    model = tied_network()
    source = saved(model.state_dict(), tmp_path / "lm.pt")
    report = tr.release(source)
    assert list(load_file(report.output)) == ["embed.weight"]
    assert metadata_of(report.output) == {"format": "pt", "head.weight": "embed.weight"}
    assert "embed.weight = head.weight" in str(report) and "stored once" in str(report)
    load_model(fresh := tied_network(), report.output)
    assert_same(fresh.state_dict(), model.state_dict())
    assert_same(load_file(tr.release(source, untie=True, force=True).output), model.state_dict())
    for untie in (False, True):
        output = tr.release(report.output if untie else source, tmp_path / "lm_2.pt", force=True).output
        state = torch.load(output, weights_only=True, mmap=True)
        assert_same(state, model.state_dict())
        assert (state["embed.weight"].data_ptr() != state["head.weight"].data_ptr()) == untie
        assert state["embed.weight"].data_ptr() % 64 == 0


@pytest.mark.parametrize("target", [torch.float32, torch.float16, torch.bfloat16])
def test_cast_rounds_as_torch_does(tmp_path, target):
    torch.manual_seed(0)
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    # Every value of the narrow types, every tie between two of them, and its neighbours on both sides.
    grids = [patterns.view(dtype).double().sort().values for dtype in (torch.float16, torch.bfloat16)]
    halves = torch.cat([(grid[1:] + grid[:-1]) / 2 for grid in grids])
    values = torch.cat([*grids, halves, halves * (1 + 1e-12), halves * (1 - 1e-12), halves * (1 + 1e-7)])
    values = values[(values.abs() < 6e4) | values.isinf()]
    state = {f"{dtype}.w": values.to(dtype) for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)}
    state |= {"f8.w": torch.randn(9, 4).to(torch.float8_e4m3fn).T, "empty.w": torch.ones(0), "one.w": torch.tensor(0.1)}
    others = {"count": torch.tensor(2**40 + 1), "mask": torch.ones(2, dtype=torch.bool), "z": torch.tensor([1e9j])}
    nans = torch.tensor([0x7FC00000, 0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    found = released(saved({**state, **others, "nan": nans}, tmp_path / "m.pt"), dtype=target)
    assert found.pop("nan").isnan().all()
    assert_same(found, {**{name: value.float().to(target) for name, value in state.items()}, **others})


@pytest.mark.parametrize(("value", "target"), [(-65520.0, "float16"), (3.4e38, "bfloat16"), (1e39, "float32")])
def test_overflow_is_refused_by_name(tmp_path, value, target):
    state = {"mask": torch.tensor([-torch.inf]), "bn.running_var": torch.tensor([1.0, value], dtype=torch.float64)}
    assert_refused(saved(state, tmp_path / "m.pt"), f"'bn.running_var' would overflow {target}", dtype=target)


@pytest.mark.parametrize("output", OUTPUTS)
def test_same_input_gives_same_bytes(source, tmp_path, output):
    tr.release(source, tmp_path / "a" / output)
    tr.release(shutil.copy(source, tmp_path / "other.pt"), tmp_path / "b" / output)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


@pytest.mark.parametrize("output", OUTPUTS)
def test_umask(source, tmp_path, output):
    before = os.umask(0o027)
    try:
        path = tr.release(source, tmp_path / output).output
    finally:
        os.umask(before)
    for each in [path, *path.glob("*")]:
        assert each.stat().st_mode & 0o777 == (0o750 if each.is_dir() else 0o640)


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("portable", [False, True])
def test_replaced_only_with_force(source, tmp_path, output, portable, monkeypatch):
    if portable:
        monkeypatch.setattr(_os, "succeeds", lambda *_: False)
        monkeypatch.setitem(sys.modules, "fcntl", None)
        monkeypatch.setattr(os, "link", raiser(OSError(errno.EPERM, "no links here")))
    target = tr.release(source, tmp_path / output, dtype="float16").output
    before = snapshot(tmp_path)
    with pytest.raises(tr.TorchrelayError, match=r"already exists.*force=True"):
        tr.release(source, target)
    assert snapshot(tmp_path) == before
    tr.release(source, target, force=True)
    assert tr.diff(source, target).ok
    assert sorted(path.name for path in tmp_path.iterdir()) == ["last.pt", output]


def test_never_replaces_the_source(source, tmp_path):
    (tmp_path / "soft.pt").symlink_to(source)
    os.link(source, tmp_path / "hard.pt")
    folder = tr.release(source, tmp_path / "shards", max_shard_size=100).output
    before = snapshot(tmp_path)
    pairs = [(source, tmp_path / name) for name in ("last.pt", "soft.pt", "hard.pt", "shards/../last.pt", ".")]
    for pair in [*pairs, (folder, folder), (folder, next(folder.glob("*.safetensors")))]:
        with pytest.raises(tr.TorchrelayError, match="never replaces its source"):
            tr.release(*pair, force=True)
    assert snapshot(tmp_path) == before


def test_replacing_a_folder_removes_only_old_weights(source, tmp_path):
    folder = tr.release(source, tmp_path / "out", max_shard_size="0.1kB").output
    (folder / "README.md").write_text("mine")
    tr.release(source, folder, force=True)
    assert sorted(path.name for path in folder.iterdir()) == ["README.md", "model.safetensors"]
    (folder / "notes").mkdir()
    with pytest.raises(tr.TorchrelayError, match="holds other folders"):
        tr.release(source, folder, force=True)


def raiser(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_failure_keeps_the_old_output(source, tmp_path, output, error, monkeypatch):
    target = tr.release(source, tmp_path / output, dtype="float16").output
    before = snapshot(tmp_path)
    monkeypatch.setattr(os, "fsync", raiser(error))
    with pytest.raises((tr.TorchrelayError, KeyboardInterrupt), match=r"^$|No space left.*Make space"):
        tr.release(source, target, force=True)
    assert snapshot(tmp_path) == before


def test_free_space_is_checked_first(source, monkeypatch):
    usage = shutil.disk_usage(source.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    assert_refused(source, "only 100 free")


def test_source_overwritten_meanwhile(tmp_path, monkeypatch):
    source = saved(network().state_dict(), tmp_path / "m.pt", _use_new_zipfile_serialization=False)
    read_into = DiskFile.read_into

    def read_and_overwrite(*arguments):
        read_into(*arguments)
        os.utime(source, (1, 1))

    monkeypatch.setattr(DiskFile, "read_into", read_and_overwrite)
    assert_refused(source, "changed while it was being read")


_STOPS_MIDWAY = """
import sys, time, torchrelay as tr
from torchrelay.formats.core.storage import Storage
chunks = Storage.chunks
def stop(self, *arguments):
    if self.label.startswith("tensor"):
        print(flush=True)
        time.sleep(60)
    return chunks(self, *arguments)
Storage.chunks = stop
tr.release(*sys.argv[1:], force=True)
"""


@pytest.mark.parametrize("output", ["out.safetensors", "out"])
@pytest.mark.slow
def test_kill_leaves_the_old_output_and_no_lasting_litter(source, tmp_path, output):
    target = tr.release(source, tmp_path / output, dtype="float16").output
    before = snapshot(tmp_path)
    with subprocess.Popen([sys.executable, "-c", _STOPS_MIDWAY, source, target], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            tr.release(source, tmp_path / "meanwhile.pt").output.unlink()
            assert len(list(tmp_path.glob(".*.tmp"))) == 1  # a live writer's temporary is left alone
        finally:
            writer.send_signal(signal.SIGKILL)
    assert before.items() <= snapshot(tmp_path).items()
    tr.release(source, target, force=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["last.pt", output]


@pytest.mark.slow
def test_full_disk_while_writing(tmp_path):
    source = saved({"a.weight": torch.ones(500_000)}, tmp_path / "m.pt")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))"
    for output in OUTPUTS:
        code = f"{limit}; from torchrelay.cli import main; main()"
        run = subprocess.run(
            [sys.executable, "-c", code, "release", source, "-o", tmp_path / output], capture_output=True
        )
        assert (run.returncode, len(run.stderr.splitlines())) == (1, 1)
        assert b"Make space" in run.stderr
        assert list(tmp_path.iterdir()) == [source]


@pytest.mark.slow
def test_from_pretrained_gives_the_same_logits(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2)).eval()
    base, tokens = tmp_path / "base", torch.tensor([[1, 7, 42]])
    model.save_pretrained(base, max_shard_size="3KB")
    for name in ("tokenizer.json", "tokenizer_config.json", "merges.txt", "trainer_state.json", "optimizer.pt"):
        (base / name).write_text("{}")

    def check(folder, expected):
        loaded, info = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values())
        torch.testing.assert_close(loaded(tokens).logits, expected(tokens).logits, rtol=0, atol=0)

    report = tr.release(base)
    names = ["config.json", "generation_config.json", "merges.txt", "model.safetensors", "tokenizer.json"]
    assert sorted(path.name for path in (tmp_path / "base_release").iterdir()) == [*names, "tokenizer_config.json"]
    assert sorted(report.dropped) == ["optimizer.pt", "trainer_state.json"]
    check(report.output, model)

    source = saved({"model": torch.nn.DataParallel(model).cpu().state_dict(), "step": 5}, tmp_path / "last.pt")
    folder = tr.release(source, config_from=base, dtype="bfloat16", max_shard_size="2KB").output
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values()
    assert len(set(shards)) > 2
    assert all(sum(t.nbytes for t in load_file(folder / shard).values()) <= 2000 for shard in shards)
    assert tr.diff(folder, source, rtol=0.01).ok
    check(folder, model.to(torch.bfloat16))


def test_ties_that_the_config_denies_are_written_out(tmp_path):
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": false}')
    folder = tr.release(saved(tied_network().state_dict(), tmp_path / "lm.pt"), config_from=tmp_path).output
    assert sorted(load_file(folder / "model.safetensors")) == ["embed.weight", "head.weight"]


def test_a_replaced_folder_names_the_companions_that_it_keeps(tmp_path):
    for name in ("base/config.json", "out/config.json", "out/tokenizer.json", "out/README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    source = saved(network().state_dict(), tmp_path / "m.pt")
    report = tr.release(source, tmp_path / "out", config_from=tmp_path / "base", force=True)
    assert "earlier 'README.md' and 'tokenizer.json'. Delete" in report.notes[-1]


def test_metadata_is_not_dropped_in_silence(tmp_path):
    save_file(network().state_dict(), tmp_path / "m.safetensors", {"format": "pt", "lora_alpha": "8"})
    assert tr.release(tmp_path / "m.safetensors").notes == ["The source's metadata is left out: 'lora_alpha'."]


@pytest.mark.slow
def test_bfloat16_needs_no_slow_import(source, tmp_path):
    code = """if True:
        import sys, torchrelay as tr
        sys.modules["ml_dtypes"] = None
        narrow = tr.release(sys.argv[1], dtype="bfloat16").output
        assert tr.inspect(narrow, check=True).ok and tr.diff(tr.average([narrow, narrow]).output, narrow).ok
    """
    assert subprocess.run([sys.executable, "-c", code, source]).returncode == 0
