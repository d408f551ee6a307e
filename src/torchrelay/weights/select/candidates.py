"""Finds the parts of a tree that could be a model's weights."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from torchrelay._errors import FormatError
from torchrelay._names import WRAPPER_CLASSES, is_wrapper
from torchrelay.formats.arrays import Array
from torchrelay.formats.core import limits
from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Inert, Unread, children, descendants, dotted, is_container, key_text

# Optimizer state has the weights' shapes, and may be keyed by their names, so it is recognised by its own keys.
_OPTIMIZER_KEYS = frozenset({"param_groups", "exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "zero_stage"})
_SAVE_STATE = "Load it with its own code, and save a state_dict of ordinary tensors"
_LIGHTNING_BOOKKEEPING = frozenset({"hyper_parameters", "datamodule_hyper_parameters", "loops"})


class Likeness(IntEnum):
    """How much a group of tensors looks like a model. Only the likeliest groups compete."""

    COUNTERS = 0  # scalars, integers or a list: scores and generator states, as a rule
    ARRAYS = 1  # NumPy's, under names that no module would give: statistics, as a rule
    VECTORS = 2  # floating tensors under such names
    MODEL = 3


@dataclass(eq=False)
class Candidate:
    """A state_dict, with its names as they are stored."""

    key: str  # dotted; empty for the top level
    state: dict[str, LazyTensor | Unread]
    likeness: Likeness = Likeness.MODEL
    bare: dict[str, str] | None = None  # the bare names, where classes or the format settle them
    extras: dict[str, Any] = field(default_factory=dict)  # entries that are not tensors
    versions: object = None  # the `_metadata` of a state_dict
    module: Inert | None = None  # the pickled module that it is the state of
    inline: set[str] = field(default_factory=set)  # of a moving average inside a state_dict, its names there


def find_candidates(root: Any, key: str = "") -> list[Candidate]:
    """The likeliest candidates at or under `root`, which is at `key`. Copies of the same tensors count once."""
    found: list[Candidate] = []
    seen = {id(root)}
    pending = deque([(key, root)])
    while pending:
        key, node = pending.popleft()
        if is_optimizer(node):
            # Some scripts merge the optimizer's entries into the dict that holds the model.
            models = {key_text(name): child for name, child in children(node) if _is_plainly_a_model(name, child)}
            candidate = Candidate(key, {}, extras=models)
        else:
            candidate = from_module(key, node) if is_module(node) else from_mapping(key, node)
        if candidate.state:
            found.append(candidate)
        is_lightning = "pytorch-lightning_version" in candidate.extras
        for name, child in candidate.extras.items():
            skipped = name.endswith("_extra_state") or (is_lightning and name in _LIGHTNING_BOOKKEEPING)
            if is_container(child) and not skipped and id(child) not in seen:
                seen.add(id(child))
                pending.append((dotted(key, name)[: limits.KEY_LENGTH], child))
    return _likeliest(found)


def is_optimizer(node: Any) -> bool:
    """A flattened optimizer state has keys such as `param_groups.head.weight.lr`."""
    if hasattr(node, "_metadata") or not isinstance(node, Mapping | Inert):
        return False
    return any(
        isinstance(key, str) and (key in _OPTIMIZER_KEYS or key.startswith("param_groups."))
        for key, _ in children(node)
    )


def is_module(node: Any) -> bool:
    return isinstance(node, Inert) and isinstance(node.attributes.get("_modules"), Mapping)


def is_weight_name(name: str) -> bool:
    """Whether a name is of the kind that a module gives."""
    return "." in name or name in ("weight", "bias")


def without_copies(found: list[Candidate]) -> list[Candidate]:
    """Candidates that hold the very same tensors under the same names count once."""
    if len(found) == 1:
        return found
    distinct: dict[object, Candidate] = {}
    for candidate in found:
        contents = frozenset((name, getattr(t, "identity", t)) for name, t in candidate.state.items())
        distinct.setdefault(contents, candidate)
    return list(distinct.values())


def from_mapping(key: str, node: Any) -> Candidate:
    """The tensors directly inside any container."""
    candidate = Candidate(key, {}, versions=getattr(node, "_metadata", None))
    has_tensors = any(
        isinstance(value, LazyTensor | Unread) and not isinstance(value, Array) for _, value in children(node)
    )
    for position, (raw, value) in enumerate(children(node)):
        name = key_text(raw)
        while name in candidate.state or name in candidate.extras:  # 1 and "1" are different keys
            name += f"#{position}"
        tensor = value if isinstance(value, LazyTensor | Unread) else _disguised_tensor(name, value)
        # Beside tensors, an array counts only under a weight's name.
        if tensor is None or (isinstance(tensor, Array) and has_tensors and not is_weight_name(name)):
            candidate.extras[name] = value
        else:
            candidate.state[name] = tensor
    candidate.likeness = Likeness.COUNTERS if isinstance(node, list | tuple) else _likeness(node, candidate)
    return candidate


def from_module(key: str, module: Inert) -> Candidate:
    """What `state_dict()` would return for a pickled `torch.nn.Module`."""
    state: dict[str, LazyTensor | Unread] = {}
    bare: dict[str, str] = {}
    pending: list[tuple[Any, str, str, int]] = [(module, "", "", 0)]
    visited = 0
    while pending:
        node, prefix, bare_prefix, depth = pending.pop()
        if not is_module(node):
            kind = node.class_name if isinstance(node, Inert) else type(node).__name__
            state[prefix] = Unread(f"module of class {kind}, which pickles itself in a form of its own", _SAVE_STATE)
            bare[prefix] = bare_prefix
            continue
        attributes = node.attributes
        own = [*children(attributes.get("_parameters")), *children(attributes.get("_buffers"))]
        own += [(name, value) for name, value in attributes.items() if _is_packed(value)]
        visited += 1 + len(own) + len(attributes["_modules"])
        if len(prefix) > limits.KEY_LENGTH or depth > limits.NESTING or visited > limits.NAMES:
            raise FormatError(
                f"The model at {key or '.'!r} is past the limit of {limits.NESTING} levels of nesting, "
                f"{limits.NAMES:,} names or {limits.KEY_LENGTH:,} characters in a name. {_SAVE_STATE}."
            )
        transient = attributes.get("_non_persistent_buffers_set")
        for raw, value in own:
            if value is not None and not (isinstance(transient, set | frozenset) and raw in transient):
                name = dotted(prefix, key_text(raw))
                state[name] = value if isinstance(value, LazyTensor | Unread) else _foreign(value)
                bare[name] = dotted(bare_prefix, key_text(raw))
        # Subclasses of the wrappers go by other names, but keep their attributes.
        wraps = node.class_name.rpartition(".")[2] in WRAPPER_CLASSES or "device_ids" in attributes
        for raw, child in reversed(list(attributes["_modules"].items())):
            if child is not None:
                name = key_text(raw)
                kept = "" if is_wrapper(name, owner_wraps=wraps) else name
                pending.append((child, dotted(prefix, name), dotted(bare_prefix, kept), depth + 1))
    return Candidate(key, state, bare=bare, module=module)


def _is_plainly_a_model(name: Any, node: Any) -> bool:
    return is_module(node) or hasattr(node, "_metadata") or name in ("model", "state_dict")


def _is_packed(value: Any) -> bool:
    """Quantised layers keep their weights in a plain attribute, which only their own code adds to a state_dict."""
    if isinstance(value, Inert):
        return value.class_name.endswith(".ScriptObject") or value.class_name.startswith("__torch__.torch.classes.")
    return isinstance(value, Unread) and value.kind.startswith("quantised")


def _foreign(value: Any) -> Unread:
    if _is_packed(value):
        return Unread("packed, quantised tensor", "Save the model from before quantisation")
    return Unread(f"{value.class_name if isinstance(value, Inert) else type(value).__name__} object", _SAVE_STATE)


def _disguised_tensor(name: str, value: Any) -> Unread | None:
    """An entry that is named like a weight, and must not pass for a setting: packed parameters, or an array."""
    if name.endswith("_extra_state") or not is_weight_name(name):
        return None
    if isinstance(value, tuple):
        return next((part for part in value if isinstance(part, Unread)), None)
    if isinstance(value, Inert) and not is_module(value):
        holds_data = "ndarray" in value.class_name or any(
            isinstance(x, LazyTensor | Unread) for x in descendants(value)
        )
        return _foreign(value) if holds_data else None
    return None


def _likeness(node: Any, candidate: Candidate) -> Likeness:
    tensors = candidate.state.values()
    arrays = [t for t in tensors if isinstance(t, Unread) or (t.dtype.kind in ("float", "complex") and t.shape)]
    named = any(map(is_weight_name, candidate.state))
    is_state_dict = hasattr(node, "_metadata")  # `state_dict()` leaves this attribute
    if (named and arrays) or (is_state_dict and (arrays or not candidate.extras)):
        return Likeness.MODEL
    if arrays and all(isinstance(t, Array) for t in tensors):
        return Likeness.ARRAYS
    if not candidate.extras and any(isinstance(t, Unread) or len(t.shape) > 1 for t in arrays):
        return Likeness.MODEL
    return Likeness.VECTORS if arrays else Likeness.COUNTERS


def _likeliest(found: list[Candidate]) -> list[Candidate]:
    best = max((candidate.likeness for candidate in found), default=None)
    names = {frozenset(candidate.state) for candidate in found if candidate.likeness is best}
    return without_copies([c for c in found if c.likeness is best or frozenset(c.state) in names])
