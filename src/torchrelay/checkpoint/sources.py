"""Finds each target's state in a source. In our own files it has the target's name; in others it takes a search."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torchrelay._errors import FormatError, MismatchError, TorchrelayError
from torchrelay._names import WRAPPER_SEGMENTS, bare_names
from torchrelay._text import listed
from torchrelay._torch import private
from torchrelay._torch.optimizers import is_optimizer
from torchrelay.checkpoint.items.loading_code import SavedModule
from torchrelay.checkpoint.items.module import ModuleTarget
from torchrelay.checkpoint.items.optimizer import is_optimizer_state
from torchrelay.checkpoint.items.scheduler import is_scheduler_state
from torchrelay.checkpoint.members import Member
from torchrelay.formats.core.tree import Contents, children, dotted, is_container, key_text
from torchrelay.formats.native import Checkpoint
from torchrelay.formats.native.schema import Item
from torchrelay.formats.source import open_source
from torchrelay.weights.select.choose import Weights, candidates, choose_weights

_SEARCH_DEPTH = 4


class _Kind(NamedTuple):
    """A kind of target whose state can be recognised under any key."""

    is_target: Callable[[object], bool]
    is_state: Callable[[object], bool]
    file_name: str  # a pattern for its file, in a folder that keeps it beside the weights


_KINDS = [
    _Kind(is_optimizer, lambda node: is_optimizer_state(_unflattened(node)), r"optim(izer)?(_0)?"),
    _Kind(lambda target: isinstance(target, torch.optim.lr_scheduler.LRScheduler), is_scheduler_state, r"scheduler"),
    _Kind(
        lambda target: isinstance(target, torch.amp.GradScaler),
        lambda node: isinstance(node, Mapping) and "growth_factor" in node,
        r"scaler",
    ),
]


class Source:
    """An open file or folder. `stack` keeps open any other file of that folder that a target needs.

    `ours` are this rank's items, if the file is one of ours. `members` are the targets that came in containers.
    """

    def __init__(
        self, contents: Contents, ours: Mapping[str, Item], members: Mapping[str, Member], stack: contextlib.ExitStack
    ) -> None:
        self._contents, self._stack = contents, stack
        self.is_ours = isinstance(contents, Checkpoint)
        self.used: set[str] = set()  # the items that some target's state comes from
        if isinstance(contents, Checkpoint):
            self.items = dict(ours)
        else:  # the entries of the dict that another program's file usually is
            entries = contents.tree if isinstance(contents.tree, Mapping) else {}
            self.items = {name: Item("data", state, {}) for name, state in entries.items() if isinstance(name, str)}
        for name, (keyword, keys) in members.items():  # The file may have a list of state_dicts, as one entry.
            if name not in self.items and keyword in self.items:
                with contextlib.suppress(LookupError, TypeError):
                    self.items[name] = Item(
                        "data", functools.reduce(operator.getitem, keys, self.items[keyword].state), {}
                    )
                    self.used.add(keyword)

    def module(self, target: ModuleTarget, select: str | None, *, guess: bool) -> SavedModule | None:
        """With `guess`, a module whose name is not in the file gets the weights that `release` would choose."""
        key = select or (target.item if self._is_module(target.item) else re.sub(r"\[(.*?)\]", r".\1", target.item))
        saved = self.items.get(key) if self.is_ours else None
        if saved and saved.kind == "module" and (select is None or saved.state.keys() == target.state.keys()):
            self.used.add(key)
            return SavedModule(saved.state, saved.details.get("metadata", {}), saved.details)
        is_there = select or saved or any(f"{each.key}.".startswith(f"{key}.") for each in candidates(self._contents))
        if not (is_there or guess):
            return None
        weights, stored_names = self._best_naming(key if is_there else None, target)
        part = weights.parts[0]
        state = {name: weights.tensors[bare] for name, bare in stored_names.items()}
        if part.key == weights.key:  # What modules keep with `get_extra_state` is no weight, but they need it back.
            state |= _extra_state(part.extras, target)
        for each in weights.parts:
            self.used |= {each.key, each.key.partition(".")[0]} if each.key else {*each.state, *state}
        stored = {name: weights.stored_names[chosen] for name, chosen in stored_names.items()}
        stored |= {name: name for name in state if name not in stored}
        return SavedModule(
            state, _by_bare_prefix(self._versions_at(part.key), stored) if len(weights.parts) < 2 else None
        )

    def _is_module(self, name: str) -> bool:
        return name in self.items and self.items[name].kind == "module"

    def state(self, name: str, targets: Mapping[str, object]) -> Item | None:
        """For a target that is not a module."""
        target, contents = targets[name], self._contents
        saved = self.items.get(name)
        kind = next((kind for kind in _KINDS if kind.is_target(target)), None)
        if kind and not self.is_ours and not (saved and kind.is_state(saved.state)):
            is_alone = sum(map(kind.is_target, targets.values())) == 1
            is_custom = saved and isinstance(saved.state, Mapping)  # a state_dict of a form of its own
            if is_alone and not is_custom and (found := self._search(name, kind)):
                contents, saved = found
        if saved is None:
            return None
        self.used.add(name)
        if not contents.flattened or isinstance(target, torch.Tensor):
            return saved
        if is_optimizer(target) and is_optimizer_state(state := _unflattened(saved.state)):
            return saved._replace(state=state)
        raise FormatError(
            f"{contents.path}: {name} cannot be filled, because this format does not keep the keys and lists of "
            "its state as they were. Leave it out, or load it with torch.distributed.checkpoint."
        )

    def has_scheduler(self) -> bool:
        in_folder = any("scheduler" in path.name for path in self._contents.others)
        return in_folder or any(is_scheduler_state(node) for _, node in _nodes(self._contents.tree))

    def _search(self, name: str, kind: _Kind) -> tuple[Contents, Item] | None:
        contents = self._contents
        found = {key: node for key, node in _nodes(contents.tree) if kind.is_state(node)}
        beside = [path for path in contents.others if re.fullmatch(kind.file_name, path.name.partition(".")[0])]
        if not found and len(beside) == 1:
            contents = self._stack.enter_context(open_source(beside[0]))
            self._contents.files += contents.files
            found = {key: node for key, node in _nodes(contents.tree) if kind.is_state(node)}
        outermost = [key for key in found if not any(key.startswith(dotted(other, "") + ".") for other in found)]
        if "" in found or len(outermost) == 1:
            key = min(outermost)
            self.used |= {key.partition(".")[0]} if key else found[key].keys() if contents is self._contents else set()
            return contents, Item("data", found[key], {})
        if outermost:
            raise MismatchError(
                f"{contents.path} has several states that could be that of {name}: {listed(outermost)}. Give the "
                "target the name of a top-level key, or leave it out and take its state from the dict that is returned."
            )
        return None

    def _best_naming(self, select: str | None, target: ModuleTarget) -> tuple[Weights, dict[str, str]]:
        """The chosen weights, and their names by those that fit `target` best.

        Names alone cannot tell a wrapper from a child that is really called `module`, but the target can.
        """
        weights = choose_weights(self._contents, select=select)
        namings = [(weights, {name: name for name in weights.tensors})]
        if weights.tensors.keys() != target.state.keys():
            kept = choose_weights(self._contents, select=select, keep_names=True)
            namings.append((kept, {name: name for name in kept.tensors}))
            with contextlib.suppress(TorchrelayError):  # of names that collide
                live = {bare: name for name, bare in bare_names(target.state).items()}
                namings.append((kept, {live.get(bare, bare): name for name, bare in bare_names(kept.tensors).items()}))
        return max(namings, key=lambda naming: len(naming[1].keys() & target.state.keys()))

    def _versions_at(self, key: str) -> Mapping[str, Any] | None:
        """What the state_dict at `key` recorded of its layers, if the format has kept that."""
        if self.is_ours:
            saved = self.items.get(key)
            return saved.details.get("metadata", {}) if saved and saved.kind == "module" else None
        versions = private.layer_versions(next((node for at, node in _nodes(self._contents.tree) if at == key), None))
        return versions if isinstance(versions, Mapping) else None


def _nodes(tree: object) -> Iterator[tuple[str, Any]]:
    """The containers near the top of a tree, by dotted key."""
    level = [("", tree)]
    seen: set[int] = set()
    for _ in range(_SEARCH_DEPTH + 1):
        fresh = [*{id(node): (key, node) for key, node in level if id(node) not in seen}.values()]
        seen.update(id(node) for _, node in fresh)
        yield from fresh
        level = [(dotted(key, key_text(k)), v) for key, node in fresh for k, v in children(node) if is_container(v)]


def _extra_state(extras: Mapping[str, Any], target: ModuleTarget) -> dict[str, Any]:
    """By the target's names, which may lack the segments of a wrapper that the file has."""
    found = {}
    for name, value in extras.items():
        if name.endswith("_extra_state"):
            bare = ".".join(part for part in name.split(".") if part not in ("module", *WRAPPER_SEGMENTS))
            found[bare if name not in target.state and bare in target.state else name] = value
    return found


def _by_bare_prefix(versions: Mapping[str, Any] | None, stored: Mapping[str, str]) -> dict[str, Any] | None:
    """Layer versions under the target's names. `stored` gives the file's name for each of the target's."""
    if versions is None:
        return None
    found: dict[str, Any] = {}
    for name, stored_name in stored.items():
        ours, theirs = name.split(".")[:-1], stored_name.split(".")[:-1]
        while True:  # Go up both names together, past the wrappers' segments, which only the file's has.
            if isinstance(entry := versions.get(".".join(theirs)), Mapping):
                found.setdefault(".".join(ours), entry)
            while ours and theirs and theirs[-1] != ours[-1]:
                theirs.pop()
            if not (ours and theirs):
                break
            del ours[-1], theirs[-1]
    return found


def _unflattened(node: Any) -> Any:
    """torch.distributed.checkpoint turns an optimizer's list of groups into a table, and all keys into text."""
    match node:
        case {"param_groups": dict(table)} if all(isinstance(k, str) and k.isdecimal() for k in table):
            groups = [table[key] for key in sorted(table, key=int)]
            result = {**node, "state": {}, "param_groups": groups}
            if is_optimizer_state(result) and isinstance(state := node.get("state", {}), dict):
                keys = {str(key): key for group in groups for key in group["params"]}
                return result | {"state": {keys.get(key, key): entry for key, entry in state.items()}}
    return node
