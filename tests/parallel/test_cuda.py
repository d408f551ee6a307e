"""On GPUs. A lone one is shared: through shared memory, and through NCCL by replicas that seem to be on other hosts."""

import contextvars
import copy
import functools
import json
import os
import signal
import threading
import time
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchrelay as tr
from tests import simcuda
from tests.parallel import cases, gpu_cases, gpu_job, mixing
from tests.parallel.gpu_cases import dealt, deterministic, strict
from tests.parallel.models import Lambda, convnet, mlp, normed, refused, state, step
from tests.parallel.same_bits import assert_same_bits
from tests.support.jobs import agent, finish
from torchrelay._torch import devices
from torchrelay.parallel.workers import pool, rendezvous

pytestmark = pytest.mark.cuda
counted = pytest.mark.skipif(not simcuda.IS_ACTIVE, reason="only simulated GPUs count what they are asked")


@pytest.fixture(scope="module")
def gpus():
    """Three devices that talk through NCCL."""
    if torch.cuda.device_count() >= 3:
        yield [0, 1, 2]
        return
    pool.pool.close()
    with pytest.MonkeyPatch.context() as patch:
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


@pytest.fixture
def float32():
    torch.set_default_dtype(torch.float32)


@functools.cache
def on_one_gpu(name, precision):
    torch.set_default_dtype(torch.float32)
    return gpu_cases.train(name, precision, 1)


# One device's results


@pytest.mark.parametrize(("name", "count"), dealt([2, 1, 3, 1, *[None] * 19]))
def test_equals_one_gpu(name, count, gpus, on_gpu):
    if count == 1:
        cases.check(name, 1, micro_batch_size=3, recompute=False if name.startswith(cases.NEED_A_GRAPH) else None)
    else:
        cases.check(name, gpus[:count])


@pytest.mark.skipif(gpu_cases.IS_THINNED, reason="it takes a worker of its own; set EVERY_CASE=1")
def test_replicas_that_share_a_gpu_through_host_memory(on_gpu):
    cases.check("training_with_upstream_layer_and_penalty", [0, 0])


@pytest.mark.parametrize(("name", "count"), dealt([1, 1, 2, *[None] * 9], mixing.CASES))
def test_layers_that_need_the_whole_batch_get_it(name, count, gpus, on_gpu):
    mixing.check(name, devices=gpus[:count], micro_batch_size=3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_batch_norm_is_as_near_to_float64_as_torchs_own(dtype, gpus):
    exact, x = convnet().cuda(), torch.randn(16, 2, 5, 5).to("cuda", dtype)
    exact[2] = nn.Tanh()  # Rounding would flip a ReLU here or there.
    plain, ours = (copy.deepcopy(exact).to(dtype, memory_format=torch.channels_last) for _ in range(2))

    def results(model, x):
        output, (after,) = step(model, x)
        gradients, statistics = after["gradients"].values(), (model[1].running_mean, model[4].running_var)
        return [torch.cat([t.double().flatten() for t in each]) for each in ([output], gradients, statistics)]

    with strict():
        found = results(exact, x.double()), results(plain, x), results(tr.parallelize(ours, gpus[:2]), x)
    for right, theirs, own in zip(*found, strict=True):
        assert (own - right).norm() <= 3 * (theirs - right).norm() + torch.finfo(dtype).eps * right.norm()


@pytest.mark.parametrize("rule", [0, gpu_cases.LABELLED])
@pytest.mark.parametrize("masks", [False, True])
def test_a_micro_batch_with_no_labels(rule, masks):
    plain = (Lambda(gpu_cases.masked_mean, net=mlp()) if masks else gpu_cases.with_loss(mlp())).cuda()
    model, x = tr.parallelize(copy.deepcopy(plain), 1, micro_batch_size=2, combine=rule), torch.randn(6, 4).cuda()
    for labels in [1, 2, 1, 1, 2, 1], [1, 2, 0, 0, 0, 1], [0, 0, 1, 1, 0, 0]:
        with strict() if rule or not masks else nullcontext():
            found, expected = (step(each, x, torch.tensor(labels).cuda()) for each in (model, plain))
        torch.testing.assert_close(found, expected)


def test_a_module_on_a_gpu_that_is_not_the_current_one(gpus, float32):
    if gpus[1] == 0:
        pytest.skip("needs several GPUs")
    found = gpu_cases.train("batch norm", "float32", [1] if gpu_cases.IS_THINNED else [1, 0], "cuda:1")
    assert_same_bits(found, on_one_gpu("batch norm", "float32"))
    assert torch.cuda.current_device() == 0
    assert torch.cuda.default_generators[1].initial_seed() == 0  # as the script has seeded it


def test_moving_between_the_cpu_and_the_gpu():
    model, x = tr.parallelize(normed(), 1, micro_batch_size=3, recompute=False), torch.randn(6, 4)
    outputs = [step(model.to(device), x.to(device))[0].cpu() for device in ("cpu", "cpu", "cuda", "cuda", "cpu")]
    torch.testing.assert_close(outputs[1:], outputs[:-1])


def test_more_gpus_than_there_are():
    with refused("visible GPUs"):
        tr.parallelize(normed().cuda(), torch.cuda.device_count() + 1)(torch.randn(6, 4).cuda())


def test_frozen_weights_that_change_unseen_reach_the_workers(gpus, monkeypatch):
    monkeypatch.setattr("torchrelay.parallel.workers.mirror._MOST_UNHASHED_BYTES", 0)
    model, x = tr.parallelize(mlp().cuda(), gpus[:2], check=False), torch.randn(6, 4).cuda()
    model[0].requires_grad_(False)
    for changed in None, model[0], model[2], model[0]:
        if changed is not None:
            changed.weight.data.neg_()
        torch.testing.assert_close(step(model, x), step(copy.deepcopy(model), x))


# The same bits


@pytest.mark.parametrize(("name", "precision"), gpu_cases.SAME_BITS)
def test_the_same_bits_on_1_to_3_gpus(name, precision, gpus, float32):
    for count in (3,) if gpu_cases.IS_THINNED else (2, 3):  # The job has two.
        assert_same_bits(gpu_cases.train(name, precision, gpus[:count]), on_one_gpu(name, precision))


@counted
@pytest.mark.parametrize("rows", [2, 4])
def test_an_rnn_after_a_batch_norm_gets_a_new_seed_with_any_number_of_micro_batches(rows):
    def forward(self, x):
        simcuda.library.sim_takes_rnn_seed(0)
        return self.norm(x) * 0 + simcuda.library.sim_takes_rnn_seed(0)

    model = tr.parallelize(Lambda(forward, norm=nn.BatchNorm1d(4)).cuda(), 1, micro_batch_size=2, check=False)
    with strict():
        assert model(torch.randn(rows, 4).cuda()).eq(1).all()


def test_dropout(gpus):
    model, x = tr.parallelize(nn.Dropout(), gpus), torch.ones(3, 64).cuda()

    def run():
        torch.manual_seed(0)
        return torch.cat([model(x), model(x)])

    assert torch.equal(run(), run()) and len(run().unique(dim=0)) == 6


def test_says_once_which_settings_would_repeat_the_bits(float32, monkeypatch):
    def run():
        """The gradient of `index_select` is made of atomic additions."""
        model = Lambda(lambda self, x: self.net(x).index_select(1, self.columns).sin(), net=mlp())
        model.register_buffer("columns", torch.randint(3, (4096,)))
        tr.parallelize(model, 1, micro_batch_size=4).cuda()
        for training in True, False:
            step(model.train(training), torch.randn(8, 4).cuda())

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with pytest.warns(tr.TorchrelayWarning) as caught:
        run()
    (advice,) = (str(warning.message).partition("begin the script with: ")[2] for warning in caught)
    assert advice == "torch.use_deterministic_algorithms(True); torch.backends.cudnn.benchmark = False"
    with deterministic(), strict():
        exec(advice)
        run()
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def dropped():
    """Draws inside its kernel, as flash-attn does."""

    @torch.library.custom_op("gpu_tests::dropped", mutates_args=())
    def dropped(x: torch.Tensor, rate: float) -> torch.Tensor:
        return x * (torch.rand_like(x) > rate)

    dropped.register_autograd(lambda ctx, gradient: (gradient, None))
    return dropped


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_dropout_raises_no_alarm(dtype, dropped):
    def forward(self, x):
        x = self.rnn(x)[0][:, None]
        return dropped(F.scaled_dot_product_attention(x, x, x, dropout_p=0.2), 0.1)

    model = Lambda(forward, rnn=nn.GRU(16, 16, 2, batch_first=True, dropout=0.2)).to("cuda", dtype)
    with deterministic(), strict():
        step(tr.parallelize(model, 1, micro_batch_size=4, check="error"), torch.randn(8, 3, 16).to("cuda", dtype))


# A recomputation


def test_float16_inside_forward_gets_the_scalers_scale(float32):
    def forward(self, x, y):
        with torch.autocast("cuda", torch.float16):
            output = self.net(x)
        return 1e-3 * F.mse_loss(output.float(), y)

    plain, x, y = Lambda(forward, net=mlp(4, 1024)).cuda(), torch.randn(32, 4).cuda(), torch.randn(32, 1024).cuda()
    model = tr.parallelize(copy.deepcopy(plain), 1, micro_batch_size=8)
    for _ in range(3):
        for each in model, plain:
            each.zero_grad()
            with strict():
                torch.amp.GradScaler().scale(each(x, y)).backward()
        found, expected = model.net[0].weight.grad, plain.net[0].weight.grad
        assert (found - expected).norm() < 0.005 * expected.norm()


GAIN = contextvars.ContextVar("gain", default=1)


def test_a_recomputation_sees_what_surrounded_the_call():
    def forward(self, x):
        return self.net(x) * torch.arange(3) * GAIN.get() * (1 + torch.backends.cuda.flash_sdp_enabled())

    def run(model):
        with torch.device("cuda"), sdpa_kernel(SDPBackend.MATH):
            token = GAIN.set(3)
            output = model(x)
            GAIN.reset(token)
        output.sin().sum().backward()
        return state(model)

    plain, x = Lambda(forward, net=mlp()).cuda(), torch.randn(6, 4).cuda()
    torch.testing.assert_close(run(tr.parallelize(copy.deepcopy(plain), 1, micro_batch_size=2)), run(plain))
    assert torch.backends.cuda.flash_sdp_enabled()


# Other accelerators


@counted
def test_a_device_without_float64(float32):
    devices.widest_float.cache_clear()
    try:
        with simcuda.without_float64(), torch.device("cuda"):
            found = mixing.train("minibatch_statistics", devices=1, micro_batch_size=3)
            torch.testing.assert_close(found, mixing.train("minibatch_statistics"), rtol=1e-4, atol=1e-4)
            found = mixing.train("padded_loss", devices=1, micro_batch_size=3)
            torch.testing.assert_close(found, mixing.train("padded_loss"), rtol=1e-4, atol=1e-4)
    finally:
        devices.widest_float.cache_clear()


def test_a_device_whose_generator_is_hidden(monkeypatch):
    model, x = tr.parallelize(mlp().cuda(), 1, micro_batch_size=2), torch.randn(4, 4).cuda()
    monkeypatch.setattr(torch.cuda, "default_generators", ())
    with refused("cuda:0, whose random generator torch does not expose"):
        model(x)
    with refused("on xpu:0, but replicas run on the CPU or on CUDA only"):
        devices.require(torch.device("xpu", 0), has_replicas=True)


# What a step asks of the GPU


@counted
@pytest.mark.parametrize(("count", "rounds"), [(1, 4), (2, 2)])
@pytest.mark.parametrize("name", gpu_cases.COSTED)
def test_a_step_waits_once_and_adds_few_kernels(name, count, rounds, gpus, float32):
    waits, kernels = gpu_cases.costs(name, gpus[:count], count, rounds=rounds)
    assert waits <= 1 and kernels <= (3 if name == "batch norm" else 2 if count > 1 else 1.5)


@counted
def test_evaluation_and_state_that_forward_writes_wait_once():
    net = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
    model = tr.parallelize(gpu_cases.with_loss(net).cuda(), 1, micro_batch_size=2)
    x, y = torch.randn(8, 4).cuda(), torch.arange(8).remainder(3).cuda()
    waits = {}
    for grad in True, True, True, False, False, False:
        before = simcuda.counts().waits
        with torch.set_grad_enabled(grad), strict():
            model(x, y)
        waits[grad] = simcuda.counts().waits - before
    assert waits == {True: 1, False: 1}


def test_batch_norm_in_micro_batches_takes_no_more_memory_and_no_new_threads(float32, monkeypatch):
    def peak(model):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(x).square().mean().backward()
        return torch.cuda.max_memory_allocated() - before

    blocks = (layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()))
    plain, x = nn.Sequential(*blocks, nn.AvgPool2d(32)).cuda(), torch.randn(32, 4, 32, 32).cuda()
    model = tr.parallelize(copy.deepcopy(plain), 1, micro_batch_size=4, recompute=False, check=False)
    peak(model), peak(plain)
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("cuDNN keeps its plans for each thread"))
    assert peak(model) <= 1.05 * peak(plain)


# Failures


def test_running_out_of_memory_on_one_replica(gpus):
    def forward(self, x):
        if x.isinf().any():
            torch.empty(1 << 40, device=x.device)
        return self.net(x)

    plain, x = Lambda(forward, net=normed()).cuda(), torch.randn(6, 4).cuda()
    model = tr.parallelize(copy.deepcopy(plain), gpus)
    for row in 5, 0:  # a worker's, and the caller's
        with pytest.raises(torch.OutOfMemoryError):
            model(x.index_fill(0, torch.tensor(row).cuda(), torch.inf))
        torch.testing.assert_close(step(model, x), step(plain, x))


def test_a_worker_that_dies_while_the_gpu_is_behind(gpus, tmp_path):
    def forward(self, x):
        output = self.net(x)
        if self.is_slow:
            output.register_hook(lambda _: torch.cuda._sleep(3_000_000_000))
        return output

    model = tr.parallelize(Lambda(forward, net=mlp(), is_slow=False).cuda(), gpus[:2], check=False)
    x, run = torch.randn(6, 4).cuda(), tr.Checkpoints(tmp_path)
    expected = step(model, x)
    run.save(1, model=model)
    model.is_slow = True
    model(x).sum().backward()
    os.kill(pool.pool.team(tuple(torch.device("cuda", i) for i in gpus[:2])).workers[0].process.pid, signal.SIGKILL)
    with refused("killed by SIGKILL before this GPU had finished its last pass"):
        run.save(2, model=model)
    with refused("may hold garbage"):
        model(x)
    assert run.resume(model=model)["step"] == 1
    model.is_slow = False
    torch.testing.assert_close(step(model, x), expected)

    model.is_slow, start = True, time.monotonic()
    model(x).sum().backward()
    tr.shutdown()  # It waits for the sums.
    assert time.monotonic() - start > 1
    run.save(2, model=model)


# Under torchrun


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    for name, precision in gpu_cases.SAME_BITS:
        torch.save(on_one_gpu(name, precision), folder / f"{name} {precision}.pt")
    with agent(2, "-m", "tests.parallel.gpu_job", folder) as job:
        finish(job)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", gpu_job.CHECKS)
def test_on_every_rank(name, failures):
    for rank in failures:
        assert rank[name] is None, rank[name]
