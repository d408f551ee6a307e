"""What the check answers, and how it tells a difference from rounding."""

from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from torchrelay._errors import MismatchError
from torchrelay.parallel.context import CannotCut

EQUAL_ROWS = "equal rows"
_MARGIN = 4  # times the measured effect of rounding


class Status(Enum):
    AGREES = "agrees"
    DIFFERS = "differs"
    UNKNOWN = "could not compare"  # This is never a pass.


class Verdict(NamedTuple):
    status: Status
    reason: str = ""
    layer: str | None = None  # where it differs; "" is the module's own forward
    error: float = 0.0  # the largest relative distance that was seen
    is_repairable: bool = True  # Running on the whole batch would mend it.
    weakness: str | None = None  # what in these rows or weights could hide a fault
    is_linear: bool = True  # The gradients are in proportion to the loss's own.
    is_repeatable: bool = True  # A shard that was run twice, or on two replicas, gave the same bits.


class Disagreement(MismatchError):
    """A verdict other than "agrees", as an error."""

    def __init__(self, message: str, verdict: Verdict) -> None:
        super().__init__(message)
        self.verdict = verdict


class SamplesMix(Disagreement, CannotCut):
    """The shards ran, but their results are not one device's, or could not be shown to be."""


def describe_layer(layers: Mapping[str, nn.Module], name: str | None) -> str:
    return f"layer {name!r} ({type(layers[name]).__name__})" if name and name in layers else "the module's own forward"


EVENTS = "events"
Errors = dict[str, dict[str, float]]  # relative distances, by kind and by name. Events are in the order of the run.


def beyond(errors: Errors, limits: Mapping[str, float]) -> Errors:
    kept = {kind: {name: e for name, e in each.items() if e > limits[kind]} for kind, each in errors.items()}
    return {kind: each for kind, each in kept.items() if each}


def unexplained(errors: Errors, noises: Iterable[Errors]) -> Errors:
    """The `errors` that are far larger than those of the same kind in every one of the `noises`, which come lazily."""
    for noise in noises if errors else ():
        levels = {
            kind: dict.fromkeys(errors.get(kind, ()), max(each.values(), default=0)) for kind, each in noise.items()
        }
        if EVENTS in noise:  # Rounding grows along the network, so an event is held to what came before it.
            levels[EVENTS] = dict(zip(noise[EVENTS], accumulate(noise[EVENTS].values(), max), strict=True))
        errors = {
            kind: kept
            for kind, each in errors.items()
            if (kept := {name: e for name, e in each.items() if e > _MARGIN * levels.get(kind, {}).get(name, 0)})
        }
        if not errors:
            break
    return errors
