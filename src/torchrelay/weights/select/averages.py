"""Moving averages that are no state_dict themselves, and take their names from the model beside them."""

import re
from collections.abc import Iterator, Mapping, Sequence

from torchrelay.formats.core.tensor import LazyTensor
from torchrelay.formats.core.tree import Unread, children, dotted, is_container, key_text
from torchrelay.weights.select.candidates import Candidate, Likeness, is_module, is_optimizer

# Latent diffusion writes model.a.b as model_ema.ab, and mmcv writes a.b as ema_a_b.
_INLINE = re.compile(r"(?P<key>(?P<owner>.+)_ema)\.(?P<rest>[^.]+)|(?P<mmcv>ema)_[^.]+")
_SHADOWS = "shadow_params"  # the list that torch_ema and diffusers' EMAModel save
_AVERAGE = re.compile(r"(?<![a-z])(ema|shadow)(?![a-z])", re.IGNORECASE)
_STATISTICS = ("running_mean", "running_var")
_DEPTH = 3


def inline_averages(model: Candidate) -> Iterator[Candidate]:
    """`model` with the average in place of the weights that it follows, for each average among its own entries."""
    groups: dict[tuple[str, str | None], set[str]] = {}
    for name in model.state:
        if "ema" in name and (found := _INLINE.fullmatch(name)):
            groups.setdefault((found["key"] or found["mmcv"], found["owner"]), set()).add(name)
    for (key, owner), members in groups.items():
        live = {name: tensor for name, tensor in model.state.items() if name not in members}
        if owner:
            inside = (name for name in live if name.startswith(f"{owner}."))
            spelled = {name: f"{key}.{name[len(owner) :].replace('.', '')}" for name in inside}
        else:
            spelled = {name: f"{key}_{name.replace('.', '_')}" for name in live}
        # A dotless name such as model_ema.weight is what an ordinary submodule would have too.
        averaged = {name: model.state[there] for name, there in spelled.items() if there in members}
        if any(name.count(".") > bool(owner) for name in averaged):
            yield Candidate(dotted(model.key, key), live | averaged, versions=model.versions, inline=members)


def listed_averages(tree: object, models: Sequence[Candidate]) -> Iterator[Candidate]:
    """Lists of tensors in the order of a model's `parameters()`. The buffers come from that model."""
    models = [model for model in models if model.likeness is not Likeness.COUNTERS]
    for key, shadows, extras in _lists(tree) if models else ():
        pairings = [(model, names) for model in models if (names := _paired(model, shadows))]
        if len(pairings) == 1:
            [(model, names)] = pairings
            state = model.state | {name: shadow for tie, shadow in zip(names, shadows, strict=True) for name in tie}
            yield Candidate(key, state, bare=model.bare, extras=extras, versions=model.versions)
        elif extras or any(len(shadow.shape) > 1 for shadow in shadows):  # vectors alone are running statistics
            kind = (
                "moving average kept as a list, whose shapes pair with the parameters of no model here in one way only"
            )
            unread = Unread(kind, "Load it with its own code, copy it into the model, and save that")
            yield Candidate(key, {_SHADOWS: unread})


def _lists(tree: object) -> Iterator[tuple[str, list[LazyTensor], dict[str, object]]]:
    """Each list's key, its tensors, and the settings beside it."""
    level: dict[int, tuple[str, object]] = {0: ("", tree)}
    for _ in range(_DEPTH):
        nodes, level = [each for each in level.values() if not (is_module(each[1]) or is_optimizer(each[1]))], {}
        for key, node in nodes:
            for name, child in children(node):
                if not is_container(child):
                    continue
                path = dotted(key, key_text(name))
                if not ((name == _SHADOWS or _AVERAGE.search(key_text(name))) and (shadows := _tensors(child))):
                    level[id(child)] = path, child
                elif name == _SHADOWS and key:
                    yield key, shadows, {key_text(k): v for k, v in children(node) if v is not child}
                else:
                    yield path, shadows, {}


def _tensors(node: object) -> list[LazyTensor]:
    """A distributed checkpoint turns a list into a table with numbered keys."""
    if isinstance(node, Mapping) and node.keys() == set(map(str, range(len(node)))):
        node = [node[str(index)] for index in range(len(node))]
    if (
        isinstance(node, list | tuple)
        and all(isinstance(each, LazyTensor) for each in node)
        and any(t.shape for t in node)
    ):
        return list(node)
    return []


def _paired(model: Candidate, shadows: Sequence[LazyTensor]) -> list[list[str]] | None:
    """For each shadow, the names of its parameter. A state_dict does not mark buffers or frozen parameters, so the
    pairing counts only if matching the shapes from the front and from the back gives the same one."""
    ties: dict[object, tuple[LazyTensor, list[str]]] = {}
    for name, tensor in model.state.items():
        if (
            isinstance(tensor, LazyTensor)
            and tensor.dtype.kind in ("float", "complex")
            and not name.endswith(_STATISTICS)
        ):
            ties.setdefault(tensor.identity, (tensor, []))[1].append(name)

    def in_order(step: int) -> list[list[str]]:
        rest = iter(list(ties.values())[::step])
        return [next((names for t, names in rest if t.shape == shadow.shape), []) for shadow in shadows[::step]][::step]

    names = in_order(1)
    return names if all(names) and names == in_order(-1) else None
