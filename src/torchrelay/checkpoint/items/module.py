"""Modules: saved under bare names, and filled in place."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from torchrelay._errors import TorchrelayError
from torchrelay._names import bare_module_names
from torchrelay.checkpoint import memory
from torchrelay.checkpoint.plan import Change, Plan
from torchrelay.checkpoint.transfer import Transfer
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.native.schema import Item
from torchrelay.formats.native.values import unstorable

_FIRST_VERSION = {"version": 1}
_TRANSPARENT = ("_orig_mod", "_checkpoint_wrapped_module")  # children of wrappers whose hooks only rename
_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "set_extra_state")
# The norm layers' overrides serve only files from before 2018.
_ORDINARY = {getattr(kind, name) for kind in (nn.Module, nn.BatchNorm1d, nn.InstanceNorm1d) for name in _METHODS}


def describe(item: str, module: nn.Module) -> Item:
    state = module.state_dict()
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise unstorable((item,), "a module whose state_dict does not map names to values", "Save that state as data")
    bare = bare_module_names(module, state)
    recorded = getattr(state, "_metadata", {}).items()
    metadata = {_bare_prefix(module, prefix): entry for prefix, entry in recorded if entry != _FIRST_VERSION}
    return Item("module", {bare[name]: value for name, value in state.items()}, {"metadata": metadata})


class ModuleTarget:
    """A module to fill: tensors that we overwrite ourselves, and submodules that have loading code of their own."""

    def __init__(self, item: str, module: nn.Module) -> None:
        self.item = item
        found = dict(_parts(module, ""))
        tensors = {name: part for name, part in found.items() if isinstance(part, Tensor)}
        self._tensors = {bare: tensors[name] for name, bare in bare_module_names(module, tensors).items()}
        self._custom = [
            _Custom(item, _bare_prefix(module, name), part)
            for name, part in found.items()
            if isinstance(part, nn.Module)
        ]
        self.state = self._tensors | {name: value for part in self._custom for name, value in part.state.items()}

    def plan(self, plan: Plan, saved: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> None:
        """`metadata` is None for another program's file."""
        rest = self._with_ties(plan, saved)
        for name, live in self._tensors.items():
            if name in rest:
                plan_tensor(plan, f"{self.item}.{name}", rest.pop(name), live)
            # Batch norm had no counter in early PyTorch, which still accepts such files.
            elif metadata is not None or name.rpartition(".")[2] != "num_batches_tracked":
                plan.missing.append(f"{self.item}.{name}")
        for part in self._custom:
            part.plan(plan, {name: rest.pop(name) for name in list(rest) if name.startswith(part.prefix)}, metadata)
        plan.unexpected += [f"{self.item}.{name}" for name in rest]

    def _with_ties(self, plan: Plan, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A tied tensor needs one of its names in the file. If several are there, they must agree."""
        groups: dict[Hashable, list[str]] = defaultdict(list)
        for name, live in self.state.items():
            if isinstance(live, Tensor):
                groups[memory.identity(live)].append(name)
        complete = dict(saved)
        for names in groups.values():
            present = [name for name in names if isinstance(saved.get(name), LazyTensor)]
            for name in present[1:]:
                if not _equal(saved[name], saved[present[0]]):
                    plan.misfits[f"{self.item}.{name}"] = f"tied to {present[0]!r}, but saved with other values"
            if present:
                complete.update(dict.fromkeys(names, saved[present[0]]))
        return complete


def plan_tensor(plan: Plan, name: str, saved: Any, live: Tensor) -> None:
    if not nn.parameter.is_lazy(live) and (problem := memory.why_opaque(live)):
        raise TorchrelayError(f"{name} cannot be filled: it is {problem[0]}. {problem[1]}.")
    if why := _misfit(saved, live):
        plan.misfits[name] = why
    else:
        plan.transfer.into(saved, live)


class _Custom:
    """A submodule with hooks or overrides. Only its own `load_state_dict` can tell what it accepts, so we try that."""

    def __init__(self, item: str, name: str, module: nn.Module) -> None:
        self._item, self._module = item, module
        self.prefix = f"{name}." if name else ""
        self._before = module.state_dict()
        self._keys = {self.prefix + bare: key for key, bare in bare_module_names(module, self._before).items()}
        self.state = {name: self._before[key] for name, key in self._keys.items()}

    def plan(self, plan: Plan, saved: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> None:
        transfer = Transfer(plan.contents.path)
        values = {name: transfer.value(value, (self._item, name)) for name, value in saved.items()}
        backup = copy.deepcopy(self._before)

        def undo() -> None:
            self._module.load_state_dict(backup, strict=False)

        def apply() -> None:
            transfer.read()
            misfits: dict[str, str] = {}
            try:
                missing, unexpected = self._load(values, metadata)
            except RuntimeError:
                # Shapes are not checked beforehand, because some modules resize themselves to fit.
                tensors = {name: live for name, live in self.state.items() if isinstance(live, Tensor)}
                misfits = {n: why for n in saved if n in tensors and (why := _misfit(saved[n], tensors[n]))}
                if not misfits:
                    raise
                undo()
                missing, unexpected = self._load({n: v for n, v in values.items() if n not in misfits}, metadata)
            plan.missing += [f"{self._item}.{name}" for name in missing if name not in misfits]
            plan.unexpected += [f"{self._item}.{name}" for name in unexpected]
            plan.misfits |= {f"{self._item}.{name}": why for name, why in misfits.items()}

        plan.trials.append(Change(f"{self._item}.{self.prefix}".removesuffix("."), apply, undo))

    def _load(self, values: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> tuple[list[str], list[str]]:
        state: Any = OrderedDict((self._keys.get(n, n.removeprefix(self.prefix)), v) for n, v in values.items())
        if metadata is not None:
            state._metadata = {
                key: dict(metadata.get((self.prefix + _bare_prefix(self._module, key)).strip("."), _FIRST_VERSION))
                for key in getattr(self._before, "_metadata", ())
            }
        # An override of load_state_dict may return nothing.
        missing, unexpected = self._module.load_state_dict(state, strict=False) or (
            [key for key in self._before if key not in state],
            [key for key in state if key not in self._before],
        )
        return self._named(missing), self._named(unexpected)

    def _named(self, keys: list[str]) -> list[str]:
        return [self.prefix + name for name in bare_module_names(self._module, keys).values()]


def _parts(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor | nn.Module]]:
    """The parameters and persistent buffers, except that a submodule with loading code stands for all of its own."""
    if not any(name in module._modules for name in _TRANSPARENT):
        if _has_loading_code(module):
            yield prefix.removesuffix("."), module
            return
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, tensor
    for name, child in module._modules.items():
        if child is not None:
            yield from _parts(child, f"{prefix}{name}.")


def _has_loading_code(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):  # its code only gives the parameters their shapes
        return False
    overrides = any(name in vars(module) or getattr(type(module), name) not in _ORDINARY for name in _METHODS)
    return overrides or any(getattr(module, hooks, None) for hooks in _HOOKS)


def _bare_prefix(module: nn.Module, submodule: str) -> str:
    [name] = bare_module_names(module, [f"{submodule}.leaf".removeprefix(".")]).values()
    return name.rpartition(".")[0]


def _misfit(saved: Any, live: Tensor) -> str | None:
    if not isinstance(saved, LazyTensor):
        return "not a tensor in the file"
    if not nn.parameter.is_lazy(live) and saved.shape != tuple(live.shape):
        return f"{list(saved.shape)} in the file, {list(live.shape)} in the target"
    dtype = memory.torch_dtype(saved.dtype)
    fractional = dtype.is_floating_point or dtype.is_complex
    if dtype != live.dtype and (saved.dtype.kind == "packed" or (fractional and not torch.can_cast(dtype, live.dtype))):
        return f"{saved.dtype} in the file, {memory.dtype_name(live.dtype)} in the target"
    return None


def _equal(first: LazyTensor, second: LazyTensor) -> bool:
    def content(tensor: LazyTensor) -> Hashable:
        hasher = xxhash.xxh3_128()
        for chunk in tensor.chunks():
            hasher.update(chunk)
        return tensor.dtype, tensor.shape, hasher.digest()

    return first.identity == second.identity or content(first) == content(second)
