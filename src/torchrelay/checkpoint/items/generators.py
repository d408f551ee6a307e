"""The random generators that a module holds, which its `state_dict` leaves out."""

import random
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchrelay._names import bare_module_names
from torchrelay._text import listed
from torchrelay._torch import rng
from torchrelay._torch.rng import Generator
from torchrelay.checkpoint import objects
from torchrelay.checkpoint.plan import Change, Plan

_DEPTH = 3  # of containers and helper objects around a generator
_TORCHS_OWN = frozenset(vars(nn.Module()))
# A trainer or an engine that a module refers to is no part of it, and differs from one launch to the next.
_FOREIGN = frozenset({"torchrelay", "lightning", "pytorch_lightning", "accelerate", "logging", "builtins"})


def held_by(module: nn.Module) -> dict[str, Generator]:
    """The generators by their bare, dotted place. One that several layers share has its first."""
    found: dict[int, tuple[str, Generator]] = {}
    seen: set[int] = set()
    for prefix, layer in module.named_modules():
        for attribute, value in vars(layer).items():
            for place, generator in () if attribute in _TORCHS_OWN else _inside(value, _DEPTH, seen):
                [name] = bare_module_names(module, [f"{prefix}.{attribute}".removeprefix(".")]).values()
                found.setdefault(id(generator), (name + place, generator))
    return dict(found.values())


def _inside(value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Generator]]:
    if isinstance(value, Generator):
        if not isinstance(value, random.SystemRandom):  # which has no state
            yield "", value
        return
    if not depth or id(value) in seen or isinstance(value, str | int | float | Tensor | nn.Module | type):
        return
    seen.add(id(value))
    entries: Iterable[tuple[Any, Any]]
    if isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
    else:
        entries = () if type(value).__module__.partition(".")[0] in _FOREIGN else getattr(value, "__dict__", {}).items()
    for key, inner in entries:
        if not isinstance(inner, str | int | float):
            yield from ((f".{key}{place}", each) for place, each in _inside(inner, depth - 1, seen))


def describe(module: nn.Module) -> dict[str, list[Any]]:
    return {name: [_kind(generator), rng.state_of(generator)] for name, generator in held_by(module).items()}


def _kind(generator: Any) -> str:
    """Generators of one kind take each other's states."""
    if hasattr(generator, "device"):
        return str(generator.device.type)
    return objects.class_name(getattr(generator, "bit_generator", generator))


def plan_load(plan: Plan, item: str, module: nn.Module, saved: Mapping[str, list[Any]]) -> None:
    # Ranks that start from one set of weights keep the streams that they were given.
    if not saved or (not plan.continues and not plan.ranks.is_own and plan.ranks.size > 1):
        return
    live, unfit = held_by(module), []
    for name, (kind, state) in saved.items():
        if name not in live or _kind(live[name]) != kind:
            unfit.append(f"{item}.{name} ({kind})")
            continue
        generator, keys = live[name], (item, "details", "generators", name)
        states = plan.transfer.value(state, keys), rng.state_of(generator)
        plan.changes.append(Change(item, *(partial(rng.set_state_of, generator, each) for each in states)))
        if (seed := plan.ranks.seed_for(keys)) is not None:
            plan.finishes.append(partial(rng.reseed, generator, seed))
    if unfit and plan.continues:
        plan.departures.append(
            f"The saved module held the generators {listed(unfit, show=str)}, and the target has none of that kind "
            "there. Make them before loading."
        )
