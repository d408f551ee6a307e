"""Real torchrun jobs on loopback."""

import json

import pytest
import torch

import torchrelay as tr
from tests.parallel import cases, job_cases, restartable, same_bits
from tests.parallel.models import normed
from tests.support.jobs import agent, finish, free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """One job of two nodes, with two ranks and one, runs everything."""
    folder, port = tmp_path_factory.mktemp("job"), free_port()
    torch.set_default_dtype(torch.float32)
    for name in same_bits.RUNS:
        torch.save(same_bits.train(name, 1), folder / f"{name}.pt")
    script = ("-m", "tests.parallel.job_cases", folder)
    with agent(2, *script, port=port, nodes=2) as first, agent(1, *script, port=port, nodes=2) as second:
        finish(first), finish(second)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("name", [*cases.CASES, *job_cases.CHECKS])
def test_on_every_rank(name, failures):
    for rank in failures:
        assert rank[name] is None, rank[name]


def assert_ends_as_one_process_does(folder):
    torch.set_default_dtype(torch.float32)  # as in the script
    restartable.train(folder / "alone")
    found, expected = normed().double(), normed().double()
    assert tr.Checkpoints(folder / "run").resume(model=found)["step"] == 6
    tr.Checkpoints(folder / "alone" / "run").resume(model=expected)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-10, atol=1e-10)


def test_two_nodes_restart_after_losing_a_rank(tmp_path):
    script = ("-m", "tests.parallel.restartable", tmp_path, 3)
    job = {"port": free_port(), "nodes": 2, "options": ["--max-restarts=3", "--monitor-interval=0.1"]}
    with agent(2, *script, **job) as first, agent(1, *script, **job) as second:
        output = finish(first) + finish(second)
    assert output.count("from epoch 0") == 3 and output.count("from epoch 3") >= 3
    assert_ends_as_one_process_does(tmp_path)


def test_a_job_that_loses_a_rank_ends_and_resumes_on_another_size(tmp_path):
    script = ("-m", "tests.parallel.restartable", tmp_path, 3)
    with agent(2, *script) as doomed:
        doomed.communicate(timeout=120)
    assert doomed.returncode != 0
    with agent(1, *script) as smaller:
        assert "from epoch 3" in finish(smaller)
    assert_ends_as_one_process_does(tmp_path)
