"""PyTorch's private names, other than FSDP2's. tests/torch_/test_private.py holds each to its contract."""

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage, nn
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
from torch._library.custom_ops import CustomOpDef
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd.graph import Node
from torch.nn.utils import parametrize
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

HookTable = dict[Any, Callable[..., Any]]
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

# Modules

BatchNorm = nn.modules.batchnorm._BatchNorm
InstanceNorm = nn.modules.instancenorm._InstanceNorm
Convolution = nn.modules.conv._ConvNd
CALL_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
REPLICATE_METHOD = "_replicate_for_data_parallel"

# A module's own live tables. Unlike `named_parameters` and its like, they list `None` and repeated entries.
parameter_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
non_persistent_buffers: Callable[[nn.Module], set[str]] = operator.attrgetter("_non_persistent_buffers_set")
forward_pre_hooks: Callable[[nn.Module], HookTable] = operator.attrgetter("_forward_pre_hooks")
forward_hooks: Callable[[nn.Module], HookTable] = operator.attrgetter("_forward_hooks")
call_hook_tables: Callable[[nn.Module], tuple[HookTable, ...]] = operator.attrgetter(*CALL_HOOK_TABLES)


def has_global_module_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def layer_versions(state_dict: Any) -> dict[str, dict[str, Any]] | None:
    """What `state_dict()` records of each layer, by its prefix."""
    return getattr(state_dict, "_metadata", None)


def set_layer_versions(state_dict: Any, versions: dict[str, dict[str, Any]]) -> None:
    state_dict._metadata = versions


def reinject_parametrizations(module: Any) -> None:
    """Give a module that has its `parametrizations`, but only its original class, the generated subclass again."""
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)


def caches_parametrizations() -> bool:
    return parametrize._cache_enabled > 0


def apply_to_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer as `module.to` does, which FSDP2 follows."""
    module._apply(function)


def state_dict_hooks(module: nn.Module) -> list[object]:
    tables = "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
    return [hook for table in tables for hook in getattr(module, table, {}).values()]


def is_fsdp_hook(hook: object) -> bool:
    """FSDP2's state_dict hooks only reshard, and pad tensors that have been replaced."""
    homes = "torch.distributed.fsdp._fully_shard.", "torch.distributed._composable.fsdp."
    return (getattr(hook, "__module__", None) or "").startswith(homes)


# Optimizers and loaders

LAST_LEARNING_RATES = "_last_lr"  # a scheduler's attribute, and its key in the state


def consolidated_states(optimizer: Any) -> list[object]:
    """Where a `ZeroRedundancyOptimizer` keeps what `consolidate_state_dict` has gathered."""
    return optimizer._all_state_dicts


def is_optimizer_hook_table(attribute: str) -> bool:
    return attribute.startswith("_optimizer_")


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks)


def around_next_iterator(loader: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have a `DataLoader` make its next iterator inside `context()`."""

    def make_iterator() -> Any:
        del loader._get_iterator
        with context():
            return loader._get_iterator()

    loader._get_iterator = make_iterator


@contextmanager
def as_loader_worker(info: Any) -> Iterator[None]:
    """Have `get_worker_info` return `info`."""
    worker = torch.utils.data._utils.worker
    before, worker._worker_info = worker._worker_info, info
    try:
        yield
    finally:
        worker._worker_info = before


def pinned(batch: Any) -> Any:
    """Pin a batch as a `DataLoader` does."""
    return torch.utils.data._utils.pin_memory.pin_memory(batch)


# Tensors and storages

CAN_SWAP_MEMORY = hasattr(UntypedStorage, "_swap_data_ptr_")  # from torch 2.12


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    """Exchange two storages' memory, under all the tensors that use them."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def storage_id(storage: UntypedStorage) -> int:
    """Equal for the same storage, for as long as it lives, even if its memory moves."""
    return storage._cdata


_VERSION = operator.attrgetter("_version")


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """The counters by which autograd notices a change in place."""
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:  # An inference tensor has none.
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def set_versions(tensors: Sequence[Tensor], counts: Sequence[int]) -> None:
    pairs = [(tensor, count) for tensor, count in zip(tensors, counts, strict=True) if not tensor.is_inference()]
    if pairs:
        torch._C._autograd._unsafe_set_version_counter(*zip(*pairs, strict=True))


def _use_counts(tensor: Any) -> tuple[int, int]:
    return tensor._use_count(), torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


_UNSHARED_USE_COUNTS = _use_counts(torch.empty(1, device="cpu"))  # Measured, since they differ between versions.


def is_unshared(tensor: Tensor) -> bool:
    """Whether no graph holds this dense tensor, and no other tensor its storage."""
    return _use_counts(tensor) == _UNSHARED_USE_COUNTS


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values, without coalescing it."""
    return tensor._indices(), tensor._values()


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(tuple(targets), tuple(sources))


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """The values of several dense tensors end to end, each in row-major order."""
    return torch._utils._flatten_dense_tensors(tensors)


_PLAIN_CPU_KEYS = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
        for name in ("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU")
    ),
)


def has_only_cpu_keys(tensor: Tensor) -> bool:
    """False for every tensor whose values are not simply in CPU memory: sparse, batched, lazily negated and so on."""
    return torch._C._dispatch_keys(tensor).raw_repr() | _PLAIN_CPU_KEYS == _PLAIN_CPU_KEYS


def is_vmapped(tensor: Tensor) -> bool:
    return is_batchedtensor(tensor) or is_legacy_batchedtensor(tensor)


def softmax_backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, *, log: bool) -> Tensor:
    return (torch._log_softmax_backward_data if log else torch._softmax_backward_data)(grad, output, dim, dtype)


# Autograd


_GRADIENT_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def gradient_hook_tables(tensors: Iterable[Tensor]) -> list[HookTable]:
    """Those of the tensors' tables that have hooks in them."""
    return list(filter(None, itertools.chain.from_iterable(map(_GRADIENT_HOOKS, tensors))))


def post_accumulate_hook_table(leaf: Tensor) -> HookTable:
    if leaf._post_accumulate_grad_hooks is None:
        leaf.register_post_accumulate_grad_hook(lambda _: None).remove()  # Only this makes the table.
    return leaf._post_accumulate_grad_hooks


def node_hook_tables(node: Node) -> list[HookTable]:
    """The tables of the Python hooks that run before and after a node, made now if need be."""
    tables = []
    for handle in (node.register_prehook(lambda *_: None), node.register_hook(lambda *_: None)):
        tables.append(handle.hooks_dict_ref())
        handle.remove()
    return tables  # type: ignore[return-value]


def accumulated_leaf(node: Any) -> Tensor | None:
    """The leaf, if `node` is its `AccumulateGrad`."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def is_reentrant_checkpoint(node: Node) -> bool:
    return "Checkpoint" in type(node).__name__


def is_compiled_node(node: Node) -> bool:
    return node.name().startswith("CompiledFunction")


def scales_by_frequency(node: Node) -> bool:
    """Whether `node` is the backward pass of an embedding with `scale_grad_by_freq=True`."""
    return getattr(node, "_saved_scale_grad_by_freq", False)


def multiplies_by_zero(node: Any) -> bool:
    """Whether `node` is the backward pass of a product with a single number in host memory, which is zero."""
    saved = (node._raw_saved_self, node._raw_saved_other) if type(node).__name__ == "MulBackward0" else ()
    factors = (each.data for each in saved)
    return any(isinstance(x, Tensor) and x.is_cpu and x.numel() == 1 and not x.requires_grad and not x for x in factors)


def node_count() -> int:
    """How many autograd nodes this thread has ever made."""
    return torch._C._autograd._get_sequence_nr()


def computes_in(node: Any, dtype: torch.dtype) -> bool:
    """Whether a node is given gradients of this type, or, if it is compiled, has saved a tensor of it."""
    if is_compiled_node(node) and any(getattr(s.data, "dtype", None) == dtype for s in node._raw_saved_tensors):
        return True
    return any(metadata.dtype == dtype for metadata in node._input_metadata)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """During a backward pass: have `callback` called when it has ended well, and dropped if it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_accumulates() -> bool:
    """During a backward pass: whether it is `.backward()` without `inputs=`, as opposed to `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_needs(node: Node) -> bool:
    """During a backward pass: whether a gradient for `node` is of any use to it."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked about
        return True


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The pack and unpack functions of the innermost `saved_tensors_hooks` block."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


# Modes and the compiler


class DispatchMode(TorchDispatchMode):
    """A mode under which `flex_attention`, and other operators that compile their arguments, work."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.


@functools.cache
def argument_names(operator: Any) -> list[str]:
    """Of the operator that a dispatch mode is given."""
    return [argument.name for argument in operator._schema.arguments]


def active_modes() -> list[Any]:
    """The torch function and dispatch modes in force, other than a default device's."""
    modes = *torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()
    return [mode for mode in modes if not isinstance(mode, DeviceContext)]


def overrides_ignored() -> AbstractContextManager[Any]:
    """No `__torch_function__` runs, whether a subclass's or a mode's."""
    return torch._C.DisableTorchFunction()


def subclasses_ignored() -> AbstractContextManager[Any]:
    """Within the block, a tensor's `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def dispatch_modes_paused() -> AbstractContextManager[Any]:
    return _disable_current_modes() if has_dispatch_mode() else nullcontext()


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_transforming() -> bool:
    """Whether `torch.jit.trace`, a `torch.func` transform or forward-mode AD has to see every operation."""
    return (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def enclosing_compiler() -> Callable[[Any], Any] | None:
    """The innermost `torch.compile` that this call runs under, as a decorator with the same options."""
    if (eval_frame := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return None
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(eval_frame) and isinstance(
            found := frame.f_locals.get("self"), eval_frame.OptimizeContext
        ):
            return found
        frame = frame.f_back
    return None


def operation_being_traced() -> Any:
    """While `torch.compile` runs a function on fake tensors, in order to put it into its graph: that function."""
    utils = sys.modules.get("torch._dynamo.utils")
    return getattr(utils and utils.get_current_node(), "target", None)


def is_compiler(value: Any) -> bool:
    """Whether `value` is a part of `torch.compile`, as a compiled module holds. Some change when they first run."""
    return type(value).__module__.startswith("torch._dynamo.") and not isinstance(value, nn.Module)


COMPILER_MARK = "_dynamo_"  # starts the names of the attributes that the compiler gives to tensors
COMPILED_CALL = "_compiled_call_impl"  # what `Module.compile` sets, and pickling leaves out


def compiler_of(module: nn.Module) -> Callable[[Any], Any] | None:
    """What `module.compile()` has used, as `enclosing_compiler` would give it."""
    if not inspect.isfunction(call := vars(module).get(COMPILED_CALL)):
        return None
    found = inspect.getclosurevars(call).nonlocals.get("self")
    return found if isinstance(found, torch._dynamo.eval_frame.OptimizeContext) else None


def compiled_call(module: nn.Module, compiler: Callable[[Any], Any]) -> Any:
    """The value of `COMPILED_CALL` for `module`, which may have no attributes yet."""
    return compiler(module._call_impl)


def compiler_recipe(compiler: Any) -> Callable[[], Callable[[Any], Any]]:
    """Makes the like of an `enclosing_compiler` in another process. Pickled as it is, it would lose its options."""
    kind, arguments, options = compiler.__reduce__()
    return functools.partial(kind, *arguments, **options)


def compiler_paused() -> AbstractContextManager[Any]:
    """Run compiled code eagerly, without importing the compiler if nobody has."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


CustomOp: TypeAlias = CustomOpDef
_CUSTOM_OP_FUNCTIONS = ("_init_fn", "_abstract_fn", "_setup_context_fn", "_backward_fn", "_vmap_fn")


def custom_ops() -> dict[CustomOp, str]:
    """The operators that `torch.library.custom_op` has defined, each with the name of its function's module."""
    return {op: op._init_fn.__module__ for op in list(torch._library.custom_ops.OPDEFS.values())}


def reduce_custom_op(op: CustomOp) -> tuple[Any, ...]:
    """What pickle needs to define the operator in a process that cannot import it."""
    functions = {name: getattr(op, name) for name in _CUSTOM_OP_FUNCTIONS}
    return _declare_op, (op._namespace, op._name, op._schema), (functions, op._backend_fns), None, None, _implement_op


def _declare_op(namespace: str, name: str, schema: str) -> CustomOp:
    known = torch._library.custom_ops.OPDEFS.get(f"{namespace}::{name}")
    return known if known and known._schema == schema else CustomOp(namespace, name, schema, print)


def _implement_op(op: CustomOp, state: tuple[dict[str, Any], dict[Any, Any]]) -> None:
    for name, function in state[0].items():
        setattr(op, name, function)
    for device_type, kernel in state[1].items():
        op.register_kernel(device_type, kernel)


# Where torch looks up functions that we stand in for, as an owner and an attribute's name.
EMBEDDING_RENORM = nn.functional, "_no_grad_embedding_renorm_"
PAD_PACKED_SEQUENCE: tuple[Any, str] = torch._VF, "_pad_packed_sequence"
ATEN_BATCH_NORM: Sequence[tuple[Any, str]] = (
    (torch.ops.aten.batch_norm, "_op"),
    (torch.ops.aten.batch_norm.default, "_op"),
)
CLASS_LOSSES: Sequence[tuple[Any, str]] = (torch._C._nn, "cross_entropy_loss"), (torch._C._nn, "nll_loss_nd")
NATIVE_LIBRARY = torch._C.__file__


def open_pytree_node(node: Any) -> tuple[list[Any], Any] | None:
    """The children and the context of a container whose class is registered with torch's pytree."""
    registered = _pytree.SUPPORTED_NODES.get(type(node))
    return registered and registered.flatten_fn(node)


def build_pytree_node(kind: type, context: Any, children: list[Any]) -> Any:
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)


# torch.distributed


def all_gather_into(group: Any, stack: Tensor, own: Tensor) -> None:
    """Unlike the form that takes a list, this needs no second buffer."""
    group._allgather_base(stack, own).wait()


def collective_methods() -> list[str]:
    """The methods of `ProcessGroup` through which the functions of `torch.distributed` communicate.

    Those that gather take their outputs, and then their inputs.
    """
    stems = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "barrier")
    return [name for name in vars(torch.distributed.ProcessGroup) if name.startswith(stems)]


def functional_collectives() -> list[tuple[str, Any, str]]:
    """The sums and gathers that pass those methods by: each one's name, and where torch looks it up."""
    names = [name + suffix for name in ("all_reduce", "all_gather_into_tensor") for suffix in ("", "_coalesced")]
    return [(name, getattr(torch.ops._c10d_functional, name), "_op") for name in names]


def process_group(name: Any) -> Any:
    """The group that a functional collective is given."""
    dist: Any = torch.distributed
    return dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name


def group_timeout(group: Any) -> timedelta:
    return group._get_backend(group._device_types[0]).options._timeout


def connect_backend(name: str, store: Any, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    """A gloo or NCCL back end that `torch.distributed` does not know of. gloo listens on `host` alone."""
    dist: Any = torch.distributed
    options = dist.ProcessGroupGloo._Options() if name == "gloo" else dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    if name == "gloo":
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
    return (dist.ProcessGroupGloo if name == "gloo" else dist.ProcessGroupNCCL)(store, rank, size, options)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def quantized(integers: Tensor, scale: Any, zero_point: Any, axis: int | None) -> Tensor:
    """The quantised tensor whose `int_repr` is `integers`. With an `axis`, it has a scale for each channel."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(integers, scale, zero_point, axis)


# Devices and their switches

RNN_DROPOUT_SETUP = "_cudnn_init_dropout_state"  # an operator


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def attention_order() -> list[int]:
    """The order in which fused attention kernels are tried, which `sdpa_kernel(set_priority=True)` changes."""
    return torch._C._get_sdp_priority_order()


def set_attention_order(order: list[int]) -> None:
    torch._C._set_sdp_priority_order(order)


def is_inductor_deterministic() -> bool:
    """`use_deterministic_algorithms` sets this too. Asking does not import the compiler."""
    return getattr(sys.modules.get("torch._inductor.config"), "deterministic", False)


def set_inductor_deterministic(flag: bool) -> None:
    from torch._inductor import config

    config.deterministic = flag
