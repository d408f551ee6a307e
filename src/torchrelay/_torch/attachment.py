"""Puts an engine on a module without changing its class, and takes it off for copies and pickles."""

import copy
import functools
import inspect
import pkgutil
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchrelay._frameworks import ADAPTERS, NAMED_ADAPTERS
from torchrelay._torch import private

_KEY = "_torchrelay"
# Python and torch look these up on the instance before the class.
_COPY_METHODS = ("__getstate__", "__reduce_ex__", "__deepcopy__", private.REPLICATE_METHOD)
_repairs = WeakIdKeyDictionary()


class Adapter:
    """Fits the modules of one library to the engine. It must not refer to the module."""

    local_methods: tuple[str, ...] = ()  # Those run on one device, unless they are among the user's `methods`.

    def __init__(self, module: nn.Module, *, sharded: bool) -> None:
        pass

    def split_rules(self, given: Any) -> Any:
        return given

    def combine_rules(self, given: Any) -> Any:
        return given

    def prepare(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """In the caller: the keyword arguments to cut into shards, or `None` to run this call on one device."""
        return kwargs

    def on_replica(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        """What the replicas run in place of `forward`. It travels to the workers with the module."""
        return forward

    def method_rules(
        self, module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], split: Any, combine: Any
    ) -> tuple[Any, Any]:
        """In the caller: the rules for a call of one of `methods`. Raises `CannotCut` if there are none."""
        return split, combine

    @staticmethod
    def run_method(name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """How a replica calls one of `methods`."""
        return method(*args, **kwargs)


def names_adapter(combine: Any) -> bool:
    return isinstance(combine, str) and combine in NAMED_ADAPTERS


def adapters_for(module: nn.Module, combine: Any, *, sharded: bool) -> list[Adapter]:
    wanted = {NAMED_ADAPTERS[combine]} if names_adapter(combine) else set()
    for place, adapter in ADAPTERS.items():
        library, _, name = place.partition(":")
        if (base := getattr(sys.modules.get(library), name, None)) and any(
            isinstance(x, base) for x in module.modules()
        ):
            wanted.add(adapter)
    return [pkgutil.resolve_name(adapter)(module, sharded=sharded) for adapter in sorted(wanted, reverse=True)]


class ModuleRef:
    """Refers to a module from inside its own attributes, without the cycle that would keep it alive after `del`."""

    def __init__(self, module: nn.Module, adapters: Sequence[Adapter] = (), forward: Any = None) -> None:
        """`forward` takes the place of the module's own."""
        self.adapters = adapters
        self._class, self._attributes = type(module), vars(module)
        self._own_forward = forward or self._attributes.get("forward")
        self._ref = weakref.ref(module, self._on_death)
        self._heir: nn.Module | None = None

    def __call__(self) -> nn.Module:
        module = self._ref()
        if module is None:  # Somebody has kept only its `forward`.
            if self._heir is None:
                self._heir = object.__new__(self._class)
                object.__setattr__(self._heir, "__dict__", self._attributes)
            return self._heir
        return module

    def plain_forward(self) -> Callable[..., Any]:
        """What each replica runs."""
        forward = own = self.own_forward()
        for adapter in self.adapters:
            forward = adapter.on_replica(self(), forward)
        if forward is not own:
            vars(forward)["__wrapped__"] = own  # A worker's `generate` goes by the signature of `forward`.
        return forward

    def own_forward(self) -> Callable[..., Any]:
        """Looked up anew at each call, as the workers do."""
        if self._own_forward is not None:
            return self._own_forward
        module = self()
        return type(module).forward.__get__(module)

    def call_own_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """After a graph break, `torch.compile` would look a bound `forward` up again by its name, and find ours."""
        if self._own_forward is not None:
            return self._own_forward(*args, **kwargs)
        module = self()
        return type(module).forward(module, *args, **kwargs)

    def _on_death(self, _: object) -> None:
        if (attachment := self._attributes.get(_KEY)) is not None:
            _detach(self._attributes)
            attachment.engine.release()


class _Attachment:
    def __init__(self, module: ModuleRef, engine: Any, may_drop_outputs: bool) -> None:
        def spread(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            for adapter in module.adapters:
                if (prepared := adapter.prepare(module(), args, kwargs)) is None:
                    return _call_paused(engine, module.own_forward(), *args, **kwargs)
                kwargs = prepared
            return engine(*args, **kwargs)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if engine.is_bypassed():  # `torch.compile` follows this.
                own = module.call_own_forward
                return engine.run_plain(args, kwargs, own) if may_drop_outputs else own(*args, **kwargs)
            return (torch.compiler.disable(spread) if torch.compiler.is_compiling() else spread)(args, kwargs)

        self.module, self.engine = module, engine
        self.ours: dict[str, Any] = {name: functools.partial(_call_plain, module, name) for name in _COPY_METHODS}
        self.ours["forward"] = _described_as(module().forward, forward)
        for name in (name for adapter in module.adapters for name in adapter.local_methods):
            if callable(getattr(type(module()), name, None)):
                self.ours[name] = _described_as(getattr(module(), name), functools.partial(_call_method, module, name))
        self.theirs = {name: vars(module())[name] for name in self.ours if name in vars(module())}


def _described_as(original: Callable[..., Any], wrapper: Any) -> Any:
    for name in functools.WRAPPER_ASSIGNMENTS:  # Not `wraps`, whose `__wrapped__` would refer to the module.
        if hasattr(original, name):
            setattr(wrapper, name, getattr(original, name))
    wrapper.__signature__ = inspect.signature(original)
    return wrapper


def attach(module: ModuleRef, engine: Any, *, may_drop_outputs: bool = True) -> None:
    attachment = _Attachment(module, engine, may_drop_outputs)
    vars(module()).update(attachment.ours | {_KEY: attachment})


def engine_of(module: nn.Module) -> Any:
    attachment = vars(module).get(_KEY)
    return attachment and attachment.engine


def micro_batch_sizes(module: nn.Module) -> dict[str, int]:
    """Of the parallelized modules in `module` that have one, by name."""
    engines = {name: engine for name, layer in module.named_modules() if (engine := engine_of(layer))}
    given = {name: engine.options for name, engine in engines.items() if not engine.options.is_layer}
    return {name: size for name, options in given.items() if (size := options.micro_batch_size)}


def has_sharded_weights(module: nn.Module) -> bool:
    """Whether FSDP2 holds the weights of a parallelized module in `module`."""
    return any(engine.weights for layer in module.modules() if (engine := engine_of(layer)))


def repairs_of(module: nn.Module) -> dict[str, set[str]]:
    """The forms of call that the engine has found it cannot cut, by the name of the layer. The result is live.

    A checkpoint saves them, since the bits depend on them, and may bring them back before `parallelize`.
    """
    return _repairs.setdefault(module, {})


def all_repairs(module: nn.Module) -> dict[str, dict[str, list[str]]]:
    """Of the modules in `module` that have any, by name."""
    found = {name: repairs for name, layer in module.named_modules() if (repairs := _repairs.get(layer))}
    return {name: {layer: sorted(forms) for layer, forms in repairs.items()} for name, repairs in found.items()}


def restore_repairs(module: nn.Module, saved: Mapping[str, Mapping[str, Sequence[str]]]) -> None:
    for name, layer in module.named_modules():
        if name in saved or layer in _repairs:
            repairs_of(layer).clear()
            repairs_of(layer).update({key: set(forms) for key, forms in saved.get(name, {}).items()})


def retire(module: nn.Module) -> None:
    """Make `module` plain for good. A wrapper that has been put around our `forward` stays, and passes through it."""
    if (attachment := vars(module).get(_KEY)) is not None:
        attachment.engine.pause()
        attachment.engine.release()
        _repairs.pop(module, None)
        if (forward := _detach(vars(module)).get("forward")) not in (None, attachment.ours["forward"]):
            vars(module)["forward"] = forward


def _detach(attributes: dict[str, Any]) -> dict[str, Any]:
    """Make a module plain, if it is not. Returns the attributes that were taken off."""
    if (attachment := attributes.get(_KEY)) is None:
        return {}
    removed = {name: attributes.pop(name) for name in (*attachment.ours, _KEY) if name in attributes}
    attributes.update(attachment.theirs)
    return removed


@contextmanager
def _detached(module: nn.Module) -> Iterator[_Attachment | None]:
    attributes = vars(module)
    if (attachment := attributes.get(_KEY)) is None:
        yield None
        return
    removed = _detach(attributes)
    # Whoever wraps our `forward` may keep it under another name, as Accelerate does.
    aliases = [name for name, value in attributes.items() if value is attachment.ours["forward"]]
    removed |= {name: attributes.pop(name) for name in aliases}
    try:
        yield attachment
    finally:
        attributes.update(removed)


@contextmanager
def plain(module: nn.Module) -> Iterator[None]:
    """Within the block, `module` is as a worker must have it."""
    with _detached(module) as attachment:
        if attachment is not None and attachment.module.adapters:
            vars(module)["forward"] = attachment.module.plain_forward()
        yield


def _call_plain(reference: ModuleRef, name: str, *args: Any) -> Any:
    with _detached(module := reference()):
        return copy.deepcopy(module, *args) if name == "__deepcopy__" else getattr(module, name)(*args)


def _call_method(reference: ModuleRef, name: str, /, *args: Any, **kwargs: Any) -> Any:
    module = reference()
    if (attachment := vars(module).get(_KEY)) is None:  # Somebody has kept the method.
        return getattr(type(module), name)(module, *args, **kwargs)
    method = attachment.theirs.get(name) or getattr(type(module), name).__get__(module)
    alone = functools.partial(_call_paused, attachment.engine, method, *args, **kwargs)
    return attachment.engine.call_method(name, args, kwargs, alone)


def _call_paused(engine: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    engine.pause()
    try:
        return function(*args, **kwargs)
    finally:
        engine.resume()
