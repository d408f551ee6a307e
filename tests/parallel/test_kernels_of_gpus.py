"""What only a GPU's kernels need, as far as the CPU can show it."""

import importlib

import pytest
import torch

import torchrelay as tr
from tests.parallel.models import Lambda
from torchrelay._torch import private
from torchrelay.parallel.check.operations import Operations

aten = torch.ops.aten


class Rates(private.DispatchMode):
    """Notes the dropout rate that reaches each kernel. cuDNN's set-up is left out, since this torch may have none."""

    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        arguments, name = dict(zip(private.argument_names(func), args, strict=False)), func.overloadpacket.__name__
        if "dropout" in name or "attention" in name:
            self.found[name] = arguments.get("dropout_p", arguments.get("dropout", 0.0))
        return torch.empty(0) if name == private.RNN_DROPOUT_SETUP else func(*args, **(kwargs or {}))


@pytest.mark.slow
def test_the_check_holds_fused_dropout_still_both_ways():
    q = torch.empty(2, 2, 8, 16, device="meta", dtype=torch.bfloat16, requires_grad=True)
    with Rates() as rates, Operations(holds=True):
        aten._scaled_dot_product_flash_attention(q, q, q, 0.1)[0].sum().backward()
        aten._cudnn_init_dropout_state(0.1, True, 7, dtype=torch.uint8)
    assert rates.found == {
        "_scaled_dot_product_flash_attention": 0,
        "_scaled_dot_product_flash_attention_backward": 0,
        "_cudnn_init_dropout_state": 0.1,  # It refuses a rate of zero.
    }


@pytest.mark.slow
def test_workers_compile_deterministically_if_the_caller_does():
    def forward(self, x):
        return x * importlib.import_module("torch._inductor.config").deterministic

    model = tr.parallelize(Lambda(forward), 2, check=False)
    for flag in True, False:
        torch.use_deterministic_algorithms(flag)
        try:
            assert model(torch.ones(2)).tolist() == [flag] * 2
        finally:
            torch.use_deterministic_algorithms(False)
