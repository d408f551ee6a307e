"""The random generators, as one item of a checkpoint."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchrelay._errors import MismatchError, UsageError
from torchrelay._torch import rng
from torchrelay._torch.rng import Generator
from torchrelay.checkpoint.rank_state import RankState

_FIRST_WORD = 0x80000000  # of a Mersenne Twister that was seeded from an array, until it first draws
_GLOBAL: dict[str, Callable[[int], object]] = {
    "python": random.seed,
    "numpy": lambda seed: np.random.seed(seed >> 32),
    "torch": torch.default_generator.manual_seed,
    "cuda": torch.cuda.manual_seed,
}


class RandomState:
    """Stands for the global generators of Python, NumPy and torch, and for any `generators` of your own.

    It holds no state itself: saving it reads the generators, and loading into it sets them.

    Args:
        *generators: Generators of torch, NumPy or the `random` module, such as a loader's.

    Example:
        tr.save("rng.safetensors", rng=tr.RandomState())
        first = torch.rand(3)
        tr.load("rng.safetensors", rng=tr.RandomState())
        assert torch.equal(torch.rand(3), first)
    """

    def __init__(self, *generators: Generator) -> None:
        for generator in generators:
            if not isinstance(generator, Generator):
                raise UsageError(
                    f"RandomState was given a {type(generator).__name__}, which is not a generator. "
                    "Pass generators of torch, NumPy or the random module, or nothing."
                )
        self._generators = generators

    def state_dict(self) -> dict[str, Any]:
        """The generators' present states.

        Example:
            before = tr.RandomState().state_dict()
        """
        return rng.get_states() | {"generators": [rng.state_of(generator) for generator in self._generators]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators. The state of a GPU that this machine lacks is passed over.

        Example:
            before = tr.RandomState().state_dict()
            tr.RandomState().load_state_dict(before)
        """
        if len(state["generators"]) != len(self._generators):
            raise MismatchError(
                f"RandomState was saved with {len(state['generators'])} generators of your own, and now has "
                f"{len(self._generators)}. Pass the same ones, in the same order."
            )
        rng.set_states(state)
        for generator, saved in zip(self._generators, state["generators"], strict=True):
            rng.set_state_of(generator, saved)

    def _never_drawn_from(self) -> set[str]:
        """Which of Python's and NumPy's global generators stand where the interpreter's start left them."""
        states = rng.get_states()
        words = {"python": states["python"][1], "numpy": states["numpy"]["state"].get("key", [0])}
        return {name for name, each in words.items() if each[0] == _FIRST_WORD}

    def _part_streams(self, item: str, ranks: RankState) -> None:
        """After a load on another number of ranks, give this rank its own stream of each generator that needs one."""
        for name, start in _GLOBAL.items():
            if (seed := ranks.seed_for((item, name))) is not None:
                start(seed)
        for index, generator in enumerate(self._generators):
            if (seed := ranks.seed_for((item, "generators", index))) is not None:
                rng.reseed(generator, seed)
