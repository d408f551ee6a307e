"""Filling an optimizer, and whatever else it takes for the run to go on as it would have."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Optimizer

from torchrelay._text import listed
from torchrelay._torch import private
from torchrelay._torch.optimizers import Names, innermost, is_laid_out_like, is_optimizer, parameters_of
from torchrelay.checkpoint import dtensor, memory
from torchrelay.checkpoint.items import optimizer_state, stateful, zero
from torchrelay.checkpoint.items.optimizer import (
    Key,
    has_modules,
    inner_optimizers,
    is_optimizer_state,
    parameter_order,
)
from torchrelay.checkpoint.items.pairing import Pairing
from torchrelay.checkpoint.plan import Change, Plan
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import descendants
from torchrelay.formats.native.schema import Item
from torchrelay.formats.native.values import Compound, Keys

GroupOrders = dict[int, list[int | None]]  # each loaded optimizer's `Pairing.group_order`, by its id

# These choose a kernel for the device at hand, or describe the target itself, so a file has no say in them.
_LOCAL_SETTINGS = ("foreach", "fused", "capturable", "param_names", "params")
_ADDED_LATER = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "params", "param_names"}


def plan_load(
    plan: Plan, item: str, optimizer: Any, saved: Item, names: Names, *, is_inner: bool = False
) -> GroupOrders:
    """For anything that `takes_steps`, with the optimizers inside it."""
    orders: GroupOrders = {}
    plan.finishes += optimizer_state.keeping_containers(optimizer)
    if not (is_optimizer(optimizer) and is_optimizer_state(saved.state)):
        stateful.plan_load(plan, item, optimizer, saved)
        _check_order(plan, item, optimizer, saved, names)
    elif why := _other_kind(optimizer, saved):
        plan.misfits[item] = why
        return orders
    else:
        pairing = Pairing(plan, item, optimizer, saved, names)
        _Target(plan, item, optimizer, saved, pairing, names).plan_load()
        orders = dict.fromkeys(map(id, (optimizer, innermost(optimizer))), pairing.group_order)
    for place, inner in inner_optimizers(optimizer):
        match saved.details.get("inner", {}).get(place):
            case [kind, state, dict(details)]:
                orders |= plan_load(plan, f"{item}.{place}", inner, Item(kind, state, details), names, is_inner=True)
            case _ if not is_inner:
                _check_inner(plan, f"{item}.{place}", inner, is_recorded="inner" in saved.details)
    return orders


class _Target:
    """An optimizer whose saved state has PyTorch's form."""

    def __init__(self, plan: Plan, item: str, optimizer: Any, saved: Item, pairing: Pairing, names: Names) -> None:
        self._plan, self._item, self._optimizer, self._saved = plan, item, optimizer, saved
        self._pairing, self._names = pairing, names
        self._parameters = parameters_of(optimizer)
        self._paired = [(pairing.keys[id(p)], p) for p in self._parameters if id(p) in pairing.keys]
        self._holder = optimizer if "state" in vars(optimizer) else innermost(optimizer)
        if zero.is_zero(optimizer):
            self._holder = optimizer.optim
        self._claimed: set[Hashable] = set()
        # PyTorch's own loading keeps the tensors that it is given and only rebinds attributes.
        is_inherited = type(optimizer).load_state_dict is Optimizer.load_state_dict
        self._is_stock = is_inherited and not private.has_load_hooks(optimizer)

    def plan_load(self) -> None:
        optimizer, saved, item = self._optimizer, self._saved.state, self._item
        backup = (
            stateful.Backup(None, stateful.restorer(optimizer)) if self._is_stock else stateful.backed_up(optimizer)
        )
        others = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
        shared = {key: value for key, value in saved["state"].items() if key not in self._pairing.group_of}
        state = self._value(self._in_live_order({**others, "state": shared}), (), backup.state)
        state["param_groups"] = self._groups()
        entries = {}
        for position, parameter in enumerate(self._parameters):
            key, old = self._pairing.keys.get(id(parameter)), getattr(self._holder, "state", {}).get(parameter)
            if key is None and old:
                state["state"][position] = old
            elif key is not None and key in saved["state"]:
                state["state"][position] = entries[key] = self._entry(key, parameter, old or {})

        def apply() -> None:
            optimizer.load_state_dict(state)
            for key, parameter in self._paired:
                if key in entries and (loaded := getattr(self._holder, "state", {}).get(parameter)):
                    caster = optimizer_state.CastRepair(parameter, self._saved_dtype(key, parameter))
                    self._holder.state[parameter] = caster.repaired(loaded, entries[key], f"{item}.{key}")
                    self._plan.losses |= caster.losses

        self._plan.changes.append(Change(item, apply, backup.restore))
        self._plan_values()
        self._plan_frozen()

    def _value(self, saved: Any, keys: Keys, like: Any) -> Any:
        return self._plan.transfer.value(saved, (self._item, *keys), like, self._holder)

    def _saved_dtype(self, key: Key, parameter: Tensor) -> torch.dtype | None:
        """The type that the parameter had. None if the file does not say."""
        if recorded := self._saved.details.get("parameters", {}).get(key):
            return getattr(torch, recorded[0])
        weight = self._plan.weights.get(id(parameter))
        return weight.dtype if weight else None

    def _groups(self) -> list[dict[str, Any]]:
        groups, start = [], 0
        for live, source in zip(self._optimizer.param_groups, self._pairing.group_order, strict=True):
            group = dict(live)
            if source is not None:
                saved = self._saved.state["param_groups"][source]
                order = self._order(live["params"], saved["params"])
                settings = {key: value for key, value in saved.items() if key not in _LOCAL_SETTINGS}
                for key in settings.keys() - getattr(self._optimizer, "defaults", {}).keys() if order else ():
                    if isinstance(settings[key], list) and len(settings[key]) == len(order):
                        settings[key] = [settings[key][index] for index in order]
                group |= self._value(settings, ("param_groups", source), live)
            group["params"] = list(range(start, start := start + len(live["params"])))
            groups.append(group)
        return groups

    def _order(self, parameters: list[Tensor], keys: list[Key]) -> list[int]:
        """The saved position of each parameter; or nothing, if they are in the saved order or not the saved ones."""
        positions = {key: position for position, key in enumerate(keys)}
        order = [positions.get(self._pairing.keys.get(id(parameter), ""), -1) for parameter in parameters]
        return order if order != sorted(order) == list(range(len(keys))) else []

    def _in_live_order(self, extras: dict[str, Any]) -> dict[str, Any]:
        """State outside the parameters' own entries may still follow their order."""
        if not (order := self._order(self._parameters, list(self._pairing.group_of))):
            return extras
        self._plan.is_reordered = True
        shapes = [tuple(parameter.shape) for parameter in self._parameters]
        reordering = optimizer_state.Reordering(order, shapes)
        extras = reordering.applied(extras, self._item)
        if isinstance(self._holder, LBFGS):
            self._plan.finishes.append(lambda: optimizer_state.restore_order(self._holder, order))
        else:
            reordering.look_for_flat_state(self._saved.state["state"], f"{self._item}.state")
        if reordering.doubtful:
            self._plan.departures.append(
                f"The parameters of {self._item} are in another order than when saved, and "
                f"{listed(reordering.doubtful)} may follow that order. Give them in the order that they had."
            )
        return extras

    def _entry(self, key: Key, parameter: Tensor, old: Mapping[str, Any]) -> Any:
        """One parameter's state. Tensors that a stock optimizer has already are reused."""
        transfer, saved = self._plan.transfer, self._saved.state["state"][key]
        if not isinstance(saved, dict):
            return self._value(saved, ("state", key), parameter)
        entry = {}
        for name, value in saved.items():
            live = old.get(name)
            is_scalar = isinstance(value, LazyTensor) and not value.shape
            if not isinstance(value, LazyTensor) or (is_scalar and (name == "step" or parameter.ndim)):
                like = [parameter] * len(value) if dtensor.is_dtensor(parameter) and type(value) is list else None
                entry[name] = self._value(
                    value, ("state", key, name), parameter if isinstance(value, Compound) else like
                )
            elif self._is_stock and isinstance(live, Tensor) and self._claim(live, value, parameter):
                transfer.into(f"{self._item}.{key}.{name}", value, live)
                entry[name] = live
            else:
                entry[name] = transfer.new(value, parameter, as_state=True)
        return entry

    def _claim(self, live: Tensor, saved: LazyTensor, parameter: Tensor) -> bool:
        """Whether `live` can be overwritten with `saved`: it is what we would allocate, and nothing is tied to it."""
        ends = dtensor.tie_identity(live), saved.identity
        fits = (
            not dtensor.why_opaque(live)
            and live.shape == saved.shape
            and live.dtype == parameter.dtype == memory.torch_dtype(saved.dtype)
            and is_laid_out_like(live, parameter)
            and dtensor.placement_of(live) == dtensor.placement_of(parameter)
            and ends[0] != dtensor.tie_identity(parameter)
            and self._claimed.isdisjoint(ends)
        )
        if fits:
            self._claimed.update(ends)
        return fits

    def _plan_values(self) -> None:
        """Of the trained tensors that no other target holds. Loading the optimizer alone leaves them as they are."""
        values, unfilled = self._saved.details.get("values", {}), []
        for key, parameter in self._paired if has_modules(self._names) else ():
            if key in values:
                self._plan.fill(f"{self._item}.{key}", values[key], parameter)
            elif id(parameter) in self._names or not parameter.requires_grad or nn.parameter.is_lazy(parameter):
                continue
            elif tuple(parameter.shape) not in self._plan.spare_shapes:  # or the script may restore it itself
                unfilled.append(f"{self._item}.{key} of shape {list(parameter.shape)}")
        if unfilled:
            self._plan.departures.append(
                f"{self._item} trains tensors outside the loaded modules, whose values are not in the file: "
                f"{listed(unfilled, show=str)}. Save and load each as an item."
            )

    def _plan_frozen(self) -> None:
        """Freeze and unfreeze as the saved run had, where the file says how and nothing has fixed it since."""
        if (frozen := self._saved.details.get("frozen")) is not None:
            frozen = set(frozen)
            changed = [(key, p) for key, p in self._paired if p.requires_grad == (key in frozen)]
        else:
            changed = [(key, p) for key, p in self._paired if not p.requires_grad and self._has_stepped(key)]
        if frozen is not None and self._plan.strict and not self._plan.has_ddp:
            self._plan.finishes += [lambda p=p, on=not p.requires_grad: p.requires_grad_(on) for _, p in changed]
            return
        for is_trained, then, now in (False, "being trained", "frozen"), (True, "frozen", "being trained"):
            if names := [self._names.get(id(p), [key])[0] for key, p in changed if p.requires_grad == is_trained]:
                self._plan.departures.append(
                    f"{listed(names)} were {then} in the saved run, and are {now} now. "
                    f"To continue that run, call requires_grad_({not is_trained}) on them before loading."
                )

    def _has_stepped(self, key: Key) -> bool:
        entry = self._saved.state["state"].get(key)
        step = entry.get("step") if isinstance(entry, dict) else None
        return bool(entry) and bool(step.numpy().any() if isinstance(step, LazyTensor) else step != 0)


def _other_kind(optimizer: Any, saved: Item) -> str | None:
    inner = innermost(optimizer)
    wanted = set(getattr(inner, "defaults", ())) - _ADDED_LATER
    found = {setting for group in saved.state["param_groups"] for setting in group} - _ADDED_LATER
    # A later PyTorch adds settings, but only another algorithm has lost some too.
    if not (why := stateful.other_class(saved, inner)) and wanted - found and found - wanted:
        why = f"the state of another kind of optimizer, with no {min(wanted - found)!r}"
    return why


def _check_order(plan: Plan, item: str, optimizer: object, saved: Item, names: Names) -> None:
    """For a state_dict of a form of its own, in which we cannot tell what belongs to which parameter."""
    then, now = saved.details.get("order"), parameter_order(optimizer, names)
    if then and then != now and set(then) == set(now):
        by_name = {id(node) for node in descendants(saved.details)}
        if any(isinstance(n, LazyTensor) and n.shape and id(n) not in by_name for n in descendants(saved.state)):
            plan.departures.append(
                f"The parameters of {item} are in another order than when saved, and its state_dict does not say "
                "whose each tensor is. Give them in the order that they had."
            )


def _check_inner(plan: Plan, name: str, inner: Optimizer, *, is_recorded: bool) -> None:
    """For an inner optimizer of which the file has no record of ours. The outer one may restore it all the same."""
    before = inner.state
    is_stateless = isinstance(inner, SGD) and not any(group["momentum"] for group in inner.param_groups)

    def check() -> None:
        if inner.state is before and not (is_stateless or (inner.state and not is_recorded)):
            plan.departures.append(
                f"The file has no state for the inner optimizer {name}, which would start afresh. "
                "Save it as an item of its own, or save the outer one with torchrelay."
            )

    plan.checks.append(check)
