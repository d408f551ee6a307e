"""Learning-rate schedulers, which must stay in step with their optimizer's parameter groups."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from torchrelay._errors import MismatchError
from torchrelay._torch import private
from torchrelay.checkpoint.items import stateful
from torchrelay.checkpoint.plan import Plan
from torchrelay.formats.native.schema import Item

# What PyTorch's schedulers keep for each parameter group, in the groups' order.
_BY_GROUP = (
    "base_lrs",
    private.LAST_LEARNING_RATES,
    "max_lrs",
    "min_lrs",
    "lr_lambdas",
    "base_momentums",
    "max_momentums",
)
_BY_PHASE = ("_milestones", "_schedule_phases")


def is_scheduler_state(state: object) -> bool:
    return isinstance(state, Mapping) and ("last_epoch" in state or "_schedulers" in state)


def plan_load(plan: Plan, item: str, target: LRScheduler, saved: Item, sources: Sequence[int | None] | None) -> None:
    """`sources` gives the saved position of each of its optimizer's groups, if that is being loaded too."""
    if why := stateful.other_class(saved, target):
        plan.misfits[item] = why
        return
    if sources is not None and isinstance(saved.state, dict):
        order = [position if source is None else source for position, source in enumerate(sources)]
        # Groups that were added after the scheduler's last step have no entry in its lists yet.
        known = len(saved.state.get(private.LAST_LEARNING_RATES, order))
        if None in sources[known:] or sorted(order[:known]) != list(range(known)):
            plan.misfits[item] = "saved for other parameter groups"
            return
        if order[:known] != list(range(known)):
            saved = saved._replace(state=_regrouped(item, saved.state, order[:known]))
    stateful.plan_load(plan, item, target, saved)
    plan.checks.append(lambda: plan.departures.extend(_disagreements(item, target, with_optimizer=sources is not None)))


def check_unscheduled(plan: Plan, item: str, optimizer: Any, saved: Item) -> None:
    """For an optimizer that is loaded without its scheduler. A scheduler leaves `initial_lr` in each group."""
    if any("initial_lr" in group for group in optimizer.param_groups):
        rates = [(group.get("lr"), group.get("initial_lr")) for group in saved.state["param_groups"]]
        if moved := [now for now, first in rates if isinstance(now, float) and first is not None and now != first]:
            plan.departures.append(
                f"{item} has a learning rate of {moved[0]:.4g} from a schedule, but its scheduler is not loaded, so "
                "the schedule would start again. Save and load the scheduler as an item too."
            )


def _disagreements(item: str, scheduler: Any, *, with_optimizer: bool) -> list[str]:
    last = getattr(scheduler, private.LAST_LEARNING_RATES, ())
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    # Where the optimizer was loaded too, any difference was there in the saved run, as after a warm-up by hand.
    if not with_optimizer and (rates := _first_difference(last, [group["lr"] for group in groups])):
        return [
            f"{item} last set a learning rate of {rates[0]:.4g}, but its optimizer has {rates[1]:.4g}. "
            "Make the scheduler first, and then load it and its optimizer in one call."
        ]
    if type(scheduler) is LambdaLR:  # Its functions are code, which no checkpoint holds.
        pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
        if rates := _first_difference(last, [base * function(scheduler.last_epoch) for base, function in pairs]):
            return [
                f"{item} was saved with a learning rate of {rates[0]:.4g} at step {scheduler.last_epoch}, but its "
                f"function now gives {rates[1]:.4g} there. Build the schedule as it was."
            ]
    return []


def _first_difference(first: Sequence[SupportsFloat], second: Sequence[SupportsFloat]) -> tuple[float, float] | None:
    pairs = ((float(a), float(b)) for a, b in zip(first, second, strict=False))
    return next((pair for pair in pairs if not math.isclose(*pair, rel_tol=1e-6)), None)


def _regrouped(item: str, state: dict[str, Any], order: Sequence[int]) -> dict[str, Any]:
    """A scheduler's state, for an optimizer whose groups are in another order than when it was saved."""
    result = dict(state)
    for key, value in state.items():
        if key == "_schedulers":
            result[key] = [_regrouped(item, inner, order) for inner in value]
        elif isinstance(value, list) and len(value) == len(order):
            if key in _BY_GROUP:
                result[key] = [value[index] for index in order]
            elif key not in _BY_PHASE and any(entry != value[0] for entry in value):
                raise MismatchError(
                    f"{item} cannot be loaded: its optimizer's parameter groups are in another order than when saved, "
                    f"and its list {key!r} may follow that order. Build the groups in the order that they had."
                )
    return result
