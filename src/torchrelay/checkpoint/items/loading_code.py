"""Submodules with loading hooks or overrides. Only their own code can tell what they accept, so we try it."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchrelay._names import bare_module_names
from torchrelay._text import listed
from torchrelay._torch import private
from torchrelay._torch.tensors import digests
from torchrelay.checkpoint import casts, dtensor
from torchrelay.checkpoint.plan import Change, Plan, misfit
from torchrelay.checkpoint.ranks import Call
from torchrelay.checkpoint.transfer import Transfer
from torchrelay.formats.core.tree import descendants
from torchrelay.formats.native.values import Compound, Instance

FIRST_VERSION = {"version": 1}

_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "set_extra_state")
# The norm layers' overrides serve only files from before 2018.
_ORDINARY = {getattr(kind, name) for kind in (nn.Module, nn.BatchNorm1d, nn.InstanceNorm1d) for name in _METHODS}


class SavedModule(NamedTuple):
    state: Mapping[str, Any]  # under bare names
    # What `state_dict` recorded of each layer, by bare name, version 1 by default. None if the format has none.
    versions: Mapping[str, Any] | None
    details: Mapping[str, Any] | None = None  # None unless we saved it, as a module


class _Outcome(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    misfits: dict[str, str]


def has_loading_code(module: nn.Module, *, is_root: bool) -> bool:
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):  # its code only gives the parameters their shapes
        return False
    # PyTorch never calls a child's load_state_dict.
    overrides = any(_overrides(module, name) for name in _METHODS if is_root or name != "load_state_dict")
    return overrides or not all(map(private.is_fsdp_hook, private.state_dict_hooks(module)))


def bare_prefix(module: nn.Module, submodule: str) -> str:
    [name] = bare_module_names(module, [f"{submodule}.leaf".removeprefix(".")]).values()
    return name.rpartition(".")[0]


class CustomPart:
    """A submodule that has loading code, with all that is inside it. `name` is its bare name."""

    def __init__(self, item: str, name: str, module: nn.Module) -> None:
        self._item, self._module = item, module
        self.prefix = f"{name}." if name else ""
        self._before = module.state_dict()
        self._keys = {self.prefix + bare: key for key, bare in bare_module_names(module, self._before).items()}
        self.state = {name: self._before[key] for name, key in self._keys.items()}
        self._uses_override = not name

    def plan(self, plan: Plan, saved: SavedModule) -> None:
        transfer = Transfer(plan.contents, Call(alone=True), plan.departures)  # Other ranks need not have this target.
        # Shards must arrive as shards. Anything else waits on the CPU, as it would after torch.load.
        likes = {n: v for n, v in self.state.items() if dtensor.is_dtensor(v) or _is_object(saved.state.get(n))}
        values = {n: transfer.value(v, (self._item, n), likes.get(n), self._module) for n, v in saved.state.items()}
        backup = copy.deepcopy(self._before)

        def undo() -> None:
            self._call(copy.copy(backup))

        def apply() -> None:
            transfer.read()
            outcome = self._load_what_fits(saved, values, undo)
            unrestored = self._unrestored(saved, values, outcome)
            is_pair = _overrides(self._module, "state_dict") and _overrides(self._module, "load_state_dict")
            if is_pair and not self._uses_override and (outcome.unexpected or unrestored):
                undo()
                self._uses_override = True  # It alone understands what its state_dict wrote.
                outcome = self._load_what_fits(saved, values, undo)
                unrestored = self._unrestored(saved, values, outcome)
            self._report(plan, values, outcome, unrestored)

        plan.trials.append(Change(f"{self._item}.{self.prefix}".removesuffix("."), apply, undo))

    def _report(self, plan: Plan, values: Mapping[str, Any], outcome: _Outcome, unrestored: list[str]) -> None:
        item = self._item
        plan.missing += [f"{item}.{name}" for name in outcome.missing if name not in outcome.misfits]
        plan.unexpected += [f"{item}.{name}" for name in outcome.unexpected]
        plan.misfits |= {f"{item}.{name}": why for name, why in outcome.misfits.items()}
        for name, value in values.items():
            live: Any = self.state.get(name)
            is_cast = isinstance(value, Tensor) and isinstance(live, Tensor) and name not in outcome.misfits
            if (
                is_cast
                and value.dtype != live.dtype
                and (harm := casts.loss(dtensor.local(value), live.dtype, exact=plan.continues))
            ):
                plan.losses[f"{item}.{name}"] = harm
        if unrestored:
            plan.departures.append(
                f"{listed(f'{item}.{name}' for name in unrestored)} did not get the saved values, because the loading "
                f"code of {type(self._module).__name__} left them out or changed them. Look at its load_state_dict."
            )

    def _load_what_fits(self, saved: SavedModule, values: Mapping[str, Any], undo: Callable[[], None]) -> _Outcome:
        try:
            return self._load(values, saved.versions, {})
        except RuntimeError:
            # Shapes are not checked beforehand, because some modules resize themselves to fit.
            tensors = {name: live for name, live in self.state.items() if isinstance(live, Tensor) and name in values}
            misfits = {name: why for name, live in tensors.items() if (why := misfit(saved.state[name], live))}
            if not misfits and (self._takes_strict() or values.keys() == self.state.keys()):
                raise
        undo()
        fitting = {name: value for name, value in values.items() if name not in misfits}
        if self._takes_strict():
            return self._load(fitting, saved.versions, misfits)
        # It insists on exactly its own names.
        self._load({name: fitting.get(name, live) for name, live in self.state.items()}, saved.versions, misfits)
        return _Outcome([n for n in self.state if n not in values], [n for n in values if n not in self.state], misfits)

    def _load(self, values: Mapping[str, Any], versions: Mapping[str, Any] | None, misfits: dict[str, str]) -> _Outcome:
        state = OrderedDict((self._keys.get(n, n.removeprefix(self.prefix)), value) for n, value in values.items())
        if versions is not None:
            private.set_layer_versions(state, self._versions(versions))
        missing = [key for key in self._before if key not in state]
        unexpected = [key for key in state if key not in self._before]
        match self._call(state):  # An override may return nothing.
            case [list(missing), list(unexpected)]:
                pass
        return _Outcome(self._named(missing), self._named(unexpected), misfits)

    def _call(self, state: Mapping[str, Any]) -> object:
        if not self._uses_override:
            return nn.Module.load_state_dict(self._module, state, strict=False)
        return self._module.load_state_dict(state, **({"strict": False} if self._takes_strict() else {}))

    def _takes_strict(self) -> bool:
        parameters = inspect.signature(self._module.load_state_dict).parameters.values()
        return not self._uses_override or any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)

    def _versions(self, versions: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        return {
            key: dict(versions.get((self.prefix + bare_prefix(self._module, key)).strip("."), FIRST_VERSION))
            for key in private.layer_versions(self._before) or ()
        }

    def _unrestored(self, saved: SavedModule, values: Mapping[str, Any], outcome: _Outcome) -> list[str]:
        """What this very code saved, it should give back. Another program's or version's state it may convert."""
        current = dict(private.layer_versions(self._before) or {})
        if saved.details is None or self._versions(saved.versions or {}) != current:
            return []
        after = self._module.state_dict()
        pairs = {name: (after.get(key), values.get(name)) for name, key in self._keys.items()}
        return [name for name, pair in pairs.items() if name not in outcome.misfits and _differ(*pair)]

    def _named(self, keys: list[str]) -> list[str]:
        return [self.prefix + name for name in bare_module_names(self._module, keys).values()]


def _is_object(saved: object) -> bool:
    """Whether a value holds something that the live one must give its class to."""
    return any(isinstance(node, Instance | Compound) for node in descendants(saved))


def _differ(live: object, saved: object) -> bool:
    if not (isinstance(live, Tensor) and isinstance(saved, Tensor)) or dtensor.why_opaque(live):
        return False
    live, saved = dtensor.local(live), dtensor.local(saved)
    return len(set(digests([live, saved.to(live.device, live.dtype)]))) > 1


def _overrides(module: nn.Module, method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) not in _ORDINARY
