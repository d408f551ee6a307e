"""The random generators, as one item of a checkpoint."""

import random
from typing import Any

import numpy as np
import torch

from torchrelay._errors import TorchrelayError, UsageError

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


class RandomState:
    """Stands for the global generators of Python, NumPy and torch, and for any `generators` of your own.

    It holds no state itself: saving it reads the generators, and loading into it sets them.

    Example:
        tr.save("state.safetensors", model=model, rng=tr.RandomState())
        tr.load("state.safetensors", model=model, rng=tr.RandomState())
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
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
            "cuda": _cuda_states(),
            "generators": [_state_of(generator) for generator in self._generators],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators. The state of a GPU that this machine lacks is passed over.

        Example:
            tr.RandomState().load_state_dict(before)
        """
        if len(state["generators"]) != len(self._generators):
            raise TorchrelayError(
                f"RandomState was saved with {len(state['generators'])} generators of your own, and now has "
                f"{len(self._generators)}. Pass the same ones, in the same order."
            )
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["cuda"] and torch.cuda.is_available():
            # This starts CUDA, and so runs a queued manual_seed now, before it can overwrite the states.
            current = torch.cuda.current_device()
            for distance, cuda_state in state["cuda"].items():
                if 0 <= current + distance < torch.cuda.device_count():
                    torch.cuda.set_rng_state(cuda_state, current + distance)
        for generator, saved in zip(self._generators, state["generators"], strict=True):
            _set_state(generator, saved)


def _cuda_states() -> dict[int, torch.Tensor]:
    """Of the current GPU and any other that has drawn, by distance from the current one, which differs among ranks."""
    if not torch.cuda.is_initialized():
        return {}
    current = torch.cuda.current_device()
    return {
        index - current: generator.get_state()
        for index, generator in enumerate(torch.cuda.default_generators)
        if index == current or generator.get_offset()
    }


def _state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
