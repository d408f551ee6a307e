"""Tells the layers' hooks that are part of the computation from those that only watch, which a check must not run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from torchrelay._torch import private
from torchrelay._torch.module_state import emptied
from torchrelay.parallel.state.watch import Watch

# The hooks that have returned a value, by their layer's name and their key, which a new copy of the module has too.
_replacing: set[tuple[str, int]] = set()


@contextmanager
def observed(watch: Watch) -> Iterator[None]:
    """Around a real forward pass: note which hooks return a value, in it or in its backward pass."""
    wrapped = [
        (table, key, hook, partial(_observe, (name, key), hook))
        for name, table in _tables(watch)
        for key, hook in table.items()
        if not _is_torchs(hook)
    ]
    for table, key, _, wrapper in wrapped:
        table[key] = wrapper
    try:
        yield
    finally:
        for table, key, hook, wrapper in wrapped:
            if table.get(key) is wrapper:
                table[key] = hook


@contextmanager
def set_aside(watch: Watch, *, keep_replacing: bool) -> Iterator[None]:
    """torch's own hooks always stay, since they compute weights."""
    tables = _tables(watch)
    kept = [
        (table, key, hook)
        for name, table in tables
        for key, hook in table.items()
        if _is_torchs(hook) or (keep_replacing and (name, key) in _replacing)
    ]
    with emptied(table for _, table in tables):
        for table, key, hook in kept:
            table[key] = hook
        yield


def _tables(watch: Watch) -> list[tuple[str, private.HookTable]]:
    return [(name, table) for name, layer in watch.layers.items() for table in private.call_hook_tables(layer) if table]


def _observe(identity: tuple[str, int], hook: Callable[..., Any], *args: Any) -> Any:
    result = hook(*args)
    if result is not None and not torch.compiler.is_compiling() and not any(result is given for given in args):
        _replacing.add(identity)
    return result


def _is_torchs(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.nn.")
