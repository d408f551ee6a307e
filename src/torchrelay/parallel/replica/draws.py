"""Holds Python's and NumPy's random functions still in the check's shards. Other threads pass through."""

import random
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from torchrelay._torch.rng import Seeds
from torchrelay.parallel.context import current
from torchrelay.parallel.replica.trace import MOST_HELD_DRAWS

_PYTHONS = (
    *("random", "uniform", "randint", "randrange", "choice", "sample", "shuffle"),
    *("gauss", "normalvariate", "lognormvariate", "betavariate", "expovariate", "gammavariate"),
)
_ORDERS = ("permutation", "shuffle")
# Each element of their results is a draw of its own.
_NUMPYS = (
    *("rand", "randn", "randint", "random", "random_sample", "uniform", "normal", "standard_normal", "choice"),
    *("beta", "binomial", "exponential", "gamma", "geometric", "gumbel", "laplace", "lognormal", "poisson"),
)


class _HeldStill:
    """Every call gets a generator's first numbers, so a row gets the same values wherever it is."""

    def __init__(self, seeds: Seeds) -> None:
        self._seeds, self._draws = seeds, 0
        self._python, self._numpy = random.Random(), np.random.RandomState(0)

    def python(self, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._may_hold():
            return stock(*args, **kwargs)
        self._python.seed(self._seeds.python)
        return getattr(self._python, name)(*args, **kwargs)

    def numpy(self, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_order = name in _ORDERS or (name == "choice" and not kwargs.get("replace", all(args[2:3])))
        parameters = [] if is_order or name == "choice" else [*args, *kwargs.values()]
        may_be_by_row = any(isinstance(value, Sized) and not isinstance(value, tuple) for value in parameters)
        if may_be_by_row or not self._may_hold():
            return stock(*args, **kwargs)
        self._numpy.seed(self._seeds.numpy % 2**32)
        result = getattr(self._numpy, name)(*args, **kwargs)
        if isinstance(result, np.ndarray) and result.size and not is_order:
            result[...] = result.flat[0]
        return result

    def _may_hold(self) -> bool:
        self._draws += 1
        return self._draws <= MOST_HELD_DRAWS


@contextmanager
def held_still(seeds: Seeds) -> Iterator[None]:
    still, is_over = _HeldStill(seeds), False

    def call(stand_in: Callable[..., Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs) if is_over or current.shard is None else stand_in(stock, *args, **kwargs)

    with ExitStack() as stack:
        for owner, names, stand_in in (random, _PYTHONS, still.python), (np.random, _NUMPYS + _ORDERS, still.numpy):
            for name in names:
                stack.callback(setattr, owner, name, stock := getattr(owner, name))
                setattr(owner, name, partial(call, partial(stand_in, name), stock))
        try:
            yield
        finally:
            is_over = True  # A file that forward has imported meanwhile may keep a stand-in under its own name.
