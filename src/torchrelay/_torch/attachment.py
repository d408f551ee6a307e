"""Puts an engine on a module without changing its class, and takes it off for copies and pickles."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchrelay._torch import private

_KEY = "_torchrelay"
# Python and torch look these up on the instance before the class.
_COPY_METHODS = ("__getstate__", "__reduce_ex__", "__deepcopy__", private.REPLICATE_METHOD)


class ModuleRef:
    """Refers to a module from inside its own attributes, without the cycle that would keep it alive after `del`."""

    def __init__(self, module: nn.Module) -> None:
        self._class, self._attributes = type(module), vars(module)
        self._own_forward = self._attributes.get("forward")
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
        """Looked up anew at each call, as the workers do."""
        if self._own_forward is not None:
            return self._own_forward
        module = self()
        return type(module).forward.__get__(module)

    def _on_death(self, _: object) -> None:
        if (attachment := self._attributes.get(_KEY)) is not None:
            _detach(self._attributes)
            attachment.engine.release()


class _Attachment:
    def __init__(self, module: ModuleRef, engine: Any) -> None:
        def forward(*args: Any, **kwargs: Any) -> Any:
            if engine.is_bypassed():
                return engine.run_plain(args, kwargs)  # `torch.compile` follows this.
            return (torch.compiler.disable(engine) if torch.compiler.is_compiling() else engine)(*args, **kwargs)

        original = module().forward
        for name in functools.WRAPPER_ASSIGNMENTS:  # Not `wraps`, whose `__wrapped__` would refer to the module.
            if hasattr(original, name):
                setattr(forward, name, getattr(original, name))
        forward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        self.engine = engine
        self.ours: dict[str, Any] = {name: functools.partial(_call_plain, module, name) for name in _COPY_METHODS}
        self.ours["forward"] = forward
        self.theirs = {name: vars(module())[name] for name in self.ours if name in vars(module())}


def attach(module: ModuleRef, engine: Any) -> None:
    attachment = _Attachment(module, engine)
    vars(module()).update(attachment.ours | {_KEY: attachment})


def engine_of(module: nn.Module) -> Any:
    attachment = vars(module).get(_KEY)
    return attachment and attachment.engine


def micro_batch_sizes(module: nn.Module) -> dict[str, int]:
    """Of the parallelized modules in `module` that have one, by name."""
    engines = {name: engine for name, layer in module.named_modules() if (engine := engine_of(layer))}
    return {name: size for name, engine in engines.items() if (size := engine.options.micro_batch_size)}


def retire(module: nn.Module) -> None:
    """Make `module` plain for good. A wrapper that has been put around our `forward` stays, and passes through it."""
    if (attachment := vars(module).get(_KEY)) is not None:
        attachment.engine.pause()
        attachment.engine.release()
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
def plain(module: nn.Module) -> Iterator[None]:
    removed = _detach(vars(module))
    try:
        yield
    finally:
        vars(module).update(removed)


def _call_plain(reference: ModuleRef, name: str, *args: Any) -> Any:
    with plain(module := reference()):
        return copy.deepcopy(module, *args) if name == "__deepcopy__" else getattr(module, name)(*args)
