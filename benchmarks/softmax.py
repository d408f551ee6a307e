"""`spatial_softmax` against `torch.softmax` and `torch.log_softmax` on dimension 1, in float32 at PyTorch's default
thread count. Every call allocates its result, as in a model. A backward row times `torch.autograd.grad` alone, with one
gradient, in the input's memory format, for both. The limit is a plain copy of the input into an existing
tensor; a backward pass must read twice as much. On the CPU the largest shape's result is fresh memory at each call, so
those rows include the page faults that we avoid by asking for huge pages. On a GPU both sides run PyTorch's kernels,
and differ only in how they treat channels-last input.
"""

import functools
import itertools
import math

import torch

import torchrelay as tr
from benchmarks.harness import Row, in_turn, timed

SHAPES = [(8, 2, 256, 256), (8, 21, 256, 256), (4, 19, 128, 128), (2, 150, 128, 128), (512, 1000), (64, 32000)]
ROUNDS = 15
VALUES_PER_ROUND = {"cpu": 20_000_000, "cuda": 200_000_000}


def rows():
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        for backward, log, shape in itertools.product([False, True], [False, True], SHAPES):
            for channels_last in [False, True] if len(shape) == 4 else [False]:
                yield compare(device, shape, channels_last, log, backward)


def compare(device, shape, channels_last, log, backward):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    if channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    peer = torch.log_softmax if log else torch.softmax
    ours_call, peer_call = (lambda: tr.spatial_softmax(x, log=log)), (lambda: peer(x, 1))
    torch.testing.assert_close(ours_call(), peer_call())
    calls = {"limit": functools.partial(torch.empty_like(x).copy_, x.detach()), "ours": ours_call, "peer": peer_call}
    if backward:
        x.requires_grad_()
        grad = torch.randn_like(x)
        for name in ("ours", "peer"):
            calls[name] = functools.partial(torch.autograd.grad, calls[name](), x, grad, retain_graph=True)
    repeats = math.ceil(VALUES_PER_ROUND[device] / x.numel())
    costs = in_turn({name: finished(call, repeats, device) for name, call in calls.items()}, ROUNDS)

    direction = "backward" if backward else "forward"
    layout = " channels-last" if channels_last else ""
    return Row(
        f"{device.upper()} {peer.__name__} {direction}, {'x'.join(map(str, shape))}{layout}",
        costs["ours"],
        f"torch.{peer.__name__}",
        costs["peer"],
        limit=costs["limit"],
        group=f"{device.upper()} {len(shape)}-D {direction}",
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
