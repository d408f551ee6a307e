"""Gives each replica random streams of its own, derived from the caller's generators.

The caller's generators advance once a call, and only if some replica drew. Were replica 0 to draw from them directly,
its shard's size would change the next shuffle, and so a run would depend on the device count.
"""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]
    digest: Callable[[Any], int]
    advance: Callable[[], Any]
    probe: Callable[[], Any]  # Differs once the generator has been drawn from. It may draw itself.


def _torch_generator(generator: torch.Generator) -> _Generator:
    return _Generator(
        generator.get_state,
        generator.set_state,
        generator.manual_seed,
        lambda state: xxhash.xxh3_64_intdigest(state.numpy().data),
        lambda: torch.rand((), device="cpu"),
        lambda: generator.get_state().numpy().tobytes(),
    )


def _numpy_digest(state: Any) -> int:
    inner = state["state"]
    if "key" in inner:  # The usual Mersenne Twister, without pickle's cost.
        return xxhash.xxh3_64_intdigest(inner["key"].data, inner["pos"])
    return xxhash.xxh3_64_intdigest(pickle.dumps(inner))


_GENERATORS = [
    _torch_generator(torch.default_generator),
    _Generator(
        random.getstate, random.setstate, random.seed, lambda state: hash(state[1]), random.random, random.random
    ),
    _Generator(
        lambda: np.random.get_state(legacy=False),
        np.random.set_state,
        lambda seed: np.random.seed(seed >> 32),
        _numpy_digest,
        np.random.random,
        np.random.random,
    ),
]


def current_seeds() -> list[int]:
    """A seed for each generator (torch's, Python's, NumPy's), taken without drawing from it."""
    return [generator.digest(generator.get_state()) for generator in _GENERATORS]


@contextmanager
def own_streams(seeds: list[int], rank: int, device: torch.device) -> Iterator[set[int]]:
    """Run a block on this replica's streams. Afterwards the set holds the generators to `advance`."""
    generators = list(enumerate(_GENERATORS))
    if device.type == "cuda":  # Derived from the CPU's generator, which is the same on every machine.
        generators.append((0, _torch_generator(torch.cuda.default_generators[device.index])))
    saved, fresh = [], []
    for position, (index, generator) in enumerate(generators):
        saved.append(generator.get_state())
        seed = xxhash.xxh3_64_intdigest(f"{seeds[index]} {rank} {position}".encode())
        generator.seed(seed)
        fresh.append(generator.probe())
        generator.seed(seed)
    drawn: set[int] = set()
    try:
        yield drawn
    finally:
        for (index, generator), state, untouched in zip(generators, saved, fresh, strict=True):
            if generator.probe() != untouched:
                drawn.add(index)
            generator.set_state(state)


def advance(drawn: Iterable[int]) -> None:
    for index in set(drawn):
        _GENERATORS[index].advance()


def get_states() -> list[Any]:
    """Every global generator's state, the current GPU's included, for another rank to adopt."""
    return [generator.get_state() for generator in _GENERATORS] + [
        torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    ]


def set_states(states: list[Any]) -> None:
    for generator, state in zip(_GENERATORS, states, strict=False):
        generator.set_state(state)
    if states[-1] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states[-1])
