"""What we rely on in each of PyTorch's private names. A new version of torch that breaks one fails here, by name."""

import copy
import inspect
import pickle
import re
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import cloudpickle
import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize, rnn
from torch.utils.checkpoint import checkpoint

from torchrelay._torch import private


def test_every_name_has_a_contract_here():
    defined = re.findall(r"^(?:def |class )?([a-zA-Z]\w+)(?:\(|:| =)", inspect.getsource(private), re.MULTILINE)
    text = Path(__file__).read_text()
    assert {name for name in defined if f"private.{name}" not in text} == {"HookTable", "SavedTensorHooks"}  # types


def test_a_modules_tables_are_live():
    module = nn.Sequential(layer := nn.Linear(2, 2, bias=False), layer)
    layer.register_buffer("scratch", torch.ones(1), persistent=False)
    assert private.parameter_table(layer) == {"weight": layer.weight, "bias": None}
    assert private.non_persistent_buffers(layer) == private.buffer_table(layer).keys() == {"scratch"}
    private.child_table(module).pop("1")
    assert list(module) == [layer]


def test_hook_tables():
    layer = nn.Linear(2, 2)
    layer.register_forward_pre_hook(print), layer.register_forward_hook(repr)
    layer.register_full_backward_pre_hook(len), layer.register_full_backward_hook(id)
    assert [list(table.values()) for table in private.call_hook_tables(layer)] == [[print], [repr], [len], [id]]
    assert (private.forward_pre_hooks(layer), private.forward_hooks(layer)) == private.call_hook_tables(layer)[:2]
    assert {*private.CALL_HOOK_TABLES} <= vars(layer).keys()
    with nn.modules.module.register_module_forward_hook(print):
        assert private.has_global_module_hooks()
    assert not private.has_global_module_hooks()


def test_base_classes():
    assert issubclass(nn.SyncBatchNorm, private.BatchNorm) and not issubclass(nn.InstanceNorm1d, private.BatchNorm)
    assert issubclass(nn.InstanceNorm3d, private.InstanceNorm) and issubclass(nn.ConvTranspose1d, private.Convolution)
    assert type(getattr(nn.Tanh(), private.REPLICATE_METHOD)()) is nn.Tanh
    assert Path(private.NATIVE_LIBRARY).is_file()


def test_layer_versions_decide_how_a_state_loads():
    state = nn.BatchNorm1d(2).state_dict()
    assert private.layer_versions(state)[""] == {"version": 2}
    del state["num_batches_tracked"]
    private.set_layer_versions(state, {"": {"version": 1}})
    assert not nn.BatchNorm1d(2).load_state_dict(state).missing_keys


def test_reinjected_parametrizations():
    layer = parametrizations.weight_norm(nn.Linear(2, 2))
    expected, layer.__class__ = layer.weight, nn.Linear
    private.reinject_parametrizations(layer)
    assert parametrize.is_parametrized(layer) and torch.equal(layer.weight, expected)
    with parametrize.cached():
        assert private.caches_parametrizations()
    assert not private.caches_parametrizations()


def test_state_dict_hooks_and_applying_a_function():
    layer = nn.BatchNorm1d(2)
    layer.register_state_dict_post_hook(lambda *_: None), layer.register_state_dict_pre_hook(print)
    layer.register_load_state_dict_pre_hook(print), layer.register_load_state_dict_post_hook(print)
    assert list(map(private.is_fsdp_hook, private.state_dict_hooks(layer))) == [False] * 4
    private.apply_to_tensors(layer, lambda tensor: tensor + 1)
    assert layer.bias.eq(1).all() and layer.running_mean.eq(1).all()


@pytest.mark.slow
def test_a_schedulers_last_learning_rates():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.5), 1)
    assert (
        scheduler.state_dict()[private.LAST_LEARNING_RATES] == getattr(scheduler, private.LAST_LEARNING_RATES) == [0.5]
    )


@pytest.mark.slow
def test_an_optimizers_load_hooks():
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())
    assert not private.has_load_hooks(optimizer)
    optimizer.register_load_state_dict_post_hook(print)
    assert private.has_load_hooks(optimizer)
    assert [name for name in vars(optimizer) if "hooks" in name and not private.is_optimizer_hook_table(name)] == []


def test_only_the_next_iterator_is_made_inside_the_context():
    @contextmanager
    def context():
        yield entered.append(1)

    loader, entered = torch.utils.data.DataLoader([1]), []
    private.around_next_iterator(loader, context)
    assert list(loader) == list(loader) == [1] and entered == [1]


@pytest.mark.skipif(not private.CAN_SWAP_MEMORY, reason="this torch cannot move a storage")
def test_swapped_memory_shows_in_views_and_keeps_the_storages_id():
    first, second = torch.zeros(4), torch.ones(4)
    view, key = first[1:], private.storage_id(first.untyped_storage())
    private.swap_memory(first.untyped_storage(), second.untyped_storage())
    assert view.tolist() == [1] * 3 and private.storage_id(view.untyped_storage()) == key


def test_versions_can_be_put_back():
    x = torch.ones(2, requires_grad=True)
    y = (factor := torch.ones(2)) * x
    before = private.versions([factor])
    factor.mul_(1)
    assert private.versions([factor]) != before
    private.set_versions([factor], before)
    y.sum().backward()
    with torch.inference_mode():
        assert private.versions([torch.ones(1)]) == [0]


def test_a_tensor_is_unshared_only_if_nothing_else_can_see_it():
    tensor = torch.ones(2)
    assert private.is_unshared(tensor)
    alias = tensor.detach()
    assert not private.is_unshared(tensor) and not private.is_unshared(alias)
    del alias
    graph = tensor * torch.ones(2, requires_grad=True)
    assert not private.is_unshared(tensor) and graph.requires_grad


def test_operations():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=False)
    assert [part.tolist() for part in private.sparse_parts(sparse)] == [[[1, 1]], [2, 3]]
    targets = [torch.zeros(1), torch.zeros(2)]
    private.copy_each(targets, [torch.ones(1), torch.ones(2)])
    assert torch.cat(targets).tolist() == [1] * 3
    assert private.flattened([torch.arange(4).view(2, 2).T, torch.tensor(7).expand(2)]).tolist() == [0, 2, 1, 3, 7, 7]
    x, grad = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3)
    for log, y in enumerate((x.softmax(1), x.log_softmax(1))):
        assert torch.equal(private.softmax_backward(grad, y, 1, x.dtype, log=log), torch.autograd.grad(y, x, grad)[0])


def test_kinds_of_tensor():
    x = torch.ones(2, 2)
    assert private.has_only_cpu_keys(x) and not private.has_only_cpu_keys(x.to_sparse())
    assert not (private.is_vmapped(x) or private.is_transforming() or private.is_fake(x))
    assert torch.vmap(lambda row: row * private.is_vmapped(row) * private.is_transforming())(x).all()
    with torch.autograd.forward_ad.dual_level():
        assert private.is_transforming()
    with private.subclasses_ignored():
        assert type(x.as_subclass(type("Subclass", (torch.Tensor,), {})) + 1) is torch.Tensor


def test_emptying_a_table_silences_its_hooks():
    leaf, seen = torch.ones(1, requires_grad=True), []
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    for register in (
        leaf.register_hook,
        leaf.register_post_accumulate_grad_hook,
        node.register_prehook,
        node.register_hook,
    ):
        register(lambda *_: seen.append("theirs"))
    for table in (*private.gradient_hook_tables([leaf]), *private.node_hook_tables(node)):
        assert len(table) == 1
        table.clear()
    private.post_accumulate_hook_table(leaf)[-1] = lambda _: seen.append("ours")
    (leaf * 2).backward()
    assert seen == ["ours"] and private.accumulated_leaf(node) is leaf
    assert private.accumulated_leaf((leaf * 2).grad_fn) is None
    assert private.is_reentrant_checkpoint(checkpoint(torch.sin, leaf, use_reentrant=True).grad_fn)


def test_what_kind_of_backward_pass_is_running():
    a, b, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    y = a * b
    nodes = [node for node, _ in y.grad_fn.next_functions]
    y.register_hook(
        lambda _: seen.append(
            (private.backward_accumulates(), private.backward_retains_graph(), *map(private.backward_needs, nodes))
        )
    )
    torch.autograd.grad(y, a, retain_graph=True)
    y.backward()
    assert seen == [(False, True, True, False), (True, False, True, True)]


def test_what_the_graph_tells():
    before = private.node_count()
    looked_up = nn.Embedding(2, 2, scale_grad_by_freq=True)(torch.tensor([0]))
    total, seen = looked_up.sum(), []
    assert private.node_count() == before + 2 and not private.is_compiled_node(total.grad_fn)
    assert private.scales_by_frequency(looked_up.grad_fn) and not private.scales_by_frequency(total.grad_fn)
    total.register_hook(lambda _: private.after_backward(lambda: seen.append("after")))
    looked_up.register_hook(lambda _: seen.append(private.is_in_backward()))
    total.backward()
    assert seen == [True, "after"] and not private.is_in_backward()


def test_class_losses_are_reached_by_a_function_that_was_imported_by_name(monkeypatch):
    for owner, name in private.CLASS_LOSSES:
        monkeypatch.setattr(owner, name, lambda *_, name=name: name)
    arguments = torch.ones(1, 2), torch.tensor([0])
    found = nn.functional.cross_entropy(*arguments), nn.functional.nll_loss(*arguments)
    assert found == tuple(name for _, name in private.CLASS_LOSSES)


def test_products_with_zero():
    x = torch.ones(2, requires_grad=True)
    products = x * 0, 0.0 * x, torch.tensor(False) * x, x * 2, x * torch.zeros(2), x + 0
    assert [private.multiplies_by_zero(y.grad_fn) for y in products] == [True] * 3 + [False] * 3


def test_collectives():
    assert {"allreduce", "allgather", "gather"} < set(private.collective_methods())
    assert all(callable(vars(owner)[attribute]) for _, owner, attribute in private.functional_collectives())
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        world = torch.distributed.group.WORLD
        assert private.process_group(world.group_name) is private.process_group(world) is world
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_what_the_compiler_leaves_behind():
    compiled = torch.compile(layer := nn.Linear(2, 2), backend="aot_eager")
    assert private.is_compiled_node(compiled(torch.ones(2)).grad_fn)
    assert vars(layer.weight) and all(name.startswith(private.COMPILER_MARK) for name in vars(layer.weight))
    assert sum(map(private.is_compiler, vars(compiled).values())) == 1


@pytest.mark.slow
def test_the_operation_being_traced():
    @torch.compiler.allow_in_graph
    def operation(x):
        seen.append(private.operation_being_traced())
        return x + 1

    seen = []
    torch.compile(lambda x: operation(x), backend="eager")(torch.ones(1))
    assert seen == [operation, None]


def test_saved_tensor_hooks():
    with torch.autograd.graph.saved_tensors_hooks(id, repr):
        assert private.saved_tensor_hooks() == (id, repr)
    assert private.saved_tensor_hooks() is None


def test_modes():
    class Noting(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.names = private.argument_names(func)
            return func(*args, **kwargs or {})

    with torch.device("cpu"), Noting() as mode:
        torch.ones(1).add_(1)
        assert private.active_modes() == [mode] and private.has_dispatch_mode()
        with private.dispatch_modes_paused():
            torch.ones(1)
    assert mode.names == ["self", "other", "alpha"] and not private.has_dispatch_mode()


@pytest.mark.slow
def test_the_enclosing_compiler_and_its_options_can_be_had_in_another_process():
    found = []

    def is_compiled(x):
        return x + torch.compiler.is_compiling()

    look = torch.compiler.disable(lambda: found.append(private.enclosing_compiler()))
    torch.compile(lambda: look(), backend="eager", dynamic=False)()
    assert private.enclosing_compiler() is None
    compiled = pickle.loads(cloudpickle.dumps(private.compiler_recipe(found[0])))()(is_compiled)
    assert compiled(torch.zeros(1)) == 1
    with private.compiler_paused():
        assert compiled(torch.zeros(1)) == 0


@pytest.mark.slow
def test_a_layer_that_was_compiled_in_place_can_be_compiled_again():
    class Layer(nn.Module):
        def forward(self, x):
            return x + torch.compiler.is_compiling()

    layer = Layer()
    assert private.compiler_of(layer) is None
    layer.compile(backend="eager")
    twin = copy.deepcopy(layer)
    assert twin(torch.zeros(1)) == 0
    setattr(twin, private.COMPILED_CALL, private.compiled_call(twin, private.compiler_of(layer)))
    assert twin(torch.zeros(1)) == 1


@pytest.mark.slow
def test_a_custom_operator_can_be_defined_again():
    @torch.library.custom_op("contract::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_autograd(lambda ctx, grad: 2 * grad)
    assert isinstance(double, private.CustomOp) and private.custom_ops()[double] == __name__
    declare, (namespace, _, schema), state, _, _, implement = private.reduce_custom_op(double)
    implement(twin := declare(namespace, "twin", schema), state)
    x = torch.ones(1, requires_grad=True)
    assert twin(x) == 2 == torch.autograd.grad(torch.ops.contract.twin(x), x)[0]


def test_torch_looks_up_the_functions_that_we_stand_in_for(monkeypatch):
    calls, packed = [], rnn.pack_sequence([torch.ones(2)])
    for index, (owner, name) in enumerate(
        (private.EMBEDDING_RENORM, private.PAD_PACKED_SEQUENCE, *private.ATEN_BATCH_NORM)
    ):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, index=index, stock=stock: calls.append(index) or stock(*a))
    nn.Embedding(2, 2, max_norm=1)(torch.tensor([0]))
    rnn.pad_packed_sequence(packed)
    for operator in (torch.ops.aten.batch_norm, torch.ops.aten.batch_norm.default):
        operator(torch.ones(2, 2), *[None] * 4, True, 0.1, 1e-5, False)
    assert calls == [0, 1, 2, 3]


def test_pytree_nodes():
    value = torch.ones(2).max(0)
    children, context = private.open_pytree_node(value)
    assert private.build_pytree_node(type(value), context, children) == value and private.open_pytree_node(1) is None


@pytest.mark.slow
def test_process_groups(monkeypatch):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    group, stack = (
        private.connect_backend("gloo", dist.HashStore(), 0, 1, "127.0.0.1", timedelta(minutes=1)),
        torch.zeros(2),
    )
    private.all_gather_into(group, stack, torch.ones(2))
    assert stack.tolist() == [1, 1] and {"allreduce", "allgather", "broadcast"} <= {*private.collective_methods()}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(hours=5))
    try:
        private.default_store().set("key", "value")
        assert private.default_store().get("key") == b"value"
        assert abs(private.group_timeout(dist.group.WORLD) - timedelta(hours=5)) < timedelta(minutes=1)
        zero = ZeroRedundancyOptimizer(nn.Linear(2, 2).parameters(), torch.optim.SGD, lr=1)
        assert not private.consolidated_states(zero)
        zero.consolidate_state_dict()
        assert len(private.consolidated_states(zero)) == 1
        hooks = private.state_dict_hooks(fully_shard(nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (1,))))
        assert hooks and all(map(private.is_fsdp_hook, hooks))
    finally:
        dist.destroy_process_group()


def test_a_quantized_tensor_is_made_of_its_integers():
    integers = torch.tensor([[2], [4]], dtype=torch.int8)
    assert private.quantized(integers, 0.5, 1, None).dequantize().tolist() == [[0.5], [1.5]]
    by_row = private.quantized(integers, torch.tensor([1.0, 2.0]).double(), torch.tensor([0, 1]), 0)
    assert (by_row.dtype, by_row.dequantize().tolist()) == (torch.qint8, [[2], [6]])


def test_a_loaders_worker_info_and_pinning():
    with private.as_loader_worker(info := object()):
        assert torch.utils.data.get_worker_info() is info
    assert torch.utils.data.get_worker_info() is None

    class Batch:
        def pin_memory(self):
            return "pinned"

    assert private.pinned({"batch": Batch()}) == {"batch": "pinned"}


def test_no_override_runs():
    with torch.device("meta"), private.overrides_ignored():
        assert torch.zeros(1).is_cpu


@pytest.mark.slow
def test_a_node_shows_the_types_that_it_computes_in():
    def function(x):
        return (x.half() * x.half()).float()

    x = torch.ones(2, requires_grad=True)
    cast, compiled = function(x).grad_fn, torch.compile(function, backend="aot_eager")(x).grad_fn
    found = [private.computes_in(node, torch.float16) for node in (cast, cast.next_functions[0][0], compiled)]
    assert found == [False, True, True]


@pytest.mark.slow
def test_switches_of_devices():
    assert "dropout" in private.argument_names(getattr(torch.ops.aten, private.RNN_DROPOUT_SETUP).default)
    assert all(hasattr(torch.mps, name) for name in private.mps_generator.__code__.co_names[2:])
    order = private.attention_order()
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert private.attention_order()[0] == int(SDPBackend.MATH) != order[0]
        private.set_attention_order(order)
        assert private.attention_order() == order
    try:
        torch.use_deterministic_algorithms(True)
        assert private.is_inductor_deterministic()
        private.set_inductor_deterministic(False)
        assert not private.is_inductor_deterministic()
    finally:
        torch.use_deterministic_algorithms(False)
