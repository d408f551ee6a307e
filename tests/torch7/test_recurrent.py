"""The recurrent layers of rnn, torch-rnn and cudnn."""

import copy
import runpy

import pytest
import torch
from torch import nn

import torchrelay as tr
from tests.torch7.helpers import OWN, layer, module_of, random, saved, sequential
from tests.torch7.recurrent_cases import BIAS, CUDNN, PADDED, RECURRENT, WEIGHT, X, lstm, over_time, seq_lstm, step_lstm
from torchrelay import torch7
from torchrelay.formats.t7 import values as lua

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDNN_SKIP_INPUT", "ignore:LSTM with projections")


@pytest.mark.parametrize("name", RECURRENT)
def test_each_call_starts_from_zeros(name, tmp_path):
    value, x, expected, is_fused = RECURRENT[name]
    module = module_of(tmp_path, value)
    assert any(isinstance(each, nn.LSTM) for each in module.modules()) == is_fused
    torch.testing.assert_close([module(x), module(x), copy.deepcopy(module)(x)], [expected] * 3)


@pytest.mark.slow
def test_they_can_be_written_as_source(tmp_path):
    values, inputs, expected, _ = map(list, zip(*RECURRENT.values(), strict=True))
    torch7.convert(saved(tmp_path, layer("ParallelTable", *values)), tmp_path / "model")
    source = runpy.run_path(str(tmp_path / "model" / "model.py"))
    torch.testing.assert_close(source["load"]()(inputs), expected)
    assert callable(source["keep_state"])


@pytest.mark.slow
@pytest.mark.parametrize("value", [seq_lstm(maskzero=True), over_time(step_lstm("FastLSTM", masking="MaskZero"))])
def test_a_step_of_training_is_that_of_the_lua_layers_weights(value, tmp_path):
    module = module_of(tmp_path, value).train()
    weight, bias = (torch.tensor(each, requires_grad=True) for each in (WEIGHT, BIAS))
    optimizer = torch.optim.SGD([*module.parameters(), weight, bias], lr=0.5)
    (module(PADDED).square().sum() + lstm(PADDED, weight, bias=bias, mask=True).square().sum()).backward()
    optimizer.step()
    torch.testing.assert_close(module(X), lstm(X, weight, bias=bias))


def test_layers_that_share_weights_stay_tied(tmp_path):
    first, second = module_of(tmp_path, layer("ConcatTable", seq_lstm(), seq_lstm()))
    assert first is not second and list(map(id, first.parameters())) == list(map(id, second.parameters()))


@pytest.mark.parametrize(
    "name", ["SeqLSTM", "FastLSTM", "FastLSTM-altered", "FastLSTM-in-a-branch", "MuFuRu", "cudnn.RNNTanh"]
)
def test_the_state_is_kept_only_in_a_block(name, tmp_path):
    value, x, expected, _ = RECURRENT[name]
    module = module_of(tmp_path, value)
    with torch7.keep_state():
        pieces = [*module(x[:2]), *module(x[2:])]
    torch.testing.assert_close([pieces, list(module(x))], [list(expected)] * 2)


def test_a_language_model_takes_one_character_at_a_time():
    model, text = torch7.load_module(OWN / "torchrnn_lstm.t7"), torch.tensor([[3, 1, 4, 1, 5]])
    with torch7.keep_state():
        steps = [model(character) for character in text.split(1, 1)]
    torch.testing.assert_close(torch.cat(steps, 1), model(text))


@pytest.mark.slow
@pytest.mark.parametrize("name", CUDNN)
def test_cudnn_layers_release_for_a_cpu(name, tmp_path):
    value, x, expected, _ = CUDNN[name]
    source = saved(tmp_path, sequential(value))
    report = tr.release(source)
    assert "require 'rnn'" in str(report) and tr.diff(source, report.output).ok
    assert b"cudnn" not in report.output.read_bytes().lower()
    plain = torch7.load(report.output)
    for each in lua.walk(plain):
        if isinstance(each, dict):
            each.pop("standsFor", None)  # run the very layers that Torch7 will
    torch.testing.assert_close(torch7.load_module(saved(tmp_path, plain, "plain.t7"))(x), expected)


def test_a_release_whose_weights_torch7_has_moved_is_read_as_it_stands(tmp_path):
    value = torch7.load(tr.release(saved(tmp_path, CUDNN["cudnn.RNNTanh"].value)).output)
    for each in lua.walk(value):
        if isinstance(each, torch7.Object) and each.class_name == "nn.Linear":
            each.weight, each.bias = each.weight * 0, each.bias * 0
    assert not module_of(tmp_path, value)(X).any()


def test_what_may_differ_from_torch7_is_said(tmp_path):
    source = saved(tmp_path, CUDNN["skip-input"].value)
    with pytest.warns(tr.TorchrelayWarning, match="unconfirmed"):
        assert "weight_ih_l0" in dict(torch7.load_module(source).named_buffers())
    assert "unconfirmed" in str(tr.release(source))
    seeded = step_lstm("LSTM")
    seeded.userPrevOutput = random(3, 2)
    with pytest.raises(tr.FormatError, match="start from zeros"):
        module_of(tmp_path, seeded)
    with pytest.raises(tr.FormatError, match="overwrites the state"):
        module_of(tmp_path, over_time(step_lstm("LSTM"), layer("ReLU", inplace=True)))


def test_a_sequence_needs_its_batch(tmp_path):
    with pytest.raises(ValueError, match="3 dimensions"):
        module_of(tmp_path, seq_lstm())(X[0])


@pytest.mark.slow
def test_it_trains_on_replicas(tmp_path):
    module = module_of(tmp_path, over_time(step_lstm("FastLSTM", masking="MaskZero"))).train()
    alone = copy.deepcopy(module)
    tr.parallelize(module, 2, split=1, combine=1)
    for each in (module, alone):
        each(PADDED).square().sum().backward()
    torch.testing.assert_close([each.grad for each in module.parameters()], [each.grad for each in alone.parameters()])
    tr.unparallelize(module)


def test_a_language_models_inner_chain_stands_for_the_model(tmp_path):
    """Alone, its Views would keep the sizes of the last batch."""
    source = OWN / "torchrnn_lstm.t7"
    inner = torch7.load_module(source, "model.net")
    assert inner(torch.ones(2, 6)).shape == (2, 6, 10)
    tr.load(tr.release(source, tmp_path / "net.safetensors", select="model.net").output, model=inner)
