"""What the calls in a pickle would have made: tensors and plain data where we know the callee, and else a stand-in."""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torchrelay.formats.core.dtypes import DTYPES, DType
from torchrelay.formats.core.tensor import StridedTensor
from torchrelay.formats.core.tree import Inert, Unread
from torchrelay.formats.pytorch import distributed


@dataclass(frozen=True)
class Global:
    """A class or function, by name only."""

    name: str


class Instance(Inert):
    """A stand-in that accepts whatever a pickle does to an object."""

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value

    add = append

    def extend(self, values: Iterable[Any]) -> None:
        for value in values:
            self.append(value)


class Table(dict[Any, Any]):
    """An OrderedDict. One that `state_dict()` made has the attribute `_metadata`, with its layers' versions."""

    _metadata: object


COLLECTIONS: dict[str, type] = {
    "collections.OrderedDict": Table,
    **{f"{module}.{kind.__name__}": kind for module in ("builtins", "__builtin__") for kind in (set, frozenset)},
}

STORAGE_CLASSES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
_NUMPY_SCALARS = dict(zip("f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 b1".split(), "efdbhiqBHIQ?", strict=True))  # noqa: SIM905


def storage_dtype(storage_class: Global) -> DType:
    """The type in which a storage counts its length. Untyped and quantised ones hold bytes, but for one."""
    name = storage_class.name.rpartition(".")[2]
    if name not in STORAGE_CLASSES and not name.startswith(("Q", "Untyped", "_Untyped")):
        raise ValueError(f"unknown storage class {name!r}")
    return DTYPES[STORAGE_CLASSES.get(name, "int32" if name == "QInt32Storage" else "uint8")]


def call(callee: Any, args: tuple[Any, ...]) -> Any:
    if not isinstance(callee, Global):
        return Instance(callee.class_name if isinstance(callee, Inert) else "object", args=(callee, *args))
    if callee.name in _KNOWN:
        return _KNOWN[callee.name](*args)
    if callee.name.startswith("torch._utils._rebuild_"):
        return Unread(f"tensor made by {callee.name}", "Save it again as an ordinary tensor")
    return Instance(callee.name, args=args)


def from_state(instance: Instance) -> Any:
    """The tensor that an object of PyTorch 0.3 or earlier becomes once it has its state, or None."""
    name, state = instance.class_name, instance.state
    if name.startswith("torch.") and isinstance(state, tuple) and state and isinstance(state[0], StridedTensor):
        if name.endswith(("Parameter", "Variable")):
            return state[0]
        if name.endswith("Tensor") and len(state) == 4:
            return _tensor(*state)
    return None


def _tensor(
    data: StridedTensor,
    offset: int,
    shape: Any,
    strides: Any,
    _requires_grad: bool = False,
    _hooks: Any = None,
    flags: dict[str, bool] | None = None,
    *,
    dtype: DType | None = None,
) -> StridedTensor:
    """A storage arrives as a flat tensor of all its elements."""
    if offset < 0:
        raise ValueError("a view starts before its storage")
    if not data.numel and not shape:  # before PyTorch 0.4, an empty tensor had no dimensions
        shape, strides = (0,), (1,)
    conj, neg = (bool(flags and flags.get(flag)) for flag in ("conj", "neg"))
    return StridedTensor(data.storage, dtype or data.dtype, shape, strides, data.offset + offset, conj=conj, neg=neg)


def _typed_tensor(*args: Any) -> StridedTensor | Unread:
    dtype = args[6]
    if not isinstance(dtype, DType):
        return Unread(f"tensor of type {dtype.name}", "Convert it to a standard type")
    return _tensor(*args[:6], *args[7:], dtype=dtype)


def _subclass(function: Global, cls: Global, args: tuple[Any, ...], state: Any) -> Any:
    if function.name.endswith("_rebuild_wrapper_subclass"):
        return distributed.wrapped_tensor(cls.name, args[1], args[2], state)
    if not function.name.startswith("torch._utils."):
        return Unread(f"tensor subclass ({cls.name})", "Convert it to an ordinary tensor")
    return call(function, args)


def _parameter(data: Any = None, *_: Any) -> Any:
    return Instance("torch.nn.parameter.Parameter") if data is None else data


def _moved_tensor(data: object, dtype: DType, *_: Any) -> StridedTensor | Unread:
    """XLA's tensors are saved as a CPU tensor or an array."""
    if not isinstance(data, StridedTensor) or data.dtype is not dtype:
        return Unread(f"{dtype} tensor stored in another type", "Save it from the CPU")
    return StridedTensor(data.storage, dtype, data.shape, data.strides, data.offset, conj=data.conj, neg=data.neg)


def _numpy_scalar(dtype: Inert, data: Any = b"") -> Any:
    code = _NUMPY_SCALARS.get(dtype.args[0]) if isinstance(dtype.args[0], str) else None
    if code is None:
        return Instance("numpy.generic", args=(dtype, data))
    order = ">" if dtype.state and dtype.state[1] == ">" else "<"
    return struct.unpack(order + code, data.encode() if isinstance(data, str) else data)[0]


def _encoded(text: Any, _encoding: str = "") -> bytes | Instance:
    """Protocol 2 has no bytes, and spells them as Latin-1 text."""
    is_short = isinstance(text, str) and len(text) <= 1 << 16
    return text.encode("latin-1") if is_short else Instance("bytes", args=(text,))


def _object(cls: Any, *args: Any) -> Instance:
    return Instance(getattr(cls, "name", "object"), args=args)


def _compiled(module: Any = None, *_: Any) -> Instance:
    """Some versions pickle it as a call, and others as an ordinary module, whose state then replaces this."""
    return Instance("torch._dynamo.eval_frame.OptimizedModule", {"_modules": {"_orig_mod": module}})


def _traced(attributes: Any, *_: Any) -> Instance:
    return Instance("torch.fx.GraphModule", attributes)


def _unread(kind: str, remedy: str) -> Callable[..., Unread]:
    def make(*args: Any) -> Unread:
        parts = [part for arg in args[:2] for part in (arg[:8] if isinstance(arg, tuple) else [arg])]
        return Unread(kind, remedy, size=sum(part.nbytes for part in parts if isinstance(part, StridedTensor)))

    return make


_KNOWN: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.nn.parameter.Parameter": _parameter,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.tensor._rebuild_from_type": _subclass,
    "torch._utils._rebuild_wrapper_subclass": lambda cls, *_: Unread(f"tensor subclass ({cls.name})", "Convert it"),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _moved_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": _moved_tensor,
    "torch._utils._rebuild_qtensor": _unread("quantised tensor", "Save the model from before quantisation"),
    "torch._utils._rebuild_sparse_tensor": _unread("sparse tensor", "Call to_dense() on it before saving"),
    "torch._utils._rebuild_nested_tensor": _unread("nested tensor", "Pad it to an ordinary tensor before saving"),
    "torch._utils._rebuild_meta_tensor_no_storage": _unread("meta tensor with no data", "Save the model once loaded"),
    "torch.nn.parameter.UninitializedParameter": _unread("lazy parameter with no data", "Run the model before saving"),
    "torch.nn.parameter.UninitializedBuffer": _unread("lazy buffer with no data", "Run the model before saving"),
    "torch._dynamo.eval_frame.OptimizedModule": _compiled,
    "torch.fx.graph_module.reduce_graph_module": _traced,
    "torch.fx.graph_module.deserialize_graphmodule": _traced,
    "torch.Size": tuple,
    "torch.jit._pickle.restore_type_tag": lambda value, _: value,
    "_codecs.encode": _encoded,
    **dict.fromkeys(("dill._dill._load_type", "dill.dill._load_type"), lambda name: Global(f"builtins.{name:.100}")),
    **dict.fromkeys(("copyreg._reconstructor", "copy_reg._reconstructor", "copyreg.__newobj__"), _object),
    **{f"numpy.{core}.multiarray.scalar": _numpy_scalar for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray._reconstruct": _object for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": lambda *a: Instance("numpy.ndarray", args=a) for core in ("core", "_core")},
}
