"""Pickles a module for the workers, less its tensors, which travel on their own."""

import copyreg
import functools
import importlib
import inspect
import io
import pickle
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchrelay._errors import TorchrelayError
from torchrelay._torch import attachment, private, trees
from torchrelay._torch.tensors import is_dense, is_dtensor
from torchrelay.parallel import origins
from torchrelay.parallel.state.watch import Inventory
from torchrelay.parallel.workers import bulk, dependencies, patches
from torchrelay.parallel.workers.dependencies import Binding

_ROOT_HOOKS = private.CALL_HOOK_TABLES  # The module's own hooks run around the parallel call, in the caller.
_WITHHELD = "withheld"
_TRANSPARENT = (
    *trees.SCALARS,
    nn.Module,
    Tensor,
    dict,
    list,
    tuple,
    set,
    deque,
    type,
    FunctionType,
    MethodType,
    CellType,
)
_MOST_ATTEMPTS = 2  # to leave bulky values out. One that a __getstate__ makes anew each time can never be named.

# Classes that went by value (a script's or a notebook's) come back by their id in the caller. By value again,
# cloudpickle would overwrite the caller's methods with copies that see copies of its globals.
_classes_by_id: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_operators: set[private.CustomOp] = set()  # in a worker, the script's. torch does not keep them alive.
_ids_by_class: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


class Opened(NamedTuple):
    """A pickled module, as a worker has it."""

    module: nn.Module
    combine: Any
    settings: list[Binding]  # to be set whenever it runs, as the next are
    patches: list[Binding]
    inventory: Inventory


class _Globals:
    def __init__(self, module: Any) -> None:
        self._module = module

    def __reduce__(self) -> Any:
        return vars, (self._module,)


class _CompiledCall:
    """Unpickles as what `module.compile()` makes."""

    def __init__(self, module: nn.Module, compiler: Any) -> None:
        self._arguments = module, dump_compiler(compiler)

    def __reduce__(self) -> Any:
        return _compiled_call, self._arguments


def _compiled_call(module: nn.Module, recipe: bytes) -> Any:
    return private.compiled_call(module, load_compiler(recipe))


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
        if isinstance(value, private.CustomOp):
            return private.reduce_custom_op(value)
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
        self.dump(dependencies.registries(self.code + self.named))
        classes = {id(item): item for item in self.code if isinstance(item, type)}
        _classes_by_id.update(classes)
        self.dump(tuple(classes.items()))
        return self.file.getvalue()


class _ModulePickler(_Pickler):
    def __init__(self, root: nn.Module, needed: Collection[int] | None) -> None:
        super().__init__()
        self.root = root
        self.tensors: dict[int, Tensor] = {}
        self.withheld: dict[int, Any] = {}
        self.generators: list[Any] = []  # They cannot be pickled, but can be watched.
        self._needed = needed

    def persistent_id(self, value: Any) -> int | str | None:
        if self._needed is not None and bulk.is_bulky(value) and id(value) not in self._needed:
            self.withheld[id(value)] = value
            return _WITHHELD
        if not isinstance(value, Tensor):
            return None
        if is_dense(value):
            self.tensors[id(value)] = value
            return id(value)
        if is_dtensor(value):  # It is FSDP2's, and so there are no workers.
            return _WITHHELD
        if value.requires_grad:
            raise TypeError(f"the gradient of a {type(value).__name__} of layout {value.layout} cannot be summed")
        return None

    def reduce_module(self, module: nn.Module) -> Any:
        reduced = super().reduce_module(module)
        if len(reduced) < 3 or not isinstance(state := reduced[2], dict):
            return reduced
        if module is self.root:
            state = state | {name: OrderedDict() for name in _ROOT_HOOKS}
        elif compiler := private.compiler_of(module):
            with suppress(TorchrelayError):  # Its back end cannot be pickled, and so the workers go without.
                state = state | {private.COMPILED_CALL: _CompiledCall(module, compiler)}
        return *reduced[:2], state, *reduced[3:]


class _LenientPickler(_ModulePickler):
    """Leaves out each object that cannot be pickled, and all that it holds, which another thread may be using."""

    def __init__(self, root: nn.Module, needed: Collection[int] | None) -> None:
        super().__init__(root, needed)
        self._picklable: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | str | None:
        if not isinstance(value, _TRANSPARENT) and id(value) not in self._picklable:
            trial = _ShallowPickler(self.root, self._needed)
            try:
                trial.dump(value)
            except Exception:
                if inspect.isgenerator(value):
                    self.generators.append(value)
                return _WITHHELD
            self._picklable |= trial.memo.copy()
        return super().persistent_id(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Mapping[int, Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, key: int | str) -> Any:
        return bulk.Withheld() if isinstance(key, str) else self._tensors[key]

    def finish(self) -> list[type]:
        """The classes that came by value."""
        dependencies.fill_registries(self.load())
        classes = dict(self.load())
        _ids_by_class.update({cls: key for key, cls in classes.items()})
        return list(classes.values())


class _ReplyPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _ids_by_class:
            return _callers_class, (_ids_by_class[value],)
        return super().reducer_override(value)


def take_inventory(module: nn.Module, combine: Any, *, send: bool) -> Inventory:
    """Pickle the module, and note what it consists of. Unless it is to be sent, a part that fails is no error."""
    try:
        return _without_bulk(_ModulePickler, module, combine)
    except Exception as error:
        if not send:
            return _without_bulk(_LenientPickler, module, combine)
        raise TorchrelayError(
            f"{_culprit(module, combine)} cannot be sent to the other replicas: {error}. Keep it outside the "
            "parallelized module, or leave it out in the owner's __getstate__."
        ) from error


def _without_bulk(kind: type[_ModulePickler], module: nn.Module, combine: Any) -> Inventory:
    needed = {id(tensor): tensor for tensor in bulk.tensors_of_layers(module)}
    for _ in range(_MOST_ATTEMPTS):
        inventory, more = _pickle_module(kind, module, combine, needed)
        if not more:
            return inventory
        needed |= {key: inventory.withheld[key] for key in more}
    return _pickle_module(kind, module, combine, None)[0]


def _pickle_module(
    kind: type[_ModulePickler], module: nn.Module, combine: Any, needed: Collection[int] | None
) -> tuple[Inventory, set[int]]:
    """Bulky values are withheld, unless `needed` is `None` or has them. Also returns those that the code reads."""
    classes = [*{base: None for layer in module.modules() for base in type(layer).__mro__}, Tensor]
    pickler = kind(module, needed)
    pickler.dump([op for op, home in private.custom_ops().items() if home == "__main__"])
    pickler.dump((module, combine))
    functions = [item for item in pickler.code if isinstance(item, FunctionType)]
    imported = [cls for cls in classes if cls not in pickler.code]
    by_value = [cls for cls in pickler.code if isinstance(cls, type)]
    around = dependencies.CodeDependencies(
        imported, functions + pickler.named, functools.partial(_code_in, module, needed)
    )
    described = [Binding(owner, name, patches.describe(value)) for owner, name, value in around.imported]
    pickler.dump((tuple(around.settings), tuple(around.patches), tuple(described)))
    pickler.dump(tuple((tensor, vars(tensor)) for tensor in pickler.tensors.values()))
    data, objects = pickler.finish(), [item for _, item in pickler.memo.copy().values()] + around.blanks
    objects += pickler.generators
    variables = _variables(pickler.code, around.watched())
    code = [*pickler.code, *around.users_functions(), *_classes_in(around.settings), Tensor]
    inventory = Inventory(data, list(pickler.tensors.values()), objects, code, variables, pickler.withheld)
    return inventory, bulk.needed(inventory, around, by_value) if pickler.withheld else set()


def _variables(code: Iterable[Any], bindings: Iterable[Binding]) -> list[tuple[Mapping[str, Any], str]]:
    functions = (item for item in code if isinstance(item, FunctionType))
    of_functions = [(f.__globals__, name) for f in functions for name in dependencies.global_names(f.__code__)]
    return [*((vars(owner), name) for owner, name, _ in bindings), *of_functions]


def _classes_in(bindings: Iterable[Binding]) -> list[Any]:
    return [binding.owner for binding in bindings if isinstance(binding.owner, type)]


def open_inventory(data: bytes, tensors: Mapping[int, Tensor]) -> Opened:
    patches.enforce([])  # Names in the pickle mean what they do after a plain import.
    unpickler = _Unpickler(data, tensors)
    _operators.update(unpickler.load())
    module, combine = unpickler.load()
    settings, sent, described = map(list, unpickler.load())
    for tensor, attributes in (inventoried := unpickler.load()):
        vars(tensor).update(attributes)
    # The next pickle that holds one of these classes will give it methods that see that pickle's globals.
    for cls in unpickler.finish():
        settings += [Binding(cls, name, value) for name, value in vars(cls).items()]
    objects = list(unpickler.memo.copy().values())
    own = [
        f for f in objects if isinstance(f, FunctionType) and not origins.file_of(sys.modules.get(origins.author(f)))
    ]
    code = _classes_in(settings) + [f for f in objects if isinstance(f, FunctionType) and not origins.is_librarys(f)]
    inventory = Inventory(b"", [tensor for tensor, _ in inventoried], objects, code, _variables(own, settings))
    return Opened(module, combine, settings, sent + patches.missing(described), inventory)


def dump_arguments(value: Any) -> bytes:
    """Pickle the arguments of a call, less their tensors, for a worker."""
    if plain := _plainly_pickled(value):
        return plain + 2 * pickle.dumps(())  # no registries, and no classes
    pickler = _Pickler()
    try:
        pickler.dump(value)
    except Exception as error:
        raise TorchrelayError(
            f"An argument cannot be sent to the other replicas: {error}. Pass only what can be pickled."
        ) from error
    return pickler.finish()


def load_arguments(data: bytes) -> Any:
    unpickler = _Unpickler(data, {})
    value = unpickler.load()
    unpickler.finish()
    return value


def dump_compiler(compiler: Any) -> bytes:
    return dump_arguments(private.compiler_recipe(compiler))


@functools.lru_cache(maxsize=16)
def load_compiler(recipe: bytes) -> Any:
    """One for each recipe, since compiled code is cached by the identity of its back end."""
    return load_arguments(recipe)()


def dump_reply(value: Any) -> bytes:
    """Pickle a worker's value for the caller, who needs only `pickle.loads`."""
    if plain := _plainly_pickled(value):
        return plain
    pickler = _ReplyPickler()
    pickler.dump(value)
    return pickler.file.getvalue()


def _plainly_pickled(value: Any) -> bytes | None:
    """Most calls pass only tensors and numbers in stock containers, which need none of cloudpickle's slow look-ups."""
    if isinstance(value, trees.Template) and all(type(leaf) in trees.SCALARS for leaf in value.objects()):
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            return None if b"__main__" in data else data
    return None


def _callers_class(key: int) -> type:
    return _classes_by_id[key]


def _reparametrize(module: Any, state: Any) -> None:
    module.__setstate__(state)
    private.reinject_parametrizations(module)


class _ShallowPickler(_ModulePickler):
    """Stops at the module's layers, so that a failure belongs to the one value that it was given."""

    def __init__(self, root: nn.Module, needed: Collection[int] | None) -> None:
        super().__init__(root, needed)
        self._layers = {id(layer) for layer in root.modules()}

    def persistent_id(self, value: Any) -> int | str | None:
        return 0 if id(value) in self._layers else super().persistent_id(value)


def _code_in(module: nn.Module, needed: Collection[int] | None, value: Any) -> list[Any] | None:
    """The functions and classes that `value` holds, or `None` if it cannot be sent."""
    if type(value) in trees.SCALARS:
        return []
    pickler = _ShallowPickler(module, needed)
    try:
        pickler.dump(value)
    except Exception:
        return None
    return pickler.code + pickler.named


def _culprit(module: nn.Module, combine: Any) -> str:
    suspects: list[tuple[str, Any]] = [("The `combine` rule", combine)]
    for path, layer in module.named_modules():
        with attachment.plain(layer):
            attributes = {**private.parameter_table(layer), **private.buffer_table(layer), **vars(layer)}
        prefix = f"{path}." if path else ""
        suspects += [
            (f"The attribute {prefix + k!r}", v) for k, v in attributes.items() if path or k not in _ROOT_HOOKS
        ]
        if isinstance(layer, torch.jit.ScriptModule):
            return f"The TorchScript layer {path!r}"
        cls = parametrize.type_before_parametrizations(layer)
        for method in vars(cls).values():
            if isinstance(method, FunctionType) and cls.__module__ == "__main__":
                names = dependencies.global_names(method.__code__) & method.__globals__.keys()
                suspects += [(f"The global {n!r} in {method.__qualname__}", method.__globals__[n]) for n in names]
        suspects.append((f"The class {cls.__qualname__}, or something that its methods use,", cls))
    return next((description for description, value in suspects if _code_in(module, None, value) is None), "The module")
