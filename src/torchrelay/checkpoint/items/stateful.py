"""Anything else with a `state_dict`: schedulers, gradient scalers, data loaders, objects of the user's."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchrelay._errors import TorchrelayError
from torchrelay.checkpoint.plan import Change, Plan
from torchrelay.formats.native.schema import Item

# What PyTorch's schedulers keep for each parameter group, in the groups' order.
_BY_GROUP = ("base_lrs", "_last_lr", "max_lrs", "min_lrs", "lr_lambdas", "base_momentums", "max_momentums")
_BY_PHASE = ("_milestones", "_schedule_phases")


def is_stateful(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "state_dict", None))


def class_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def other_class(saved: Item, live: Any) -> str | None:
    """PyTorch's optimizers and schedulers accept each other's state without a word, so we compare their names."""
    was, now = str(saved.details.get("class")), class_name(live)
    names = was.rpartition(".")[2], now.rpartition(".")[2]
    if was.startswith("torch.optim.") and now.startswith("torch.optim.") and names[0] != names[1]:
        return f"{names[0]} in the file, {names[1]} in the target"
    return None


def restorer(target: Any) -> Callable[[], None]:
    """Takes back a `load_state_dict` that only rebinds attributes."""
    before = dict(vars(target))

    def undo() -> None:
        vars(target).clear()
        vars(target).update(before)

    return undo


def plan_scheduler(plan: Plan, item: str, target: Any, saved: Item, sources: Sequence[int | None] | None) -> None:
    """`sources` gives the saved position of each of its optimizer's groups, if that is being loaded too."""
    if why := other_class(saved, target):
        plan.misfits[item] = why
        return
    if sources is not None and isinstance(saved.state, dict):
        order = [position if source is None else source for position, source in enumerate(sources)]
        if sorted(order) != list(range(len(saved.state.get("_last_lr", order)))):
            plan.misfits[item] = "saved for other parameter groups"
            return
        if order != sorted(order):
            saved = saved._replace(state=_regrouped(item, saved.state, order))
    plan_object(plan, item, target, saved)


def plan_object(plan: Plan, item: str, target: Any, saved: Item) -> None:
    if isinstance(target, DataLoader) and hasattr(target, "next_iter_state"):
        # Asking torchdata's loader for its state would start its workers.
        state = plan.transfer.value(saved.state, (item,))
        plan.changes.append(Change(item, lambda: _resume_loader(target, state), restorer(target)))
        return
    present, undo = backed_up(target)
    state = plan.transfer.value(saved.state, (item,), present)
    plan.changes.append(Change(item, lambda: target.load_state_dict(state), undo))


def backed_up(target: Any) -> tuple[Any, Callable[[], object]]:
    """A copy of an object's state, and a function that puts it back."""
    try:
        present = copy.deepcopy(target.state_dict())
    except Exception:  # some objects have no state until they are given one
        return None, restorer(target) if hasattr(target, "__dict__") else lambda: None
    return present, lambda: target.load_state_dict(present)


def _resume_loader(loader: Any, state: Any) -> None:
    loader.load_state_dict(state)

    # Every new iterator draws a seed from torch's generator. The one that continues a saved epoch must not, since the
    # run that never stopped made no such draw. It cannot be made now: the script may still call set_epoch.
    def without_a_draw() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            return loader._get_iterator()

    loader._get_iterator = without_a_draw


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
                raise TorchrelayError(
                    f"{item} cannot be loaded: its optimizer's parameter groups are in another order than when saved, "
                    f"and its list {key!r} may follow that order. Build the groups in the order that they had."
                )
    return result
