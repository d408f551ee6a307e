"""Lets the check run a module in float32 whose weights are 16-bit, with copies of only a few at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchrelay._torch import trees

_NARROW = (torch.float16, torch.bfloat16)


class TooLarge(Exception):
    """Gradients, or a weight in float32, would take more memory than the real pass does."""


def is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _NARROW and value.layout is torch.strided


def in_float32(value: Any) -> Any:
    return value.float() if is_narrow(value) else value


class Widening(TorchFunctionMode):
    """Keeps in float32 what comes from the arguments. The copies for one function may take `most` bytes.

    Other values are left as they are, since forward may cache them, and the real pass would then get the wrong type.
    """

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most
        self._derived = WeakIdKeyDictionary()

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._note_derived((args, kwargs))
        with self:
            return forward(*args, **kwargs)

    def copies(self, operands: Any) -> Any:
        if 2 * sum(tensor.nbytes for tensor in trees.tensors_in(operands) if is_narrow(tensor)) > self._most:
            raise TooLarge
        return trees.map_tensors(in_float32, operands)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = trees.tensors_in((args, kwargs))
        if not (derived := [tensor for tensor in operands if tensor in self._derived]):
            return func(*args, **kwargs)
        if func in (Tensor.to, Tensor.type):
            args, kwargs = list(map(_wide_type, args)), {name: _wide_type(value) for name, value in kwargs.items()}
        if any(map(is_narrow, operands)) and any(tensor.dtype == torch.float32 for tensor in derived):
            writes = func.__name__ == "__setitem__" or (func.__name__.endswith("_") and func.__name__[-2] != "_")
            target: Any = operands[0] if writes else kwargs.get("out")
            if is_narrow(target):  # such as a running mean
                args = trees.map_tensors(lambda t: t.to(target.dtype) if t.dtype == torch.float32 else t, args)
            elif func is functional.linear:
                func = self._linear
            else:
                args, kwargs = self.copies((args, kwargs))
        self._note_derived(result := func(*args, **kwargs))
        return result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """By blocks of outputs, since a language model's largest weights are here."""
        blocks = weight.split(max(1, self._most // (8 * weight.shape[1]))) if weight.dim() == 2 else [weight]
        outputs = [functional.linear(in_float32(input), block.float()) for block in blocks]
        output = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
        return output if bias is None else output + bias

    def _note_derived(self, value: Any) -> None:
        for tensor in trees.tensors_in(value):
            self._derived[tensor] = True


def _wide_type(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value
