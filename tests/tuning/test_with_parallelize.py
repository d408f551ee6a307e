import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import torchrelay as tr
from tests.tuning.models import LAYOUT, SOFTMAX, images, network, switched_on

pytestmark = pytest.mark.slow


def step(model, x):
    model.zero_grad()
    y = model(x)
    (y[:, 0] ** 2).mean().backward()
    return y, [p.grad for p in model.parameters()], dict(model.state_dict())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_softmax_inside_parallelize(layout):
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Conv2d(3, 19, 1), nn.Softmax(1))
    model = tr.parallelize(nn.Sequential(copy.deepcopy(alone[0]), tr.SpatialSoftmax()), 2)
    x = torch.randn(5, 3, 64, 64).contiguous(memory_format=layout)  # Each shard is large enough for the kernels.
    torch.testing.assert_close(step(model, x), step(alone, x))


@pytest.mark.parametrize("tune_first", [True, False])
def test_tune_before_and_after_parallelize(clock, tune_first):
    alone, model, x = network().double(), network().double(), images().double()
    if tune_first:
        report = tr.tune(model, x)
        tr.parallelize(model, 2)
    else:
        tr.parallelize(model, 2)
        torch.testing.assert_close(step(model, x), step(alone, x))
        report = tr.tune(model, x)
    assert switched_on(model) == {LAYOUT, SOFTMAX}
    optimizer = torch.optim.SGD([*alone.parameters(), *model.parameters()], 0.5)
    for turn in range(4):
        if turn == 2:
            report.undo()
        torch.testing.assert_close(step(model, x), step(alone, x))
        optimizer.step()
    assert not switched_on(model)


JOB = """
import sys, torch, torchrelay as tr
from tests.tuning.models import images, network
from torchrelay.tuning.runner import Runner

rank = int(sys.argv[1])
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
alone, model, x = network().double(), tr.parallelize(network().double()), images().double()
real = Runner.seconds

def seconds(self, steps):
    # Alone, rank 0 would keep nothing. The slower rank sets the pace, and it gains from channels-last weights.
    real(self, steps)
    return 0.02 if rank == 0 else 1.0 if model[0].weight.is_contiguous() else 0.5

Runner.seconds = seconds
print([trial.kept for trial in tr.tune(model, x).trials])
for each in (alone, model):
    each(x)[:, 0].sum().backward()
torch.testing.assert_close(model[0].weight.grad, alone[0].weight.grad)
try:
    tr.tune(torch.nn.parallel.DistributedDataParallel(alone), x)
except tr.TorchrelayError as error:
    print(error)
torch.distributed.destroy_process_group()
"""


def test_ranks_decide_alike(root, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    commands = [[sys.executable, "-c", JOB, str(rank), (tmp_path / "store").as_uri()] for rank in range(2)]
    ranks = [subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        for rank in ranks:
            decisions, refusal = rank.communicate(timeout=120)[0].splitlines()
            assert decisions == "[True, False]" and "Tune it first" in refusal and rank.returncode == 0
    finally:
        for rank in ranks:
            rank.kill()
