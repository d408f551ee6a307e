"""Seeds, saves and watches the random generators that a data set, a sampler or a `collate_fn` may draw from."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import xxhash

from torchrelay._torch import devices, rng
from torchrelay.data.search import Search

_STRIDE = 0x9E3779B1  # Odd, so no two places in an epoch share a seed. torch and NumPy take only 32 bits.
_PYTHON, _NUMPY = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]


class Generators(dict[str, Any]):
    """Generators by names that are the same in every process. A generator's seeds derive from its name."""

    @classmethod
    def of_process(cls) -> "Generators":
        """The global generators of torch, Python and NumPy, and the current GPU's."""
        found = cls(torch=torch.default_generator, python=_PYTHON, numpy=_NUMPY)
        if generator := devices.generator(devices.current()):
            found[generator.device.type] = generator
        return found

    @classmethod
    def held(cls, search: Search) -> "Generators":
        """The generators that a search has found, less the global ones."""
        known, found = cls.of_process().values(), search.instances(rng.Generator)
        return cls({path: x for path, x in found.items() if x not in known and not isinstance(x, random.SystemRandom)})

    def __or__(self, other: "Generators") -> "Generators":  # type: ignore[override]
        return Generators({**self, **other})

    def states(self) -> dict[str, Any]:
        states = {name: rng.state_of(generator) for name, generator in self.items()}
        if "numpy" in states and "key" in (inner := states["numpy"]["state"]):
            inner["key"] = inner["key"].tolist()  # NumPy restores a list eight times as fast as an array.
        return states

    def set_states(self, states: dict[str, Any]) -> None:
        for name, state in states.items():
            rng.set_state_of(self[name], state)

    def preserved(self) -> AbstractContextManager[None]:
        return self._preserved() if self else nullcontext()

    @contextmanager
    def _preserved(self) -> Iterator[None]:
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


class Held:
    """The generators that an object can reach, including those that it makes on first use."""

    def __init__(self, owner: object) -> None:
        self._owner, self._search = owner, Search(owner)
        self.generators = Generators.held(self._search)
        self._streak = 0  # updates in a row that found a new generator

    def update(self) -> bool:
        """Look again if the owner has changed. Return whether it has a new generator, which was not seeded.

        An owner that makes one at every call seeds them for itself, so those soon stop counting.
        """
        before = self.generators
        if self._search.is_stale():
            self._search = Search(self._owner)
            self.generators = Generators.held(self._search)
        self._streak = 0 if self.generators.items() <= before.items() else self._streak + 1
        return 0 < self._streak <= 3


def _seeder(generator: Any) -> Callable[[int], object]:
    if generator is _NUMPY:
        return np.random.seed  # Unlike the method, it takes any bit generator.
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda seed: setattr(bits, "state", type(bits)(seed).state)
    return getattr(generator, "manual_seed", None) or generator.seed


def _probe(generator: Any) -> object:
    """A value that shows where a generator stands. Python and NumPy draw a number far faster than they give a state."""
    return generator.get_state().numpy().tobytes() if hasattr(generator, "manual_seed") else generator.random()
