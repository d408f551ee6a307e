"""Whatever happens to an upload, the checkpoints before it stay whole, and what it left is cleared."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load, save_file

import torchrelay as tr
from tests.formats.support import assert_same, network
from tests.stores.servers import free_port
from tests.stores.test_reading import MIB, upload, write_shards
from torchrelay._fs import uploads

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::torchrelay.TorchrelayWarning")]
SIZE = 6 * MIB  # two parts
STAGES = {
    "start": lambda request: request.method == "POST" and "uploadId" not in request.path,
    "part": lambda request: "partNumber=2" in request.path,
    "commit": lambda request: request.method == "POST" and "uploadId" in request.path,
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    for name in "_PART_BYTES", "_FRUGAL_PART_BYTES":
        monkeypatch.setattr(uploads, name, 5 * MIB)


@pytest.fixture
def impatient(bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


def filled(step, size=SIZE):
    return torch.full((size,), step, dtype=torch.uint8)


def resumed_step(run):
    state = run.resume()
    assert state["data"].unique().tolist() == [state["step"]]
    return state["step"]


SAVER = """
import sys, torch, torchrelay as tr, torchrelay._fs.uploads
tr._fs.uploads._PART_BYTES = 5 << 20
run = tr.Checkpoints(sys.argv[1], keep=1, background=True)
step = run.resume()["step"] + 1
run.save(step, data=torch.full((6 << 20,), step, dtype=torch.uint8))
"""


def test_a_killed_upload_is_absent_and_is_cleared_by_the_next_job(bucket):
    def kill(request):
        if STAGES["part"](request):
            process.kill()
            return "drop"

    url = f"{bucket.url}/run"
    tr.Checkpoints(url).save(1, data=filled(1, 10))
    bucket.fault = kill
    process = subprocess.Popen([sys.executable, "-c", SAVER, url])
    assert process.wait() == -9
    assert (bucket.keys(), bucket.uploads()) == (["run/step-00000001.safetensors"], ["run/step-00000002.safetensors"])
    bucket.reset()
    run = tr.Checkpoints(url, keep=1)
    assert resumed_step(run) == 1
    run.save(3, data=filled(3, 10))
    assert (bucket.keys(), bucket.uploads()) == (["run/step-00000003.safetensors"], [])


def test_a_background_upload_outlasts_the_script(bucket):
    """Each connection is then new, and looks up the host's name, while the interpreter is shutting down."""
    tr.Checkpoints(url := f"{bucket.url}/run").save(1, data=filled(1, 10))
    faults = ["drop"]
    bucket.fault = lambda request: faults.pop() if faults and STAGES["part"](request) else None
    code = "import aiohttp; aiohttp.TCPConnector._use_dns_cache = property(lambda _: False, lambda *_: None)" + SAVER
    env = os.environ | {"AWS_ENDPOINT_URL": f"http://localhost:{bucket.port}"}
    subprocess.run([sys.executable, "-c", code, url], env=env, check=True)
    assert resumed_step(tr.Checkpoints(url)) == 2 and not faults


def test_a_save_that_fails_keeps_the_earlier_one(bucket, impatient):
    run = tr.Checkpoints(f"{bucket.url}/run", keep=1)
    run.save(1, data=filled(1, 10))
    for stage, fault in ("start", 403), ("part", 500), ("part", "drop"), ("commit", 500), ("commit", 403):
        bucket.fault = lambda request, stage=stage, fault=fault: fault if STAGES[stage](request) else None
        with pytest.raises(tr.TorchrelayError, match=r"step-00000002\.safetensors could not be written"):
            run.save(2, data=filled(2))
        assert (bucket.keys(), bucket.uploads()) == (["run/step-00000001.safetensors"], [])
    assert resumed_step(tr.Checkpoints(f"{bucket.url}/run")) == 1

    # The store goes away in the middle, so that not even the upload can be dropped.
    bucket.reset()
    bucket.fault = lambda _: "drop" if any(map(STAGES["part"], bucket.requests)) else None
    with pytest.raises(tr.TorchrelayError, match="could not be written"):
        run.save(2, data=filled(2))
    assert bucket.uploads() == ["run/step-00000002.safetensors"]
    bucket.reset()
    run.save(3, data=filled(3, 10))
    assert (bucket.keys(), bucket.uploads()) == (["run/step-00000003.safetensors"], [])


def test_passing_faults_are_retried(bucket, monkeypatch):
    """That includes a commit that was made and whose answer was lost, which must not pass for another job's."""
    monkeypatch.setattr("botocore.retryhandler.random.random", lambda: 0.01)
    run, stages = tr.Checkpoints(f"{bucket.url}/run", keep=1), STAGES | {"put": lambda request: request.method == "PUT"}
    cases = [("start", 503), ("part", 500), ("part", "lose"), ("commit", "drop"), ("commit", "lose"), ("put", "lose")]
    for step, (stage, fault) in enumerate(cases):
        left = [fault]
        bucket.fault = lambda request, stage=stage, left=left: left.pop() if left and stages[stage](request) else None
        run.save(step, data=filled(step, 10 if stage == "put" else SIZE))
        assert resumed_step(run) == step and not left and len(bucket.keys()) == 1
    assert bucket.uploads() == []


def test_a_refused_write_is_not_taken_for_a_lost_answer(bucket, impatient):
    tr.save(url := f"{bucket.url}/a", data=filled(1, 10))
    bucket.fault = lambda request: 403 if request.method == "PUT" else None
    with pytest.raises(tr.TorchrelayError, match="credentials"):
        tr.save(url, data=filled(1, 10))


@pytest.mark.parametrize("fault", ["key", "secret", "no keys", "no server"])
def test_resume_is_never_a_fresh_start_for_want_of_an_answer(bucket, impatient, monkeypatch, fault):
    if fault == "secret" and bucket.kind == "moto":
        pytest.skip("moto checks no signature")
    tr.Checkpoints(url := f"{bucket.url}/run").save(1, data=filled(1, 10))
    type(bucket.fs).clear_instance_cache()
    if fault == "no keys":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    elif fault == "no server":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    else:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID" if fault == "key" else "AWS_SECRET_ACCESS_KEY", "wrong-value")
    for call in tr.Checkpoints(url).resume, lambda: tr.load(url), lambda: tr.save(f"{url}.one", epoch=1):
        with pytest.raises(tr.TorchrelayError, match="network" if fault == "no server" else "credentials") as caught:
            call()
        assert "wrong-value" not in str(caught.value)


@pytest.mark.parametrize("output", ["model.safetensors", "model.pt"])
def test_a_release_is_read_by_its_formats_own_library(bucket, tmp_path, output):
    save_file(weights := {"large": torch.randn(SIZE // 4), **network().state_dict()}, source := tmp_path / "a")
    report = tr.release(source, url := f"{bucket.url}/{output}")
    with bucket.fs.open(url) as file:
        assert_same(torch.load(file) if output == "model.pt" else load(file.read()), weights)
    assert report.output_size == bucket.fs.size(url)
    with pytest.raises(tr.TorchrelayError, match="already exists"):
        tr.release(source, url)
    with pytest.raises(tr.TorchrelayError, match="is the source itself"):
        tr.release(url, url, force=True)


@pytest.mark.parametrize("output", ["model.safetensors", "model/"])
def test_a_killed_release_leaves_the_earlier_one_and_is_cleared_by_the_next(bucket, tmp_path, output):
    def kill(request):
        if STAGES["part"](request):
            process.kill()
            return "drop"

    for value, size in (1, 10), (2, 9 * MIB):
        save_file({"weight": filled(value, size)}, tmp_path / f"{value}.safetensors")
    tr.release(tmp_path / "1.safetensors", url := f"{bucket.url}/{output}")
    bucket.fault = kill
    process = subprocess.Popen(
        [sys.executable, "-m", "torchrelay", "release", tmp_path / "2.safetensors", "-o", url, "--force"]
    )
    assert process.wait() == -9 and len(bucket.uploads()) == 1
    bucket.reset()
    assert torch.equal(tr.load(url)["weight"], filled(1, 10))
    tr.release(tmp_path / "1.safetensors", url, force=True)
    assert len(bucket.keys()) == 1 and not bucket.uploads()


def test_a_released_folder_is_never_a_mixture(bucket, impatient, tmp_path):
    """The store goes away at each change in turn. What is left is the old model, the new one, or an error."""
    for value in 1, 2:
        write_shards(tmp_path / str(value), {name: torch.full((10,), float(value)) for name in "ab"})
    (tmp_path / "1" / "README.md").write_text("kept")
    url, found = f"{bucket.url}/1/", []
    while 2 not in found:
        upload(bucket, tmp_path)
        bucket.reset()
        bucket.fault = lambda _: (
            500 if sum(r.method in ("PUT", "DELETE") for r in bucket.requests) > len(found) else None
        )
        try:
            tr.release(tmp_path / "2", url, force=True, max_shard_size=40)
        except tr.TorchrelayError as error:
            assert "could not be" in str(error)
        bucket.reset()
        try:
            loaded = tr.load(url)
            [value] = torch.cat([loaded["a"], loaded["b"]]).unique().tolist()
        except tr.TorchrelayError:
            value = None
        found.append(value)
    assert found[0] == 1 and bucket.fs.cat_file(f"{url}README.md") == b"kept"
