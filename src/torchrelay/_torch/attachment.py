"""Puts an engine on a module without changing its class, and takes it off for copies and pickles."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchrelay._torch import private

_KEY = "_torchrelay"
# Python and torch look these up on the instance before the class.
_COPY_METHODS = ("__getstate__", "__reduce_ex__", "__deepcopy__", private.REPLICATE_METHOD)


class _Attachment:
    def __init__(self, module: nn.Module, engine: Any) -> None:
        @functools.wraps(module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return (torch.compiler.disable(engine) if torch.compiler.is_compiling() else engine)(*args, **kwargs)

        self.engine = engine
        self.ours = {name: functools.partial(_call_plain, module, name) for name in _COPY_METHODS}
        self.ours |= {"forward": forward, _KEY: self}  # type: ignore[dict-item]
        self.theirs = {name: vars(module)[name] for name in self.ours if name in vars(module)}


def attach(module: nn.Module, engine: Any) -> None:
    vars(module).update(_Attachment(module, engine).ours)


def engine_of(module: nn.Module) -> Any:
    attachment = vars(module).get(_KEY)
    return attachment and attachment.engine


def micro_batch_sizes(module: nn.Module) -> dict[str, int]:
    """Of the parallelized modules in `module` that have one, by name."""
    engines = {name: engine for name, layer in module.named_modules() if (engine := engine_of(layer))}
    return {name: size for name, engine in engines.items() if (size := getattr(engine, "micro_batch_size", None))}


def retire(module: nn.Module) -> None:
    """Make `module` plain for good. A wrapper that has been put around our `forward` stays, and passes through it."""
    if (attachment := vars(module).get(_KEY)) is not None:
        attachment.engine.pauses += 1
        if (forward := _detach(module).get("forward")) not in (None, attachment.ours["forward"]):
            vars(module)["forward"] = forward


def _detach(module: nn.Module) -> dict[str, Any]:
    """Make `module` plain, if it is not. Returns the attributes that were taken off."""
    attributes = vars(module)
    if (attachment := attributes.get(_KEY)) is None:
        return {}
    removed = {name: attributes.pop(name) for name in attachment.ours if name in attributes}
    attributes.update(attachment.theirs)
    return removed


@contextmanager
def plain(module: nn.Module) -> Iterator[None]:
    removed = _detach(module)
    try:
        yield
    finally:
        vars(module).update(removed)


def _call_plain(module: nn.Module, name: str, *args: Any) -> Any:
    with plain(module):
        return copy.deepcopy(module, *args) if name == "__deepcopy__" else getattr(module, name)(*args)
