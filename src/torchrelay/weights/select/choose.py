"""Chooses one set of weights in a source, and gives it bare names."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from torchrelay._errors import TorchrelayError, UsageError
from torchrelay._names import bare_names, refuse_collisions
from torchrelay._text import listed
from torchrelay.formats.core.tensor import LazyTensor, StridedTensor
from torchrelay.formats.core.tree import Contents, Unread, children, descendants, dotted, is_container, key_text
from torchrelay.formats.native import Checkpoint
from torchrelay.weights.networks import lua_nn
from torchrelay.weights.select.candidates import (
    Candidate,
    Likeness,
    find_candidates,
    from_mapping,
    is_module,
    is_optimizer,
    is_weight_name,
    without_copies,
)

TOP_LEVEL = "."  # the key that selects a whole tree
BARE_KEY = "torchrelay.bare"  # in the metadata of a release whose names only look wrapped
_T = TypeVar("_T")


class NoMatchError(TorchrelayError):
    """A source has no weights at the key that was asked for."""


@dataclass
class Weights:
    """The weights of one model."""

    key: str  # where they were found; empty for the top level
    tensors: dict[str, LazyTensor]  # by final name, every name of a tied tensor included
    stored_names: dict[str, str]  # by final name, what the source calls it
    parts: list[Candidate]  # what they were taken from
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, LazyTensor] = field(default_factory=dict)


def tied_names(state: Mapping[str, LazyTensor | Unread]) -> list[list[str]]:
    """Groups of names for one tensor."""
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in state.items():
        if isinstance(tensor, LazyTensor):
            groups.setdefault(tensor.identity, []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def choose_weights(
    contents: Contents, *, select: str | None = None, keep_names: bool = False, strip_prefix: str | None = None
) -> Weights:
    """The only set of weights, or the one at the dotted key `select`. Anything doubtful is refused."""
    if not isinstance(select, str | None):
        raise UsageError(f"select={select!r} is not a key. Give one dotted key as text, such as 'ema' or 'nets.0'.")
    if select is None:
        parts, key, inner = [_only(contents)], None, ""
    else:
        parts, key, inner = _selected(contents, "" if select == TOP_LEVEL else select)
    state: dict[str, LazyTensor | Unread] = {}
    names: dict[str, str] = {}
    notes: list[str] = []
    for part in parts:
        # Several models under one key are named as a ModuleDict would name them.
        prefix = part.key.removeprefix(key or "").removeprefix(".") if len(parts) > 1 else ""
        renamed = {name: name for name in part.state} if keep_names else unwrapped(part, notes)
        for name, new in (_inside(renamed, inner) if inner else renamed).items():
            stored = dotted(prefix, name)
            if stored in state:
                raise TorchrelayError(f"{contents.path} has two tensors called {stored!r}. Select a smaller part.")
            state[stored], names[stored] = part.state[name], dotted(prefix, new)
    if not names:
        raise _not_found(contents, select or TOP_LEVEL)
    stored_names = {new: name for name, new in refuse_collisions(names).items()}
    if strip_prefix:
        check_prefix(contents.path, strip_prefix, stored_names)
        stored_names = without_prefix(strip_prefix, stored_names)
    tensors = _readable(contents, {new: state[name] for new, name in stored_names.items()})
    found_at = parts[0].key if len(parts) == 1 else key or ""
    weights = Weights(dotted(found_at, inner), tensors, stored_names, parts, notes)
    for name, tensor in tensors.items():
        if isinstance(tensor, StridedTensor) and not tensor.storage.label:
            tensor.storage.label = f"tensor {name!r}"
    if contents.is_torch7:
        under = dotted(weights.key, "") and f"{weights.key}."
        weights.left_out = {name: t for name, t in lua_nn().left_out(contents).items() if name.startswith(under)}
        if weights.left_out:
            notes.append(
                f"These tensors of unknown layers are left out, and may be weights: {listed(weights.left_out)}."
            )
    contents.check_expansion(tensors.values())
    if (empty := sum(tensor.shape == (0,) for tensor in tensors.values())) > max(1, len(tensors) // 3):
        notes.append(f"{empty:,} tensors are empty, as when a ZeRO 3 or FSDP model is saved without gathering it.")
    return weights


def candidates(contents: Contents) -> list[Candidate]:
    """The sets of weights that compete when nothing is selected."""
    recorded = [_recorded(contents, key, state) for key, state in _weight_sets(contents).items()]
    found = [candidate for candidate in recorded if candidate.state]
    if found and isinstance(contents, Checkpoint):
        return without_copies(found + _beside_modules(contents, found))
    if found or (recorded and contents.is_torch7):  # the other tensors of a Torch7 network are scratch
        return found
    return _settled(contents, find_candidates(contents.tree))


def unwrapped(candidate: Candidate, notes: list[str]) -> dict[str, str]:
    """Bare names by stored name."""
    names = candidate.bare or bare_names(candidate.state)
    rest = {name: new for name, new in names.items() if new != "n_averaged"}
    if rest and len(rest) < len(names) and all(new.startswith("module.") for new in rest.values()):
        notes.append("The weights were inside an AveragedModel, whose counter n_averaged is left out.")
        return {name: new.removeprefix("module.") for name, new in rest.items()} if candidate.bare else bare_names(rest)
    return names


def check_prefix(source: Path, prefix: str, names: Iterable[str]) -> None:
    """Refuse a prefix that no name has."""
    if not isinstance(prefix, str):
        raise UsageError(f"strip_prefix={prefix!r} is not a prefix. Give one as text, such as 'model.'.")
    names, prefix = list(names), prefix.removesuffix(".") + "."
    if not any(name.startswith(prefix) for name in names):
        raise TorchrelayError(
            f"No name in {source} starts with {prefix!r}; the first is {names[0]!r}. "
            "Correct --strip-prefix, or leave it out."
        )


def without_prefix(prefix: str, table: dict[str, _T]) -> dict[str, _T]:
    """The table, with whole segments removed from the start of those names that have them."""
    prefix = prefix.removesuffix(".") + "."
    renamed = refuse_collisions({name: name.removeprefix(prefix) for name in table})
    return {new: table[old] for old, new in renamed.items()}


def _weight_sets(contents: Contents) -> Mapping[str, Mapping[str, Any]]:
    if contents.is_torch7:
        return lua_nn().weight_sets(contents)
    return contents.weight_sets or {}


def _beside_modules(contents: Checkpoint, modules: list[Candidate]) -> list[Candidate]:
    """The state_dicts that were saved as data or by other objects, as a hand-made moving average is."""
    names = {name for module in modules for name in module.state}
    return [
        candidate
        for key, item in contents.items.items()
        if item.kind in ("data", "object")
        for candidate in find_candidates(item.state, key)
        if candidate.state.keys() <= names
        or (candidate.likeness is Likeness.MODEL and any(map(is_weight_name, candidate.state)))
    ]


def _recorded(contents: Contents, key: str, state: Mapping[str, Any]) -> Candidate:
    return _settled(contents, [from_mapping(key, state)])[0]


def _settled(contents: Contents, found: list[Candidate]) -> list[Candidate]:
    """Where the source says that its names are bare already, a segment called `module` is a real child."""
    modules = (contents.weight_sets or {}) if isinstance(contents, Checkpoint) else {}
    for candidate in found:
        if contents.bare or BARE_KEY in contents.metadata or candidate.key in modules:
            candidate.bare = {name: name for name in candidate.state}
    return found


def _only(contents: Contents) -> Candidate:
    found = candidates(contents)
    if len(found) > 1:
        raise TorchrelayError(
            f"{contents.path} holds several sets of weights: {_listed(found)}. Choose one with --select KEY "
            "(select= in Python)."
        )
    has_optimizer = not (found and found[0].likeness) and any(map(is_optimizer, descendants(contents.tree)))
    if has_optimizer and not (found and found[0].key and len(found[0].state) > 1):
        raise TorchrelayError(
            f"{contents.path} holds optimizer state only, and no model weights. "
            "Name the model's file, or the folder that holds both."
        )
    if not found:
        what = "one tensor with no name" if isinstance(contents.tree, LazyTensor) else "no tensors that form a model"
        raise TorchrelayError(f"{contents.path} holds {what}, so there are no weights. Name a file with a state_dict.")
    return found[0]


def _selected(contents: Contents, select: str) -> tuple[list[Candidate], str, str]:
    """The candidates at or under `select`, their common key, and the rest of `select` if it names a submodule."""
    recorded = _weight_sets(contents)
    select = lua_nn().select_key(contents, select) if contents.is_torch7 else select
    if under := [key for key in recorded if not select or f"{key}.".startswith(f"{select}.")]:
        return [_recorded(contents, key, recorded[key]) for key in ([select] if select in under else under)], select, ""
    for key in sorted(recorded, key=len, reverse=True):
        if not key or select.startswith(f"{key}."):
            return [_recorded(contents, key, recorded[key])], key, select[len(key) :].removeprefix(".")
    for key, node in reversed(list(_path_to(contents.tree, select))):
        found = _settled(contents, find_candidates(node, key))
        if here := [candidate for candidate in found if candidate.key == key]:
            return here, key, select[len(key) :].removeprefix(".")
        if key == select and found:
            return found, key, ""
    raise _not_found(contents, select or TOP_LEVEL)


def _path_to(root: Any, select: str) -> Iterator[tuple[str, Any]]:
    """The containers along a dotted key, outermost first. Keys may hold dots themselves."""
    key, node = "", root
    for _ in range(select.count(".") + 2):
        yield key, node
        inside = [] if is_module(node) else [(key_text(name), child) for name, child in children(node)]
        steps = [(dotted(key, name), child) for name, child in inside if name and is_container(child)]
        if not (steps := [step for step in steps if f"{select}.".startswith(f"{step[0]}.")]):
            return
        key, node = max(steps, key=lambda step: len(step[0]))


def _inside(names: dict[str, str], submodule: str) -> dict[str, str]:
    """The names within a submodule, which may be given by its bare name or by its stored one."""
    prefix = f"{submodule}."
    found = {name: new.removeprefix(prefix) for name, new in names.items() if new.startswith(prefix)}
    if found:
        return found
    stored = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    bare = bare_names(stored.values())
    return {name: bare[rest] for name, rest in stored.items()}


def _readable(contents: Contents, state: Mapping[str, LazyTensor | Unread]) -> dict[str, LazyTensor]:
    unread = [(name, tensor) for name, tensor in state.items() if isinstance(tensor, Unread)]
    if unread:
        name, first = unread[0]
        more = f" (and {len(unread) - 1} more: see inspect)" if len(unread) > 1 else ""
        raise TorchrelayError(
            f"{contents.path}: {name!r} is a {first.kind}, which torchrelay does not read{more}. {first.remedy}."
        )
    return {name: tensor for name, tensor in state.items() if isinstance(tensor, LazyTensor)}


def _not_found(contents: Contents, select: str) -> TorchrelayError:
    found = candidates(contents)
    remedy = f"Select one of: {_listed(found)}" if found else "Run inspect to see what it holds"
    return NoMatchError(f"{contents.path} has no weights at {select!r}. {remedy}.")


def _listed(found: list[Candidate]) -> str:
    return listed((candidate.key or TOP_LEVEL for candidate in found), limit=20)
