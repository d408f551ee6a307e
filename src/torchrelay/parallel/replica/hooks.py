"""Tells the user's hooks that are part of the computation from those that only watch, which a check must not run."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from torchrelay._torch import private, trees
from torchrelay._torch.module_state import emptied
from torchrelay.parallel import origins
from torchrelay.parallel.state.watch import Watch


@contextmanager
def observed(watch: Watch, state: Callable[[], Any]) -> Iterator[dict[str, bool]]:
    """Around `forward`. Says of each layer whose hooks ran whether any returned, or changed, anything.

    `state` gives a value that changes with the module's state.
    """
    is_active: dict[str, bool] = {}

    def observe(name: str, hook: Callable[..., Any], *args: Any) -> Any:
        if torch.compiler.is_compiling() or is_active.get(name):
            is_active[name] = True
            return hook(*args)
        tensors = trees.tensors_in(args[1:])

        def look() -> Any:
            marks = [(t.requires_grad, t.retains_grad, bool(private.gradient_hook_tables([t]))) for t in tensors]
            return marks, private.versions(tensors), list(map(id, trees.extract(args[1:])[0].objects())), state()

        before, result = look(), hook(*args)
        is_active[name] = result is not None or look() != before
        return result

    wrapped = [
        (table, key, hook, partial(observe, name, hook))
        for name, table in _tables(watch)
        for key, hook in table.items()
        if not origins.is_librarys(hook)
    ]
    for table, key, _, wrapper in wrapped:
        table[key] = wrapper
    try:
        yield is_active
    finally:
        for table, key, hook, wrapper in wrapped:
            if table.get(key) is wrapper:
                table[key] = hook


@contextmanager
def muted(watch: Watch, layers: Collection[str]) -> Iterator[None]:
    """Set the user's forward hooks on these layers aside."""
    tables = [table for name, table in _tables(watch) if name in layers]
    kept = [(table, key, hook) for table in tables for key, hook in table.items() if origins.is_librarys(hook)]
    with emptied(tables):
        for table, key, hook in kept:
            table[key] = hook
        yield


def _tables(watch: Watch) -> list[tuple[str, private.HookTable]]:
    """The module's own hooks run around the whole call, and are left out."""
    layers = ((name, layer) for name, layer in watch.layers.items() if name)
    kinds = private.forward_pre_hooks, private.forward_hooks
    return [(name, table) for name, layer in layers for kind in kinds if (table := kind(layer))]
