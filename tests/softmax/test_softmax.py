import copy
import functools
import io
import itertools
import math
import pickle
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import torchrelay as tr
from torchrelay import softmax
from torchrelay.softmax import loading, spatial

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SHAPES = [(50,), (7, 45), (11, 9, 8), (3, 2, 9, 7), (3, 21, 9, 7), (2, 10, 3, 5, 4)]


@pytest.fixture(params=["kernels", "torch", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "kernels":
        request.getfixturevalue("kernels_always")
    return "cuda" if request.param == "cuda" else "cpu"


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def channel_dim(x):
    return 0 if x.dim() in (1, 3) else 1


def channels_last(x):
    return x.movedim(channel_dim(x), -1).contiguous().movedim(-1, channel_dim(x))


LAYOUTS = [torch.Tensor.contiguous, channels_last]


def reference(x, log=False, mode="channel"):
    function, dim = torch.log_softmax if log else torch.softmax, channel_dim(x)
    return function(x.flatten(dim), -1).view(x.shape) if mode == "instance" else function(x, dim)


def output_and_gradient(function, x, grad):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, grad.to(y))[0]


def check(x, grad, fast=False, **options):
    """Compare with PyTorch in float64, and return our output."""
    ours = output_and_gradient(functools.partial(tr.spatial_softmax, fast=fast, **options), x, grad)
    exact = output_and_gradient(functools.partial(reference, **options), x.double(), grad)
    torch.testing.assert_close(ours, tuple(tensor.float() for tensor in exact), equal_nan=True, rtol=2e-5, atol=2e-5)
    return ours[0]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_option_matches_float64_and_keeps_the_layout(device, shape, layout):
    x, grad = layout(random(*shape).to(device) * 3), random(*shape, seed=1)
    for fast, log, mode in itertools.product([False, True], [False, True], ["channel", "instance"]):
        y = check(x, grad, fast=fast, log=log, mode=mode)
        assert y.stride() == x.stride()
        assert torch.equal(tr.SpatialSoftmax(fast, log=log, mode=mode)(x), y)


def test_any_size_matches_float64(kernels_always):
    @given(
        samples=st.integers(1, 3),
        channels=st.sampled_from([1, 2, 3, 4, 5, 8, 9, 16, 17, 31, 32, 33, 64, 65, 150, 1025, 2049]),
        positions=st.sampled_from([1, 2, 16, 31, 32, 33, 95, 513]),
        layout=st.sampled_from(LAYOUTS),
        fast=st.booleans(),
        log=st.booleans(),
    )
    def run(samples, channels, positions, layout, fast, log):
        x = layout(random(samples, channels, positions, 1))
        check(x, random(*x.shape, seed=1), fast=fast, log=log)

    run()


@pytest.mark.parametrize(
    "shape", [(4, 2, 130, 131), (4, 21, 50, 51), (2, 150, 30, 31), (150, 1000), (5, 32000)], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["channel", "instance"])
def test_error_is_at_most_twice_torchs(kernels_always, shape, layout, mode):
    grad = random(*shape, seed=1)
    for (scale, shift), (log, fast) in itertools.product(
        [(1, 0), (10, 0), (3, 40)], [(False, False), (False, True), (True, False), (True, True)]
    ):
        x = layout(random(*shape) * scale + shift)
        stock = functools.partial(reference, log=log, mode=mode)
        ours = output_and_gradient(tr.SpatialSoftmax(fast, log=log, mode=mode), x, grad)
        theirs, exact = output_and_gradient(stock, x, grad), output_and_gradient(stock, x.double(), grad)
        assert (ours[0] - exact[0]).abs().max() <= 2 * (theirs[0] - exact[0]).abs().max()
        # A few cancellations decide a gradient's largest error, so torch may be right to the last place by luck.
        luck = torch.finfo().eps * exact[1].abs().max()
        assert (ours[1] - exact[1]).abs().max() <= 2 * max((theirs[1] - exact[1]).abs().max(), luck)


@pytest.mark.parametrize("channels", [2, 10])
def test_tiny_probabilities_keep_their_relative_accuracy(kernels_always, channels):
    x = torch.zeros(1, channels, 1, 20000)
    x[:, 1:] = torch.linspace(-110, 0, 20000)
    exact = x.double().softmax(1).float()
    torch.testing.assert_close(tr.spatial_softmax(x), exact, rtol=1e-6, atol=3e-45)


@pytest.mark.parametrize("channels", [2, 3, 5, 13, 19, 70, 1030])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_special_values_behave_as_in_torch(device, channels, layout):
    x = random(2, channels, 7, 9)
    x[0, 1:, 0, 0] = x[0, :, 0, 2] = x[1, 0, 6, 8] = -math.inf
    x[0, 0, 1, 1] = x[0, -1, 1, 3] = math.inf
    x[0, 0, 2, 0] = x[0, -1, 2, 2] = math.nan
    x[0, 0, 3, 0], x[0, 1, 3, 0] = torch.finfo().max, -1e30
    x = layout(x.to(device))
    for fast, log in itertools.product([False, True], repeat=2):
        y = check(x, random(*x.shape, seed=1), fast=fast, log=log)
        assert y[1, 0, 6, 8] == (-math.inf if log else 0)
        assert y[0, 0, 0, 0] == (0 if log else 1) or fast


@pytest.mark.parametrize("shift", [-1e4, -100, -60, 60, 75, 100, 1e4])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [19, 1030])
def test_fast_is_right_outside_its_safe_range_too(kernels_always, shift, layout, channels):
    x = random(2, channels, 7, 9)
    x[1, :, 6, 8] += shift
    check(layout(x), random(*x.shape, seed=1), fast=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_dtypes(device, dtype, layout):
    x = layout(random(2, 19, 7, 9).to(device, dtype))
    for log in (False, True):
        y = tr.spatial_softmax(x, log=log)
        torch.testing.assert_close(y, reference(x.double(), log).to(dtype))
        assert y.stride() == x.stride()


def test_strided_inputs_and_gradients(device):
    base = random(4, 22, 14, 18).to(device)
    for view in (base[::2, 1:, :, ::2], base.transpose(2, 3), base[:1, :, :1].expand(3, 22, 5, 18), base[1:]):
        grads = [channels_last(random(*view.shape)), random(*view.shape[::-1]).permute(3, 2, 1, 0)]
        for grad in (*grads, random(22 if view.shape[1] == 22 else 21, 1, 1).expand(view.shape)):
            assert check(view, grad).is_contiguous()
    sliced = channels_last(base)[:, 2:, ::2]
    assert check(sliced, random(*sliced.shape)).is_contiguous(memory_format=torch.channels_last)


def test_a_lazily_negated_input(kernels_always):
    x = torch._neg_view(random(9, 40))
    torch.testing.assert_close(tr.spatial_softmax(x), x.softmax(1))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (0, 3, 4, 4), (2, 0, 4, 4), (2, 3, 0, 4)], ids=str)
@pytest.mark.parametrize("mode", ["channel", "instance"])
def test_empty_inputs(device, shape, mode):
    assert check(torch.empty(shape, device=device), torch.empty(shape), mode=mode).shape == shape


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("mode", ["channel", "instance"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_first_and_second_derivatives(kernels_always, log, mode, layout):
    layer = tr.SpatialSoftmax(log=log, mode=mode)
    x = layout(random(2, 3, 2, 2).double()).requires_grad_()
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(layer, x)

    def penalty_gradient(function, x):
        x = x.detach().requires_grad_()
        (grad,) = torch.autograd.grad(function(x).pow(2).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.pow(2).sum(), x)[0].float()

    x = layout(random(2, 10, 4, 5))  # gradcheck's float64 never reaches the kernels
    exact = penalty_gradient(functools.partial(reference, log=log, mode=mode), x.double())
    torch.testing.assert_close(penalty_gradient(layer, x), exact, rtol=1e-4, atol=1e-5 * exact.abs().max().item())


@pytest.mark.slow
def test_large_inputs_reach_the_kernels_both_ways():
    x = random(4, 19, 128, 128).requires_grad_()
    with torch.profiler.profile() as profile:
        tr.spatial_softmax(x).backward(x)
        with torch.inference_mode():
            tr.spatial_softmax(x + 1)
    assert not [event.name for event in profile.events() if event.name.startswith("aten") and "softmax" in event.name]


def test_without_numba_torchs_kernel_runs(monkeypatch):
    monkeypatch.delattr(softmax, "kernels", raising=False)
    monkeypatch.setitem(sys.modules, "torchrelay.softmax.kernels", None)
    monkeypatch.setattr(spatial, "cpu_kernels", loading.cpu_kernels.__wrapped__)
    with pytest.warns(tr.TorchrelayWarning, match="numba cannot be loaded"):
        check(random(2, 19, 64, 64), random(2, 19, 64, 64, seed=1))


def test_changing_the_output_before_backward_is_noticed(kernels_always):
    y = tr.spatial_softmax(random(9, 40).requires_grad_()).mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_saved_tensor_hooks_and_checkpointing(kernels_always):
    x, grad = channels_last(random(2, 19, 7, 9)), random(2, 19, 7, 9, seed=1)
    with torch.autograd.graph.saved_tensors_hooks(lambda y: y.detach().contiguous(), lambda y: y):
        check(x, grad)
    recomputed = output_and_gradient(lambda x: checkpoint(tr.spatial_softmax, x, use_reentrant=False), x, grad)
    torch.testing.assert_close(recomputed, output_and_gradient(reference, x, grad))


def test_function_transforms(kernels_always):
    x, tangent = random(3, 2, 40), random(3, 2, 40, seed=1)

    leaf = x[0].clone().requires_grad_()

    def results(function):
        with forward_ad.dual_level():
            pushed = forward_ad.unpack_dual(function(forward_ad.make_dual(x[0], tangent[0]))).tangent
        constant = torch.vmap(lambda row: row * function(leaf))(x)
        batched = torch.autograd.functional.jacobian(function, x[0], vectorize=True)
        return torch.vmap(function)(x), torch.func.jacrev(function)(x[0]), pushed, constant, batched

    torch.testing.assert_close(results(tr.spatial_softmax), results(reference))


def test_autocast_gives_torchs_dtype(device):
    for dtype in (torch.float32, torch.bfloat16):
        x = channels_last(random(2, 19, 7, 9).to(device, dtype))
        with torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close(tr.spatial_softmax(x), x.softmax(1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_compile(kernels_always, device, layout):
    x, grad = layout(random(2, 19, 7, 9).to(device)), random(2, 19, 7, 9, seed=1)
    compiled = torch.compile(tr.SpatialSoftmax(), fullgraph=True, dynamic=True, backend="aot_eager")
    ours = output_and_gradient(compiled, x, grad)
    torch.testing.assert_close(ours, output_and_gradient(reference, x, grad))
    assert ours[0].stride() == x.stride()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize(
    "record",
    [
        lambda layer, x: torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},)).module(),
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: torch.fx.symbolic_trace(layer),
        pytest.param(lambda layer, x: torch.jit.trace(layer, x), marks=pytest.mark.torchscript),
    ],
    ids=["export", "make_fx", "symbolic_trace", "jit"],
)
def test_recorded_graphs_contain_the_softmax(kernels_always, record):
    graph = record(tr.SpatialSoftmax(log=True), random(2, 19, 7, 9))
    x = random(5, 19, 7, 9, seed=1)
    torch.testing.assert_close(graph(x), x.log_softmax(1))


def test_other_defaults_do_not_reach_the_kernels(kernels_always):
    x = random(300, 40)
    with torch.device("meta"):
        torch.testing.assert_close(tr.spatial_softmax(x), x.softmax(1))
    assert tr.spatial_softmax(x.to("meta")).is_meta


def test_the_layer_keeps_no_state(kernels_always):
    layer, x = tr.SpatialSoftmax(True, log=True, mode="instance"), random(2, 19, 7, 9)
    before = pickle.dumps(layer)
    y = layer(x)
    assert pickle.dumps(layer) == before
    assert not layer.state_dict()
    buffer = io.BytesIO()
    torch.save(nn.Sequential(layer), buffer)
    for clone in (copy.deepcopy(layer), torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)[0]):
        assert repr(clone) == "SpatialSoftmax(fast=True, log=True, mode='instance')"
        assert torch.equal(clone(x), y)


@pytest.mark.parametrize("name", ["layer", "tuned"])
def test_layers_pickled_by_the_first_release(name):
    layer, x = pickle.loads(Path(__file__).with_name(f"{name}-0.1.0.pickle").read_bytes()), random(2, 3, 4, 5)
    expected = reference(x, mode="instance")
    torch.testing.assert_close(layer(x), expected if name == "layer" else expected.log_softmax(-1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tr.spatial_softmax(torch.tensor(1.0)), r"shape \(\)"),
        (lambda: tr.spatial_softmax(torch.ones([1] * 6)), "Reshape"),
        (lambda: tr.spatial_softmax(torch.arange(3)), "int64"),
        (lambda: tr.spatial_softmax([1.0]), "list"),
        (lambda: tr.spatial_softmax(torch.ones(3), mode="pixel"), "'pixel'"),
        (lambda: tr.SpatialSoftmax(mode="pixel"), "'pixel'"),
        (lambda: tr.SpatialSoftmax(1), "dimension"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(tr.TorchrelayError, match=message):
        call()
