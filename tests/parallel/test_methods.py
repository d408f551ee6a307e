"""`methods=` spreads other methods than `forward`. The oracle is the same module on one device."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torchrelay as tr
from torchrelay.parallel.context import current

pytestmark = pytest.mark.filterwarnings("error::torchrelay.TorchrelayWarning")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        return self.encode(x).tanh()

    def encode(self, x):
        return self.layer(x)

    def centre(self, x):
        return (y := self.layer(x)) - y.mean(0)

    def shard_rows(self, texts):
        return [(text.upper(), current.shard is not None) for text in texts]

    def generate(self, start, *, noisy=False):
        """Counts down to 1, and pads with -7 until every row has got there."""
        steps = [start]
        while (steps[-1] > 1).any():
            steps.append(torch.where(steps[-1] > 1, steps[-1] - 1 - noisy * torch.randint_like(start, 2), -7))
        return torch.stack(steps, 1)


START = torch.tensor([2, 3, 9, 1, 4, 6, 2, 2])


def test_a_method_is_spread_and_forward_may_still_call_it():
    model, x = Counter(), torch.randn(7, 4)
    ours = tr.parallelize(copy.deepcopy(model), 2, methods=["encode", "shard_rows"])
    with torch.no_grad():
        torch.testing.assert_close(ours.encode(x), model.encode(x))
    assert ours.shard_rows(list("abcdefg")) == [(letter, True) for letter in "ABCDEFG"]
    for each in model, ours:
        (each(x).sum() + each.encode(x).square().sum()).backward()
    torch.testing.assert_close(ours.layer.weight.grad, model.layer.weight.grad)
    for plain in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), tr.unparallelize(ours):
        assert "encode" not in vars(plain)


def test_results_are_padded_as_one_device_pads_them():
    ours = tr.parallelize(Counter(), 1, micro_batch_size=2, methods="generate")
    for start in START, START.flip(0):
        assert torch.equal(ours.generate(start), Counter().generate(start))


def test_sampling_gives_the_same_on_any_count():
    found = []
    for count in 1, 2:
        ours = tr.parallelize(Counter(), count, micro_batch_size=2, methods={"generate": tr.Join(0, pad=-7)})
        torch.manual_seed(0)
        found.append(ours.generate(START, noisy=True))
    assert torch.equal(*found) and not torch.equal(found[0], Counter().generate(START))


def test_a_method_that_mixes_samples_gets_the_whole_batch():
    model, x = Counter(), torch.randn(8, 4)
    expected = model.centre(x)
    with pytest.warns(tr.TorchrelayWarning, match="centre of the parallelized Counter gets the whole batch"):
        assert torch.equal(tr.parallelize(model, 1, micro_batch_size=2, methods="centre").centre(x), expected)
    assert torch.equal(model.centre(x), expected)
    with pytest.raises(tr.MismatchError, match="samples mix"):
        tr.parallelize(model, 1, micro_batch_size=2, methods="centre", check="error").centre(x)


@pytest.mark.parametrize("methods", ["decode", ["layer"], ["forward"], 3, {"encode": "join"}])
def test_mistakes_are_named(methods):
    with pytest.raises(tr.UsageError, match=r"methods|combine rule"):
        tr.parallelize(Counter(), methods=methods)
