"""The global generators of torch, Python and NumPy: their states, and streams derived from them."""

import functools
import pickle
import random
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from torchrelay._torch import devices
from torchrelay._torch.tensors import bytes_of

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
States = dict[str, Any]
_numpy_random: Any = np.random  # Its stubs lack the functions that swap the bit generator.


class Seeds(NamedTuple):
    torch: int
    python: int
    numpy: int


class _Thread(threading.local):
    @functools.cached_property
    def numpy(self) -> np.random.MT19937:
        return np.random.MT19937(0)


_thread = _Thread()


def get_states(*, inside_streams: bool = False) -> States:
    """Accelerators count if they are current or have drawn. They are listed under their type, such as "cuda", by their
    distance from the current one, which differs by rank.

    Inside `own_streams` NumPy's generator is this thread's alone, and stands for its state, which is slow to copy.
    """
    numpy = _numpy_random.get_bit_generator() if inside_streams else np.random.get_state(legacy=False)
    here = devices.current()
    states = {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state(), "cuda": {}}
    if devices.is_accelerator(here):
        generators = {device.index - here.index: devices.generator(device) for device in devices.visible()}
        states[here.type] = {d: g.get_state() for d, g in generators.items() if g and (not d or g.get_offset())}
    return states


def accelerator_states(states: States) -> dict[int, torch.Tensor]:
    """The part of `states` that is for this machine's type of accelerator."""
    return states.get(devices.kind() or "cuda", {})


def set_states(states: States) -> None:
    """The state of an accelerator that this machine lacks is passed over."""
    random.setstate(states["python"])
    numpy = states["numpy"]
    _numpy_random.set_bit_generator(numpy) if isinstance(numpy, np.random.BitGenerator) else np.random.set_state(numpy)
    torch.set_rng_state(states["torch"])
    # Starting the accelerator runs a queued manual_seed now, before it can overwrite the states.
    if (own := accelerator_states(states)) and devices.is_accelerator(here := devices.current(start=True)):
        for device in devices.visible():
            if (state := own.get(device.index - here.index)) is not None and (generator := devices.generator(device)):
                generator.set_state(state)


def forget_cached_draws() -> None:
    """As restoring the generators does: NumPy drops its spare Gaussian, and cuDNN's next RNN seeds its dropout anew."""
    _numpy_random.set_bit_generator(_numpy_random.get_bit_generator())
    if generator := devices.generator(devices.current()):
        generator.set_state(generator.get_state())


@contextmanager
def preserved() -> Iterator[States]:
    """Put the global generators back afterwards."""
    states, numpy = get_states(), _numpy_random.get_bit_generator()
    try:
        yield states
    finally:
        _numpy_random.set_bit_generator(numpy)
        set_states(states)


def state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state_of(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def reseed(generator: Generator, seed: int) -> None:
    """Start `generator` on the stream of a 64-bit seed."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed >> 32)


def seeds_of(states: States) -> Seeds:
    """A digest of each generator. A GPU's is left out, so that the seeds are the same on every kind of machine."""
    inner = states["numpy"]["state"]
    if "key" in inner:  # The usual Mersenne Twister, without pickle's cost.
        numpy = xxhash.xxh3_64_intdigest(inner["key"].data, inner["pos"])
    else:
        numpy = xxhash.xxh3_64_intdigest(pickle.dumps(inner))
    return Seeds(xxhash.xxh3_64_intdigest(bytes_of(states["torch"])), hash(states["python"][1]), numpy)


def current_seeds() -> Seeds:
    """Seeds taken from the generators without drawing from them."""
    return seeds_of(get_states())


def seed_streams(seeds: Seeds, key: Hashable, device: torch.device) -> None:
    """Start the global generators, and `device`'s, on the streams that `seeds` and `key` name."""

    def derive(seed: int, name: str) -> int:
        return xxhash.xxh3_64_intdigest(f"{seed} {key} {name}".encode())

    torch.default_generator.manual_seed(derive(seeds.torch, "0"))
    random.seed(derive(seeds.python, "1"))
    np.random.seed(derive(seeds.numpy, "2") >> 32)
    if generator := devices.generator(device):
        generator.manual_seed(derive(seeds.torch, "3"))


@contextmanager
def own_streams(seeds: Seeds, key: Hashable, device: torch.device) -> Iterator[set[str]]:
    """Run a block after `seed_streams`. Afterwards the set names the generators that it drew from.

    The generators are left anywhere on those streams, and only `preserved` gives NumPy its own back.
    """
    _numpy_random.set_bit_generator(_thread.numpy)
    seed_streams(seeds, key, device)
    untouched = _next_draws(device)
    seed_streams(seeds, key, device)
    drawn: set[str] = set()
    yield drawn
    drawn.update(
        name for name, old, new in zip(Seeds._fields, untouched, _next_draws(device), strict=True) if old != new
    )


def _next_draws(device: torch.device) -> tuple[Any, float, float]:
    """Drawing from Python's and NumPy's generators is far cheaper than reading their states."""
    return (_digest(torch.default_generator), _digest(devices.generator(device))), random.random(), np.random.random()


def _digest(generator: torch.Generator | None) -> int:
    state = None if generator is None else generator.get_state()
    return 0 if state is None else xxhash.xxh3_64_intdigest(bytes_of(state))


def positions() -> Seeds:
    """Numbers that change when a generator is drawn from. The current accelerator's counts as torch's."""
    seeds = current_seeds()
    return seeds._replace(torch=seeds.torch + _digest(devices.generator(devices.current())))


def advance(names: Iterable[str]) -> None:
    """Draw once from each named generator, so that the next seeds differ."""
    draws: dict[str, Callable[[], object]]
    draws = {"torch": lambda: torch.rand((), device="cpu"), "python": random.random, "numpy": np.random.random}
    for name in set(names):
        draws[name]()
