"""`load`: finds each target's state in a source, and has it planned and carried out."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._names import bare_names
from torchrelay.checkpoint.items import optimizer as optimizers
from torchrelay.checkpoint.items import stateful as objects
from torchrelay.checkpoint.items.module import ModuleTarget, plan_tensor
from torchrelay.checkpoint.items.rng import RandomState
from torchrelay.checkpoint.plan import Plan
from torchrelay.checkpoint.ranks import Call
from torchrelay.checkpoint.rebuilding import is_plain
from torchrelay.checkpoint.transfer import Transfer
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Contents, descendants
from torchrelay.formats.native import Checkpoint
from torchrelay.formats.native.schema import Item
from torchrelay.formats.source import open_source
from torchrelay.weights.select.choose import Weights, candidates, choose_weights


class _LeftOutError(TorchrelayError, KeyError):
    """An entry is in the file, but was not returned."""


class Loaded(dict[str, Any]):
    """The items that were not targets. `missing` names what was left unfilled, `unexpected` what was unused."""

    def __init__(self, items: Mapping[str, Any], missing: list[str], unexpected: list[str], pickled: set[str]) -> None:
        super().__init__(items)
        self.missing, self.unexpected, self._pickled = missing, unexpected, pickled

    def __missing__(self, name: str) -> Any:
        if name in self._pickled:
            raise _LeftOutError(
                f"{name} holds objects that only unpickling could rebuild. Use torch.load if you trust the file."
            )
        raise KeyError(name)


def load(path: str | os.PathLike[str], /, *, select: str | None = None, strict: bool = True, **targets: Any) -> Loaded:
    """Fill `targets` in place from the items of the same names, and return the other items in a dict.

    `path` is a checkpoint, a `Checkpoints` folder, or anything else that `release` reads; `select` gives the key of
    the weights for the one module among the targets. If anything is damaged or does not fit, no target changes. With
    `strict=False` whatever fits is loaded, and the result's `missing` and `unexpected` name the rest. The other items
    are read into memory, an optimizer's state included; for inference, load a released file.

    Example:
        state = tr.load("state.safetensors", model=model, optimizer=optimizer)
        print(state["epoch"])
    """
    check_targets(targets)
    if select is not None and sum(isinstance(target, nn.Module) for target in targets.values()) != 1:
        raise UsageError("select chooses the weights for one module. Pass exactly one module as a target.")
    with open_source(path) as contents:
        return restore(contents, targets, Call(alone=True), select=select, strict=strict)


def check_targets(targets: Mapping[str, Any]) -> None:
    for name, target in targets.items():
        if isinstance(target, type) or not (isinstance(target, Tensor) or hasattr(target, "load_state_dict")):
            raise UsageError(
                f"{name} cannot be filled: it is a {objects.class_name(target)}, with no load_state_dict. "
                "Leave it out, and take its value from the dict that is returned."
            )


def restore(
    contents: Contents,
    targets: Mapping[str, Any],
    call: Call,
    *,
    select: str | None = None,
    strict: bool,
    resuming: bool = False,
) -> Loaded:
    """With `guess`, a lone module whose name is not in the file gets the weights that `release` would choose."""
    plan = Plan(contents, Transfer(contents.path))
    items = _items(contents)
    used = set(targets)
    modules = {name: target for name, target in targets.items() if isinstance(target, nn.Module)}
    # Our own files have the names that the user gave, so among several targets an unknown name is a mistake.
    guess = not resuming and len(targets if isinstance(contents, Checkpoint) else modules) == 1
    for name, module in modules.items():
        used |= _plan_module(plan, ModuleTarget(name, module), select, guess)
    orders: dict[int, list[int | None]] = {}
    names = optimizers.parameter_names(targets)
    # A scheduler needs to know how its optimizer's groups were paired, and others may draw from the generators.
    for name in sorted(targets, key=lambda name: _turn(targets[name])):
        target, saved = targets[name], items.get(name)
        if name in modules:
            continue
        if saved is None:
            plan.missing.append(name)
        elif isinstance(target, Tensor):
            plan_tensor(plan, name, saved.state, target)
        elif contents.flattened:
            raise TorchrelayError(
                f"{contents.path}: {name} cannot be filled, because this format does not keep the keys and lists of "
                "its state as they were. Leave it out, or load it with torch.distributed.checkpoint."
            )
        elif optimizers.is_optimizer(target) and optimizers.is_optimizer_state(saved.state):
            order = optimizers.OptimizerTarget(plan, name, target, saved, names).group_order
            orders[id(optimizers.innermost(target))] = order
        elif isinstance(target, torch.optim.lr_scheduler.LRScheduler):
            sources = orders.get(id(optimizers.innermost(getattr(target, "optimizer", None))))
            objects.plan_scheduler(plan, name, target, saved, sources)
        else:
            objects.plan_object(plan, name, target, saved)
    rest = _rest(plan, {name: item for name, item in items.items() if name not in used})
    plan.carry_out(call, strict=strict)
    return Loaded(rest, [*plan.missing, *plan.misfits], [*plan.unexpected, *plan.misfits], {*items} - used - {*rest})


def _turn(target: Any) -> int:
    return 0 if optimizers.is_optimizer(target) else 2 if isinstance(target, RandomState) else 1


def _items(contents: Contents) -> Mapping[str, Item]:
    """Of another program's file, the entries of the dict that it usually is."""
    if isinstance(contents, Checkpoint):
        return contents.items
    entries = contents.tree if isinstance(contents.tree, Mapping) else {}
    return {name: Item("data", state, {}) for name, state in entries.items() if isinstance(name, str)}


def _rest(plan: Plan, items: Mapping[str, Item]) -> dict[str, Any]:
    """The items to return, less those that only unpickling could rebuild."""
    states = {name: item.state for name, item in items.items() if is_plain(item.state)}
    plan.contents.check_expansion(node for node in descendants(states) if isinstance(node, LazyTensor))
    return {name: plan.transfer.value(state, (name,)) for name, state in states.items()}


def _plan_module(plan: Plan, target: ModuleTarget, select: str | None, guess: bool) -> set[str]:
    """Returns the names of the items that the module's weights come from."""
    contents = plan.contents
    ours = contents.items if isinstance(contents, Checkpoint) else {}
    key = select or target.item
    saved = ours.get(key)
    metadata = saved.details.get("metadata", {}) if saved and saved.kind == "module" else None
    if saved and metadata is not None and (select is None or saved.state.keys() == target.state.keys()):
        target.plan(plan, saved.state, metadata)
        return {key}
    if (
        select is None
        and not saved
        and not any(f"{found.key}.".startswith(f"{key}.") for found in candidates(contents))
    ):
        if not guess:
            plan.missing.append(key)
            return set()
        weights, state = _best_naming(contents, None, target)
    else:
        weights, state = _best_naming(contents, key, target)
    target.plan(plan, state, metadata)
    used = set()
    for part in weights.parts:
        used |= {part.key, part.key.partition(".")[0]} if part.key else {*part.state, *(part.extras.keys() & state)}
    return used


def _best_naming(contents: Contents, select: str | None, target: ModuleTarget) -> tuple[Weights, dict[str, Any]]:
    """The chosen weights, under the names that fit `target` best.

    Names alone cannot tell a wrapper from a child that is really called `module`, but the target can.
    """
    weights = choose_weights(contents, select=select)
    namings = [_with_extra_state(weights)]
    if namings[0].keys() != target.state.keys():
        stored = _with_extra_state(choose_weights(contents, select=select, keep_names=True))
        namings.append(stored)
        with contextlib.suppress(TorchrelayError):  # of names that collide
            live = {bare: name for name, bare in bare_names(target.state).items()}
            namings.append({live.get(bare, bare): stored[name] for name, bare in bare_names(stored).items()})
    return weights, max(namings, key=lambda state: len(state.keys() & target.state.keys()))


def _with_extra_state(weights: Weights) -> dict[str, Any]:
    """What modules keep with `get_extra_state` is no weight, but they need it back."""
    extras = weights.parts[0].extras if weights.parts[0].key == weights.key else {}
    return weights.tensors | {name: value for name, value in extras.items() if name.endswith("_extra_state")}
