"""Faults give errors, the next call works, and nothing is left behind."""

import gc
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchrelay as tr
from tests.parallel.models import Lambda, mlp, normed, step
from torchrelay.parallel.workers.pool import pool


class Refusal(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def fail_on_nan(gradient):
    if gradient.isnan().any():
        raise Refusal(7, "in backward")


def touchy(self, x):
    if x.isnan().any():
        raise Refusal(3, "in forward")
    y = self.net(x)
    y.register_hook(fail_on_nan)
    return y


def works(model):
    return tr.verify(model, torch.randn(6, 4)).ok


@pytest.mark.slow
@pytest.mark.parametrize("net", [mlp, normed])
@pytest.mark.parametrize("row", [0, 5])
def test_an_exception_reaches_the_caller(row, net, transport):
    model = tr.parallelize(Lambda(touchy, net=net()), 3)
    poison = torch.ones(6, 1).index_fill(0, torch.tensor(row), torch.nan)
    with pytest.raises(Refusal, match="3: in forward") as caught:
        model(torch.randn(6, 4) * poison)
    assert caught.value.code == 3
    if row:
        assert "in replica 2" in str(caught.value.__cause__) and "in touchy" in str(caught.value.__cause__)
    with pytest.raises(Refusal, match="7: in backward"):
        (model(torch.randn(6, 4)) * poison).sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    assert works(model)


@pytest.mark.parametrize("other", [nn.Identity(), nn.BatchNorm1d(4)])
def test_different_branches_around_batch_norm(other, transport):
    def forward(self, x):
        return self.norm(x) if x[0, 0] > 0 else self.other(x)

    model = tr.parallelize(Lambda(forward, norm=nn.BatchNorm1d(4), other=other), 2)
    with pytest.raises(tr.TorchrelayError, match=r"replica 1 reached the batch norm in layer 'norm'"):
        model(torch.arange(-8.0, 8).view(4, 4) + 0.5)
    assert tr.verify(model, torch.rand(6, 4)).ok


@pytest.mark.slow
def test_a_killed_worker(transport):
    def forward(self, x):
        y = self.net(x)
        if x.isnan().any():
            os.kill(os.getpid(), signal.SIGKILL)
        return self.net(x) + y

    model = tr.parallelize(Lambda(forward, net=normed()), 2)
    pending = model(torch.randn(4, 4))
    with pytest.raises(tr.TorchrelayError, match=r"replica 1 \(process \d+\) was killed by SIGKILL"):
        model(torch.tensor([0, 0, 0, torch.nan]).expand(4, 4).T)
    with pytest.raises(tr.TorchrelayError, match="Run the forward pass again"):
        pending.sum().backward()
    assert works(model)

    pending = model(torch.randn(4, 4))
    pool.team((torch.device("cpu"),) * 2).workers[0].process.kill()
    with pytest.raises(tr.TorchrelayError, match="was killed by SIGKILL"):
        pending.sum().backward()


@pytest.mark.slow
def test_beside_data_loader_workers(transport):
    step(tr.parallelize(mlp(), 3), torch.randn(4, 4))  # a team that only the pool refers to
    gc.collect()
    model = tr.parallelize(normed(), 2)
    data = torch.randn(24, 4)
    step(model, data)
    loader = DataLoader(
        TensorDataset(data), batch_size=8, num_workers=2, timeout=60, collate_fn=lambda rows: model(data).detach()
    )
    for _, from_child in zip(range(3), loader, strict=True):
        torch.testing.assert_close(step(model, data)[0], from_child)


@pytest.mark.slow
def test_memory_and_descriptors_stay_flat(transport):
    model = tr.parallelize(nn.Sequential(nn.Linear(4, 256), nn.BatchNorm1d(256), nn.Tanh()), 2)
    losses = []

    def footprint(steps):
        for index in range(steps):
            output = model(torch.randn(2 + index * 37 % 127, 4))
            if index % 4 == 0:
                losses.append(output.sum())  # kept with its graph, as in `total += loss`
                losses[-1].backward()
        processes = [psutil.Process(), psutil.Process(pool.team((torch.device("cpu"),) * 2).workers[0].process.pid)]
        return [(process.num_fds(), process.memory_info().rss) for process in processes]

    before, after = footprint(127), footprint(2000 if transport == "shared-memory" else 400)
    for (descriptors, memory), (later_descriptors, later_memory) in zip(before, after, strict=True):
        assert later_descriptors <= descriptors
        assert later_memory - memory < 16 << 20  # A leaked graph a step would make 250 MB.


UNGUARDED = """
import dataclasses, os, sys, time, torch, torchrelay as tr

GAIN = 1.0

@dataclasses.dataclass
class Result:
    value: torch.Tensor

class Odd(Exception):
    pass

class Net(torch.nn.Linear):
    def forward(self, x, pause=0):
        if x.isnan().any():
            raise Odd("NaN")
        if pause:
            print("pausing", flush=True)
            time.sleep(pause)
        return Result(super().forward(x) * GAIN)

model, x = tr.parallelize(Net(2, 2), devices=2), torch.ones(4, 2)
first = model(x)
try:
    model(x.index_fill(0, torch.tensor(3), torch.nan))
except Odd:
    GAIN = 2.0
assert type(first) is Result and torch.equal(model(x).value, 2 * first.value)
"""


EDITS = """
import importlib, pathlib, library, settings

class Scaled(torch.nn.Module):
    def forward(self, x):
        return library.helper(x) * settings.SCALE * OFFSET

OFFSET = torch.ones(())
x, scaled, twin = torch.ones(4), tr.parallelize(Scaled(), 2), tr.parallelize(Scaled(), 2)
layer = tr.parallelize(torch.nn.Sequential(torch.nn.Identity()), 2)
assert scaled(x).eq(1).all() and twin(x).eq(1).all() and layer(x).eq(1).all()
settings.SCALE, library.FACTOR = 2, 3
assert scaled(x).eq(6).all() and twin(x).eq(6).all()
OFFSET.add_(1)
assert scaled(x).eq(12).all()

stock, torch.nn.Identity.forward = torch.nn.Identity.forward, lambda self, x: -x
assert layer(x).eq(-1).all()
torch.nn.Identity.forward = stock
assert layer(x).eq(1).all()

pathlib.Path("library.py").write_text("def helper(x):\\n    return x * 10 + 0 * 0")
importlib.reload(library)
assert scaled(x).eq(40).all()
Scaled.forward = lambda self, x: x * 7
assert scaled(x).eq(7).all()
print("ran once")
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_that_changes_what_it_imports(tmp_path):
    (tmp_path / "library.py").write_text("FACTOR = 1\ndef helper(x):\n    return x * FACTOR")
    (tmp_path / "settings.py").write_text("SCALE = 1")
    (tmp_path / "script.py").write_text(UNGUARDED + EDITS)
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("ran once\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_caller(blow):
    """Under `python -c`, and with the worker in the middle of a long pass."""
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + UNGUARDED + "model(x, pause=600)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as caller:
        try:
            assert b"pausing" in caller.stdout.readline() and caller.stdout.readline()
            (worker,) = psutil.Process(caller.pid).children()
            assert not [m.path for m in worker.memory_maps() if m.path.startswith("/dev/shm")]
            caller.send_signal(blow)
            caller.communicate(timeout=30)  # The worker holds the same pipes, so this waits for it too.
        finally:
            caller.kill()
    deadline = time.monotonic() + 30
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_in_a_jupyter_kernel(tmp_path, monkeypatch):
    from jupyter_client.manager import KernelManager

    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)

        def run(code, hook=None):
            return client.execute_interactive(code, timeout=120, output_hook=hook)["content"]

        def interrupt(message):
            if "pausing" in message["content"].get("text", ""):
                manager.interrupt_kernel()

        assert run(UNGUARDED)["status"] == "ok"
        assert run("model(x, pause=600)", interrupt)["ename"] == "KeyboardInterrupt"
        redefined = "Net.forward = lambda self, x: x * 3\nassert tr.parallelize(Net(2, 2), 2)(x).eq(3).all()"
        assert run("assert tr.verify(model, x).ok\n" + redefined)["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_gloo_listens_on_loopback_only(monkeypatch):
    monkeypatch.setattr("torchrelay.parallel.workers.rendezvous.choose_backend", lambda devices: "gloo")
    step(tr.parallelize(mlp(), 2), torch.randn(4, 4))
    processes = [psutil.Process(), psutil.Process(pool.team((torch.device("cpu"),) * 2).workers[0].process.pid)]
    listeners = [c.laddr.ip for process in processes for c in process.net_connections() if c.status == "LISTEN"]
    assert listeners and set(listeners) == {"127.0.0.1"}
