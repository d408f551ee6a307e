"""The Python form of Lua values. Tables are plain lists and dicts, and tensors are plain arrays that view a Storage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike, NDArray

from torchrelay.formats.core import storage as stored

Array = NDArray[Any]

NIL, NUMBER, STRING, TABLE, OBJECT, BOOLEAN, OLDEST_FUNCTION, OLD_FUNCTION, FUNCTION = range(9)

ELEMENTS: dict[str, np.dtype[Any]] = {
    "Byte": np.dtype("u1"),
    "Char": np.dtype("i1"),
    "Short": np.dtype("<i2"),
    "Int": np.dtype("<i4"),
    "Long": np.dtype("<i8"),
    "Half": np.dtype("<f2"),
    "Float": np.dtype("<f4"),
    "Double": np.dtype("<f8"),
}


def class_prefix(element: str, cuda: bool) -> str:
    """The name of a tensor or storage class, less its last word."""
    return f"torch.Cuda{'' if element == 'Float' else element}" if cuda else f"torch.{element}"


# Such as "torch.CudaLong": ("Long", True)
PREFIXES = {class_prefix(element, cuda): (element, cuda) for element in ELEMENTS for cuda in (False, True)}
TIMER = "torch.Timer"  # which nn.Profile saves, with no body
OPENCL = "torch.Cl"  # cltorch has only floats
PREFIXES[OPENCL] = "Float", True


class Storage(np.ndarray[Any, np.dtype[Any]]):
    """A Torch7 storage: a flat array, which is the `base` of every tensor that views it. `cuda` marks a GPU class.

    Example:
        size = np.array([2, 3]).view(torch7.Storage)  # saved as a torch.LongStorage
    """

    cuda = False
    opencl = False  # its GPU class is cltorch's
    _absent = False  # it only carries the class of an empty tensor that has no storage
    _origin: stored.Storage | None = None  # where its bytes can be read without touching mapped pages

    def __array_finalize__(self, parent: Any) -> None:
        self.cuda = getattr(parent, "cuda", False) is True
        self.opencl = getattr(parent, "opencl", False) is True

    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return result[()] if return_scalar else result


def storage_of(tensor: object) -> Storage | None:
    """The Torch7 storage that an array views, if any."""
    base = tensor
    while isinstance(base, np.ndarray) and not isinstance(base, Storage):
        base = base.base
    return base if isinstance(base, Storage) else None


def empty_tensor(dtype: DTypeLike, prefix: str = "torch.Float") -> Array:
    """A tensor with no dimensions and no storage, on the device of the class `prefix`."""
    marker = Storage(0, dtype)
    marker.cuda, marker.opencl, marker._absent = PREFIXES[prefix][1], prefix == OPENCL, True
    return np.ndarray(0, dtype, marker)


def is_tensor(value: object) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and not isinstance(value, Storage)


def placement(tensor: Array, flat: Array) -> tuple[int, tuple[int, ...]] | None:
    """The offset and strides, in elements, at which `tensor` views `flat`. None if Torch7 cannot express them."""
    size = tensor.itemsize
    start = tensor.__array_interface__["data"][0] - flat.__array_interface__["data"][0]
    if tensor.dtype != flat.dtype or not flat.flags.c_contiguous:
        return None
    if not tensor.size:
        return 0, ()
    if any(step < 0 or step % size for step in (start, *tensor.strides)):
        return None
    return start // size, tuple(step // size for step in tensor.strides)


def to_floats(array: Array) -> tuple[Array, int]:
    """A contiguous float32 copy, and how many numbers became infinite in it, as they do in Torch7's `:float()`."""
    with np.errstate(over="ignore"):
        floats = np.array(array, np.float32, order="C")
    infinite = np.count_nonzero(np.isinf(floats)) if array.dtype == np.float64 else 0
    return floats, int(infinite and infinite - np.count_nonzero(np.isinf(array)))


def is_data_parallel(class_name: str) -> bool:
    return "DataParallel" in class_name and class_name.rpartition(".")[2] not in ("Basic", "Threads")


class Object:
    """An instance of a Lua class, which is never loaded or run. Its `fields` are also attributes and items.

    `preamble` is the value that a few classes write ahead of their fields, such as a DataParallelTable's GPU list.

    Example:
        layer = torch7.Object("nn.Linear", {"weight": np.ones((2, 3), np.float32)})
        layer.weight.shape  # (2, 3)
    """

    __slots__ = ("class_name", "class_version", "fields", "preamble")

    def __init__(
        self, class_name: str, fields: dict[Any, Any] | None = None, *, class_version: int = 1, preamble: Any = None
    ) -> None:
        self.class_name, self.class_version, self.preamble = class_name, class_version, preamble
        self.fields = {} if fields is None else fields

    def __getattr__(self, name: str) -> Any:
        # The slots are still unset while an instance is being copied or unpickled.
        if name not in Object.__slots__ and name in self.fields:
            return self.fields[name]
        raise AttributeError(f"this Torch7 object has no field {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Object.__slots__:
            object.__setattr__(self, name, value)
        else:
            self.fields[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        del self.fields[name]

    def __getitem__(self, key: Any) -> Any:
        return self.fields[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.fields[key] = value

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fields)

    def __dir__(self) -> list[str]:
        return [*Object.__slots__, *(key for key in self.fields if isinstance(key, str))]

    def __repr__(self) -> str:
        return f"<{self.class_name!r} with fields {[key for key in self.fields if isinstance(key, str)]}>"


@dataclass(eq=False, repr=False)
class Function:
    """A Lua function: bytecode that is never run, its upvalues, and the `tag` of its record (6, 7 or 8).

    Example:
        torch7.save("closure.t7", torch7.Function(b"\\x1bLJ", upvalues={}))
        assert torch7.load("closure.t7").bytecode == b"\\x1bLJ"
    """

    bytecode: bytes
    upvalues: Any
    tag: int = FUNCTION

    def __repr__(self) -> str:
        return f"<Lua function of {len(self.bytecode)} bytes>"


@dataclass(frozen=True, eq=False)
class Key:
    """Stands for a key that a dict cannot hold: a table, a tensor, or a boolean beside the number that equals it.

    Like Lua, it compares its `value` by identity.

    Example:
        table = {1: "one", torch7.Key(True): "true"}
        table[torch7.Key(True)]  # "true"
    """

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and other.value is self.value


class Several(list[Any]):
    """The values of a file that holds more than one, written one after another. In a key, they count from 1.

    Example:
        torch7.save("two.t7", torch7.Several([{"lr": 0.1}, {"epoch": 3}]))
        options, state = torch7.load("two.t7")
    """


class TdsHash(dict[Any, Any]):
    """A `tds.Hash`.

    Example:
        torch7.save("words.t7", torch7.TdsHash({"the": 1}))
    """


class TdsVec(list[Any]):
    """A `tds.Vec`.

    Example:
        torch7.save("words.t7", torch7.TdsVec(["the", "a"]))
    """


@dataclass(eq=False)
class TdsCounter:
    """A `tds.AtomicCounter`.

    Example:
        torch7.save("count.t7", torch7.TdsCounter(3))
    """

    value: int


def entries(value: object) -> list[tuple[Any, Any]]:
    """The keys and values directly inside a table or an object, with Lua's list positions."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value, 1))
    return list(value.fields.items()) if isinstance(value, Object) else []


def sequence(table: object) -> list[Any]:
    """What Lua's `ipairs` visits."""
    if isinstance(table, list):
        return table
    found: list[Any] = []
    while isinstance(table, dict) and len(found) + 1 in table:
        found.append(table[len(found) + 1])
    return found


_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def walk(root: object) -> Iterator[Any]:
    """Every value that has an identity, once. The caller may change each one before its content is looked at."""
    seen: dict[int, Any] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, dict):
            pending += value
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Object):
            pending += value.preamble, value.fields
        elif isinstance(value, Function):
            pending.append(value.upvalues)
        elif isinstance(value, Key):
            pending.append(value.value)


def substitute(root: Any, replacements: dict[int, Any]) -> Any:
    """Put `replacements[id(old)]` wherever `old` occurs, in place. The caller keeps every `old` alive."""

    def new(value: Any) -> Any:
        if isinstance(value, Key):
            return Key(new(value.value))
        return replacements.get(id(value), value)

    root = new(root)
    for value in walk(root):
        if isinstance(value, dict):
            pairs = [(new(key), new(item)) for key, item in value.items()]
            value.clear()
            value.update(pairs)
        elif isinstance(value, list):
            value[:] = map(new, value)
        elif isinstance(value, Object):
            value.preamble = new(value.preamble)
        elif isinstance(value, Function):
            value.upvalues = new(value.upvalues)
    return root
