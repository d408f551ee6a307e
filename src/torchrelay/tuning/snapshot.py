"""Everything that running a model may change, and the way back."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


class Snapshot:
    """A module's parameters, buffers and plain attributes, and the random generators, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        layers = list(module.modules())
        self._tables = [(table, dict(table)) for layer in layers for table in (vars(layer), layer._buffers)]
        attributes = [value for layer in layers for value in vars(layer).values()]
        loose = [value for value in attributes if isinstance(value, torch.Tensor)]
        tensors = {t for t in (*module.parameters(), *module.buffers(), *loose) if _is_ordinary(t)}
        self._tensors = [(tensor, tensor.data, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
        generators = [torch.default_generator, *(value for value in attributes if isinstance(value, torch.Generator))]
        if torch.cuda.is_initialized():
            generators += torch.cuda.default_generators
        self._generators = [(generator, generator.get_state()) for generator in generators]
        self._other_generators: list[tuple[Callable[[Any], None], Any]] = [
            (random.setstate, random.getstate()),
            (np.random.set_state, np.random.get_state()),
        ]

    def restore(self) -> None:
        """Go back, leaving the back-end choices as they are."""
        for table, before in self._tables:
            table.clear()
            table.update(before)
        for tensor, memory, values in self._tensors:
            # A weight that is back in its first layout also gets its first memory back, which others may refer to.
            moved = tensor.data_ptr() != memory.data_ptr()
            if tensor.shape != memory.shape or (moved and tensor.stride() == memory.stride()):
                tensor.data = memory
            # Writing only what has changed spares tensors that cannot be written, such as expanded ones.
            if not torch.equal(_bytes_of(tensor), _bytes_of(values)):
                tensor.data.copy_(values)
        for generator, state in self._generators:
            generator.set_state(state)
        for set_state, state in self._other_generators:
            set_state(state)

    def drew_random_numbers(self) -> bool:
        """Whether one of PyTorch's generators has moved on."""
        return any(not torch.equal(generator.get_state(), state) for generator, state in self._generators)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return type(tensor) in (torch.Tensor, nn.Parameter) and not special


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape, device="cpu").copy_(tensor.detach()).view(-1).view(torch.uint8)


@contextmanager
def gradients_set_aside(module: nn.Module) -> Iterator[None]:
    """Hide the parameters' gradients, and the hooks that would act on new ones (by stepping an optimizer, say)."""
    hidden = [(p, p.grad, p.stride(), dict(p._post_accumulate_grad_hooks or {})) for p in module.parameters()]
    for parameter, _, _, hooks in hidden:
        parameter.grad = None
        if hooks:
            parameter._post_accumulate_grad_hooks.clear()
    try:
        yield
    finally:
        for parameter, grad, strides, hooks in hidden:
            if grad is not None and parameter.stride() != strides:
                grad.data = torch.empty_like(parameter).copy_(grad.detach())
            parameter.grad = grad
            if hooks:
                parameter._post_accumulate_grad_hooks.update(hooks)
