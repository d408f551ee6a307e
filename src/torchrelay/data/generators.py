"""One interface to every kind of generator: save it, start it on a sample's stream, and see how far it was used."""

import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cache, partial
from itertools import repeat
from operator import setitem
from typing import Any

import numpy as np
import torch
import xxhash

from torchrelay import _os
from torchrelay._torch import rng

_STRIDE = 0x9E3779B1  # Odd, so no two places in an epoch share a seed. torch and NumPy take only 32 bits.
_WORDS, _HEAD_WORDS = 624, 64  # of 32 bits: a Mersenne Twister's state, and the part that we write for each sample


class Use(IntEnum):
    """How much of its stream a sample draws."""

    NONE = 0
    HEAD = 1
    ALL = 2


class Seedable:
    """Any generator, through its public methods."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def state(self) -> Any:
        return rng.state_of(self.generator)

    def set_state(self, state: Any) -> None:
        rng.set_state_of(self.generator, state)

    def starts(self, key: str, places: Sequence[int], use: Use) -> list[Iterator[object]]:
        """Iterators whose steps, taken together, start the streams of `places` in turn, as far as `use` needs them.

        They run no Python code, which between two samples would cost as much as the seeding.
        """
        generator, first = self.generator, xxhash.xxh32_intdigest(key.encode())
        seeds = [first + place * _STRIDE & 0xFFFFFFFF for place in places]
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            return [map(partial(setattr, bits, "state"), (type(bits)(seed).state for seed in seeds))]
        return [map(generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed, seeds)]

    def mark(self) -> Any:
        state = self.state()
        return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)

    def use_since(self, mark: Any) -> Use:
        return Use.NONE if self.mark() == mark else Use.ALL


class _Twister(Seedable):
    """A Mersenne Twister, through its memory.

    Seeding one fills 624 words, which takes a tenth of the time that a small image does. So a stream starts with a
    head of 64 words, put at the end of the state, where they are read next. The other words matter only to a sample
    that draws past the head. That regenerates them all, which shows afterwards.
    """

    def __init__(self, generator: Any, words: memoryview, position: memoryview) -> None:
        super().__init__(generator)
        self._words, self._position = words, position
        self._heads = np.random.PCG64DXSM(0)

    def state(self) -> tuple[bytes, int, float | None]:
        words, position = bytes(self._words), self._position[0]
        self.set_state(state := (words, position, self._take_spare_normal()))
        return state

    def set_state(self, state: tuple[bytes, int, float | None]) -> None:
        next(self._drops_of_spare_normal())
        if state[2] is not None:
            self._set_spare_normal(state[2])
        self._words[:], self._position[0] = state[:2]

    def starts(self, key: str, places: Sequence[int], use: Use) -> list[Iterator[object]]:
        state: Any = {"state": xxhash.xxh3_128_intdigest(key.encode()), "inc": 1}
        self._heads.state = {"bit_generator": "PCG64DXSM", "state": state, "has_uint32": 0, "uinteger": 0}
        first, size = places[0], 4 * _HEAD_WORDS
        self._heads.advance(first * size // 8)
        heads = self._heads.random_raw((places[-1] + 1 - first) * size // 8).view(f"V{size}").tolist()
        return [
            *(super().starts(key, places, use) if use is Use.ALL else ()),
            map(partial(setitem, self._words, slice(-size, None)), [heads[place - first] for place in places]),
            map(partial(setitem, self._position, 0), repeat(_WORDS - _HEAD_WORDS)),
            self._drops_of_spare_normal(),
        ]

    def mark(self) -> Any:
        next(self._drops_of_spare_normal())  # Taking it would leave no trace.
        return bytes(self._words[:16]), self._position[0]

    def use_since(self, mark: Any) -> Use:
        if self._words[:16] != mark[0]:
            return Use.ALL
        return Use.NONE if self._position[0] == mark[1] else Use.HEAD

    # Both generators make normal numbers in pairs, and keep the second for the next call.

    def _take_spare_normal(self) -> float | None:
        return self.generator.gauss_next

    def _set_spare_normal(self, value: float) -> None:
        self.generator.gauss_next = value

    def _drops_of_spare_normal(self) -> Iterator[object]:
        return map(partial(setattr, self.generator, "gauss_next"), repeat(None))


class _NumPyTwister(_Twister):
    """NumPy's global generator, whose `get_state` takes as long as a small image does."""

    def __init__(self, bits: np.random.BitGenerator) -> None:
        super().__init__(np.random.random.__self__, *_numpy_memory(bits))  # type: ignore[attr-defined]
        self._bits = bits

    def _take_spare_normal(self) -> float | None:
        position, value = self._position[0], np.random.standard_normal()
        return value if self._position[0] == position else None

    def _set_spare_normal(self, value: float) -> None:
        np.random.set_state(("MT19937", [1] * _WORDS, 0, 1, value))  # type: ignore[arg-type]

    def _drops_of_spare_normal(self) -> Iterator[object]:
        return map(np.random.set_bit_generator, repeat(self._bits))  # type: ignore[attr-defined]


def global_generators() -> dict[str, Seedable]:
    python, numpy = random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]
    found = {"torch": Seedable(torch.default_generator), "python": Seedable(python), "numpy": Seedable(numpy)}
    if _memory_is_as_expected():
        found["python"] = _Twister(python, *_python_memory(python))
        if type(bits := np.random.get_bit_generator()) is np.random.MT19937:  # type: ignore[attr-defined]
            found["numpy"] = _NumPyTwister(bits)
    if torch.cuda.is_initialized():
        found["cuda"] = Seedable(torch.cuda.default_generators[torch.cuda.current_device()])
    return found


def _python_memory(generator: random.Random) -> tuple[memoryview, memoryview]:
    """The words and the position, which CPython keeps in the other order, after the object's header."""
    memory = _os.memory_at(id(generator) + object.__basicsize__, 4 + 4 * _WORDS)
    return memory[4:], memory[:4].cast("i")


def _numpy_memory(bits: np.random.BitGenerator) -> tuple[memoryview, memoryview]:
    memory = _os.memory_at(bits.ctypes.state_address, 4 * _WORDS + 4)
    return memory[:-4], memory[-4:].cast("i")


@cache
def _memory_is_as_expected() -> bool:
    """Neither layout is promised, so both are compared with the public state before anything is written."""
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < object.__basicsize__ + 4 + 4 * _WORDS:
        return False
    python, bits = random.Random(0), np.random.MT19937(0)
    python.random(), bits.random_raw(3)
    inner: Any = bits.state["state"]
    found = [[*words.cast("I"), *position] for words, position in (_python_memory(python), _numpy_memory(bits))]
    return found == [list(python.getstate()[1]), [*inner["key"].tolist(), inner["pos"]]]
