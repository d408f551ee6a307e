"""Whole networks: sharing, in-place layers, graphs, errors, and the rest of torchrelay."""

import copy
import pickle
import runpy
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchrelay as tr
from tests.torch7.helpers import (
    OWN,
    batch_norm,
    convolution,
    graph,
    layer,
    linear,
    longs,
    module_of,
    preactivation_block,
    random,
    saved,
    sequential,
    tied_autoencoder,
    unpooling,
)
from torchrelay import TorchrelayError, torch7
from torchrelay.torch7 import _converters

X = torch.from_numpy(random(5, 4))


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(_converters, "_REGISTERED", {})


def test_ordinary_layers_are_stock_and_loading_draws_no_random_numbers(tmp_path):
    value = sequential(
        convolution("cudnn.SpatialConvolution", 2, 4),
        batch_norm("SpatialBatchNormalization", 4),
        layer("ReLU", inplace=True),
        layer("SpatialMaxPooling", kW=3, kH=3, dW=2, dH=2, ceil_mode=True),
        layer("Dropout", p=0.5, v2=True),
        linear(4, 2),
        layer("LogSoftMax"),
    )
    state = torch.get_rng_state()
    kinds = [nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.Dropout, nn.Linear, nn.LogSoftmax]
    assert [type(each) for each in module_of(tmp_path, value).modules()] == kinds
    assert torch.equal(torch.get_rng_state(), state)


def test_shared_layers_and_weights_are_shared(tmp_path):
    first = linear(4, 4)
    module = module_of(tmp_path, sequential(first, linear(4, 4, weight=first.weight[:]), first))
    assert module[0] is module[2] and module[1].weight is module[0].weight and module[1].bias is not module[0].bias


@pytest.mark.slow
@pytest.mark.parametrize("clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_transposed_weight_is_trained_with_its_source(clone, tmp_path):
    module = clone(module_of(tmp_path, tied_autoencoder())).double()
    weight, first, second = (torch.tensor(random(*shape)).double().requires_grad_() for shape in [(3, 4), (3,), (4,)])
    optimizer = torch.optim.Adam([*module.parameters(), weight, first, second], lr=0.1)
    for _ in range(3):
        found, expected = module(X.double()), F.linear(F.linear(X.double(), weight, first).tanh(), weight.T, second)
        torch.testing.assert_close(found, expected)
        (found.square().sum() + expected.square().sum()).backward()
        optimizer.step()


def test_weights_that_overlap_in_part_stay_tied(tmp_path):
    whole = random(6, 4)
    value = layer("ConcatTable", layer("Linear", weight=whole[:4]), layer("Linear", weight=whole[2:]))
    module = module_of(tmp_path, value)
    (parameter,) = module.parameters()
    parameter.data *= 2
    torch.testing.assert_close(module(X), [2 * X @ torch.tensor(part).T for part in (whole[:4], whole[2:])])


def test_an_in_place_layer_is_seen_by_its_siblings_and_not_by_the_caller(tmp_path):
    module, x = module_of(tmp_path, preactivation_block()), X.clone().requires_grad_()
    first, second = module[0][0], module[0][2][1]
    expected = F.linear(x, first.weight, first.bias) + x.relu() + F.linear(x.relu(), second.weight, second.bias)
    found, inputs = module(x), [x, *module.parameters()]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))
    assert torch.equal(x, X)


@pytest.mark.parametrize(("between", "seen"), [(layer("Contiguous"), True), (layer("Dropout", p=0.5, v2=True), False)])
def test_an_in_place_layer_in_a_graph_reaches_through_views_only(between, seen, tmp_path):
    steps = (layer("Tanh"), [0]), (between, [1]), (layer("ReLU", inplace=True), [2]), (layer("CSubTable"), [1, 3])
    y = module_of(tmp_path, graph(*steps))(X.clone().requires_grad_())
    y.sum().backward()
    torch.testing.assert_close(y, torch.zeros_like(X) if seen else X.tanh().clamp(max=0))


def test_an_in_place_layer_that_is_used_twice_spares_the_input(tmp_path):
    relu, x = layer("ReLU", inplace=True), X.clone()
    module = module_of(tmp_path, sequential(relu, linear(4, 4), layer("ConcatTable", layer("Identity"), relu)))
    first, second = module(x)
    assert torch.equal(first, second) and torch.equal(x, X)


@pytest.mark.slow
def test_a_long_graph_needs_no_recursion(tmp_path):
    length = 2 * sys.getrecursionlimit()
    value = graph(*((layer("AddConstant", constant_scalar=1, inplace=True), [index]) for index in range(length)))
    released = tr.release(saved(tmp_path, value)).output
    assert torch7.load_module(released)(torch.zeros(1)).item() == length


def test_a_tensor_is_not_taken_for_a_table(tmp_path):
    for value in (layer("CAddTable"), layer("ParallelTable", layer("Tanh")), layer("MapTable", layer("Tanh"))):
        with pytest.raises(TypeError, match="list of tensors"):
            module_of(tmp_path, value)(X)


def test_all_faults_are_listed_with_their_paths(tmp_path):
    ring = sequential(layer("Tanh"))
    ring.modules.append(ring)
    faulty = layer("my.Box", layer("my.Inner")), layer("Narrow", dimension="1"), linear(2, 2, bias=random(3)), ring
    with pytest.raises(TorchrelayError) as caught:
        module_of(tmp_path, {"net": sequential(layer("Tanh"), *faulty)})
    assert str(caught.value).splitlines()[1:-1] == [
        "  'my.Box' at 'net.modules.2': no converter;",
        "  'my.Inner' at 'net.modules.2.modules.1': no converter;",
        "  'nn.Narrow' at 'net.modules.3': it has no field 'index';",
        "  'nn.Linear' at 'net.modules.4': its bias has the size [3] where [2] is needed;",
        "  'nn.Sequential' at 'net.modules.5': it contains itself.",
    ]


def test_keys(tmp_path):
    path = saved(
        tmp_path, {"nets": [sequential(linear(2, 3), linear(3, 5)), linear(4, 4)], "loss": layer("MSECriterion")}
    )
    assert torch7.load_module(path, "nets.1.modules.2").out_features == 5
    for key, problem in [(None, "several networks"), ("nets.0", "no network at 'nets.0'")]:
        with pytest.raises(TorchrelayError, match=f"{problem}.*'nets.1' and 'nets.2'"):
            torch7.load_module(path, key)
    with pytest.raises(TorchrelayError, match=r"no network.*torch7\.load"):
        module_of(tmp_path, {"data": random(3)})


def test_one_function_adds_a_layer(registry, tmp_path):
    class Residual(nn.Module):
        def __init__(self, body, weight, offset):
            super().__init__()
            self.body, self.weight, self.offset = body, weight, offset

        def forward(self, x):
            return x + self.body(x) * self.weight + self.offset

    @torch7.register("my.Residual")
    def residual(lua):
        return Residual(*lua.children(), lua.parameter("weight"), lua.offset + lua.get("absent", 1))

    torch7.register("my.Opaque")(lambda lua: nn.Identity())
    scale = layer("CMul", weight=random(4))
    value = layer("my.Residual", layer("Tanh"), weight=scale.weight, offset=2)
    module = module_of(tmp_path, sequential(value, scale, layer("my.Opaque", layer("my.Unused"))))
    assert module[0].weight is module[1].weight
    torch.testing.assert_close(module(X), (X + X.tanh() * module[1].weight + 3) * module[1].weight)


def mixture():
    """The kinds of layer that hold state or reach into each other."""
    words = layer("LookupTable", weight=random(9, 4), maxNorm=1.5)
    norm = layer("WeightNorm", layer("Linear", bias=random(4)), v=random(4, 4), g=random(4), weightSize=[4, 4])
    vectors = graph((batch_norm("BatchNormalization", 4), [0]), (tied_autoencoder(), [1]), (norm, [2]))
    return layer("ParallelTable", sequential(words, preactivation_block(), vectors), unpooling())


@pytest.mark.filterwarnings("error:The replicas wrote")
@pytest.mark.slow
def test_it_trains_on_replicas_and_resumes(tmp_path):
    module, inputs = (
        module_of(tmp_path, mixture()).double().train(),
        [torch.arange(1, 8), torch.randn(7, 2, 6, 5).double()],
    )
    alone = copy.deepcopy(module)
    tr.parallelize(module, 2)
    for each in (module, alone):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            sum(y.square().mean() for y in each(inputs)).backward()
            optimizer.step()
    torch.testing.assert_close(module.state_dict(), alone.state_dict())
    tr.save(tmp_path / "run.safetensors", model=module)
    tr.unparallelize(module)
    resumed = torch7.load_module(tmp_path / "model.t7").double()
    tr.load(tmp_path / "run.safetensors", model=resumed)
    torch.testing.assert_close(resumed.eval()(inputs), copy.deepcopy(alone).eval()(inputs))


@pytest.mark.parametrize("first", [layer("View", size=longs(4)), layer("Squeeze")], ids=["View", "Squeeze"])
@pytest.mark.slow
def test_a_shard_of_one_row_stays_a_batch(first, tmp_path):
    module, x = module_of(tmp_path, sequential(first, linear(4, 2))), X[:3, None]
    expected = module(x)
    assert module(x[:1]).shape == (2,)
    torch.testing.assert_close(tr.parallelize(module, 2)(x), expected)


@pytest.mark.slow
def test_the_example_learns_and_releases(root, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(root / "examples")
    before, after = runpy.run_path(str(root / "examples" / "finetune_torch7.py"))["finetune"](tmp_path)
    assert before < 0.5 < 0.9 < after
    assert not tr.diff(tmp_path / "digits.t7", tmp_path / "digits.safetensors").ok


def test_a_key_may_follow_lua_or_pytorch(tmp_path):
    inner = layer("DataParallelTable", sequential(linear(2, 3), linear(3, 5)))
    inner.preamble = [1]
    path = saved(tmp_path, {"net": sequential(layer("Tanh"), inner), "other": linear(1, 1)})
    for key in ("net.modules.2.modules.1.modules.2", "net.1.1"):
        assert torch7.load_module(path, key).out_features == 5
        tr.release(path, tmp_path / "part.safetensors", select=key, force=True)
        tr.load(tmp_path / "part.safetensors", model=nn.Linear(3, 5))


@pytest.mark.parametrize(
    "key", [b"caf\xe9", 0.1, True, torch7.Key([1]), "x" * 5000], ids=lambda key: type(key).__name__
)
@pytest.mark.slow
def test_a_network_is_found_under_any_key_and_at_any_depth(key, tmp_path):
    value = linear(2, 3)
    for _ in range(600):
        value = {"a": value}
    assert module_of(tmp_path, {key: value}).out_features == 3


def test_keys_that_print_alike_are_told_apart(tmp_path):
    path = saved(tmp_path, {"1": linear(2, 3), 1: linear(2, 4)})
    assert [torch7.load_module(path, key).out_features for key in ("1", "1#2")] == [3, 4]


def test_tables_that_are_parted_and_joined_many_times_load(tmp_path):
    halves = [layer("NarrowTable", offset=offset, length=1) for offset in (1, 2)]
    rounds = [each for _ in range(60) for each in (layer("ConcatTable", *halves), layer("FlattenTable"))]
    module = module_of(tmp_path, sequential(layer("ReLU", inplace=True), layer("SplitTable", dimension=1), *rounds))
    torch.testing.assert_close(module(X[:2]), list(X[:2].relu()))


@pytest.mark.slow
def test_heavy_sharing_loads_and_its_names_are_refused(tmp_path):
    value = preactivation_block()
    for _ in range(40):
        value = sequential(value, sequential(value))
    module, path = module_of(tmp_path, value), tmp_path / "model.t7"
    while len(module) == 2 and isinstance(module[1], nn.Sequential):
        module = module[0]
    torch.testing.assert_close(
        module(X.clone()), torch7.load_module(saved(tmp_path, preactivation_block(), "one.t7"))(X)
    )
    assert len(tr.inspect(path).layers) < 200
    for refused in (lambda: tr.release(path, tmp_path / "w.safetensors"), lambda: torch7.convert(path, tmp_path / "m")):
        with pytest.raises(TorchrelayError, match="more than 2,000,000 places"):
            refused()


def test_a_registered_class_is_described_as_the_file_has_it(registry):
    @torch7.register("nn.FastLSTM")
    def only_its_step(lua):
        (step,) = lua.children()
        return step

    assert not any(isinstance(each, nn.LSTM) for each in torch7.load_module(OWN / "bisequencer_fastlstm.t7").modules())


def test_another_packages_class_of_the_same_name_is_unknown(tmp_path):
    with pytest.raises(tr.FormatError, match=r"(?s)'nn.LanguageModel' at 'the top level': no converter.*register"):
        module_of(tmp_path, layer("LanguageModel", core=linear(2, 2)))


def test_what_the_first_release_pickled_still_loads():
    stored = pickle.loads((OWN / "first_release.pickle").read_bytes())
    for module, x, y in stored["modules"]:
        torch.testing.assert_close(module(x), y)
    value = stored["value"]
    assert isinstance(value["net"], torch7.Object) and (value["net"].weight == random(2, 2)).all()
    assert value["size"].tolist() == [2, 3] and value["words"]["n"].value == 3
    assert isinstance(stored["report"], torch7.ConvertReport) and len(stored["classes"]) > 60


def test_a_users_class_may_have_the_name_of_one_of_ours(registry, tmp_path):
    torch7.register("nn.Constant")(lambda lua: nn.Threshold(0, lua.value))
    assert module_of(tmp_path, layer("Constant", value=3)).value == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.torchscript
def test_a_plain_network_with_batch_norm_can_be_scripted(tmp_path):
    module = module_of(tmp_path, sequential(linear(4, 3), batch_norm("BatchNormalization", 3)))
    torch.testing.assert_close(torch.jit.script(module)(X), module(X))
