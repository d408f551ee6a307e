"""What a resume can tell from the fresh targets alone, before any time is spent on training."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer

from torchrelay._torch import attachment, rng
from torchrelay.checkpoint import objects
from torchrelay.checkpoint.capture import Snapshot
from torchrelay.checkpoint.items import generators, optimizer, stateful, zero
from torchrelay.checkpoint.items.rng import RandomState
from torchrelay.checkpoint.own_part import summary_of
from torchrelay.checkpoint.rank_state import RankState
from torchrelay.checkpoint.ranks import Call
from torchrelay.formats.native.values import Keys, UnstorableError


def check_savable(targets: Mapping[str, Any]) -> None:
    """Raise what a save of the targets would, except for what is not yet initialised."""
    for name, target in targets.items():
        if not (stateful.starts_workers(target) or zero.is_zero(target)):
            _described(name, target)


def check_after_first_step(targets: Mapping[str, Any]) -> None:
    """An optimizer makes its state in its first step, so that is the earliest time to find that it cannot be saved."""
    for name, target in targets.items():
        if isinstance(target, Optimizer) and type(target).state_dict is Optimizer.state_dict:
            with contextlib.suppress(AttributeError):  # A wrapper may never have called Optimizer's constructor.
                if not target.state:
                    target.register_step_post_hook(_FirstStep(name))


class _FirstStep:
    """A hook that acts once. It cannot remove itself while the optimizer goes through its hooks."""

    def __init__(self, name: str) -> None:
        self._name: str | None = name

    def __call__(self, stepped: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._name and stepped.state:
            name, self._name = self._name, None
            _described(name, stepped)


def _described(name: str, target: object) -> Snapshot | None:
    try:
        with contextlib.nullcontext() if isinstance(target, Optimizer) else rng.preserved():  # A loader may draw.
            return Snapshot({name: target}, {}, is_trial=True)
    except UnstorableError:
        raise
    except Exception:  # Some objects have no state until they have been used.
        return None


def acts_as_one(targets: Mapping[str, Any]) -> bool:
    """The ranks of a parallelized module stand for one process, whatever they started with."""
    modules = [each for target in targets.values() if isinstance(target, nn.Module) for each in target.modules()]
    return any(map(attachment.engine_of, modules))


def compare_ranks(ranks: RankState, targets: Mapping[str, Any], call: Call) -> None:
    """For a file with one process's state: note where the ranks of this job have started apart, as by their seeds."""
    own = {} if ranks.is_known or acts_as_one(targets) else dict(_fresh_states(targets))
    digests = {json.dumps(keys): _digest(keys[0], value) for keys, value in own.items()}
    everyones = call.all_gather(digests)
    for keys in own:
        found = {theirs.get(json.dumps(keys)) for theirs in everyones} - {None}
        if len(found) > 1 and (item := ranks.items.get(keys[0])):
            ranks.note_apart(keys, [*keys, item.state if isinstance(targets[keys[0]], RandomState) else item.details])


def _fresh_states(targets: Mapping[str, Any]) -> Iterator[tuple[Keys, Any]]:
    for name, target in targets.items():
        if isinstance(target, nn.Module):
            yield from (((name, "details", "generators", k), v) for k, v in generators.describe(target).items())
        elif isinstance(target, RandomState):
            state = target.state_dict()
            yield from (((name, "generators", index), each) for index, each in enumerate(state.pop("generators")))
            # A GPU is seeded with the CPU, and may not have been started yet.
            yield from (((name, key), state[key if key in ("python", "numpy") else "torch"]) for key in state)
        elif not (optimizer.takes_steps(target) or stateful.starts_workers(target) or objects.is_record(target)):
            with contextlib.suppress(UnstorableError):
                if stateful.is_stateful(target) and (snapshot := _described(name, target)):
                    yield (name,), json.dumps(snapshot.items)  # Its tensors may be random, as weights are.


def _digest(name: str, value: object) -> str:
    if isinstance(value, str):
        return xxhash.xxh3_64_hexdigest(value.encode())
    return summary_of(Snapshot({name: value}, {})).items[name]
