"""Torch7 files in `release`, `inspect`, `diff` and `load`."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import torchrelay as tr
from tests.support.corpus import needs_corpus
from tests.torch7.helpers import (
    CUDNN_LAYERS,
    OWN,
    RECORDED,
    TORCH7,
    assert_matches_recording,
    layer,
    linear,
    on_gpu,
    random,
    saved,
    sequential,
    tied_autoencoder,
)
from torchrelay import TorchrelayError, torch7
from torchrelay.formats.source import open_source
from torchrelay.formats.t7 import values as lua
from torchrelay.weights import lua_nn


def released(folder, value):
    return torch7.load(tr.release(saved(folder, value)).output)


@pytest.mark.parametrize("recording", RECORDED)
@pytest.mark.slow
def test_a_release_computes_the_same_on_a_cpu(recording, tmp_path):
    source, output = recording.with_suffix(".t7"), tmp_path / "release.t7"
    tr.release(source, output)
    assert not any(word in output.read_bytes() for word in (b"Cuda", b"cudnn", b"CUDNN", b"DataParallel", b"Double"))
    assert_matches_recording(torch7.load_module(output), recording)
    assert torch7.load_module(output).state_dict().keys() == torch7.load_module(source).state_dict().keys()


@pytest.mark.parametrize("recording", RECORDED)
@pytest.mark.slow
def test_released_weights_are_the_modules(recording, tmp_path):
    source = recording.with_suffix(".t7")
    module = torch7.load_module(source)
    if state := {name: tensor.clone() for name, tensor in module.state_dict().items()}:
        tr.release(source, tmp_path / "weights.safetensors", untie=True)
        torch.testing.assert_close(load_file(tmp_path / "weights.safetensors"), state, rtol=0, atol=0)
        for tensor in module.state_dict().values():
            tensor.zero_()
        tr.load(source, model=module)
        torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)


@needs_corpus
@pytest.mark.slow
def test_opennmt_release_has_the_real_tools_structure(tmp_path):
    folder = TORCH7 / "opennmt"
    tr.release(folder / "checkpoint.t7", tmp_path / "ours.t7")
    assert (tmp_path / "ours.t7").stat().st_size <= (folder / "checkpoint_release.t7").stat().st_size
    pending = [(torch7.load(tmp_path / "ours.t7"), torch7.load(folder / "checkpoint_release.t7"))]
    partners = {}
    while pending:
        ours, theirs = pending.pop()
        assert type(ours) is type(theirs)
        if not isinstance(ours, np.ndarray | list | dict | torch7.Object):
            assert ours == theirs
        elif id(ours) in partners:
            assert partners[id(ours)] is theirs
        elif isinstance(ours, np.ndarray):
            partners[id(ours)] = theirs
            np.testing.assert_array_equal(ours, theirs, strict=True)
            pending += [(ours.base, theirs.base)] * (lua.is_tensor(ours) and ours.size > 0)
        else:
            partners[id(ours)] = theirs
            assert getattr(ours, "class_name", None) == getattr(theirs, "class_name", None)
            first, second = (dict(lua.entries(each)) for each in (ours, theirs))
            plain = [key for key in first if isinstance(key, str | int)]
            assert len(first) == len(second)
            pending += [(first[key], second[key]) for key in plain]
    assert len(partners) > 2000


@pytest.mark.parametrize("name", CUDNN_LAYERS)
def test_cudnn_layers_become_nn_layers_that_compute_the_same(name, tmp_path):
    original, shapes = CUDNN_LAYERS[name]
    source = saved(tmp_path, sequential(original))
    value = torch7.load(tr.release(source).output)
    if tr.inspect(source).candidates:
        assert tr.diff(source, tmp_path / "model_release.t7").ok
    for each in lua.walk(value):
        if isinstance(each, torch7.Object):
            assert each.class_name.startswith("nn.")
            each.fields.pop("standsFor", None)  # run the very layers that Torch7 will
    before, after = torch7.load_module(source), torch7.load_module(saved(tmp_path, value, "plain.t7"))
    for shape in shapes:
        x = torch.from_numpy(random(*shape))
        torch.testing.assert_close(after(x), before(x))


def test_cudnn_softmax_after_a_linear_layer_is_nns_own(tmp_path):
    value = released(tmp_path, sequential(linear(2, 3), layer("cudnn.SoftMax"), layer("cudnn.ReLU")))
    assert [each.class_name for each in value.modules] == ["nn.Linear", "nn.SoftMax", "nn.ReLU"]
    assert (value.modules[2].threshold, value.modules[2].val) == (0, 0)


def test_layers_with_no_equivalent_are_all_named(tmp_path):
    source = saved(tmp_path, {"net": sequential(layer("cudnn.BLSTM"), linear(2, 2), layer("cudnn.Novel"))})
    with pytest.raises(TorchrelayError, match=r"(?s)BLSTM' at 'net.modules.1'.*Novel' at 'net.modules.3'"):
        tr.release(source)
    assert list(tmp_path.iterdir()) == [source]


def test_wrappers_give_way_wherever_they_are(tmp_path):
    def wrapped(name, inside):
        wrapper = layer(name, inside, linear(9, 9), gpuAssignments=[1, 2])
        wrapper.preamble = [1, 2]
        return wrapper

    inner = wrapped("nn.DataParallelTableTrans", linear(2, 3))
    value = released(tmp_path, {"net": wrapped("my.Subclass", sequential(inner)), "again": [inner]})
    assert value["net"].class_name == "nn.Sequential" and value["again"][0] is value["net"].modules[0]
    assert value["again"][0].weight.shape == (3, 2)


def test_every_field_leaves_the_gpu_and_indices_keep_working(tmp_path):
    weight, indices = on_gpu(random(4, 3, dtype=np.float16)), on_gpu(np.array([2**40 + 1]))
    table = layer("LookupTable", weight=weight, _input=on_gpu(random(2)), _count=on_gpu(random(2)))
    unknown = layer("my.Layer", view=weight.T, rows=indices, hook=torch7.Function(b"\x1bLJ", {}), kept=random(2))
    copy = layer("Copy", intype="torch.FloatTensor", outtype="torch.CudaHalfTensor", _type="torch.CudaTensor")
    words = torch7.Object("Dict", {"idxToLabel": ["torch.CudaTensor"], "output": [1, 2]})
    value = released(tmp_path, {"net": sequential(table, unknown, copy), "mean": on_gpu(random(3)), "words": words})
    table, unknown, copy = value["net"].modules
    assert not any(each.cuda for each in map(lua.storage_of, lua.walk(value)) if each is not None)
    assert (
        table.weight.dtype == np.float32 and (table.weight == weight).all() and unknown.view.base is table.weight.base
    )
    assert (table._input.dtype, table._count.dtype, unknown.rows.tolist()) == (np.int64, np.int32, [2**40 + 1])
    assert "hook" not in unknown and unknown.output.size == 0 and unknown.kept.size == 2
    assert copy.outtype == copy._type == "torch.FloatTensor"
    assert value["words"].fields == words.fields


def test_vocabulary_sampling_is_undone(tmp_path):
    sampled = linear(2, 3, fullWeight=random(9, 2), fullBias=random(9), rowIndices=np.array([1, 4, 5]))
    value = released(tmp_path, {"models": {"generator": layer("onmt.Generator", sampled)}, "info": {"epoch": 2}})
    (found,) = value["models"]["generator"].modules
    assert list(value) == ["models"] and not {"fullWeight", "fullBias", "rowIndices"} & set(found)
    np.testing.assert_array_equal(found.weight, random(9, 2))
    assert torch7.load_module(tmp_path / "model.t7")(torch.ones(2)).shape == (9,)


def test_the_weights_of_unknown_classes_are_released(tmp_path):
    norm = layer("my.Norm", gain=random(2), gradGain=random(2), cache=random(9), inner=linear(2, 2))
    tr.release(saved(tmp_path, {"model": sequential(norm), "epoch": 1}), tmp_path / "weights.safetensors")
    assert sorted(load_file(tmp_path / "weights.safetensors")) == ["0.gain", "0.inner.bias", "0.inner.weight"]


def test_scratch_is_not_taken_for_weights(tmp_path):
    with pytest.raises(TorchrelayError, match="no weights"):
        tr.release(saved(tmp_path, layer("Tanh")), tmp_path / "weights.safetensors")


def test_several_networks_are_released_together_or_by_their_lua_position(tmp_path):
    source = saved(tmp_path, {"nets": [linear(2, 3), linear(4, 5)]})
    tr.release(source, tmp_path / "all.safetensors")
    assert sorted(load_file(tmp_path / "all.safetensors")) == ["1.bias", "1.weight", "2.bias", "2.weight"]
    tr.release(source, tmp_path / "one.safetensors", select="nets.2")
    assert load_file(tmp_path / "one.safetensors")["weight"].shape == (5, 4)
    module = torch.nn.Linear(4, 5)
    tr.load(source, select="nets.2", model=module)
    assert torch.equal(module.weight, torch7.load_module(source, "nets.2").weight)


def test_inspect_lists_the_layers_as_plain_text(tmp_path):
    report = tr.inspect(saved(tmp_path, sequential(linear(2, 3), layer("my.\x1b[2JLayer"))))
    assert report.layers == ["nn.Sequential", "  (0) nn.Linear  weight [3, 2], bias [3]", r"  (1) my.\x1b[2JLayer"]


def test_a_pytorch_file_called_t7_is_released_as_one(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "model.t7")
    assert tr.release(tmp_path / "model.t7").output.name == "model_release.safetensors"


def test_a_copy_that_copied_nothing_still_lets_an_in_place_layer_through(tmp_path):
    copy = layer("Copy", updateOutput=torch7.Function(b"\x1bLJ", {}))
    source = saved(tmp_path, layer("ConcatTable", sequential(copy, layer("ReLU", inplace=True)), layer("Identity")))
    x = torch.from_numpy(random(3, 4))
    for path in (source, tr.release(source).output):
        torch.testing.assert_close(torch7.load_module(path)(x), [x.relu(), x.relu()])


def test_a_forward_pass_in_a_field_is_not_dropped_in_silence(tmp_path):
    forward = torch7.Function(b"\x1bLJ", {"helper": torch7.Function(b"\x1bLJ", {})})
    source = saved(tmp_path, sequential(linear(2, 2), layer("Identity", updateOutput=forward)))
    with pytest.raises(tr.FormatError, match=r"'modules\.2': a Lua function"):
        torch7.load_module(source)
    kept = torch7.load(tr.release(source).output).modules[1].updateOutput
    assert isinstance(kept.upvalues["helper"], torch7.Function)


def test_no_tensor_of_an_unknown_class_goes_unreported(tmp_path):
    hidden = {"scale": random(2), "banks": [random(5), linear(1, 6)], "gain": random(7), "gradGain": random(7, seed=1)}
    source = saved(tmp_path, {"net": sequential(linear(2, 2, addBuffer=random(8)), layer("my.Layer", **hidden))})
    report = tr.release(source, tmp_path / "weights.safetensors")
    lost = {"net.1.scale", "net.1.banks.1", "net.1.banks.2.weight", "net.1.banks.2.bias"}
    assert {name for name in report.dropped if name.startswith("net.")} == lost
    assert "'my.Layer' stay" in str(tr.release(source))


@pytest.mark.slow
@pytest.mark.parametrize("recording", RECORDED)
def test_known_classes_have_no_tensors_that_may_be_weights(recording):
    with open_source(recording.with_suffix(".t7")) as contents:
        assert lua_nn.left_out(contents) == {}


def test_a_double_beyond_float32_is_refused(tmp_path):
    source = saved(tmp_path, layer("CMul", weight=np.array([1e300, 1])))
    with pytest.raises(tr.FormatError, match="too large for float32"):
        torch7.load_module(source)
    with pytest.raises(tr.TorchrelayError, match=r"would overflow float32.*float64"):
        tr.release(source, tmp_path / "out.t7")
    assert list(tmp_path.iterdir()) == [source]


def test_a_release_can_be_double(tmp_path):
    source = saved(tmp_path, sequential(layer("CMul", weight=np.array([1e300, 0.1])), linear(2, 2)))
    scale, rest = torch7.load(tr.release(source, dtype="float64").output).modules
    assert scale.weight.tolist() == [1e300, 0.1]
    assert (rest.weight.dtype, rest.output.dtype, rest._type) == (np.float64, np.float64, "torch.DoubleTensor")


def test_kept_gradients_are_zeros_that_are_shared_as_the_weights_are(tmp_path):
    source = saved(tmp_path, tied_autoencoder())
    first, _, second = torch7.load(tr.release(source, keep_gradients=True).output).modules
    assert not first.gradWeight.any() and first.gradBias.shape == first.bias.shape
    first.gradWeight[:] = first.weight
    np.testing.assert_array_equal(second.gradWeight, second.weight)


def test_several_values_are_released_and_selected(tmp_path):
    source = saved(tmp_path, torch7.Several([{"lr": 0.1}, {"network": linear(2, 3)}]))
    options, state = value = torch7.load(tr.release(source).output)
    assert type(value) is torch7.Several and options == {"lr": 0.1} and state["network"].gradWeight.size == 0
    assert torch7.load_module(source, "2.network").out_features == 3


def test_what_torch7_needs_of_scratch(tmp_path):
    reverse = layer("SeqReverseSequence", dim=1, outputIndices=on_gpu(random(2)), gradIndices=on_gpu(random(2)))
    rows = layer("TemporalRowConvolution", weight=random(3, 1, 2), finput=random(5))
    reverse, rows = released(tmp_path, sequential(reverse, rows)).modules
    assert not {"outputIndices", "gradIndices"} & set(reverse) and (rows.output.size, rows.finput.size) == (3, 5)


def test_a_recurrent_layer_goes_back_to_its_first_step_without_clones(tmp_path):
    report = tr.release(OWN / "sequencer_gru.t7", tmp_path / "out.t7")
    gru = torch7.load(tmp_path / "out.t7").module
    assert (gru.step, gru.outputs, gru.sharedClones) == (1, {}, [gru.recurrentModule])
    assert report.output_size < report.source_size / 2 and report.dropped
