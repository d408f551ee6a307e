"""Python values as JSON, and back. Tensors and arrays appear in it by name only.

None, booleans, strings, lists and ordinary numbers stand for themselves. Anything else is an object `{tag: content}`.
"""

import base64
import json
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torchrelay._errors import UsageError
from torchrelay.formats.core.dtypes import DTYPES, DType
from torchrelay.formats.core.tensor import LazyTensor, Shape, StridedTensor
from torchrelay.formats.core.tree import Inert, Unread, descendants

if TYPE_CHECKING:
    from numpy.typing import NDArray

Tensor = TypeVar("Tensor")
Keys = tuple[Any, ...]  # an item's name, and the keys that lead from it to a value

DEPTH = 100
_EXACT_INTEGERS = 2**53  # beyond this, many JSON parsers round
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_FACTORIES: dict[str | None, Any] = {None: None, "int": int, "float": float, "list": list, "set": set, "dict": dict}
_BINARY: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
_TAGS = {kind: tag for table in (_COLLECTIONS, _MAPPINGS, _BINARY) for tag, kind in table.items()}
_NUMPY_TYPE = re.compile(r"[<>|]([biufcSU]\d{1,9}|[mM]8(\[\w+\])?)")
_COMPOUNDS = {"sparse": "sparse tensor", "quantized": "quantised tensor", "subclass": "tensor subclass"}
CONSTANTS = frozenset(
    (
        *("qint8", "quint8", "qint32", "quint4x2", "quint2x4", "per_tensor_affine", "per_tensor_symmetric"),
        *("per_channel_affine", "per_channel_symmetric", "per_channel_affine_float_qparams"),
        *("strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"),
    )
)


class Instance(Inert):
    """An object of the user's, such as a dataclass or an enum. Its `state` is the plain data that stands for it."""


@dataclass(eq=False)
class Compound(Unread):
    """A sparse or quantised tensor, or one of a subclass. Only torch can put its `parts` together."""

    form: str
    parts: dict[str, Any]


class Constant(str):
    """One of `CONSTANTS`, which are attributes of torch, where there may be no torch."""


class Size(tuple[int, ...]):
    """A `torch.Size`, where there may be no torch."""


class Device(str):
    """A `torch.device`, where there may be no torch."""


class LazyArray(StridedTensor):
    """A tensor that was saved as a NumPy array."""

    __slots__ = ("array_shape", "array_type")

    def __init__(self, data: StridedTensor, array_type: str, array_shape: Shape) -> None:
        super().__init__(data.storage, data.dtype, data.shape)
        self.array_type, self.array_shape = array_type, array_shape
        if math.prod(array_shape) * _numpy_type(array_type).itemsize != self.nbytes or min(array_shape, default=0) < 0:
            raise ValueError(f"an array's shape does not fit its {self.nbytes} bytes")

    def array(self) -> "NDArray[Any]":
        import numpy as np

        array = np.empty(self.array_shape, self.array_type)
        self.read_into(array.reshape(-1).view(np.uint8).data)
        return array


def spelled(keys: Keys) -> str:
    """The place of a value, as Python would write it."""
    return str(keys[0]) + "".join(f"[{key!r}]" for key in keys[1:])


class UnstorableError(UsageError):
    """An item holds something that no checkpoint can."""


def unstorable(keys: Keys, what: str, remedy: str) -> UnstorableError:
    return UnstorableError(f"{spelled(keys)} cannot be saved: it is {what}. {remedy}.")


class Encoder(Generic[Tensor]):
    """Turns values into JSON, and collects their tensors. `other` gives the JSON of what plain Python cannot."""

    def __init__(self, other: Callable[["Encoder[Tensor]", Any, Keys], Any]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[Hashable, str] = {}
        self._other = other
        self.used: list[str] = []  # the name of the tensor at each place where one was met

    def encode(self, value: Any, keys: Keys) -> Any:
        # Types are compared exactly: an instance of a subclass would come back as something else.
        kind = type(value)
        if value is None or kind is bool or kind is str:
            return value
        if kind is int:
            return value if abs(value) < _EXACT_INTEGERS else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if len(keys) > DEPTH:
            raise unstorable(keys[:4], f"nested more than {DEPTH} deep, or inside itself", "Flatten it")
        if kind is complex:
            return {"complex": self._all((value.real, value.imag), keys)}
        if kind is list:
            return self._all(value, keys)
        if kind is deque:
            return {"deque": [self._all(value, keys), value.maxlen]}
        if kind is range:
            return {"range": self._all((value.start, value.stop, value.step), keys)}
        if isinstance(value, Path):
            return {"path": value.as_posix()}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [self._pairs(value, keys), value.default_factory and value.default_factory.__name__]}
        tag = _TAGS.get(kind)
        if tag in _BINARY:
            return {tag: base64.b64encode(value).decode()}
        if tag in _MAPPINGS:
            return {tag: self._pairs(value, keys)}
        if tag == "tuple":
            return {tag: self._all(value, keys)}
        if tag in _COLLECTIONS:
            return {
                tag: [self._key(each, keys) for each in sorted(value, key=repr)]
            }  # so equal states give equal files
        return self._other(self, value, keys)

    def add(self, tensor: Tensor, identity: Hashable, keys: Keys) -> str:
        """The name under which `tensor` is stored. Tensors of equal `identity` are stored once."""
        if identity not in self._names:
            name = ".".join(map(str, keys)).encode(errors="backslashreplace").decode()
            if name in self.tensors or name == "__metadata__":
                name += f"#{len(self.tensors)}"
            while name in self.tensors:
                name += "#"
            self._names[identity] = name
            self.tensors[name] = tensor
        self.used.append(self._names[identity])
        return self._names[identity]

    def _all(self, values: Iterable[Any], keys: Keys) -> list[Any]:
        return [self.encode(value, (*keys, index)) for index, value in enumerate(values)]

    def _pairs(self, mapping: Mapping[Any, Any], keys: Keys) -> list[Any]:
        return [[self._key(key, (*keys, key)), self.encode(value, (*keys, key))] for key, value in mapping.items()]

    def _key(self, key: Any, keys: Keys) -> Any:
        """A key, or a member of a set. As plain data it must still have a hash."""
        node = self.encode(key, keys)
        if isinstance(node, dict) and re.search(r'(?<!\\)"object": \["[^"]*", (\[|{"dict")', json.dumps(node)):
            raise unstorable(keys, "a key that is itself a set of fields", "Use a tuple or a string as the key")
        return node


def decode(node: Any, tensors: Mapping[str, LazyTensor], depth: int = 0, *, plain: bool = False) -> Any:
    """The value of a node, with lazy tensors. A malformed one raises `ValueError`, `TypeError` or `KeyError`.

    With `plain`, an object of the user's is the plain data that stands for it, and otherwise an `Instance`.
    """
    if not isinstance(node, list | dict):
        return node
    if depth > DEPTH + 1:
        raise ValueError(f"values are nested more than {DEPTH} deep")

    def inner(child: Any) -> Any:
        return decode(child, tensors, depth + 1, plain=plain)

    if isinstance(node, list):
        return [inner(child) for child in node]
    [(tag, content)] = node.items()
    match tag, content:
        case "tensor", str(name):
            return tensors[name]
        case _, list(pairs) if tag in _MAPPINGS:
            return _MAPPINGS[tag]({inner(key): inner(value) for key, value in pairs})
        case _, list(values) if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(inner, values))
        case _, str(text) if tag in _BINARY:
            return _BINARY[tag](base64.b64decode(text, validate=True))
        case "defaultdict", [list(pairs), factory]:
            return defaultdict(_FACTORIES[factory], {inner(key): inner(value) for key, value in pairs})
        case "deque", [list(values), limit]:
            return deque(map(inner, values), limit)
        case "int", str(text):
            return int(text, 16)
        case "float", "nan" | "inf" | "-inf":
            return float(content)
        case "complex", [real, imaginary]:
            return complex(inner(real), inner(imaginary))
        case "range", [start, stop, step]:
            return range(inner(start), inner(stop), inner(step))
        case "path", str(text):
            return Path(text)
        case "torch.Size", list(sizes) if all(type(size) is int for size in sizes):
            return Size(sizes)
        case "torch.device", str(name) if re.fullmatch(r"[a-z_]+(:(0|[1-9][0-9]{0,2}))?", name):
            return Device(name)
        case "torch.dtype", str(name):
            return DTYPES[name]
        case "torch.constant", str(name) if name in CONSTANTS:
            return Constant(name)
        case "object", [str(name), state]:
            return inner(state) if plain else Instance(name, inner(state))
        case "compound", [str(form), {"dict": _} as table]:
            parts = inner(table)
            size = sum(part.nbytes for part in descendants(parts) if isinstance(part, LazyTensor))
            return Compound(_COMPOUNDS[form], "Save a model that has ordinary tensors", form, parts, size=size)
        case "numpy.ndarray", [str(name), str(array_type), list(shape)] if all(type(size) is int for size in shape):
            if isinstance(data := tensors[name], StridedTensor):
                return LazyArray(data, array_type, tuple(shape))
        case "numpy.generic", [str(text), str(array_type)]:
            import numpy as np

            [scalar] = np.frombuffer(base64.b64decode(text, validate=True), _numpy_type(array_type))
            return scalar
    raise ValueError(f"a value has the unknown form {tag!r}")


def array_storage_type(array_type: Any) -> DType | None:
    """The element type that holds a NumPy type's values as they are, if there is one. Others are kept as bytes."""
    return DTYPES.get(array_type.name) if array_type.str[0] != ">" else None


def is_storable(array_type: Any) -> bool:
    return _NUMPY_TYPE.fullmatch(array_type.str) is not None and array_type == array_type.str


def _numpy_type(text: str) -> Any:
    import numpy as np

    # Only types without pointers may be filled from a file.
    if not _NUMPY_TYPE.fullmatch(text):
        raise ValueError(f"an array has the unknown type {text!r}")
    return np.dtype(text)
