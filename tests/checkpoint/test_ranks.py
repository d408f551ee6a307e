"""Saving and resuming in real two-rank jobs on loopback."""

import datetime
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import torchrelay as tr
from tests.support import jobs
from torchrelay import _job
from torchrelay._torch import private

SCRIPT = Path(__file__).with_name("job_script.py")
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(folder, scenario, restarts):
    with jobs.agent(2, SCRIPT, folder, scenario, options=[f"--max-restarts={restarts}"], forked=[]) as process:
        jobs.finish(process)


def check(folder, resumed):
    first, second = (json.loads((folder / f"seen-{rank}.json").read_text()) for rank in (0, 1))
    for rank, seen in enumerate((first, second)):
        assert seen["resumed"] == (resumed and resumed | {"rank": rank})
        assert (seen["turn 0"], seen["turn 1"], seen["written by"]) == (True, True, rank)
        assert "value cannot be saved" in seen["refused"]
        assert "is a folder" in seen["unwritable"]
        assert seen["background"] == ["step-00000005.safetensors"]
        assert "does not exist" in seen["unseen"]
        assert "Every node must see the same" in seen["unseen"]
        assert "another state than rank 0's" in seen["differs"]
    assert tr.load(folder / "best") == {"alone": True}
    assert second["refused"].startswith("Rank 0 could not save")
    assert first["unseen"].startswith("Rank 1 could not resume")
    assert (first["returned"], second["returned"]) == (["step"], ["average", "step"])
    assert first["weight"] == second["weight"] == 0


@pytest.mark.slow
def test_under_torchrun_after_a_restart(tmp_path):
    torchrun(tmp_path, "main", restarts=1)
    check(tmp_path, {"step": 1})


@pytest.mark.slow
def test_in_a_process_group_without_torchrun(tmp_path):
    job = (
        os.environ | ENVIRONMENT | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
    )
    command = [sys.executable, SCRIPT, tmp_path, "main"]
    processes = [subprocess.Popen(command, env=job | {"RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    check(tmp_path, None)


@pytest.mark.slow
def test_a_rank_may_save_after_rank_0_has_finished(tmp_path):
    torchrun(tmp_path, "late", restarts=0)
    assert tr.load(tmp_path / "only", strict=False) == {"rank": 0}


@pytest.mark.parametrize(
    ("rank", "call", "remedy"),
    [
        (1, lambda path: tr.save(path, epoch=1), "same path"),
        (0, lambda path: tr.Checkpoints(path).resume(), "use load"),
    ],
    ids=["save", "resume"],
)
def test_a_call_that_the_other_rank_never_makes_is_an_error(path, monkeypatch, rank, call, remedy):
    store = dist.HashStore()
    store.set_timeout(datetime.timedelta(seconds=0.1))
    monkeypatch.setattr(_job, "rank_and_size", lambda: (rank, 2))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(private, "default_store", lambda: store)
    monkeypatch.setattr(_job, "_WARN_SECONDS", 0)
    with pytest.warns(UserWarning, match=f"Rank {rank} has waited"), pytest.raises(tr.TorchrelayError, match=remedy):
        call(path)
    assert not path.exists()
