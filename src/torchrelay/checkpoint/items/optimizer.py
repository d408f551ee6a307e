"""Optimizers: PyTorch's own state_dict, with parameters' names in place of their positions wherever they have one."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay._names import bare_module_names
from torchrelay.checkpoint import memory
from torchrelay.checkpoint.items import stateful as objects
from torchrelay.checkpoint.plan import Change, Plan
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.native.schema import Item
from torchrelay.formats.native.values import unstorable

Names = Mapping[int, list[str]]  # every `item.name` of a parameter, by its id
Key = str | int

# These choose a kernel for the device at hand, or describe the target itself, so a file has no say in them.
_LOCAL_SETTINGS = ("foreach", "fused", "capturable", "param_names")
_ADDED_LATER = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "params", "param_names"}


@runtime_checkable
class _TrainsOnStore(Protocol):
    """An optimizer whose model may be saved by way of another object, as a `ModelSync` is."""

    def __torchrelay_stand_in__(self) -> tuple[object, nn.Module]:
        """That object, and the model whose parameters it names."""


def is_optimizer(value: Any) -> bool:
    """True of wrappers around an optimizer too."""
    return isinstance(getattr(value, "param_groups", None), list)


def is_optimizer_state(state: Any) -> bool:
    match state:
        case {"state": dict(), "param_groups": list(groups)}:
            return all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
    return False


def innermost(optimizer: Any) -> Any:
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "_optimizer", None)
    return innermost(inner) if is_optimizer(inner) and inner is not optimizer else optimizer


def parameter_names(items: Mapping[str, Any]) -> Names:
    names = defaultdict(list)
    wrappers = [each for each in items.values() if is_optimizer(each) and isinstance(each, _TrainsOnStore)]
    models = {id(store): model for store, model in (each.__torchrelay_stand_in__() for each in wrappers)}
    for item, value in items.items():
        module = models.get(id(value), value)
        if isinstance(module, nn.Module):
            parameters = dict(module.named_parameters(remove_duplicate=False))
            for name, bare in bare_module_names(module, parameters).items():
                names[id(parameters[name])].append(f"{item}.{bare}")
    return dict(names)


def describe(item: str, optimizer: Any, state: Mapping[str, Any], names: Names) -> Item:
    groups = state["param_groups"]
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in optimizer.param_groups]:
        raise unstorable((item,), "an optimizer whose state_dict lists other parameters", "Save that state as data")
    keys: dict[Key, Key] = {}
    parameters = {}
    for group, live in zip(groups, optimizer.param_groups, strict=True):
        for index, parameter in zip(group["params"], live["params"], strict=True):
            keys[index] = names[id(parameter)][0] if id(parameter) in names else index
            if not nn.parameter.is_lazy(parameter):
                parameters[keys[index]] = [memory.dtype_name(parameter.dtype), list(parameter.shape)]
    named = {
        **state,
        "state": {keys.get(index, index): entry for index, entry in state["state"].items()},
        "param_groups": [{**group, "params": [keys[index] for index in group["params"]]} for group in groups],
    }
    return Item("optimizer", named, {"class": objects.class_name(innermost(optimizer)), "parameters": parameters})


class OptimizerTarget:
    """An optimizer to fill. Making one pairs its parameters with the saved ones, and notes what does not fit."""

    def __init__(self, plan: Plan, item: str, optimizer: Any, saved: Item, names: Names) -> None:
        self._plan, self._item, self._optimizer, self._saved = plan, item, optimizer, saved
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._group_of = {key: i for i, group in enumerate(saved.state["param_groups"]) for key in group["params"]}
        self._recorded = saved.details.get("parameters", {})
        self._keys: dict[int, Key] = {}  # by a parameter's id
        self.group_order: list[int | None] = []  # the saved group that each live one takes its settings from
        if why := self._other_kind():
            plan.misfits[item] = why
            return
        self._pair_parameters(names)
        self._pair_groups()
        self._plan_change()

    def _other_kind(self) -> str | None:
        inner = innermost(self._optimizer)
        wanted = set(getattr(inner, "defaults", ())) - _ADDED_LATER
        found = {setting for group in self._saved.state["param_groups"] for setting in group} - _ADDED_LATER
        # A later PyTorch adds settings, but only another algorithm has lost some too.
        if not (why := objects.other_class(self._saved, inner)) and wanted - found and found - wanted:
            why = f"the state of another kind of optimizer, with no {min(wanted - found)!r}"
        return why

    def _pair_parameters(self, names: Names) -> None:
        plan, item = self._plan, self._item
        by_name = {key for key in self._group_of if isinstance(key, str)}
        saved_modules = {key.partition(".")[0] for key in by_name}
        live_modules = {name.partition(".")[0] for aliases in names.values() for name in aliases}
        if saved_modules and not saved_modules & live_modules:
            raise TorchrelayError(
                f"{plan.contents.path}: {item} was saved by the names of the parameters in {min(saved_modules)!r}, "
                f"which is not among the targets. Load both in one call: {min(saved_modules)}=..., {item}=..."
            )
        unnamed = []
        for position, parameter in enumerate(self._parameters):
            aliases = [name for name in names.get(id(parameter), ()) if name.partition(".")[0] in saved_modules]
            if not aliases:
                unnamed.append((position, parameter))
            elif key := next((name for name in aliases if name in by_name), None):
                self._keys[id(parameter)] = key
            else:
                plan.missing.append(f"{item}.{aliases[0]}")
        positions = [key for key in self._group_of if key not in by_name]
        if len(positions) == len(unnamed):
            self._keys.update((id(parameter), key) for (_, parameter), key in zip(unnamed, positions, strict=True))
        else:  # there is no telling which were added or removed
            plan.missing += [f"{item}.{position}" for position, _ in unnamed]
        used = set(self._keys.values())
        plan.unexpected += [f"{item}.{key}" for key in self._group_of if key not in used]
        for parameter in self._parameters:
            if id(parameter) in self._keys and not nn.parameter.is_lazy(parameter):
                shape = self._saved_shape(self._keys[id(parameter)])
                if shape is not None and shape != list(parameter.shape):
                    why = f"{shape} in the file, {list(parameter.shape)} in the target"
                    plan.misfits[f"{item}.{self._keys.pop(id(parameter))}"] = why

    def _saved_shape(self, key: Key) -> list[int] | None:
        if key in self._recorded:
            return self._recorded[key][1]
        entry = self._saved.state["state"].get(key, {})
        moments = [entry.get(name) for name in ("exp_avg", "momentum_buffer", "square_avg", "sum")]
        return next((list(moment.shape) for moment in moments if isinstance(moment, LazyTensor)), None)

    def _pair_groups(self) -> None:
        groups, saved = self._optimizer.param_groups, self._saved.state["param_groups"]
        sources = [{self._group_of[self._keys[id(p)]] for p in g["params"] if id(p) in self._keys} for g in groups]
        takers = Counter(index for found in sources for index in found)
        empty = iter([index for index, group in enumerate(saved) if not group["params"]])
        for position, (group, found) in enumerate(zip(groups, sources, strict=True)):
            if len(found) == 1 and takers[min(found)] == 1:
                self.group_order.append(min(found))
                continue
            self.group_order.append(None if group["params"] else next(empty, None))
            if found:
                self._plan.misfits[f"{self._item}.param_groups.{position}"] = "its parameters were grouped otherwise"

    def _plan_change(self) -> None:
        optimizer, saved, transfer = self._optimizer, self._saved.state, self._plan.transfer
        # PyTorch's own loading keeps the tensors that it is given and only rebinds attributes.
        stock = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict and not (
            optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks
        )
        present, undo = (None, objects.restorer(optimizer)) if stock else objects.backed_up(optimizer)
        inner = innermost(optimizer)
        others = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
        shared = {key: value for key, value in saved["state"].items() if key not in self._group_of}
        state = transfer.value({**others, "state": shared}, (self._item,), present)
        state["param_groups"] = self._groups()
        claimed: set[object] | None = set() if stock else None
        exact = {}
        for position, parameter in enumerate(self._parameters):
            key, old = self._keys.get(id(parameter)), getattr(inner, "state", {}).get(parameter)
            if key is None and old:
                state["state"][position] = old
            elif key is not None and key in saved["state"]:
                state["state"][position] = self._entry(key, parameter, old or {}, claimed)
                if self._recorded.get(key, [None])[0] == memory.dtype_name(parameter.dtype):
                    exact[parameter] = state["state"][position]

        def apply() -> None:
            optimizer.load_state_dict(state)
            if type(inner).load_state_dict is torch.optim.Optimizer.load_state_dict:
                _undo_casts(inner, exact)

        self._plan.changes.append(Change(self._item, apply, undo))

    def _groups(self) -> list[dict[str, Any]]:
        groups, start = [], 0
        for live, source in zip(self._optimizer.param_groups, self.group_order, strict=True):
            group = dict(live)
            if source is not None:
                saved = self._saved.state["param_groups"][source]
                settings = {key: value for key, value in saved.items() if key not in (*_LOCAL_SETTINGS, "params")}
                group |= self._plan.transfer.value(settings, (self._item, "param_groups", source), live)
            group["params"] = list(range(start, start := start + len(live["params"])))
            groups.append(group)
        return groups

    def _entry(self, key: Key, parameter: Tensor, old: Mapping[str, Any], claimed: set[object] | None) -> Any:
        """One parameter's state. Tensors that the optimizer has already are reused, unless `claimed` is None."""
        transfer, saved = self._plan.transfer, self._saved.state["state"][key]
        if not isinstance(saved, dict):
            return transfer.value(saved, (self._item, "state", key), parameter)
        entry = {}
        for name, value in saved.items():
            live = old.get(name)
            if not isinstance(value, LazyTensor) or not value.shape:
                entry[name] = transfer.value(value, (self._item, "state", key, name))
            elif claimed is not None and isinstance(live, Tensor) and _claim(live, value, parameter, claimed):
                transfer.into(value, live)
                entry[name] = live
            else:
                # Fused kernels walk a parameter and its state in memory order, so their strides must agree.
                entry[name] = transfer.new(
                    value, parameter.device, None if nn.parameter.is_lazy(parameter) else parameter
                )
        return entry


def _claim(live: Tensor, saved: LazyTensor, parameter: Tensor, claimed: set[object]) -> bool:
    """Whether `live` can be overwritten with `saved`: it is what we would allocate, and nothing is tied to it."""
    fits = (
        not memory.why_opaque(live)
        and live.shape == parameter.shape == saved.shape
        and live.dtype == parameter.dtype == memory.torch_dtype(saved.dtype)
        and (live.device, live.stride()) == (parameter.device, parameter.stride())
        and live.data_ptr() != parameter.data_ptr()
        and claimed.isdisjoint(ends := (memory.identity(live), saved.identity))
    )
    if fits:
        claimed.update(ends)
    return fits


def _undo_casts(optimizer: Any, entries: Mapping[Tensor, Any]) -> None:
    """PyTorch casts state to its parameter's type and garbles strings, after which a run would not continue exactly."""
    for parameter, entry in entries.items():
        loaded = optimizer.state[parameter]
        for name, value in entry.items() if isinstance(entry, dict) else ():
            now = loaded.get(name)
            if isinstance(value, str):
                loaded[name] = value
            elif isinstance(value, Tensor) and isinstance(now, Tensor) and now.dtype != value.dtype and name != "step":
                loaded[name] = value.to(now.device)
