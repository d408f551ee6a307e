"""Batches that cannot simply be cut into rows: each is right, or with check="error" refused with the remedy."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torchrelay as tr
from tests.parallel.models import Lambda, mlp, quiet, refused, repaired, state, step


class Listener(nn.Module):
    def __init__(self, total_length, flatten):
        super().__init__()
        self.rnn, self.norm = nn.GRU(3, 4, batch_first=True, bidirectional=True), nn.BatchNorm1d(8)
        self.total_length, self.flatten = total_length, flatten

    def forward(self, audio, lengths):
        packed = self.rnn(pack_padded_sequence(audio, lengths, batch_first=True))[0]
        frames = pad_packed_sequence(packed, True, total_length=audio.shape[1] if self.total_length else None)[0]
        return self.norm(frames.flatten(0, 1)).view_as(frames) if self.flatten else self.norm(frames.mT).mT


@pytest.mark.parametrize("flatten", [False, True])
def test_shards_that_reach_batch_norm_padded_differently(flatten):
    audio, lengths = torch.randn(4, 9, 3), torch.tensor([9, 8, 4, 3])
    with refused("total_length"):
        tr.parallelize(Listener(False, flatten), 2, check="error")(audio, lengths)
    with refused("layer 'norm' padded to different lengths"):
        tr.parallelize(Listener(False, flatten), 2, combine=tr.Join(0, pad=0), check="error")(audio, lengths)
    model = Listener(True, flatten)
    expected = step(copy.deepcopy(model), audio, lengths)
    with quiet():
        torch.testing.assert_close(step(tr.parallelize(model, 2), audio, lengths), expected)


def test_a_rule_never_averages_different_samples():
    boxes = Lambda(lambda self, x: [{"box": row} for row in x])
    with refused("depend on how the batch is cut"):
        tr.parallelize(boxes, 2, combine="mean", check="error")(torch.randn(8, 4))
    with repaired():
        assert (
            tr.parallelize(Lambda(lambda self, x: x.argmax()), 2, combine="mean", check=False)(
                torch.eye(4).flip(0).tril()
            )
            == 9
        )
    assert tr.parallelize(Lambda(lambda self, x: torch.tensor(3)), 2, combine="mean")(torch.eye(4)).dtype == torch.long


class Located(torch.Tensor):
    pass


def test_a_subclass_with_attributes():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(inplace=True)), torch.randn(6, 4)
    expected, located = step(copy.deepcopy(model), x), x.as_subclass(Located)
    located.origin = "scanner"
    with pytest.warns(tr.TorchrelayWarning, match="whole batch.*input is a Located, whose attributes cannot be cut"):
        torch.testing.assert_close(step(tr.parallelize(model, 2), located), expected)


def test_a_nested_tensor():
    jagged = torch.nested.nested_tensor([torch.zeros(2, 4), torch.zeros(3, 4)], layout=torch.jagged)
    with refused("input is a nested tensor, which cannot be cut into rows. Pass list(tensor.unbind())"):
        tr.parallelize(mlp(), 2, check="error")(jagged)


def test_flat_targets():
    with refused("or is ctc_loss's flat targets, send it whole: split={'args': None}"):
        tr.parallelize(Lambda(lambda self, x, letters: F.pad(x, (0, len(letters)))), 2, check="error")(
            torch.zeros(4, 2), torch.zeros(9)
        )


def spelling(self, x, letters, lengths):
    return F.ctc_loss(self.net(x).log_softmax(2).transpose(0, 1), letters, torch.full_like(lengths, 8), lengths)


@pytest.mark.parametrize("letters", [9, 12])
def test_flat_targets_are_checked_like_any_others(letters):
    model = Lambda(spelling, net=Lambda(lambda self, x: x - x.mean(0)))
    tr.parallelize(model, 2, split={"letters": None}, combine="mean", check="error")
    lengths = torch.tensor([3, 1, 2, 3, 1, 2] if letters == 12 else [3, 1, 2, 3])
    with refused("first in layer 'net'"):
        model(torch.randn(len(lengths), 8, 5), letters=torch.randint(1, 5, (letters,)), lengths=lengths)


def test_flat_targets_that_are_more_than_the_lengths_say():
    model = tr.parallelize(
        Lambda(spelling, net=nn.Identity()), 2, split={"letters": None}, combine="mean", check="error"
    )
    with pytest.raises(RuntimeError, match=r"all of letters.*pad it to a row a sample"):
        model(torch.randn(4, 8, 5), letters=torch.ones(10, dtype=torch.long), lengths=torch.tensor([3, 1, 2, 3]))


@pytest.mark.slow
def test_a_mask_that_is_cut_like_a_batch():
    layer = tr.parallelize(nn.TransformerEncoderLayer(4, 2, 8), 2, check="error")
    with pytest.raises(RuntimeError, match=r"cut by split=0.*such as a mask"):
        layer(torch.randn(6, 5, 4), torch.ones(6, 6).triu(1).bool())


def test_a_mean_that_is_right_by_chance_on_the_first_rows():
    def balance(self, x):
        chances = x.softmax(1)
        return (F.one_hot(chances.argmax(1), 2).double().mean(0) * chances.mean(0)).sum()

    model = tr.parallelize(Lambda(balance), 2, combine="mean")
    with pytest.warns(tr.TorchrelayWarning, match="depend on how the batch is cut"):
        model(torch.tensor([[1.0, 0.0]] * 6 + [[0.0, 1.0]] * 2))


def test_all_the_work_on_one_device():
    model = tr.parallelize(mlp(), 2)
    with pytest.warns(tr.TorchrelayWarning, match="does all its work on one of its 2 replicas") as caught:
        model(torch.zeros(1, 7, 4)), model(torch.zeros(1, 9, 4))
    assert len(caught) == 1
    model = tr.parallelize(mlp(), 2)
    with pytest.warns(tr.TorchrelayWarning, match="its forward has never been called"):
        model[0](torch.zeros(4, 4)).sum().backward()
    model = tr.parallelize(mlp(), 2)
    with quiet():
        before = step(model, torch.zeros(4, 4))
        model(torch.zeros(1, 4))
    torch.testing.assert_close(state(model), before[1])
