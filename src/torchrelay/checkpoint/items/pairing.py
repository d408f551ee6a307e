"""Which saved parameter each of an optimizer's live ones is, and which saved group each live group."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from torchrelay._errors import MismatchError, TorchrelayError
from torchrelay._names import bare_names
from torchrelay._text import listed
from torchrelay._torch.optimizers import Names, parameters_of
from torchrelay.checkpoint.items.optimizer import Key
from torchrelay.checkpoint.plan import Plan
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.native.schema import Item

_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")


class Pairing:
    """Making one notes in `plan` whatever does not fit."""

    def __init__(self, plan: Plan, item: str, optimizer: Any, saved: Item, names: Names) -> None:
        self._plan, self._item, self._optimizer, self._saved, self._names = plan, item, optimizer, saved, names
        self._parameters = parameters_of(optimizer)
        groups = saved.state["param_groups"]
        self.group_of: dict[Key, int] = {key: i for i, group in enumerate(groups) for key in group["params"]}
        self.keys: dict[int, Key] = {}  # by a live parameter's id
        if saved.kind == "optimizer":
            self._by_position(*self._by_our_names())
        else:
            self._by_position(*self._by_labels())
        used = set(self.keys.values())
        plan.unexpected += [f"{item}.{key}" for key in self.group_of if key not in used]
        self._check_shapes()
        self.group_order = self._pair_groups()  # the saved group that each live one takes its settings from

    def _by_our_names(self) -> tuple[list[Tensor], list[Key]]:
        """Pair what has a name on both sides. Returns the rest of each."""
        live_items = {name.partition(".")[0] for aliases in self._names.values() for name in aliases}
        # A tensor that was an item may now be left to the script, and so has no name on this side.
        named = {key for key in self.group_of if isinstance(key, str) and ("." in key or key in live_items)}
        saved_items = {key.partition(".")[0] for key in named}
        if saved_items and not saved_items & live_items:
            first = min(saved_items)
            raise MismatchError(
                f"{self._plan.contents.path}: {self._item} was saved by the names of the parameters in {first!r}, "
                f"which is not among the targets. Load both in one call: {first}=..., {self._item}=..."
            )
        unnamed = []
        for parameter in self._parameters:
            aliases = [name for name in self._names.get(id(parameter), ()) if name.partition(".")[0] in saved_items]
            if not aliases:
                unnamed.append(parameter)
            elif key := next((name for name in aliases if name in named), None):
                self.keys[id(parameter)] = key
            else:
                self._plan.missing.append(f"{self._item}.{aliases[0]}")
        return unnamed, [key for key in self.group_of if key not in named]

    def _by_labels(self) -> tuple[list[Tensor], list[Key]]:
        """Another program's state has names if it has `param_names`, or came from torch.distributed.checkpoint."""
        labels = {
            key: label
            for group in self._saved.state["param_groups"]
            for key, label in zip(group["params"], group.get("param_names") or group["params"], strict=False)
            if isinstance(label, str)
        }
        if not labels:
            return self._in_saved_order(), list(self.group_of)
        spellings = [labels]
        with contextlib.suppress(TorchrelayError):  # of names that collide
            bare = bare_names(labels.values())
            spellings.append({key: bare[label] for key, label in labels.items()})
        found = [_matched(each, table) for table in self._live_labels() for each in spellings]
        self.keys = max(found, key=len)
        used = set(self.keys.values())
        return [p for p in self._parameters if id(p) not in self.keys], [k for k in self.group_of if k not in used]

    def _live_labels(self) -> list[Mapping[str, set[int]]]:
        """Tables of what the live parameters may have been called."""
        own, in_module, endings = (defaultdict(set) for _ in range(3))
        for group in self._optimizer.param_groups:
            for parameter, label in zip(group["params"], group.get("param_names", ()), strict=False):
                own[label].add(id(parameter))
        for parameter in self._parameters:
            for name in self._names.get(id(parameter), ()):
                in_module[name.partition(".")[2]].add(id(parameter))
                segments = name.split(".")
                for start in range(len(segments)):
                    endings[".".join(segments[start:])].add(id(parameter))
        return [own, in_module, endings]

    def _in_saved_order(self) -> list[Tensor]:
        """The live parameters as `model.parameters()` listed them then, to judge by the order of the file's weights."""
        positions = {key: weight.position for key, weight in self._plan.weights.items() if weight.position is not None}
        now = {key: position for position, key in enumerate(self._names)}
        ordered: list[Tensor] = []
        for group in self._optimizer.param_groups:
            parameters = list(group["params"])
            slots = defaultdict(list)
            for slot, parameter in enumerate(parameters):
                if id(parameter) in positions:
                    slots[self._names[id(parameter)][0].partition(".")[0]].append(slot)
            for of_module in slots.values():
                members = [parameters[slot] for slot in of_module]
                if all(now[id(a)] < now[id(b)] for a, b in pairwise(members)):
                    for slot, member in zip(of_module, sorted(members, key=lambda p: positions[id(p)]), strict=True):
                        parameters[slot] = member
            ordered += parameters
        if moved := [self._names[id(a)][0] for a, b in zip(self._parameters, ordered, strict=True) if a is not b]:
            self._plan.departures.append(
                f"{self._item} was saved without names, and {listed(moved)} were then in another order. Its state "
                "would go by the order of the file's weights, which is right if it was made from model.parameters()."
            )
        return ordered

    def _by_position(self, parameters: list[Tensor], keys: list[Key]) -> None:
        if len(keys) == len(parameters):
            self.keys.update(zip(map(id, parameters), keys, strict=True))
            self._check_copies([parameter for parameter in parameters if id(parameter) not in self._names])
        else:  # there is no telling which were added or removed
            unpaired = set(map(id, parameters))
            self._plan.missing += [f"{self._item}.{i}" for i, p in enumerate(self._parameters) if id(p) in unpaired]

    def _check_copies(self, outside: list[Tensor]) -> None:
        """Master weights have no names, and are in the order of the weights that they are copies of."""
        shapes = Counter(tuple(each.shape) for each in outside if not nn.parameter.is_lazy(each))
        if self._plan.is_reordered and any(shapes[weight.shape] > 1 for weight in self._plan.weights.values()):
            self._plan.departures.append(
                f"{self._item} holds tensors outside the modules, which go by position, and the parameters are in "
                "another order than when saved. If those tensors are copies of them, restore the order that they had."
            )

    def _check_shapes(self) -> None:
        for parameter in self._parameters:
            if id(parameter) in self.keys and not nn.parameter.is_lazy(parameter):
                shape = self._saved_shape(self.keys[id(parameter)])
                if shape is not None and shape != list(parameter.shape):
                    why = f"{shape} in the file, {list(parameter.shape)} in the target"
                    self._plan.misfits[f"{self._item}.{self.keys.pop(id(parameter))}"] = why

    def _saved_shape(self, key: Key) -> list[int] | None:
        if recorded := self._saved.details.get("parameters", {}).get(key):
            return recorded[1]
        entry = self._saved.state["state"].get(key)
        moments = [entry.get(name) for name in _MOMENTS] if isinstance(entry, dict) else []
        return next((list(moment.shape) for moment in moments if isinstance(moment, LazyTensor)), None)

    def _pair_groups(self) -> list[int | None]:
        groups, saved = self._optimizer.param_groups, self._saved.state["param_groups"]
        sources = [{self.group_of[self.keys[id(p)]] for p in g["params"] if id(p) in self.keys} for g in groups]
        takers = Counter(index for found in sources for index in found)
        empty = iter([index for index, group in enumerate(saved) if not group["params"]])
        order: list[int | None] = []
        for position, (group, found) in enumerate(zip(groups, sources, strict=True)):
            if len(found) == 1 and takers[min(found)] == 1:
                order.append(min(found))
                continue
            order.append(None if group["params"] else next(empty, None))
            if found:
                self._plan.misfits[f"{self._item}.param_groups.{position}"] = "its parameters were grouped otherwise"
        return order


def _matched(labels: Mapping[Key, str], table: Mapping[str, set[int]]) -> dict[int, Key]:
    """The saved keys whose labels each mean one live parameter, by its id."""
    counts = Counter(labels.values())
    return {min(table[label]): key for key, label in labels.items() if counts[label] == len(table.get(label, ())) == 1}
