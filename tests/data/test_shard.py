import json

import pytest
import torch

import torchrelay as tr
from tests.data.shard_cases import CASES
from tests.support.jobs import agent, finish


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shard")
    with agent(3, "-m", "tests.data.shard_cases", folder, forked=["pytest", "torch._dynamo"]) as process:
        finish(process)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_on_three_ranks(failures, name):
    assert not (found := [rank[name] for rank in failures if rank[name]]), found[0]


def test_outside_a_job_nothing_changes():
    loader, labels = tr.DataLoader(range(4)), torch.arange(4)
    assert tr.shard(loader, torch.nn.Linear(1, 1), collate="whole") is loader
    assert tr.gather(labels) is labels


def test_bad_arguments():
    with pytest.raises(tr.UsageError, match="a function goes to the loader"):
        tr.shard([], collate=torch.stack)
    with pytest.raises(tr.UsageError, match="got a str as its model"):
        tr.shard([], "whole")
    two = torch.nn.Sequential(*(tr.parallelize(torch.nn.Linear(1, 1), 1, micro_batch_size=size) for size in (1, 2)))
    with pytest.raises(tr.UsageError, match="'0' and '1' have different values"):
        tr.shard([], two)
