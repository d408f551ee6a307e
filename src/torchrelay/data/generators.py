"""Seeds, saves and watches the random generators that a data set, a sampler or a `collate_fn` may draw from."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from torchrelay._torch import rng
from torchrelay.data.search import nearby

_STRIDE = 0x9E3779B1  # Odd, so no two places in an epoch share a seed. torch and NumPy take only 32 bits.
_PYTHON, _NUMPY = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]


class Generators(dict[str, Any]):
    """Generators by names that are the same in every process. A generator's seeds derive from its name."""

    @classmethod
    def of_process(cls) -> "Generators":
        """The global generators of torch, Python and NumPy, and the current GPU's."""
        found = cls(torch=torch.default_generator, python=_PYTHON, numpy=_NUMPY)
        if torch.cuda.is_initialized():
            found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        return found

    @classmethod
    def of(cls, owner: object) -> "Generators":
        """The global generators, and those that `owner` holds."""
        found = cls.of_process()
        for path, held in nearby(owner, rng.Generator).items():
            if held not in found.values() and not isinstance(held, random.SystemRandom):
                found[path] = held
        return found

    def states(self) -> dict[str, Any]:
        states = {name: rng.state_of(generator) for name, generator in self.items()}
        if "numpy" in states and "key" in (inner := states["numpy"]["state"]):
            inner["key"] = inner["key"].tolist()  # NumPy restores a list eight times as fast as an array.
        return states

    def set_states(self, states: dict[str, Any]) -> None:
        for name, state in states.items():
            rng.set_state_of(self[name], state)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.states()
        try:
            yield
        finally:
            self.set_states(states)

    def starter(self, stream: str) -> Callable[[int], None]:
        """A function that seeds every generator for one place in `stream`."""
        seeders = [(_seeder(each), xxhash.xxh32_intdigest(f"{stream} {name}".encode())) for name, each in self.items()]

        def start(place: int) -> None:
            for seed, first in seeders:
                seed(first + place * _STRIDE & 0xFFFFFFFF)

        return start

    def watch(self, stream: str, place: int) -> Callable[[], set[str]]:
        """Seed every generator, and return a function that can be called once to name those that were drawn from."""
        start = self.starter(stream)
        start(place)
        untouched = {name: _probe(each) for name, each in self.items()}
        start(place)
        return lambda: {name for name, value in untouched.items() if _probe(self[name]) != value}

    def start_sampler(self, stream: str) -> None:
        """Seed every generator for a sampler.

        Saved positions depend on the exact states. Python's and NumPy's begin with 64 words from a PCG generator.
        """
        self.starter(stream)(0)
        for name, state in self.states().items():
            if name == "python" or (name == "numpy" and "key" in state["state"]):
                bits = np.random.PCG64DXSM(0)
                inner: Any = {"state": xxhash.xxh3_128_intdigest(f"{stream} {name}".encode()), "inc": 1}
                bits.state = {"bit_generator": "PCG64DXSM", "state": inner, "has_uint32": 0, "uinteger": 0}
                head = bits.random_raw(32).view(np.uint32).tolist()
                if name == "python":
                    random.setstate((state[0], (*state[1][:560], *head, 560), None))
                else:
                    np.random.set_state(state | {"state": {"key": state["state"]["key"][:560] + head, "pos": 560}})


def _seeder(generator: Any) -> Callable[[int], object]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda seed: setattr(bits, "state", type(bits)(seed).state)
    if generator is _NUMPY:
        return np.random.seed  # Unlike the method, it takes any bit generator.
    return generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed


def _probe(generator: Any) -> object:
    """A value that shows where a generator stands. Python and NumPy draw a number far faster than they give a state."""
    return generator.get_state().numpy().tobytes() if isinstance(generator, torch.Generator) else generator.random()
