"""Saving optimizers: PyTorch's own state_dict, with parameters' names in place of positions wherever they have one."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchrelay._torch.optimizers import Names, TrainsOnStore, innermost, is_optimizer, parameter_names, parameters_of
from torchrelay._torch.tensors import dtype_name
from torchrelay.checkpoint import dtensor, objects
from torchrelay.checkpoint.items import stateful, zero
from torchrelay.formats.native.schema import Item
from torchrelay.formats.native.values import unstorable

Key = str | int  # what a saved state_dict calls a parameter


def takes_steps(value: object) -> bool:
    """True also of an object that only steps several optimizers together."""
    methods = (getattr(value, name, None) for name in ("step", "zero_grad"))
    return not isinstance(value, nn.Module) and (is_optimizer(value) or all(map(callable, methods)))


def is_optimizer_state(state: object) -> bool:
    match state:
        case {"state": dict(), "param_groups": list(groups)}:
            return all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
    return False


def names_among(items: Mapping[str, object]) -> Names:
    """The names of the modules' parameters, and of the tensors that are items themselves."""
    return {id(value): [item] for item, value in items.items() if isinstance(value, Tensor)} | parameter_names(items)


def has_modules(names: Names) -> bool:
    return any("." in aliases[0] for aliases in names.values())


def inner_optimizers(outer: object) -> Iterator[tuple[str, Optimizer]]:
    """The optimizers that `outer` holds, by attribute, except those whose state is its own."""
    if isinstance(outer, TrainsOnStore) or zero.is_zero(outer):
        return
    for name, value in getattr(outer, "__dict__", {}).items():
        inside = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
        )
        for place, inner in [(name, value), *((f"{name}.{k}", v) for k, v in inside if isinstance(v, Optimizer))]:
            if isinstance(inner, Optimizer) and inner is not outer and inner.state is not getattr(outer, "state", None):
                yield place, inner


def parameter_order(optimizer: object, names: Names) -> list[str | None]:
    holders = [optimizer] if is_optimizer(optimizer) else [inner for _, inner in inner_optimizers(optimizer)]
    return [names.get(id(parameter), [None])[0] for holder in holders for parameter in parameters_of(holder)]


def describe(item: str, optimizer: Any, names: Names, outer: tuple[object, ...] = ()) -> Item:
    state = optimizer.state_dict()
    if is_optimizer(optimizer) and is_optimizer_state(state):
        described = _by_name(item, optimizer, state, names)
    else:
        described = stateful.describe(optimizer, state)
        described.details["order"] = parameter_order(optimizer, names)
    # A wrapper's state_dict often leaves the inner optimizer out. Tensors that both list are stored once.
    described.details["inner"] = {
        place: [*describe(f"{item}.{place}", inner, names, (*outer, optimizer))]
        for place, inner in inner_optimizers(optimizer)
        if inner not in outer
    }
    return described


def _by_name(item: str, optimizer: Any, state: Mapping[str, Any], names: Names) -> Item:
    groups = state["param_groups"]
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in optimizer.param_groups]:
        raise unstorable((item,), "an optimizer whose state_dict lists other parameters", "Save that state as data")
    indices = [index for group in groups for index in group["params"]]
    keys: dict[Key, Key] = {}
    types, frozen, values = {}, [], {}
    keeps_values = has_modules(names)  # An optimizer that is saved without any leaves all weights to the script.
    for index, parameter in zip(indices, parameters_of(optimizer), strict=True):
        key = keys[index] = names[id(parameter)][0] if id(parameter) in names else index
        if not parameter.requires_grad:
            frozen.append(key)
        if not nn.parameter.is_lazy(parameter):
            types[key] = [dtype_name(parameter.dtype), list(parameter.shape)]
        # Such as a learnt temperature, or master weights.
        is_trained = parameter.requires_grad or index in state["state"]
        if keeps_values and id(parameter) not in names and is_trained and not dtensor.why_opaque(parameter):
            values[key] = parameter
    named = {
        **state,
        "state": {keys.get(index, index): entry for index, entry in state["state"].items()},
        "param_groups": [{**group, "params": [keys[index] for index in group["params"]]} for group in groups],
    }
    details = {"class": objects.class_name(innermost(optimizer)), "parameters": types, "frozen": frozen}
    return Item("optimizer", named, details | {"values": values})
