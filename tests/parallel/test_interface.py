"""The module stays the user's, and what is ambiguous is refused by name."""

import copy
import inspect
import io
import multiprocessing
import pickle
import random
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations

import torchrelay as tr
from tests.parallel.models import Lambda, mlp, normed, observer, quiet, refused, state, step
from torchrelay._torch import private
from torchrelay.parallel.workers import arena
from torchrelay.parallel.workers.pool import pool

needs_sharing = pytest.mark.skipif(not private.CAN_SWAP_MEMORY, reason="this torch cannot move a storage")


def shard_sizes():
    return Lambda(lambda self, x: torch.full((len(x),), len(x)), net=mlp())


def test_the_same_object_comes_back():
    model = normed()
    keys, signature, text = list(model.state_dict()), inspect.signature(model.forward), repr(model)
    assert tr.parallelize(model, 2) is model
    step(model, torch.randn(5, 4))
    assert type(model) is nn.Sequential
    assert (list(model.state_dict()), inspect.signature(model.forward), repr(model)) == (keys, signature, text)


def test_rows_are_shared_out_and_local_undoes_it():
    model, x = tr.parallelize(shard_sizes(), ["cpu"] * 3, check=False), torch.zeros(7)
    assert model(x).tolist() == [3, 3, 3, 2, 2, 2, 2]
    with tr.local(nn.Sequential(model)):
        assert model(x).tolist() == [7] * 7
    assert tr.parallelize(model, 2, check=False)(x).tolist() == [4, 4, 4, 4, 3, 3, 3]
    assert tr.unparallelize(model)(x).tolist() == [7] * 7
    assert vars(model).keys() == vars(shard_sizes()).keys()


@pytest.mark.parametrize("devices", [1, "auto", ["cpu"]])
def test_one_replica_adds_no_process(devices, monkeypatch):
    monkeypatch.setattr(pool, "team", None)
    model = tr.parallelize(Lambda(lambda self, x: (x.sum(), x)), devices, combine=("sum", None))
    assert model(torch.ones(3)) == (3, None)


def test_modules_share_their_workers():
    first, second = (
        tr.parallelize(Lambda(lambda self, x: x * 0 + psutil.Process().pid), n, check=False) for n in (2, 3)
    )
    assert set(first(torch.zeros(2)).tolist()) < set(second(torch.zeros(3)).tolist())


@needs_sharing
def test_parameters_move_to_shared_memory_and_buffers_do_not():
    model = tr.parallelize(normed(), 2)
    for _ in range(2):
        step(model, torch.randn(5, 4))
    assert all(arena.locate(parameter.untyped_storage()) for parameter in model.parameters())
    assert not any(arena.locate(buffer.untyped_storage()) for buffer in model.buffers())
    assert all(parameter.untyped_storage().nbytes() == parameter.nbytes for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_forked_child_changes_only_its_own_weights():
    model, x = tr.parallelize(nn.Linear(4, 1, bias=False), 2), torch.ones(4, 4)
    for _ in range(2):
        step(model, x)
    before = model.weight.detach().clone()

    def child():
        torch.set_num_threads(1)
        assert torch.equal(model.weight, before)
        nn.init.ones_(model.weight)
        assert all(model(x).eq(4).all() for _ in range(3))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert torch.equal(model.weight, before) and tr.verify(model, x).ok


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_the_weights_of_the_fork():
    model, context = tr.parallelize(nn.Linear(4, 1), 2), multiprocessing.get_context("fork")
    model(torch.ones(4, 4))
    before, changed = model.weight.tolist(), context.Event()
    process = context.Process(target=lambda: sys.exit(not changed.wait(60) or model.weight.tolist() != before))
    process.start()
    nn.init.zeros_(model.weight), changed.set(), process.join(120)
    assert process.exitcode == 0


@needs_sharing
def test_weights_mapped_from_a_file_are_shared_too(tmp_path):
    model, x = mlp(), torch.randn(5, 4)
    save_file(model.state_dict(), tmp_path / "weights")
    expected = step(model, x)
    model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    tr.parallelize(model, 2)
    for _ in range(2):
        torch.testing.assert_close(step(model, x), expected)
    assert all(arena.locate(parameter.untyped_storage()) for parameter in model.parameters())


def test_weights_that_numpy_owns_stay_its():
    array = np.ones((3, 4))
    model = tr.parallelize(nn.Linear(4, 3, bias=False), 2)
    model.weight.data = torch.from_numpy(array)
    for value in (1, 2, 3):
        array.fill(value)
        assert model(torch.ones(4, 4)).eq(4 * value).all()


def test_cores_are_shared_out_and_given_back():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        model = tr.parallelize(Lambda(lambda self, x: x + torch.get_num_threads()), 2)
        assert model(torch.zeros(2)).tolist() == [2, 2]
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(before)


def test_global_switches_travel(monkeypatch):
    model = tr.parallelize(Lambda(lambda self, x: x + torch.backends.cudnn.benchmark), 2)
    for value in (True, False):
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", value)
        assert model(torch.zeros(2)).tolist() == [value, value]


def via_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), via_torch_save]
)
def test_copies_are_plain(duplicate):
    model = tr.parallelize(nn.Sequential(mlp()), 2)
    x = torch.randn(5, 4)
    twin = duplicate(model)
    assert vars(twin).keys() == vars(nn.Sequential()).keys()
    torch.testing.assert_close(twin(x), model(x))
    assert "forward" in vars(model)


def test_a_parametrized_copy_uses_its_own_weights():
    model = tr.parallelize(parametrizations.weight_norm(nn.Linear(4, 3)), 2)
    twin, x = copy.deepcopy(model), torch.randn(5, 4)
    expected = model(x)
    model.bias.data.add_(1)
    torch.testing.assert_close(twin(x), expected)


def test_a_forward_that_does_not_call_its_module_self():
    class Centre(nn.Module):
        def forward(module, x):
            return x - tr.all_sum(x.sum(0))

    x = torch.randn(4, 3)
    torch.testing.assert_close(tr.parallelize(Centre(), 2)(x), x - x.sum(0))


@pytest.mark.slow
def test_compile_and_export():
    reference, x = normed(), torch.randn(5, 4)
    outer = torch.compile(tr.parallelize(copy.deepcopy(reference), 2), backend="eager")
    inner = tr.parallelize(nn.Sequential(torch.compile(copy.deepcopy(reference), backend="eager")), 2)
    expected = reference(x)
    torch.testing.assert_close(outer(x), expected)
    torch.testing.assert_close(inner(x), expected)
    model = tr.parallelize(mlp(), 2)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.slow
def test_a_compiler_that_first_looks_at_torch_inside_a_replica():
    def compile_afresh(self, x):
        torch.compiler.reset()
        torch._dynamo.trace_rules.clear_lru_cache()  # as in a new process, or after init_process_group
        return torch.compile(self.net, backend="aot_eager")(x)

    reference, x = normed(), torch.randn(5, 4)
    model = tr.parallelize(Lambda(compile_afresh, net=copy.deepcopy(reference)), 2)
    try:
        torch.testing.assert_close(model(x), reference(x))
    finally:
        torch._dynamo.trace_rules.clear_lru_cache()


@pytest.mark.slow
@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_padded_loss_inside_a_compiled_module(is_new_process):
    torch.compiler.reset()
    torch._dynamo.trace_rules.clear_lru_cache()
    if not is_new_process:
        torch.compile(nn.functional.cross_entropy, backend="eager")(torch.ones(1, 2), torch.tensor([0]))
    plain = Lambda(lambda self, x, y: nn.functional.cross_entropy(self.net(x), y), net=mlp())
    (model := tr.parallelize(copy.deepcopy(plain), 1, micro_batch_size=4)).compile(backend="aot_eager")
    try:
        for labels in [0, 1, 2, 0, 1, 2, 0, 1], [0, -100, -100, -100, 1, 2, 0, 1]:
            batch = torch.randn(8, 4), torch.tensor(labels)
            with quiet():
                torch.testing.assert_close(step(model, *batch), step(plain, *batch))
    finally:
        torch._dynamo.trace_rules.clear_lru_cache()


def test_threads_take_turns():
    model, results = tr.parallelize(mlp(), 2), {}
    inputs = torch.randn(4, 20, 5, 4)

    def work(index):
        results[index] = [torch.autograd.grad(model(x).square().sum(), model[0].weight)[0] for x in inputs[index]]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    threaded = dict(results)
    with tr.local(model):
        for index in range(4):
            work(index)
    torch.testing.assert_close(threaded, results)


def test_threads_that_accumulate_lose_no_gradient(setup):
    plain = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model, inputs = tr.parallelize(copy.deepcopy(plain), **setup), torch.randn(4, 15, 8, 4)
    plain(inputs.flatten(0, 2)).sin().sum().backward()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda own: [model(x).sin().sum().backward() for x in own], inputs))
    torch.testing.assert_close(state(model), state(plain))


def test_a_kept_loss_keeps_nothing_of_an_unused_output():
    saved = weakref.WeakSet()

    def pack(tensor):
        saved.add(box := Box(tensor.detach()))
        return box

    model = Lambda(lambda self, x: (self.a(x), self.b(x)), a=mlp(), b=mlp())
    tr.parallelize(model, 1, micro_batch_size=4, recompute=False)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box.content):
        used, unused = model(torch.randn(8, 4))
    (loss := used.sum()).backward()
    assert len(saved) > 0
    del unused
    assert len(saved) == 0 and loss.grad_fn is not None


# Randomness


def test_replicas_draw_their_own_numbers_and_a_seed_repeats_them():
    def forward(self, x):
        return (
            nn.functional.dropout(x),
            x * torch.tensor([[random.random()] for _ in x]),
            x * torch.from_numpy(np.random.rand(len(x), 1)),
        )

    model = tr.parallelize(Lambda(forward), 3)

    def run():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        return [model(torch.ones(3, 64)) for _ in range(2)]

    first = run()
    for kind in zip(*first, strict=True):
        assert len(torch.cat(kind).unique(dim=0)) == 6
    torch.testing.assert_close(run(), first, rtol=0, atol=0)


def test_the_callers_generator_does_not_depend_on_the_shards():
    def state_after(layer, devices, rows):
        torch.manual_seed(0)
        tr.parallelize(layer, devices)(torch.ones(rows, 8))
        return torch.get_rng_state()

    untouched = torch.manual_seed(0).get_state()
    assert torch.equal(state_after(nn.Tanh(), 2, 5), untouched)
    assert torch.equal(state_after(nn.Dropout(), 2, 5), state_after(nn.Dropout(), 3, 11))
    assert not torch.equal(state_after(nn.Dropout(), 2, 5), untouched)


# Refusals


class Box:
    def __init__(self, content):
        self.content = content


class Takes(nn.Module):
    def forward(self, x, extra=None):
        return x


@pytest.mark.parametrize(
    ("extra", "split", "message"),
    [
        (torch.zeros(3), 0, "x has 4 rows, but extra has 3"),
        ({"mask": torch.zeros(3)}, 0, "extra['mask'] has 3"),
        (["a", "b", "c", "d"], 0, "split={'extra': 'items'}"),
        ([tuple("abcd"), tuple("efgh")], 0, "holds a list as long as the batch"),
        ([1, 2, 3], {"extra": "items"}, "x has 4 rows, but extra has 3"),
        (Box(torch.zeros(4)), 0, "extra is a Box that holds tensors"),
        (Box(torch.zeros(4, requires_grad=True)), {"extra": None}, "needing a gradient"),
        (torch.zeros(4), 1, "extra has shape (4,), so it cannot be split on dimension 1"),
        ((torch.zeros(4),), {"extra": (0, 0)}, "extra has 1 entries"),
        (None, None, "No argument has a batch dimension"),
        (threading.Lock(), 0, "An argument cannot be sent"),
    ],
)
def test_ambiguous_arguments(extra, split, message):
    with refused(message):
        tr.parallelize(Takes(), 2, split=split, check="error")(torch.zeros(4, 2), extra)


@pytest.mark.parametrize(
    ("function", "combine", "message"),
    [
        (lambda x: x.mean(), 0, "combine='mean'"),
        (lambda x: {"loss": x.mean()}, 0, "combine={'loss': 'mean'}"),
        (lambda x: (x, len(x)), 0, "combine={1: 'mean'}"),
        (lambda x: x.T, 0, "dimension 0 is not its batch"),
        (lambda x: x[:, : len(x)], 0, "Pad to the input's length"),
        (lambda x: {"cache": Box(x)}, 0, "combine={'cache': None}"),
        (lambda x: [x] * len(x), 0, "not built alike"),
        (lambda x: (x, str(len(x))), 0, "output[1] differs between replicas"),
        (lambda x: x, "sum", "has another shape on each replica"),
        (lambda x: x, ("sum", 0), "its rule is nested"),
        (lambda x: x.mean(), tr.Mean(weight=lambda x: -1), "a count of 0 or more"),
    ],
)
def test_ambiguous_outputs(function, combine, message):
    with refused(message):
        tr.parallelize(Lambda(lambda self, x: function(x)), 2, combine=combine, check="error")(torch.zeros(5, 4))


def test_outputs_left_behind_do_not_travel():
    model = Lambda(lambda self, x: {"loss": x.sum(), "count": len(x), "cache": threading.Lock()})
    tr.parallelize(model, 2, combine={"loss": "sum", "count": "sum", "cache": None})
    assert model(torch.ones(5)) == {"loss": 5, "count": 5, "cache": None}


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 0},
        {"devices": "gpu"},
        {"devices": []},
        {"devices": ["cpu", 0]},
        {"split": {"y": 0}},
        {"split": "rows"},
        {"combine": "max"},
        {"whole_batch": ["absent"]},
        {"whole_batch": [nn.Linear]},
        {"whole_batch": [3]},
    ],
)
def test_wrong_options(options):
    with pytest.raises(tr.TorchrelayError, match=re.escape(str(next(iter(options))))):
        tr.parallelize(Takes(), **options)


def test_a_module_on_another_device_than_its_list():
    with refused("module.to('cuda:0')"):
        tr.parallelize(mlp(), [0, 1])(torch.zeros(4, 4))


def test_the_attribute_that_will_not_pickle_is_named():
    model = tr.parallelize(mlp(), 2)
    model[2].guard = threading.Lock()
    with refused("'2.guard'"):
        model(torch.zeros(4, 4))
    del model[2].guard
    assert model(torch.zeros(4, 4)).shape == (4, 3)


def test_a_parameter_changed_before_backward(transport):
    """Only the worker's rows use the layer, so only the worker can object."""
    model = Lambda(lambda self, x, flags: self.layer(x) if flags.any() else x * 2, layer=nn.Linear(4, 4))
    tr.parallelize(model, 2)
    for _ in range(2):
        output = model(torch.randn(2, 4, requires_grad=True), torch.tensor([False, True]))
    with torch.no_grad():
        model.layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_second_backward():
    loss = tr.parallelize(mlp(), 2)(torch.randn(5, 4)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_functional_batch_norm_with_one_row_on_each_replica():
    def forward(self, x):
        return nn.functional.batch_norm(x, None, None, self.weight, training=True)

    x, model = torch.randn(2, 3, 4), Lambda(forward, weight=nn.Parameter(torch.randn(3)))
    expected = model(x)
    torch.testing.assert_close(tr.parallelize(model, 2)(x), expected)
    with refused("for the batch or for each sample"):
        tr.parallelize(Lambda(forward, weight=None), 2, check="error")(x)


def test_one_value_per_channel():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        tr.parallelize(normed(), 2)(torch.randn(1, 4))


def test_with_a_warning_buffers_follow_the_first_shard():
    model, x = tr.parallelize(observer(), 2, check="warn"), torch.arange(16.0).view(4, 4)
    with pytest.warns(tr.TorchrelayWarning, match="written to 'peak' depends on the rows"):
        model(x)
    assert model.peak == 7


def test_a_stored_loss_is_refused_even_where_its_values_agree():
    def forward(self, x):
        self.penalty = self.gate.square().sum()
        return x + self.gate

    model = tr.parallelize(Lambda(forward, gate=nn.Parameter(torch.zeros(4))), 2)
    model(torch.randn(4, 4))
    with refused("A gradient reached 'penalty'"):
        model.penalty.backward()


def test_a_vectorised_backward_pass():
    with refused("vectorised backward"):
        torch.autograd.functional.jacobian(tr.parallelize(mlp(), 2), torch.randn(4, 4), vectorize=True)


def test_unparallelize_keeps_a_wrapper_around_forward():
    model = tr.parallelize(shard_sizes(), 2, check=False)
    inner = model.forward
    model.forward = lambda x: -inner(x)
    assert tr.unparallelize(model)(torch.zeros(3)).tolist() == [-3] * 3


OUTSIDER = nn.Parameter(torch.ones(4))


def uses_outsider(self, x):
    return x * OUTSIDER


def hides_outsider(self, x):
    return x * globals()["OUTSIDER"]


def test_a_parameter_of_no_module():
    x = torch.randn(4, 4, dtype=OUTSIDER.dtype)
    (gradient,) = torch.autograd.grad(tr.parallelize(Lambda(uses_outsider), 2)(x).sum(), OUTSIDER)
    torch.testing.assert_close(gradient, x.sum(0))
    with refused("not part of the module"):
        tr.parallelize(Lambda(hides_outsider), 2)(x)


@needs_sharing
@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda parameter: parameter.data])
def test_a_parameter_that_forward_starts_writing_to(alias):
    def forward(self, x):
        if x.sum() > 0:
            alias(self.net.bias).add_(1)
        return self.net(x)

    model = tr.parallelize(Lambda(forward, net=nn.Linear(4, 3)), 2)
    for _ in range(2):
        model(-torch.rand(4, 4))
    with refused("wrote to 'net.bias'"):
        model(torch.ones(4, 4))
    before = model.net.bias.clone()
    for _ in range(3):
        model(torch.ones(4, 4))
    torch.testing.assert_close(model.net.bias, before + 3)
