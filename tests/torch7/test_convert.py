"""`convert`."""

import ast
import json
import logging
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from tests.torch7.helpers import (
    OWN,
    RECORDED,
    assert_matches_recording,
    convolution,
    graph,
    layer,
    linear,
    longs,
    preactivation_block,
    random,
    saved,
    sequential,
    tied_autoencoder,
    unpooling,
)
from torchrelay import FormatError, TorchrelayError, torch7
from torchrelay.cli import main
from torchrelay.torch7 import _converters, _export


def rebuilt(folder):
    return runpy.run_path(str(folder / "model.py"))["load"]()


@pytest.mark.parametrize("recording", RECORDED)
@pytest.mark.slow
def test_the_written_source_matches_torch7(recording, tmp_path):
    torch7.convert(recording.with_suffix(".t7"), tmp_path / "model")
    assert_matches_recording(rebuilt(tmp_path / "model"), recording)


@pytest.mark.slow
def test_the_folder_needs_no_torchrelay(tmp_path):
    sizes = {"inputSize": 4, "hiddenSize": 2, "numLayers": 1}
    recurrent = layer("cudnn.RNNReLU", mode="CUDNN_RNN_RELU", weight=random(16), **sizes)
    source = saved(tmp_path, graph((tied_autoencoder(), [0]), (preactivation_block(), [1]), (recurrent, [2])))
    result = CliRunner().invoke(
        main, ["convert", str(source), "-o", f"{tmp_path}/v1.0/", "--input-shape", "3x4", "--json"]
    )
    assert json.loads(result.stdout)["max_error"] == 0
    code = """
import sys
sys.modules["torchrelay"] = None
import model, torch
print(model.load()(torch.ones(3, 4)).tolist())
"""
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "v1.0", capture_output=True, text=True)
    assert printed.stdout.strip() == str(torch7.load_module(source)(torch.ones(3, 4)).tolist()), printed.stderr


def test_strings_stay_strings(tmp_path):
    text = '\'""")\nraise SystemExit  # \\ \u202e\x1b'
    torch7.convert(saved(tmp_path, sequential(layer("SelectTable", index=text)), "a\nraise.t7"), tmp_path / "model")
    source = (tmp_path / "model" / "model.py").read_text()
    assert source.isascii() and text in [getattr(node, "value", None) for node in ast.walk(ast.parse(source))]
    assert rebuilt(tmp_path / "model")({text: 5}) == 5
    with pytest.raises(TorchrelayError, match="its constant_scalar is not a number"):
        torch7.convert(saved(tmp_path, layer("MulConstant", constant_scalar=text)), tmp_path / "other")


def test_deep_nesting_is_written_in_parts(tmp_path):
    value = linear(2, 2)
    for _ in range(70):
        value = sequential(value)
    assert torch7.convert(saved(tmp_path, value), tmp_path / "model", input_shape=(1, 2)).max_error == 0


@pytest.mark.slow
def test_onnx_takes_any_batch(tmp_path):
    import onnxruntime

    image = sequential(unpooling(), layer("RReLU", lower=0.1, upper=0.3), layer("View", size=longs(32)), linear(32, 4))
    words = sequential(layer("LookupTable", weight=random(9, 4), maxNorm=1), preactivation_block(), tied_autoencoder())
    source = saved(tmp_path, layer("ParallelTable", image, words))
    report = torch7.convert(source, tmp_path / "model.onnx", input_shape=[(1, 2, 6, 5), (1,)])
    assert report.dynamic_batch and "dynamic" in str(report)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = [random(7, 2, 6, 5), np.arange(1, 8, dtype=np.float32)]
    found = session.run(["output_0", "output_1"], {"input_0": inputs[0], "input_1": inputs[1]})
    expected = torch7.load_module(source)(list(map(torch.from_numpy, inputs)))
    torch.testing.assert_close(list(map(torch.from_numpy, found)), expected, rtol=1e-4, atol=1e-4)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


def test_a_result_that_differs_is_not_kept(tmp_path, monkeypatch):
    source = saved(tmp_path, layer("LeakyReLU", negval=0.25))
    torch7.convert(source, tmp_path / "model")
    honest = _export.python_source
    monkeypatch.setattr(_export, "python_source", lambda module: honest(module).replace("0.25", "0.5"))
    with pytest.raises(TorchrelayError, match="does not rebuild"):
        torch7.convert(source, tmp_path / "model", force=True)
    assert rebuilt(tmp_path / "model").negative_slope == 0.25


def test_a_users_own_class_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(_converters._REGISTERED, "my.Layer", lambda lua: type("Mine", (torch.nn.Identity,), {})())
    with pytest.raises(TorchrelayError, match="class Mine"):
        torch7.convert(saved(tmp_path, layer("my.Layer")), tmp_path / "model")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("-o model.onnx", 2, "--input-shape"),
        ("-o model.onnx --input-shape 1,0", 2, "positive sizes"),
        ("-o model --input-shape 1,3,8,8", 1, "does not take input of shape 1x3x8x8"),
        ("-o model.safetensors", 2, "use release"),
        ("-o .", 1, "already exists"),
        ("-o . --force", 1, "'model.t7', which would be lost"),
    ],
)
def test_mistakes_change_nothing(line, status, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = saved(tmp_path, convolution("nn.SpatialConvolution", 2, 2))
    result = CliRunner().invoke(main, ["convert", "model.t7", *line.split()])
    assert result.exit_code == status and message in result.stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.slow
def test_lstms_export_to_onnx_with_a_dynamic_batch(tmp_path):
    import onnx
    import onnxruntime

    name = "gpu_seqbrnn_indices"  # time comes first, and the batch second
    x = np.load(OWN / f"{name}.npz")["input"]
    levels = logging.root.manager.disable, logging.getLogger("torch.onnx").level
    assert torch7.convert(OWN / f"{name}.t7", tmp_path / "m.onnx", input_shape=x.shape).dynamic_batch
    assert levels == (logging.root.manager.disable, logging.getLogger("torch.onnx").level)
    assert "LSTM" in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": x.repeat(3, 1)})
    np.testing.assert_allclose(found, np.load(OWN / f"{name}.npz")["output"].repeat(3, 1), atol=1e-5)


@pytest.mark.slow
def test_nesting_converts_or_is_refused_briefly(tmp_path):
    def nested(depth):
        value = linear(2, 2)
        for _ in range(depth):
            value = sequential(value)
        return saved(tmp_path, value)

    assert torch7.convert(nested(600), tmp_path / "deep").elements == 6
    for depth, shape, cause in [(600, (1, 2), "deeper than PyTorch can follow"), (3000, None, "more than 1000")]:
        with pytest.raises(FormatError, match=cause) as caught:
            torch7.convert(nested(depth), tmp_path / "deeper", input_shape=shape)
        assert len(str(caught.value)) < 1000 and not (tmp_path / "deeper").exists()


def test_the_written_loader_refuses_other_weights(tmp_path):
    for name, size in ("small", 2), ("large", 3):
        torch7.convert(saved(tmp_path, linear(1, size)), tmp_path / name)
    with pytest.raises(RuntimeError, match="size mismatch"):
        runpy.run_path(str(tmp_path / "large" / "model.py"))["load"](tmp_path / "small" / "model.safetensors")
