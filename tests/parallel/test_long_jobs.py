"""The paths that GPUs and long jobs take, tried through gloo: traffic, memory, crashes, timeouts and signals."""

import gc
import logging
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
import torch
from torch import distributed as dist
from torch import nn

import torchrelay as tr
from tests.parallel.models import Lambda, mlp, normed, quiet, refused, step
from torchrelay._torch.tensors import device_digest
from torchrelay.parallel.comm import buckets, distributed
from torchrelay.parallel.torchrun import group
from torchrelay.parallel.workers import arena, rendezvous
from torchrelay.parallel.workers import pool as pools
from torchrelay.parallel.workers.pool import pool

slow = pytest.mark.slow


@pytest.fixture
def gloo(monkeypatch):
    monkeypatch.setattr(rendezvous, "choose_backend", lambda devices: "gloo")


def worker():
    return psutil.Process(pool.team((torch.device("cpu"),) * 2).workers[0].process.pid)


# What travels


@slow
def test_only_changed_weights_are_sent_in_bounded_pieces(gloo, monkeypatch):
    sent, broadcast = [], distributed.Distributed._broadcast
    monkeypatch.setattr(distributed.Distributed, "_broadcast", lambda *a: sent.append(a[1]) or broadcast(*a))
    frozen, adapter = nn.Linear(4, 1 << 20, bias=False).requires_grad_(False), nn.Linear(4, 4, bias=False)
    frozen.weight.data = torch.randn(5 << 18, 4)
    model = tr.parallelize(Lambda(lambda self, x: self.a(x) @ self.w.weight[:3].T, a=adapter, w=frozen), 2)
    optimizer = torch.optim.Adam(adapter.parameters(), fused=True)

    def bytes_sent():
        sent.clear()
        x = torch.randn(6, 4)
        torch.testing.assert_close(step(model, x)[0], adapter(x) @ frozen.weight[:3].T)
        return sum(map(len, sent))

    assert bytes_sent() == frozen.weight.nbytes + adapter.weight.nbytes
    assert max(map(len, sent)) == 32 << 20 and sent[0].data_ptr() == frozen.weight.data_ptr()  # in place
    assert bytes_sent() == 0  # an accumulation step
    optimizer.step()
    assert bytes_sent() == adapter.weight.nbytes
    model.eval()
    assert bytes_sent() == 0
    frozen.weight.data.neg_()
    assert bytes_sent() == frozen.weight.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
@pytest.mark.parametrize("size", [7, 1 << 16])
def test_the_digest_of_a_gpu_tells_tensors_apart(size, dtype):
    w = (torch.randn(size) * 20).to(dtype)
    others = [w, -w, 2 * w, w.flip(0), w.roll(2048), torch.zeros_like(w), torch.ones_like(w), w[1:]]
    found = [tuple(torch.cat(device_digest(each)).tolist()) for each in (*others, w.clone())]
    assert len(set(found)) == len(others) and found[-1] == found[0]


@pytest.mark.parametrize(
    "name",
    ["allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"],
)
def test_precision_switches_travel(name):
    model = tr.parallelize(Lambda(lambda self, x: x + bool(getattr(torch.backends.cuda.matmul, name))), 2)
    default = getattr(torch.backends.cuda.matmul, name)
    for value in (not default, default):
        setattr(torch.backends.cuda.matmul, name, value)
        assert model(torch.zeros(2)).tolist() == [value, value]


def test_the_autocast_cache_switch_travels():
    model = tr.parallelize(Lambda(lambda self, x: x + torch.is_autocast_cache_enabled()), 2)
    with torch.autocast("cpu", cache_enabled=False):
        assert model(torch.zeros(2)).tolist() == [0, 0]


class Compiled(nn.Linear):
    def forward(self, x):
        y = super().forward(x).sin()
        return y, torch.full_like(y[:, 0], float(torch.compiler.is_compiling()))


@slow
@pytest.mark.parametrize("options", [{"devices": 1}, {"devices": 2}, {"devices": 2, "micro_batch_size": 1}])
@pytest.mark.parametrize("order", ["outside", "inside", "in place", "a layer in place"])
def test_every_replica_runs_compiled_code(order, options):
    torch.compiler.reset()
    net, x = Compiled(4, 3), torch.randn(4, 4)
    expected = torch.autograd.grad(net(x)[0].sum(), net.weight)
    if order == "inside":
        model = tr.parallelize(torch.compile(net, backend="aot_eager"), **options)
    elif order == "outside":
        model = torch.compile(tr.parallelize(net, **options), backend="aot_eager")
    elif order == "a layer in place":
        net.compile(backend="aot_eager")
        model = tr.parallelize(nn.Sequential(net), **options)
    else:
        (model := tr.parallelize(net, **options)).compile(backend="aot_eager")
    for _ in range(3):
        with quiet():
            y, compiled = model(x)
        assert compiled.tolist() == [1] * 4
        torch.testing.assert_close(torch.autograd.grad(y.sum(), net.weight), expected)


# Nothing grows

TABLE = np.ones(1 << 18)


class Logging(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.scales[-1]

    def never_called(self):
        return TABLE.sum(), self.history


def test_bulky_data_that_forward_never_names_is_left_alone(caplog):
    model, x = Logging(4, 3), torch.randn(4, 4)
    model.history, model.scales = [{"loss": 1.0} for _ in range(1000)], [1.0] * 1000
    tr.parallelize(model, 2)(x)
    with caplog.at_level(logging.DEBUG, "torchrelay"):
        model.history.append({"loss": 0.5})
        TABLE[0] += 1
        model(x)
        assert "Pickling" not in caplog.text
        model.scales.append(2.0)
        torch.testing.assert_close(model(x), 2 * nn.Linear.forward(model, x))
        assert "Pickling Logging, because a layer, hook, container or global that it uses has changed" in caplog.text


def test_bulky_data_that_forward_finds_by_getattr():
    model = Lambda(lambda self, x: x * getattr(self, "table" + str(x.dim()))[-1], table1=[3.0] * 1000)
    assert tr.parallelize(model, 2)(torch.ones(4)).eq(3).all()


@pytest.mark.parametrize("options", [{"devices": 2}, {"devices": 1, "micro_batch_size": 2}])
def test_a_dropped_model_is_freed_without_a_collection(options):
    gc.disable()
    try:
        model = tr.parallelize(normed(), recompute=False, **options)
        for _ in range(2):
            step(model, torch.randn(4, 4))
        references, arenas = [weakref.ref(model), weakref.ref(model[0].weight)], len(arena._arenas)
        del model
        assert [reference() for reference in references] == [None, None]
        assert len(arena._arenas) <= arenas - (options["devices"] > 1 and arenas > 0)
    finally:
        gc.enable()


def test_a_forward_outlives_its_module():
    forward = tr.parallelize(Lambda(lambda self, x: x * 0 + len(x) * self.scale, scale=2), 2, check=False).forward
    assert forward(torch.zeros(6)).tolist() == [6] * 6


@slow
def test_hundreds_of_modules_take_a_bounded_number_of_descriptors():
    before, models = psutil.Process().num_fds(), [tr.parallelize(nn.Linear(4, 4), 2, check=False) for _ in range(200)]
    for model in models:
        torch.testing.assert_close(model(x := torch.randn(4, 4)), nn.Linear.forward(model, x))
    assert psutil.Process().num_fds() - before < 300


# Nothing hangs


@slow
def test_a_frozen_worker_is_named_and_timed_out_and_shutdown_ends_the_next(monkeypatch):
    monkeypatch.setattr(pools, "_WARN_SECONDS", 0.4)
    model, x = mlp(), torch.randn(4, 4)
    with pytest.warns(tr.TorchrelayWarning, match="has not answered for 0 s"):
        tr.parallelize(model, 2)(x)
        worker().suspend()
        with pytest.raises(tr.WorkerError, match=r"replica 1 \(process \d+\) has not answered within timeout=1"):
            tr.parallelize(model, 2, timeout=1)(x)
    monkeypatch.undo()
    tr.parallelize(model, 2)(x)
    process = worker()
    tr.shutdown()
    assert not process.is_running() and tr.verify(model, x).ok


@slow
def test_shutdown_leaves_no_thread_that_holds_the_process_group(gloo):
    tr.parallelize(mlp(), 2)(torch.randn(4, 4))
    watchdogs = [thread for thread in threading.enumerate() if thread.name == "torchrelay-watchdog"]
    tr.shutdown()
    assert watchdogs and not any(thread.is_alive() for thread in watchdogs)


@pytest.mark.slow
def test_workers_leave_a_schedulers_signals_to_the_caller():
    model, x = tr.parallelize(mlp(), 2), torch.randn(4, 4)
    expected, process = model(x), worker()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        process.send_signal(number)
        assert torch.equal(model(x), expected) and worker() == process


def test_a_worker_is_not_the_main_process():
    model = tr.parallelize(Lambda(lambda self, x: x + tr.is_main_process()), 2, check=False)
    assert model(torch.zeros(2)).tolist() == [1, 0]


@slow
def test_running_out_of_memory_after_a_meeting(gloo, monkeypatch):
    def no_memory(self, bucket):
        raise torch.OutOfMemoryError("mock")

    model = tr.parallelize(nn.Sequential(nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Linear(600, 600, bias=False)), 2)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(buckets.BucketSum, "_flat", no_memory)
        step(model, torch.randn(6, 4))
    assert tr.verify(model, torch.randn(6, 4)).ok


@slow
def test_a_worker_that_dies_while_the_group_is_set_up(gloo, monkeypatch):
    def kill_then_wait(*arguments):
        next(iter(pool._workers.values())).process.kill()
        time.sleep(60)

    tr.shutdown()
    monkeypatch.setattr(rendezvous, "connect", kill_then_wait)
    with pytest.raises(tr.WorkerError, match="was killed by SIGKILL"):
        tr.parallelize(mlp(), 2)(torch.randn(4, 4))


@slow
def test_the_death_of_one_worker_ends_the_others_before_the_abort(gloo, monkeypatch):
    tr.parallelize(mlp(), 3)(torch.randn(6, 4))
    team, fates = pool.team((torch.device("cpu"),) * 3), []
    monkeypatch.setattr(team.transport, "close", lambda: fates.append([w.process.wait(10) for w in team.workers]))
    team.workers[1].process.kill()
    while not fates:
        time.sleep(0.05)
    assert fates[0] == [-signal.SIGKILL] * 2
    with pytest.raises(tr.WorkerError, match="replica 2"):
        tr.parallelize(mlp(), 3)(torch.randn(6, 4))


def python(folder, script, *arguments, shell=""):
    (folder / "script.py").write_text(textwrap.dedent(script))
    command = f"'{sys.executable}' {' '.join(arguments)} {shell}"
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)


@slow
def test_an_odd_launch(tmp_path):
    """No standard input, -O, a model file that parses the arguments, and an operator that the script defines."""
    (tmp_path / "net.py").write_text(
        "import argparse, torch\n"
        "parser = argparse.ArgumentParser(); parser.add_argument('--gain', type=float, required=True)\n"
        "options = parser.parse_args()\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return torch.ops.script.cube(super().forward(x)) * options.gain * (5 if __debug__ else 1)\n"
    )
    script = """
        import torch, torchrelay as tr, net

        @torch.library.custom_op("script::cube", mutates_args=())
        def cube(x: torch.Tensor) -> torch.Tensor:
            return x ** 3

        cube.register_autograd(
            lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
        print(tr.verify(tr.parallelize(net.Net(4, 3), 2), torch.randn(6, 4)).ok)
    """
    done = python(tmp_path, script, "-O", "script.py", "--gain=2", shell="<&-")
    assert (done.stdout, done.stderr) == ("True\n", "")


@slow
def test_a_worker_that_is_orphaned_while_it_starts():
    code = "import torch, torchrelay as tr; tr.parallelize(torch.nn.Linear(2, 2), 2)(torch.ones(4, 2))"
    with psutil.Popen([sys.executable, "-c", code]) as caller:
        while not (workers := [p for p in caller.children() if "workers.main" in " ".join(p.cmdline())]):
            time.sleep(0.01)
        caller.kill()
    loaded = set()
    try:
        while workers[0].status() != psutil.STATUS_ZOMBIE:
            loaded |= {os.path.basename(mapping.path) for mapping in workers[0].memory_maps()}
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass
    assert not any(name.startswith("_xxhash") for name in loaded)  # which comes after torch


# Jobs


@pytest.mark.parametrize(
    ("visible", "local_ranks", "indices", "distinct"),
    [
        (["abc"] * 3, "012", [0, 1, 2], True),
        (["a", "b", "c"], "000", [0, 0, 0], True),  # one visible GPU for each rank
        (["ab", "ab", "cd"], [None] * 3, [0, 1, 0], True),  # srun, with no LOCAL_RANK
        (["ab"] * 3, "012", [0, 1, 0], False),
        (["a", "b", ""], "000", [0, 0, None], False),
    ],
)
def test_the_choice_of_each_ranks_gpu(visible, local_ranks, indices, distinct, monkeypatch):
    store = dist.HashStore()
    for rank in range(3):
        store.set(f"GPUs/{rank}", "[[], null]")
    for rank in [*range(3), *range(3)]:  # The second time, every rank finds the others' answers.
        gpus = {torch.device("cuda", index): name for index, name in enumerate(visible[rank])}
        monkeypatch.setattr(group.devices, "visible", gpus.keys)
        monkeypatch.setattr(group.devices, "identity", gpus.get)
        monkeypatch.setattr(os, "environ", {"LOCAL_RANK": local_ranks[rank]} if local_ranks[rank] else {})
        gpu, found = group._choose_gpu(store, rank, 3)
        monkeypatch.undo()
        assert (gpu and gpu.index) == indices[rank]
    assert found == distinct


@pytest.mark.slow
def test_saved_tensors_hooks_that_cannot_travel():
    import threading

    lock = threading.Lock()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: (t.detach(), lock), lambda packed: packed[0])
    with hooks, refused("saved_tensors_hooks around this call cannot be sent"):
        tr.parallelize(mlp(), 2)(torch.randn(4, 4))
    with refused("all_sum takes a tensor or a number, not a list"):
        tr.all_sum([1])
