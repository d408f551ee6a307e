"""Borrows leaf tensors for a backward pass of the engine's own, which their owners must not notice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor


def has_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def take_gradient(leaf: Tensor) -> Tensor | None:
    gradient, leaf.grad = leaf.grad, None
    return gradient


@contextmanager
def borrowed(leaves: list[Tensor], on_gradient: Callable[[int, Tensor], None] | None = None) -> Iterator[None]:
    """Set aside the leaves' `.grad` and hooks: those are for the whole batch's gradient, which comes later.

    `on_gradient(index, gradient)` takes each gradient as it is finished. Without it, they collect in `.grad`.
    """

    def hand_over(index: int, leaf: Tensor) -> None:
        if on_gradient is not None and (gradient := take_gradient(leaf)) is not None:
            on_gradient(index, gradient)

    gradients = [take_gradient(leaf) for leaf in leaves]
    frozen = [leaf for leaf in leaves if not leaf.requires_grad]  # since the forward pass
    tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
    try:
        for leaf in frozen:
            leaf.requires_grad_()
        for index, leaf in enumerate(leaves):
            if on_gradient is not None and leaf._post_accumulate_grad_hooks is None:
                leaf.register_post_accumulate_grad_hook(print).remove()  # Only this makes the table.
            for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks):
                if table is not None:
                    tables.append((table, dict(table)))
                    table.clear()
            if on_gradient is not None:
                leaf._post_accumulate_grad_hooks[-1] = partial(hand_over, index)
        yield
    finally:
        for table, hooks in reversed(tables):
            table.clear()
            table.update(hooks)
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient
        for leaf in frozen:
            leaf.requires_grad_(False)
