"""Chooses one set of weights in a source, and gives it bare names."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from torchrelay._advice import option
from torchrelay._errors import FormatError, TorchrelayError, UsageError
from torchrelay._fs import Location
from torchrelay._names import bare_names, refuse_collisions
from torchrelay._text import listed, quoted
from torchrelay.formats.arrays import Array
from torchrelay.formats.core.tensor import LazyTensor, StridedTensor
from torchrelay.formats.core.tree import Contents, Unread, children, descendants, dotted, is_container, key_text
from torchrelay.formats.native import Checkpoint
from torchrelay.weights.select.averages import inline_averages, listed_averages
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
from torchrelay.weights.select.weights import BARE_KEY, TOP_LEVEL, Weights

__all__ = ["NoMatchError", "Weights", "candidates", "choose_weights"]

_T = TypeVar("_T")
_VERSION_ENTRIES = 16  # for one layer
_COUNTERS = ("n_averaged", "steps")  # of torch's AveragedModel, and of mmengine's
_FLAT_BUFFER = re.compile(r"(^|\.)(_flat_param|flat_param(_[0-9]+)?)$")


class _Selection(NamedTuple):
    parts: list[Candidate]
    key: str  # the one that they are at or under
    submodule: str = ""  # the rest of the selected key, within a single part

    @classmethod
    def within(cls, part: Candidate, select: str) -> "_Selection":
        return cls([part], part.key, select[len(part.key) :].removeprefix("."))


class NoMatchError(TorchrelayError):
    """A source has no weights at the key that was asked for."""


def choose_weights(
    contents: Contents, *, select: str | None = None, keep_names: bool = False, strip_prefix: str | None = None
) -> Weights:
    """The only set of weights, or the one at the dotted key `select`. Anything doubtful is refused."""
    if not isinstance(select, str | None):
        raise UsageError(f"select={select!r} is not a key. Give one dotted key as text, such as 'ema' or 'nets.0'.")
    if select is None:
        only = _only(contents)
        parts, key, inner = _Selection([only], only.key)
    else:
        parts, key, inner = _selected(contents, "" if select == TOP_LEVEL else select)
    state: dict[str, LazyTensor | Unread] = {}
    names: dict[str, str] = {}
    versions: dict[str, object] = {}
    notes: list[str] = []
    for part in parts:
        # Several models under one key are named as a ModuleDict would name them.
        prefix = part.key.removeprefix(key).removeprefix(".") if len(parts) > 1 else ""
        renamed = {name: name for name in part.state} if keep_names else unwrapped(part, notes)
        for name, new in (_inside(renamed, inner) if inner else renamed).items():
            stored = dotted(prefix, name)
            if stored in state:
                raise TorchrelayError(
                    f"{contents.path} has two tensors called {quoted(stored)}. Select a smaller part."
                )
            state[stored], names[stored] = part.state[name], dotted(prefix, new)
        versions |= {dotted(prefix, module): entry for module, entry in _versions(part.versions).items()}
    if not names:
        raise _not_found(contents, select or TOP_LEVEL)
    stored_names = {new: name for name, new in refuse_collisions(names, _collision_remedy()).items()}
    if strip_prefix:
        check_prefix(contents.path, strip_prefix, stored_names)
        stored_names = without_prefix(strip_prefix, stored_names)
    tensors = _readable(contents, {new: state[name] for new, name in stored_names.items()})
    for name, tensor in tensors.items():
        if isinstance(tensor, StridedTensor) and not tensor.storage.label:
            tensor.storage.label = f"tensor {quoted(name)}"
    contents.check_expansion(tensors.values())
    found_at = dotted(parts[0].key if len(parts) == 1 else key, inner)
    return Weights(
        found_at, tensors, stored_names=stored_names, parts=parts, sources=[contents], versions=versions, notes=notes
    )


def candidates(contents: Contents) -> list[Candidate]:
    """The sets of weights that compete when nothing is selected."""
    recorded = [_recorded(contents, key, state) for key, state in _weight_sets(contents).items()]
    found = [candidate for candidate in recorded if candidate.state]
    if found and isinstance(contents, Checkpoint):
        return without_copies(found + _beside_modules(contents, found))
    if found or (recorded and contents.is_torch7):  # the other tensors of a Torch7 network are scratch
        return found
    return _settled(contents, find_candidates(contents.tree))


def moving_averages(contents: Contents, models: Sequence[Candidate]) -> list[Candidate]:
    """The averages of `models` that are no state_dicts. Only `select` chooses one."""
    if contents.is_torch7:
        return []
    inline = [average for model in models for average in inline_averages(model)]
    return [*inline, *listed_averages(contents.tree, models)]


def several_sets(contents: Contents, found: Sequence[Candidate]) -> TorchrelayError:
    return TorchrelayError(
        f"{contents.path} holds several sets of weights: {_listed(found)}. Choose one with {option('select')}."
    )


def value_at(root: object, key: str) -> object:
    """Whatever lies at a dotted key. Raises `KeyError` if nothing does."""
    for path, node in _path_to(root, key):
        for name, child in children(node):
            if dotted(path, key_text(name)) == key:
                return child
    raise KeyError(key)


def unwrapped(candidate: Candidate, notes: list[str]) -> dict[str, str]:
    """Bare names by stored name."""
    names = candidate.bare or bare_names(candidate.state, _collision_remedy())
    rest = {name: new for name, new in names.items() if new not in _COUNTERS}
    if rest and len(rest) < len(names) and all(new.startswith("module.") for new in rest.values()):
        [counter, *_] = (new for new in names.values() if new in _COUNTERS)
        notes.append(f"The weights were inside an AveragedModel, whose counter {counter} is left out.")
        return {name: new.removeprefix("module.") for name, new in rest.items()} if candidate.bare else bare_names(rest)
    return names


def _collision_remedy() -> str:
    return f"Rename one of them, or release with {option('keep_names', True)}"


def _versions(node: object, depth: int = 3) -> dict[str, object]:
    """The plain part of a state_dict's `_metadata`. Spectral norm's entry is the deepest, at three levels."""
    table = node if isinstance(node, Mapping) and depth else {}
    return {
        key: _versions(value, depth - 1) if isinstance(value, Mapping) else value
        for key, value in itertools.islice(table.items(), None if depth == 3 else _VERSION_ENTRIES)
        if isinstance(key, str) and isinstance(value, Mapping | str | int | float)
    }


def check_prefix(source: Location, prefix: str, names: Iterable[str]) -> None:
    """Refuse a prefix that no name has."""
    if not isinstance(prefix, str):
        raise UsageError(f"strip_prefix={prefix!r} is not a prefix. Give one as text, such as 'model.'.")
    names, prefix = list(names), prefix.removesuffix(".") + "."
    if not any(name.startswith(prefix) for name in names):
        raise TorchrelayError(
            f"No name in {source} starts with {prefix!r}; the first is {quoted(names[0])}. "
            f"Correct {option('strip_prefix')}, or leave it out."
        )


def without_prefix(prefix: str, table: dict[str, _T]) -> dict[str, _T]:
    """The table, with whole segments removed from the start of those names that have them."""
    prefix = prefix.removesuffix(".") + "."
    renamed = refuse_collisions(
        {name: name.removeprefix(prefix) for name in table}, f"Leave out {option('strip_prefix')}"
    )
    return {new: table[old] for old, new in renamed.items()}


def _weight_sets(contents: Contents) -> Mapping[str, Mapping[str, Any]]:
    if contents.is_torch7:
        from torchrelay.weights import lua_nn

        return lua_nn.weight_sets(contents)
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
        if isinstance(contents, Checkpoint) and candidate.key in modules:
            candidate.versions = contents.items[candidate.key].details.get("metadata")
    return found


def _only(contents: Contents) -> Candidate:
    found = candidates(contents)
    if len(found) > 1:
        raise several_sets(contents, [*found, *moving_averages(contents, found)])
    # Beside an optimizer, a list of floating tensors is what it trains, and a few scalars are no model.
    is_model = found and (found[0].likeness or _learned(found[0]) or (found[0].key and len(found[0].state) > 1))
    if not is_model and any(map(is_optimizer, descendants(contents.tree))):
        raise TorchrelayError(
            f"{contents.path} holds optimizer state only, and no model weights. "
            "Name the model's file, or the folder that holds both."
        )
    if not found:
        what = "one tensor with no name" if isinstance(contents.tree, LazyTensor) else "no tensors that form a model"
        raise TorchrelayError(f"{contents.path} holds {what}, so there are no weights. Name a file with a state_dict.")
    return found[0]


def _learned(candidate: Candidate) -> dict[str, LazyTensor | Unread]:
    """Its tensors that could be parameters, unlike scores, statistics and generator states."""
    tensors = {name: t for name, t in candidate.state.items() if isinstance(t, LazyTensor) and not isinstance(t, Array)}
    return {name: tensor for name, tensor in tensors.items() if tensor.dtype.kind == "float" and tensor.shape}


def _selected(contents: Contents, select: str) -> _Selection:
    recorded = _weight_sets(contents)
    if contents.is_torch7:
        from torchrelay.weights import lua_nn

        select = lua_nn.select_key(contents, select)
    elif average := _selected_average(contents, select):
        return average
    if under := [key for key in recorded if not select or f"{key}.".startswith(f"{select}.")]:
        return _Selection(
            [_recorded(contents, key, recorded[key]) for key in ([select] if select in under else under)], select
        )
    for key in sorted(recorded, key=len, reverse=True):
        if not key or select.startswith(f"{key}."):
            return _Selection.within(_recorded(contents, key, recorded[key]), select)
    for key, node in reversed(list(_path_to(contents.tree, select))):
        found = _settled(contents, find_candidates(node, key))
        if here := [candidate for candidate in found if candidate.key == key]:
            return _Selection.within(here[0], select)
        if key == select and found:
            # The whole of a file includes what was learned beside its models, such as a prompt.
            loose = from_mapping(key, node if not select and not is_optimizer(node) else {})
            return _Selection(
                [*found, replace(loose, state=_learned(loose), extras={})] if _learned(loose) else found, key
            )
    raise _not_found(contents, select or TOP_LEVEL)


def _selected_average(contents: Contents, select: str) -> _Selection | None:
    try:
        averages = moving_averages(contents, candidates(contents)) if select else []
    except FormatError:  # in a part of the file that `select` may not ask for
        return None
    matches = (average for average in averages if f"{select}.".startswith(f"{average.key}."))
    return next((_Selection.within(each, select.removesuffix(".shadow_params")) for each in matches), None)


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
        raise FormatError(
            f"{contents.path}: {quoted(name)} is a {first.kind}, which torchrelay does not read{more}. {first.remedy}."
        )
    if flat := [name for name in state if "flat_param" in name and _FLAT_BUFFER.search(name)]:
        raise FormatError(
            f"{contents.path}: {quoted(flat[0])} is one of FSDP's flat buffers, and the names and shapes of the "
            "parameters in it are not saved. Save with FULL_STATE_DICT or SHARDED_STATE_DICT."
        )
    return {name: tensor for name, tensor in state.items() if isinstance(tensor, LazyTensor)}


def _not_found(contents: Contents, select: str) -> TorchrelayError:
    found = candidates(contents)
    found += moving_averages(contents, found)
    remedy = f"Select one of: {_listed(found)}" if found else "Run inspect to see what it holds"
    return NoMatchError(f"{contents.path} has no weights at {select!r}. {remedy}.")


def _listed(found: Sequence[Candidate]) -> str:
    return listed((candidate.key or TOP_LEVEL for candidate in found), limit=20)
