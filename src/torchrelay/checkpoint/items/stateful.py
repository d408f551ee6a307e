"""Anything with a `state_dict` that no other kind claims: gradient scalers, data loaders, objects of the user's."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from torchrelay._torch import private
from torchrelay.checkpoint.objects import class_name
from torchrelay.checkpoint.plan import Change, Plan
from torchrelay.formats.native.schema import Item


class Backup(NamedTuple):
    state: Any  # a copy of the object's, or None if it has none to give
    restore: Callable[[], object]


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "state_dict", None))


def describe(value: object, state: object) -> Item:
    return Item("object", state, {"class": class_name(value)})


def other_class(saved: Item, live: object) -> str | None:
    """PyTorch's optimizers and schedulers accept each other's state without a word, so we compare their names."""
    was, now = str(saved.details.get("class")), class_name(live)
    names = was.rpartition(".")[2], now.rpartition(".")[2]
    if was.startswith("torch.optim.") and now.startswith("torch.optim.") and names[0] != names[1]:
        return f"{names[0]} in the file, {names[1]} in the target"
    return None


def starts_workers(target: object) -> bool:
    """Whether this is torchdata's loader, which starts its workers when it is asked for its state."""
    return isinstance(target, DataLoader) and hasattr(target, "next_iter_state")


def plan_load(plan: Plan, item: str, target: Any, saved: Item) -> None:
    if starts_workers(target):
        state = plan.transfer.value(saved.state, (item,), None, target)
        plan.changes.append(Change(item, lambda: _resume_loader(target, state), restorer(target)))
        return
    backup = backed_up(target)
    state = plan.transfer.value(saved.state, (item,), backup.state, target)
    plan.changes.append(Change(item, lambda: target.load_state_dict(state), backup.restore))


def restorer(target: object) -> Callable[[], None]:
    """Takes back a `load_state_dict` that only rebinds attributes."""
    before = dict(vars(target))

    def undo() -> None:
        vars(target).clear()
        vars(target).update(before)

    return undo


def backed_up(target: Any) -> Backup:
    try:
        present = copy.deepcopy(target.state_dict())
    except Exception:  # some objects have no state until they are given one
        return Backup(None, restorer(target) if hasattr(target, "__dict__") else lambda: None)
    return Backup(present, lambda: target.load_state_dict(present))


def _resume_loader(loader: Any, state: object) -> None:
    loader.load_state_dict(state)
    # Every new iterator draws a seed from torch's generator. The one that continues a saved epoch must not, since the
    # run that never stopped made no such draw. It cannot be made now: the script may still call set_epoch.
    private.around_next_iterator(loader, lambda: torch.random.fork_rng(devices=[]))
