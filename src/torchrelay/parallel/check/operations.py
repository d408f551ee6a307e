"""Watches torch's operations in a probe, and can hold their random draws still.

The check needs this only where two runs have tensors of different shapes, and so would get different dropout masks.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torchrelay._torch import private

# What each random operation gives instead. Any constant would do that keeps the layer's output alive.
_CONSTANTS = {
    **dict.fromkeys(("bernoulli", "exponential", "poisson"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like", "uniform", "normal"), 0.5),
    **dict.fromkeys(("randint", "randint_like", "random", "multinomial"), 0.0),
}
_RATES = {"dropout_p": 0.0, "dropout": 0.0}  # of attention, cuDNN's RNNs and custom operators, backward too
_ARGUMENTS = {"native_dropout": {"p": 0.0}, "rrelu_with_noise": {"lower": 0.25, "upper": 0.25}}
_REORDERING = ("sort", "topk", "grouped")  # After these, a row's place in a matrix product depends on the other rows.
_MOST_HELD_DRAWS = 10_000  # With constant draws, a loop that waits for a lucky one would never end.

Draw = tuple[str, tuple[int, ...]]  # a random operation, and the shape of its result


class Operations(private.DispatchMode):
    """With `holds`, a row gets the same random values wherever it is, and `freed` draws come out at `quantile`."""

    def __init__(self, *, holds: bool, freed: Collection[Draw] = (), quantile: float = 0.5) -> None:
        super().__init__()
        self.digest = 0  # of the operations and their results' shapes
        self.reorders = False
        self.draws = Counter[Draw]()  # from the global generators
        self._holds, self._freed, self._quantile = holds, freed, quantile

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "overloadpacket"):  # an operator that takes functions, such as flex_attention
            return func(*args, **kwargs)
        name, names = func.overloadpacket.__name__.removesuffix("_"), private.argument_names(func)
        if self._holds and name != private.RNN_DROPOUT_SETUP:  # That refuses a rate of zero.
            still = _ARGUMENTS.get(name, _RATES)
            args = [still.get(key, value) for key, value in zip(names, args, strict=False)]
            kwargs = {key: still.get(key, value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        shape = tuple(first.shape) if isinstance(first, Tensor) and not first.is_nested else ()
        self.digest = hash((self.digest, func, shape))
        self.reorders = self.reorders or any(word in name for word in _REORDERING)
        if self._holds and (name in _CONSTANTS or name == "randperm") and kwargs.get("generator") is None:
            self._hold(name, shape, result, dict(zip(names, args, strict=False)))
        return result

    def _hold(self, name: str, shape: tuple[int, ...], result: Tensor, arguments: dict[str, Any]) -> None:
        self.draws[name, shape] += 1
        if self.draws[name, shape] > _MOST_HELD_DRAWS:
            return
        is_freed = (name, shape) in self._freed
        if name in ("rand", "rand_like", "uniform"):
            low, high = arguments.get("from", 0), arguments.get("to", 1)
            result.fill_(low + (high - low) * (self._quantile if is_freed else 0.5))
        elif name == "randperm" and not is_freed:
            result.copy_(torch.arange(len(result) - 1, -1, -1))
        elif not is_freed:
            result.fill_(arguments.get("low", _CONSTANTS[name]))
