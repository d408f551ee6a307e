"""On GPUs. A lone one is shared: through shared memory, and through NCCL by replicas that seem to be on other hosts."""

import json
import os
import signal

import pytest
import torch

import torchrelay as tr
from tests.parallel import cases, gpu_cases
from tests.parallel.models import Lambda, convnet, normed, step
from tests.support.jobs import agent, finish
from torchrelay.parallel.workers import pool, rendezvous

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def gpus():
    """Three devices that talk through NCCL."""
    pool.pool.close()
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.device_count() >= 3:
            yield [0, 1, 2]
        else:
            hosts, environment = iter(range(1000)), pool._environment
            patch.setattr(pool, "_environment", lambda *a: environment(*a) | {"NCCL_HOSTID": f"node-{next(hosts)}"})
            patch.setattr(rendezvous, "choose_backend", lambda devices: "nccl" if devices[0].type == "cuda" else None)
            yield [0, 0, 0]
    pool.pool.close()


@pytest.fixture
def on_gpu():
    torch.set_default_device("cuda")
    yield
    torch.set_default_device(None)


@pytest.mark.parametrize(("name", "way"), gpu_cases.dealt("two", "three", "one GPU twice", "micro-batches"))
def test_equals_one_gpu(name, way, gpus, on_gpu):
    if way == "micro-batches":
        cases.check(name, 1, micro_batch_size=3, recompute=False if name.startswith(cases.NEED_A_GRAPH) else None)
    else:
        cases.check(name, {"two": gpus[:2], "three": gpus, "one GPU twice": [0, 0]}[way])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_batch_norm_in_lower_precision(dtype, gpus):
    model = tr.parallelize(convnet().to("cuda", dtype, memory_format=torch.channels_last), gpus[:2])
    report = tr.verify(model, torch.randn(16, 2, 5, 5).to("cuda", dtype))
    assert report.ok and report.error < 2 * torch.finfo(dtype).eps ** 0.5, report


def test_moving_between_the_cpu_and_the_gpu():
    model = tr.parallelize(normed(), min(2, torch.cuda.device_count()))
    x = torch.randn(6, 4)
    outputs = [step(model.to(device), x.to(device))[0].cpu() for device in ("cpu", "cpu", "cuda", "cuda", "cpu")]
    torch.testing.assert_close(outputs[1:], outputs[:-1])


def test_more_gpus_than_there_are():
    with pytest.raises(tr.TorchrelayError, match="visible GPUs"):
        tr.parallelize(normed().cuda(), torch.cuda.device_count() + 1)(torch.randn(6, 4).cuda())


def test_dropout(gpus):
    model, x = tr.parallelize(torch.nn.Dropout(), gpus), torch.ones(3, 64).cuda()

    def run():
        torch.manual_seed(0)
        return torch.cat([model(x), model(x)])

    assert torch.equal(run(), run()) and len(run().unique(dim=0)) == 6


def test_an_exception_and_a_killed_worker(gpus):
    def forward(self, x):
        if x.isinf().any():
            raise KeyError("poison")
        y = self.net(x)
        if x.isnan().any():
            y.register_hook(lambda gradient: os.kill(os.getpid(), signal.SIGKILL))
        return y

    model = tr.parallelize(Lambda(forward, net=torch.nn.Linear(4, 3)).cuda(), gpus[:2])
    x, last = torch.randn(6, 4).cuda(), torch.tensor(5).cuda()
    with pytest.raises(KeyError, match="poison"):
        model(x.index_fill(0, last, torch.inf))
    with pytest.raises(tr.TorchrelayError, match="killed by SIGKILL"):
        step(model, x.index_fill(0, last, torch.nan))
    assert tr.verify(model, x).ok


def test_torchrun_with_nccl(tmp_path):
    with agent(2, "-m", "tests.parallel.gpu_cases", tmp_path) as job:
        finish(job)
    for rank in range(2):
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert failures == dict.fromkeys(failures), "\n".join(f"{k}: {v}" for k, v in failures.items() if v)
