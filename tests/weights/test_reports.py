"""`inspect` and `diff`."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

import torchrelay as tr
from tests.formats.support import adam_state, command, network, saved, tied_network


@pytest.fixture
def source(tmp_path):
    model = torch.nn.DataParallel(tied_network()).cpu()  # Where there is one GPU, the wrapper moves it there.
    tree = {"model": model.state_dict(), "optimizer": adam_state(model), "epoch": 12, "loss": torch.tensor(0.5)}
    return saved({**tree, "cache": torch.zeros(1000, dtype=torch.int8)[:10]}, tmp_path / "last.pt")


def test_inspect(source):
    report = tr.inspect(source)
    assert (report.format, report.size, report.check, report.ok) == ("PyTorch zip", source.stat().st_size, None, True)
    sizes = {part.name: part.size for part in report.parts}
    unused = "(storage that no tensor uses)"
    assert sizes == {unused: 990, "optimizer": 292, "model": 144, "cache": 10, "loss": 4, "epoch": 0}
    assert list(sizes.values()) == sorted(sizes.values(), reverse=True)
    assert (report.candidates, report.wrappers) == ({"model": 2}, ["module."])
    assert report.tied == [["model.module.embed.weight", "model.module.head.weight"]]
    assert (report.devices, report.dtypes) == ({"cpu": 6}, {"float32": 5, "int8": 1})
    assert report.scalars == {"epoch": 12, "loss": 0.5}
    assert "torch.FloatStorage" in report.classes
    assert any(line.split()[:4] == ["model", "144", "B", "10.0%"] for line in str(report).splitlines())


def test_check(tmp_path):
    marked = torch.tensor([1.5, 2.5])
    tree = {"mask": torch.tensor([-math.inf, 0]), "marked": marked}
    assert command("inspect", saved(tree, tmp_path / "m.pt"), "--check").exit_code == 0
    source = saved({**tree, "optimizer": [torch.tensor([math.nan] * 3).bfloat16()]}, tmp_path / "m.pt")
    source.write_bytes(source.read_bytes().replace(marked.numpy().tobytes(), bytes(8)))
    check = tr.inspect(source, check=True).check
    assert (check.tensors, check.verified, list(check.damaged)) == (3, 2, ["marked"])
    assert (check.nan, check.infinite) == ({"optimizer.0": 3}, {"mask": 1})
    assert command("inspect", source, "--check").exit_code == 1


def test_diff_puts_the_worst_first(tmp_path):
    base = torch.zeros(600, 500)
    a = {"same": base, "small": base, "large": base, "shape": torch.ones(2), "mine": torch.ones(1)}
    b = {"same": base, "small": base + 1e-3, "large": base.clone(), "shape": torch.ones(2, 1), "yours": torch.ones(1)}
    b["large"][599, 499] = 4
    a = saved({f"module.{name}": value for name, value in a.items()}, tmp_path / "a.pt")
    b = saved({name: value.t().contiguous().t() for name, value in b.items()}, tmp_path / "b.pt")
    report = tr.diff(a, b)
    found = [(each.name, each.differing, each.max_absolute) for each in report.differences]
    assert found == [("shape", 2, math.inf), ("large", 1, 4), ("small", 300_000, pytest.approx(1e-3))]
    assert (report.ok, report.compared, report.only_in_a, report.only_in_b) == (False, 4, ["mine"], ["yours"])
    assert [each.name for each in tr.diff(a, b, atol=0.01).differences] == ["shape", "large"]
    assert "float32[2] against float32[2, 1]" in str(report)
    result = command("diff", a, b, "--json")
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (1, False)


@pytest.mark.parametrize("tolerances", [{"rtol": 0, "atol": 0}, {"rtol": 0.1, "atol": 0}, {"rtol": 0.01, "atol": 0.5}])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_diff_agrees_with_isclose(tmp_path, dtype, tolerances):
    values = torch.tensor([0, -0.0, 0.25, 1, 1.0625, -1, 100, 105, math.inf, -math.inf, math.nan]).to(dtype)
    x, y = (each.contiguous() for each in torch.meshgrid(values, values, indexing="ij"))
    report = tr.diff(saved({"w": x}, tmp_path / "a.pt"), saved({"w": y}, tmp_path / "b.pt"), **tolerances)
    assert report.differences[0].differing == (~torch.isclose(x, y, equal_nan=True, **tolerances)).sum()


def test_diff_of_types_and_large_integers(tmp_path):
    def ok(x, y, **options):
        return tr.diff(saved({"w": x}, tmp_path / "a.pt"), saved({"w": y}, tmp_path / "b.pt"), **options).ok

    assert not ok(torch.tensor([2**60]), torch.tensor([2**60 + 1]))
    assert not ok(torch.ones(3), torch.ones(3).half())
    assert ok(torch.ones(3), torch.ones(3).half(), rtol=1e-3)


def test_diff_selects_where_it_can(tmp_path):
    live, ema = network(0).state_dict(), network(1).state_dict()
    source = saved({"live": live, "ema": {f"model.{name}": t for name, t in ema.items()}}, tmp_path / "m.pt")
    save_file(ema, bare := tmp_path / "bare.safetensors")
    assert tr.diff(source, bare, select="ema", strip_prefix="model").ok
    assert not tr.diff(bare, source, select="live").ok
    assert tr.diff(source, source, select="live", select_b="ema.model").differences
    with pytest.raises(tr.TorchrelayError, match="no weights at 'typo'"):
        tr.diff(bare, bare, select="typo")


def test_diff_checks_both_checksums(tmp_path):
    good = saved({"w": torch.tensor([1.5, 2.5])}, tmp_path / "good.pt")
    (bad := tmp_path / "bad.pt").write_bytes(good.read_bytes().replace(b"\0\0\x20\x40", b"\1\0\x20\x40"))
    for pair in ((good, bad), (bad, good)):
        with pytest.raises(tr.TorchrelayError, match="checksum mismatch"):
            tr.diff(*pair, atol=1)


@pytest.mark.parametrize("option", ["select", "strip_prefix"])
def test_diff_with_a_release_whose_child_has_the_removed_name(tmp_path, option):
    def source(seed):
        state = {f"model.{name}": t for name, t in network(seed).state_dict().items()} | {"head.bias": torch.ones(2)}
        tree = {"model": state} if option == "select" else {f"model.{name}": t for name, t in state.items()}
        return saved(tree, tmp_path / f"{seed}.pt")

    options = {option: "model"}
    output = tr.release(source(0), **options).output
    assert tr.diff(source(0), output, **options).ok
    assert tr.diff(output, source(0), **options).ok
    changed = [each.name for each in tr.diff(source(1), output, **options).differences]
    assert sorted(changed) == ["model.0.bias", "model.0.weight", "model.2.bias", "model.2.weight"]


def test_inspect_lists_tensors(source):
    assert tr.inspect(source).tensors == []
    listed = json.loads(command("inspect", source, "--tensors", "--json").stdout)["tensors"]
    assert listed[1] == {"name": "model.module.head.weight", "dtype": "float32", "shape": [9, 4]} and len(listed) == 7
    assert ["cache", "int8", "[10]"] in map(str.split, command("inspect", source, "--tensors").stdout.splitlines())


def test_no_checksum_is_claimed_for_an_empty_tensor(tmp_path):
    save_file({"a.weight": torch.ones(2), "a.output": torch.ones(0)}, tmp_path / "m.safetensors")
    assert tr.inspect(tmp_path / "m.safetensors", check=True).check.verified == 0


def test_reports_shorten_a_very_long_name(tmp_path):
    name, tied = "x" * 100_000, torch.tensor([[math.nan]])
    a = saved({name: {f"module.{name}": tied, f"module.{name}2": tied}, f"{name}3": 3}, tmp_path / "a.pt")
    b = saved({name: torch.ones(2, 2), f"{name}4": tied}, tmp_path / "b.pt")
    reports = [
        tr.inspect(a, check=True, tensors=True),
        tr.diff(a, b),
        tr.release(b, rename={"*4": "*5"}),
        tr.release(a),
    ]
    assert max(len(str(report)) for report in reports) < 5000
