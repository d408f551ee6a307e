"""What push and pull copy, and what they refuse."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torchrelay as tr
from tests.sync.support import Mixed, assert_same, fill, network, pulled, uniform, value_of


def test_the_first_caller_fills_the_store_and_later_ones_receive(attach):
    first, second, model = attach(), attach(), Mixed(1)
    assert first.version == 0
    assert first.initialize(Mixed(0)) == second.initialize(model) == 1
    assert_same(model, Mixed(0))
    assert model.head.weight is model.embedding.weight
    assert model.cache.tolist() == [1, 1]


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(nn.DataParallel, id="DataParallel"),
        pytest.param(lambda model: torch.compile(model, backend="eager"), id="compile"),
        pytest.param(checkpoint_wrapper, id="checkpoint"),
        pytest.param(lambda model: model.to(memory_format=torch.channels_last), id="channels_last"),
        pytest.param(lambda model: setattr(model, "conv", nn.DataParallel(model.conv)) or model, id="child"),
        pytest.param(lambda model: model.cuda(), id="cuda", marks=pytest.mark.cuda),
    ],
)
def test_any_wrapping_and_device(store, wrap):
    wrapped, plain = wrap(Mixed(1)), Mixed(2)
    store.initialize(wrap(Mixed(0)))
    assert_same(store, Mixed(0))
    assert store.push(wrapped) == store.pull(plain) == 2
    assert_same(plain, Mixed(1))
    store.push(Mixed(3))
    store.pull(wrapped)
    store.push(wrapped)
    assert_same(store, Mixed(3))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.torchscript
def test_a_scripted_model(store):
    scripted = torch.jit.script(network(1, norm=True))
    store.initialize(network(0, norm=True))
    store.pull(scripted)
    assert_same(scripted, network(0, norm=True))


def test_tensors_are_matched_by_name_not_by_order(store):
    store.initialize(nn.ParameterDict([("a", torch.zeros(2)), ("b", torch.ones(2))]))
    model = nn.ParameterDict([("b", torch.rand(2)), ("a", torch.rand(2))])
    store.pull(model)
    assert (model["a"].tolist(), model["b"].tolist()) == ([0, 0], [1, 1])


def replace_data(model, other):
    model.conv.weight.data = other.conv.weight.data


def replace_layer(model, other):
    model.norm = other.norm


def replace_buffer(model, other):
    model.count = other.count


def transpose_in_place(model, other):
    model.conv.weight.data = model.conv.weight.data.transpose(2, 3)


def assign(model, other):
    model.load_state_dict(other.state_dict(), assign=True)


def share_memory(model, other):
    fill(model.share_memory(), 3)


@pytest.mark.parametrize(
    "change", [replace_data, replace_layer, replace_buffer, transpose_in_place, assign, share_memory]
)
def test_a_model_that_changes_between_calls_is_followed(store, change):
    model = Mixed(0)
    store.initialize(model)
    store.push(model)
    change(model, Mixed(1))
    store.push(model)
    assert_same(store, model)
    store.push(Mixed(2))
    change(model, Mixed(3))
    store.pull(model)
    assert_same(model, Mixed(2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.conv.half(), r"'conv.weight' is float16 \(5, 3, 3, 3\), but bfloat16"),
        (lambda m: setattr(m.conv.bias, "data", m.conv.bias.data[:1]), r"'conv.bias' is bfloat16 \(1,\), but"),
        (lambda m: setattr(m, "count", m.count.view(torch.float64)), "'count' is float64"),
        (lambda m: delattr(m, "mask"), "'mask' is missing"),
        (lambda m: m.add_module("extra", nn.Linear(1, 1)), "'extra.weight' is not in the store"),
        (lambda m: setattr(m, "head", copy.deepcopy(m.head)), "'head.weight' is not tied, but tied to 'embedding"),
        (lambda m: setattr(m.norm.bias, "data", m.norm.weight.data), "'norm.weight' is tied to 'norm.bias', but not"),
        (lambda m: m.conv.to("meta"), "'conv.weight' .* meta"),
        (lambda m: setattr(m, "conv", nn.LazyConv2d(5, 3)), "'conv.weight' .* no shape yet"),
        (lambda m: setattr(m, "mask", m.mask.to_sparse()), "'mask' .* sparse"),
    ],
)
def test_a_model_that_does_not_match_is_refused_by_name(store, change, message):
    model = Mixed(1)
    store.initialize(model)
    store.push(Mixed(0))
    change(model)
    for call in (store.push, store.pull, store.initialize):
        with pytest.raises(tr.TorchrelayError, match=message):
            call(model)
    assert store.version == 2
    assert_same(store, Mixed(0))
    assert torch.equal(model.phase, Mixed(1).phase)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_packed_weights_are_refused_rather_than_skipped(store):
    with pytest.raises(tr.TorchrelayError, match="packed weights"):
        store.initialize(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2))))


def test_pull_copies_unless_it_is_told_that_it_may_skip(store):
    model = uniform(1)
    version = store.initialize(model)
    assert store.pull(fill(model, 5), newer_than=version) == version
    assert value_of(model) == 5
    assert store.pull(model) == version
    assert value_of(model) == 1
    store.push(uniform(2))
    assert store.pull(model, newer_than=version) == version + 1
    assert value_of(model) == 2


def test_a_bool_is_no_number(store):
    model = uniform(1)
    store.initialize(model)
    with pytest.raises(tr.UsageError, match="every is True"):
        tr.LocalSGD(torch.optim.SGD(model.parameters(), lr=0), model, store, every=True)


def test_autograd_notices_a_pull_between_forward_and_backward(store):
    model = network()
    store.initialize(model)
    loss = model(torch.ones(1, 3).double()).sum()
    store.pull(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_first_use_in_inference_mode_does_not_spoil_later_ones(store):
    with torch.inference_mode():
        store.initialize(uniform(1))
        assert pulled(store) == 1
    store.push(uniform(2))
    assert pulled(store) == 2


def test_a_model_without_tensors(store):
    assert (store.initialize(nn.ReLU()), store.push(nn.ReLU()), store.pull(nn.ReLU())) == (1, 2, 2)


def test_a_state_dict_is_a_private_copy_that_keeps_ties(store):
    assert store.state_dict() == {}
    store.load_state_dict(Mixed(0).state_dict())
    saved = store.state_dict()
    assert list(saved) == list(Mixed(0).state_dict())
    assert saved["head.weight"] is saved["embedding.weight"]
    store.push(Mixed(1))
    store.push(Mixed(2))
    assert_same(saved, Mixed(0))


def test_tied_tensors_load_from_equal_copies_only(store):
    store.initialize(Mixed(0))
    untied = {name: tensor.clone() for name, tensor in Mixed(1).state_dict().items()}
    store.load_state_dict(untied)
    untied["head.weight"] += 1
    with pytest.raises(tr.TorchrelayError, match=r"'head\.weight' and 'embedding\.weight' are tied"):
        store.load_state_dict(untied)
    assert_same(store, Mixed(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.pull(uniform()), "holds no weights yet"),
        (lambda store: store.push(uniform()), "holds no weights yet"),
        (lambda store: store.initialize({}), "this is a dict"),
        (lambda store: store.push({}), "this is a dict"),
        (lambda store: store.load_state_dict({"step": 3}), "'step' .* is a int"),
        (lambda store: store.load_state_dict({}), "no tensors"),
        (lambda store: store.lock(timeout=-1), "timeout is -1"),
        (lambda store: store.wait(None), "version is None"),
        (lambda store: store.close() or store.version, "is closed"),
    ],
)
def test_misuse(store, call, message):
    with pytest.raises(tr.TorchrelayError, match=message):
        call(store)
