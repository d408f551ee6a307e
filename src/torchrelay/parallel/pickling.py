"""Pickles a module for the workers, less its tensors, which travel on their own."""

import copyreg
import functools
import importlib
import io
import pickle
import sys
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchrelay._errors import TorchrelayError
from torchrelay._torch import attachment, trees
from torchrelay._torch.tensors import is_plain
from torchrelay.parallel import ambient, origins, patches
from torchrelay.parallel.ambient import Binding

# The module's own hooks run around the parallel call, in the caller.
_ROOT_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

# Classes that went by value (a script's or a notebook's) come back by their id in the caller. By value again,
# cloudpickle would overwrite the caller's methods with copies that see copies of its globals.
_classes_by_id: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_ids_by_class: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


@dataclass
class Snapshot:
    """A pickled module, and what the pickle was made from."""

    data: bytes
    tensors: list[Tensor]
    objects: list[Any]
    code: list[Any]  # the layers' classes, and the classes and functions that went by value
    bindings: list[Binding]


class Opened(NamedTuple):
    """A snapshot, as a worker has it."""

    module: nn.Module
    combine: Any
    settings: list[Binding]  # to be set whenever it runs, as the next are
    patches: list[Binding]
    objects: list[Any]  # all that it consists of


def is_mirrorable(value: Any) -> bool:
    """Whether a storage, a shape and strides are all there is to this tensor's numbers."""
    return is_plain(value) and not (value.is_sparse or value.is_conj() or value.is_neg())


class _Globals:
    def __init__(self, module: Any) -> None:
        self._module = module

    def __reduce__(self) -> Any:
        return vars, (self._module,)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self.code: list[Any] = []  # the classes and functions that went by value
        self.named: list[Any] = []  # and those that went by name

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            with attachment.plain(value):
                return self.reduce_module(value)
        if isinstance(value, ModuleType) and type(value) is not ModuleType and value.__name__ in sys.modules:
            return importlib.import_module, (value.__name__,)  # torch.backends.cudnn and its like
        if isinstance(value, FunctionType) and origins.is_patch(value, sys.modules.get(value.__module__)):
            reduced = self._dynamic_function_reduce(value)  # By name, a worker would get the function that it wraps.
        else:
            reduced = super().reducer_override(value)
        if not isinstance(value, type | FunctionType):
            return reduced
        if reduced is NotImplemented:
            self.named.append(value)
            return reduced
        if isinstance(value, FunctionType) and origins.is_library(home := sys.modules.get(origins.author(value))):
            # A closure that a library made, such as a hook, must see the library's own globals and not copies.
            make, (code, _, *arguments), (attributes, slots), *rest = reduced
            return make, (code, _Globals(home), *arguments), (attributes, slots | {"__globals__": {}}), *rest
        self.code.append(value)
        return reduced

    def reduce_module(self, module: nn.Module) -> Any:
        if not parametrize.is_parametrized(module):
            return module.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        base: Any = type(module).__bases__[0]  # torch's generated subclass refuses to be pickled.
        return copyreg._reconstructor, (base, object, None), base.__getstate__(module), None, None, _reparametrize  # type: ignore[attr-defined]

    def finish(self) -> bytes:
        classes = {id(item): item for item in self.code if isinstance(item, type)}
        _classes_by_id.update(classes)
        self.dump(classes)
        return self.file.getvalue()


class _ModulePickler(_Pickler):
    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.root = root
        self.tensors: dict[int, Tensor] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        if is_mirrorable(value):
            self.tensors[id(value)] = value
            return id(value)
        if value.requires_grad:
            raise TypeError(f"the gradient of a {type(value).__name__} of layout {value.layout} cannot be summed")
        return None

    def reduce_module(self, module: nn.Module) -> Any:
        reduced = super().reduce_module(module)
        if module is self.root and len(reduced) > 2 and isinstance(reduced[2], dict):
            return *reduced[:2], reduced[2] | {name: OrderedDict() for name in _ROOT_HOOKS}, *reduced[3:]
        return reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Mapping[int, Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, key: int) -> Tensor:
        return self._tensors[key]

    def finish(self) -> list[type]:
        """The classes that came by value."""
        classes = self.load()
        _ids_by_class.update({cls: key for key, cls in classes.items()})
        return list(classes.values())


class _ReplyPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _ids_by_class:
            return _callers_class, (_ids_by_class[value],)
        return super().reducer_override(value)


def take_snapshot(module: nn.Module, combine: Any) -> Snapshot:
    classes = [*{base: None for layer in module.modules() for base in type(layer).__mro__}, Tensor]
    pickler = _ModulePickler(module)
    try:
        pickler.dump((module, combine))
        functions = [item for item in pickler.code if isinstance(item, FunctionType)]
        imported = [cls for cls in classes if cls not in pickler.code]
        around = ambient.Surroundings(imported, functions + pickler.named, functools.partial(_code_in, module))
        described = [Binding(owner, name, patches.describe(value)) for owner, name, value in around.imported]
        pickler.dump((around.settings, around.patches, described, ambient.registries()))
        pickler.dump([(tensor, vars(tensor)) for tensor in pickler.tensors.values()])
        data = pickler.finish()
    except Exception as error:
        raise TorchrelayError(
            f"{_culprit(module, combine)} cannot be sent to the other replicas: {error}. Keep it outside the "
            "parallelized module, or leave it out in the owner's __getstate__."
        ) from error
    objects = [item for _, item in pickler.memo.copy().values()]
    return Snapshot(data, list(pickler.tensors.values()), objects, [*{*pickler.code, *classes}], around.watched())


def open_snapshot(data: bytes, tensors: Mapping[int, Tensor]) -> Opened:
    patches.enforce([])  # Names in the pickle mean what they do after a plain import.
    unpickler = _Unpickler(data, tensors)
    module, combine = unpickler.load()
    settings, sent, described, registries = unpickler.load()
    ambient.fill_registries(registries)
    for tensor, attributes in unpickler.load():
        vars(tensor).update(attributes)
    # The next pickle that holds one of these classes will give it methods that see that pickle's globals.
    for cls in unpickler.finish():
        settings += [Binding(cls, name, value) for name, value in vars(cls).items()]
    return Opened(module, combine, settings, sent + patches.missing(described), list(unpickler.memo.copy().values()))


def dump_order(value: Any) -> bytes:
    """Pickle the arguments of a call, less their tensors, for a worker."""
    pickler = _Pickler()
    try:
        pickler.dump(value)
    except Exception as error:
        raise TorchrelayError(
            f"An argument cannot be sent to the other replicas: {error}. Pass only what can be pickled."
        ) from error
    return pickler.finish()


def load_order(data: bytes) -> Any:
    unpickler = _Unpickler(data, {})
    value = unpickler.load()
    unpickler.finish()
    return value


def dump_reply(value: Any) -> bytes:
    """Pickle a worker's value for the caller, who needs only `pickle.loads`."""
    pickler = _ReplyPickler()
    pickler.dump(value)
    return pickler.file.getvalue()


def _callers_class(key: int) -> type:
    return _classes_by_id[key]


def _reparametrize(module: Any, state: Any) -> None:
    module.__setstate__(state)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)


class _ShallowPickler(_ModulePickler):
    """Stops at the module's layers, so that a failure belongs to the one value that it was given."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        self._layers = {id(layer) for layer in root.modules()}

    def persistent_id(self, value: Any) -> int | None:
        return 0 if id(value) in self._layers else super().persistent_id(value)


def _code_in(module: nn.Module, value: Any) -> list[Any] | None:
    """The functions and classes that `value` holds, or `None` if it cannot be sent."""
    if type(value) in trees.SCALARS:
        return []
    pickler = _ShallowPickler(module)
    try:
        pickler.dump(value)
    except Exception:
        return None
    return pickler.code + pickler.named


def _culprit(module: nn.Module, combine: Any) -> str:
    suspects: list[tuple[str, Any]] = [("The `combine` rule", combine)]
    for path, layer in module.named_modules():
        with attachment.plain(layer):
            attributes = {**layer._parameters, **layer._buffers, **vars(layer)}
        prefix = f"{path}." if path else ""
        suspects += [
            (f"The attribute {prefix + k!r}", v) for k, v in attributes.items() if path or k not in _ROOT_HOOKS
        ]
        if isinstance(layer, torch.jit.ScriptModule):
            return f"The TorchScript layer {path!r}"
        cls = parametrize.type_before_parametrizations(layer)
        for method in vars(cls).values():
            if isinstance(method, FunctionType) and cls.__module__ == "__main__":
                names = ambient.global_names(method.__code__) & method.__globals__.keys()
                suspects += [(f"The global {n!r} in {method.__qualname__}", method.__globals__[n]) for n in names]
        suspects.append((f"The class {cls.__qualname__}, or something that its methods use,", cls))
    return next((description for description, value in suspects if _code_in(module, value) is None), "The module")
