"""What can be told of a checkpoint that has only rank 0's state, though a job of several ranks saved it."""

from collections.abc import Mapping
from typing import Any

import torch

from torchrelay._text import listed
from torchrelay.checkpoint import foresight
from torchrelay.checkpoint.items.rng import RandomState
from torchrelay.checkpoint.plan import Plan

_REMEDY = "Save on every rank"


def plan_checks(plan: Plan, targets: Mapping[str, Any]) -> None:
    """Refuse to give the other ranks rank 0's state where theirs can be shown to have been another."""
    ranks = plan.ranks
    if ranks.is_known or 1 in (ranks.saved_size, ranks.size):
        return
    if plan.continues and ranks.is_cut_short:
        plan.departures.append(
            "Every rank saved the checkpoint before this one, but this one has only rank 0's state, as when a job ends "
            "before its slowest rank has saved. Delete it to go on from an earlier one; otherwise each gets rank 0's."
        )
    elif plan.resuming:
        if ranks.saved_size == ranks.size:
            plan.checks.append(lambda: _check_generators(plan, targets))
    elif ranks.rank and not foresight.acts_as_one(targets):  # In a `load`, the ranks cannot compare their states.
        before = {name: _seeds(target) for name, target in targets.items()}
        plan.checks.append(lambda: _check_seeds(plan, targets, before))


def _check_generators(plan: Plan, targets: Mapping[str, Any]) -> None:
    """On as many ranks as before, a new stream would be another run. A script need not seed what it never uses."""
    names = [
        name
        for name, target in targets.items()
        if isinstance(target, RandomState | torch.nn.Module)
        and plan.ranks.keys_apart(name) - (target._never_drawn_from() if isinstance(target, RandomState) else set())
    ]
    if names:
        plan.departures.append(
            f"The generators of {listed(names)} differ between these ranks, and the file has only one process's. "
            f"{_REMEDY}, or seed them alike on all; otherwise the other ranks get new streams."
        )


def _check_seeds(plan: Plan, targets: Mapping[str, Any], before: Mapping[str, object]) -> None:
    if names := [name for name, target in targets.items() if _seeds(target) != before[name]]:
        plan.departures.append(
            f"Rank {plan.ranks.rank} has seeded {listed(names)} in another way than rank 0 had, and the file has only "
            f"one process's state. {_REMEDY}, or seed alike on all; otherwise each gets rank 0's."
        )


def _seeds(target: object) -> object:
    """The seeds that a target remembers, as torch's generators and a loader do."""
    if isinstance(target, RandomState):
        generators = torch.default_generator, *target._generators
        return [each.initial_seed() for each in generators if isinstance(each, torch.Generator)]
    return seed if isinstance(seed := getattr(target, "seed", None), int) else None
