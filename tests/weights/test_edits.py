"""Leaving out, renaming, casting and metadata."""

import argparse
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torchrelay as tr
from tests.formats.support import (
    assert_refused,
    assert_same,
    command,
    metadata_of,
    network,
    released,
    saved,
    tied_network,
)


@pytest.fixture
def source(tmp_path):
    items = {"vocab": {"a": 0, "é": 1}, "args": argparse.Namespace(sizes=(1, 2), tags={"x"}), "mean": torch.ones(1)}
    return saved({"model": nn.DataParallel(network()).cpu().state_dict(), **items}, tmp_path / "last.pt")


def test_exclude_and_rename(source):
    state = network().state_dict()
    options = {"exclude": ["1.*"], "rename": {"0.*": "2.*", "2.*": "head.*"}}
    expected = {"2.weight": state["0.weight"], "2.bias": state["0.bias"], "head.weight": state["2.weight"]}
    assert_same(released(source, **options), {**expected, "head.bias": state["2.bias"]})
    report = tr.release(source, **options)
    assert report.dropped["1.weight"] == 28 and report.renamed["module.2.bias"] == "head.bias"
    assert "module.0.weight -> 2.weight" in str(report)
    assert set(released(source, exclude="[01].*", rename="*.w*=*_*")) == {"2_eight", "2.bias"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exclude": "module.0.*"}, r"exclude='module.0.\*' matches no tensor"),
        ({"exclude": "2"}, "such as '2.weight' and '2.bias'"),
        ({"exclude": "*"}, "nothing is left"),
        ({"exclude": 3}, "takes text"),
        ({"rename": {"9.*": "x.*"}}, "matches no tensor"),
        ({"rename": {"0.*": "2.*"}}, "'0.weight' and '2.weight' would both be called '2.weight'. Correct rename="),
        ({"rename": {"0.weight": "*"}}, "stars"),
        ({"rename": ["0.weight"]}, "'=' between"),
        ({"rename": {"0.*": "a.*"}, "exclude": "a.*"}, "matches no tensor"),
        ({"dtype": "float16", "keep_dtype": "x*"}, "matches no tensor"),
        ({"keep_dtype": "0.*"}, "Pass dtype="),
        ({"metadata": {"decay_on": "0.weight"}}, "names a tensor"),
        ({"metadata": {"torchrelay.checkpoint": "1"}}, "reserved"),
        ({"metadata": {"epoch": 3}}, "takes text"),
        ({"keep": "typo"}, "no item 'typo'.*'vocab'"),
        ({"keep": "mean"}, "not plain data.*tensor"),
        ({"best": True}, "folder of a Checkpoints"),
        ({"keep_gradients": True}, "for a .t7 release"),
    ],
)
def test_refusals(source, options, cause):
    assert_refused(source, cause, **options)


def test_the_command_repeats_flags_and_advises_them(source):
    flags = [
        "--exclude",
        "1.*",
        "--exclude",
        "*.bias",
        "--rename",
        "0.*=a.*",
        "--metadata",
        "url=a=b",
        "--keep",
        "vocab",
    ]
    output = json.loads(command("release", source, *flags, "--json").stdout)["output"]
    assert sorted(load_file(output)) == ["2.weight", "a.weight"] and metadata_of(output)["url"] == "a=b"
    assert "--exclude 'x*' matches no" in command("release", source, "--exclude", "x*", "--force").stderr


def test_keep_dtype_goes_by_the_old_name_and_holds_for_a_whole_tie(tmp_path):
    state = {**tied_network().state_dict(), "other.weight": torch.randn(2)}
    options = {"dtype": "bfloat16", "keep_dtype": "head.*", "rename": {"head.*": "out.*"}}
    report = tr.release(source := saved(state, tmp_path / "m.pt"), **options)
    assert report.tied == [["embed.weight", "out.weight"]]
    assert_same(
        load_file(report.output),
        {"embed.weight": state["embed.weight"], "other.weight": state["other.weight"].bfloat16()},
    )
    assert tr.release(source, dtype="float64", force=True).tied == [["embed.weight", "head.weight"]]
    assert_same(
        load_file(tr.release(source, exclude=["embed.*", "other.*"], force=True).output),
        {"head.weight": state["head.weight"]},
    )


def test_metadata(source, tmp_path):
    report = tr.release(source, keep=["vocab", "args", "args.sizes"], metadata={"license": "MIT"})
    found = metadata_of(report.output)
    assert json.loads(found["vocab"]) == {"a": 0, "é": 1} and json.loads(found["args"]) == {
        "sizes": [1, 2],
        "tags": ["x"],
    }
    assert (found["args.sizes"], found["license"], list(report.dropped)) == ("[1, 2]", "MIT", ["mean"])
    assert "license" not in metadata_of(tr.release(report.output).output)
    assert (
        tr.inspect(tr.release(report.output, tmp_path / "m.pt", keep_metadata=True).output).metadata["license"] == "MIT"
    )


QUANTISED = [
    {"weight": torch.float8_e4m3fn, "weight_scale_inv": torch.float32},
    {"weight": torch.float8_e4m3fn, "scale_weight": torch.float32},
    {"qweight": torch.int32, "scales": torch.float16},
    {"weight": torch.uint8, "weight.absmax": torch.float32},
    {"_weight_qdata": torch.int8, "_weight_scale": torch.float32},
]


@pytest.mark.parametrize("layer", QUANTISED)
def test_codes_and_scales_are_not_cast(tmp_path, layer):
    state = {f"proj.{name}": torch.ones(2, 2).to(dtype) for name, dtype in layer.items()}
    save_file({**state, "norm.scale": torch.ones(2)}, source := tmp_path / "m.safetensors")
    assert_refused(source, "quantised.*keep_dtype=", dtype="bfloat16")
    assert_same(
        released(source, dtype="bfloat16", keep_dtype="proj.*"), {**state, "norm.scale": torch.ones(2).bfloat16()}
    )
    with pytest.raises(tr.TorchrelayError, match="cannot be averaged"):
        tr.average([source, source])


def test_a_quantization_config_forbids_a_cast(tmp_path):
    (folder := tmp_path / "model").mkdir()
    save_file({"a.codebook": torch.ones(2)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "aqlm"}}')
    assert_refused(folder, "quantization_config", dtype="float16")


def test_a_cast_that_loses_a_tensors_values_is_remarked_on(tmp_path):
    torch.manual_seed(0)
    healthy = {
        "w": torch.randn(300, 300),
        "ones": torch.ones(9),
        "tenth": torch.full((9,), 0.1),
        "zeros": torch.zeros(3),
    }
    healthy["mask"] = torch.tensor([0, -torch.inf])
    for dtype, name, values in (
        ("bfloat16", "router", 7 + torch.rand(64) / 50),
        ("float16", "tiny", torch.tensor(2e-8)),
    ):
        notes = tr.release(saved({**healthy, name: values}, tmp_path / "m.pt"), dtype=dtype, force=True).notes
        assert len(notes) == 2 and f"collapsed the values of '{name}':" in notes[1]
    source = saved({"a.weight": torch.ones(9, 9).bfloat16(), "gate.bias": torch.rand(4)}, tmp_path / "m.pt")
    assert "kept 'gate.bias' in float32" in str(tr.release(source, dtype="bfloat16", force=True))


@pytest.mark.parametrize("native", [False, True])
def test_a_pt_output_keeps_the_layers_versions(tmp_path, native):
    def make(name):
        return nn.ModuleDict({name: nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3))}).eval()

    model, fresh, source = nn.DataParallel(make("old")).cpu(), make("new"), tmp_path / "m"
    tr.save(source, model=model) if native else torch.save(model.state_dict(), source)
    state = torch.load(tr.release(source, tmp_path / "out.pt", rename={"old.*": "new.*"}).output, weights_only=True)
    assert [state._metadata[name] for name in ("new.0", "new.1")] == [
        fresh.state_dict()._metadata[name] for name in ("new.0", "new.1")
    ]
    fresh.load_state_dict(state)
    assert torch.equal(fresh.new(torch.ones(2, 3)), model.module.old(torch.ones(2, 3)))


@pytest.mark.slow
def test_large_tensors_through_both_threads(tmp_path):
    state = {f"{index}.weight": torch.randn(301 + index, 1001) for index in range(5)}
    source = saved(state, tmp_path / "m.pt")
    assert_same(released(source), state)
    assert_same(released(source, dtype="float16"), {name: tensor.half() for name, tensor in state.items()})
    for name in ("0.weight", "1.weight"):
        saved({**state, name: state[name] * 1e9}, source)
        assert f"'{name}' would overflow float16" in (error := command("release", source, "--dtype", "float16").stderr)
        assert "--dtype bfloat16" in error
