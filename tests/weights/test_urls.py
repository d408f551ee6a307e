"""The file tools on an S3 server, against the same commands on a disk."""

import json

import pytest
import torch
from safetensors.torch import save_file

import torchrelay as tr
from tests.formats.support import command, network, saved

pytestmark = pytest.mark.slow
LAYERS = 100


@pytest.fixture
def models(tmp_path, bucket):
    """A base and a Trainer's run of adapters, on the disk and in the bucket."""
    torch.manual_seed(0)
    root, layers = tmp_path / "models", [f"layers.{index}.q" for index in range(LAYERS)]
    (root / "base").mkdir(parents=True)
    save_file({f"{layer}.weight": torch.randn(64, 64) for layer in layers}, root / "base" / "model.safetensors")
    for name in ("config.json", "tokenizer.json", "LICENSE"):
        (root / "base" / name).write_text("{}")
    for step in (1, 2):
        (folder := root / "run" / f"checkpoint-{step}").mkdir(parents=True)
        shapes = {"A": (2, 64), "B": (64, 2)}
        factors = {f"base_model.model.{n}.lora_{k}.weight": torch.randn(s) for n in layers for k, s in shapes.items()}
        save_file(factors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": step}))
        (folder / "trainer_state.json").write_text(json.dumps({"best_model_checkpoint": "run/checkpoint-1"}))
    torch.save({f"{layer}.weight": torch.randn(64, 64) for layer in layers}, root / "last.pt")
    bucket.fs.put(f"{root}/", f"{bucket.name}/", recursive=True)
    return root


def contents(bucket, prefix):
    names = [key for key in bucket.keys() if key.startswith(prefix)]  # noqa: SIM118
    return {name.removeprefix(prefix): bucket.fs.cat_file(f"{bucket.name}/{name}") for name in names}


def test_every_command_gives_the_bytes_that_it_gives_on_a_disk(models, bucket):
    lines = [
        "release {}/run --best --merge-into {}/base --max-shard-size 1MB",
        "average {}/run --last 2 --merge-into {}/base --dtype float16",
        "average {}/run/checkpoint-1 {}/run/checkpoint-2 --weight 1 --weight 2",
        "release {}/last.pt --config-from {}/base",
    ]
    for number, line in enumerate(lines):
        reports = []
        bucket.reset()
        for root in (models, bucket.url):
            words = [word.format(root) for word in line.split()]
            result = command(*words, "-o", f"{root}/out{number}/", "--json")
            assert result.exit_code == 0, result.stderr
            reports.append(result.stdout.replace(str(root), ""))
        expected = {path.name: path.read_bytes() for path in (models / f"out{number}").iterdir()}
        assert contents(bucket, f"out{number}/") == expected and reports[0] == reports[1]
        assert len(bucket.requests) < 2 * LAYERS, line
    assert str(tr.release(f"{bucket.url}/last.pt").output) == f"{bucket.url}/last_release.safetensors"
    assert tr.inspect(f"{bucket.url}/last_release.safetensors", check=True).check.tensors == LAYERS


def test_an_output_is_whole_or_absent(models, bucket):
    base, output = f"{bucket.url}/base", f"{bucket.url}/out/"
    tr.release(base, output, max_shard_size="1MB")
    bucket.fs.pipe_file(f"{bucket.name}/out/notes.txt", b"mine")
    before = contents(bucket, "")
    for target in (output, base, f"{base}/model.safetensors"):
        with pytest.raises(tr.TorchrelayError, match=r"already exists|never replaces its source"):
            tr.release(base, target, force=target != output)
    bucket.fault = lambda request: 403 if request.method in ("PUT", "POST") and "safetensors" in request.path else None
    for target in (output, f"{bucket.url}/new/", f"{bucket.url}/new.safetensors"):
        with pytest.raises(tr.TorchrelayError):
            tr.release(base, target, force=True)
    assert contents(bucket, "") == before and not bucket.uploads()
    bucket.fault = lambda request: None
    tr.release(base, output, force=True)
    assert list(contents(bucket, "out/")) == [
        "LICENSE",
        "config.json",
        "model.safetensors",
        "notes.txt",
        "tokenizer.json",
    ]


def test_no_secret_is_shown_or_written(tmp_path, bucket, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bucket.fs.put_file(str(saved(network().state_dict(), tmp_path / "m.pt")), f"{bucket.name}/m.pt")
    url = bucket.fs.url(f"{bucket.name}/m.pt")
    secret = url.rpartition("Signature=")[2].partition("&")[0]
    lines = {
        ("inspect", url): 0,
        ("inspect", url, "--json"): 0,
        ("release", url, "--json"): 0,
        ("average", url, url, "-o", "mean/"): 0,
        ("release", url, "--select", "none", "--force"): 1,
        ("release", url, "--merge-into", url, "--force"): 1,
        ("release", "m.pt", "--config-from", url): 1,
        ("release", "m.pt", "-o", url, "--force"): None,
        ("release", "m.pt", "-o", url, "--max-shard-size", "1GB"): 2,
        ("release", url, url): 2,
    }
    for words, status in lines.items():
        result = command(*words)
        assert result.exit_code == status or (status is None and result.exit_code), result.output
        assert secret not in result.output and "Signature" not in result.output
    assert (tmp_path / "m_release.safetensors").exists()
    assert not [path for path in tmp_path.rglob("*.*") if b"Signature" in path.read_bytes()]
