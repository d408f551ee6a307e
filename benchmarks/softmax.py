"""`spatial_softmax` against `torch.softmax` and `torch.log_softmax`, in float32, on six shapes of image and two of
matrix.

Both work on dimension 1, at PyTorch's default thread count. In a masked input, a third of the classes are `-inf`. Every
call allocates its result, as in a model. A backward row times `torch.autograd.grad` alone, with one gradient, in the
input's memory format, for both. The limit is one pass over as much memory, into an existing tensor: a copy forward, and
a product of two tensors backward. On the CPU the largest shape's result is fresh memory at each call, so those rows
vary most, and include the page faults that we avoid by asking for huge pages. On a GPU, ours is the layer that `tune`
would try: Triton's kernel for channel-first input, and PyTorch's for the rest. Rows in bfloat16 are added there.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch

import torchrelay as tr
from benchmarks.harness import Row, in_turn, timed
from torchrelay.softmax.spatial import softmax_along


class Input(NamedTuple):
    shape: tuple[int, ...]
    masked: bool = False


IMAGES = [
    Input((8, 2, 256, 256)),
    Input((4, 5, 251, 253), masked=True),
    Input((4, 19, 128, 128)),
    Input((8, 21, 256, 256)),
    Input((2, 59, 97, 129), masked=True),
    Input((2, 150, 128, 128)),
]
MATRICES = [Input((512, 1000)), Input((64, 32000))]
LAYOUTS = {"channel-first": IMAGES, "channels-last": IMAGES, "matrix": MATRICES}
ROUNDS = 7
VALUES_PER_ROUND = {"cpu": 10_000_000, "cuda": 200_000_000}


def rows():
    settings = [("cpu", torch.float32)]
    if torch.cuda.is_available():
        settings += [("cuda", torch.float32), ("cuda", torch.bfloat16)]
    for (device, dtype), backward, layout in itertools.product(settings, [False, True], LAYOUTS):
        for case, log in itertools.product(LAYOUTS[layout], [False, True]):
            yield compare(case, layout, device, dtype, log, backward)


def contenders(case, layout, device, dtype, log, backward):
    x = torch.randn(case.shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    if case.masked:
        x[:, 1::3] = -math.inf
    if layout == "channels-last":
        x = x.contiguous(memory_format=torch.channels_last)
    calls = {
        "ours": lambda: softmax_along(x, 1, log, triton=True) if x.is_cuda else tr.spatial_softmax(x, log=log),
        "peer": lambda: x.log_softmax(1) if log else x.softmax(1),
    }
    torch.testing.assert_close(calls["ours"](), calls["peer"]())
    if not backward:
        return calls | {"limit": functools.partial(torch.empty_like(x).copy_, x)}
    grad = torch.randn_like(x.requires_grad_())
    for name, call in calls.items():
        calls[name] = functools.partial(torch.autograd.grad, call(), x, grad, retain_graph=True)
    return calls | {"limit": functools.partial(torch.mul, x.detach(), grad, out=torch.empty_like(grad))}


def compare(case, layout, device, dtype, log, backward):
    calls = contenders(case, layout, device, dtype, log, backward)
    repeats = math.ceil(VALUES_PER_ROUND[device] / math.prod(case.shape))
    costs = in_turn({name: finished(call, repeats, device) for name, call in calls.items()}, ROUNDS)
    function, direction = "log_softmax" if log else "softmax", "backward" if backward else "forward"
    where = device.upper() if dtype is torch.float32 else f"{device.upper()} bfloat16"
    size = "x".join(map(str, case.shape)) + (" masked" if case.masked else "")
    return Row(
        f"{where} {function} {direction}, {size} {layout}",
        costs["ours"],
        f"torch.{function}",
        costs["peer"],
        limit=costs["limit"],
        group=f"{where} {layout} {direction}",
    )


def finished(call, repeats, device):
    """A contender that returns the mean seconds of `repeats` calls, and waits for a GPU to finish them."""

    def run():
        for _ in range(repeats):
            call()
        if device == "cuda":
            torch.cuda.synchronize()

    def measure():
        call()  # The last contender's data is still in the cache.
        if device == "cuda":
            torch.cuda.synchronize()
        return timed(run)() / repeats

    return measure
