"""Dataclasses and namespaces as targets: their fields are set in place."""

from collections.abc import Mapping

from torch import nn

from torchrelay.checkpoint import objects
from torchrelay.checkpoint.plan import Change, Plan
from torchrelay.formats.native.schema import Item
from torchrelay.formats.native.values import Instance


def plan_load(plan: Plan, item: str, target: object, saved: Item) -> None:
    fields = saved.state.state if isinstance(saved.state, Instance) else saved.state
    if not isinstance(fields, Mapping):
        plan.misfits[item] = "not a set of fields in the file"
        return
    before = objects.fields_of(target)
    if before:  # An empty namespace takes whatever was saved.
        plan.missing += [f"{item}.{name}" for name in before if name not in fields]
        plan.unexpected += [f"{item}.{name}" for name in fields if name not in before]
    wanted = {name: value for name, value in fields.items() if name in before or not before}
    for name in [name for name in wanted if isinstance(before.get(name), nn.Parameter)]:  # An optimizer may hold it.
        plan.fill(f"{item}.{name}", wanted.pop(name), before[name])
    values = plan.transfer.value(wanted, (item,), before, target)

    def undo() -> None:
        for name in objects.fields_of(target).keys() - before.keys():
            delattr(target, name)
        objects.set_fields(target, before)

    plan.changes.append(Change(item, lambda: objects.set_fields(target, values), undo))
