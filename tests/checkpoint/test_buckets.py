"""`save`, `load` and `Checkpoints` in a bucket."""

import pytest
import torch

import torchrelay as tr
from tests.checkpoint.helpers import Net, assert_same, states, trained
from tests.support import jobs
from torchrelay.checkpoint import transfer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::torchrelay.TorchrelayWarning")]


def test_a_run_rotates_keeps_its_best_and_belongs_to_one_job(bucket, path):
    url, (model, optimizer) = f"{bucket.url}/run", trained()
    run = tr.Checkpoints(url, keep=1, best=("loss", "min"), background=True)
    assert run.resume(model=model) is None
    for step, loss in enumerate([2, 1, 3], 1):
        run.save(step, model=model, optimizer=optimizer, loss=loss)
    assert tr.load(run.best_path)["step"] == 2
    other, second = trained(1)
    requeued = tr.Checkpoints(url, keep=1)
    assert requeued.resume(model=other, optimizer=second) == {"loss": 3, "step": 3}
    assert_same(states(other, second), states(model, optimizer))
    requeued.save(4, model=model, loss=4)
    for late, words in (run, "Another job has saved step 4"), (tr.Checkpoints(url), "another run"):
        with pytest.raises(tr.TorchrelayError, match=words):
            late.save(5, loss=0)
    assert bucket.keys() == [f"run/step-0000000{step}.safetensors" for step in (2, 4)]
    tr.save(path, model=model), tr.save(f"{bucket.url}/one", model=model)
    assert bucket.fs.cat_file(f"{bucket.name}/one") == path.read_bytes()


@pytest.mark.parametrize("held", [transfer._HELD_BYTES, 0])
def test_a_load_fetches_each_byte_once_in_few_requests(bucket, monkeypatch, held):
    monkeypatch.setattr(transfer, "_HELD_BYTES", held)

    def build():
        model = torch.nn.ParameterList([torch.randn(100) for _ in range(2000)] + [torch.randn(1500, 1000).T])
        return model.append(torch.randn(3).double())

    saved, model = build(), build()
    tr.save(f"{bucket.url}/many", model=saved)
    bucket.reset()
    tr.load(f"{bucket.url}/many", model=model)
    assert all(map(torch.equal, model, saved))
    assert bucket.fetched < 1.05 * bucket.fs.size(f"{bucket.name}/many") and len(bucket.requests) < 20


def test_damage_to_weights_that_are_too_large_to_hold_is_an_error_or_is_overwritten(bucket, monkeypatch):
    monkeypatch.setattr(transfer, "_HELD_BYTES", 0)
    run, model = tr.Checkpoints(f"{bucket.url}/run"), Net(seed=3).double()
    for step in 1, 2:
        run.save(step, model=Net(seed=step))
    data = bytearray(bucket.fs.cat_file(newest := str(run.paths[-1])))
    data[-1] ^= 1
    bucket.fs.pipe_file(newest, bytes(data))
    for call in lambda: tr.load(newest, model=model), lambda: run.resume(model=model, strict=False):
        with pytest.raises(tr.TorchrelayError, match="partly overwritten"):
            call()
    with pytest.warns(tr.TorchrelayWarning, match="Passing over"):
        assert run.resume(model=model)["step"] == 1
    assert_same(states(model), states(Net(seed=1).double()))


def test_a_refused_read_is_no_fresh_start_and_changes_nothing(bucket):
    run, model = tr.Checkpoints(f"{bucket.url}/run"), Net(seed=1)
    run.save(1, model=Net(), large=torch.ones(2_000_000))
    for is_refused in lambda _: True, lambda request: len(request.headers.get("Range", "")) > len("bytes=0-999999"):
        bucket.fault = lambda request, is_refused=is_refused: 403 if is_refused(request) else None
        with pytest.raises(tr.TorchrelayError, match=bucket.name):
            run.resume(model=model)
    assert_same(states(model), states(Net(seed=1)))
    bucket.reset()
    with pytest.raises(tr.TorchrelayError, match="no-such-bucket"):
        tr.Checkpoints("s3://no-such-bucket/run").resume()


def test_each_rank_writes_and_reads_its_own_shards(bucket, tmp_path):
    script = "-m", "tests.checkpoint.sharded_job", tmp_path, "in_a_bucket"
    with jobs.agent(2, *script, forked=jobs.TRAINING, BUCKET_URL=bucket.url) as process:
        jobs.finish(process)
    keys = bucket.keys()
    assert [key[:17] for key in keys] == ["run/step-00000002"] * 3
    size = sum(bucket.fs.size(f"{bucket.name}/{key}") for key in keys)
    assert size < bucket.fetched < 1.05 * size
    bucket.reset()
    assert tr.diff(f"{bucket.url}/run", tmp_path / "wide", state=True).ok
    assert bucket.fetched < size / 100
    assert tr.diff(f"{bucket.url}/run", tmp_path / "wide").ok  # which reads the weights alone
    assert bucket.fetched < size / 2.8
