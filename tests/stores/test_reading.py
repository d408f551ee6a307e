"""Every format reads from a store as it does from a disk, and fetches little more than what is asked for."""

import functools
import gzip
import http.server
import importlib
import json
import os
import sys
import tempfile
import threading
import traceback
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from torch import nn

import torchrelay as tr
from tests.formats.support import adam_state, assert_same, network, with_aliases
from tests.formats.test_containers import packed, torch_bytes
from tests.formats.test_folders import write_zero
from tests.stores.servers import Proxy, free_port
from torchrelay import _fs, torch7
from torchrelay._fs import stores
from torchrelay.cli import main
from torchrelay.formats.source import open_source

pytestmark = pytest.mark.slow
MIB = 1 << 20


def save_distributed(state, folder):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=folder)


def write_shards(folder, weights):
    folder.mkdir(parents=True)
    places = {name: f"model-{1 + index % 2:05d}-of-00002.safetensors" for index, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text("{}")


def write_every_kind(root):
    model = network()
    weights = model.state_dict()
    state = {"model": weights, "optimizer": adam_state(model), "epoch": 3}
    torch.save(state, root / "zip.pt")
    torch.save(state, root / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save({"weight": torch.randn(300, 2000)[:, ::40].T}, root / "strided.pt")
    save_file(weights, root / "a name [1]+%20.safetensors")
    np.savez(root / "arrays.npz", weight=np.ones((3, 4), np.float32))
    (root / "packed.pt.gz").write_bytes(gzip.compress(torch_bytes(state)))
    for kind in "tar", "tar.gz", "zip", "deflated":
        (root / f"bundle.{kind}").write_bytes(packed(kind, {"in/model.pt": torch_bytes(state), "notes.txt": b"x"}))
    linear = torch7.Object("nn.Linear", {"weight": np.random.rand(200, 100), "bias": np.random.rand(200)})
    torch7.save(root / "lua.t7", linear)
    write_shards(root / "shards", weights)
    write_shards(root / "pipeline" / "unet", weights)
    (root / "pipeline" / "model_index.json").write_text('{"unet": ["diffusers", "UNet"]}')
    save_distributed(state, root / "distributed")
    for stage in 2, 3:
        write_zero(root / f"zero{stage}", stage, 3)
    run = tr.Checkpoints(root / "run")
    for step in 1, 2:
        run.save(step, model=network(step))


def upload(bucket, root):
    for name, path in _fs.files_under(root).items():
        bucket.fs.pipe_file(f"{bucket.name}/{name}", path.read_bytes())


def test_every_kind_of_source_reads_as_from_a_disk(bucket, tmp_path):
    (root := tmp_path / "root").mkdir()
    write_every_kind(root)
    upload(bucket, root)
    bucket.fs.call_s3("put_object", Bucket=bucket.name, Key="shards/", Body=b"")  # as a web console marks a folder
    for path in root.iterdir():
        url = f"{bucket.url}/{path.name}"
        assert str(tr.inspect(url)) == str(tr.inspect(path)).replace(str(root), bucket.url)
        outputs = [
            tr.release(each, tmp_path / "out.safetensors", force=True).output.read_bytes() for each in (path, url)
        ]
        assert outputs[0] == outputs[1], path.name
    assert tr.diff(f"{bucket.url}/distributed", f"{bucket.url}/legacy.pt").ok
    tr.load(f"{bucket.url}/shards", model=(model := network(5)))
    assert_same(model.state_dict(), network().state_dict())
    assert torch7.load(f"{bucket.url}/lua.t7").weight.tolist() == torch7.load(root / "lua.t7").weight.tolist()
    torch7.convert(f"{bucket.url}/lua.t7", f"{bucket.url}/converted/")
    assert {"converted/model.py", "converted/model.safetensors"} < set(bucket.keys())
    mean = tr.average([f"{bucket.url}/zip.pt", f"{bucket.url}/shards"], f"{bucket.url}/mean.pt").output
    assert tr.diff(mean, root / "zip.pt").ok


@pytest.mark.parametrize("form", ["ours", "run", "zip", "legacy", "distributed"])
def test_little_more_than_the_weights_is_fetched(bucket, tmp_path, monkeypatch, form):
    model = nn.Sequential(*(nn.Linear(size, 256) for size in [6000, *[200] * 20]))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(adam_state(model))
    state, path = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "root" / form
    path.parent.mkdir()
    if form in ("zip", "legacy"):
        torch.save(state, path, _use_new_zipfile_serialization=form == "zip")
    elif form == "run":
        tr.Checkpoints(path).save(1, model=model, optimizer=optimizer)
    else:
        save_distributed(state, path) if form == "distributed" else tr.save(path, model=model, optimizer=optimizer)
    upload(bucket, path.parent)
    monkeypatch.setattr(tempfile, "TemporaryFile", None)  # Nothing is staged.
    url, size = f"{bucket.url}/{form}", sum(parameter.nbytes for parameter in model.parameters())

    tr.inspect(url)
    assert bucket.fetched < MIB // 2 and len(bucket.requests) < 25
    for output in "out.safetensors", "out.pt":
        bucket.reset()
        tr.release(url, tmp_path / output)
        assert size < bucket.fetched < 1.1 * size
    assert_same(load_file(tmp_path / "out.safetensors"), model.state_dict())
    bucket.reset()
    tr.load(url, model=model, optimizer=optimizer) if form in ("ours", "run") else tr.load(url, model=model)
    assert bucket.fetched < 1.05 * 3 * size


@pytest.mark.parametrize(("form", "count"), [("safetensors", 10_000), ("pt", 2_000)])
def test_many_small_tensors_take_few_requests(bucket, tmp_path, form, count):
    sizes = np.random.default_rng(0).integers(1, 1000, count).tolist()
    weights = {f"layer{index}.weight": torch.full((size,), float(index)) for index, size in enumerate(sizes)}
    (save_file if form == "safetensors" else torch.save)(weights, tmp_path / "many")
    upload(bucket, tmp_path)
    url, size = f"{bucket.url}/many", (tmp_path / "many").stat().st_size
    for call in (
        lambda: tr.release(url, tmp_path / "out.safetensors"),
        lambda: tr.load(url),
        lambda: tr.diff(url, tmp_path / "many"),
    ):
        bucket.reset()
        call()
        assert len(bucket.requests) < 100 and bucket.fetched < 2 * size
    assert_same(with_aliases(tmp_path / "out.safetensors"), weights)


def test_a_torch7_file_is_described_without_its_weights_and_checked_with_them(bucket, tmp_path):
    layers = [torch7.Object("nn.Linear", {"weight": np.full((500, 500), np.nan, np.float32)}) for _ in range(4)]
    torch7.save(url := f"{bucket.url}/model.t7", torch7.Object("nn.Sequential", {"modules": layers}))
    bucket.reset()
    assert len(tr.inspect(url).layers) == 5 and bucket.fetched < MIB // 8
    assert not tr.inspect(url, check=True).ok


@pytest.fixture
def web(bucket):
    """Gives a signed http URL for a key. The server then knows nothing of S3's conditions or listings."""
    with Proxy(bucket.upstream) as server:
        client = {"endpoint_url": f"http://127.0.0.1:{server.port}", "config_kwargs": {"signature_version": "s3v4"}}
        signer = type(bucket.fs)(**client)
        server.url = lambda key: signer.sign(f"{bucket.name}/{key}")
        yield server


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("size", [3 * MIB, MIB], ids=["replaced", "shortened"])
def test_an_object_that_changes_is_an_error(bucket, web, tmp_path, scheme, size):
    def put(value, count):
        save_file({"weight": torch.full((count,), value, dtype=torch.uint8)}, tmp_path / "a")
        upload(bucket, tmp_path)

    def replace(request):
        if request.headers.get("Range", "bytes=0-").split("=")[1].split("-")[0] != "0":
            put(2, size)

    server, url = (bucket, f"{bucket.url}/a") if scheme == "s3" else (web, web.url("a"))
    target = torch.zeros(3 * MIB, dtype=torch.uint8)
    for call in lambda: tr.release(url, tmp_path / "out.pt"), lambda: tr.load(url, weight=target):
        put(1, 3 * MIB)
        server.fault = replace
        with pytest.raises(tr.TorchrelayError, match="changed while it was being read"):
            call()
    assert os.listdir(tmp_path) == ["a"] and not target.any()


def test_passing_faults_are_retried(bucket, web, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_WEB_PAUSES", (0,) * 3)
    weights = {"weight": torch.randn(MIB)}
    save_file(weights, tmp_path / "a")
    upload(bucket, tmp_path)
    for server, url in (bucket, f"{bucket.url}/a"), (web, web.url("a")):
        faults = ["cut", 500, None, "drop"]
        server.fault = lambda request, faults=faults: faults.pop() if faults and "Range" in request.headers else None
        assert_same(tr.load(url), weights)
        assert not faults


def test_a_signature_is_never_shown(bucket, web, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_WEB_PAUSES", ())
    save_file(network().state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "cut.pt").write_bytes(torch_bytes(network().state_dict())[:-100])
    upload(bucket, tmp_path)
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)
    url = web.url("model.safetensors")
    texts = [repr(tr.inspect(url)), repr(tr.release(url))]
    for command in (
        ["inspect", url],
        ["diff", url, url],
        ["release", url, "--force", "-o", "f/"],
        ["average", url, url, "--force"],
    ):
        for flags in [], ["--json"]:
            result = CliRunner().invoke(main, [*command, *flags])
            assert result.exit_code == 0, result.output
            texts.append(result.output)
    texts += [f"{name} {path.read_bytes()}" for name, path in _fs.files_under(out).items()]
    closed = url.replace(str(web.port), str(free_port()))
    for source, fault, words in [
        (web.url("cut.pt"), None, "truncated"),
        (web.url("absent.pt"), None, "does not exist"),
        (url, 403, "credentials"),
        (url, 500, "try again"),
        (closed, None, "could not be read"),
    ]:
        web.fault = lambda request, fault=fault: fault
        with pytest.raises(tr.TorchrelayError, match=words) as caught:
            tr.load(source)
        texts += traceback.format_exception(caught.value)
    with pytest.raises(tr.UsageError, match="can only be read") as caught:
        tr.save(url, epoch=1)
    assert [text for text in [*texts, str(caught.value)] if "X-Amz" in text] == []


def test_a_server_that_ignores_ranges_is_refused(tmp_path):
    save_file({"weight": torch.ones(MIB)}, tmp_path / "a")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            with pytest.raises(tr.TorchrelayError, match=r"does not send parts of it\. Download it"):
                tr.load(f"http://127.0.0.1:{server.server_port}/a")
        finally:
            server.shutdown()


def test_the_hub_is_read_at_one_commit(monkeypatch, tmp_path):
    """The branch moves on after each question about it. Only the Hub's HTTP calls are replaced."""
    import huggingface_hub as hub
    from huggingface_hub import hf_file_system

    files = {}
    for commit in range(20):
        write_shards(folder := tmp_path / f"{commit:040x}", {name: torch.full((5000,), float(commit)) for name in "ab"})
        files[folder.name] = {path.name: path.read_bytes() for path in folder.iterdir()}
    heads = iter(files)

    def repo_info(self, repo_id, *, revision=None, **_):
        return SimpleNamespace(sha=revision if revision in files else next(heads))

    def list_repo_tree(self, repo_id, path=None, *, revision=None, **_):
        return [hub.RepoFile(path=name, size=len(data), oid=revision) for name, data in files[revision].items()]

    def get_paths_info(self, repo_id, paths, **options):
        return [each for each in list_repo_tree(self, repo_id, **options) if each.path == paths]

    def fetch_range(self, start, stop):
        return files[self.resolved_path.revision][self.resolved_path.path_in_repo][start:stop]

    monkeypatch.setattr(hub.constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(hub.HfApi, "repo_info", repo_info)
    monkeypatch.setattr(hub.HfApi, "list_repo_tree", list_repo_tree)
    monkeypatch.setattr(hub.HfApi, "get_paths_info", get_paths_info)
    monkeypatch.setattr(hf_file_system.HfFileSystemFile, "_fetch_range", fetch_range)
    with open_source("hf://owner/name") as contents:
        assert contents.tree["a"].numpy().tolist() == contents.tree["b"].numpy().tolist()
        assert str(contents.path) == "hf://owner/name"


@pytest.mark.parametrize(
    ("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs"), ("az", "adlfs"), ("hf", "huggingface_hub")]
)
def test_a_missing_back_end_is_named(monkeypatch, scheme, package):
    monkeypatch.setattr(importlib.import_module("fsspec.registry"), "registry", {})
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=package):
        tr.inspect(f"{scheme}://owner/name/a.pt")
