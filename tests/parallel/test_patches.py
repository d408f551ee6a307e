"""Workers import every file afresh, and must still run the code that the caller would."""

import enum
import functools
import importlib
import sys
import threading
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchrelay as tr
from tests.parallel.models import Lambda, step

here = sys.modules[__name__]
ACTIVATION = torch.tanh


class Options:
    gain = 1.0


class Gained(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * Options.gain

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Options.gain


def scaled_by(factor):
    return lambda x: x * factor


SCALE = scaled_by(1)


def serialized(function):
    lock = threading.Lock()

    def call(x):
        with lock:
            return function(x)

    return call


GUARDED = serialized(torch.cos)


class Config:
    shift = 0.0


CONFIG, ARGUMENTS = Config(), types.SimpleNamespace()


def body(self, x):
    x = x + CONFIG.shift + getattr(ARGUMENTS, "shift", 0)
    return GUARDED(SCALE(ACTIVATION(Gained.apply(self.net(x))))).sin()


def network():
    return Lambda(body, net=nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3)))


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def agrees(model, x):
    """Checks the replicas against one device, and returns the output."""
    with tr.local(model):
        expected = step(model, x)
    torch.testing.assert_close(step(model, x), expected, rtol=0, atol=1e-10)
    return expected[0]


PATCHES = {
    "a lambda in a library": (functional, "gelu", lambda x, approximate: -x),
    "a wrapper of a builtin": (functional, "gelu", doubled(functional.gelu)),
    "a wrapper of a function": (functional, "relu", doubled(functional.relu)),
    "a library's function under another name": (functional, "relu", functional.silu),
    "a builtin that a library's function calls": (torch, "relu", torch.sigmoid),
    "a wrapper of a layer's method": (nn.Linear, "forward", doubled(nn.Linear.forward)),
    "another layer's method": (nn.ReLU, "forward", nn.Tanh.forward),
    "a tensor's method": (torch.Tensor, "sin", lambda x: x.cos()),
    "a builtin in the user's file": (here, "ACTIVATION", torch.sigmoid),
    "a partial in the user's file": (here, "ACTIVATION", functools.partial(functional.leaky_relu, negative_slope=3)),
    "a layer in the user's file": (here, "ACTIVATION", nn.Softplus(2)),
    "another closure of the same code": (here, "SCALE", scaled_by(3)),
    "an attribute of a class that is no layer": (Options, "gain", 2.0),
    "an attribute of a class that only an instance names": (Config, "shift", 1.0),
    "an object's first attribute": (CONFIG, "shift", 1.0),
    "a namespace's first attribute": (ARGUMENTS, "shift", 1.0),
}


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
@pytest.mark.slow
def test_a_patch_takes_effect_and_ends(patch):
    model, x = tr.parallelize(network(), 2), torch.randn(6, 4)
    plain = agrees(model, x)
    with mock.patch.object(*patch, create=True):
        assert not torch.allclose(agrees(model, x), plain)
    assert torch.equal(agrees(model, x), plain)


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


class Stage:
    def __init__(self):
        self.factor, self.function = 1.0, torch.tanh


def stretched(x):
    return x * STRETCH


SIGN = Sign.PLUS
STAGE = Stage()
TABLE = np.ones(3)
STRETCH = 1.0
FUNCTIONS = {"last": stretched}
BACKEND = torch
UNSET = object()  # must keep its identity
LOCKS = [threading.Lock()]  # cannot be sent


def softmax(x, dim):
    return x


def reads_data(self, x, option=UNSET):
    from tests.parallel.test_patches import Options as Imported

    assert option is UNSET
    with LOCKS[0]:
        x = STAGE.function(self.net(x) * STAGE.factor) * SIGN.value * torch.from_numpy(TABLE)
    return BACKEND.softmax(FUNCTIONS["last"](x), 1) * Imported.gain


CHANGES = {
    "an enum": lambda patcher: patcher.setattr(here, "SIGN", Sign.MINUS),
    "an object that holds a function": lambda patcher: patcher.setattr(STAGE, "factor", 2.0),
    "an array": lambda patcher: patcher.setattr(here, "TABLE", np.arange(3.0)),
    "a table of functions": lambda patcher: patcher.setitem(FUNCTIONS, "last", torch.sin),
    "what a function in a table reads": lambda patcher: patcher.setattr(here, "STRETCH", 2.0),
    "a module": lambda patcher: patcher.setattr(here, "BACKEND", here),
    "what a local import finds": lambda patcher: patcher.setattr(Options, "gain", 2.0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.slow
def test_data_in_the_users_file_is_followed(change):
    model, x = tr.parallelize(Lambda(reads_data, net=nn.Linear(4, 3)), 2), torch.randn(6, 4)
    plain = agrees(model, x)
    with pytest.MonkeyPatch.context() as patcher:
        change(patcher)
        assert not torch.allclose(agrees(model, x), plain)
    assert torch.equal(agrees(model, x), plain)


def test_a_patch_outlasts_another_modules_call(monkeypatch):
    model = Lambda(lambda self, x: checkpoint(self.net, x, use_reentrant=False), net=network())
    model, other, x = tr.parallelize(model, 2), tr.parallelize(nn.Linear(4, 3), 2), torch.randn(6, 4)
    monkeypatch.setattr(functional, "relu", doubled(functional.relu))
    with tr.local(model):
        expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    loss = model(x).sum()
    other(x)
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), expected, rtol=0, atol=1e-10)


def test_a_function_held_from_before_the_patch(monkeypatch):
    model = Lambda(lambda self, x: self.stock(self.net(x)), stock=functional.relu, net=network())
    monkeypatch.setattr(functional, "relu", doubled(functional.relu))
    agrees(tr.parallelize(model, 2), torch.randn(6, 4))


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(functional, "gelu", functools.partial(functional.gelu, approximate="tanh")), (here, "body", doubled(body))],
)
def test_a_patch_that_cannot_be_sent_is_named(owner, name, value):
    model, x = tr.parallelize(Lambda(lambda self, x: body(self, x), net=network().net), 2), torch.randn(6, 4)
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(owner, name, value)
        with pytest.raises(tr.TorchrelayError, match=f"{owner.__name__}.{name} has been replaced"):
            model(x)
    agrees(model, x)


class Negating(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return -result if func is functional.gelu else result


@pytest.mark.parametrize(
    "interceptor",
    [Negating, lambda: nn.modules.module.register_module_forward_hook(lambda layer, args, output: 2 * output)],
)
def test_what_intercepts_every_call_gets_one_device(interceptor):
    model, x = tr.parallelize(network(), 2), torch.randn(6, 4)
    plain = agrees(model, x)
    with interceptor(), pytest.warns(UserWarning, match="runs on one device while"):
        assert not torch.allclose(agrees(model, x), plain)


def test_a_count_of_operations_covers_the_whole_batch():
    model = tr.parallelize(nn.Linear(4, 3), 2)
    with FlopCounterMode(display=False) as counter, pytest.warns(UserWarning, match="runs on one device while"):
        model(torch.randn(6, 4))
    assert counter.get_total_flops() == 2 * 6 * 4 * 3


def test_a_default_device_is_no_interceptor():
    model = tr.parallelize(Lambda(lambda self, x: torch.full((len(x),), len(x))), 2, check=False)
    with torch.device("cpu"):
        assert model(torch.zeros(6)).tolist() == [3] * 6


def test_a_package_that_was_installed_beside_the_users_files_is_a_library(tmp_path, monkeypatch):
    """A library's data stays behind, and the user's is sent."""
    (tmp_path / "vendored-1.0.dist-info").mkdir()
    (tmp_path / "vendored-1.0.dist-info" / "RECORD").write_text("vendored.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name, on_the_worker in (("vendored", 0), ("homemade", 1)):
        (tmp_path / f"{name}.py").write_text("SHIFT = 0\ndef forward(self, x): return x + SHIFT\n")
        importlib.invalidate_caches()
        (file := importlib.import_module(name)).SHIFT = 1
        model = tr.parallelize(Lambda(file.forward), 2, check=False)
        assert model(torch.zeros(2)).tolist() == [1, on_the_worker]
        del sys.modules[name]
