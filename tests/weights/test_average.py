"""`average`, against the mean that PyTorch takes in float64."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import torchrelay as tr
from tests.formats.support import assert_refused, assert_same, command, network, released, saved, with_aliases
from tests.support.corpus import CORPUS, needs_corpus
from torchrelay import torch7


def state(seed):
    torch.manual_seed(seed)
    tied = torch.randn(700, 301) * 10 ** (seed % 3 * 3)
    floats = {f"{dtype}.w": torch.randn(5, 3).to(dtype).T for dtype in (torch.float16, torch.bfloat16, torch.float64)}
    others = {"z": torch.randn(2, dtype=torch.complex64), "scalar": torch.randn(()), "empty": torch.ones(0, 2)}
    return {
        "a.weight": tied,
        "b.weight": tied,
        "t.weight": torch.randn(500, 401).T,
        "count": torch.tensor(seed),
        **floats,
        **others,
    }


def mean(states, dtype=None):
    def of(name, last):
        if not (last.is_floating_point() or last.is_complex()):
            return last
        total = sum(each[name].to(torch.complex128 if last.is_complex() else torch.float64) for each in states)
        return (total / len(states)).to(dtype if dtype and last.is_floating_point() else last.dtype)

    return {name: of(name, last) for name, last in states[-1].items()}


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_any_mix_of_sources(tmp_path, dtype):
    states = [state(seed) for seed in range(3)]
    sources = [
        saved({"model": {f"module.{name}": t for name, t in states[0].items()}, "epoch": 1}, tmp_path / "a.pt"),
        tr.release(saved(states[1], tmp_path / "b.pt")).output,
        saved(states[2], tmp_path / "c.pt", _use_new_zipfile_serialization=False),
    ]
    report = tr.average(sources, dtype=dtype)
    assert_same(with_aliases(report.output), mean(states, dtype))
    assert (report.output.name, report.tied, report.sources) == (
        "c_average.safetensors",
        [["a.weight", "b.weight"]],
        sources,
    )


def test_masks_and_mixed_types(tmp_path):
    mask = torch.tensor([torch.finfo(torch.float64).min, -torch.inf, 0], dtype=torch.float64)
    states = [
        {"a.mask": mask, "a.w": torch.tensor([value]).to(t)} for value, t in ((1, torch.half), (2**-12, torch.bfloat16))
    ]
    report = tr.average([saved(each, tmp_path / f"{index}.pt") for index, each in enumerate(states)])
    assert_same(load_file(report.output), {"a.mask": mask, "a.w": torch.tensor([(1 + 2**-12) / 2])})


def test_the_last_of_a_run(tmp_path):
    run, states = tr.Checkpoints(tmp_path / "run", keep=9), [network(step).state_dict() for step in (9, 10, 11)]
    for step in (8, 9, 10, 11):
        run.save(step, model=network(step))
        (folder := tmp_path / "trainer" / f"checkpoint-{step}").mkdir(parents=True)
        save_file(network(step).state_dict(), folder / "model.safetensors")
    for name in ("run", "trainer"):
        assert command("average", tmp_path / name, "--last", 3).exit_code == 0
        assert_same(load_file(tmp_path / f"{name}_average.safetensors"), mean(states))
    refused = command("average", tmp_path / "run", "--last", 5)
    assert refused.exit_code == 1 and "holds 4 checkpoints" in refused.stderr
    for wrong in ([], ["--last", 0], [tmp_path / "trainer", "--last", 2]):
        assert command("average", tmp_path / "run", *wrong).exit_code == 2


def test_release_takes_the_best_of_a_run(tmp_path):
    run = tr.Checkpoints(tmp_path / "run", best=("loss", "min"))
    for step, loss in enumerate([0.5, 0.2, 0.4]):
        run.save(step, model=network(step), loss=loss)
    assert command("release", tmp_path / "run", "--best").exit_code == 0
    assert_same(load_file(tmp_path / "run_release.safetensors"), network(1).state_dict())


def trainer_run(run, scores, best):
    """A Trainer's folder that was moved here from another system. The last checkpoint was never finished."""
    history = []
    for step, score in enumerate([*scores, None], 1):
        (folder := run / f"checkpoint-{step}").mkdir(parents=True)
        save_file(network(step).state_dict(), folder / "model.safetensors")
        history += [{"step": step, "loss": 1 / step}, {"step": step, "eval_f1": score, "eval_loss": 9 / step}]
        if score is not None:
            record = {"best_metric": scores[best - 1], "best_model_checkpoint": f"D:\\old\\checkpoint-{best}"}
            (folder / "trainer_state.json").write_text(json.dumps(record | {"log_history": history}))
    return run


@pytest.mark.filterwarnings("ignore:Passing over the checkpoint of step 5")
def test_a_trainers_run(tmp_path):
    run = trainer_run(tmp_path / "run", [0.7, 0.9, 0.1, 0.5], best=2)
    with pytest.warns(tr.TorchrelayWarning, match="checkpoint-5 has no trainer_state.json"):
        assert tr.inspect(run).source == run / "checkpoint-4"
    assert tr.diff(run, run / "checkpoint-4").ok
    assert_same(released(run), network(4).state_dict())
    save_file(network(9).state_dict(), run / "model.safetensors")
    assert_same(released(run), network(9).state_dict())
    assert_same(released(run, best=True), network(2).state_dict())
    assert command("average", run, "--best", 3).exit_code == 0
    assert_same(load_file(tmp_path / "run_average.safetensors"), mean([network(n).state_dict() for n in (1, 2, 4)]))
    lowest = trainer_run(tmp_path / "lowest", [0.7, 0.9, 0.1, 0.5], best=3)
    assert [path.name for path in tr.average(lowest, best=2).sources] == ["checkpoint-3", "checkpoint-4"]
    assert command("average", run, lowest, "-o", tmp_path / "each.pt", "--best").exit_code == 0
    assert_same(torch.load(tmp_path / "each.pt"), mean([network(n).state_dict() for n in (2, 3)]))
    assert "holds 4 checkpoints" in command("average", run, "--best", 5).stderr
    assert command("average", run, "--best", 2, "--last", 2).exit_code == 2
    (run / "checkpoint-2").rename(tmp_path / "gone")
    assert_refused(run, "'checkpoint-2', which is missing", best=True)
    (run / "checkpoint-4" / "trainer_state.json").write_text("{}")
    assert_refused(run, "does not record which checkpoint is the best", best=True)


def test_weights_and_the_best_of_a_run(tmp_path):
    run = tr.Checkpoints(tmp_path / "run", best=("loss", "min"), keep=9)
    for step, loss in enumerate([0.3, 0.2, 0.4]):
        run.save(step, model=network(step), loss=loss)
    assert command("average", tmp_path / "run", "--best", 2, "--weight", 1, "--weight", 3).exit_code == 0
    expected = mean([network(step).state_dict() for step in (0, 1, 1, 1)])
    torch.testing.assert_close(load_file(tmp_path / "run_average.safetensors"), expected)
    masks = [saved({"a.mask": torch.tensor([-torch.inf, x])}, tmp_path / f"{x}.pt") for x in (1, 2)]
    assert load_file(tr.average(masks, weight=[5, 0]).output)["a.mask"].tolist() == [-torch.inf, 1]
    for wrong in ([1], [1, -1], [0, 0], [1, float("nan")], ["1", "2"], 3):
        with pytest.raises(tr.UsageError, match="weight="):
            tr.average(masks, weight=wrong)


def test_sources_that_do_not_match(tmp_path):
    first, whole = saved(network().state_dict(), tmp_path / "a.pt"), network(1).state_dict()
    for change, cause in (
        ({"extra.weight": torch.ones(1)}, "b.pt has 'extra.weight', which .*a.pt lacks"),
        ({"2.bias": torch.ones(4)}, r"'2.bias' is float32\[3\] in .*a.pt, but float32\[4\]"),
        ({"2.bias": torch.ones(3).long()}, "'2.bias' is float32"),
    ):
        sources = [first, saved(whole | change, tmp_path / "b.pt")]
        with pytest.raises(tr.MismatchError, match=cause):
            tr.average(sources)
        assert tr.average(sources, tmp_path / "out.pt", exclude=list(change), force=True).tensors >= 8
    with pytest.raises(tr.TorchrelayError, match="never replaces its source"):
        tr.average(sources, first, force=True)


def test_damage_in_any_source_is_found(tmp_path):
    values = torch.tensor([1.5, 2.5])
    good, bad = (saved({"a.weight": values}, tmp_path / name) for name in ("good.pt", "bad.pt"))
    bad.write_bytes(bad.read_bytes().replace(values.numpy().tobytes(), bytes(8)))
    for sources in ([good, bad], [bad, good]):
        with pytest.raises(tr.DamagedFileError):
            tr.average(sources)


def test_torch7_files_give_a_torch7_file(tmp_path):
    def write(seed):
        flat = np.random.default_rng(seed).random(20).view(torch7.Storage)
        views = {"weight": np.ndarray((3, 4), float, flat, 8).T, "bias": np.ndarray(4, float, flat, 104)}
        layers = [torch7.Object("nn.Linear", dict(views)) for _ in range(2)]
        torch7.save(
            tmp_path / f"{seed}.t7", {"net": torch7.Object("nn.Sequential", {"modules": layers}), "epoch": seed}
        )
        return views

    views = [write(seed) for seed in range(3)]
    found = torch7.load(tr.average([tmp_path / f"{seed}.t7" for seed in range(3)]).output)
    first, second = found["net"].modules
    assert found["epoch"] == 2 and np.shares_memory(first.weight, second.weight)
    for name in ("weight", "bias"):
        np.testing.assert_array_equal(first[name], (sum(each[name] for each in views) / 3).astype(np.float32))


@needs_corpus
@pytest.mark.slow
def test_opennmt_checkpoints(tmp_path):
    source = CORPUS / "torch7" / "opennmt" / "checkpoint.t7"
    weights, checkpoint = with_aliases(tr.release(source, tmp_path / "a.safetensors").output), torch7.load(source)
    storages = {id(torch7_storage): torch7_storage for torch7_storage in _float_storages(checkpoint["models"])}
    for storage in storages.values():
        storage *= 3
    torch7.save(tmp_path / "tripled.t7", checkpoint)
    output = tr.average([source, tmp_path / "tripled.t7"], tmp_path / "mean.t7").output
    assert {"models", "dicts", "options"} <= torch7.load(output).keys()
    torch.testing.assert_close(
        with_aliases(tr.release(output, tmp_path / "b.safetensors").output), {n: 2 * t for n, t in weights.items()}
    )


def test_a_torch7_release_accounts_for_every_tensor(tmp_path):
    fields = {"weight": np.full((3, 4), 1e30), "gradWeight": np.ones((3, 4)), "bias": np.ones(3)}
    layers = [torch7.Object("nn.Linear", fields), torch7.Object("my.Scale", {"scale": np.ones(2)})]
    nets = {
        "net": torch7.Object("nn.Sequential", {"modules": layers}),
        "head": torch7.Object("nn.Linear", dict(fields)),
    }
    torch7.save(tmp_path / "m.t7", torch7.Object("Trainer", nets | {"sampling": np.arange(50, dtype="int32")}))
    report = tr.release(tmp_path / "m.t7", tmp_path / "m.safetensors")
    assert report.dropped["(gradients and scratch)"] == 96 and report.dropped["sampling"] == 200
    assert "net.1.scale" in {*report.dropped, *load_file(report.output)}
    torch7.save(tmp_path / "m.t7", torch7.Object("nn.Linear", fields | {"weight": np.full((3, 4), 1e300)}))
    assert_refused(tmp_path / "m.t7", "would overflow float32.*float64")


def _float_storages(root):
    from torchrelay.formats.t7 import values as lua

    storages = (lua.storage_of(value) for value in lua.walk(root))
    return [storage for storage in storages if storage is not None and storage.dtype.kind == "f"]
