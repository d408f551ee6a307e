"""Loaded networks against what real Torch7 computed."""

import copy
import pickle

import numpy as np
import pytest
import torch

from tests.support.corpus import needs_corpus
from tests.torch7.helpers import RECORDED, TORCH7, assert_matches_recording, leaves, nested
from torchrelay import torch7


@pytest.mark.parametrize("recording", RECORDED)
def test_outputs_and_gradients_match(recording):
    module = torch7.load_module(recording.with_suffix(".t7"))
    assert not any(each.training for each in module.modules())
    assert_matches_recording(module, recording)
    assert_matches_recording(pickle.loads(pickle.dumps(module)), recording)
    assert_matches_recording(copy.deepcopy(module), recording)


@pytest.mark.parametrize("recording", RECORDED)
@pytest.mark.slow
def test_every_weight_is_trained(recording):
    module = torch7.load_module(recording.with_suffix(".t7")).train()
    if trainable := [parameter for parameter in module.parameters() if parameter.requires_grad]:
        sum(y.square().sum() for y in leaves(module(nested(dict(np.load(recording)), "input")))).backward()
        assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in trainable)


@needs_corpus
@pytest.mark.parametrize("file", ["checkpoint.t7", "checkpoint_release.t7"])
@pytest.mark.parametrize(
    ("key", "recording"),
    [
        ("models.encoder.modules.1", "encoder_step"),
        ("models.decoder.modules.1", "decoder_step"),
        ("models.decoder.modules.2", "generator"),
    ],
)
@pytest.mark.slow
def test_opennmt_steps_match(file, key, recording):
    folder = TORCH7 / "opennmt"
    assert_matches_recording(torch7.load_module(folder / file, key=key), folder / f"{recording}.npz")


@pytest.mark.cuda
@pytest.mark.parametrize("recording", RECORDED)
def test_outputs_match_on_a_gpu(recording):
    module, x = torch7.load_module(recording.with_suffix(".t7")).double(), nested(dict(np.load(recording)), "input")

    def moved(value, device):
        return [moved(item, device) for item in value] if isinstance(value, list) else value.double().to(device)

    expected = module(moved(x, "cpu"))
    torch.testing.assert_close(module.cuda()(moved(x, "cuda")), expected, check_device=False)
