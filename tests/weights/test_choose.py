"""Which tensors are the weights, and what they are called."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torchrelay as tr
from tests.formats.support import adam_state, assert_refused, assert_same, metadata_of, network, released, saved


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


class OwnParallel(nn.DataParallel):
    pass


class Loose(nn.Module):
    """Its parameters have no telling names."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(3))


@pytest.mark.parametrize(
    "beside",
    [
        {"optimizer": adam_state(network()), "epoch": 3},
        {"optimizer": torch.optim.SGD(network().parameters(), 0.1)},
        {"moments": {"0.weight": {"exp_avg": torch.ones(7, 5), "exp_avg_sq": torch.ones(7, 5)}}},
        {"optimizer": {"state.0.weight.exp_avg": torch.ones(7, 5), "param_groups.0.weight.lr": 0.1}},
        {"loss": torch.tensor(0.1), "rng": {"cpu": torch.get_rng_state(), "cuda": [torch.get_rng_state()]}},
        {"class_means": torch.randn(10, 4), "epoch": 1},
        adam_state(network()),
        {"merges": {(str(index), "b"): index for index in range(5000)}},
        {"loss_ema": [torch.randn(100)]},
        {"history": {"loss": torch.randn(100)}},
        {"callbacks": {"best_k_models": {"epoch=1.ckpt": torch.tensor(0.3)}}},
        {"pytorch-lightning_version": "2.0", "hyper_parameters": {"backbone": network(1)}},
    ],
)
def test_training_state_is_no_candidate(tmp_path, beside):
    state = network().state_dict()
    source = saved({**beside, "net": state}, tmp_path / "m.pt")
    assert_same(released(source), state)
    assert set(tr.release(source).dropped) == set(beside)


def test_a_model_may_use_an_optimizers_words(tmp_path):
    model = network()
    model.register_buffer("exp_avg", torch.ones(3))
    assert_same(released(saved(model.state_dict(), tmp_path / "m.pt")), model.state_dict())


def test_one_model_saved_twice_is_one_candidate(tmp_path):
    model = network()
    source = saved({"model": model, "state_dict": model.state_dict()}, tmp_path / "m.pt")
    assert_same(released(source), model.state_dict())
    assert_same(released(source, select="state_dict"), model.state_dict())


def test_an_average_with_plain_names_still_competes(tmp_path):
    source = saved({"model": Loose().state_dict(), "ema": {"w": torch.randn(3)}}, tmp_path / "m.pt")
    assert_refused(source, "several sets of weights: 'model' and 'ema'")


def test_select(tmp_path):
    a, b, c = (network(seed).state_dict() for seed in range(3))
    source = saved({"nets": {"g": a, "g.2": b}, "runs": [{"decay": 0.9, "shadow": c}]}, tmp_path / "m.pt")
    assert_refused(source, "'nets.g', 'nets.g.2' and 'runs.0.shadow'.*select=")
    assert_refused(source, "no weights at 'net'.*'nets.g'", select="net")
    assert_refused(source, "no weights at 'nets.g.9'", select="nets.g.9")
    assert_same(released(source, select="nets.g"), a)
    assert_same(released(source, select="nets.g.2"), b)
    assert_same(released(source, select="runs.0"), c)
    assert metadata_of(tmp_path / "released.safetensors")["torchrelay.select"] == "runs.0.shadow"
    assert_same(released(source, select="nets.g.1"), network()[1].state_dict())
    assert_same(released(source, select="nets"), {**prefixed("g.", a), **prefixed("g.2.", b)})


def test_select_the_top_level(tmp_path):
    a, b = network(0).state_dict(), network(1).state_dict()
    assert_same(released(saved({"x": a, "y": b}, tmp_path / "m.pt"), select="."), prefixed("x.", a) | prefixed("y.", b))
    source = saved({**a, "ema": b}, tmp_path / "m.pt")
    assert_refused(source, r"'\.' and 'ema'")
    assert_same(released(source, select="."), a)


@pytest.mark.parametrize("prefix", ["module.", "module.module.", "_orig_mod.module.", "module._fsdp_wrapped_module."])
def test_wrappers(tmp_path, prefix):
    state = network().state_dict()
    source = saved(prefixed(prefix, state), tmp_path / "m.pt")
    assert_same(released(source), state)
    assert_same(released(source, keep_names=True), prefixed(prefix, state))
    assert tr.inspect(source).wrappers == list(dict.fromkeys(f"{part}." for part in prefix.split(".")[:-1]))


def test_strip_prefix(tmp_path):
    state = network().state_dict()
    source = saved({**prefixed("model.", state), "models.w": torch.ones(1)}, tmp_path / "m.pt")
    for prefix in ("model", "model."):
        assert_same(released(source, strip_prefix=prefix), {**state, "models.w": torch.ones(1)})
    assert_refused(source, "No name .* starts with 'mod.'", strip_prefix="mod")
    assert_refused(saved({"a.w": torch.ones(1), "w": torch.ones(1)}, source), "both be called 'w'", strip_prefix="a")


def test_colliding_names(tmp_path):
    source = saved({"a.weight": torch.ones(2), "_orig_mod.a.weight": torch.zeros(2)}, tmp_path / "m.pt")
    assert_refused(source, "both be called 'a.weight'.*keep_names=True")
    assert tr.inspect(source).candidates == {".": 2}


@pytest.mark.parametrize("whole", [False, True])
def test_averaged_model(tmp_path, whole):
    average = AveragedModel(nn.DataParallel(network()))
    source = saved({"swa": average if whole else average.state_dict()}, tmp_path / "m.pt")
    assert_same(released(source), network().state_dict())
    assert_same(released(source, keep_names=True), average.state_dict())
    assert list(tr.release(source).dropped) == ["swa.n_averaged"]


def test_classes_settle_which_module_is_a_wrapper(tmp_path):
    shared = network()
    inner = nn.ModuleDict({"module": nn.ModuleDict({"a": shared, "b": shared, "none": None})})
    inner.module.register_buffer("scratch", torch.ones(2), persistent=False)
    source = saved(OwnParallel(inner), tmp_path / "m.pt")
    for output in ("first.safetensors", "second.pt"):  # a release of a release keeps the real child too
        source = tr.release(source, tmp_path / output).output
        assert_same(released(source), inner.state_dict())


def test_extra_state_is_reported(tmp_path):
    state = network().state_dict()
    source = saved({**state, "0._extra_state": {"scale.weight": torch.ones(2, 2)}, "epoch": 1}, tmp_path / "m.pt")
    assert_same(released(source), state)
    assert list(tr.release(source).dropped) == ["0._extra_state", "epoch"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.eye(3).to_sparse_csr(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.eye(3), 0.1, 0, torch.qint32), "quantised"),
        (lambda: (torch.quantize_per_tensor(torch.eye(3), 0.1, 0, torch.qint8), torch.ones(3)), "quantised"),
        (lambda: torch.empty(3, device="meta"), "meta"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: nn.LazyLinear(3).weight, "lazy"),
        (lambda: np.array(["text"]), "numpy.ndarray"),
    ],
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_unread_tensors_are_named(tmp_path, make, kind, is_zip):
    state, path = network().state_dict(), tmp_path / "m.pt"
    source = saved({"odd.weight": make(), **state}, path, _use_new_zipfile_serialization=is_zip)
    assert_refused(source, f"'odd.weight' is a {kind}")
    assert kind in tr.inspect(source).unread["odd.weight"]
    assert_same(
        released(saved({"cache": [make()], "model": state}, path, _use_new_zipfile_serialization=is_zip)), state
    )


def test_no_weights(tmp_path):
    path = tmp_path / "m.pt"
    assert_refused(saved(adam_state(network()), path), "optimizer state only")
    assert_refused(saved({"optimizer": adam_state(network()), "loss": torch.tensor(1.0)}, path), "optimizer state only")
    assert_refused(saved({"epoch": 3}, path), "no tensors")
    assert_refused(saved(torch.ones(3), path), "one tensor with no name")
    assert tr.inspect(path).parts[0].size == 12


def test_a_state_dict_saved_as_data_competes_with_the_modules(tmp_path):
    path, model, average = tmp_path / "state.safetensors", network(0), network(1).state_dict()
    data = {"same": model.state_dict(), "cache": {"features": torch.ones(3, 2)}, "rng": tr.RandomState()}
    tr.save(path, model=model, **data)
    assert_same(released(path), model.state_dict())
    tr.save(path, model=model, ema={"shadow": {f"module.{name}": t for name, t in average.items()}}, **data)
    assert_refused(path, "several sets of weights: 'model' and 'ema.shadow'")
    assert_same(released(path, select="ema"), average)


def test_weights_that_were_never_gathered_are_remarked_on(tmp_path):
    state = network().state_dict()
    assert not tr.release(saved(state, tmp_path / "whole.pt")).notes
    state |= {name: torch.empty(0) for name, _ in network().named_parameters()}
    assert "6 tensors are empty" in str(tr.release(saved(state, tmp_path / "hollow.pt")))


@pytest.mark.parametrize("options", [{"select": 0}, {"select": ["a", "b"]}, {"strip_prefix": ("model.",)}])
def test_keys_and_prefixes_are_text(tmp_path, options):
    assert_refused(saved([network().state_dict()], tmp_path / "m.pt"), "as text", **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.GRUCell, nn.Embedding])
def test_a_pickled_model_does_not_lose_its_quantised_layers(tmp_path, layer):
    from torch.ao import quantization

    config = (
        quantization.float_qparams_weight_only_qconfig
        if layer is nn.Embedding
        else quantization.default_dynamic_qconfig
    )
    model = quantization.quantize_dynamic(nn.Sequential(layer(4, 4), nn.LayerNorm(4)), {layer: config})
    assert_refused(saved(model, tmp_path / "m.pt"), "quantised")


@pytest.mark.parametrize("wrap", [torch.fx.symbolic_trace, lambda module: torch.compile(module, backend="eager")])
@pytest.mark.slow
def test_pickled_models_that_are_traced_or_compiled(tmp_path, wrap):
    model = network()
    assert_same(released(saved(wrap(model), tmp_path / "m.pt")), model.state_dict())
    assert_same(released(saved(nn.Sequential(wrap(model)), tmp_path / "m.pt")), prefixed("0.", model.state_dict()))


def test_a_moving_average_inside_the_state_dict(tmp_path):
    live, rest = prefixed("net.", network(0).state_dict()), {"vae.weight": torch.ones(2)}
    average = {name: tensor + 1 for name, tensor in live.items() if "running" not in name and "num" not in name}
    inline = {f"model_ema.{name.replace('.', '')}": tensor for name, tensor in average.items()}
    state = prefixed("model.", live) | inline | {"model_ema.decay": torch.tensor(0.9)} | rest
    source = saved({"state_dict": state, "step": 5}, tmp_path / "ldm.ckpt")
    assert_refused(source, "'state_dict' and 'state_dict.model_ema'")
    assert list(tr.inspect(source).candidates) == ["state_dict", "state_dict.model_ema"]
    assert_same(released(source, select="state_dict.model_ema"), prefixed("model.", live | average) | rest)
    assert_same(released(source, select="state_dict.model_ema.model"), live | average)
    assert_same(released(source, exclude="model_ema.*"), prefixed("model.", live) | rest)
    dropped = tr.release(source, select="state_dict.model_ema").dropped
    assert dropped.keys() == {"step", "state_dict.model_ema.decay", *prefixed("state_dict.model.", average)}
    assert "moving average is among" in str(tr.release(source, select="state_dict", force=True))

    saved(live | {f"ema_{name.replace('.', '_')}": tensor for name, tensor in average.items()}, source)
    assert_refused(source, r"'\.' and 'ema'")
    assert_same(released(source, select="ema"), live | average)


@pytest.mark.parametrize("native", [False, True])
def test_a_moving_average_kept_as_a_list(tmp_path, native):
    model, average, source = network(0), network(1), tmp_path / "m"
    for each in (model, average):
        each.append(nn.Linear(7, 3, bias=False))[3].weight = each[2].weight
    ema = {"decay": 0.9, "shadow_params": [parameter.detach() for parameter in average.parameters()]}
    tr.save(source, model=model, ema=ema) if native else saved({"model": model.state_dict(), "ema": ema}, source)
    assert_refused(source, "'model' and 'ema'")
    assert_same(released(source, select="ema"), average.state_dict())
    assert_same(released(source, select="model"), model.state_dict())
    tr.load(source, net=model)  # which takes the live weights, as it would without the list


def test_a_list_that_pairs_in_two_ways_is_refused(tmp_path):
    state = {"frozen.weight": torch.ones(2, 2), "head.weight": torch.ones(2, 2)}
    source = saved({"model": state, "ema": {"shadow_params": [torch.zeros(2, 2)]}}, tmp_path / "m.pt")
    assert_refused(source, "moving average kept as a list", select="ema")


def test_small_layouts(tmp_path):
    state, path, points = network().state_dict(), tmp_path / "m.pt", [torch.randn(5, 3), torch.randn(5)]
    assert_same(released(saved({"steps": torch.tensor(3), **prefixed("module.", state)}, path)), state)
    saved({"model": state, "prompt": points[0], "loss": torch.tensor(0.1)}, path)
    assert_same(released(path, select="."), {**prefixed("model.", state), "prompt": points[0]})
    assert list(tr.release(path, select=".").dropped) == ["loss"]
    assert_same(released(saved((3, *points, adam_state(network())), path)), {"1": points[0], "2": points[1]})
    assert_refused(saved({name: torch.empty(0) for name in state}, path), "holds no values")
    assert not tr.inspect(path, check=True).ok
    assert_refused(saved({"0._flat_param": torch.ones(9)}, path), "FSDP's flat buffers")


def test_weights_that_are_not_yet_the_model(tmp_path):
    from torch.nn.utils import prune

    model, path = network(), tmp_path / "m"
    optimizer = torch.optim.SGD([{"params": model.parameters(), "train_mode": True}])
    tr.save(path, model=model, optimizer=optimizer)
    assert "schedule-free" in str(tr.release(path))
    optimizer.param_groups[0]["train_mode"] = False
    prune.l1_unstructured(model[0], "weight", 0.5)
    [note] = tr.release(saved({"model": model.state_dict(), "opt": optimizer.state_dict()}, path), force=True).notes
    assert "pruning of '0.weight_orig'" in note


def test_what_a_pickled_module_holds_outside_its_state_dict_is_reported(tmp_path):
    model = network()
    model[0].register_buffer("cache", torch.ones(50), persistent=False)
    model[2].tables = [torch.ones(2)]
    model[2].compiled = {"part": ("fx", saved(network(), tmp_path / "inner.pt").read_bytes())}
    report = tr.release(saved({"net": model}, tmp_path / "m.pt"))
    assert report.dropped == {"net.0.cache": 200, "net.2.tables.0": 8}
    assert "Linear' pickles part of itself" in report.notes[0]
