"""Triton's kernels: their values on its interpreter, their compilation for a GPU, and both on a real one."""

import itertools
import math
import os
import subprocess
import sys

import pytest
import torch

from torchrelay.softmax import loading, spatial

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHAPES = [(2, 1, 4, 5), (2, 2, 3, 701), (3, 21, 7, 19), (2, 150, 5, 7), (1, 512, 1, 17)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def compare_with_float64(device):
    generator = torch.Generator().manual_seed(0)
    for shape, dtype, log in itertools.product(SHAPES, DTYPES, [False, True]):
        x = torch.randn(shape, generator=generator) * 3
        x[0, 1::3, 0, :4] = x[0, :, 0, 5 % shape[3]] = -math.inf
        x[-1, 0, 0, 1], x[-1, 0, 0, 2], x[-1, :, 0, 3] = math.nan, math.inf, 1e4
        x = x.to(device, dtype).requires_grad_()
        grad = torch.randn(shape[::-1], generator=generator).to(device, dtype).permute(3, 2, 1, 0)
        y = spatial.softmax_along(x, 1, log, triton=True)
        assert "Kernel" in y.grad_fn.name()
        exact = x.double().log_softmax(1) if log else x.double().softmax(1)
        last_place = max(torch.finfo(dtype).eps, 2e-6)
        options = {"rtol": last_place, "atol": 1e-6, "equal_nan": True}
        torch.testing.assert_close(y.double(), exact, **options)
        # As in PyTorch, the gradient comes from the rounded output.
        rounded, wide = y.detach().double(), grad.double()
        if log:
            expected = wide - rounded.exp() * wide.sum(1, keepdim=True)
        else:
            expected = rounded * (wide - (wide * rounded).sum(1, keepdim=True))
        torch.testing.assert_close(torch.autograd.grad(y, x, grad)[0].double(), expected, **options | {"atol": 2e-5})


def test_values_on_the_interpreter(root):
    command = [sys.executable, "-m", "tests.softmax.test_triton"]
    result = subprocess.run(command, cwd=root, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize(("name", "dtype", "log"), [("_forward", "bf16", True), ("_backward", "fp32", False)])
def test_it_compiles_for_an_h100(name, dtype, log, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, constants = getattr(loading.gpu_kernels(), name), {"log": log, "height": 256, "width": 32}
    types = dict.fromkeys(kernel.arg_names, f"*{dtype}") | {"channels": "i32", "stride": "i32"}
    source = triton.compiler.ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["cubin"]


@pytest.mark.cuda
@pytest.mark.real_gpu("Triton")
def test_values_on_a_gpu(kernels_always):
    compare_with_float64("cuda")
    x = torch.randn(2, 21, 8, 8, device="cuda", dtype=torch.bfloat16)
    with torch.autocast("cuda"):
        torch.testing.assert_close(spatial.softmax_along(x, 1, False, triton=True), x.softmax(1))


if __name__ == "__main__":
    spatial._LEAST_SIZE, spatial._is_plain, spatial.cpu_kernels = 1, lambda _: True, loading.gpu_kernels
    compare_with_float64("cpu")
