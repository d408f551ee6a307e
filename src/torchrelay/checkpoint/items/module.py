"""Modules: saved under bare names, and filled in place."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import xxhash
from torch import Tensor, nn

from torchrelay._errors import UsageError
from torchrelay._names import bare_module_names
from torchrelay._torch import attachment, private
from torchrelay._torch.module_state import own_tensors
from torchrelay._torch.optimizers import bare_parameter_names
from torchrelay.checkpoint import dtensor, memory
from torchrelay.checkpoint.items import buffers, generators
from torchrelay.checkpoint.items.loading_code import (
    FIRST_VERSION,
    CustomPart,
    SavedModule,
    bare_prefix,
    has_loading_code,
)
from torchrelay.checkpoint.plan import Plan, SavedWeight
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.native.schema import Item
from torchrelay.formats.native.values import unstorable

_TRANSPARENT = ("_orig_mod", "_checkpoint_wrapped_module")  # children of wrappers whose hooks only rename


def describe(item: str, module: nn.Module) -> Item:
    state = module.state_dict()
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise unstorable((item,), "a module whose state_dict does not map names to values", "Save that state as data")
    bare = bare_module_names(module, state)
    recorded = (private.layer_versions(state) or {}).items()
    details = {"metadata": {bare_prefix(module, name): entry for name, entry in recorded if entry != FIRST_VERSION}}
    optional: dict[str, Any] = {
        **buffers.describe(module),
        "generators": generators.describe(module),
        "micro_batch_sizes": _micro_batch_sizes(module),
        "repairs": {bare_prefix(module, name): each for name, each in attachment.all_repairs(module).items()},
    }
    details |= {key: value for key, value in optional.items() if value}
    return Item("module", {bare[name]: value for name, value in state.items()}, details)


class ModuleTarget:
    """A module to fill: tensors that we overwrite ourselves, and submodules that have loading code of their own."""

    def __init__(self, item: str, module: nn.Module) -> None:
        self.item, self._module = item, module
        self._meta_buffers = [name for name, buffer in buffers.non_persistent(module).items() if buffer.is_meta]
        dtensor.materialize(module)
        found = dict(self._parts(module, ""))
        tensors = {name: part for name, part in found.items() if isinstance(part, Tensor)}
        self._tensors = {bare: tensors[name] for name, bare in bare_module_names(module, tensors).items()}
        self._custom = [
            CustomPart(item, bare_prefix(module, name), part)
            for name, part in found.items()
            if isinstance(part, nn.Module)
        ]
        self.state = self._tensors | {name: value for part in self._custom for name, value in part.state.items()}

    def plan(self, plan: Plan, saved: SavedModule) -> None:
        self._refuse_meta()
        details = saved.details or {}
        buffers.plan_load(plan, self.item, self._module, details, was_meta=self._meta_buffers)
        generators.plan_load(plan, self.item, self._module, details.get("generators", {}))
        if plan.continues and saved.details is not None:
            self._check_micro_batch_sizes(plan, details.get("micro_batch_sizes", {}))
            repairs = plan.transfer.value(details.get("repairs", {}), (self.item, "details", "repairs"))
            # A wrapper has the same bare name as what it wraps, and either may be the parallelized one.
            names = {name: bare_prefix(self._module, name) for name, _ in self._module.named_modules()}
            wanted = {name: repairs[bare] for name, bare in names.items() if bare in repairs}
            plan.finishes.append(partial(attachment.restore_repairs, self._module, wanted))
        rest = self._with_ties(plan, saved.state)
        self._note_weights(plan, saved._replace(state=rest))
        for name, live in self._tensors.items():
            if name in rest:
                plan.fill(f"{self.item}.{name}", rest.pop(name), live)
            # Batch norm had no counter in early PyTorch, which still accepts such files.
            elif saved.details is not None or name.rpartition(".")[2] != "num_batches_tracked":
                plan.missing.append(f"{self.item}.{name}")
        for part in self._custom:
            own = {name: rest.pop(name) for name in list(rest) if name.startswith(part.prefix)}
            part.plan(plan, saved._replace(state=own))
        plan.unexpected += [f"{self.item}.{name}" for name in rest]

    def _parts(self, module: nn.Module, prefix: str, is_root: bool = True) -> Iterator[tuple[str, Tensor | nn.Module]]:
        """The parameters and persistent buffers, except that a submodule with loading code stands for all its own."""
        children = private.child_table(module)
        if not any(name in children for name in _TRANSPARENT):
            if has_loading_code(module, is_root=is_root):
                yield prefix.removesuffix("."), module
                return
            yield from ((prefix + name, tensor) for name, tensor in own_tensors(module))
        for name, child in children.items():
            if child is not None:
                is_wrapped_root = is_root and not bare_prefix(self._module, prefix + name)
                yield from self._parts(child, f"{prefix}{name}.", is_wrapped_root)

    def _refuse_meta(self) -> None:
        if name := next((name for name, live in self.state.items() if isinstance(live, Tensor) and live.is_meta), None):
            raise UsageError(
                f"{self.item}.{name} cannot be filled: it is on the meta device. Give the module memory first, with "
                "to_empty(device=...)."
            )

    def _check_micro_batch_sizes(self, plan: Plan, saved: Mapping[str, int]) -> None:
        # A module that is not parallelized yet may still be, after the load.
        if not any(map(attachment.engine_of, self._module.modules())):
            return
        now = _micro_batch_sizes(self._module)
        plan.departures += [
            f"{f'{self.item}.{name}'.removesuffix('.')} was saved with micro_batch_size={saved.get(name)}, and now has "
            f"micro_batch_size={now.get(name)}. That gives other bits and other random draws. Use the saved size."
            for name in {**saved, **now}
            if saved.get(name) != now.get(name)
        ]

    def _note_weights(self, plan: Plan, saved: SavedModule) -> None:
        positions = {name: position for position, name in enumerate(saved.state)}
        order = []
        for key, (name, *_) in bare_parameter_names(self._module).items():
            if isinstance(weight := saved.state.get(name), LazyTensor):
                position = None if saved.versions is None else positions[name]
                plan.weights[key] = SavedWeight(memory.torch_dtype(weight.dtype), weight.shape, position)
                order.append(position or 0)
        plan.is_reordered |= order != sorted(order)

    def _with_ties(self, plan: Plan, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A tied tensor needs one of its names in the file. If several are there, they must agree."""
        groups: dict[Hashable, list[str]] = defaultdict(list)
        for name, live in self.state.items():
            if isinstance(live, Tensor):
                groups[dtensor.tie_identity(live)].append(name)
        complete = dict(saved)
        for names in groups.values():
            present = [name for name in names if isinstance(saved.get(name), LazyTensor)]
            for name in present[1:]:
                if not _equal(saved[name], saved[present[0]]):
                    plan.misfits[f"{self.item}.{name}"] = f"tied to {present[0]!r}, but saved with other values"
            if present:
                complete.update(dict.fromkeys(names, saved[present[0]]))
        return complete


def _micro_batch_sizes(module: nn.Module) -> dict[str, int]:
    return {bare_prefix(module, name): size for name, size in attachment.micro_batch_sizes(module).items()}


def _equal(first: LazyTensor, second: LazyTensor) -> bool:
    def content(tensor: LazyTensor) -> Hashable:
        hasher = xxhash.xxh3_128()
        for chunk in tensor.chunks():
            hasher.update(chunk)
        return tensor.dtype, tensor.shape, hasher.digest()

    return first.identity == second.identity or content(first) == content(second)
